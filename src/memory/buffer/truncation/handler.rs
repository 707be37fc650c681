//! The `SIGBUS` handler. It acts only on a fault in a listed range that the library is using, and
//! passes any other to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::{mem, ptr};

use crate::memory::page_size;
use crate::os::fork::PerProcess;
use crate::os::lock;

/// A handler can take no lock, so it walks a list whose items are reused and never freed.
#[derive(Default)]
struct Listed {
    start: AtomicUsize,
    len: AtomicUsize,
    writable: AtomicBool,
    /// How many calls are using the range.
    users: AtomicUsize,
    has_caught: AtomicBool,
    next: AtomicPtr<Listed>,
}

static FIRST: AtomicPtr<Listed> = AtomicPtr::new(ptr::null_mut());
static UNUSED: PerProcess<Mutex<Vec<&'static Listed>>> = PerProcess::new();
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// A mapping in which a fault turns all of it into zeros. It must be dropped before it is unmapped.
pub(super) struct Catch(&'static Listed);

impl Catch {
    /// Catches faults during [`catching`](Self::catching). Outside it they come from a view, whose
    /// user could not be told that the zeros are not rows.
    pub(super) fn new(addresses: Range<usize>, writable: bool) -> Self {
        install();
        let unused = lock(UNUSED.get()).pop();
        let listed = unused.unwrap_or_else(add_to_list);
        let start = addresses.start / page_size() * page_size();
        listed.has_caught.store(false, SeqCst);
        listed.writable.store(writable, SeqCst);
        listed.start.store(start, SeqCst);
        listed.len.store(addresses.end - start, SeqCst);
        Self(listed)
    }

    /// Catches faults at all times, in a writable mapping.
    pub(super) fn always(addresses: Range<usize>) -> Self {
        let catch = Self::new(addresses, true);
        catch.0.users.store(1, SeqCst);
        catch
    }

    #[inline]
    pub(super) fn catching(&self) -> Catching<'_> {
        self.0.users.fetch_add(1, SeqCst);
        Catching(self)
    }

    #[inline]
    pub(super) fn has_caught(&self) -> bool {
        self.0.has_caught.load(SeqCst)
    }
}

/// Faults in a mapping are caught until this is dropped.
pub(crate) struct Catching<'a>(&'a Catch);

impl Drop for Catching<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.users.fetch_sub(1, SeqCst);
    }
}

impl Drop for Catch {
    fn drop(&mut self) {
        self.0.users.store(0, SeqCst);
        self.0.len.store(0, SeqCst);
        lock(UNUSED.get()).push(self.0);
    }
}

fn add_to_list() -> &'static Listed {
    let listed: &'static Listed = Box::leak(Box::default());
    let _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
        listed.next.store(first, SeqCst);
        Some(ptr::from_ref(listed).cast_mut())
    });
    listed
}

fn install() {
    // Not a `Once`, which a fork could catch half-way.
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if IS_INSTALLED.swap(true, SeqCst) {
        return;
    }
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        let _ = EARLIER_HANDLER.set(action);
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives a valid `info`, which has an address for this code.
    let fault = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr().addr()) };
    if fault.is_some_and(replace_with_zeros) {
        return;
    }
    let Some(earlier) = EARLIER_HANDLER.get() else { return };
    // SAFETY: the earlier handler is called in the way that its flags ask for.
    unsafe {
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// Whether `address` was in a range in use, which now holds zeros.
fn replace_with_zeros(address: usize) -> bool {
    let mut next = FIRST.load(SeqCst);
    // SAFETY: the items of the list are never freed.
    while let Some(listed) = unsafe { next.as_ref() } {
        let (start, len) = (listed.start.load(SeqCst), listed.len.load(SeqCst));
        // The second look at `start` rules out an item that was reused between the loads.
        if address.wrapping_sub(start) < len
            && listed.users.load(SeqCst) > 0
            && listed.start.load(SeqCst) == start
        {
            listed.has_caught.store(true, SeqCst);
            let write = if listed.writable.load(SeqCst) { libc::PROT_WRITE } else { 0 };
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let (start, flags) = (ptr::without_provenance_mut(start), flags | libc::MAP_FIXED);
            // SAFETY: the range is a mapping of ours, which the faulting thread keeps alive.
            let zeros = unsafe { libc::mmap(start, len, libc::PROT_READ | write, flags, -1, 0) };
            return zeros != libc::MAP_FAILED;
        }
        next = listed.next.load(SeqCst);
    }
    false
}
