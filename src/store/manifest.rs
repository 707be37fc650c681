//! `hostgather.json`, which lists a store's entries and their files.
//!
//! Each struct keeps the fields that it does not know, so that what a later release has added
//! survives our writes.

mod entries;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_128;

use self::entries::{Entries, files_in};
pub(super) use self::entries::{ListedFile, is_array_file};
use crate::error::invalid;
use crate::format::Input;
use crate::os::kept_file::Identity;
use crate::{DType, Error, Result};

pub(super) const MANIFEST: &str = "hostgather.json";
const MOST_MANIFEST_BYTES: usize = 64 << 20;
const FORMAT: &str = "hostgather-store";
const VERSION: u64 = 1;
const CHECKSUM: &str = "crc32";

pub(super) const TABLE: &str = "table";
/// A table that has been appended to. Releases that cannot join its arrays refuse it by this name.
pub(super) const APPENDED_TABLE: &str = "appended-table";
pub(super) const ID_MAP: &str = "id-map";
pub(super) const PLAIN: &str = "plain";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    format: String,
    version: u64,
    next_file: u64,
    #[serde(skip)]
    pub entries: Entries,
    #[serde(flatten)]
    unknown: Map<String, Value>,
    /// The file that held this, and the hash of its text.
    #[serde(skip)]
    origin: Option<(Identity, u128)>,
    /// Whether this handle wrote that file.
    #[serde(skip)]
    is_ours: bool,
}

/// What every version of the manifest starts with.
#[derive(Deserialize)]
struct Heading {
    format: String,
    version: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Entry {
    pub kind: String,
    pub encoding: String,
    /// Of the entry as its reader sees it. Its arrays may have another type and shape.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// By the role that each plays.
    pub arrays: BTreeMap<String, ArrayRecord>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub attributes: Map<String, Value>,
    /// The raw ids of a table's rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id_map: Option<Box<Entry>>,
    /// The labels of a table's codes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub categories: Option<Box<Entry>>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ArrayRecord {
    pub file: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Of the whole file, in hexadecimal.
    pub crc32: String,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// What an entry means: an [`Entry`] without its files.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Meaning {
    pub kind: String,
    pub encoding: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whatever else the kind or the encoding needs.
    pub attributes: Map<String, Value>,
}

impl Manifest {
    pub(super) fn empty() -> Self {
        let (entries, unknown) = Default::default();
        Self {
            format: FORMAT.into(),
            version: VERSION,
            next_file: 0,
            entries,
            unknown,
            origin: None,
            is_ours: false,
        }
    }

    /// The newest manifest. If that is still `known`, it is not parsed again.
    pub(super) fn read(directory: &Path, known: Option<&Self>) -> Result<Self> {
        let input = Input::open(&directory.join(MANIFEST), false)?;
        if input.len() > MOST_MANIFEST_BYTES as u64 {
            return Err(input.damaged(format!("it is over the limit, {MOST_MANIFEST_BYTES} bytes")));
        }
        let text = input.head(MOST_MANIFEST_BYTES)?;
        let file = input.file().metadata().map_err(|e| Error::at("examine", input.path(), e))?;
        let origin = Some((Identity::of(&file), xxh3_128(&text)));
        if let Some(known) = known.filter(|known| known.origin == origin) {
            return Ok(known.clone());
        }
        let damaged = |error| input.damaged(format!("damaged manifest: {error}"));
        let mut json: Value = serde_json::from_slice(&text).map_err(damaged)?;
        let Heading { format, version } = Heading::deserialize(&json).map_err(damaged)?;
        if format != FORMAT || version < VERSION {
            return Err(input.damaged("damaged manifest: check its format and its version"));
        } else if version > VERSION {
            return Err(input.damaged(format!(
                "store format version {version} needs a newer hostgather; \
                 this one reads version {VERSION}"
            )));
        }
        if has_wrong_checksum(&text) {
            return Err(input.damaged(format!(
                "damaged manifest: its checksum does not match. Restore the file or, if it was \
                 edited on purpose, make its last field \"{CHECKSUM}\": \"\""
            )));
        }
        // Moved out first, since serde would copy them twice on the way to the unknown fields.
        let entries = json.as_object_mut().and_then(|fields| fields.shift_remove("entries"));
        let Some(Value::Object(entries)) = entries else {
            return Err(input.damaged("damaged manifest: it has no entries"));
        };
        let mut manifest =
            Self { origin, entries: entries.into(), ..Self::deserialize(json).map_err(damaged)? };
        manifest.unknown.shift_remove(CHECKSUM);
        Ok(manifest)
    }

