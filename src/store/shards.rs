//! Several files as one table, end to end.

use std::path::{Path, PathBuf};

use super::{container, describe};
use crate::error::invalid;
use crate::format::{Container, Decode, ReadOptions, Sink, Source, Writer, for_each_part};
use crate::{Layout, Result};

/// One path as itself, or several as shards in the order given.
pub(crate) fn container_of(
    paths: &[impl AsRef<Path>],
    options: &ReadOptions,
) -> Result<Box<dyn Container>> {
    let paths: Vec<PathBuf> = paths.iter().map(|path| path.as_ref().into()).collect();
    let first = container(paths.first().ok_or_else(|| invalid!("no files were given"))?, options)?;
    Ok(if paths.len() == 1 { first } else { Box::new(Shards { first, paths }) })
}

/// Sorts as people count: `part-2` before `part-10`.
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

    #[cfg(feature = "cli")]
    fn is_ambiguous(&self) -> bool {
        self.first.is_ambiguous()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        // A shape with a fixed number of rows describes the whole, not each shard.
        let shape = options.shape.clone().filter(|shape| shape.first() == Some(&-1));
        let options = ReadOptions { shape, ..options.clone() };
        let mut shards: Vec<Shard> = Vec::new();
        let (mut rows, mut columns, mut stamps) = (0usize, None, Vec::new());
        for path in &self.paths {
            let source = describe(&*container(path, &options)?, &options)?;
            source.refuse_quantized("a shard")?;
            if source.layout.rows() == 0 {
                continue;
            }
            let row = |layout: &Layout| format!("{} {:?}", layout.dtype(), layout.row_shape());
            if let Some(first) = shards.first() {
                let (own, theirs, first) = (row(&source.layout), row(&first.layout), &first.path);
                let first = first.display();
                if own != theirs {
                    return Err(
                        source.damaged(format!("its rows are {own}, but {first} has {theirs}"))
                    );
                }
                if columns.as_ref() != Some(&source.columns) {
                    return Err(source.damaged(format!("its columns differ from those of {first}")));
                }
            }
            shards.push(Shard {
                path: path.clone(),
                first_row: rows,
                layout: source.layout.clone(),
            });
            rows = rows.saturating_add(source.layout.rows());
            columns = Some(source.columns);
            stamps.extend(source.stamps);
        }
        let Some(Shard { layout, path, .. }) = shards.first() else {
            return describe(&*self.first, &options);
        };
        let layout = Layout::new(&[&[rows], layout.row_shape()].concat(), layout.dtype())?;
        let path = path.with_file_name("*");
        let options = ReadOptions { progress: None, ..options };
        let joined = Joined { shards, options };
        Ok(Source { stamps, ..Source::encoded(&path, layout, "it is in several files", joined) })
    }
}

struct Shard {
    path: PathBuf,
    first_row: usize,
    layout: Layout,
}

/// Opens each shard again when its turn comes, since there may be more than a process can hold.
struct Joined {
    shards: Vec<Shard>,
    options: ReadOptions,
}

impl Decode for Joined {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        for_each_part(self.shards.len(), |index| {
            let Shard { path, first_row, layout } = &self.shards[index];
            let source = describe(&*container(path, &self.options)?, &self.options)?;
            if source.layout != *layout {
                return Err(source.changed());
            }
            source.decode(&Shifted { sink, by: first_row * layout.row_bytes() })
        })
    }
}

struct Shifted<'a> {
    sink: &'a dyn Sink,
    by: usize,
}

impl Sink for Shifted<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.sink.fill(self.by + at, len, write)
    }

    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        self.sink.put(self.by + at, bytes)
    }
}
