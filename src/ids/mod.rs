//! Raw ids, and the rows that they name.
//!
//! A map is a list of its ids in row order, and a hash index into that list. Both are flat arrays,
//! so a store can keep them as files and map them in place.

mod grow;
mod held;
mod id_list;
mod index;
mod list;
mod map;
mod raw;
mod reusable;
mod saved;
mod search;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use id_list::IdList;
pub use map::IdMap;
pub(crate) use raw::Reader;
pub use raw::{OwnedIds, RawIds};
pub(crate) use reusable::ReusableMap;
pub(crate) use saved::{ENCODING, SavedIdMap};
pub(crate) use search::UNKNOWN;
pub use text::TextIds;
