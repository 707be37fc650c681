//! When workers are worth waking, and how long they should stay awake.
//!
//! Waking a worker takes longer than gathering a thousand rows, but one that spins takes a core from
//! the training job. So workers stay awake only for a caller whose calls follow one another closely,
//! which is a *run* of calls, and for no longer than a third of the time that the run has lasted.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::helpers::Helpers;
use super::team::Team;

/// A longer pause ends a run, so no worker spins for longer.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// By this age a run keeps its workers awake through a caller's usual pauses.
const ESTABLISHED: Duration = Duration::from_micros(150);
/// Less work than this is over before even a spinning worker has joined in.
const BYTES_PER_AWAKE_THREAD: usize = 32 << 10;
/// Less work than this takes less time than waking a worker does.
const BYTES_PER_SLEEPING_THREAD: usize = 512 << 10;

thread_local! {
    /// When this thread's latest run began, and when its latest call began or ended.
    static RUN: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) };
}

/// One call of this thread's run. Dropping it marks the call's end.
pub(super) struct Call {
    pub run_began: Instant,
    began: Instant,
}

impl Call {
    pub(super) fn begin() -> Self {
        let began = Instant::now();
        let run = RUN.get().filter(|&(_, latest)| began - latest < LONGEST_PAUSE);
        let run_began = run.map_or(began, |(run_began, _)| run_began);
        RUN.set(Some((run_began, began)));
        Self { run_began, began }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        RUN.set(Some((self.run_began, Instant::now())));
    }
}

/// How long a worker stays awake after a call of a run that is `age` old.
pub(super) fn linger(age: Duration) -> Duration {
    (age / 3).min(LONGEST_PAUSE)
}

fn threads_for(bytes: usize, run_age: Duration) -> usize {
    let share =
        if run_age < ESTABLISHED { BYTES_PER_SLEEPING_THREAD } else { BYTES_PER_AWAKE_THREAD };
    (bytes / share).max(1)
}

/// A team is awake in a training step, whatever the pace of the calls.
fn threads_beside(team: Team, bytes: usize) -> usize {
    (bytes / BYTES_PER_AWAKE_THREAD).min(team.size).max(bytes / BYTES_PER_SLEEPING_THREAD)
}

/// Calls `work` with the number of threads that are worth using to read or write `bytes` of memory.
#[inline]
pub(crate) fn for_bytes<T>(bytes: usize, work: impl FnOnce(usize) -> T) -> T {
    // The smallest calls skip reading the clock.
    let may_share = bytes >= 2 * BYTES_PER_AWAKE_THREAD && Helpers::allowed() != Helpers::Nobody;
    let (threads, _call) = if may_share { begin(bytes) } else { (1, None) };
    work(threads)
}

fn begin(bytes: usize) -> (usize, Option<Call>) {
    if let Some(team) = Team::get() {
        return (threads_beside(team, bytes), None);
    }
    let call = Call::begin();
    (threads_for(bytes, call.began - call.run_began), Some(call))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_call_wakes_workers_only_for_much_work_and_lets_them_sleep_soon() {
        let (lone, long) = (Duration::ZERO, Duration::from_secs(1));
        assert_eq!([lone, long].map(|age| threads_for(512 << 10, age)), [1, 16]);
        assert_eq!(threads_for(8 << 20, lone), 16);
        assert_eq!([lone, long].map(linger), [Duration::ZERO, LONGEST_PAUSE]);

        let first = Call::begin().run_began;
        std::thread::sleep(2 * LONGEST_PAUSE);
        assert!(Call::begin().run_began > first);
    }
}
