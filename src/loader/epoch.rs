//! Running ahead of the consumer.
//!
//! The consumer orders a batch each time that it takes one, so the number under way is bounded, and
//! no thread ever blocks on handing one over. Each order has its own channel, which keeps the
//! batches in sequence however the threads finish.

use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Select, Sender};

use super::{Batch, Job};
use crate::backend::Stream;
use crate::backend::runtime::{Context, run_in_background};
use crate::graph::Random;
use crate::os::fork::ProcessBound;
use crate::os::{lock, threads};
use crate::{Error, Result};

/// The batches of one epoch, in order.
///
/// A batch that fails gives its error in its own place, and those after it still follow. Dropping
/// the iterator waits only for the batches that threads have already begun.
pub struct Epoch {
    recipe: Arc<Recipe>,
    /// The batches that the consumer has yet to take.
    left: Range<usize>,
    workers: Option<ProcessBound<Mutex<Workers>>>,
}

struct Recipe {
    job: Arc<Job>,
    epoch: u64,
    /// `None` without a shuffle.
    order: Option<Vec<i64>>,
}

impl Recipe {
    fn make(&self, batch: usize) -> Result<Batch> {
        let Job { options, schedule, .. } = &*self.job;
        let key = [options.seed, self.epoch, options.rank as u64, batch as u64];
        self.job
            .make_batch(&schedule.positions(batch, self.order.as_deref()), Random::new(&key).next())
    }
}

/// A batch, its error, or the panic that it caused.
type Outcome = thread::Result<Result<Batch>>;
type Order = (usize, Sender<Outcome>);

struct Workers {
    /// `None` only while dropping.
    orders: Option<Sender<Order>>,
    unclaimed: Receiver<Order>,
    /// Oldest first.
    deliveries: VecDeque<Receiver<Outcome>>,
    unordered: Range<usize>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    fn start(recipe: &Arc<Recipe>, depth: usize) -> Result<Self> {
        let (orders, unclaimed) = channel::unbounded::<Order>();
        let mut workers = Self {
            orders: Some(orders),
            unclaimed,
            deliveries: VecDeque::new(),
            unordered: 0..recipe.job.schedule.batches(),
            threads: Vec::new(),
        };
        for number in 0..recipe.job.options.threads.unwrap_or_else(threads::count).min(depth) {
            let (recipe, orders) = (Arc::clone(recipe), workers.unclaimed.clone());
            let work = move || {
                run_in_background();
                for (batch, delivery) in orders {
                    // If the consumer has left, the batch is dropped here.
                    let _ =
                        delivery.send(panic::catch_unwind(AssertUnwindSafe(|| recipe.make(batch))));
                }
            };
            let thread = thread::Builder::new().name(format!("hg-loader-{number}")).spawn(work);
            workers
                .threads
                .push(thread.map_err(|error| Error::io("start a loader thread", error))?);
        }
        (0..depth).for_each(|_| workers.order_one());
        Ok(workers)
    }

    fn order_one(&mut self) {
        if let Some((batch, orders)) = self.unordered.next().zip(self.orders.as_ref()) {
            let (delivery, awaited) = channel::bounded(1);
            orders.send((batch, delivery)).expect("`unclaimed` keeps the channel open");
            self.deliveries.push_back(awaited);
        }
    }

    fn take(&mut self) -> Result<Batch> {
        let delivery = self.deliveries.pop_front().expect("the next batch is always on order");
        let outcome = delivery.recv().expect("a thread answers every order");
        self.order_one();
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.orders = None;
        self.unclaimed.try_iter().for_each(drop);
        // A panic while making a batch was caught, and any other has already been printed.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Epoch {
    pub(super) fn start(job: Arc<Job>, epoch: u64) -> Result<Self> {
        let Job { options, schedule, .. } = &*job;
        let order = options.shuffle.then(|| schedule.shuffled(Random::new(&[options.seed, epoch])));
        let (left, depth) = (0..schedule.batches(), options.prefetch.min(schedule.batches()));
        let recipe = Arc::new(Recipe { job, epoch, order });
        let workers = (depth > 0).then(|| Workers::start(&recipe, depth)).transpose()?;
        Ok(Self { recipe, left, workers: workers.map(|workers| ProcessBound::new(workers.into())) })
    }

    /// Waits for the next batch for at most `timeout`. Returns whether [`next`](Self::next) can now
    /// be called without waiting for another thread.
    #[doc(hidden)]
    pub fn wait(&self, timeout: Duration) -> bool {
        let Some(workers) = self.workers.as_ref().and_then(ProcessBound::get) else {
            return true;
        };
        lock(workers).deliveries.front().is_none_or(|delivery| {
            let mut select = Select::new();
            select.recv(delivery);
            select.ready_timeout(timeout).is_ok()
        })
    }
}

impl Iterator for Epoch {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let batch = self.left.next()?;
        // A forked child has none of the threads, so it makes the same batches by itself.
        Some(match self.workers.as_ref().and_then(ProcessBound::get) {
            Some(workers) => {
                let context = self.recipe.job.side_stream.get().get().and_then(Stream::own_context);
                let reclaimed = context.map_or(Ok(()), Context::reclaim);
                reclaimed.and(lock(workers).take())
            }
            None => self.recipe.make(batch),
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl ExactSizeIterator for Epoch {}

impl FusedIterator for Epoch {}

impl fmt::Debug for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Epoch({}, {} batches left)", self.recipe.epoch, self.left.len())
    }
}
