//! Data sets as they are downloaded: Marius's, GraphBolt's, OGB's, shards, and loose files.

use std::fs;
use std::path::{Component, Path, PathBuf};

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

use super::manifest::{MANIFEST, Snapshot};
use super::{convert, describe, shards};
use crate::format::{self, Container, Input, ReadOptions, Source, choose};
use crate::{DType, Error, Layout, Result};

const MOST_YAML_BYTES: usize = 1 << 20;
const MOST_YAML_DEPTH: usize = 32;
/// Each alias can double the size of a document.
const MOST_YAML_ALIASES: usize = 4;

const SHARD_ENDINGS: &[&str] = &[".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"];
const TABLE_ENDINGS: &[&str] = &[".npy", ".csv", ".tsv", ".csv.gz", ".tsv.gz"];

pub(super) fn recognise(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    let has = |name| path.join(name).exists();
    if has(MANIFEST) {
        return Ok(Box::new(Snapshot::open(path)?));
    }
    let is_ogb = |raw: &Path| {
        ["num-node-list.csv.gz", "num-node-dict.csv.gz", "node-feat.csv.gz", "data.npz"]
            .iter()
            .any(|name| raw.join(name).exists())
    };
    let (format, members) = if has("dataset.yaml") {
        ("marius", marius(path)?)
    } else if has("metadata.yaml") {
        ("graphbolt", graphbolt(path)?)
    } else if is_ogb(&path.join("raw")) {
        ("ogb", ogb(&path.join("raw"), Some(path))?)
    } else if is_ogb(path) {
        ("ogb", ogb(path, None)?)
    } else {
        // Folders such as `year=2020` are partitions of one table.
        let shards = files(path, SHARD_ENDINGS, 8, &|folder| folder.contains('='))?;
        if !shards.is_empty() {
            return shards::container_of(&shards, options);
        }
        let loose = files(path, TABLE_ENDINGS, 0, &|_| false)?.into_iter();
        ("directory", loose.map(|file| Member::new(stem(path, &file), file, Kind::File)).collect())
    };
    if members.is_empty() {
        return Err(Error::format(path, "this directory holds no store, data set or table"));
    }
    Ok(Box::new(DataSet { path: path.into(), format, members }))
}

struct DataSet {
    path: PathBuf,
    format: &'static str,
    members: Vec<Member>,
}

struct Member {
    name: String,
    path: PathBuf,
    kind: Kind,
}

impl Member {
    fn new(name: impl Into<String>, path: PathBuf, kind: Kind) -> Self {
        Self { name: name.into(), path, kind }
    }
}

enum Kind {
    File,
    /// The member of the same name in an archive.
    Archived,
    /// Text with no header. OGB reads its floats as float32, and its splits as 1-D.
    Ogb {
        flat: bool,
    },
    /// Raw binary whose type, one of these, shows only in the file's size.
    Marius {
        shape: Vec<i64>,
        dtypes: &'static [DType],
    },
}

impl Container for DataSet {
    fn format(&self) -> &'static str {
        self.format
    }

    fn keys(&self) -> Vec<String> {
        self.members.iter().map(|member| member.name.clone()).collect()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let Member { name, path, kind } =
            &self.members[choose(&self.path, &self.keys(), options.key.as_deref())?];
        let options = ReadOptions { key: None, ..options.clone() };
        let read = |options: &ReadOptions| describe(&*format::recognise(path, options)?, options);
        match kind {
            Kind::File => read(&options),
            Kind::Archived => read(&ReadOptions { key: Some(name.clone()), ..options }),
            Kind::Ogb { flat } => {
                let given = options.dtype;
                let options = ReadOptions { header: Some(false), separator: Some(','), ..options };
                let mut source = read(&options)?;
                if given.is_none() && source.layout.dtype() == DType::F64 {
                    source = convert::converted(source, DType::F32)?;
                }
                let is_column = !flat && source.layout.shape().len() == 1;
                if is_column { source.reshape(&[-1, 1]) } else { Ok(source) }
            }
            Kind::Marius { shape, dtypes } => {
                let input = Input::open(path, options.writable)?;
                let axes: Vec<_> = shape.iter().map(|&axis| axis as usize).collect();
                let dtypes = options.dtype.map_or(dtypes.to_vec(), |dtype| vec![dtype]);
                let mut layouts = dtypes.iter().flat_map(|&dtype| Layout::new(&axes, dtype));
                match layouts.find(|layout| layout.nbytes() as u64 == input.len()) {
                    Some(layout) => Source::plain(&input, 0, layout),
                    None => Err(input.damaged(format!(
                        "{} bytes are not {} of shape {shape:?}, as dataset.yaml has it",
                        input.len(),
                        dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or "),
                    ))),
                }
            }
        }
    }
}

