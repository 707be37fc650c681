//! The Open Graph Benchmark's data sets: text or binary, of one node type or several, and the
//! large-scale challenge's.

use std::path::{Path, PathBuf};

use super::data_set::{Archives, Member, read_file};
use super::{files, stem};
use crate::format::{self, ReadOptions};
use crate::store::convert;
use crate::{DType, Result};

/// One of these is in every `raw` folder.
const SIGNS: [&str; 5] = [
    "num-node-list.csv.gz",
    "num-node-dict.csv.gz",
    "node-feat.csv.gz",
    "data.npz",
    "num_nodes_dict.npz",
];

/// The tables of a data set's root or of its `raw` folder, or `None` if `path` is neither.
pub(super) fn members(path: &Path) -> Result<Option<Vec<Member>>> {
    let is_raw = |folder: &Path| SIGNS.iter().any(|name| folder.join(name).exists());
    let has_release_note = || {
        let notes = files(path, &[".txt"], 0, &|_| false)?;
        Ok::<_, crate::Error>(notes.iter().any(|note| stem(path, note).starts_with("RELEASE_v")))
    };
    let (raw, processed, split) = (path.join("raw"), path.join("processed"), path.join("split"));
    if is_raw(&raw) {
        let mut members = raw_members(&raw)?;
        let splits =
            if split.is_dir() { files(&split, &[".csv.gz"], 2, &|_| true)? } else { vec![] };
        let splits = splits.into_iter().filter(|file| !lists_types(file));
        members.extend(splits.map(|file| text(stem(path, &file), file, Axes::One)));
        Ok(Some(members))
    } else if is_raw(path) {
        raw_members(path).map(Some)
    } else if processed.is_dir() && has_release_note()? {
        let arrays = files(&processed, &[".npy"], 1, &|_| true)?.into_iter();
        Ok(Some(arrays.map(|file| Member::file(stem(&processed, &file), file)).collect()))
    } else {
        Ok(None)
    }
}

fn lists_types(file: &Path) -> bool {
    let name = stem(file.parent().unwrap_or(file), file).replace('_', "-");
    name == "triplet-type-list" || name.starts_with("nodetype-has-")
}

fn raw_members(raw: &Path) -> Result<Vec<Member>> {
    let (mut members, archives) = (Vec::new(), Archives::default());
    let has_types = raw.join("num_nodes_dict.npz").exists();
    for file in files(raw, &[".csv.gz", ".npz"], 2, &|_| true)? {
        let name = stem(raw, &file).replace('-', "_");
        if file.extension().is_some_and(|extension| extension == "npz") {
            // Where there are several types, each archive has a member for each.
            for key in archives.open(&file, &ReadOptions::default())?.keys() {
                let name = if has_types { format!("{name}/{key}") } else { key.clone() };
                members.push(archives.member(name, file.clone(), key));
            }
        } else if name == "num_node_dict" {
            members.extend(node_counts(&file)?);
        } else if !lists_types(&file) {
            members.push(text(name, file, Axes::Two));
        }
    }
    Ok(members)
}

/// A column for each node type, under the names that the binary layout gives them.
fn node_counts(file: &Path) -> Result<Vec<Member>> {
    let with_header = |options: &ReadOptions| ReadOptions {
        header: Some(true),
        separator: Some(",".into()),
        ..options.clone()
    };
    let member = |node_type: String| {
        let file = file.to_owned();
        Member::new(format!("num_nodes_dict/{node_type}"), move |options| {
            read_file(&file, &with_header(options).with_key(&node_type))
        })
    };
    let types = format::recognise(file, &with_header(&ReadOptions::default()))?.keys();
    Ok(types.into_iter().map(member).collect())
}

/// What OGB makes of a single column: a split is flat, and anything else keeps its second axis.
#[derive(Clone, Copy, PartialEq)]
enum Axes {
    One,
    Two,
}

/// Text with no header, whose floats OGB reads as float32.
fn text(name: String, file: PathBuf, axes: Axes) -> Member {
    // An empty cell among ids is damage, and not a missing label or feature.
    let is_ids = axes == Axes::One || name.rsplit('/').next() == Some("edge");
    Member::new(name, move |given| {
        let options = ReadOptions {
            header: Some(false),
            separator: Some(",".into()),
            skip_lines: Some(0),
            is_from_pandas: !is_ids,
            ..given.clone()
        };
        let mut source = read_file(&file, &options)?;
        if given.dtype.is_none() && source.layout.dtype() == DType::F64 {
            source = convert::converted(source, DType::F32)?;
        }
        match axes == Axes::Two && source.layout.shape().len() == 1 {
            true => source.reshape(&[-1, 1]),
            false => Ok(source),
        }
    })
}
