//! Delta tables, whose log says which files are live. The others hold old rows.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::live_files::{DELTA_LOG, cannot_follow};
use super::manifests::{inner_path, listed_file, read_json_lines, unescape};
use super::shard_sets::{Shard, with_partition};
use super::{file_name, files};
use crate::format::ReadOptions;
use crate::store::shards::sort_naturally;
use crate::{Error, Result};

const NEWEST_READER_VERSION: u64 = 3;
/// These change nothing that we read, or are refused where a table really uses them.
const READER_FEATURES: [&str; 7] = [
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
];
/// Operations that keep some rows, but write them to new files.
const REWRITES: [&str; 6] = ["DELETE", "UPDATE", "MERGE", "OPTIMIZE", "REORG", "RESTORE"];

/// One line of a commit.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    add: Option<DataFile>,
    remove: Option<DataFile>,
    meta_data: Option<Value>,
    protocol: Option<Value>,
    commit_info: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DataFile {
    /// A relative URI.
    path: String,
    partition_values: Option<Map<String, Value>>,
    /// False if the rows only move from one file to another.
    data_change: Option<bool>,
    /// Marks some of the file's rows as deleted.
    deletion_vector: Option<Value>,
}

/// The table after some of its commits.
#[derive(Default)]
struct State {
    /// Each file, with its place in the order in which they were added.
    live: HashMap<PathBuf, (usize, DataFile)>,
    added: usize,
    /// Whether rows that are still live have had other numbers.
    is_renumbered: bool,
    meta_data: Value,
    protocol: Value,
}

impl State {
    /// Only the files that are `wanted` count.
    fn commit(&mut self, actions: Vec<Action>, wanted: impl Fn(&Path) -> bool) {
        let path_of = |file: &DataFile| PathBuf::from(unescape(&file.path));
        let (mut added, mut removed, mut keeps_rows) = (HashMap::new(), HashSet::new(), false);
        for Action { add, remove, meta_data, protocol, commit_info } in actions {
            keeps_rows |= remove.as_ref().is_some_and(|file| file.data_change == Some(false))
                || commit_info
                    .is_some_and(|info| REWRITES.iter().any(|name| info["operation"] == *name));
            added.extend(add.map(|file| (path_of(&file), file)).filter(|(path, _)| wanted(path)));
            removed.extend(remove.as_ref().map(path_of));
            self.meta_data = meta_data.unwrap_or(self.meta_data.take());
            self.protocol = protocol.unwrap_or(self.protocol.take());
        }
        // A file that is removed and added again, in either order, keeps its place.
        let gone = removed.iter().filter(|path| !added.contains_key(*path));
        if gone.filter_map(|path| self.live.remove(path)).count() > 0 {
            self.is_renumbered = keeps_rows || !self.live.is_empty();
        }
        let mut paths: Vec<_> = added.keys().cloned().collect();
        sort_naturally(&mut paths);
        for (path, file) in paths.iter().filter_map(|path| added.remove_entry(path)) {
            self.added += 1;
            let place = self.live.get(&path).map_or(self.added, |earlier| earlier.0);
            self.live.insert(path, (place, file));
        }
    }

    /// What the table needs of a reader that we lack.
    fn obstacle(&self) -> Option<String> {
        let version = self.protocol["minReaderVersion"].as_u64().unwrap_or(1);
        let mut features = self.protocol["readerFeatures"].as_array().into_iter().flatten();
        let mapping = self.meta_data["configuration"]["delta.columnMapping.mode"].as_str();
        if version > NEWEST_READER_VERSION {
            Some(format!("that needs reader version {version}"))
        } else if let Some(name) =
            features.find(|name| READER_FEATURES.iter().all(|own| *name != own))
        {
            Some(format!("that needs the reader feature {name}"))
        } else if mapping.is_some_and(|mode| mode != "none") {
            Some("with mapped columns".into())
        } else if self.live.keys().any(|path| is_absolute_uri(path)) {
            Some("whose files are named by absolute URIs".into())
        } else {
            let has_deleted_rows =
                self.live.values().any(|(_, file)| file.deletion_vector.is_some());
            has_deleted_rows.then(|| "with deletion vectors".into())
        }
    }
}

fn is_absolute_uri(path: &Path) -> bool {
    path.iter().next().is_some_and(|first| first.as_encoded_bytes().ends_with(b":"))
}

/// Replays the log of the table at `root`, and gives its files in `folder`, the oldest first.
pub(super) fn live_files(folder: &Path, root: &Path, options: &ReadOptions) -> Result<Vec<Shard>> {
    let whole = folder.canonicalize().map_err(|error| Error::at("open", folder, error))?;
    let (log, partition) = (root.join(DELTA_LOG), whole.strip_prefix(root).unwrap_or(&whole));
    let refuse = |what: &str| cannot_follow(folder, &format!("a Delta table {what}"));
    let version = |commit: &PathBuf| file_name(commit).strip_suffix(".json")?.parse::<usize>().ok();
    let mut commits = files(&log, &[".json"], 0, &|_| false)?;
    commits.retain(|commit| version(commit).is_some());
    if commits.is_empty() || !commits.iter().filter_map(version).eq(0..commits.len()) {
        return Err(refuse("with commits missing from its log"));
    }
    let mut state = State::default();
    for commit in &commits {
        state.commit(read_json_lines(commit)?, |path| {
            path.starts_with(partition) || is_absolute_uri(path)
        });
    }
    if let Some(obstacle) = state.obstacle() {
        return Err(refuse(&obstacle));
    } else if state.live.is_empty() {
        return Err(Error::format(folder, "its own record lists no live file"));
    }
    let mut live: Vec<_> = state.live.into_iter().collect();
    live.sort_by_key(|(_, (place, _))| *place);
    let (_, opened) = with_partition(root, whole.join("any"));
    let shard = |(path, (_, file)): (PathBuf, (usize, DataFile))| {
        let inner = inner_path(&log, &path.to_string_lossy())?;
        let inner = inner.strip_prefix(partition).unwrap_or(&inner).to_string_lossy();
        let (path, named) = with_partition(folder, listed_file(&log, folder, &inner)?);
        // The log has the last word, since a writer need not name its folders after their values.
        let Some(logged) = file.partition_values else { return Ok((path, named)) };
        let logged = logged.into_iter().filter(|(name, _)| opened.iter().all(|own| own.0 != *name));
        let text = |value: Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
        Ok((path, logged.map(|(name, value)| (name, text(value))).collect()))
    };
    let shards = live.into_iter().map(shard).collect::<Result<_>>()?;
    if state.is_renumbered && options.id_column.is_none() {
        let reason = "rows of this Delta table have been deleted or moved, so their numbers are \
                      not stable; give id_column, or export its current rows as Parquet";
        return Err(Error::format(folder, reason));
    }
    Ok(shards)
}
