//! An epoch's requests to its threads for batches, and the threads' deliveries.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::maker::{Draft, Maker, Rows};
use super::writes::WatchedTables;
use crate::Result;
use crate::backend::Array;
use crate::os::threads;

/// Everything that determines one epoch's batches.
pub(super) struct Recipe {
    pub maker: Arc<Maker>,
    pub epoch: u64,
    /// `None` without a shuffle.
    pub shuffled: Option<Array>,
}

#[derive(Clone)]
pub(super) struct Request {
    /// One batch, or several [small](Maker::batches_a_request) ones that are gathered together.
    pub batches: Range<usize>,
    /// `None` for batches of the loader's own schedule.
    pub positions: Option<Arc<Vec<i64>>>,
    pub watched: Arc<WatchedTables>,
}

/// The finished batches of a request, with the tables and versions that their rows came from.
pub(super) struct Delivery {
    /// Those that have yet to be handed over.
    pub drafts: VecDeque<Draft>,
    watched: Arc<WatchedTables>,
    versions: Vec<u64>,
}

impl Recipe {
    pub(super) fn draft(&self, Request { batches, positions, watched }: &Request) -> Result<Draft> {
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

    pub(super) fn make_ahead(&self, request: Request) -> Result<Delivery> {
        let (mut whole, watched) = (self.draft(&request)?, Arc::clone(&request.watched));
        let versions = watched.versions();
        let mut gather =
            || self.maker.gather(&mut whole, &watched.tables, |at| !watched.is_changing(at));
        let drafts = if request.batches.len() == 1 {
            gather()?;
            [whole].into()
        } else {
            // With small batches the consumer is the bottleneck, and more threads would take its
            // core.
            threads::alone(gather)?;
            self.split(whole, &request)?
        };
        Ok(Delivery { drafts, watched, versions })
    }

    /// A draft for each batch of `request`, with its share of the rows of `whole`.
    fn split(&self, whole: Draft, request: &Request) -> Result<VecDeque<Draft>> {
        let each = request.batches.clone().map(|batch| batch..batch + 1);
        let lens: Vec<_> = each.clone().map(|one| self.maker.schedule.part(one).len()).collect();
        let draft = |batches| self.draft(&Request { batches, ..request.clone() });
        let mut drafts = each.map(draft).collect::<Result<VecDeque<_>>>()?;
        for (table, rows) in whole.rows.into_iter().enumerate() {
            let parts = rows.into_iter().flat_map(|rows| rows.array.split_rows(&lens));
            for (draft, array) in drafts.iter_mut().zip(parts) {
                draft.rows[table] = Some(Rows { array, cache_hits: 0 });
            }
        }
        Ok(drafts)
    }
}

impl Delivery {
    /// Drops the rows of any table that was written or replaced after they were gathered.
    pub(super) fn drop_stale_rows(&mut self, watched: &Arc<WatchedTables>) {
        if !Arc::ptr_eq(&self.watched, watched) {
            for draft in &mut self.drafts {
                draft.rows = watched.tables.all.iter().map(|_| None).collect();
            }
            (self.watched, self.versions) = (Arc::clone(watched), watched.versions());
        }
        for (table, version) in self.versions.iter_mut().enumerate() {
            let current = watched.version_at_handover(table);
            if std::mem::replace(version, current) != current {
                self.drafts.iter_mut().for_each(|draft| draft.rows[table] = None);
            }
        }
    }
}
