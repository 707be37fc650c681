//! Running a loop on the framework's OpenMP team.
//!
//! A team's threads spin for milliseconds after each of the framework's operations. Ours would have
//! to be woken, and would then find no free core, whereas these begin within a microsecond.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::cores::Allowance;
use super::helpers::Helpers;
use super::openmp::Runtime;
use super::tasks::Tasks;

const MOST_LOSSES: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(1);

thread_local! {
    static RECORD: Cell<Record> = const { Cell::new(Record::CLEAN) };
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
        (size > 1 && (runtime.level)() == 0 && !RECORD.get().is_resting())
            .then_some(Self { runtime, size })
    }

    /// Runs every task, on at most `threads` threads.
    pub(super) fn run(self, tasks: Tasks, threads: usize) {
        let (threads, busy_nanos) = (threads.min(self.size), AtomicU64::new(0));
        let region = Region { runtime: self.runtime, tasks, threads, busy_nanos };
        let began = Instant::now();
        // The whole team is called: GNU's runtime ends the threads that a smaller region leaves out.
        // SAFETY: `join` gets a `Region`, which outlives the call, since that waits for every thread.
        unsafe { (self.runtime.parallel)(join, (&raw const region).cast_mut().cast(), 0, 0) };
        let (ended, alone) = (Instant::now(), Duration::from_nanos(region.busy_nanos.into_inner()));
        RECORD.set(RECORD.get().after((ended - began).saturating_sub(alone), ended));
        region.tasks.resume_panic();
    }
}

struct Region {
    runtime: Runtime,
    tasks: Tasks,
    threads: usize,
    /// The time that all threads together spent on tasks.
    busy_nanos: AtomicU64,
}

/// What each thread of the team runs. `Tasks` catches panics, so none unwinds into the runtime.
///
/// # Safety
/// `region` must point to a [`Region`].
unsafe extern "C" fn join(region: *mut c_void) {
    // SAFETY: the caller's promise, and a `Region` is `Sync`.
    let region = unsafe { &*region.cast::<Region>() };
    if ((region.runtime.thread_number)() as usize) < region.threads {
        let began = Instant::now();
        region.tasks.help();
        region.busy_nanos.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// How the team has done lately.
///
/// A region waits for every thread, even one that is asleep or has no core, and on a busy host that
/// takes milliseconds. A call that would have been faster on the caller alone is a *loss*. After
/// losses in a row the pool is used instead, for a time that grows with each further loss.
#[derive(Clone, Copy)]
struct Record {
    losses: u32,
    rests_until: Option<Instant>,
}

impl Record {
    const CLEAN: Self = Self { losses: 0, rests_until: None };

    fn after(self, lost: Duration, now: Instant) -> Self {
        if lost.is_zero() {
            return Self::CLEAN;
        }
        // The first loss brings no rest, as it has woken the team for the next call.
        let rest = lost.saturating_mul(4u32.pow(self.losses) - 1).min(LONGEST_REST);
        Self { losses: (self.losses + 1).min(MOST_LOSSES), rests_until: Some(now + rest) }
    }

    fn is_resting(self) -> bool {
        self.rests_until.is_some_and(|end| Instant::now() < end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::panic;
    use std::sync::atomic::AtomicUsize;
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

    /// Runs `task` on the caller and on one other thread. A busy host does not rest the team.
    fn on_two_threads(task: impl Fn() + Sync) {
        let both = Barrier::new(2);
        RECORD.set(Record::CLEAN);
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
    fn a_team_that_keeps_losing_rests_ever_longer_until_it_wins() {
        let (mut record, now) = (Record::CLEAN, Instant::now());
        let rest_after = |lost_millis| {
            record = record.after(Duration::from_millis(lost_millis), now);
            record.rests_until.map_or(0, |end| (end - now).as_millis())
        };
        let rests = [1, 1, 1, 1, 1, 1, 8, 0, 8].map(rest_after);
        assert_eq!(rests, [0, 3, 15, 63, 255, 255, 1000, 0, 0]);
    }

    #[test]
    fn the_pool_serves_while_the_team_rests() {
        with_team(|_| {
            RECORD
                .set(Record { losses: 1, rests_until: Some(Instant::now() + 100 * LONGEST_REST) });
            assert!(Team::get().is_none());
        });
    }
}