    /// Whether the file that this was read from is still the store's manifest.
    pub(super) fn is_current(&self, directory: &Path) -> bool {
        self.origin.map(|(file, _)| file) == current_file(directory)
    }

    /// Notes that this has just been published as `text`.
    pub(super) fn published(self, directory: &Path, text: &[u8]) -> Self {
        let origin = current_file(directory).map(|file| (file, xxh3_128(text)));
        Self { origin, is_ours: true, ..self }
    }

    pub(super) fn is_published_by_us(&self) -> bool {
        self.is_ours
    }

    pub(super) fn to_text(&self) -> Result<Vec<u8>> {
        let head = serde_json::to_string_pretty(self).expect("it is all JSON");
        let head = head.strip_suffix("\n}").expect("it is an object with fields");
        let mut text = format!("{head},\n  \"entries\": {{");
        self.entries.write(&mut text);
        text.push_str("\n  }");
        text += &ending(crc32fast::hash(text.as_bytes()));
        match text.len() {
            ..=MOST_MANIFEST_BYTES => Ok(text.into()),
            _ => Err(invalid!("the manifest would pass its limit, {MOST_MANIFEST_BYTES} bytes")),
        }
    }

    pub(super) fn insert(&mut self, name: &str, entry: &Entry) {
        self.entries.insert(name, serde_json::to_value(entry).expect("it is all JSON"));
    }

    /// A name that no manifest of this store has used.
    pub(super) fn new_file(&mut self) -> String {
        let name = self.next_file_name();
        self.next_file = self.next_file.wrapping_add(1);
        name
    }

    pub(super) fn next_file_name(&self) -> String {
        format!("array-{:06}.npy", self.next_file)
    }

    pub(super) fn files_of_entries(&self) -> impl Iterator<Item = &ListedFile> {
        self.entries.iter().flat_map(|entry| &entry.files)
    }

    /// Every file name that appears anywhere.
    pub(super) fn file_names(&self) -> impl Iterator<Item = &str> {
        let elsewhere = self.unknown.values().flat_map(files_in);
        self.files_of_entries().map(|file| file.name.as_str()).chain(elsewhere)
    }

    pub(super) fn missing(&self, directory: &Path, name: &str) -> Error {
        let known = self.entries.names();
        Error::MissingKey { path: directory.into(), key: name.into(), known }
    }
}

/// How a manifest ends, given the checksum of all the text before.
fn ending(crc32: u32) -> String {
    format!(",\n  \"{CHECKSUM}\": \"{crc32:08x}\"\n}}\n")
}

/// The checksum counts only at the very end. Release 0.1 keeps a field that it does not know, but
/// writes it before the entries, where it is ignored since it has gone stale.
fn has_wrong_checksum(text: &[u8]) -> bool {
    let (body, end) = text.split_at(text.len().saturating_sub(ending(0).len()));
    let digits = str::from_utf8(end).ok().and_then(|end| end.split('"').nth(3));
    let recorded = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
    recorded.is_some_and(|crc32| end == ending(crc32).as_bytes() && crc32 != crc32fast::hash(body))
}

fn current_file(directory: &Path) -> Option<Identity> {
    directory.join(MANIFEST).metadata().ok().as_ref().map(Identity::of)
}

impl Entry {
    pub(super) fn new(meaning: &Meaning) -> Self {
        let Meaning { kind, encoding, dtype, shape, attributes } = meaning.clone();
        Self { kind, encoding, dtype: dtype.name().into(), shape, attributes, ..Self::default() }
    }

    /// The arrays that hold a table's rows, in order.
    pub(super) fn row_arrays(&self) -> Vec<&ArrayRecord> {
        (0..).map_while(|index| self.arrays.get(&rows_role(index))).collect()
    }
}

/// The role of a table's first array, and then of each that was appended.
pub(super) fn rows_role(index: usize) -> String {
    if index == 0 { "rows".into() } else { format!("rows-{index}") }
}
