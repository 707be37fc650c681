//! Where the CPU's loops get their threads.
//!
//! A loop runs on the framework's OpenMP team if the caller has one ([`team`]), and otherwise on the
//! library's own pool ([`pool`]). Either way the caller works too, tasks are claimed in order, and a
//! panic is raised on the caller once all tasks have ended.
#![allow(unsafe_code)]

mod cores;
mod float_mode;
mod helpers;
mod openmp;
mod pace;
mod pool;
mod shares;
mod tasks;
mod team;

use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use self::cores::Allowance;
use self::helpers::Helpers;
pub(crate) use self::helpers::{alone, on_pool};
pub(crate) use self::pace::for_bytes;
pub(crate) use self::pool::while_waiting;
pub(crate) use self::shares::Shares;
use self::tasks::Tasks;
use self::team::Team;
use super::lock;

/// The number of threads in the library's own pool, the caller's included. By default it is this
/// rank's share of the cores.
pub(crate) fn pool_size() -> usize {
    Allowance::get().pool
}

/// The most threads that a loop on this thread uses, the caller's included.
pub(crate) fn count() -> usize {
    match Team::get() {
        Some(team) if suits(team, usize::MAX) => team.size,
        _ if Helpers::allowed() == Helpers::Nobody => 1,
        _ => pool_size(),
    }
}

/// A team of under half the threads that the pool would use leaves enough cores free for the pool.
fn suits(team: Team, threads: usize) -> bool {
    2 * team.size >= threads.min(pool_size())
}

/// Calls `run` once for each of `0..tasks`, on at most `threads` threads.
///
/// With one thread or one task, no other thread is even started.
#[inline]
pub(crate) fn for_each(tasks: usize, threads: usize, run: impl Fn(usize) + Sync) {
    match threads.min(tasks) {
        threads @ 2.. if Helpers::allowed() != Helpers::Nobody => share_out(tasks, threads, &run),
        _ => (0..tasks).for_each(run),
    }
}

fn share_out(tasks: usize, threads: usize, run: &(dyn Fn(usize) + Sync)) {
    // SAFETY: neither the team nor the pool returns or unwinds before every task has ended.
    let tasks = unsafe { Tasks::new(tasks, run) };
    let team = Team::get().filter(|&team| suits(team, threads));
    // Loops within this one go to the pool.
    on_pool(|| match team {
        Some(team) => team.run(tasks, threads),
        None => pool::run(tasks, threads),
    });
}

/// Like [`for_each`] on every thread, for tasks that can fail. The error is that of the lowest task
/// that fails, and higher ones that have not begun by then are skipped.
pub(crate) fn try_for_each<E: Send + Sync>(
    tasks: usize,
    run: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    try_for_each_on(tasks, usize::MAX, run)
}

/// Like [`try_for_each`], on at most `threads` threads.
#[inline]
pub(crate) fn try_for_each_on<E: Send + Sync>(
    tasks: usize,
    threads: usize,
    run: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if threads.min(tasks) <= 1 {
        return (0..tasks).try_for_each(run);
    }
    let (lowest, failure) = (AtomicUsize::new(tasks), Mutex::new(None));
    for_each(tasks, threads, |task| {
        if task < lowest.load(Relaxed)
            && let Err(error) = run(task)
        {
            let mut failure = lock(&failure);
            if task < lowest.fetch_min(task, Relaxed) {
                *failure = Some(error);
            }
        }
    });
    lock(&failure).take().map_or(Ok(()), Err)
}

/// Like [`for_each_chunk`], for chunks that can fail. Chunks not begun by then are skipped.
pub(crate) fn try_for_each_chunk<T: Send, E: Send + Sync>(
    items: &mut [T],
    chunk_len: usize,
    run: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let tasks = items.len().div_ceil(chunk_len);
    let chunks = Mutex::new(items.chunks_mut(chunk_len).enumerate());
    try_for_each(tasks, |_| {
        let (index, chunk) = lock(&chunks).next().expect("one chunk for each task");
        run(index, chunk)
    })
}

/// Calls `run` on every thread with the index and the contents of each chunk of `items`.
pub(crate) fn for_each_chunk<T: Send>(
    items: &mut [T],
    chunk_len: usize,
    run: impl Fn(usize, &mut [T]) + Sync,
) {
    let Ok(()) = try_for_each_chunk(items, chunk_len, |index, chunk| {
        run(index, chunk);
        Ok::<_, Infallible>(())
    });
}

#[cfg(test)]
mod tests {
    use std::panic;

    use super::*;

    #[test]
    fn nested_calls_run_every_task_once() {
        let runs: Vec<_> = (0..40 * 50).map(|_| AtomicUsize::new(0)).collect();
        for_each(40, usize::MAX, |outer| {
            for_each(50, usize::MAX, |inner| {
                runs[outer * 50 + inner].fetch_add(1, Relaxed);
            });
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn work_that_is_done_alone_stays_on_its_thread() {
        let caller = std::thread::current().id();
        let slow_task = |_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            assert_eq!(std::thread::current().id(), caller);
        };
        alone(|| on_pool(|| for_each(20, usize::MAX, slow_task)));
        assert_eq!(alone(|| (count(), for_bytes(1 << 30, |threads| threads))), (1, 1));
        assert_eq!(count(), pool_size());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let outcome = panic::catch_unwind(|| for_each(64, 8, |task| assert_ne!(task, 33)));
        assert!(outcome.is_err());
        for_each(64, 8, |task| assert!(task < 64));
    }

    #[test]
    fn the_lowest_task_gives_the_error_even_if_it_fails_last() {
        let fail_from_five = |task| {
            if task == 5 {
                std::thread::sleep(std::time::Duration::from_millis(30));
            }
            if task >= 5 { Err(task) } else { Ok(()) }
        };
        assert_eq!(try_for_each(64, fail_from_five), Err(5));
    }
}
