//! Rows that lie plainly in several places: shards, or the batches of an Arrow file.

use std::path::{Path, PathBuf};

use super::source::{CHANGED, Checksum, Plain};
use super::{Decode, Input, Shifted, Sink, Source, Stamp, for_each_part};
use crate::{Layout, Result};

/// A run of a table's rows in a file.
#[derive(Clone)]
pub(crate) struct Piece {
    pub offset: u64,
    /// As in its own file; the table may since have been given another shape or type.
    pub layout: Layout,
    stamp: Stamp,
    checksum: Option<Checksum>,
    file: File,
}

#[derive(Clone)]
enum File {
    Held(Plain),
    /// A table may have more shards than a process may hold open.
    Closed(PathBuf),
}

impl Piece {
    /// The rows of a plain source, whose file it keeps open.
    pub(crate) fn held(source: &Source) -> Result<Self> {
        let plain = source.as_plain().map_err(|reason| source.damaged(reason))?;
        let (offset, layout, stamp) = (plain.offset, source.layout.clone(), plain.input.stamp()?);
        Ok(Self {
            offset,
            layout,
            stamp,
            checksum: plain.checksum,
            file: File::Held(plain.clone()),
        })
    }

    /// The same, without a hold on the file.
    pub(crate) fn closed(&self) -> Self {
        Self { file: File::Closed(self.path().into()), layout: self.layout.clone(), ..*self }
    }

    pub(crate) fn path(&self) -> &Path {
        match &self.file {
            File::Held(plain) => plain.input.path(),
            File::Closed(path) => path,
        }
    }

    /// Fails if a file that was closed has been changed or replaced.
    pub(crate) fn open(&self) -> Result<Plain> {
        let input = match &self.file {
            File::Held(plain) => return Ok(plain.clone()),
            File::Closed(path) => Input::open(path, false)?,
        };
        if input.stamp()? != self.stamp {
            return Err(input.damaged(CHANGED));
        }
        Ok(Plain { input, offset: self.offset, len: self.layout.nbytes(), checksum: self.checksum })
    }
}

impl Source {
    /// A table of `pieces`, end to end.
    pub(crate) fn of_pieces(path: &Path, layout: Layout, pieces: Vec<Piece>) -> Self {
        let stamps = pieces.iter().map(|piece| piece.stamp).collect();
        let whole = Self::encoded(path, layout, "it is in several files", Pieces(pieces.clone()));
        Self { stamps, pieces, ..whole }
    }

    /// The pieces of a table that is not plain as a whole, if each is plain and holds whole rows.
    pub(crate) fn pieces(&self) -> Option<&[Piece]> {
        let row_bytes = self.layout.row_bytes();
        let has_whole_rows = |piece: &Piece| piece.layout.nbytes().is_multiple_of(row_bytes);
        (!self.pieces.is_empty() && self.pieces.iter().all(has_whole_rows)).then_some(&self.pieces)
    }

    /// The pieces that this table adds to a larger one, or `None` if it must be decoded.
    pub(crate) fn closed_pieces(&self) -> Result<Option<Vec<Piece>>> {
        Ok(match self.as_plain() {
            Ok(_) => Some(vec![Piece::held(self)?.closed()]),
            Err(_) => self.pieces().map(|pieces| pieces.iter().map(Piece::closed).collect()),
        })
    }
}

struct Pieces(Vec<Piece>);

impl Decode for Pieces {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let lengths = self.0.iter().map(|piece| piece.layout.nbytes());
        let starts = lengths.scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
        let starts: Vec<_> = starts.collect();
        for_each_part(self.0.len(), |at| {
            self.0[at].open()?.decode(&Shifted { sink, by: starts[at] })
        })
    }
}
