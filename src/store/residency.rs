//! Where the rows of a file live once it is open.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::manifest::MANIFEST;
use super::{OpenOptions, shared};
use crate::disk::{DiskFile, DiskTable};
use crate::error::{invalid, shown, warn_of_fallback};
use crate::format::{self, Checksum, Monitor, Piece, Plain, Source};
use crate::memory::RecordedSum;
use crate::os::limits::MemoryLimits;
use crate::table::Joining;
use crate::tensor::MappedPieces;
use crate::{Error, HostTensor, Layout, Numa, Result, UnifiedTensor};

/// A store's file up to this size is checked when it is opened, which takes under 0.1 ms.
const CHECKED_FILE_BYTES: usize = 256 << 10;
/// So is a member of a .npz file up to this size. `np.load` checks each, and takes longer.
const CHECKED_MEMBER_BYTES: usize = 64 << 20;

/// Where the rows of a file live once it is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// For the host, [`Map`](Self::Map), or loaded if the rows must be decoded. For a device,
    /// [`Disk`](Self::Disk) if the table does not fit in memory, else `Map` if the device can pin
    /// that, else [`Shared`](Self::Shared). Ask for [`Load`](Self::Load) if the
    /// table must take writes.
    ///
    /// A table in several files is mapped, and loaded when a view or a device first needs it whole.
    #[default]
    Auto,
    /// The file's own pages. It is an error if the rows must be decoded. A table in several files
    /// is read-only and has no views, and devices get its rows through the CPU.
    Map,
    /// Read once, in parallel, into writable memory that the library owns.
    Load,
    /// As `Load`, but read-only, and one copy serves all of this user's processes on the host that
    /// open the same file.
    Shared,
    /// Read as rows are needed, through a cache of [`OpenOptions::disk_cache_bytes`]. It is an
    /// error if the rows must be decoded.
    Disk,
}

impl FromStr for Residency {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "map" => Ok(Self::Map),
            "load" => Ok(Self::Load),
            "shared" => Ok(Self::Shared),
            "disk" => Ok(Self::Disk),
            _ => Err(invalid!("unknown residency {text:?}; use auto, map, load, shared or disk")),
        }
    }
}

impl fmt::Display for Residency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Map => "map",
            Self::Load => "load",
            Self::Shared => "shared",
            Self::Disk => "disk",
        })
    }
}

/// Gives the rows of `source` the home that `options` asks for.
pub(super) fn settle(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let device = options.device_or_host();
    // Before a long load, not after it.
    if !device.is_cpu() {
        crate::backend::registry::context(device)?;
    }
    let host = match (options.residency, options.read.writable) {
        (Residency::Load | Residency::Shared | Residency::Disk, true) => {
            return Err(invalid!(
                "writable sends writes to the file, so it needs residency \"map\"; \
                 a loaded table takes writes without it"
            ));
        }
        (Residency::Load, false) => load(source, options)?,
        (Residency::Map, false) if source.pieces().is_some() => match map_pieces(source)? {
            Some(pieces) => return UnifiedTensor::of_pieces(pieces, Joining::Never, device),
            None => load_unmappable(source, options)?,
        },
        (Residency::Map, _) | (Residency::Auto, true) => map(source, options)?,
        (Residency::Shared, false) => shared::open(source, options)?,
        (Residency::Disk, false) => return leave_on_disk(source, options),
        (Residency::Auto, false) => return choose(source, options),
    };
    UnifiedTensor::new(host, device)
}

/// [`Residency::Auto`], for a table that is not opened as writable.
fn choose(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let device = options.device_or_host();
    let lies_plainly = source.as_plain().is_ok() || source.pieces().is_some();
    if !device.is_cpu() && lies_plainly && source.layout.nbytes() > MemoryLimits::now().available {
        // The memory may be short just because another process has this very table.
        if let Some(table) = shared::join(source, options)? {
            return UnifiedTensor::new(table, device);
        }
        let (path, len) = (shown(&source.path), source.layout.nbytes());
        warn_of_fallback!(
            "{path}: a table of {len} bytes does not fit in memory, so it stays on disk"
        );
        return leave_on_disk(source, options);
    }
    if let Ok(plain) = source.as_plain()
        && let Some(mapped) = map_plain(plain, &source.layout)?
        && let Some(tensor) = UnifiedTensor::if_direct(mapped, device)?
    {
        return Ok(tensor);
    }
    if !device.is_cpu() {
        return UnifiedTensor::new(shared::open(source, options)?, device);
    }
    match map_pieces(source)? {
        // A store's table is read-only however many files it has. Other shards may be written to,
        // as a table that had to be decoded may.
        Some(pieces) if source.path.join(MANIFEST).exists() => {
            UnifiedTensor::of_pieces(pieces, Joining::ReadOnly(options.numa), device)
        }
        Some(pieces) => UnifiedTensor::of_pieces(pieces, Joining::Writable(options.numa), device),
        None => Ok(load(source, options)?.into()),
    }
}

