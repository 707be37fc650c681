//! Finding each id's gradient in that of its bag, so that no row is made for each id.

use super::HostRows;
use super::arithmetic::{Arithmetic, Real, RowLoop};
use super::lanes::{Lanes, update};
use super::line::Prefetcher;
use crate::Result;
use crate::backend::bags::{HostBags, Pooling, Weights};
use crate::memory::{Pooled, fallible};
use crate::os::{stop, threads};
use crate::tensor::{Float, NO_ROW, Stored};

/// Rows of floats in host memory.
#[derive(Clone, Copy)]
pub(crate) struct FloatRows {
    pub rows: HostRows,
    pub float: Float,
}

/// The gradient of each id of a step, by its [place](super::touches::Touches).
pub(super) struct Gradients<'a> {
    /// One for each bag or, without bags, for each position.
    given: FloatRows,
    /// For each position. Empty if places are the rows of `given`.
    bag_of: Vec<u32>,
    shares: Shares<'a>,
}

/// How much of its bag's gradient an id gets.
enum Shares<'a> {
    Whole,
    /// For each position.
    Weights(&'a Weights<'a>),
    /// For each bag: one over the number of its rows.
    Equal(Vec<f64>),
    /// For each column of each bag: the position whose row had the largest value, and gets it all.
    Winners(Vec<u32>),
}

impl<'a> Gradients<'a> {
    /// `rows` are what the ids name, with [`NO_ROW`] for those that name none; fewer than 2^32.
    ///
    /// # Safety
    /// `rows` must be rows of `table`, which nothing writes meanwhile.
    pub(super) unsafe fn new(
        given: FloatRows,
        bags: Option<&'a HostBags<'a>>,
        rows: &[u64],
        table: FloatRows,
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let Some(bags) = bags else {
            return Ok(Self { given, bag_of: Vec::new(), shares: Shares::Whole });
        };
        let (count, mut bag_of) = (bags.offsets.bags(), Vec::new());
        if !Self::depend_on_bag_alone(bags) {
            fallible::reserve(&mut bag_of, rows.len())?;
            (0..count).for_each(|bag| bag_of.resize(bags.offsets.start(bag + 1), bag as u32));
        }
        let members = |bag| match (&rows[bags.offsets.positions(bag)], bags.padding_row) {
            (rows, Some(padding_row)) => rows.iter().filter(|&&row| row != padding_row).count(),
            (rows, None) => rows.len(),
        };
        let shares = match (bags.mode, &bags.weights) {
            (Pooling::Sum, None) => Shares::Whole,
            (Pooling::Sum, Some(weights)) => Shares::Weights(weights),
            (Pooling::Mean, _) => {
                Shares::Equal(fallible::collect((0..count).map(|bag| 1.0 / members(bag) as f64))?)
            }
            (Pooling::Max, _) => {
                // SAFETY: `new` requires what `winners` does: `rows` are the table's, and nothing
                // writes them.
                Shares::Winners(unsafe { winners(bags, rows, table, arithmetic) }?)
            }
        };
        Ok(Self { given, bag_of, shares })
    }

    /// Whether all ids of a bag have the same gradient, so that their place is their bag.
    pub(super) fn depend_on_bag_alone(bags: &HostBags<'_>) -> bool {
        bags.mode != Pooling::Max && bags.weights.is_none()
    }

    /// Whether each column of a bag's gradient goes to an id of its own.
    pub(super) fn has_winners(&self) -> bool {
        matches!(self.shares, Shares::Winners(_))
    }

    /// A copy that a loop can keep in registers. `float` is the given rows' type.
    #[inline(always)]
    pub(super) fn reader(&self, float: Float) -> Reader<'_> {
        Reader {
            given: FloatRows { float, ..self.given },
            bag_of: &self.bag_of,
            shares: &self.shares,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    given: FloatRows,
    bag_of: &'a [u32],
    shares: &'a Shares<'a>,
}

impl Reader<'_> {
    /// Which of the given rows holds the gradient of the id at `place`.
    #[inline(always)]
    pub(super) fn row(self, place: usize) -> usize {
        self.bag_of.get(place).map_or(place, |&bag| bag as usize)
    }

    /// Prefetches what [`row`](Self::row) and the id's share will need.
    #[inline(always)]
    pub(super) fn ask_for_place(self, place: usize, prefetcher: Prefetcher) {
        if !self.bag_of.is_empty() {
            prefetcher.ask(self.bag_of.as_ptr().wrapping_add(place).cast());
            if let Shares::Weights(weights) = self.shares {
                prefetcher.ask(weights.address(place));
            }
        }
    }