fn marius(root: &Path) -> Result<Vec<Member>> {
    const FLOATS: &[DType] = &[DType::F32, DType::F64];
    const IDS: &[DType] = &[DType::I32, DType::I64];
    let yaml = read_yaml(&root.join("dataset.yaml"))?;
    let number = |key: &str| yaml[key].as_i64().unwrap_or(-1);
    let mut members = Vec::new();
    let mut add = |name: &str, file: &str, shape: &[i64], dtypes| {
        let (path, shape) = (root.join(file), shape.into());
        if path.exists() {
            members.push(Member::new(name, path, Kind::Marius { shape, dtypes }));
        }
    };
    let (nodes, relations) = (number("num_nodes"), number("num_relations"));
    add("features", "nodes/features.bin", &[nodes, number("node_feature_dim")], FLOATS);
    add("labels", "nodes/labels.bin", &[nodes], IDS);
    add("relation_features", "edges/features.bin", &[relations, number("rel_feature_dim")], FLOATS);
    let splits_nodes = root.join("nodes/train_nodes.bin").exists() || number("num_classes") > 0;
    for (split, key) in [("train", "num_train"), ("validation", "num_valid"), ("test", "num_test")]
    {
        let count = number(key);
        let edges = if splits_nodes && split == "train" { number("num_edges") } else { count };
        for (folder, ending, shape, dtypes) in [
            ("nodes", "nodes", &[count][..], IDS),
            ("edges", "edges", &[edges, if relations > 1 { 3 } else { 2 }], IDS),
            ("edges", "edges_weights", &[edges], FLOATS),
        ] {
            let name = format!("{split}_{ending}");
            add(&name, &format!("{folder}/{name}.bin"), shape, dtypes);
        }
    }
    Ok(members)
}

fn graphbolt(root: &Path) -> Result<Vec<Member>> {
    let metadata = root.join("metadata.yaml");
    let yaml = read_yaml(&metadata)?;
    let member = |feature: &Yaml| {
        let text = |key: &str| feature[key].as_str();
        let (Some(name), Some(file)) = (text("name"), text("path").map(Path::new)) else {
            return Err(Error::format(&metadata, "each of feature_data needs a name and a path"));
        };
        if !file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Error::format(&metadata, format!("path {file:?} leaves the data set")));
        }
        // The preprocessed copy of the metadata gives paths from the folder above it.
        let inner = file.strip_prefix("preprocessed").ok().filter(|_| !root.join(file).exists());
        let parts = [text("domain").filter(|&domain| domain != "node"), text("type"), Some(name)];
        let name = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
        Ok(Member::new(name, root.join(inner.unwrap_or(file)), Kind::File))
    };
    yaml["feature_data"].as_vec().into_iter().flatten().map(member).collect()
}

fn ogb(raw: &Path, root: Option<&Path>) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    for file in files(raw, &[".csv.gz", ".npz"], 2, &|_| true)? {
        if file.extension().is_some_and(|extension| extension == "npz") {
            let keys = format::recognise(&file, &ReadOptions::default())?.keys();
            members.extend(keys.iter().map(|key| Member::new(key, file.clone(), Kind::Archived)));
        } else {
            let name = stem(raw, &file).replace('-', "_");
            members.push(Member::new(name, file, Kind::Ogb { flat: false }));
        }
    }
    if let Some(root) = root.filter(|root| root.join("split").is_dir()) {
        for file in files(&root.join("split"), &[".csv.gz"], 2, &|_| true)? {
            members.push(Member::new(stem(root, &file), file, Kind::Ogb { flat: true }));
        }
    }
    // These two list the names of types.
    members.retain(|member| {
        !member.name.ends_with("triplet_type_list") && !member.name.contains("nodetype_has_")
    });
    Ok(members)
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
            found.extend(endings.iter().any(|ending| name.ends_with(ending)).then_some(path));
        } else if depth > 0 && enter(&name) {
            found.extend(files(&path, endings, depth - 1, enter)?);
        }
    }
    shards::sort_naturally(&mut found);
    Ok(found)
}

fn read_yaml(path: &Path) -> Result<Yaml> {
    let input = Input::open(path, false)?;
    let over = |what, most| input.damaged(format!("it is over the limit of {most} {what}"));
    if input.len() > MOST_YAML_BYTES as u64 {
        return Err(over("bytes", MOST_YAML_BYTES));
    }
    let bytes = input.head(MOST_YAML_BYTES)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    let (mut parser, mut depth, mut aliases) = (Parser::new_from_str(text), 0, 0);
    loop {
        match parser.next_token().map_err(|error| input.damaged(error))?.0 {
            Event::StreamEnd => break,
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            Event::Alias(_) => aliases += 1,
            _ => {}
        }
        if depth > MOST_YAML_DEPTH {
            return Err(over("levels of nesting", MOST_YAML_DEPTH));
        } else if aliases > MOST_YAML_ALIASES {
            return Err(over("aliases", MOST_YAML_ALIASES));
        }
    }
    let documents = YamlLoader::load_from_str(text).map_err(|error| input.damaged(error))?;
    Ok(documents.into_iter().next().unwrap_or(Yaml::Null))
}
