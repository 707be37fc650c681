//! Folders as they are downloaded: data sets, models, shards and loose files. A folder that
//! describes itself means what that description says.

mod data_set;
mod delta;
mod graphbolt;
mod live_files;
mod manifests;
mod marius;
mod model;
mod ogb;
pub(super) mod shard_sets;

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use self::data_set::{DataSet, Member};
use super::manifest::MANIFEST;
use super::shards;
use super::snapshot::Snapshot;
use crate::error::{list, shown};
use crate::format::{Container, ReadOptions};
use crate::{Error, Result};

const SHARD_ENDINGS: &[&str] = &[".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"];
const TABLE_ENDINGS: &[&str] = &[".npy", ".csv", ".tsv", ".csv.gz", ".tsv.gz"];
const MOST_PARTITION_DEPTH: usize = 8;
/// Lists the splits that the `datasets` library saved, each in a folder of its own.
const SAVED_SPLITS: &str = "dataset_dict.json";

pub(super) fn recognise(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    let has = |name| path.join(name).exists();
    if has(MANIFEST) {
        Ok(Box::new(Snapshot::open(path)?))
    } else if has(marius::DESCRIPTION) {
        DataSet::of(path, "marius", marius::members(path)?)
    } else if has(graphbolt::METADATA) {
        DataSet::of(path, "graphbolt", graphbolt::members(path)?)
    } else if let Some(members) = ogb::members(path)?.filter(|members| !members.is_empty()) {
        DataSet::of(path, "ogb", members)
    } else if has(SAVED_SPLITS) {
        saved_splits(path, options)
    } else if let Some(shards) = shards_in(path, options)? {
        Ok(shards)
    } else {
        let loose = loose_tables(path)?;
        match model::is_in(path) || loose.is_empty() {
            true => {
                DataSet::of(path, "model", model::members(path)?.into_iter().chain(loose).collect())
            }
            false => DataSet::of(path, "directory", loose),
        }
    }
}

fn shards_in(path: &Path, options: &ReadOptions) -> Result<Option<Box<dyn Container>>> {
    if let Some(listed) = live_files::saved_data_set(path)? {
        return match listed.is_empty() {
            true => Err(Error::format(path, "its own record lists no live file")),
            false => shards::container_of(&listed, options).map(Some),
        };
    } else if let Some(root) = live_files::delta_root(path)? {
        let live = delta::live_files(path, &root, options)?;
        return shard_sets::join_partitions(path, live, options).map(Some);
    }
    let mut found = files(path, SHARD_ENDINGS, MOST_PARTITION_DEPTH, &is_partition)?;
    found.retain(|file| !live_files::is_cached_result(file));
    live_files::refuse_inner_tables(path, &found)?;
    shard_sets::check_complete(path, &found)?;
    check_left_out(path, &found)?;
    let shards = found.into_iter().map(|file| shard_sets::with_partition(path, file));
    let shards: Vec<_> = shards.collect();
    (!shards.is_empty()).then(|| shard_sets::join_partitions(path, shards, options)).transpose()
}

/// Fails if a shell's pattern has matched part of a set of shards, or more than the set. One file
/// from a whole set was picked on purpose.
#[cfg(feature = "cli")]
pub(crate) fn check_matched(paths: &[PathBuf]) -> Result<()> {
    let folder = paths[0].with_file_name(".");
    if let Some(cached) = paths.iter().find(|path| live_files::is_cached_result(path)) {
        let reason = "it is a cached result of `datasets`, not a shard; import its folder";
        return if paths.len() > 1 { Err(Error::format(cached, reason)) } else { Ok(()) };
    }
    shard_sets::check_complete(&folder, paths).or_else(|incomplete| match paths {
        [_] => shard_sets::check_complete(&folder, &files(&folder, &[""], 0, &|_| false)?),
        _ => Err(incomplete),
    })
}

/// The number of nodes that a data set states outside its tables, as Marius does.
#[cfg(feature = "cli")]
pub(crate) fn stated_nodes(folder: &Path) -> Option<usize> {
    let description = manifests::read_yaml(&folder.join(marius::DESCRIPTION)).ok()?;
    description["num_nodes"].as_i64()?.try_into().ok()
}

