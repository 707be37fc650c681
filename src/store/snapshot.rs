//! A store as it was at one moment, and reading its entries.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::manifest::{APPENDED_TABLE, Entry, ID_MAP, Manifest, Meaning, PLAIN, TABLE};
use super::manifest::{ArrayRecord, ListedFile, is_array_file};
use super::residency;
use crate::format::npy::Npy;
use crate::format::{Checksum, Container, Input, Piece, ReadOptions, Source, choose};
use crate::ids::ENCODING;
use crate::os::kept_file::{KeptFile, spare_descriptors};
use crate::{DType, Encoding, Error, HostTensor, Layout, Result};

/// Files past this many are opened when they are first used.
const MOST_FILES_HELD: usize = 256;
/// A store that changes while it is being opened is read again, but a busy writer must not keep
/// a reader out.
const MOST_READINGS: usize = 3;

/// It holds files open, as far as descriptors allow, so that later writers do not disturb it.
/// A file that is lost spoils only its own entry.
pub(crate) struct Snapshot {
    directory: PathBuf,
    manifest: Manifest,
}

/// What entries of every kind have, even those of later releases.
#[derive(Deserialize)]
struct Files {
    arrays: BTreeMap<String, FileRecord>,
    id_map: Option<Box<Files>>,
    categories: Option<Box<Files>>,
}

#[derive(Deserialize)]
struct FileRecord {
    file: String,
    crc32: String,
}

impl Snapshot {
    pub(crate) fn open(directory: &Path) -> Result<Self> {
        let mut readings = 0;
        loop {
            let snapshot = Self::of(directory, Manifest::read(directory, None)?).holding_files();
            let is_whole = || snapshot.files().all(|file| file.is_some());
            readings += 1;
            if snapshot.manifest.is_current(directory) || readings >= MOST_READINGS && is_whole() {
                return Ok(snapshot);
            }
        }
    }

    /// A snapshot that finds each file at its first use, which is safe only under the writer's
    /// lock.
    pub(super) fn of(directory: &Path, manifest: Manifest) -> Self {
        Self { directory: directory.into(), manifest }
    }

    /// Notes which file has each name now, and keeps the first ones open.
    pub(super) fn holding_files(self) -> Self {
        let held = self.files().flatten().filter(|file| file.is_held()).count();
        // Half of what is spare, so that there is always some for the next store.
        let more = MOST_FILES_HELD.saturating_sub(held).min(spare_descriptors() / 2);
        for file in self.files().flatten().filter(|file| !file.is_held()).take(more) {
            file.hold();
        }
        self
    }

