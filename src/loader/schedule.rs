//! Which seeds go into which batch.

use std::ops::Range;

use super::LoaderOptions;
use crate::graph::Random;
use crate::memory::fallible;
use crate::{Array, DType, Device, Result};

/// One rank's share of the seeds, cut into batches.
pub(super) struct Schedule {
    seeds: usize,
    rank: usize,
    world_size: usize,
    /// The number of seeds that this rank takes.
    share: usize,
    batch_size: usize,
    batches: usize,
    /// With `max_edges`, the positions of the seeds of each of this rank's batches. Any batches
    /// after these are empty.
    bounded: Option<Vec<Range<usize>>>,
}

impl Schedule {
    /// `options` must have passed their check.
    pub(super) fn new(seeds: usize, options: &LoaderOptions) -> Self {
        let LoaderOptions { batch_size, rank, world_size, drop_last, .. } = *options;
        let (share, batches) = if drop_last {
            let batches = seeds / world_size / batch_size;
            (batches * batch_size, batches)
        } else {
            let share = seeds.saturating_sub(rank).div_ceil(world_size);
            (share, seeds.div_ceil(world_size).div_ceil(batch_size))
        };
        Self { seeds, rank, world_size, share, batch_size, batches, bounded: None }
    }

    /// Batches of consecutive seeds with at most `max_edges` edges, dealt to the ranks in turn.
    /// `edges` has the most that each seed can bring.
    pub(super) fn within(
        max_edges: usize,
        edges: &[usize],
        options: &LoaderOptions,
    ) -> Result<Self> {
        let LoaderOptions { batch_size, rank, world_size, .. } = *options;
        let mut starts_batch: Vec<bool> = fallible::zeroed(edges.len())?;
        let (mut batches, mut size, mut total) = (0usize, 0, 0usize);
        for (starts_batch, &edges) in starts_batch.iter_mut().zip(edges) {
            *starts_batch = size % batch_size == 0 || total.saturating_add(edges) > max_edges;
            if *starts_batch {
                (batches, size, total) = (batches + 1, 0, 0);
            }
            (size, total) = (size + 1, total.saturating_add(edges));
        }
        // Every rank needs the same number of batches, so split the last seeds off into batches of
        // one.
        let short = (world_size - batches % world_size) % world_size;
        starts_batch
            .iter_mut()
            .rev()
            .filter(|starts| !**starts)
            .take(short)
            .for_each(|it| *it = true);

        let (batches, mut end) = (batches.div_ceil(world_size), 0);
        let all = starts_batch.chunk_by(|_, starts| !starts).map(|batch| {
            end += batch.len();
            end - batch.len()..end
        });
        let mut own = fallible::with_capacity(batches)?;
        own.extend(all.skip(rank).step_by(world_size));
        Ok(Self { batches, bounded: Some(own), ..Self::new(edges.len(), options) })
    }

    pub(super) fn batches(&self) -> usize {
        self.batches
    }

    /// The positions of this rank's seeds among all of them, in a random order.
    pub(super) fn shuffled(&self, mut random: Random) -> Result<Array> {
        // Unlike a vector's, an array's pages are huge, and are reused by the next epoch.
        let new = |len| Array::empty(&[len], DType::I64, Device::CPU);
        let mut all = new(self.seeds)?;
        let order: &mut [i64] = bytemuck::cast_slice_mut(all.as_bytes_mut()?);
        order.iter_mut().zip(0..).for_each(|(position, at)| *position = at);
        random.shuffle(order)?;
        if self.world_size == 1 {
            return Ok(all);
        }
        let (mut share, own) =
            (new(self.share)?, order.iter().skip(self.rank).step_by(self.world_size));
        let positions: &mut [i64] = bytemuck::cast_slice_mut(share.as_bytes_mut()?);
        positions.iter_mut().zip(own).for_each(|(position, &at)| *position = at);
        Ok(share)
    }

    /// The positions of some batches' seeds, from a [`shuffled`](Self::shuffled) order or as they
    /// come. With `max_edges` it is one batch.
    pub(super) fn positions(
        &self,
        batches: Range<usize>,
        order: Option<&Array>,
    ) -> Result<Vec<i64>> {
        if let Some(bounded) = &self.bounded {
            let positions = bounded.get(batches.start).cloned().unwrap_or(0..0);
            return fallible::collect(positions.map(|at| at as i64));
        }
        let order = order.map(Array::as_slice::<i64>).transpose()?;
        let in_turn = |at| (self.rank + at * self.world_size) as i64;
        fallible::collect(self.part(batches).map(|at| order.map_or(in_turn(at), |order| order[at])))
    }

    /// The range of this rank's seeds, in the epoch's order, that these batches cover.
    pub(super) fn part(&self, batches: Range<usize>) -> Range<usize> {
        // A rank with one seed fewer than others may have none left for its last batch. That one
        // then takes a seed from the batch before, if it has one to spare.
        let start = |batch: usize| match batch.saturating_mul(self.batch_size) {
            start if start < self.share => start,
            _ if batch < self.batches && self.share >= self.batches => self.share - 1,
            _ => self.share,
        };
        start(batches.start)..start(batches.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(seeds: usize, options: &LoaderOptions) -> Vec<Vec<i64>> {
        let schedule = Schedule::new(seeds, options);
        let order = schedule.shuffled(Random::new(&[1])).unwrap();
        (0..schedule.batches())
            .map(|batch| schedule.positions(batch..batch + 1, Some(&order)).unwrap())
            .collect()
    }

    #[test]
    fn ranks_get_as_many_batches_and_every_seed_once() {
        for (seeds, size, world) in
            (0..40).flat_map(|n| (1..6).flat_map(move |b| (1..5).map(move |w| (n, b, w))))
        {
            for drop_last in [false, true] {
                let options =
                    |rank| LoaderOptions::new(size).shard(rank, world).drop_last(drop_last);
                let ranks: Vec<_> = (0..world).map(|rank| batches(seeds, &options(rank))).collect();
                assert!(ranks.iter().all(|rank| rank.len() == ranks[0].len()));
                let all = ranks.concat();
                let smallest = if drop_last { size } else { usize::from(seeds >= all.len()) };
                assert!(all.iter().all(|batch| (smallest..=size).contains(&batch.len())));
                let mut taken = all.concat();
                let expected = if drop_last { seeds - seeds % (size * world) } else { seeds };
                assert_eq!(taken.len(), expected);
                taken.sort_unstable();
                taken.dedup();
                assert_eq!(taken.len(), expected);
            }
        }
    }
}
