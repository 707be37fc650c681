//! Running ahead of the consumer.
//!
//! The consumer requests a batch each time that it takes one, so the number under way is bounded,
//! and no thread ever blocks on handing one over. Each request has its own channel, which keeps the
//! batches in sequence however the threads finish.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Select, Sender};

use super::requests::{Delivery, Recipe, Request};
use crate::backend::runtime::run_in_background;
use crate::memory::fallible;
use crate::os::limits::MemoryLimits;
use crate::os::stop;
use crate::{Error, Result};

/// What a request's channels and an empty batch take, rounded up.
const BYTES_A_REQUEST: usize = 2048;
/// For fewer requests, skip the memory check: reading the limits is slow.
const FEWEST_CHECKED_REQUESTS: usize = 1 << 12;

/// A batch, its error, or the panic that it caused.
type Outcome = thread::Result<Result<Delivery>>;

pub(super) struct Workers {
    /// `None` only while dropping.
    requests: Option<Sender<(Request, Sender<Outcome>)>>,
    unclaimed: Receiver<(Request, Sender<Outcome>)>,
    /// Oldest first, each with the batches that it is for.
    deliveries: VecDeque<(Range<usize>, Receiver<Outcome>)>,
    stop: stop::Flag,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    /// Threads for up to `depth` requests at a time.
    pub(super) fn start(recipe: &Arc<Recipe>, threads: usize, depth: usize) -> Result<Self> {
        if depth >= FEWEST_CHECKED_REQUESTS {
            // Channels abort when they cannot allocate, so check first that the memory is there.
            let bytes = depth.saturating_mul(BYTES_A_REQUEST);
            MemoryLimits::now().check(bytes)?;
            std::hint::black_box(fallible::with_capacity::<u8>(bytes)?);
        }
        let (requests, unclaimed) = channel::unbounded();
        let mut workers = Self {
            requests: Some(requests),
            unclaimed,
            deliveries: VecDeque::new(),
            stop: stop::Flag::default(),
            threads: Vec::new(),
        };
        for number in 0..threads {
            let (recipe, requests) = (Arc::clone(recipe), workers.unclaimed.clone());
            let stop = Some(workers.stop.clone());
            let work = move || {
                run_in_background();
                for (request, delivery) in requests {
                    let make = || stop::obeying(stop.clone(), || recipe.make_ahead(request));
                    // If the consumer has left, the batch is dropped here.
                    let _ = delivery.send(panic::catch_unwind(AssertUnwindSafe(make)));
                }
            };
            let thread = thread::Builder::new().name(format!("hg-loader-{number}")).spawn(work);
            workers
                .threads
                .push(thread.map_err(|error| Error::io("start a loader thread", error))?);
        }
        Ok(workers)
    }

    /// The number of requests that have not been taken.
    pub(super) fn outstanding(&self) -> usize {
        self.deliveries.len()
    }

    pub(super) fn request(&mut self, request: Request) {
        let (delivery, awaited) = channel::bounded(1);
        let requests = self.requests.as_ref().expect("taken only while dropping");
        self.deliveries.push_back((request.batches.clone(), awaited));
        requests.send((request, delivery)).expect("`unclaimed` keeps the channel open");
    }

    /// Whether the oldest request, if there is one, is ready within `timeout`.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        self.deliveries.front().is_none_or(|(_, delivery)| {
            let mut select = Select::new();
            select.recv(delivery);
            select.ready_timeout(timeout).is_ok()
        })
    }

    /// Waits for the oldest request.
    pub(super) fn take(&mut self) -> (Range<usize>, Result<Delivery>) {
        let (batches, delivery) =
            self.deliveries.pop_front().expect("the next batch was requested");
        let outcome = delivery.recv().expect("a thread answers every request");
        (batches, outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.requests = None;
        self.unclaimed.try_iter().for_each(drop);
        self.stop.raise();
        // A panic while making a batch was caught, and any other has already been printed.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
