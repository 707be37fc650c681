//! One table over rows that lie in several files, with no copy.
//!
//! The files are mapped side by side, with headers and padding between their rows. So the whole
//! range is presented as a table in which a row starts at every few bytes, and a true row's number
//! is turned into the number of the one that starts at its address. The ordinary CPU routes then
//! read it like any other table.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use super::HostTensor;
use crate::memory::{Buffer, RecordedSum};
use crate::os::{stop, threads};
use crate::tensor::{DType, Layout, NO_ROW};
use crate::{Numa, Result};

const ROWS_PER_TASK: usize = 16 << 10;
/// Bytes copied between two checks for a request to stop.
const COPY_BYTES: usize = 64 << 20;

pub(crate) struct MappedPieces {
    layout: Layout,
    /// Its rows overlap, and only those that `locate` gives mean anything.
    windows: HostTensor,
    /// The true row with which each piece starts.
    first_rows: Vec<u64>,
    /// The row of `windows` with which each piece starts.
    first_windows: Vec<u64>,
    /// The byte of `windows` with which each file's rows start.
    file_starts: Vec<usize>,
}

impl MappedPieces {
    /// `files` has, for each file in turn, the byte ranges that hold its rows. None is empty.
    /// `open` gives a file by its index, so that only one is open at a time, with its path and any
    /// checksum of its rows.
    pub(crate) fn map(
        layout: Layout,
        files: &[Vec<Range<u64>>],
        mut open: impl FnMut(usize) -> Result<(PathBuf, File, Option<RecordedSum>)>,
    ) -> Result<Self> {
        let hull = |pieces: &Vec<Range<u64>>| {
            let join = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
            pieces.iter().cloned().reduce(join).expect("each file has a piece")
        };
        let parts: Vec<_> = files.iter().map(hull).collect();
        let mut sums = Vec::new();
        let (buffer, file_starts) = Buffer::map_side_by_side(&parts, |index| {
            let (path, file, sum) = open(index)?;
            sums.extend(sum.map(|sum| (index, sum)));
            Ok((path, file))
        })?;
        let bytes_of = |index: usize| {
            let (start, part) = (file_starts[index], &parts[index]);
            start..start + (part.end - part.start) as usize
        };
        buffer.record_checksums(sums.into_iter().map(|(at, sum)| (bytes_of(at), sum)).collect());

        let row_bytes = layout.row_bytes() as u64;
        let (mut first_rows, mut starts, mut rows) = (Vec::new(), Vec::new(), 0);
        for ((pieces, part), &place) in files.iter().zip(&parts).zip(&file_starts) {
            for piece in pieces {
                first_rows.push(rows);
                starts.push(place as u64 + piece.start - part.start);
                rows += (piece.end - piece.start) / row_bytes;
            }
        }
        assert_eq!(rows, layout.rows() as u64, "the pieces hold the table's rows");
        // The largest power of two at whose multiples every row starts.
        let step = 1 << starts.iter().fold(row_bytes, |bits, start| bits | start).trailing_zeros();
        let windows = layout.sliding_over(buffer.addresses().len(), step as usize)?;
        let first_windows = starts.iter().map(|start| start / step).collect();
        let windows = HostTensor::whole(buffer, windows);
        Ok(Self { layout, windows, first_rows, first_windows, file_starts })
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Renumbers `rows` as rows of `windows`, and passes both to `read`. [`NO_ROW`] stays as it is.
    pub(crate) fn read(
        &self,
        rows: &mut [u64],
        read: impl FnOnce(&HostTensor, &[u64]) -> Result<()>,
    ) -> Result<()> {
        self.locate(rows);
        let buffer = self.windows.buffer();
        buffer.while_intact(|| read(&self.windows, rows))?;
        let Some(watch) = buffer.watch().filter(|watch| watch.file_count() > rows.len()) else {
            return buffer.check_intact();
        };
        rows.iter().filter(|&&row| row != NO_ROW).try_for_each(|&row| {
            let byte = row as usize * self.windows.layout.row_stride();
            watch.check_file(self.file_starts.partition_point(|&start| start <= byte) - 1)
        })
    }

    /// Checks those of the files that have a checksum, once.
    pub(crate) fn verify_checksums(&self) -> Result<()> {
        self.windows.verify_checksum()
    }

    /// See [`Buffer::count_read`].
    pub(crate) fn count_read(&self, bytes: impl FnOnce() -> usize) -> Result<()> {
        self.windows.buffer().count_read(bytes)
    }

    fn locate(&self, rows: &mut [u64]) {
        let windows_per_row = self.windows_per_row();
        threads::for_each_chunk(rows, ROWS_PER_TASK, |_, rows| {
            for row in rows.iter_mut().filter(|row| **row != NO_ROW) {
                let piece = self.first_rows.partition_point(|first| first <= row) - 1;
                *row =
                    self.first_windows[piece] + (*row - self.first_rows[piece]) * windows_per_row;
            }
        });
    }

    fn windows_per_row(&self) -> u64 {
        (self.layout.row_bytes() / self.windows.layout.row_stride()) as u64
    }

    /// A contiguous, writable copy in memory that the library allocates.
    pub(crate) fn copy(&self, numa: Numa) -> Result<HostTensor> {
        self.verify_checksums()?;
        let (layout, step) = (&self.layout, self.windows.layout.row_stride());
        HostTensor::build(layout.shape(), layout.dtype(), numa, |mut rest| {
            let ends = self.first_rows[1..].iter().copied().chain([layout.rows() as u64]);
            for ((first, end), &window) in self.first_rows.iter().zip(ends).zip(&self.first_windows)
            {
                let len = (end - first) as usize * layout.row_bytes();
                let piece = rest.split_off_mut(..len).expect("room for each piece");
                let starts = (window as usize * step..).step_by(COPY_BYTES);
                for (out, start) in piece.chunks_mut(COPY_BYTES).zip(starts) {
                    stop::check()?;
                    let bytes = self.windows.view(start, Layout::new(&[out.len()], DType::U8)?)?;
                    bytes.try_copy_into(out)?;
                }
            }
            self.windows.buffer().check_intact()
        })
    }
}