/// Warns of other tables in a folder of shards, and fails if one may hold some of the shards' rows.
/// Spark and Dask write a table as a folder with a name such as `x.parquet`.
fn check_left_out(path: &Path, shards: &[PathBuf]) -> Result<()> {
    let is_table = |name: &str| !is_partition(name) && ends_with_any(name, SHARD_ENDINGS);
    let inner = files(path, SHARD_ENDINGS, 1, &is_table)?;
    let folders = inner.iter().filter_map(|file| file.parent()).filter(|&folder| folder != path);
    let mut left_out: BTreeSet<_> = folders.map(file_name).collect();
    if !shards.is_empty() {
        let loose = files(path, TABLE_ENDINGS, 0, &|_| false)?;
        left_out.extend(loose.iter().map(|file| file_name(file)));
    }
    let stem = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
    let series = |stem: &str| stem.replace(|c: char| c.is_ascii_digit(), "");
    let stems: BTreeSet<_> = shards.iter().map(|shard| stem(&file_name(shard))).collect();
    let all_series: BTreeSet<_> = stems.iter().map(|stem| series(stem)).collect();
    let is_lost_shard = |own: String| !stems.contains(&own) && all_series.contains(&series(&own));
    if let Some(name) = left_out.iter().find(|name| is_lost_shard(stem(name))) {
        let reason = format!(
            "{name:?} is named like the shards beside it, but is no Arrow or Parquet file; give \
             the shards as a list"
        );
        return Err(Error::format(path, reason));
    } else if !left_out.is_empty() {
        let names = list(&Vec::from_iter(left_out));
        log::warn!("{}: this leaves out {names}; open each by its own path", shown(path));
    }
    Ok(())
}

/// Each is named by its stem, or by its whole name where several files have that stem.
fn loose_tables(path: &Path) -> Result<Vec<Member>> {
    let (files, mut counts) = (files(path, TABLE_ENDINGS, 0, &|_| false)?, HashMap::new());
    files.iter().for_each(|file| *counts.entry(stem(path, file)).or_insert(0) += 1);
    let member = |file: PathBuf| match stem(path, &file) {
        stem if counts[&stem] == 1 => Member::file(stem, file),
        _ => Member::file(file_name(&file), file),
    };
    Ok(files.into_iter().map(member).collect())
}

fn saved_splits(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    #[derive(Deserialize)]
    struct Saved {
        splits: Vec<String>,
    }

    let manifest = path.join(SAVED_SPLITS);
    let open = |split: String| {
        let folder = path.join(manifests::inner_path(&manifest, &split)?);
        let shards = shards_in(&folder, options)?;
        Ok((split, shards.ok_or_else(|| Error::format(&folder, "this split has no shards"))?))
    };
    let splits = manifests::read_json::<Saved>(&manifest)?.splits;
    shard_sets::by_split(path, splits.into_iter().map(open).collect::<Result<_>>()?)
}

/// Folders such as `year=2020` are partitions of one table.
fn is_partition(folder_name: &str) -> bool {
    folder_name.contains('=')
}

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The path from `root` to `file`, without the endings that name its format.
pub(crate) fn stem(root: &Path, file: &Path) -> String {
    let file = file.strip_prefix(root).unwrap_or(file);
    let zipped = file.extension().is_some_and(|extension| extension == "gz");
    let file = if zipped { file.with_extension("") } else { file.into() };
    file.with_extension("").to_string_lossy().into()
}

/// In natural order, without hidden files and the `_SUCCESS` kind that writers leave.
fn files(
    folder: &Path,
    endings: &[&str],
    depth: usize,
    enter: &dyn Fn(&str) -> bool,
) -> Result<Vec<PathBuf>> {
    let failed = |error| Error::at("list", folder, error);
    let mut found = Vec::new();
    for file in fs::read_dir(folder).map_err(failed)? {
        let file = file.map_err(failed)?;
        let (path, name) = (file.path(), file.file_name().to_string_lossy().to_lowercase());
        if name.starts_with(['.', '_']) {
        } else if !path.is_dir() {
            found.extend(ends_with_any(&name, endings).then_some(path));
        } else if depth > 0 && enter(&name) {
            found.extend(files(&path, endings, depth - 1, enter)?);
        }
    }
    shards::sort_naturally(&mut found);
    Ok(found)
}
