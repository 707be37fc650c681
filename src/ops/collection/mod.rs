//! A model's tables, which one call looks up or trains together.

mod lookup;
mod step;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub(crate) use self::step::{Lookups, TableStep};
use crate::Result;
use crate::backend::Device;
use crate::backend::bags::Pooling;
use crate::error::{invalid, list};
use crate::table::UnifiedTensor;

/// A launch counts its parts in 32 bits, with room for a slice on every multiprocessor.
const MOST_FEATURES: usize = 1 << 16;

/// One of a [`Collection`]'s tables, with the features whose ids it serves.
#[must_use]
pub struct CollectionTable {
    table: UnifiedTensor,
    features: Vec<Arc<str>>,
    mode: Pooling,
}

impl CollectionTable {
    /// A table whose bags are summed. It shares the rows, the caches and the statistics of `table`.
    pub fn new(table: &UnifiedTensor, features: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let features = features.into_iter().map(|name| name.as_ref().into()).collect();
        Self { table: table.share(), features, mode: Pooling::Sum }
    }

    /// How a bag's rows become one: by their sum or their mean.
    pub fn mode(self, mode: Pooling) -> Self {
        Self { mode, ..self }
    }
}

/// Many tables that are looked up, or trained, in one call: one job on the CPU, and on a GPU as many
/// launches as for one table.
///
/// A batch has its ids key by key, as TorchRec's `KeyedJaggedTensor` does. Each table serves the keys
/// that it names as its features, and a result has the tables' features in order:
///
/// ```text
/// keys      user      item            result   user   item
/// ids       1 | 0     2 0 | 1         bag 0    U1     I2 + I0
/// offsets   0   1     2     4         bag 1    U0     I1
/// ```
///
/// ```
/// use hostgather::{Bags, Collection, CollectionTable, GatherOptions, HostTensor, UnifiedTensor};
///
/// let users = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2.], &[2, 1])?);
/// let items = UnifiedTensor::from(HostTensor::from_vec(vec![10f32, 20., 40.], &[3, 1])?);
/// let tables = [CollectionTable::new(&users, ["user"]), CollectionTable::new(&items, ["item"])];
/// let collection = Collection::new(tables)?;
///
/// let bags = Bags::new(&[1, 0, 2, 0, 1]).offsets(&[0, 1, 2, 4]);
/// let pooled = collection.gather_pooled(&bags, &GatherOptions::new())?;
/// assert_eq!(pooled.as_slice::<f32>()?, [2., 50., 1., 20.]);
///
/// // Without pooling, a batch says how many ids each key has.
/// let swapped = collection.with_keys(["item", "user"])?;
/// let rows = swapped.gather(&[2, 0, 1], &[2, 1], &GatherOptions::new())?;
/// assert_eq!(rows.as_slice::<f32>()?, [2., 40., 10.]);
/// assert_eq!(collection.cache(hostgather::Device::CPU, 1 << 20)?, [0, 0]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct Collection {
    tables: Arc<[CollectionTable]>,
    /// For each feature of each table, its place among the keys.
    key_of: Vec<usize>,
    key_count: usize,
}

/// A feature of one table.
struct Feature<'a> {
    name: &'a Arc<str>,
    table_index: usize,
    table: &'a UnifiedTensor,
    mode: Pooling,
    key: usize,
}

impl Collection {
    /// Its keys are the features' names, in the order in which they first appear.
    ///
    /// See the example on [`Collection`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if there are no tables or more than 65,536
    /// features, or a table has no feature or pools by [`Pooling::Max`].
    pub fn new(tables: impl IntoIterator<Item = CollectionTable>) -> Result<Self> {
        let tables: Arc<[_]> = tables.into_iter().collect();
        if tables.is_empty() || tables.iter().any(|table| table.features.is_empty()) {
            return Err(invalid!("a collection needs a table, and each table a feature"));
        }
        if tables.iter().any(|table| table.mode == Pooling::Max) {
            return Err(invalid!("a collection pools by \"sum\" or \"mean\", not by \"max\""));
        }
        let mut keys = HashMap::new();
        let key_of = |name| {
            let next = keys.len();
            *keys.entry(name).or_insert(next)
        };
        let key_of: Vec<_> = tables.iter().flat_map(|table| &table.features).map(key_of).collect();
        if key_of.len() > MOST_FEATURES {
            let count = key_of.len();
            return Err(invalid!("a collection has at most {MOST_FEATURES} features, not {count}"));
        }
        let key_count = keys.len();
        Ok(Self { tables, key_of, key_count })
    }

