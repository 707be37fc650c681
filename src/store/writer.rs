//! Changing a store: any number of entries, all or none.

use std::collections::HashSet;
use std::path::Path;

use foldhash::fast::RandomState;
use serde_json::Map;

use super::array_file::{self, ArrayFile};
use super::folder::{self, LockedFolder};
use super::manifest::{APPENDED_TABLE, ArrayRecord, Entry, Manifest, Meaning, PLAIN, TABLE};
use super::overlap;
use super::relay::relaying;
use super::snapshot::Snapshot;
use crate::error::{invalid, list};
use crate::format::{Monitor, ProgressFn, Sink, Source};
use crate::os::permissions::FileMode;
use crate::os::stop;
use crate::{Encoding, Error, IdMap, Layout, Result};

/// An entry of any kind, still to be written.
pub(crate) struct NewEntry {
    pub meaning: Meaning,
    /// Each array with the role that it plays.
    pub arrays: Vec<(&'static str, Source)>,
    /// Set if the entry is an id map, which makes its own arrays.
    pub(super) map: Option<IdMap>,
}

impl NewEntry {
    /// A table, with the raw ids, the category labels and the unit that its source has.
    pub(crate) fn table(rows: Source) -> Self {
        let meaning = match &rows.quantized {
            Some((encoding, layout)) => Meaning::of_table(layout, Some(*encoding)),
            None => Meaning::of_table(&rows.layout, None),
        };
        Self { meaning, arrays: vec![("rows", rows)], map: None }
    }

    pub(super) fn nbytes(&self) -> u64 {
        let of_map = self.map.as_ref().map_or(0, IdMap::nbytes) as u64;
        self.arrays
            .iter()
            .fold(of_map, |sum, (_, rows)| sum.saturating_add(rows.layout.nbytes() as u64))
    }
}

impl Meaning {
    pub(super) fn of_table(layout: &Layout, encoding: Option<Encoding>) -> Self {
        let encoding = encoding.map_or(PLAIN.into(), |encoding| encoding.to_string());
        let (dtype, shape) = (layout.dtype(), layout.shape().into());
        Self { kind: TABLE.into(), encoding, dtype, shape, attributes: Map::new() }
    }
}

/// A name and its new entry, or `None` to remove it.
pub(crate) type Change = (String, Option<NewEntry>);

/// The newest state of a store, and the files written for the next. Nobody else sees either yet.
pub(super) struct Draft<'a> {
    directory: &'a Path,
    pub manifest: Manifest,
    monitor: Monitor<'a>,
    new_files: Vec<String>,
    /// The mode of the files that the entry being written replaces.
    mode: Option<FileMode>,
}

