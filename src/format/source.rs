//! A table that has been found and checked, but not yet read.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crc32fast::Hasher;

use super::{Checksums, Details, Input, Monitor, Piece, Sink, Stamp};
use crate::memory::HUGE_PAGE;
use crate::os::{lock, stop, threads};
use crate::{DType, Encoding, Error, HostTensor, Layout, Result};

/// Bytes that one thread decodes at a time.
pub(crate) const BATCH_BYTES: usize = 1 << 20;
/// Bytes that are read and then summed, while they are still in the core's cache.
const SUM_BYTES: usize = 256 << 10;

pub(super) const CHANGED: &str = "it does not hold the rows that it declared when it was opened";

/// Produces every byte of a table, in bounded batches.
pub(crate) trait Decode: Send + Sync {
    fn decode(&self, sink: &dyn Sink) -> Result<()>;
}

pub(crate) struct Source {
    pub path: PathBuf,
    /// Contiguous.
    pub layout: Layout,
    pub typing: Typing,
    /// The columns that make up a row, in formats that have them.
    pub columns: Vec<String>,
    /// If `layout` is of encoded rows: their encoding, and the layout that readers see.
    pub quantized: Option<(Encoding, Layout)>,
    /// The files that the rows come from, as they were when this was made.
    pub stamps: Vec<Stamp>,
    pub details: Details,
    /// Where the rows lie, if they are plain but in several places.
    pub pieces: Vec<Piece>,
    pub bytes: Bytes,
}

/// How firmly the file sets the element type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Typing {
    Declared,
    /// Only the size is known: the layout has the unsigned integer of that size.
    Opaque,
    /// Any type that holds the values will do, as for text.
    #[cfg_attr(not(any(feature = "arrow", feature = "csv")), expect(dead_code))]
    Inferred,
}

pub(crate) enum Bytes {
    Plain(Plain),
    Encoded {
        /// Why it cannot be mapped; it completes "it must be decoded, since ...".
        reason: &'static str,
        decoder: Box<dyn Decode>,
    },
}

/// Rows that lie in a file exactly as they would in memory: row `i` is at `offset + i * row_bytes`.
#[derive(Clone)]
pub(crate) struct Plain {
    pub input: Input,
    pub offset: u64,
    pub len: usize,
    /// Checked whenever the rows are read in full. Writing in place would break it.
    pub checksum: Option<Checksum>,
}

/// The CRC-32 of a file from byte `from` to the end of the rows.
#[derive(Clone, Copy)]
pub(crate) struct Checksum {
    pub from: u64,
    pub crc32: u32,
}

impl Source {
    /// Fails unless the file is long enough.
    pub(crate) fn plain(input: &Input, offset: u64, layout: Layout) -> Result<Self> {
        let plain = Plain { input: input.clone(), offset, len: layout.nbytes(), checksum: None };
        input.check_holds(offset, plain.len as u64)?;
        let source = Self::new(input.path(), layout, Bytes::Plain(plain));
        Ok(Self { stamps: vec![input.stamp()?], ..source })
    }

    pub(crate) fn encoded(
        path: &Path,
        layout: Layout,
        reason: &'static str,
        decoder: impl Decode + 'static,
    ) -> Self {
        Self::new(path, layout, Bytes::Encoded { reason, decoder: Box::new(decoder) })
    }

    fn new(path: &Path, layout: Layout, bytes: Bytes) -> Self {
        Self {
            path: path.into(),
            layout,
            typing: Typing::Declared,
            columns: Vec::new(),
            quantized: None,
            stamps: Vec::new(),
            details: Details::default(),
            pieces: Vec::new(),
            bytes,
        }
    }

    /// Every byte of a file that should have this checksum.
    pub(crate) fn whole_file(input: &Input, crc32: u32) -> Result<Self> {
        let layout = Layout::new(&[input.len() as usize], DType::U8)?;
        Ok(Self::plain(input, 0, layout)?.with_checksum(Checksum { from: 0, crc32 }))
    }

    /// Rows that are in memory; `path` stands for them in messages.
    pub(crate) fn of_tensor(path: &Path, table: &HostTensor) -> Result<Self> {
        table.verify_checksum()?;
        let layout = Layout::new(table.shape(), table.dtype())?;
        Ok(Self::encoded(path, layout, "it is in memory", table.clone()))
    }

