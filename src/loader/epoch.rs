//! The batches of one epoch, in order.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::maker::Draft;
use super::requests::{Delivery, Recipe, Request};
use super::workers::Workers;
use super::writes::WatchedTables;
use super::{Batch, IntoTables, Loader, LoaderStats};
use crate::backend::runtime::Context;
use crate::backend::{Array, ArrayRef, Stream};
use crate::graph::Integers;
use crate::os::fork::ProcessBound;
use crate::os::{lock, threads};
use crate::{Error, Result, TypedBatch};

/// The batches of one epoch of a [`Loader`], in order.
///
/// A batch that fails gives its error in its own place, and those after it still follow. Dropping
/// the iterator stops the batches that threads have begun, and waits for those threads.
pub struct Epoch<B = Batch> {
    recipe: Arc<Recipe>,
    watched: Arc<WatchedTables>,
    /// The numbers of the batches that the consumer has yet to take.
    left: Range<usize>,
    /// The seed positions of the batches that came from `push`, which are the last in `left`.
    pushed: VecDeque<Arc<Vec<i64>>>,
    /// `None` if each batch is made only when it is asked for.
    ahead: Option<ProcessBound<Ahead>>,
    /// The first batch that the workers have not been asked for.
    unrequested: usize,
    /// The request that the next batch belongs to, if it has been received already.
    received: Option<Received>,
    present: fn(TypedBatch) -> B,
}

/// An [`Epoch`] of a [`TypedLoader`](crate::TypedLoader).
pub type TypedEpoch = Epoch<TypedBatch>;

/// Who makes batches before they are asked for.
enum Ahead {
    Workers(Mutex<Workers>),
    /// The consumer fills the requests itself, since the epoch is too brief for threads.
    Consumer,
}

struct Received {
    batches: Range<usize>,
    /// `None` if a request of several batches failed. Each is then made, or fails, by itself.
    delivery: Option<Delivery>,
}

impl<B> Epoch<B> {
    /// An epoch that begins with the first `batches` of the loader's schedule.
    pub(super) fn start(
        loader: &Loader<B>,
        epoch: u64,
        shuffled: Option<Array>,
        batches: usize,
    ) -> Result<Self> {
        let recipe = Arc::new(Recipe { maker: Arc::clone(&loader.maker), epoch, shuffled });
        let options = &loader.maker.options;
        let depth = options.prefetch.min(loader.len().max(1));
        // An epoch with no batches yet may be pushed any number.
        let may_choose = depth > 0 && batches > 0 && options.threads.is_none();
        let start = || {
            if may_choose && loader.maker.is_brief(batches, &loader.tables) {
                return Ok(Ahead::Consumer);
            }
            let threads = options.threads.unwrap_or_else(threads::count).min(depth);
            Workers::start(&recipe, threads, depth).map(|workers| Ahead::Workers(workers.into()))
        };
        let mut epoch = Self {
            ahead: (depth > 0).then(start).transpose()?.map(ProcessBound::new),
            unrequested: 0,
            received: None,
            recipe,
            watched: WatchedTables::new(Arc::clone(&loader.tables)).into(),
            left: 0..batches,
            pushed: VecDeque::new(),
            present: loader.present,
        };
        epoch.request_ahead();
        Ok(epoch)
    }