/// Lets `edit` change the newest state of the store, and publishes all that it did or nothing.
/// `nbytes` is about how much it will write.
pub(super) fn commit(
    known: &Snapshot,
    progress: Option<&ProgressFn>,
    nbytes: u64,
    edit: impl FnOnce(&mut Draft<'_>) -> Result<()> + Send,
) -> Result<Snapshot> {
    let directory = known.directory();
    relaying(progress, nbytes, |progress| {
        let locked = LockedFolder::wait_for(directory, progress)?;
        let before = Manifest::read(directory, Some(known.manifest()))?;
        // Listing a large store takes longer than a small change, so a run of changes does it once.
        if !before.is_published_by_us() || locked.may_have_leftovers(&before) {
            locked.sweep(&before);
        }

        let monitor = Monitor::new(progress, nbytes);
        let mut draft = Draft {
            directory,
            manifest: before.clone(),
            monitor,
            new_files: Vec::new(),
            mode: None,
        };
        let text = edit(&mut draft)
            .and_then(|()| draft.write(&locked))
            .inspect_err(|_| locked.discard(&draft.new_files))?;
        locked.publish()?;
        locked.remove(&draft.unwanted_files(&before));
        locked.set_space_aside(text.len());
        let after = Snapshot::of(directory, draft.manifest.published(directory, &text));
        Ok(after.holding_files())
    })
}

impl Draft<'_> {
    /// Fails if `name` is an entry of another kind, which only a deletion may remove.
    pub(super) fn check_kind(&self, name: &str, kind: &str) -> Result<()> {
        let old = self.manifest.entries.get(name).and_then(|old| old.json["kind"].as_str());
        match old.map(|old| if old == APPENDED_TABLE { TABLE } else { old }) {
            Some(old) if old != kind => Err(invalid!(
                "the entry {name:?} is of kind {old:?}, which one of kind {kind:?} cannot replace; \
                 choose another name, or delete it first"
            )),
            _ => Ok(()),
        }
    }

    /// Fails if any of `names`, which the user did not choose, is in use.
    pub(super) fn check_unused<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Result<()> {
        let used = names.into_iter().filter(|name| self.manifest.entries.get(name).is_some());
        match &used.map(String::from).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            used => Err(invalid!(
                "the store already has {}; give another --name, or --replace (name or replace in a \
                 program)",
                list(used)
            )),
        }
    }

    /// Must precede the arrays of the entry `name`, which take the mode of those that they replace.
    pub(super) fn begin_entry(&mut self, name: &str, kind: &str) -> Result<()> {
        self.check_kind(name, kind)?;
        let old = self.manifest.entries.get(name).and_then(|old| old.files.first());
        let old = old.and_then(|file| self.directory.join(&file.name).metadata().ok());
        self.mode = old.map(|old| FileMode::of(&old));
        Ok(())
    }

    pub(super) fn apply(&mut self, changes: &[Change]) -> Result<()> {
        // Removals that follow one another are made together, since each would move all the rest.
        for run in changes.chunk_by(|a, b| a.1.is_none() && b.1.is_none()) {
            match run {
                [(name, Some(entry))] => self.put(name, entry)?,
                removals => self.remove(removals.iter().map(|(name, _)| name.as_str()))?,
            }
        }
        Ok(())
    }

    fn put(&mut self, name: &str, new: &NewEntry) -> Result<()> {
        self.begin_entry(name, &new.meaning.kind)?;
        let mut entry = match &new.map {
            Some(map) => self.write_id_map(map)?,
            None => Entry::new(&new.meaning),
        };
        for (role, source) in &new.arrays {
            entry.arrays.insert(role.to_string(), self.write_source(source)?);
        }
        if let ([(_, rows)], TABLE) = (&new.arrays[..], &*entry.kind) {
            self.write_id_maps(&mut entry, &rows.id_maps()?)?;
        }
        self.manifest.insert(name, &entry);
        Ok(())
    }

    fn remove<'n>(&mut self, names: impl Iterator<Item = &'n str> + Clone) -> Result<()> {
        if let Some(name) = names.clone().find(|&name| self.manifest.entries.get(name).is_none()) {
            return Err(self.manifest.missing(self.directory, name));
        }
        let names: HashSet<_> = names.collect();
        self.manifest.entries.retain(|name| !names.contains(name));
        Ok(())
    }

    /// For reading entries as the draft has them.
    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot::of(self.directory, self.manifest.clone())
    }

    pub(super) fn directory(&self) -> &Path {
        self.directory
    }

    pub(super) fn write_source(&mut self, source: &Source) -> Result<ArrayRecord> {
        self.write_array(&source.path, &source.layout, |sink| source.decode(sink))
    }

    /// Writes a new file of the rows that `fill` gives. `origin` is blamed if some are missing.
    pub(super) fn write_array(
        &mut self,
        origin: &Path,
        layout: &Layout,
        fill: impl FnOnce(&dyn Sink) -> Result<()>,
    ) -> Result<ArrayRecord> {
        stop::check()?;
        let file = self.manifest.new_file();
        if !self.directory.join(&file).exists() {
            self.new_files.push(file.clone());
        }
        let created = folder::create_array(self.directory, &file, self.mode)?;
        let array = ArrayFile::new(self.directory.join(&file), created, layout, &self.monitor)?;
        fill(&array)?;
        let incomplete = "it does not hold the rows that it declared when it was opened";
        let crc32 =
            format!("{:08x}", array.finish()?.ok_or_else(|| Error::format(origin, incomplete))?);
        let (dtype, shape) = (layout.dtype().name().into(), layout.shape().into());
        Ok(ArrayRecord { file, dtype, shape, crc32, unknown: Map::new() })
    }

    /// The files of this change, or of the entries that it replaced or removed, that nothing names.
    fn unwanted_files<'m>(&'m self, before: &'m Manifest) -> Vec<&'m str> {
        let dropped = before.entries.dropped_by(&self.manifest.entries);
        let dropped = dropped.flat_map(|entry| &entry.files).map(|file| &file.name);
        let mut files: HashSet<_, RandomState> =
            dropped.chain(&self.new_files).map(String::as_str).collect();
        self.manifest.file_names().for_each(|wanted| _ = files.remove(wanted));
        files.into_iter().collect()
    }

    /// Puts the new files and the manifest's draft on disk, and gives the draft's text.
    fn write(&self, locked: &LockedFolder<'_>) -> Result<Vec<u8>> {
        let text = self.manifest.to_text()?;
        if self.new_files.is_empty() {
            locked.write_draft_to_free_space(&text)?;
        } else {
            overlap::for_each(2 + self.new_files.len(), |step| match step {
                0 => locked.write_draft(&text),
                1 => folder::sync(self.directory),
                _ => array_file::sync(&self.directory.join(&self.new_files[step - 2])),
            })?;
        }
        stop::check().map(|()| text)
    }
}
