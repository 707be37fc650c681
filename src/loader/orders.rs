//! What an epoch asks of its threads, and what they deliver.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::maker::{Draft, Maker, Rows};
use super::writes::WatchedTables;
use crate::Result;
use crate::backend::{Array, Device};
use crate::os::threads;

/// What fixes every batch of one epoch.
pub(super) struct Recipe {
    pub maker: Arc<Maker>,
    pub epoch: u64,
    /// `None` without a shuffle.
    pub shuffled: Option<Array>,
}

pub(super) struct Order {
    /// One, unless they are [small](Maker::batches_an_order). They are then made as one large batch.
    pub batches: Range<usize>,
    /// `None` for batches of the loader's own schedule.
    pub positions: Option<Arc<Vec<i64>>>,
    pub watched: Arc<WatchedTables>,
}

/// An order that was made ahead, and the tables and the versions that its rows are from.
pub(super) struct Delivery {
    pub draft: Draft,
    watched: Arc<WatchedTables>,
    versions: Vec<u64>,
}

impl Recipe {
    pub(super) fn draft(&self, Order { batches, positions, watched }: &Order) -> Result<Draft> {
        let (maker, tables) = (&self.maker, &watched.tables);
        let seed = maker.seed_of(self.epoch, batches.start);
        match positions {
            Some(positions) => maker.draft(positions, seed, tables),
            None => {
                let positions =
                    maker.schedule.positions(batches.clone(), self.shuffled.as_ref())?;
                maker.draft(&positions, seed, tables)
            }
        }
    }

    pub(super) fn make_ahead(&self, order: Order) -> Result<Delivery> {
        let (mut draft, watched) = (self.draft(&order)?, order.watched);
        let versions = watched.versions();
        let mut gather =
            || self.maker.gather(&mut draft, &watched.tables, |at| !watched.is_changing(at));
        // With small batches the consumer is the bottleneck, and helpers would take its core.
        if order.batches.len() > 1 { threads::alone(gather) } else { gather() }?;
        Ok(Delivery { draft, watched, versions })
    }

    /// The one batch of `order`, with such rows as `whole` has. That begins with the batch `first`.
    pub(super) fn cut_from(&self, whole: &Draft, first: usize, order: &Order) -> Result<Draft> {
        let (mut draft, schedule) = (self.draft(order)?, &self.maker.schedule);
        let [skipped, len] =
            [first..order.batches.start, order.batches.clone()].map(|it| schedule.part(it).len());
        for (own, all) in draft.rows.iter_mut().zip(&whole.rows) {
            let Some(Rows { array: all, .. }) = all else { continue };
            let mut shape = SmallVec::<[usize; 4]>::from_slice(all.shape());
            let row_bytes = all.nbytes() / std::mem::replace(&mut shape[0], len).max(1);
            let mut array = Array::empty(&shape, all.dtype(), Device::CPU)?;
            let rows = &all.as_bytes()?[skipped * row_bytes..][..len * row_bytes];
            array.as_bytes_mut()?.copy_from_slice(rows);
            *own = Some(Rows { array, cache_hits: 0 });
        }
        Ok(draft)
    }
}

impl Delivery {
    /// Drops the rows that a gather from `watched` might not give now.
    pub(super) fn drop_stale_rows(&mut self, watched: &Arc<WatchedTables>) {
        if !Arc::ptr_eq(&self.watched, watched) {
            self.draft.rows = watched.tables.all.iter().map(|_| None).collect();
            (self.watched, self.versions) = (Arc::clone(watched), watched.versions());
        }
        let tables = self.draft.rows.iter_mut().zip(&mut self.versions);
        for (table, (rows, version)) in tables.enumerate() {
            let current = watched.version_at_handover(table);
            if std::mem::replace(version, current) != current {
                *rows = None;
            }
        }
    }
}
