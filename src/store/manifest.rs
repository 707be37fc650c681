//! A store's manifest, and the files that it names.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::format::npy::Npy;
use crate::format::{Checksum, Container, Input, ReadOptions, Source, choose};
use crate::{DType, Encoding, Error, Layout, Result};

pub(super) const MANIFEST: &str = "hostgather.json";
pub(super) const MOST_MANIFEST_BYTES: usize = 64 << 20;
const FORMAT: &str = "hostgather-store";
const VERSION: u64 = 1;
/// Files past this many are opened when first used, to stay within the limit on descriptors.
const MOST_FILES_HELD: usize = 256;

pub(super) const TABLE: &str = "table";
pub(super) const PLAIN: &str = "plain";
/// The one array of a table.
pub(super) const ROWS: &str = "rows";

/// What an entry means. `dtype` and `shape` are logical: its arrays may have others.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Meaning {
    pub kind: String,
    pub encoding: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whatever else the kind or the encoding needs.
    pub attributes: Map<String, Value>,
}

/// Kept as JSON, so that what a later release has added survives our writes.
#[derive(Clone)]
pub(super) struct Manifest(pub Value);

impl Manifest {
    pub(super) fn empty() -> Self {
        Self(json!({"format": FORMAT, "version": VERSION, "next_file": 0, "entries": {}}))
    }

    pub(super) fn read(directory: &Path) -> Result<Self> {
        let input = Input::open(&directory.join(MANIFEST), false)?;
        if input.len() > MOST_MANIFEST_BYTES as u64 {
            return Err(input.damaged(format!("it is over the limit, {MOST_MANIFEST_BYTES} bytes")));
        }
        let json: Value = serde_json::from_slice(&input.head(MOST_MANIFEST_BYTES)?)
            .map_err(|error| input.damaged(format!("damaged manifest: {error}")))?;
        match json["version"].as_u64().filter(|_| json["format"] == FORMAT) {
            Some(VERSION) if json["entries"].is_object() && json["next_file"].is_u64() => {
                Ok(Self(json))
            }
            Some(version) if version > VERSION => Err(input.damaged(format!(
                "store format version {version} needs a newer hostgather; \
                 this one reads version {VERSION}"
            ))),
            _ => Err(input.damaged("damaged manifest: check format, version, next_file, entries")),
        }
    }

    pub(super) fn entries(&self) -> &Map<String, Value> {
        self.0["entries"].as_object().expect("checked when read")
    }

    pub(super) fn entries_mut(&mut self) -> &mut Map<String, Value> {
        self.0["entries"].as_object_mut().expect("checked when read")
    }

    /// A name that no manifest of this store has used.
    pub(super) fn new_file(&mut self) -> String {
        let number = self.0["next_file"].as_u64().expect("checked when read");
        self.0["next_file"] = number.wrapping_add(1).into();
        format!("array-{number:06}.npy")
    }

    /// Every file name that appears anywhere, even in entries that this release cannot read.
    pub(super) fn files(&self) -> HashSet<&str> {
        let (mut files, mut values) = (HashSet::new(), vec![&self.0]);
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) if is_array_file(text) => drop(files.insert(text.as_str())),
                Value::Array(items) => values.extend(items),
                Value::Object(fields) => values.extend(fields.values()),
                _ => {}
            }
        }
        files
    }
}

/// Whether a store could have made this name. No other is ever opened or removed.
pub(super) fn is_array_file(name: &str) -> bool {
    let number = name.strip_prefix("array-").and_then(|name| name.strip_suffix(".npy"));
    number.is_some_and(|number| number.len() >= 6 && number.bytes().all(|c| c.is_ascii_digit()))
}

/// A store as it was at one moment. It holds the files open, so later writers do not disturb it.
pub(crate) struct Snapshot {
    directory: PathBuf,
    manifest: Manifest,
    files: HashMap<String, Input>,
}

impl Snapshot {
    pub(crate) fn open(directory: &Path) -> Result<Self> {
        let mut manifest = Manifest::read(directory)?;
        loop {
            let snapshot = Self::of(directory, manifest);
            if snapshot.files.len() == snapshot.manifest.files().len().min(MOST_FILES_HELD) {
                return Ok(snapshot);
            }
            // Either a writer came between, or a file is lost, which spoils only its own entry.
            manifest = Manifest::read(directory)?;
            if manifest.0 == snapshot.manifest.0 {
                return Ok(snapshot);
            }
        }
    }

