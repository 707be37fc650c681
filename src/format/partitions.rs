//! Columns whose values are not in a table's shards, but in the names of their folders or in a log.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::DType;

/// One shard's value in each partition column. Nulls are `None`.
pub(crate) type PartitionValues = Vec<(String, Option<String>)>;

pub(crate) struct Partitions {
    /// Each column, with the type that holds its values in all the shards, unless they are text.
    pub(super) columns: Vec<(String, Option<DType>)>,
    shards: HashMap<PathBuf, PartitionValues>,
}

impl Partitions {
    pub(crate) fn new(shards: Vec<(PathBuf, PartitionValues)>) -> Self {
        let all = || shards.iter().flat_map(|(_, values)| values);
        let mut columns: Vec<(String, _)> = Vec::new();
        for (name, _) in all() {
            if columns.iter().all(|(known, _)| known != name) {
                let values = || all().filter(|own| own.0 == *name).filter_map(|own| own.1.as_ref());
                let is_float = |text: &String| match text.parse::<i128>() {
                    Ok(integer) => integer as f64 as i128 == integer,
                    Err(_) => text.parse::<f64>().is_ok(),
                };
                let is_bool = |text: &String| text.to_lowercase().parse::<bool>().is_ok();
                let dtype =
                    (values().all(|text| text.parse::<i64>().is_ok()).then_some(DType::I64))
                        .or(values().all(is_float).then_some(DType::F64))
                        .or(values().all(is_bool).then_some(DType::Bool));
                columns.push((name.clone(), dtype));
            }
        }
        Self { columns, shards: shards.into_iter().collect() }
    }

    #[cfg_attr(not(feature = "arrow"), expect(dead_code))]
    pub(super) fn value(&self, shard: &Path, column: &str) -> Option<&str> {
        self.shards.get(shard)?.iter().find(|(name, _)| name == column)?.1.as_deref()
    }
}
