//! What an outside back end is given.

use std::ptr::NonNull;

use crate::{Algorithm, Bounds, DType, HostTensor, Pooling};

/// One device of a back end.
#[derive(Clone, Debug)]
pub struct Description {
    pub(super) name: String,
    pub(super) memory_bytes: usize,
}

impl Description {
    /// A device with the vendor's name for it, and the size of its own memory.
    pub fn new(name: impl Into<String>, memory_bytes: usize) -> Self {
        Self { name: name.into(), memory_bytes }
    }
}

/// Where work is queued.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Queue {
    /// The device's number.
    pub device: u32,
    /// 0 for its default stream, or else one that the back end created or the user brought. A user
    /// must not bring a new stream under the handle of one whose work is still running.
    pub stream: usize,
}

/// A place in device memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Address {
    /// What [`allocate`](crate::Backend::allocate) returned, or the user brought.
    pub memory: u64,
    /// Bytes from its start.
    pub offset: usize,
}

/// A table, some ids, and a row on the device for each.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch<'a> {
    /// The table. Its bytes stay valid until the work has run; this reference lasts only for the
    /// call.
    pub table: &'a HostTensor,
    /// What [`map`](crate::Backend::map) returned for it.
    pub mapping: u64,
    /// The number of ids, at least 1.
    pub count: usize,
    /// The ids, contiguous, at an offset that is a multiple of their size.
    pub ids: Address,
    /// Their type, an integer one.
    pub id_dtype: DType,
    /// What an id outside the table means. It is never [`Bounds::Strict`].
    pub bounds: Bounds,
    /// The first row on the device, at any alignment.
    pub rows: Address,
    /// Bytes from the start of one of them to the start of the next. To write one row many times,
    /// it is 0.
    pub row_stride: usize,
    /// Under [`Bounds::Raise`], where an id that names no row is reported. It is pinned memory,
    /// which this stream has to itself.
    pub bad_id: NonNull<BadId>,
}

/// The first bad id. Store one only if its position is lower than the one that is there.
#[derive(Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct BadId {
    /// Its place among the ids, or `u64::MAX` while there has been none.
    pub position: u64,
    /// The id, sign-extended if its type is signed.
    pub id: u64,
    /// 1 if its type is signed, or else 0.
    pub id_is_signed: u64,
}

impl BadId {
    /// Added to the index of a bad offset of [`Bags`], to report it as a position.
    pub const OFFSET: u64 = super::table::HG_BACKEND_BAD_OFFSET;
}

/// How a batch's ids are divided into bags. The batch then has a row on the device for each bag.
///
/// A bag's members are its ids, except those that name `padding_row`. An id that names no row
/// counts as a row of zeros.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bags {
    /// The number of bags.
    pub count: usize,
    /// Where each bag starts among the ids.
    pub offsets: Option<Offsets>,
    /// Without offsets, the number of ids in each bag.
    pub even_length: usize,
    /// How a bag's rows become one.
    pub mode: Pooling,
    /// An aligned `f32` for each id.
    pub weights: Option<Address>,
    /// A row that bags leave out.
    pub padding_row: Option<u64>,
}

/// Where bags start.
///
/// An offset is bad if it is the first and is not 0, is less than the one before, is more than the
/// number of ids, or ends the last bag and is less than that number. It is
/// [reported](BadId::OFFSET) under any bounds, and empties its bags.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Offsets {
    /// The first of them, which are contiguous and aligned.
    pub start: Address,
    /// Their type, an integer one.
    pub dtype: DType,
    /// The number of offsets: one for each bag, in which case the last bag ends with the ids, or
    /// one more.
    pub count: usize,
}

/// What a step does to a row. [`Algorithm`] has the formulas.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rule<'a> {
    /// Which formula.
    pub algorithm: Algorithm,
    /// The learning rate. For Adam it includes the correction for the state's bias.
    pub lr: f64,
    /// Keeps a divisor from being zero.
    pub eps: f64,
    /// The multiple of a row that is added to the sum of its gradients.
    pub weight_decay: f64,
    /// For Adam, 1 - β for each of its betas.
    pub rates: [f64; 2],
    /// Each table of `f32` state, with what [`map`](crate::Backend::map) returned for it.
    pub state: &'a [(&'a HostTensor, u64)],
}