    pub(super) fn of(directory: &Path, manifest: Manifest) -> Self {
        let open =
            |name: &str| Some((name.into(), Input::open(&directory.join(name), false).ok()?));
        let files = manifest.files().into_iter().take(MOST_FILES_HELD).filter_map(open).collect();
        Self { directory: directory.into(), manifest, files }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    /// The entry as the manifest has it.
    pub(crate) fn entry(&self, name: &str) -> Result<&Value> {
        self.manifest.entries().get(name).ok_or_else(|| Error::MissingKey {
            path: self.directory.clone(),
            key: name.into(),
            known: self.keys(),
        })
    }

    pub(crate) fn meaning(&self, name: &str) -> Result<Meaning> {
        let entry = self.entry(name)?;
        let (dtype, shape) = self.type_and_shape(name, entry)?;
        Ok(Meaning {
            kind: self.text(name, entry, "kind")?.into(),
            encoding: self.text(name, entry, "encoding")?.into(),
            dtype,
            shape,
            attributes: entry["attributes"].as_object().cloned().unwrap_or_default(),
        })
    }

    /// The array that plays `role` in an entry of any kind.
    pub(crate) fn array(&self, name: &str, role: &str) -> Result<Source> {
        let record = &self.entry(name)?["arrays"][role];
        let (dtype, shape) = self.type_and_shape(name, record)?;
        let (input, crc32) = self.file(name, record)?;
        let source = Npy(input).table(&ReadOptions::default())?.reinterpret(Some(dtype))?;
        if source.layout.shape() != shape || source.as_plain().is_err() {
            return Err(source.damaged(format!("its header does not match entry {name:?}")));
        }
        Ok(source.with_checksum(Checksum { from: 0, crc32 }))
    }

    /// The files of an entry of any kind, with their checksums.
    pub(super) fn files_of(&self, name: &str) -> Result<Vec<(Input, u32)>> {
        let arrays = self.entry(name)?["arrays"].as_object();
        let arrays = arrays.ok_or_else(|| self.refuse(name, "it lists no arrays"))?;
        arrays.values().map(|record| self.file(name, record)).collect()
    }

    fn file(&self, name: &str, record: &Value) -> Result<(Input, u32)> {
        let file = self.text(name, record, "file")?;
        let crc32 = u32::from_str_radix(self.text(name, record, "crc32")?, 16);
        let (true, Ok(crc32)) = (is_array_file(file), crc32) else {
            return Err(self.refuse(name, "its file name or its checksum is malformed"));
        };
        let held = self.files.get(file).cloned();
        match held.map_or_else(|| Input::open(&self.directory.join(file), false), Ok) {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
                Err(self.refuse(name, format!("{file} is lost, or the store has changed since")))
            }
            input => Ok((input?, crc32)),
        }
    }

    fn type_and_shape(&self, name: &str, record: &Value) -> Result<(DType, Vec<usize>)> {
        let dtype = self.text(name, record, "dtype")?;
        let dtype = dtype.parse().map_err(|_| self.unknown(name, "dtype", dtype))?;
        let shape = serde_json::from_value(record["shape"].clone());
        Ok((dtype, shape.map_err(|_| self.refuse(name, "its shape is malformed"))?))
    }

    fn text<'a>(&self, name: &str, record: &'a Value, field: &str) -> Result<&'a str> {
        record[field].as_str().ok_or_else(|| self.refuse(name, format!("it has no {field}")))
    }

    fn unknown(&self, name: &str, field: &str, value: &str) -> Error {
        self.refuse(name, format!("this release cannot open {field} {value:?} as a table"))
    }

    fn refuse(&self, name: &str, reason: impl std::fmt::Display) -> Error {
        Error::format(&self.directory, format!("entry {name:?}: {reason}"))
    }
}

impl Container for Snapshot {
    fn format(&self) -> &'static str {
        "store"
    }

    fn keys(&self) -> Vec<String> {
        self.manifest.entries().keys().cloned().collect()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let keys = self.keys();
        let name = &keys[choose(&self.directory, &keys, options.key.as_deref())?];
        let field = |field| self.text(name, self.entry(name)?, field);
        let (kind, encoding) = (field("kind")?, field("encoding")?);
        if kind != TABLE {
            return Err(self.unknown(name, "kind", kind));
        }
        if !is_known_encoding(encoding) {
            return Err(self.unknown(name, "encoding", encoding));
        }
        let (meaning, rows) = (self.meaning(name)?, self.array(name, ROWS)?);
        let declared =
            Layout::new(&meaning.shape, meaning.dtype).map_err(|error| self.refuse(name, error))?;
        let quantization = encoding.parse::<Encoding>().ok();
        let stored = match quantization {
            Some(quantization) if meaning.dtype == DType::F32 => {
                quantization.encoded_layout(&meaning.shape).ok()
            }
            Some(_) => None,
            None => Some(declared.clone()),
        };
        if stored.as_ref() != Some(&rows.layout) {
            return Err(self.refuse(name, "its dtype or its shape is not that of its rows"));
        }
        Ok(Source { quantized: quantization.zip(Some(declared)), ..rows })
    }
}

/// Whether this release reads tables in that encoding.
pub(super) fn is_known_encoding(encoding: &str) -> bool {
    encoding == PLAIN || encoding.parse::<Encoding>().is_ok()
}
