//! Several files as one table, end to end.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{container, describe};
use crate::error::{invalid, shown};
use crate::format::{
    Container, Decode, Ids, Partitions, ReadOptions, Shifted, Sink, Source, for_each_part,
};
use crate::os::stop;
use crate::{IdMap, Layout, Result};

/// One path as itself, or several as shards in the order given.
pub(crate) fn container_of(
    paths: &[impl AsRef<Path>],
    options: &ReadOptions,
) -> Result<Box<dyn Container>> {
    let paths: Vec<PathBuf> = paths.iter().map(|path| path.as_ref().into()).collect();
    let first = container(paths.first().ok_or_else(|| invalid!("no files were given"))?, options)?;
    let partitions = options.partitions.clone();
    Ok(if paths.len() == 1 { first } else { Box::new(Shards { first, paths, partitions }) })
}

/// Sorts in natural order: `part-2` before `part-10`.
pub(crate) fn sort_naturally(paths: &mut [PathBuf]) {
    paths.sort_by_cached_key(|path| {
        let bytes = path.as_os_str().as_encoded_bytes();
        let runs = bytes.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        let runs = runs.map(|run| {
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            (if run[0].is_ascii_digit() { b'0' } else { run[0] }, digits.len(), digits.to_vec())
        });
        (runs.collect::<Vec<_>>(), path.clone())
    });
}

struct Shards {
    first: Box<dyn Container>,
    paths: Vec<PathBuf>,
    partitions: Option<Arc<Partitions>>,
}

impl Container for Shards {
    fn format(&self) -> &'static str {
        self.first.format()
    }

    fn keys(&self) -> Vec<String> {
        self.first.keys()
    }

    fn has_columns(&self) -> bool {
        self.first.has_columns()
    }

    fn is_ambiguous(&self, options: &ReadOptions) -> bool {
        self.first.is_ambiguous(options)
    }

    fn has_unread_numbers(&self, column: &str) -> Result<bool> {
        self.first.has_unread_numbers(column)
    }

    fn unreadable(&self) -> Vec<(String, String)> {
        self.first.unreadable()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        // A shape with a fixed number of rows describes the whole, not each shard.
        let shape = options.shape.clone().filter(|shape| shape.first() == Some(&-1));
        let options = ReadOptions { shape, partitions: self.partitions.clone(), ..options.clone() };
        let (mut first, mut shards, mut rows) = (None::<Source>, Vec::new(), 0usize);
        let (mut stamps, mut pieces, mut labels) = (Vec::new(), Some(Vec::new()), IdMap::default());
        for path in &self.paths {
            stop::check()?;
            let source = open(path, &options)?;
            source.refuse_quantized("a shard")?;
            if source.layout.rows() == 0 {
                continue;
            }
            first.as_ref().map_or(Ok(()), |first| check_alike(first, &source))?;
            shards.push(Shard {
                path: path.clone(),
                first_row: rows,
                layout: source.layout.clone(),
            });
            rows = rows.saturating_add(source.layout.rows());
            stamps.extend(&source.stamps);
            pieces = pieces.zip(source.closed_pieces()?).map(|(mut all, more)| {
                all.extend(more);
                all
            });
            if let Some(own) = &source.details.categories {
                labels.add_values(own.ids())?;
            }
            first.get_or_insert(source);
        }
        let Some(Source { path, layout, columns, mut details, .. }) = first else {
            return describe(&*self.first, &options);
        };
        let layout = Layout::new(&[&[rows], layout.row_shape()].concat(), layout.dtype())?;
        details.categories = details.categories.map(|_| labels);
        let categories = details.categories.clone();
        let options = ReadOptions { progress: None, categories, ..options };
        let joined = Joined { shards: shards.into(), options };
        details.ids = details.ids.map(|_| joined.clone().ids());
        let (path, pieces) = (path.with_file_name("*"), pieces.unwrap_or_default());
        let whole = Source::encoded(&path, layout, "it is in several files", joined);
        Ok(Source { columns, stamps, details, pieces, ..whole })
    }
}

fn open(path: &Path, options: &ReadOptions) -> Result<Source> {
    describe(&*container(path, options)?, options)
}

/// Fails unless a row of `shard` means what one of `first` does.
fn check_alike(first: &Source, shard: &Source) -> Result<()> {
    let row = |Source { layout, details, .. }: &Source| {
        let unit = details.unit.as_ref().map(|unit| format!(" in {unit}")).unwrap_or_default();
        let codes = if details.categories.is_some() { " of codes" } else { "" };
        let ids = if details.ids.is_some() { " with ids" } else { "" };
        format!("{} {:?}{unit}{codes}{ids}", layout.dtype(), layout.row_shape())
    };
    let (own, theirs, path) = (row(shard), row(first), shown(&first.path));
    if own != theirs {
        Err(shard.damaged(format!("its rows are {own}, but {path} has {theirs}")))
    } else if shard.columns != first.columns {
        Err(shard.damaged(format!("its columns differ from those of {path}")))
    } else if shard.details.categories.is_some() && shard.columns.is_empty() {
        // Only a file's own column can be given the codes that all the shards share.
        Err(shard.damaged("stored tables of codes cannot be joined; import their sources together"))
    } else {
        Ok(())
    }
}

struct Shard {
    path: PathBuf,
    first_row: usize,
    layout: Layout,
}

/// Opens each shard again when its turn comes, since there may be more than a process can hold.
#[derive(Clone)]
struct Joined {
    shards: Arc<[Shard]>,
    options: ReadOptions,
}

impl Joined {
    fn reopen(&self, shard: &Shard) -> Result<Source> {
        let source = open(&shard.path, &self.options)?;
        if source.layout == shard.layout { Ok(source) } else { Err(source.changed()) }
    }

    fn ids(self) -> Ids {
        Ids::new(move || {
            let read = |shard| {
                let source = self.reopen(shard)?;
                source.details.ids.as_ref().ok_or_else(|| source.changed())?.read()
            };
            let mut all = read(&self.shards[0])?;
            self.shards[1..].iter().try_for_each(|shard| all.append(read(shard)?))?;
            Ok(all)
        })
    }
}

impl Decode for Joined {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        for_each_part(self.shards.len(), |index| {
            let shard = &self.shards[index];
            let by = shard.first_row * shard.layout.row_bytes();
            self.reopen(shard)?.decode(&Shifted { sink, by })
        })
    }
}
