//! What a binding needs to divide one table among several processes.

use super::DynamicTable;
use super::arrays::{NamedArrays, array_of};
use crate::Result;
use crate::ids::{IdList, RawIds, Reader};

impl DynamicTable {
    /// `ids` has each id once, in order of first appearance, and `places` says where each given id
    /// stands among them. `fingerprints` has a hash of each that is the same in every process and
    /// release, as a checkpoint's `waiting` has.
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
