//! The library's own threads.
//!
//! The caller works too, and waits only for tasks that a worker has begun. So a busy pool slows a
//! call but never blocks it, and calls may nest.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use crossbeam::utils::{Backoff, CachePadded};

use super::tasks::Tasks;
use super::{on_pool, pace, pool_size};
use crate::error::warn_of_fallback;
use crate::os::fork::PerProcess;

const POLL_EVERY: Duration = Duration::from_millis(20);

thread_local! {
    /// What this thread does while it waits for workers. Borrowed by [`while_waiting`].
    static POLL: Cell<Option<*const dyn Fn()>> = const { Cell::new(None) };
}

/// Runs every task, on at most `threads` threads.
pub(super) fn run(tasks: Tasks, threads: usize) {
    let call = pace::Call::begin();
    let job = Arc::new(Job {
        tasks,
        vacancies: AtomicUsize::new(Pool::get().workers.min(threads - 1)),
        finished: CachePadded::default(),
        caller: thread::current(),
        run_began: call.run_began,
    });
    job.invite();
    job.count_finished(job.tasks.work());
    job.wait();
    job.tasks.resume_panic();
}

struct Pool {
    jobs: Sender<Arc<Job>>,
    workers: usize,
}

impl Pool {
    fn get() -> &'static Self {
        static POOL: PerProcess<OnceLock<Pool>> = PerProcess::new();
        POOL.get().get_or_init(Self::start)
    }

    fn start() -> Self {
        let (jobs, inbox) = channel::unbounded::<Arc<Job>>();
        let spawn = |number| {
            let inbox = inbox.clone();
            thread::Builder::new()
                .name(format!("hostgather-{number}"))
                .spawn(move || serve(&inbox))
                .inspect_err(|error| warn_of_fallback!("going on with {number} threads: {error}"))
                .ok()
        };
        Self { jobs, workers: (1..pool_size()).map_while(spawn).count() }
    }
}

fn serve(inbox: &Receiver<Arc<Job>>) {
    let mut next = None;
    while let Some(job) = next.or_else(|| inbox.recv().ok()) {
        // Workers wake one another, so that the caller pays for only one.
        job.invite();
        job.invite();
        job.count_finished(job.tasks.help());
        next = take_within(inbox, pace::linger(job.run_began.elapsed()));
    }
}

/// Stays awake for that long, even if other workers take the jobs that come first.
fn take_within(inbox: &Receiver<Arc<Job>>, linger: Duration) -> Option<Arc<Job>> {
    let idle_since = Instant::now();
    while idle_since.elapsed() < linger {
        if !inbox.is_empty()
            && let Ok(job) = inbox.try_recv()
        {
            return Some(job);
        }
        thread::yield_now();
    }
    None
}

struct Job {
    tasks: Tasks,
    /// How many more workers may join.
    vacancies: AtomicUsize,
    finished: CachePadded<AtomicUsize>,
    caller: Thread,
    run_began: Instant,
}

impl Job {
    fn invite(self: &Arc<Self>) {
        let take_one = |left: usize| left.checked_sub(1);
        if self.tasks.has_unclaimed()
            && self.vacancies.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_ok()
        {
            // If no worker is left to receive it, the caller does every task.
            let _ = Pool::get().jobs.send(Arc::clone(self));
        }
    }

    fn count_finished(&self, done: usize) {
        if done > 0 && self.finished.fetch_add(done, Ordering::Release) + done == self.tasks.count {
            self.caller.unpark();
        }
    }

    fn wait(&self) {
        let backoff = Backoff::new();
        let is_under_way = || self.finished.load(Ordering::Acquire) < self.tasks.count;
        while is_under_way() {
            if !backoff.is_completed() {
                backoff.snooze();
            } else if let Some(poll) = POLL.take() {
                // Workers still use the caller's closure, so a panic has to wait for them.
                // SAFETY: `while_waiting` is further up this thread's stack, or it would be unset.
                self.tasks.catching(unsafe { &*poll });
                POLL.set(Some(poll));
                if is_under_way() {
                    thread::park_timeout(POLL_EVERY);
                }
            } else {
                thread::park();
            }
        }
    }
}

/// Runs `work`, and calls `poll` now and then whenever this thread is left waiting for others.
/// Where such calls nest, the outermost `poll` is the one that counts.
pub(crate) fn while_waiting<T>(poll: &dyn Fn(), work: impl FnOnce() -> T) -> T {
    struct Restore(Option<*const dyn Fn()>);

    impl Drop for Restore {
        fn drop(&mut self) {
            POLL.set(self.0);
        }
    }

    // SAFETY: only the lifetime changes, and `outer` withdraws the pointer however `work` ends.
    let poll = unsafe { std::mem::transmute::<&dyn Fn(), *const dyn Fn()>(poll) };
    let outer = Restore(POLL.get());
    POLL.set(outer.0.or(Some(poll)));
    // A thread that waits for an OpenMP team can do nothing else.
    on_pool(work)
}