    /// Adds a batch to the end of the epoch: that of the loader's seeds at `positions`.
    ///
    /// See the example on [`Loader::open_epoch`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless the positions are integers, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless they are 1-D and contiguous, and
    /// fit `int64`. One that names no seed fails its own batch, later.
    pub fn push<'a>(&mut self, positions: impl Into<ArrayRef<'a>>) -> Result<()> {
        self.pushed.push_back(Integers::new(positions.into(), "positions")?.to_vec()?.into());
        self.left.end += 1;
        self.request_ahead();
        Ok(())
    }

    /// Gathers the remaining batches from these tables instead, as when a framework has moved one.
    /// The errors are those of [`Loader::with_tables`].
    #[doc(hidden)]
    pub fn set_tables(&mut self, tables: impl IntoTables<Batch = B>) -> Result<()> {
        self.watched = WatchedTables::new(self.recipe.maker.accept(&tables.into_tables())?).into();
        Ok(())
    }

    /// Notes that a framework has written directly to the table with this index, so that rows
    /// gathered ahead from it are stale.
    #[doc(hidden)]
    pub fn mark_written(&self, table: usize) {
        self.watched.mark_written(table);
    }

    /// Waits for the next batch for at most `timeout`. Returns whether [`next`](Self::next) can now
    /// be called without waiting for another thread.
    #[doc(hidden)]
    pub fn wait(&self, timeout: Duration) -> bool {
        let started = Instant::now();
        let is_ready = self.received.is_some()
            || self.workers().is_none_or(|workers| lock(workers).wait(timeout));
        self.count_wait(started);
        is_ready
    }

    fn count_wait(&self, started: Instant) {
        let waiting = started.elapsed();
        self.recipe.maker.counters.add(&LoaderStats { waiting, ..LoaderStats::default() });
    }

    /// A forked child makes the same batches one at a time. It has none of the threads, and the
    /// parent's watches would miss its writes through other tables.
    fn ahead(&self) -> Option<&Ahead> {
        self.ahead.as_ref()?.get()
    }

    fn workers(&self) -> Option<&Mutex<Workers>> {
        match self.ahead()? {
            Ahead::Workers(workers) => Some(workers),
            Ahead::Consumer => None,
        }
    }

    fn first_pushed(&self) -> usize {
        self.left.end - self.pushed.len()
    }

    /// A request for up to `most` batches, from `first` on.
    fn request(&self, first: usize, most: usize) -> Request {
        let pushed = first.checked_sub(self.first_pushed());
        let positions = pushed.map(|at| Arc::clone(&self.pushed[at]));
        let end = if pushed.is_some() { first + 1 } else { self.first_pushed().min(first + most) };
        Request { batches: first..end, positions, watched: Arc::clone(&self.watched) }
    }

    /// Requests start small and double, so that the first batch does not wait for many others.
    fn request_from(&self, first: usize) -> Request {
        self.request(
            first,
            self.recipe.maker.batches_a_request(&self.watched.tables).min(first.max(4)),
        )
    }

    fn request_ahead(&mut self) {
        let Some(mut workers) = self.workers().map(lock) else { return };
        let (maker, mut unrequested) = (&self.recipe.maker, self.unrequested);
        while unrequested < self.left.end && workers.outstanding() < maker.options.prefetch {
            let request = self.request_from(unrequested);
            unrequested = request.batches.end;
            workers.request(request);
        }
        drop(workers);
        self.unrequested = unrequested;
    }

    fn receive(&self, workers: &Mutex<Workers>) -> Result<Received> {
        let context = self.recipe.maker.side_stream.get().get().and_then(Stream::own_context);
        let reclaimed = context.map_or(Ok(()), Context::reclaim);
        let (batches, delivery) = lock(workers).take();
        match reclaimed.and(delivery) {
            Err(error) if batches.len() == 1 => Err(error),
            delivery => Ok(Received { batches, delivery: delivery.ok() }),
        }
    }

    /// The next batch, with any rows that went stale gathered again.
    fn complete_draft(&mut self, batch: usize) -> Result<Draft> {
        self.received = match (self.received.take(), self.ahead()) {
            (_, None) => None,
            (Some(received), _) => Some(received),
            (None, Some(Ahead::Workers(workers))) => Some(self.receive(workers)?),
            (None, Some(Ahead::Consumer)) => {
                let request = self.request_from(batch);
                let batches = request.batches.clone();
                Some(Received { batches, delivery: self.recipe.make_ahead(request).ok() })
            }
        };
        let (maker, tables) = (&self.recipe.maker, &self.watched.tables);
        let Some(Received { delivery: Some(delivery), .. }) = &mut self.received else {
            let mut draft = self.recipe.draft(&self.request(batch, 1))?;
            return maker.gather(&mut draft, tables, |_| true).map(|()| draft);
        };
        delivery.drop_stale_rows(&self.watched);
        let mut draft = delivery.drafts.pop_front().expect("there is a draft for each batch");
        match maker.gather(&mut draft, tables, |_| true) {
            Err(Error::Interrupted) => {
                delivery.drafts.push_front(draft);
                Err(Error::Interrupted)
            }
            outcome => outcome.map(|()| draft),
        }
    }
}

impl<B> Iterator for Epoch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let (batch, started) = (self.left.clone().next()?, Instant::now());
        let draft = self.complete_draft(batch);
        // An interrupted batch has not failed, so the next call tries it again.
        if !matches!(draft, Err(Error::Interrupted)) {
            if self.left.len() == self.pushed.len() {
                self.pushed.pop_front();
            }
            self.left.start += 1;
            self.received.take_if(|received| received.batches.end == self.left.start);
            self.request_ahead();
        }
        let batch = draft.map(|draft| self.recipe.maker.finish(draft, &self.watched.tables));
        self.count_wait(started);
        Some(batch.map(self.present))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl<B> ExactSizeIterator for Epoch<B> {}

impl<B> fmt::Debug for Epoch<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Epoch({}, {} batches left)", self.recipe.epoch, self.left.len())
    }
}