fn leave_on_disk(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let open = |plain: &Plain, runs| {
        DiskFile::open(plain.input.path(), plain.input.file(), runs, checksum_for_later(plain)?)
    };
    let files = match (source.as_plain(), source.pieces()) {
        (Ok(plain), _) => {
            vec![open(plain, Vec::from_iter(Some(plain.offset..plain.offset + plain.len as u64)))?]
        }
        (_, Some(pieces)) => {
            let files = by_file(pieces).into_iter();
            files.map(|(first, runs)| open(&first.open()?, runs)).collect::<Result<_>>()?
        }
        (Err(reason), None) => {
            let reason = format!("it cannot stay on disk, since {reason}; import it into a store");
            return Err(source.damaged(reason));
        }
    };
    let table =
        DiskTable::open(&source.path, files, source.layout.clone(), options.disk_cache_bytes)?;
    UnifiedTensor::on_disk(table, options.device_or_host())
}

/// For each file in turn, its first piece and the bytes that hold its rows.
fn by_file(pieces: &[Piece]) -> Vec<(&Piece, Vec<Range<u64>>)> {
    let pieces: Vec<_> = pieces.iter().filter(|piece| piece.layout.nbytes() > 0).collect();
    let bytes = |piece: &&Piece| piece.offset..piece.offset + piece.layout.nbytes() as u64;
    let files = pieces.chunk_by(|a, b| a.path() == b.path());
    files.map(|pieces| (pieces[0], pieces.iter().map(bytes).collect())).collect()
}

fn map(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    let plain = source.as_plain().map_err(|reason| {
        let verb = if options.read.writable { "mapped for writing" } else { "mapped" };
        source.damaged(format!(
            "it cannot be {verb}, since {reason}; use residency \"load\", or import it into a store"
        ))
    })?;
    if !options.read.writable {
        return map_plain(plain, &source.layout)?
            .map_or_else(|| load_unmappable(source, options), Ok);
    } else if plain.checksum.is_some() {
        return Err(source.damaged(
            "it cannot be writable, since that would break its checksum; \
             use residency \"load\", and save the table in a store",
        ));
    }
    let mapped = plain.map(&source.layout, true)?;
    mapped.ok_or_else(|| source.damaged("its file system cannot map it for writing"))
}

/// Read-only. Gives `None` where the file system cannot map files.
fn map_plain(plain: &Plain, layout: &Layout) -> Result<Option<HostTensor>> {
    let (path, file) = (plain.input.path(), plain.input.file());
    let mapped = match if_mappable(HostTensor::map_path(path, file, plain.offset, layout.clone())) {
        Err(Error::Io { source, .. }) => Err(Error::at("map", path, source)),
        Err(Error::InvalidArgument(reason)) => Err(plain.input.damaged(reason)),
        outcome => outcome,
    }?;
    if let Some(table) = &mapped {
        let sum = checksum_for_later(plain)?.map(|sum| (0..plain.len, sum));
        table.buffer().record_checksums(sum.into_iter().collect());
    }
    Ok(mapped)
}

/// For rows that are opened without being read. Those that are few are checked now.
fn checksum_for_later(plain: &Plain) -> Result<Option<RecordedSum>> {
    let Some(Checksum { from, crc32 }) = plain.checksum else { return Ok(None) };
    let is_in_archive = from > 0;
    if plain.len <= if is_in_archive { CHECKED_MEMBER_BYTES } else { CHECKED_FILE_BYTES } {
        return plain.verify().map(|()| None);
    }
    let header = plain.input.bytes(from, (plain.offset - from) as usize)?;
    Ok(Some(RecordedSum::new(plain.input.path(), &header, crc32)))
}

/// Gives `None` unless the table lies in pieces that can be mapped.
fn map_pieces(source: &Source) -> Result<Option<MappedPieces>> {
    let Some(pieces) = source.pieces().filter(|_| source.layout.nbytes() > 0) else {
        return Ok(None);
    };
    let (firsts, runs): (Vec<_>, Vec<_>) = by_file(pieces).into_iter().unzip();
    let open = |index: usize| {
        let plain = firsts[index].open()?;
        let (path, file) = (plain.input.path(), plain.input.file().try_clone());
        let file = file.map_err(|error| Error::at("map", path, error))?;
        // A checksum is of one piece, and a file may be listed twice running.
        let sum = if runs[index].len() == 1 { checksum_for_later(&plain)? } else { None };
        Ok((path.to_owned(), file, sum))
    };
    if_mappable(MappedPieces::map(source.layout.clone(), &runs, open))
}

fn if_mappable<T>(mapped: Result<T>) -> Result<Option<T>> {
    match mapped {
        Err(Error::Io { source, .. }) if source.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn load_unmappable(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    if source.layout.nbytes() > 0 {
        warn_of_fallback!("{}: its file system cannot map it, so it is read", shown(&source.path));
    }
    load(source, options)
}

/// Maps an array of a graph or an id map if its numbers can be read in place, and else loads it.
pub(super) fn map_or_load(source: &Source) -> Result<HostTensor> {
    if let Ok(plain) = source.as_plain()
        && plain.offset.is_multiple_of(size_of::<u64>() as u64)
        && let Some(mapped) = map_plain(plain, &source.layout)?
    {
        return Ok(mapped);
    }
    format::load(source, Numa::default(), &Monitor::new(None, 0))
}

pub(super) fn load(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    let monitor = Monitor::new(options.read.progress.as_ref(), source.layout.nbytes() as u64);
    monitor.advance(0)?;
    let table = format::load(source, options.numa, &monitor)?;
    table.buffer().mark_as_loaded(match source.as_plain() {
        Ok(Plain { checksum: None, .. }) => "save it in a store, or open its file as writable",
        _ => "save it in a store",
    });
    Ok(table)
}
