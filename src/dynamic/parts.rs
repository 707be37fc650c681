//! What a binding needs to divide one table among several processes.

use super::DynamicTable;
use super::arrays::{NamedArrays, array_of};
use crate::Result;
use crate::ids::{IdList, RawIds, Reader};

impl DynamicTable {
    /// Removes repeats. In the result, `ids` has each id once, in order of first appearance, and
    /// `places` has each given id's index in `ids`. `fingerprints` has a hash of each distinct id:
    /// the one in a checkpoint's `waiting`, which is the same in every process and release.
    #[doc(hidden)]
    pub fn distinct(ids: RawIds<'_>) -> Result<NamedArrays> {
        let given = Reader::new(ids, None)?;
        let (ids, places) = IdList::select(&given, 0..given.len())?.distinct()?;
        Ok(NamedArrays::from([
            ("ids", ids.to_array()?),
            ("places", array_of(&places, &[places.len()])?),
            ("fingerprints", array_of(&ids.fingerprints()?, &[ids.len()])?),
        ]))
    }

    /// Changes `max_rows`. If the table has more ids than that, load a checkpoint next.
    #[doc(hidden)]
    pub fn set_max_rows(&self, max_rows: usize) -> Result<()> {
        self.change(|contents| {
            contents.options.max_rows = Some(max_rows);
            Ok(())
        })
    }
}