    pub(crate) fn with_checksum(mut self, checksum: Checksum) -> Self {
        if let Bytes::Plain(plain) = &mut self.bytes {
            plain.checksum = Some(checksum);
        }
        self
    }

    /// Where the rows lie in their file, or why they must be decoded.
    pub(crate) fn as_plain(&self) -> Result<&Plain, &'static str> {
        match &self.bytes {
            Bytes::Plain(plain) => Ok(plain),
            Bytes::Encoded { reason, .. } => Err(reason),
        }
    }

    pub(crate) fn decode(&self, sink: &dyn Sink) -> Result<()> {
        // Only the calling thread runs the progress callback, so keep polling while it waits for
        // the others.
        let stopped = OnceCell::new();
        let poll = || sink.poll().unwrap_or_else(|error| drop(stopped.set(error)));
        threads::while_waiting(&poll, || match &self.bytes {
            Bytes::Plain(plain) => plain.decode(sink),
            Bytes::Encoded { decoder, .. } => decoder.decode(sink),
        })?;
        stopped.into_inner().map_or(Ok(()), Err)
    }

    /// The same bytes as `dtype`, for types that the format cannot name.
    pub(crate) fn reinterpret(self, dtype: Option<DType>) -> Result<Self> {
        let own = self.layout.dtype();
        let size = own.size();
        let fits = match (self.typing, dtype) {
            (Typing::Opaque, None) => {
                let example = if size == 1 { "float8_e4m3fn" } else { "bfloat16" };
                return Err(self.damaged(format!(
                    "its items are {size} raw byte(s) each; give their dtype, such as {example}"
                )));
            }
            (_, None) => return Ok(self),
            (Typing::Opaque, Some(dtype)) => dtype.size() == size,
            // Without a name for these types, people save their bits as integers.
            (_, Some(dtype @ (DType::BF16 | DType::F8E4M3Fn | DType::F8E5M2))) => {
                dtype == own || own.is_integer() && dtype.size() == size
            }
            (_, Some(dtype)) => dtype == own,
        };
        let dtype = dtype.unwrap_or(own);
        if !fits {
            let held = match self.typing {
                Typing::Opaque => format!("items of {size} byte(s)"),
                _ => own.to_string(),
            };
            return Err(self.damaged(format!(
                "it holds {held}, not {dtype}; `hostgather import --as {dtype}` converts"
            )));
        }
        let layout = Layout::new(self.layout.shape(), dtype)?;
        Ok(Self { layout, typing: Typing::Declared, ..self })
    }

    /// The same elements in another shape, one axis of which may be -1.
    pub(crate) fn reshape(self, shape: &[i64]) -> Result<Self> {
        let (dtype, nbytes) = (self.layout.dtype(), self.layout.nbytes());
        let layout = super::raw::fit(&self.path, shape, dtype, nbytes as u64, true)?;
        Ok(Self { layout, ..self })
    }

    /// An error if the rows are quantised, since they then cannot be `treated` as numbers.
    pub(crate) fn refuse_quantized(&self, treated: &str) -> Result<()> {
        match &self.quantized {
            Some((encoding, _)) => {
                Err(self.damaged(format!("a table stored as {encoding} cannot be {treated}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn changed(&self) -> Error {
        self.damaged(CHANGED)
    }

    pub(crate) fn damaged(&self, reason: impl ToString) -> Error {
        Error::format(&self.path, reason)
    }
}

impl Plain {
    /// Checks the rows against their checksum, if they have one.
    pub(crate) fn verify(&self) -> Result<()> {
        let Some(Checksum { from, crc32 }) = self.checksum else { return Ok(()) };
        match (self.offset - from) as usize + self.len {
            len @ ..=SUM_BYTES => {
                check_crc(&self.input, Some(crc32fast::hash(&self.input.bytes(from, len)?)), crc32)
            }
            _ => self.decode(&Monitor::new(None, 0)),
        }
    }

    /// Gives `None` where the file system cannot map files.
    pub(crate) fn map(&self, layout: &Layout, writable: bool) -> Result<Option<HostTensor>> {
        let failed = |error| Error::at("map", self.input.path(), error);
        let file = self.input.file().try_clone().map_err(failed)?;
        match HostTensor::map_file(file, self.offset, layout.clone(), writable) {
            Err(Error::Io { source, .. }) if source.raw_os_error() == Some(libc::ENODEV) => {
                Ok(None)
            }
            Err(Error::Io { source, .. }) => Err(failed(source)),
            Err(error) => Err(self.input.damaged(error)),
            Ok(table) => Ok(Some(table)),
        }
    }
}

impl Decode for Plain {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let sums = Checksums::default();
        // One huge page a task, so that no thread waits while another commits the same page.
        for_each_part(self.len.div_ceil(HUGE_PAGE), |batch| {
            let at = batch * HUGE_PAGE;
            let offset = self.offset + at as u64;
            sink.fill(at, HUGE_PAGE.min(self.len - at), &mut |out| {
                let Some(checksum) = self.checksum else { return self.input.read_at(offset, out) };
                let (len, mut hasher) = (out.len(), Hasher::new());
                for (offset, part) in (offset..).step_by(SUM_BYTES).zip(out.chunks_mut(SUM_BYTES)) {
                    self.input.read_at(offset, part)?;
                    hasher.update(part);
                }
                sums.add_summed(offset - checksum.from, len, hasher);
                Ok(())
            })
        })?;
        let Some(Checksum { from, crc32 }) = self.checksum else { return Ok(()) };
        sums.add(0, &self.input.bytes(from, (self.offset - from) as usize)?);
        check_crc(&self.input, sums.finish(self.offset - from + self.len as u64), crc32)
    }
}

impl Decode for HostTensor {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let (rows, row_bytes) = (self.layout().rows(), self.layout().row_bytes());
        let step = BATCH_BYTES.checked_div(row_bytes).unwrap_or(rows).max(1);
        for_each_part(rows.div_ceil(step), |batch| {
            let part = self.slice_rows(batch * step..rows.min((batch + 1) * step))?;
            sink.fill(batch * step * row_bytes, part.layout().nbytes(), &mut |out| {
                part.copy_into(out);
                Ok(())
            })
        })
    }
}

/// Runs parts of a table on every thread. Of several faults it gives the earliest, on any run.
pub(crate) fn for_each_part(parts: usize, run: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let earliest = Mutex::new((parts, Ok(())));
    threads::for_each(parts, usize::MAX, |part| {
        let is_wanted = part < lock(&earliest).0;
        if is_wanted && let Err(error) = stop::check().and_then(|()| run(part)) {
            let mut earliest = lock(&earliest);
            if part < earliest.0 {
                *earliest = (part, Err(error));
            }
        }
    });
    std::mem::replace(&mut lock(&earliest).1, Ok(()))
}

pub(super) fn check_crc(input: &Input, found: Option<u32>, recorded: u32) -> Result<()> {
    if found == Some(recorded) {
        return Ok(());
    }
    Err(input.damaged(format!("the data is damaged: its checksum is not {recorded:08x}")))
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::sync::{Arc, Barrier};
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::format::ProgressFn;

    /// The caller's part is over at once, and a worker's goes on until it is stopped.
    struct Lopsided(Arc<AtomicBool>);

    impl Decode for Lopsided {
        fn decode(&self, sink: &dyn Sink) -> Result<()> {
            let (caller, both, start) = (thread::current().id(), Barrier::new(2), Instant::now());
            for_each_part(2, |_| {
                both.wait();
                while thread::current().id() != caller && start.elapsed().as_secs() < 20 {
                    sink.poll().inspect_err(|_| self.0.store(true, Relaxed))?;
                    thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            })
        }
    }

    #[test]
    fn a_caller_with_no_part_left_still_stops_the_workers() {
        if threads::count() < 2 {
            return eprintln!("skipped: it needs two threads");
        }
        let (layout, heard) = (Layout::new(&[0], DType::U8).unwrap(), Arc::default());
        let source = Source::encoded(Path::new(""), layout, "", Lopsided(Arc::clone(&heard)));
        let stop: ProgressFn = Arc::new(|_| ControlFlow::Break(()));
        assert!(matches!(source.decode(&Monitor::new(Some(&stop), 0)), Err(Error::Interrupted)));
        assert!(heard.load(Relaxed));
    }
}
