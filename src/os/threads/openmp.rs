//! Finding the OpenMP runtime that a framework has loaded, where it is safe to call.
//!
//! The library links to none. It looks among the process's global symbols, where torch puts its
//! runtime. GNU's entry points are used, which LLVM's and Intel's runtimes also have.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::os::fork::Process;
use crate::os::limits;

/// A framework may be imported after our first call, but a search is too slow for every call.
const SEARCH_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) struct Runtime {
    /// Takes a function, its argument, a number of threads (0 for the usual one) and flags.
    pub parallel:
        unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    pub max_threads: extern "C" fn() -> c_int,
    pub thread_number: extern "C" fn() -> c_int,
    /// How many parallel regions this thread is in.
    pub level: extern "C" fn() -> c_int,
    pause: extern "C" fn(c_int) -> c_int,
}

#[derive(Clone, Copy)]
enum Search {
    NotBegun,
    /// This thread must not use a team.
    Barred,
    Failed(Process, Instant),
    Found(Process, Runtime),
}

thread_local! {
    static SEARCH: Cell<Search> = const { Cell::new(Search::NotBegun) };
}

impl Runtime {
    /// The runtime, for the main thread of a process that is not a fork.
    ///
    /// Every thread has a team of its own, and nothing tells whether one has been started. The main
    /// thread's is the one that a framework keeps busy; another's would only add threads.
    #[inline]
    pub(super) fn for_this_thread() -> Option<Self> {
        match SEARCH.get() {
            Search::Barred => None,
            Search::Found(process, runtime) => (process == Process::current()).then_some(runtime),
            Search::Failed(process, _) if process != Process::current() => None,
            Search::Failed(_, at) if at.elapsed() < SEARCH_EVERY => None,
            Search::Failed(..) => Self::adopt(libc::RTLD_DEFAULT),
            Search::NotBegun if is_main_thread() && began_with_exec() => {
                Self::adopt(libc::RTLD_DEFAULT)
            }
            Search::NotBegun => {
                SEARCH.set(Search::Barred);
                None
            }
        }
    }

    /// Makes the runtime in `library`, if it has one, this thread's.
    #[cold]
    pub(super) fn adopt(library: *mut c_void) -> Option<Self> {
        // Handlers run latest first, so this one runs before those of allocators take their locks.
        // SAFETY: the handler is a function of this library, which is never unloaded.
        let guard_forks = || unsafe { libc::pthread_atfork(Some(end_team), None, None) } == 0;
        let runtime = Self::find(|name| symbol(library, name)).filter(|_| guard_forks());
        let process = Process::current();
        SEARCH.set(match runtime {
            Some(runtime) => Search::Found(process, runtime),
            None => Search::Failed(process, Instant::now()),
        });
        runtime
    }

    /// `address_of` gives the function of a name, or null.
    ///
    /// A process may have several runtimes, of which the first is too old to be paused. Another's
    /// pause would leave that one's team in place for a fork, so all must come from one library.
    fn find(address_of: impl Fn(&CStr) -> *mut c_void) -> Option<Self> {
        /// # Safety
        /// `F` must be the type of a pointer to the function at `address`.
        unsafe fn function<F>(address: *mut c_void, library: *mut c_void) -> Option<F> {
            // SAFETY: an address within a library is not null, and the caller answers for the type.
            (library_of(address)? == library).then(|| unsafe { std::mem::transmute_copy(&address) })
        }
        let parallel = address_of(c"GOMP_parallel");
        let library = library_of(parallel)?;
        // SAFETY: the fields have the types that OpenMP 5.0 and libgomp's ABI give these functions.
        unsafe {
            Some(Self {
                parallel: function(parallel, library)?,
                max_threads: function(address_of(c"omp_get_max_threads"), library)?,
                thread_number: function(address_of(c"omp_get_thread_num"), library)?,
                level: function(address_of(c"omp_get_level"), library)?,
                pause: function(address_of(c"omp_pause_resource_all"), library)?,
            })
        }
    }
}

fn symbol(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the name ends with a zero, and callers pass `RTLD_DEFAULT` or an open library.
    unsafe { libc::dlsym(library, name.as_ptr()) }
}

/// The start of the loaded library that `address` is in.
fn library_of(address: *mut c_void) -> Option<*mut c_void> {
    // SAFETY: zeros are a valid `Dl_info`, which is all that the call writes. It reads no `address`.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (!address.is_null() && libc::dladdr(address, &mut info) != 0).then_some(info.dli_fbase)
    }
}

/// Ends this thread's team before it forks. The runtime starts another when it next needs one.
///
/// GNU's runtime would wait for ever in the child, for threads that the child does not have. So
/// without this, a program whose framework had not yet started its team would hang because we had.
extern "C" fn end_team() {
    const SOFT_PAUSE: c_int = 1;
    if let Search::Found(process, runtime) = SEARCH.get()
        && process == Process::current()
    {
        (runtime.pause)(SOFT_PAUSE);
    }
}

fn is_main_thread() -> bool {
    // SAFETY: the call takes no arguments, and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) == std::process::id() as libc::c_long }
}

/// Whether this process is known not to be a fork. Only the kernel knows of a fork that came before
/// this library was loaded, and the parent may have had a team by then.
fn began_with_exec() -> bool {
    says_exec(&limits::text(Path::new("/proc/self/stat")))
}

fn says_exec(stat: &str) -> bool {
    const FORKED_WITHOUT_EXEC: u32 = 0x40;
    // The flags are the seventh field after the program's name, which may hold any character.
    let flags = stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(6));
    // Sandboxes such as gVisor give 0 for every process.
    flags
        .and_then(|flags| flags.parse::<u32>().ok())
        .is_some_and(|flags| flags != 0 && flags & FORKED_WITHOUT_EXEC == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_of_several_libraries_make_no_runtime() {
        // None is called, so any will do.
        let in_libc = symbol(libc::RTLD_DEFAULT, c"getpid");
        assert!(Runtime::find(|_| in_libc).is_some());
        for pause in [end_team as *mut c_void, std::ptr::null_mut()] {
            let mixed =
                |name: &CStr| if name == c"omp_pause_resource_all" { pause } else { in_libc };
            assert!(Runtime::find(mixed).is_none());
        }
    }

    #[test]
    fn only_the_kernels_word_rules_out_a_fork() {
        let stat = |flags: u32| format!("7 (a) b 64) R 1 7 7 0 -1 {flags} 90 0");
        assert_eq!(
            [0x40_0000, 0x40_0040, 0].map(|flags| says_exec(&stat(flags))),
            [true, false, false]
        );
        assert!(!says_exec(""));
    }
}