    fn files(&self) -> impl Iterator<Item = Option<&KeptFile>> {
        self.manifest.files_of_entries().map(|file| file.find(&self.directory))
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The entry as the manifest has it, if there is one.
    pub(super) fn find(&self, name: &str) -> Option<&Value> {
        self.manifest.entries.get(name).map(|entry| &entry.json)
    }

    pub(super) fn has_same_entry(&self, other: &Self, name: &str) -> bool {
        let both = self.find(name).zip(other.find(name));
        both.is_some_and(|(own, other)| std::ptr::eq(own, other) || own == other)
    }

    pub(crate) fn entry(&self, name: &str) -> Result<&Value> {
        self.find(name).ok_or_else(|| self.manifest.missing(&self.directory, name))
    }

    pub(crate) fn kind(&self, name: &str) -> Option<&str> {
        self.find(name)?["kind"].as_str()
    }

    pub(super) fn parsed(&self, name: &str) -> Result<Entry> {
        Entry::deserialize(self.entry(name)?).map_err(|error| self.refuse(name, error))
    }

    pub(crate) fn meaning(&self, name: &str) -> Result<Meaning> {
        let Entry { kind, encoding, dtype, shape, attributes, .. } = self.parsed(name)?;
        Ok(Meaning { kind, encoding, dtype: self.dtype(name, &dtype)?, shape, attributes })
    }

    /// The array that plays `role` in an entry of any kind.
    pub(crate) fn array(&self, name: &str, role: &str) -> Result<Source> {
        let record = ArrayRecord::deserialize(&self.entry(name)?["arrays"][role]);
        let malformed = |error| self.refuse(name, format!("its array {role:?}: {error}"));
        self.source_of(name, &record.map_err(malformed)?)
    }

    /// The same array, mapped if it can be read as numbers in place, and else loaded. It is for
    /// those who go on to read all of it, so its checksum is checked.
    pub(crate) fn mapped_array(&self, name: &str, role: &str) -> Result<HostTensor> {
        let array = residency::map_or_load(&self.array(name, role)?)?;
        array.verify_checksum().map(|()| array)
    }

    pub(super) fn source_of(&self, name: &str, record: &ArrayRecord) -> Result<Source> {
        let dtype = self.dtype(name, &record.dtype)?;
        let (input, crc32) = self.file(name, &record.file, &record.crc32)?;
        let source = Npy(input).table(&ReadOptions::default())?.reinterpret(Some(dtype))?;
        if source.layout.shape() != record.shape || source.as_plain().is_err() {
            return Err(source.damaged(format!("its header does not match entry {name:?}")));
        }
        Ok(source.with_checksum(Checksum { from: 0, crc32 }))
    }

    /// Calls `visit` with each file of an entry of any kind, and its checksum.
    pub(super) fn for_each_file(
        &self,
        name: &str,
        mut visit: impl FnMut(Input, u32) -> Result<()>,
    ) -> Result<()> {
        let entry = Files::deserialize(self.entry(name)?).map_err(|e| self.refuse(name, e))?;
        let maps = [&entry.id_map, &entry.categories].into_iter().flatten();
        for record in entry.arrays.values().chain(maps.flat_map(|map| map.arrays.values())) {
            let (input, crc32) = self.file(name, &record.file, &record.crc32)?;
            visit(input, crc32)?;
        }
        Ok(())
    }

    fn file(&self, name: &str, file: &str, crc32: &str) -> Result<(Input, u32)> {
        let (true, Ok(crc32)) = (is_array_file(file), u32::from_str_radix(crc32, 16)) else {
            return Err(self.refuse(name, "its file name or its checksum is malformed"));
        };
        let path = self.directory.join(file);
        let listed = self.manifest.entries.get(name).into_iter().flat_map(|entry| &entry.files);
        let find = |listed: &'_ ListedFile| listed.find(&self.directory).cloned();
        let kept = listed.filter(|listed| listed.name == file).find_map(find);
        let opened = kept.as_ref().map_or(Err(ErrorKind::NotFound.into()), KeptFile::open);
        match opened {
            Ok(opened) => Ok((Input::new(&path, opened)?, crc32)),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(self.refuse(
                name,
                format!("{file} is lost, or the store has changed since it was opened"),
            )),
            Err(error) => Err(Error::at("open", &path, error)),
        }
    }

    /// Whether this release reads the entry as a table.
    pub(super) fn is_readable_table(&self, name: &str) -> bool {
        self.check_table(name).is_ok()
    }

    pub(super) fn is_readable_id_map(&self, name: &str) -> bool {
        self.find(name)
            .is_some_and(|entry| entry["kind"] == ID_MAP && entry["encoding"] == ENCODING)
    }

    fn check_table(&self, name: &str) -> Result<()> {
        let entry = self.entry(name)?;
        match (entry["kind"].as_str(), entry["encoding"].as_str()) {
            (Some(kind), _) if kind != TABLE && kind != APPENDED_TABLE => {
                Err(self.unknown(name, "kind", kind))
            }
            (_, Some(encoding)) if encoding != PLAIN && encoding.parse::<Encoding>().is_err() => {
                Err(self.unknown(name, "encoding", encoding))
            }
            _ => Ok(()),
        }
    }

    /// A table's rows as they are stored, checked against what its entry declares.
    pub(super) fn rows(&self, name: &str) -> Result<(Entry, Source)> {
        self.check_table(name)?;
        let entry = self.parsed(name)?;
        let declared = Layout::new(&entry.shape, self.dtype(name, &entry.dtype)?)
            .map_err(|error| self.refuse(name, error))?;
        let mismatch = || self.refuse(name, "its dtype or its shape is not that of its rows");
        let quantization = entry.encoding.parse::<Encoding>().ok();
        let stored = match quantization {
            Some(_) if declared.dtype() != DType::F32 => return Err(mismatch()),
            Some(encoding) => encoding.encoded_layout(&entry.shape).map_err(|_| mismatch())?,
            None => declared.clone(),
        };

        let arrays = entry.row_arrays().into_iter().map(|record| self.source_of(name, record));
        let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
        let layouts = || arrays.iter().map(|array| &array.layout);
        let rows = layouts().fold(0usize, |rows, layout| rows.saturating_add(layout.rows()));
        let row = |layout: &Layout| (layout.dtype(), layout.row_shape().to_vec());
        if arrays.is_empty() || rows != stored.rows() || layouts().any(|a| row(a) != row(&stored)) {
            return Err(mismatch());
        }
        let rows = match arrays.len() {
            1 => arrays.remove(0),
            _ => {
                let pieces = arrays.iter().map(Piece::held).collect::<Result<_>>()?;
                Source::of_pieces(&self.directory, stored, pieces)
            }
        };
        Ok((entry, Source { quantized: quantization.zip(Some(declared)), ..rows }))
    }

    fn dtype(&self, name: &str, dtype: &str) -> Result<DType> {
        dtype.parse().map_err(|_| self.unknown(name, "dtype", dtype))
    }

    fn unknown(&self, name: &str, field: &str, value: &str) -> Error {
        self.refuse(name, format!("this release cannot open {field} {value:?} as a table"))
    }

    pub(super) fn refuse(&self, name: &str, reason: impl Display) -> Error {
        Error::format(&self.directory, format!("entry {name:?}: {reason}"))
    }
}

impl Container for Snapshot {
    fn format(&self) -> &'static str {
        "store"
    }

    fn keys(&self) -> Vec<String> {
        self.manifest.entries.names()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let name = match &options.key {
            Some(name) => name.clone(),
            None => {
                let mut keys = self.keys();
                keys.swap_remove(choose(&self.directory, &keys, None)?)
            }
        };
        let (entry, rows) = self.rows(&name)?;
        Ok(Source { details: self.details(&name, &entry)?, columns: entry.columns(), ..rows })
    }
}
