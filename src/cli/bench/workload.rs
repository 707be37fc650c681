//! A table, batches of ids, and the answer that every route must give.

use crate::error::invalid;
use crate::os::threads;
use crate::{
    Array, ArrayRef, DType, Device, Error, HostTensor, Layout, Numa, Result, UnifiedTensor,
};

const MOST_BATCH_BYTES: usize = 256 << 20;
/// Batches take turns, so that no run finds its rows in a cache.
const BATCHES: usize = 8;

pub(super) struct Workload<'a> {
    pub table: &'a UnifiedTensor,
    pub batches: Vec<Vec<usize>>,
    /// The first batch's rows, copied one by one.
    expected: Vec<u8>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(table: &'a UnifiedTensor, batch: usize) -> Result<Self> {
        let (host, layout) = (table.host()?, table.layout());
        if layout.nbytes() == 0 {
            return Err(invalid!("a table of shape {:?} has nothing to measure", layout.shape()));
        }
        let batch = batch.min(MOST_BATCH_BYTES / layout.row_bytes().max(size_of::<usize>())).max(1);
        let mut random = fastrand::Rng::with_seed(0);
        let mut ids = || (0..batch).map(|_| random.usize(..table.len())).collect::<Vec<_>>();
        let batches: Vec<_> = (0..BATCHES).map(|_| ids()).collect();
        let mut expected = vec![0; batch * layout.row_bytes()];
        for (&id, row) in batches[0].iter().zip(expected.chunks_mut(layout.row_bytes())) {
            host.slice_rows(id..id + 1)?.copy_into(row);
        }
        Ok(Self { table, batches, expected })
    }

    pub(super) fn batch_ids(&self) -> usize {
        self.batches[0].len()
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.expected.len()
    }

    /// As many bytes as a batch has, for a plain copy to read.
    pub(super) fn expected(&self) -> &[u8] {
        &self.expected
    }

    /// An output for the first batch in which every byte is wrong.
    pub(super) fn wrong_rows(&self, device: Device) -> Result<Array> {
        let (bytes, dtype): (Vec<_>, _) =
            (self.expected.iter().map(|byte| !byte).collect(), self.table.dtype());
        let flat = Layout::new(&[bytes.len() / dtype.size()], dtype)?;
        Array::copy_of(ArrayRef::from(&bytes).view(0, &flat)?, device)
    }

    /// An error unless `rows` are the first batch's.
    pub(super) fn check(&self, rows: &Array, route: &str) -> Result<()> {
        if Array::copy_of(rows, Device::CPU)?.as_bytes()? == self.expected {
            return Ok(());
        }
        Err(Error::DeviceUnavailable {
            device: rows.device().to_string(),
            reason: format!("\"{route}\" gave wrong rows of {:?}; please report this", self.table),
        })
    }
}

pub(super) fn random_bytes(len: usize) -> Result<HostTensor> {
    HostTensor::build(&[len], DType::U8, Numa::default(), |bytes| {
        threads::for_each_chunk(bytes, 4 << 20, |index, chunk| {
            fastrand::Rng::with_seed(index as u64).fill(chunk)
        });
        Ok(())
    })
}