    /// The same tables, for batches with these keys in this order. Keys that no table names are
    /// passed over.
    ///
    /// See the example on [`Collection`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if a feature is missing, or is there twice.
    pub fn with_keys(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let keys: Vec<String> = keys.into_iter().map(|key| key.as_ref().into()).collect();
        let mut places = HashMap::<&str, Option<usize>>::new();
        for (place, key) in keys.iter().enumerate() {
            places.entry(key).and_modify(|only| *only = None).or_insert(Some(place));
        }
        let key_of = |Feature { name, .. }| match places.get(&**name) {
            Some(Some(place)) => Ok(*place),
            Some(None) => Err(invalid!("the batch has the key {name:?} more than once")),
            None => {
                Err(invalid!("the batch lacks the feature {name:?}; its keys are {}", list(&keys)))
            }
        };
        let key_of = self.features().map(key_of).collect::<Result<_>>()?;
        Ok(Self { tables: Arc::clone(&self.tables), key_of, key_count: keys.len() })
    }

    /// Shares `nbytes` of `device`'s memory among the tables' [caches](UnifiedTensor::cache), and
    /// returns how many rows of each are cached.
    ///
    /// Tables are cached whole from the smallest up, while they fit. Those that are left share the
    /// rest equally, for their first rows.
    ///
    /// See the example on [`Collection`].
    ///
    /// # Errors
    /// Those of [`UnifiedTensor::cache`].
    pub fn cache(&self, device: Device, nbytes: usize) -> Result<Vec<usize>> {
        let tables = || self.tables();
        let whole_cost = |table: &UnifiedTensor| table.whole_cache_bytes().unwrap_or(0);
        let budgets = share_budget(tables().map(whole_cost).collect(), nbytes);
        // Free the old caches first, so that the device never holds more than the larger budget.
        tables().try_for_each(|table| table.cache(device, 0, None).map(drop))?;
        tables().zip(budgets).map(|(table, budget)| table.cache(device, budget, None)).collect()
    }

    /// The tables, in order.
    pub fn tables(&self) -> impl ExactSizeIterator<Item = &UnifiedTensor> {
        self.tables.iter().map(|member| &member.table)
    }

    /// The elements in a row of a pooled result: those of a table's row, for each of its features.
    pub fn pooled_width(&self) -> usize {
        let width =
            |member: &CollectionTable| member.features.len() * member.table.layout.row_elements();
        self.tables.iter().map(width).sum()
    }

    fn features(&self) -> impl Iterator<Item = Feature<'_>> {
        let tables = self.tables.iter().enumerate();
        let named = tables.flat_map(|(index, member)| {
            member.features.iter().map(move |name| (index, member, name))
        });
        named.zip(&self.key_of).map(|((table_index, member, name), &key)| Feature {
            name,
            table_index,
            table: &member.table,
            mode: member.mode,
            key,
        })
    }
}

/// Each table's share of `nbytes`, given the bytes that caching all of it would take.
fn share_budget(mut budgets: Vec<usize>, mut nbytes: usize) -> Vec<usize> {
    let mut by_size: Vec<_> = budgets.iter_mut().collect();
    by_size.sort();
    let fits = |cost: &&&mut usize| nbytes.checked_sub(***cost).map(|left| nbytes = left).is_some();
    let whole = by_size.iter().take_while(fits).count();
    let each = nbytes / (by_size.len() - whole).max(1);
    by_size[whole..].iter_mut().for_each(|budget| **budget = each);
    budgets
}

impl fmt::Debug for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collection({} tables, {} features)", self.tables.len(), self.key_of.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tables_are_cached_whole_and_the_others_share_the_rest() {
        assert_eq!(share_budget(vec![900, 10, 500, 30], 140), [50, 10, 50, 30]);
        assert_eq!(share_budget(vec![900, 10], 1000), [900, 10]);
        assert_eq!(share_budget(vec![900, 10], 0), [0, 0]);
    }
}
