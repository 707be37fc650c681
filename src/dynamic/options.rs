//! How a growing table admits, starts and evicts its rows.

use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Result};

/// The settings of a [`DynamicTable`](super::DynamicTable).
///
/// ```
/// use hostgather::{DynamicOptions, Eviction, Init};
///
/// let options = DynamicOptions::new()
///     .max_rows(1_000_000)
///     .evict(Eviction::LeastRecent)
///     .admit_after(2)
///     .max_waiting(100_000)
///     .init(Init::Uniform { low: -0.1, high: 0.1 })
///     .seed(7);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DynamicOptions {
    pub(super) max_rows: Option<usize>,
    pub(super) evict: Option<Eviction>,
    pub(super) admit_after: u32,
    pub(super) max_waiting: usize,
    pub(super) init: Init,
    pub(super) seed: u64,
}

/// Which id gives up its row when a table is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// "lru": the one that training has not looked up for longest.
    LeastRecent,
    /// "lfu": the one with the fewest lookups since it got its row, and of those the least recent.
    LeastFrequent,
}

/// The distribution of a new row's values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Init {
    /// Around 0, with that standard deviation.
    Normal { std: f32 },
    /// Between two bounds.
    Uniform { low: f32, high: f32 },
}

impl Default for DynamicOptions {
    fn default() -> Self {
        Self {
            max_rows: None,
            evict: None,
            admit_after: 1,
            // About as many as a hash table of 36 MB holds.
            max_waiting: 1_800_000,
            init: Init::Normal { std: 1.0 },
            seed: 0,
        }
    }
}

impl DynamicOptions {
    /// No limit, a row at an id's first sighting, and first values from N(0, 1) with a seed of 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most ids that have a row at one time. Going past it is an error, unless the table may
    /// evict.
    pub fn max_rows(self, max_rows: usize) -> Self {
        Self { max_rows: Some(max_rows), ..self }
    }

    /// Lets a full table take rows from old ids for new ones. It needs [`max_rows`](Self::max_rows).
    pub fn evict(self, eviction: Eviction) -> Self {
        Self { evict: Some(eviction), ..self }
    }

    /// How often training must have seen an id before it gets a row. Repeats in one batch count.
    pub fn admit_after(self, sightings: u32) -> Self {
        Self { admit_after: sightings, ..self }
    }

    /// Bounds the memory for ids that have no row yet. An id's sightings are remembered until at
    /// least this many other such ids have been seen since its last: by default 1.8 million.
    pub fn max_waiting(self, ids: usize) -> Self {
        Self { max_waiting: ids, ..self }
    }

    /// The distribution of a new row's values.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The seed of new rows' values, which depend only on it and on the row's raw id.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let counts = [
            ("max_rows", self.max_rows.unwrap_or(1)),
            ("admit_after", self.admit_after as usize),
            ("max_waiting", self.max_waiting),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(invalid!("{name} must be at least 1"));
        }
        if self.evict.is_some() && self.max_rows.is_none() {
            return Err(invalid!(
                "evict needs max_rows, since a table with no limit is never full"
            ));
        }
        match self.init {
            Init::Normal { std } if !(0.0..=f32::MAX).contains(&std) => {
                Err(invalid!("init's standard deviation must be finite and not negative: {std}"))
            }
            Init::Uniform { low, high } if !(0.0..=f32::MAX).contains(&(high - low)) => {
                Err(invalid!("init's bounds must be finite and in order, not {low} and {high}"))
            }
            _ => Ok(()),
        }
    }
}

impl FromStr for Eviction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "lru" => Ok(Self::LeastRecent),
            "lfu" => Ok(Self::LeastFrequent),
            _ => Err(invalid!("evict must be \"lru\" or \"lfu\", not {text:?}")),
        }
    }
}
