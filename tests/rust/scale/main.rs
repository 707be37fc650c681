//! Tables that are shared between processes or left on disk, through the public interface.

mod disk;
mod peer;
mod refuse;
mod several_files;
mod shared;
mod stopping;
#[allow(dead_code, reason = "it is shared with other test programs")]
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::path::Path;

use hostgather::{DType, OpenOptions, Residency, UnifiedTensor};
use tempfile::NamedTempFile;

/// A file of raw rows of bytes, after a header that aligns them to nothing.
struct Table {
    file: NamedTempFile,
    bytes: Vec<u8>,
    row_bytes: usize,
}

impl Table {
    const HEADER: usize = 131;

    fn new(rows: usize, row_bytes: usize) -> Self {
        // Not /tmp, which is often in memory.
        let mut file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let bytes = support::pattern(rows * row_bytes, 8);
        file.write_all(&[&[0; Self::HEADER][..], &bytes].concat()).unwrap();
        Self { file, bytes, row_bytes }
    }

    fn path(&self) -> &Path {
        self.file.path()
    }

    fn options(&self, residency: Residency) -> OpenOptions {
        let options = OpenOptions::new().dtype(DType::U8).shape(&[-1, self.row_bytes as i64]);
        options.offset(Self::HEADER as u64).residency(residency)
    }

    fn open(&self, residency: Residency) -> UnifiedTensor {
        hostgather::open(self.path(), &self.options(residency)).unwrap()
    }

    fn rows(&self, ids: &[i64]) -> Vec<u8> {
        let row = |&id: &i64| &self.bytes[id as usize * self.row_bytes..][..self.row_bytes];
        ids.iter().map(row).collect::<Vec<_>>().concat()
    }

    #[track_caller]
    fn check(&self, tensor: &UnifiedTensor, ids: &[i64]) {
        assert!(tensor.gather(ids).unwrap().as_bytes().unwrap() == self.rows(ids));
    }

    #[track_caller]
    fn check_all(&self, tensor: &UnifiedTensor) {
        self.check(tensor, &(0..(self.bytes.len() / self.row_bytes) as i64).collect::<Vec<_>>());
    }
}
