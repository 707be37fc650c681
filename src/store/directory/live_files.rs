//! Folders that keep their own record of which files are live. The others hold old rows.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::manifests::{listed_file, read_json};
use super::{file_name, files, is_partition};
use crate::{Error, Result};

pub(super) const DELTA_LOG: &str = "_delta_log";
const HUDI_LOG: &str = ".hoodie";
const SPARK_LOG: &str = "_spark_metadata";

/// The root of the Delta table that `folder` is, or is a partition of. Other logs are refused.
pub(super) fn delta_root(folder: &Path) -> Result<Option<PathBuf>> {
    // A partition's log is at the root of its table.
    let whole = folder.canonicalize().map_err(|error| Error::at("open", folder, error))?;
    let is_root = |above: &&Path| has_record(above) || !is_partition(&file_name(above));
    let root = whole.ancestors().find(is_root).unwrap_or(&whole);
    if root.join(DELTA_LOG).is_dir() {
        return Ok(Some(root.into()));
    }
    let iceberg = root.parent().filter(|_| root.ends_with("data")).unwrap_or(root).join("metadata");
    if iceberg.is_dir() && !files(&iceberg, &[".metadata.json"], 0, &|_| false)?.is_empty() {
        Err(cannot_follow(folder, "an Iceberg table"))
    } else if root.join(HUDI_LOG).is_dir() {
        Err(cannot_follow(folder, "a Hudi table"))
    } else if root.join(SPARK_LOG).is_dir() {
        Err(cannot_follow(folder, "the output of a Spark stream"))
    } else {
        Ok(None)
    }
}

fn has_record(folder: &Path) -> bool {
    [DELTA_LOG, HUDI_LOG, SPARK_LOG].iter().any(|log| folder.join(log).is_dir())
}

/// Fails if what seems a partition of `folder` is a table with a record of its own.
pub(super) fn refuse_inner_tables(folder: &Path, shards: &[PathBuf]) -> Result<()> {
    let below = shards
        .iter()
        .flat_map(|shard| shard.ancestors().skip(1).take_while(|&above| above != folder));
    match below.collect::<BTreeSet<_>>().into_iter().find(|partition| has_record(partition)) {
        Some(table) => {
            Err(Error::format(table, "it is a Delta, Hudi or Spark table; open it alone"))
        }
        None => Ok(()),
    }
}

pub(super) fn cannot_follow(folder: &Path, what: &str) -> Error {
    let reason = format!(
        "it is {what}, whose files may hold rows that are no longer live; export its current rows \
         as Parquet, or give the list of its live files"
    );
    Error::format(folder, reason)
}

/// What the `datasets` library saves. Its `cache-*.arrow` files lie beside the listed ones.
pub(super) fn saved_data_set(folder: &Path) -> Result<Option<Vec<PathBuf>>> {
    let path = folder.join("state.json");
    // Other tools write a `state.json` too, so one that is not JSON is no error by itself.
    let state = read_json::<Value>(&path).unwrap_or_default();
    let Some(listed) = state["_data_files"].as_array() else {
        return match path.exists() && folder.join("dataset_info.json").exists() {
            true => Err(Error::format(&path, "it is damaged: it does not list _data_files")),
            false => Ok(None),
        };
    };
    if state["_indices_data_files"].as_array().is_some_and(|indices| !indices.is_empty()) {
        return Err(cannot_follow(folder, "a saved data set with an index of chosen rows"));
    }
    let shard = |entry: &Value| match entry["filename"].as_str() {
        Some(name) => listed_file(&path, folder, name),
        None => Err(Error::format(&path, "each of _data_files needs a filename")),
    };
    listed.iter().map(shard).collect::<Result<_>>().map(Some)
}

/// Each `Dataset.map` of the `datasets` library leaves such a file beside the data set's own.
pub(super) fn is_cached_result(file: &Path) -> bool {
    file_name(file).starts_with("cache-") && file.with_file_name("dataset_info.json").exists()
}
