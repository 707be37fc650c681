//! Tables that are keyed by raw ids, and grow as training meets new ones.
//!
//! ```text
//! raw ids --map--> row numbers --gather, step--> columns: the rows, and each optimiser's state
//!    |                 |
//!    | unknown         +--> scores (for eviction), holds (until the step), changes (for a server)
//!    +--> sightings --due--> a free, an evicted or a new row
//! ```
//!
//! One lock covers all of that. Gathers and steps are those of a plain table.

mod admission;
mod arrays;
mod changes;
mod checkpoint;
mod columns;
mod contents;
mod first_values;
mod holds;
mod lookup;
mod optimizer;
mod options;
mod parts;
mod scores;
mod sightings;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

pub use self::arrays::NamedArrays;
use self::contents::{Contents, Exchange};
pub use self::lookup::{Lookup, Wanted};
pub use self::optimizer::DynamicOptimizer;
pub use self::options::{DynamicOptions, Eviction, Init};
use crate::Result;
use crate::error::invalid;
use crate::ids::{IdList, OwnedIds, RawIds, Reader};
use crate::memory::fallible;
use crate::os::fork::ProcessBound;
use crate::os::messages;

/// A table of `float32` rows that are named by raw ids: any 64-bit integers, or text.
///
/// It starts empty, and grows without copying its rows. No two ids ever share a row.
///
/// ```
/// use hostgather::*;
///
/// let zeros = DynamicOptions::new().init(Init::Normal { std: 0.0 });
/// let (items, options) = (DynamicTable::new(2, zeros)?, GatherOptions::new());
/// let sgd = DynamicOptimizer::new(&items, Algorithm::Sgd, Hyperparameters::new(1.0))?;
///
/// // Training gives each new id a row.
/// let lookup = items.admit(&["tea", "jam"], None)?;
/// assert_eq!(items.gather(&lookup, &options)?.shape(), [2, 2]);
/// sgd.step(&lookup, &[-1f32, -2., -3., -4.], &WriteOptions::new())?;
///
/// // Reading by raw id adds nothing, and an unknown one gives zeros.
/// assert_eq!(items.gather(&["jam", "ham"], &options)?.as_slice::<f32>()?, [3., 4., 0., 0.]);
/// assert_eq!((items.remove(&["tea"])?, items.len()?), (1, 1));
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// Clones are the same table, and any number of threads may use it at once. In a forked child every
/// call is an [`InvalidArgument`](crate::Error::InvalidArgument), since the child would share the
/// rows and not the ids.
#[derive(Clone)]
pub struct DynamicTable {
    shared: Arc<Shared>,
}

struct Shared {
    number: u64,
    dim: usize,
    contents: ProcessBound<RwLock<Contents>>,
}

/// Unique in a process.
fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl DynamicTable {
    /// An empty table whose rows will have `dim` floats.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `dim` is 0, or an option is out of its
    /// range.
    pub fn new(dim: usize, options: DynamicOptions) -> Result<Self> {
        if dim == 0 {
            return Err(invalid!("a row must have at least one element"));
        }
        options.check()?;
        let contents = ProcessBound::new(RwLock::new(Contents::new(dim, options)?));
        Ok(Self { shared: Arc::new(Shared { number: next_number(), dim, contents }) })
    }

    /// The number of floats in a row.
    pub fn dim(&self) -> usize {
        self.shared.dim
    }

    /// The number of ids that have a row.
    ///
    /// # Errors
    /// Only in a forked child.
    #[expect(clippy::len_without_is_empty, reason = "it can fail, so it is no plain length")]
    pub fn len(&self) -> Result<usize> {
        self.read(|contents| Ok(contents.map.len()))
    }

    /// The size of the rows, of every optimiser's state, and of what is kept for each of their ids.
    ///
    /// # Errors
    /// Only in a forked child.
    pub fn nbytes(&self) -> Result<usize> {
        self.read(|contents| Ok(contents.nbytes()))
    }

    /// The ids that have a row, in order: integers by value, and text by its bytes.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the copy does not fit.
    pub fn ids(&self) -> Result<OwnedIds> {
        self.read(|contents| contents.map.ids_of(&contents.sorted_rows()?)?.to_owned_ids())
    }

    /// Takes away those ids' rows and their state, and returns how many had one.
    ///
    /// An id that comes back starts afresh. Its row's memory is kept for later ids.
    ///
    /// See the example on [`DynamicTable`].
    ///
    /// # Errors
    /// Those of [`find`](Self::find).
    pub fn remove<'a>(&self, ids: impl Into<RawIds<'a>>) -> Result<usize> {
        let ids = Reader::new(ids.into(), None)?;
        self.change(|contents| {
            let (found, _) = contents.map.search(&ids)?;
            let mut rows = fallible::with_capacity(ids.len())?;
            rows.extend(holds::known(&found));
            rows.sort_unstable();
            rows.dedup();
            let unknown = admission::unknown_in(found.as_slice()?);
            let waiting = IdList::select(&ids, unknown)?.fingerprints()?;
            let arriving = &IdList::default();
            contents.exchange(Exchange { leaving: &rows, arriving, rewritten: &[] }, |_, _| ())?;
            waiting.into_iter().for_each(|fingerprint| contents.sightings.forget(fingerprint));
            Ok(rows.len())
        })
    }

    fn lock(&self) -> Result<&RwLock<Contents>> {
        self.shared.contents.get().ok_or_else(|| {
            invalid!(
                "a table that grows cannot be used in a forked child; make one there, and load a \
                 checkpoint into it"
            )
        })
    }

    fn read<T>(&self, work: impl FnOnce(&Contents) -> Result<T>) -> Result<T> {
        let _messages = messages::defer();
        work(&self.lock()?.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn change<T>(&self, work: impl FnOnce(&mut Contents) -> Result<T>) -> Result<T> {
        let _messages = messages::defer();
        work(&mut self.lock()?.write().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Debug for DynamicTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DynamicTable(rows of {} float32)", self.dim())
    }
}
