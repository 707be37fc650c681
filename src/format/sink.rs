//! Where decoded bytes go: any thread, any order, each byte once.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crc32fast::Hasher;

use super::{Monitor, Source};
use crate::memory::{Supply, fallible};
use crate::os::lock;
use crate::{HostTensor, Numa, Result};

/// Overwrites the whole of the slice that it is given.
pub(crate) type Writer<'a> = dyn FnMut(&mut [u8]) -> Result<()> + 'a;

/// The destination of a table's bytes, in row-major order and the host's byte order.
pub(crate) trait Sink: Sync {
    /// Has `write` produce the `len` bytes from `at`. Both are whole elements.
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()>;

    /// Takes bytes that exist already.
    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        self.fill(at, bytes.len(), &mut |out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// [`fill`](Self::fill), for a sink that has its own [`put`](Self::put) and no memory to lend.
    fn fill_through_buffer(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        let mut bytes = fallible::zeroed(len)?;
        write(&mut bytes)?;
        self.put(at, &bytes)
    }

    /// Gives the caller a chance to stop work that has no output yet.
    fn poll(&self) -> Result<()> {
        self.put(0, &[])
    }
}

/// Decodes `source` straight into a new table.
pub(crate) fn load(source: &Source, numa: Numa, monitor: &Monitor<'_>) -> Result<HostTensor> {
    HostTensor::build_in_parts(source.layout.shape(), source.layout.dtype(), numa, |out, supply| {
        let gaps = Mutex::new([(0, out)].into_iter().filter(|gap| !gap.1.is_empty()).collect());
        let memory = Memory { source, gaps, supply, monitor };
        source.decode(&memory)?;
        let complete = lock(&memory.gaps).is_empty();
        if complete { Ok(()) } else { Err(source.changed()) }
    })
}

struct Memory<'a> {
    source: &'a Source,
    /// What has not been handed out yet, by offset.
    gaps: Mutex<BTreeMap<usize, &'a mut [u8]>>,
    supply: &'a Supply,
    monitor: &'a Monitor<'a>,
}

impl<'a> Memory<'a> {
    fn claim(&self, at: usize, len: usize) -> Option<&'a mut [u8]> {
        let mut gaps = lock(&self.gaps);
        let start = *gaps.range(..=at).next_back()?.0;
        let (before, rest) = gaps.remove(&start)?.split_at_mut_checked(at - start)?;
        let (claimed, after) = rest.split_at_mut_checked(len)?;
        gaps.extend([(start, before), (at + len, after)].into_iter().filter(|g| !g.1.is_empty()));
        Some(claimed)
    }
}

impl Sink for Memory<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        if len > 0 {
            let out = self.claim(at, len).ok_or_else(|| self.source.changed())?;
            self.supply.take(at..at + len)?;
            write(out)?;
        }
        self.monitor.advance(len)
    }
}

/// Counts the bytes and drops them.
impl Sink for Monitor<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.fill_through_buffer(at, len, write)
    }

    fn put(&self, _: usize, bytes: &[u8]) -> Result<()> {
        self.advance(bytes.len())
    }
}

/// Puts a part of a table, such as a shard, at its place in the whole.
pub(crate) struct Shifted<'a> {
    pub sink: &'a dyn Sink,
    pub by: usize,
}

impl Sink for Shifted<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.sink.fill(self.by + at, len, write)
    }

    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        self.sink.put(self.by + at, bytes)
    }
}

/// The CRC-32 of bytes that arrive in any order.
#[derive(Default)]
pub(crate) struct Checksums(Mutex<BTreeMap<u64, (usize, Hasher)>>);

impl Checksums {
    pub(crate) fn add(&self, at: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            let mut hasher = Hasher::new();
            hasher.update(bytes);
            self.add_summed(at, bytes.len(), hasher);
        }
    }

    /// Adds `len` bytes that `hasher` has taken.
    pub(crate) fn add_summed(&self, at: u64, len: usize, hasher: Hasher) {
        lock(&self.0).insert(at, (len, hasher));
    }

    /// The checksum, if the pieces cover exactly `0..len`.
    pub(crate) fn finish(&self, len: u64) -> Option<u32> {
        let (mut whole, mut end) = (Hasher::new(), 0);
        for (&at, (len, hasher)) in lock(&self.0).iter() {
            (at == end).then(|| whole.combine(hasher))?;
            end += *len as u64;
        }
        (end == len).then(|| whole.finalize())
    }
}
