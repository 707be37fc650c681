//! NumPy's .npz: a zip archive of .npy files, stored or deflated.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive};

use super::input::Reader;
use super::npy::Header;
use super::recognise::TORCH_FILE;
use super::source::check_crc;
use super::{
    BATCH_BYTES, BEST_RATIO, Checksum, Container, Decode, Input, Names, ReadOptions, Sink, Source,
};
use crate::{Error, Result};

pub(super) struct Npz {
    input: Input,
    archive: ZipArchive<Reader>,
    keys: Names,
    /// The archive's index for each key.
    members: Vec<usize>,
}

impl Npz {
    pub(super) fn open(input: Input) -> Result<Self> {
        let unreadable = |error| input.damaged(format!("truncated or damaged archive: {error}"));
        let archive = ZipArchive::new(input.reader(0..input.len())).map_err(unreadable)?;
        let (mut keys, mut members) = (Vec::new(), Vec::new());
        for (index, name) in archive.file_names().enumerate() {
            let name = name.map_err(unreadable)?;
            if name.ends_with("/data.pkl") {
                return Err(input.damaged(TORCH_FILE));
            }
            if let Some(key) = name.strip_suffix(".npy") {
                keys.push(key.to_owned());
                members.push(index);
            }
        }
        let has = |name: &str| keys.iter().any(|key| key == name);
        if ["format", "shape", "data"].into_iter().all(has)
            && ["indptr", "row", "coords", "offsets"].into_iter().any(has)
        {
            return Err(input.damaged(
                "this is a sparse matrix, which is not read; save \
                 scipy.sparse.load_npz(path).toarray() as .npy",
            ));
        }
        Ok(Self { input, archive, keys: keys.into_iter().collect(), members })
    }

    fn member(&self, index: usize) -> Result<Source> {
        let (input, mut archive) = (&self.input, self.archive.clone());
        let entry = archive.by_index_raw(index).map_err(|error| input.damaged(error))?;
        let start = entry.data_start().ok_or_else(|| input.damaged("it has no data"))?;
        input.check_holds(start, entry.compressed_size())?;
        let (packed, crc32) = (start..start + entry.compressed_size(), entry.crc32());
        let (header, room, saved);
        if entry.encrypted() {
            return Err(input.damaged("it is encrypted"));
        } else if entry.compression() == CompressionMethod::STORE {
            header = Header::read(input, &mut input.reader(packed))?;
            room = entry.compressed_size();
            saved = Source::plain(input, start + header.len, header.layout.clone())?
                .with_checksum(Checksum { from: start, crc32 });
        } else if entry.compression() == CompressionMethod::DEFLATE {
            let len = 0;
            let mut member = Deflated { input: input.clone(), packed, crc32, skip: 0, len };
            header = Header::read(input, &mut member.reader())?;
            (member.skip, member.len) = (header.len, header.layout.nbytes());
            room = entry.size().min(entry.compressed_size().saturating_mul(BEST_RATIO));
            saved = Source::encoded(input.path(), header.layout.clone(), "it is deflated", member);
        } else {
            return Err(input.damaged("it is compressed, and not with deflate"));
        }
        match header.len + header.layout.nbytes() as u64 {
            needed if needed == room => Ok(header.source(saved)),
            needed => Err(input.damaged(format!("its shape takes {needed} bytes, not {room}"))),
        }
    }
}

impl Container for Npz {
    fn format(&self) -> &'static str {
        "npz"
    }

    fn keys(&self) -> Vec<String> {
        self.keys.all().into()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let chosen = self.keys.choose(self.input.path(), options.key.as_deref())?;
        self.member(self.members[chosen]).map_err(|error| match error {
            Error::Format { reason, .. } => {
                self.input.damaged(format!("member {:?}: {reason}", self.keys.all()[chosen]))
            }
            error => error,
        })
    }
}

struct Deflated {
    input: Input,
    packed: Range<u64>,
    crc32: u32,
    /// The size of the header.
    skip: u64,
    len: usize,
}

impl Deflated {
    fn reader(&self) -> impl Read + use<> {
        let packed = self.input.reader(self.packed.clone());
        DeflateDecoder::new(BufReader::with_capacity(1 << 16, packed))
    }
}

impl Decode for Deflated {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let failed = |error| self.input.failed(error);
        let mut reader = CrcReader::new(self.reader());
        io::copy(&mut reader.by_ref().take(self.skip), &mut io::sink()).map_err(failed)?;
        for at in (0..self.len).step_by(BATCH_BYTES) {
            let len = BATCH_BYTES.min(self.len - at);
            sink.fill(at, len, &mut |out| reader.read_exact(out).map_err(failed))?;
        }
        check_crc(&self.input, Some(reader.crc().sum()), self.crc32)
    }
}
