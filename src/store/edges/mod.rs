//! Importing edges between raw ids, from delimited text.

mod column_numbers;
mod columns;
mod numbering;
mod options;
mod reader;

use std::fs;
use std::path::{Path, PathBuf};

use self::numbering::Numbering;
pub use self::options::EdgeOptions;
use self::reader::Reader;
use super::directory::stem;
use super::{FeatureStore, NewEntry};
use crate::error::{invalid, shown};
use crate::format::{Source, Spool};
use crate::{DType, Error, Layout, Result};

/// The files of a folder that are imported, in this order.
const SPLITS: [&str; 6] = ["train", "valid", "val", "validation", "dev", "test"];

/// What [`FeatureStore::import_edges`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImportedEdges {
    /// The name of each table, and its number of edges.
    pub tables: Vec<(String, usize)>,
    /// The name of each entry whose id map numbers the edges, and its number of ids.
    pub id_maps: Vec<(String, usize)>,
}

impl FeatureStore {
    /// Numbers the edges in text files of raw ids, and saves them with their maps, all or none.
    ///
    /// Each file, plain or gzipped, becomes an `int64` table named after it, with a row for each
    /// edge: (source, target) or (source, relation, target). A folder stands for its `train`,
    /// `valid` and `test` files. Ids are numbered in order of first appearance, in the id maps
    /// `nodes` and `relations`. Maps that the store already has are extended, so that its earlier
    /// edges keep their meaning. Only the maps are held in memory.
    ///
    /// ```
    /// use hostgather::{EdgeOptions, FeatureStore, IdMap, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let file = path.join("train.txt");
    /// std::fs::write(&file, "30 10\n10 20\n").unwrap();
    /// let mut store = FeatureStore::create(path.join("store"), &OpenOptions::new())?;
    /// store.import_edges(&[file], &EdgeOptions::new())?;
    /// assert_eq!(store.get("train")?.host()?.to_vec::<i64>()?, [0, 1, /* and */ 1, 2]);
    /// assert_eq!(IdMap::load(&store, "nodes")?.to_rows(&[20])?.as_slice::<i64>()?, [2]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Format`] names the line that is no edge, or a folder with none of those files.
    ///   Where a file could be read in two ways, it names the option that settles which.
    /// - [`Error::InvalidArgument`] if there are no files or no edges, names clash or do not match
    ///   the files, an option does not apply to edges, or another writer changes a map meanwhile.
    /// - [`Error::Io`] if a file cannot be read.
    /// - Otherwise those of [`IdMap::load`](crate::IdMap::load) for the maps that the store has,
    ///   and of [`update`](Self::update).
    pub fn import_edges(
        &mut self,
        paths: &[impl AsRef<Path>],
        options: &EdgeOptions,
    ) -> Result<ImportedEdges> {
        NumberedEdges::read(self, paths, options)?.commit(self, None)
    }
}

/// Edges that have been numbered, and wait in a temporary file.
pub(crate) struct NumberedEdges<'a> {
    options: &'a EdgeOptions,
    pub tables: Vec<(String, Source)>,
    maps: Vec<Numbering>,
}

impl<'a> NumberedEdges<'a> {
    pub(crate) fn read(
        store: &FeatureStore,
        paths: &[impl AsRef<Path>],
        options: &'a EdgeOptions,
    ) -> Result<Self> {
        options.check()?;
        store.snapshot()?;
        let (mut reader, spool) = (Reader::new(store, options)?, Spool::new(store.path())?);
        let mut tables = Vec::new();
        for (name, files) in tables_of(paths, options)? {
            let start = spool.len()?;
            files.iter().try_for_each(|file| reader.read(file, &spool))?;
            let rows = (spool.len()? - start) / size_of::<i64>() / reader.width();
            let layout = Layout::new(&[rows, reader.width()], DType::I64)?;
            tables.push((name, spool.table(start, layout)?));
        }
        let maps = reader.finish()?;
        match tables.iter().find(|(name, _)| maps.iter().any(|map| map.name == *name)) {
            Some((name, _)) => {
                Err(invalid!("{name:?} names an id map, so give its edges another name"))
            }
            None => Ok(Self { options, tables, maps }),
        }
    }

