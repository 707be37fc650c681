//! Device memory, as a back end is told of it.

use std::ops::Range;
use std::ptr::NonNull;

use smallvec::SmallVec;

use crate::backend::Plan;
use crate::backend::work::{InputAt, Inputs, Work};
use crate::tensor::{Bounds, DType, Float, HostTensor};

/// A place in device memory. The offset stays apart, as `base` need not be a pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceAddress {
    pub base: u64,
    pub offset: usize,
}

impl DeviceAddress {
    pub(crate) fn plus(self, bytes: usize) -> Self {
        let offset = self.offset + bytes;
        Self { offset, ..self }
    }

    /// The address as one number, for devices whose memory has pointers.
    pub(crate) fn pointer(self) -> u64 {
        self.base + self.offset as u64
    }
}

/// Rows in device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRows {
    pub start: DeviceAddress,
    pub rows: usize,
    pub row_bytes: usize,
    pub row_stride: usize,
}

impl DeviceRows {
    pub(crate) fn slice(self, rows: Range<usize>) -> Self {
        Self { start: self.start.plus(rows.start * self.row_stride), rows: rows.len(), ..self }
    }
}

/// A grouping counts positions in 32 bits, with room for a table of twice as many slots.
pub(crate) const MOST_GROUPED_IDS: usize = 1 << 30;

/// Contiguous ids in device memory, aligned to their size.
#[derive(Clone, Copy)]
pub(crate) struct DeviceIds {
    pub address: DeviceAddress,
    pub count: usize,
    pub dtype: DType,
    pub bounds: Bounds,
}

/// Some of a table's rows in device memory.
#[derive(Clone, Copy)]
pub(crate) struct DeviceCache {
    /// For each 32 rows, two `u32`: a bit for each that is cached, and the number cached before them.
    pub index: DeviceAddress,
    /// In the table's order, with nothing between them. Whole aligned 16-byte words may be read.
    pub rows: DeviceAddress,
}

/// What a write does to a row.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Update {
    Replace,
    Add(Number),
}

/// Elements that can be added. Integers wrap, so their sign does not matter.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Float(Float),
    Integer { bytes: usize },
}

impl Number {
    /// How elements of `dtype` are added. A complex number is added as two floats.
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Complex64 => Some(Self::Float(Float::F32)),
            DType::Complex128 => Some(Self::Float(Float::F64)),
            dtype if dtype.is_integer() => Some(Self::Integer { bytes: dtype.size() }),
            dtype => Float::of(dtype).map(Self::Float),
        }
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::Float(float) => float.size(),
            Self::Integer { bytes } => bytes,
        }
    }
}

/// A mapped table.
#[derive(Clone, Copy)]
pub(crate) struct DeviceTable<'a> {
    /// From [`Mapping::address`](super::Mapping::address).
    pub address: u64,
    pub host: &'a HostTensor,
}

/// One of the parts that a [`Joiner`](super::Joiner) is given.
pub(crate) struct DevicePart<'a> {
    pub work: &'a Work,
    /// Where its ids lie among those of the whole operation.
    pub positions: Range<usize>,
    pub operands: DeviceOperands<'a>,
}

/// A part's arrays, as one device reaches them.
pub(crate) struct DeviceOperands<'a> {
    /// They have the same number of rows. The cache and the fault record are the first one's.
    pub tables: SmallVec<[DeviceTable<'a>; 3]>,
    pub ids: DeviceIds,
    /// Aligned to their elements, unless they are only copied.
    pub inputs: Inputs<InputAt<DeviceAddress>>,
    /// Aligned to its elements, unless they are only copied.
    pub out: Option<DeviceRows>,
    /// As large as [`scratch_bytes`](super::Accelerator::scratch_bytes) asked, and not cleared.
    pub scratch: Option<DeviceAddress>,
    /// Where a bad id is recorded. If the bounds rule raises, the lowest bad position goes here,
    /// and no table changes.
    pub fault: FaultSlot,
    /// A read takes rows from it, and a step updates it.
    pub cache: Option<DeviceCache>,
    /// From [`Grouper::group`](super::Grouper::group), for these ids.
    pub grouping: Option<DeviceAddress>,
    /// For a gather on a device with a [`Splitter`](super::Splitter): the rows that the CPU
    /// gathered and uploaded, laid out like a cache's and aligned to 16 bytes. Under
    /// [`Bounds::Zero`], for a table of N rows, id N + i names row i of these.
    pub brought: Option<DeviceRows>,
    /// Three `u64` to add to: the ids, the cache's hits, and the repeats that were merged. Given
    /// only to a back end that orders or caches.
    pub counters: Option<DeviceAddress>,
    pub plan: Plan,
}

impl DeviceOperands<'_> {
    /// The input rows of a write: one for each id, as wide as the first table's.
    pub(crate) fn values(&self) -> DeviceRows {
        let InputAt { start, row_stride, .. } = self.inputs.rows.expect("a write has values");
        let row_bytes = self.tables[0].host.layout().row_bytes();
        DeviceRows { start, rows: self.ids.count, row_bytes, row_stride }
    }

    pub(crate) fn output(&self) -> DeviceRows {
        self.out.expect("a read has an output")
    }
}

/// Where a [`FaultRecord`] lies, in pinned memory.
#[derive(Clone, Copy)]
pub(crate) struct FaultSlot {
    pub on_host: NonNull<FaultRecord>,
    pub on_device: u64,
}

/// Marks a [`FaultRecord::position`] as that of a bad offset, and not of a bad id.
pub(crate) const BAD_OFFSET: u64 = 1 << 62;

/// What a kernel records when it meets a bad id.
#[repr(C, align(32))]
pub(crate) struct FaultRecord {
    /// `u64::MAX` while there has been none.
    pub position: u64,
    /// Sign-extended if `id_is_signed`.
    pub id: u64,
    pub id_is_signed: u64,
    /// The width in bits of signed ids that the kernel was told are unsigned. Only the host writes
    /// it, and any value outside 1 to 64 means that there were none.
    pub signed_bits: u64,
}

impl FaultRecord {
    /// The id as the caller gave it.
    pub(crate) fn id(&self) -> i128 {
        match (self.id_is_signed, self.signed_bits) {
            (0, bits @ 1..=64) if self.id >> (bits - 1) == 1 => i128::from(self.id) - (1 << bits),
            (0, _) => self.id.into(),
            _ => (self.id as i64).into(),
        }
    }
}
