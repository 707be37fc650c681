//! Running a loop on the framework's OpenMP team.
//!
//! A team's threads spin for milliseconds after each of the framework's operations. Ours would have
//! to be woken, and would then find no free core, whereas these begin within a microsecond.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::cores::Allowance;
use super::helpers::Helpers;
use super::openmp::Runtime;
use super::tasks::Tasks;

/// A team that keeps losing is still tried once in `2^MOST_LOSSES` small calls.
const MOST_LOSSES: u32 = 6;

thread_local! {
    static RECORD: Cell<Record> = const { Cell::new(Record { losses: 0, calls_to_skip: 0 }) };
}

/// The calling thread's team.
#[derive(Clone, Copy)]
pub(super) struct Team {
    runtime: Runtime,
    /// How many of its threads may work, the caller's included: at least two.
    pub size: usize,
}

impl Team {
    #[inline]
    pub(super) fn get() -> Option<Self> {
        let runtime =
            (Helpers::allowed() == Helpers::TeamOrPool).then(Runtime::for_this_thread)??;
        let size = ((runtime.max_threads)() as usize).min(Allowance::get().team);
        (size > 1 && (runtime.level)() == 0).then_some(Self { runtime, size })
    }

    /// Whether to give it a call that is too small to be worth waking a thread for.
    pub(super) fn takes_small_call(self) -> bool {
        let mut record = RECORD.get();
        let takes = record.takes_small_call();
        RECORD.set(record);
        takes
    }

    /// Runs every task, on at most `threads` threads.
    pub(super) fn run(self, tasks: Tasks, threads: usize) {
        let (threads, callers_part) = (threads.min(self.size), OnceLock::new());
        let region = Region { runtime: self.runtime, tasks, threads, callers_part };
        let began = Instant::now();
        // The whole team is called: GNU's runtime ends the threads that a smaller region leaves out.
        // SAFETY: `join` gets a `Region`, which outlives the call, since that waits for every thread.
        unsafe { (self.runtime.parallel)(join, (&raw const region).cast_mut().cast(), 0, 0) };
        if let Some(&(done @ 1.., took)) = region.callers_part.get() {
            let alone = took.as_nanos() * region.tasks.count as u128 / done as u128;
            RECORD.set(RECORD.get().after(began.elapsed().as_nanos() < alone));
        }
        region.tasks.resume_panic();
    }
}

struct Region {
    runtime: Runtime,
    tasks: Tasks,
    threads: usize,
    /// How many tasks the caller ran, and how long they took.
    callers_part: OnceLock<(usize, Duration)>,
}

/// What each thread of the team runs. `Tasks` catches panics, so none unwinds into the runtime.
///
/// # Safety
/// `region` must point to a [`Region`].
unsafe extern "C" fn join(region: *mut c_void) {
    // SAFETY: the caller's promise, and a `Region` is `Sync`.
    let region = unsafe { &*region.cast::<Region>() };
    match (region.runtime.thread_number)() as usize {
        0 => {
            let began = Instant::now();
            region.callers_part.get_or_init(|| (region.tasks.work(), began.elapsed()));
        }
        number if number < region.threads => _ = region.tasks.help(),
        _ => {}
    }
}

/// How the team has done lately.
///
/// A region waits for every thread, even one that is asleep or has no core. A call that would have
/// been faster on the caller alone is a *loss*, and each loss in a row doubles the number of small
/// calls that the caller then keeps to itself.
#[derive(Clone, Copy)]
struct Record {
    losses: u32,
    calls_to_skip: u32,
}

impl Record {
    fn after(self, was_faster: bool) -> Self {
        match was_faster {
            true => Self { losses: 0, calls_to_skip: 0 },
            // The first loss skips nothing, as it has woken the team for the next call.
            false => Self {
                losses: (self.losses + 1).min(MOST_LOSSES),
                calls_to_skip: (1 << self.losses) - 1,
            },
        }
    }

    fn takes_small_call(&mut self) -> bool {
        let takes = self.calls_to_skip == 0;
        self.calls_to_skip = self.calls_to_skip.saturating_sub(1);
        takes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::panic;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::sync::{Barrier, Mutex};
    use std::thread;

    use super::*;
    use crate::os::threads::{for_each, on_pool, while_waiting};
    use crate::os::{lock, stop};

    /// Gives the test's thread the C compiler's runtime, as though it were a framework's main thread.
    fn with_team(test: impl FnOnce(Runtime)) {
        // SAFETY: the name ends with a zero, and the library is never closed.
        let library = unsafe { libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_NOW) };
        match (!library.is_null()).then(|| Runtime::adopt(library)).and_then(|_| Team::get()) {
            Some(team) => test(team.runtime),
            None => eprintln!("skipped: it needs libgomp and two threads"),
        }
    }

    /// Runs `task` on the caller and on one other thread.
    fn on_two_threads(task: impl Fn() + Sync) {
        let both = Barrier::new(2);
        for_each(2, 2, |_| {
            both.wait();
            task();
        });
    }

    #[test]
    fn the_team_runs_a_loop_and_the_pool_runs_those_within_it() {
        with_team(|runtime| {
            let (runs, outer) = (AtomicUsize::new(0), Mutex::new(HashSet::new()));
            on_two_threads(|| {
                lock(&outer).insert(((runtime.thread_number)(), (runtime.level)()));
                for_each(50, usize::MAX, |_| {
                    assert!((runtime.level)() <= 1);
                    runs.fetch_add(1, Relaxed);
                });
            });
            assert_eq!(*lock(&outer), HashSet::from([(0, 1), (1, 1)]));
            assert_eq!(runs.into_inner(), 100);
        });
    }

    #[test]
    fn other_threads_and_callers_that_poll_use_the_pool() {
        with_team(|runtime| {
            let outside_any_region = || on_two_threads(|| assert_eq!((runtime.level)(), 0));
            on_pool(outside_any_region);
            while_waiting(&|| (), outside_any_region);
            thread::scope(|scope| _ = scope.spawn(outside_any_region));
            assert!(Team::get().is_some());
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_team() {
        with_team(|runtime| {
            for culprit in [0, 1] {
                let task = || assert_ne!((runtime.thread_number)(), culprit);
                assert!(panic::catch_unwind(|| on_two_threads(task)).is_err());
                on_two_threads(|| assert_eq!((runtime.level)(), 1));
            }
        });
    }

    #[test]
    fn the_team_obeys_the_callers_stop_flag_for_that_call_only() {
        with_team(|_| {
            let flag = stop::Flag::default();
            flag.raise();
            stop::obeying(Some(flag), || on_two_threads(|| assert!(stop::check().is_err())));
            on_two_threads(|| assert!(stop::check().is_ok()));
        });
    }

    #[test]
    fn a_team_that_keeps_losing_gets_ever_fewer_small_calls_until_it_wins() {
        let mut record = Record { losses: 0, calls_to_skip: 0 };
        let mut skipped_after = |was_faster| {
            record = record.after(was_faster);
            (0..).take_while(|_| !record.takes_small_call()).count()
        };
        assert_eq!([false; 8].map(&mut skipped_after), [0, 1, 3, 7, 15, 31, 63, 63]);
        assert_eq!([true, false].map(skipped_after), [0, 0]);
    }
}