    /// The name and the size of the sources' map, and of the targets' if that is another.
    #[cfg(feature = "cli")]
    pub(crate) fn node_maps(&self) -> Vec<(String, usize)> {
        let maps = self.maps.iter().filter(|own| own.name != reader::RELATIONS);
        maps.map(|own| (own.name.clone(), own.map.len())).collect()
    }

    /// Writes the edges and their maps, and any entry that is `derived` from them.
    pub(crate) fn commit(
        self,
        store: &mut FeatureStore,
        derived: Option<(String, NewEntry)>,
    ) -> Result<ImportedEdges> {
        let (Self { options, tables, maps }, known) = (self, store.snapshot()?);
        let counts: Vec<_> =
            tables.iter().map(|(name, own)| (name.clone(), own.layout.rows())).collect();
        let id_maps: Vec<_> = maps.iter().map(|own| (own.name.clone(), own.map.len())).collect();
        let tables = tables.into_iter().map(|(name, edges)| (name, NewEntry::table(edges)));
        let grown = maps.into_iter().filter(|own| !own.is_fixed);
        let entries = tables.chain(grown.map(|own| (own.name, NewEntry::id_map(&own.map))));
        let changes: Vec<_> = entries.chain(derived).map(|(name, own)| (name, Some(own))).collect();
        let started_from: Vec<_> =
            id_maps.iter().map(|(name, _)| (name, known.find(name).cloned())).collect();
        let nbytes = changes.iter().flat_map(|(_, entry)| entry).map(NewEntry::nbytes).sum();
        store.change(options.reading.read.progress.as_ref(), nbytes, &[], |draft| {
            if options.names.is_empty() && !options.replace {
                draft.check_unused(counts.iter().map(|(name, _)| name.as_str()))?;
            }
            // Replacing a map that has grown since would spoil the edges that it numbers.
            let newest = draft.snapshot();
            match started_from.iter().find(|(name, entry)| newest.find(name) != entry.as_ref()) {
                Some((name, _)) => Err(invalid!(
                    "another writer has changed {name:?}; open the store and import the edges again"
                )),
                None => draft.apply(&changes),
            }
        })?;
        Ok(ImportedEdges { tables: counts, id_maps })
    }
}

/// Each table's name, with its files.
fn tables_of(
    paths: &[impl AsRef<Path>],
    options: &EdgeOptions,
) -> Result<Vec<(String, Vec<PathBuf>)>> {
    let mut files = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        files.extend(if path.is_dir() { splits_in(path)? } else { vec![path.into()] });
    }
    let names = match &options.names[..] {
        _ if files.is_empty() => return Err(invalid!("there are no files of edges to import")),
        [] => files.iter().map(|file| name_of(file)).collect(),
        [name] => vec![name.clone(); files.len()],
        names if names.len() == files.len() => names.to_vec(),
        names => return Err(invalid!("there are {} names for {} files", names.len(), files.len())),
    };
    let mut tables: Vec<(String, Vec<PathBuf>)> = Vec::new();
    for (name, file) in names.into_iter().zip(files) {
        match tables.iter_mut().find(|(table, _)| *table == name) {
            None => tables.push((name, vec![file])),
            Some((_, files)) if options.names.is_empty() => {
                let (first, second) = (shown(&files[0]), shown(&file));
                return Err(invalid!("{first} and {second} would both be named {name:?}"));
            }
            Some((_, files)) => files.push(file),
        }
    }
    Ok(tables)
}

fn name_of(file: &Path) -> String {
    stem(file.parent().unwrap_or(file), file)
}

fn splits_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed = |error| Error::at("list", folder, error);
    let mut splits = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let file = entry.map_err(failed)?.path();
        let turn = SPLITS.iter().position(|split| name_of(&file).eq_ignore_ascii_case(split));
        splits.extend(turn.filter(|_| file.is_file()).map(|turn| (turn, file)));
    }
    if splits.is_empty() {
        return Err(Error::format(folder, "it has no train, valid or test file; name the files"));
    }
    splits.sort();
    Ok(splits.into_iter().map(|(_, file)| file).collect())
}