    /// Adds the gradient of the id at `place` to `sums`.
    ///
    /// # Safety
    /// The given rows must be readable, one for each bag or position, and as wide as `lanes` reads.
    #[inline(always)]
    pub(super) unsafe fn add_to<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
        place: usize,
        sums: &mut [[T; N]],
        may_have_winners: bool,
    ) {
        let bag = self.row(place);
        let (from, row) = (Stored::Float(self.given.float), self.given.rows.row(bag));
        let share = T::from_f64(match self.shares {
            Shares::Weights(weights) => weights.get(place),
            Shares::Equal(shares) => shares[bag],
            Shares::Winners(winners) if may_have_winners => {
                let winners = &winners[bag * lanes.elements()..];
                // SAFETY: the row is the bag's.
                return unsafe {
                    lanes.read(
                        from,
                        row,
                        sums,
                        #[inline(always)]
                        |sum, gradient, column| {
                            let winners = &winners[column..][..N];
                            let won = |lane: usize| winners[lane] == place as u32;
                            update(sum, |lane, old| {
                                old + if won(lane) { gradient[lane] } else { T::ZERO }
                            });
                        },
                    );
                };
            }
            _ => 1.0,
        });
        // SAFETY: the row is the bag's, or the position's.
        unsafe {
            lanes.read(
                from,
                row,
                sums,
                #[inline(always)]
                |sum, gradient, _| update(sum, |lane, old| old + share * gradient[lane]),
            );
        }
    }
}

/// Finds again, for each column of each bag, the first position whose row has the largest value.
///
/// # Safety
/// As for [`Gradients::new`].
unsafe fn winners(
    bags: &HostBags<'_>,
    rows: &[u64],
    table: FloatRows,
    arithmetic: Arithmetic,
) -> Result<Vec<u32>> {
    const BAGS_PER_TASK: usize = 64;
    let task_len = BAGS_PER_TASK * arithmetic.elements;
    let mut winners = fallible::zeroed(bags.offsets.bags() * arithmetic.elements)?;
    threads::try_for_each_chunk(&mut winners, task_len, |task, winners| -> Result<()> {
        stop::check()?;
        let (first_bag, largest) = (task * BAGS_PER_TASK, Pooled::take(arithmetic.buffer_bytes())?);
        // SAFETY: the caller answers for the rows.
        unsafe { arithmetic.run(FindWinners { bags, rows, table, first_bag, winners, largest }) };
        Ok(())
    })?;
    Ok(winners)
}

/// `rows` must be readable rows of `table`, or [`NO_ROW`].
struct FindWinners<'a> {
    bags: &'a HostBags<'a>,
    rows: &'a [u64],
    table: FloatRows,
    first_bag: usize,
    winners: &'a mut [u32],
    largest: Pooled,
}

impl RowLoop for FindWinners<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        const ROWS_AHEAD: usize = 8;
        let Self { bags, rows, table, first_bag, winners, mut largest } = self;
        let (largest, prefetcher) = (lanes.chunks(largest.bytes_mut()), Prefetcher::new());
        for (bag, winners) in (first_bag..).zip(winners.chunks_mut(lanes.elements())) {
            let members =
                bags.offsets.positions(bag).filter(|&at| Some(rows[at]) != bags.padding_row);
            for (member, position) in members.enumerate() {
                if let Some(&ahead) = rows.get(position + ROWS_AHEAD).filter(|&&row| row != NO_ROW)
                {
                    prefetcher.ask_for_row(table.rows.row(ahead as usize), table.rows.row_bytes);
                }
                let mut compare = |largest: &mut [T; N], row: [T; N], column: usize| {
                    let (old, winners) = (*largest, winners[column..].first_chunk_mut::<N>());
                    let wins = |lane: usize| member == 0 || row[lane] > old[lane];
                    let winners = winners.expect("a chunk lies within its row");
                    update(winners, |lane, other| if wins(lane) { position as u32 } else { other });
                    update(largest, |lane, old| if wins(lane) { row[lane] } else { old });
                };
                match rows[position] {
                    NO_ROW => (largest.iter_mut().enumerate()).for_each(|(index, largest)| {
                        compare(largest, [T::ZERO; N], lanes.first_column(index));
                    }),
                    // SAFETY: it is a row of the table.
                    row => unsafe {
                        let row = table.rows.row(row as usize);
                        lanes.read(Stored::Float(table.float), row, largest, compare);
                    },
                }
            }
        }
    }
}
