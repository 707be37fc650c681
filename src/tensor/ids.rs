//! The bounds rule, and ids in host memory. `kernels/ids.cuh` is the same rule for CUDA.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::str::FromStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::DType;
use crate::error::invalid;
use crate::memory::fallible;
use crate::os::threads;
use crate::{Error, Result};

/// What an id outside a table of N rows means. The rule is the same on every route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bounds {
    /// Ids from -N to N-1 are valid, negative ones counting from the end. Any other is an
    /// [`Error::IdOutOfRange`]. That is for gathers and writes, as in NumPy's indexing. Pooling,
    /// adding and steps take this as [`Strict`](Self::Strict), as PyTorch's do: there -1 is more
    /// likely to be padding than the last row.
    #[default]
    Raise,
    /// An id outside 0 to N-1 is an [`Error::IdOutOfRange`], as in PyTorch's `Embedding`.
    Strict,
    /// An id outside 0 to N-1 reads as a row of zeros and writes nothing. For padding.
    Zero,
    /// The row is the id modulo N, never negative, as in `torch.remainder`. For hashed ids.
    Remainder,
}

impl Bounds {
    /// Whether an id that names no row is an error.
    pub(crate) fn raises(self) -> bool {
        matches!(self, Self::Raise | Self::Strict)
    }

    /// The rule of the operations in which no id counts from the end.
    pub(crate) fn without_counting_back(self) -> Self {
        if self == Self::Raise { Self::Strict } else { self }
    }
}

impl FromStr for Bounds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "raise" => Ok(Self::Raise),
            "strict" => Ok(Self::Strict),
            "zero" => Ok(Self::Zero),
            "remainder" => Ok(Self::Remainder),
            _ => Err(invalid!(
                "bounds must be \"raise\", \"strict\", \"zero\" or \"remainder\", not {text:?}"
            )),
        }
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Raise => "raise",
            Self::Strict => "strict",
            Self::Zero => "zero",
            Self::Remainder => "remainder",
        })
    }
}

/// Stands for an id that names no row.
pub(crate) const NO_ROW: u64 = u64::MAX;

/// Ids in host memory, with the table size and the rule that turn them into rows.
#[derive(Clone, Copy)]
pub(crate) struct HostIds<'a> {
    /// Not a slice: another language's thread may be changing the ids. Each is therefore checked
    /// every time that it is read, and only the copy that was checked is used.
    start: *const u8,
    len: usize,
    dtype: DType,
    table_rows: u64,
    bounds: Bounds,
    /// The position that errors report for the first id.
    first_position: usize,
    _borrow: PhantomData<&'a [u8]>,
}

// SAFETY: the ids are only read, as through `&[u8]`.
unsafe impl Sync for HostIds<'_> {}

/// Evaluates `$body` with `$id` as the Rust type of the ids.
macro_rules! with_id_type {
    ($dtype:expr, $id:ident => $body:expr) => {
        with_id_type!($dtype, $id => $body; I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    ($dtype:expr, $id:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $id = $rust;
                $body
            })*
            _ => unreachable!("ids are integers"),
        }
    };
}

impl HostIds<'_> {
    /// # Safety
    /// `start` must be readable for `len` integers of `dtype`, at any alignment, while this lives.
    pub(crate) unsafe fn new(
        start: *const u8,
        len: usize,
        dtype: DType,
        table_rows: usize,
        bounds: Bounds,
    ) -> Self {
        Self {
            start,
            len,
            dtype,
            table_rows: table_rows as u64,
            // Nothing has a remainder modulo 0, so every id is an error.
            bounds: match (bounds, table_rows) {
                (Bounds::Remainder, 0) => Bounds::Raise,
                _ => bounds,
            },
            first_position: 0,
            _borrow: PhantomData,
        }
    }

    /// Bags' offsets into `ids` ids, read as if they were ids: an offset outside `0..=ids` is a bad
    /// id.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn offsets(start: *const u8, len: usize, dtype: DType, ids: usize) -> Self {
        // SAFETY: this function requires of its caller what `new` does.
        unsafe { Self::new(start, len, dtype, ids + 1, Bounds::Zero) }
    }

    /// The ids at `positions`. An error still gives an id's position among all of these.
    #[inline]
    pub(crate) fn slice(self, positions: Range<usize>) -> Self {
        assert!(positions.start <= positions.end && positions.end <= self.len);
        Self {
            start: self.start.wrapping_add(positions.start * self.dtype.size()),
            len: positions.len(),
            first_position: self.first_position + positions.start,
            ..self
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn table_rows(&self) -> usize {
        self.table_rows as usize
    }

    /// Where the ids at `positions` lie, so that they can be prefetched.
    #[inline]
    pub(crate) fn addresses(&self, positions: Range<usize>) -> Range<*const u8> {
        let address = |position: usize| self.start.wrapping_add(position * self.dtype.size());
        address(positions.start)..address(positions.end)
    }

    /// The ids at `positions`, widened.
    #[inline(always)]
    fn read<T: Into<i128>>(&self, positions: Range<usize>) -> impl Iterator<Item = i128> {
        assert!(positions.end <= self.len && size_of::<T>() == self.dtype.size());
        let start = self.start.cast::<T>();
        // SAFETY: the assertion keeps the reads within what `new` was promised.
        positions.map(move |position| unsafe { start.add(position).read_unaligned() }.into())
    }

    /// Fills `rows` with the rows that the ids from position `first` name, or [`NO_ROW`].
    ///
    /// A bad id is an error if the rule [raises](Bounds::raises).
    #[inline]
    pub(crate) fn resolve<'r>(
        &self,
        first: usize,
        rows: &'r mut [MaybeUninit<u64>],
    ) -> Result<&'r mut [u64]> {
        let (rows, all_named) = self.resolve_leniently(first, rows);
        if all_named || !self.bounds.raises() {
            return Ok(rows);
        }
        let culprit = rows.iter().position(|&row| row == NO_ROW);
        Err(self.out_of_range(first + culprit.expect("one id named no row")))
    }

    /// Like [`resolve`](Self::resolve), into a new vector. That has room for one more, which bags'
    /// offsets need for the end of the last bag.
    pub(crate) fn rows_at(&self, positions: Range<usize>) -> Result<Vec<u64>> {
        let mut rows = fallible::with_capacity(positions.len() + 1)?;
        self.resolve(positions.start, &mut rows.spare_capacity_mut()[..positions.len()])?;
        // SAFETY: `resolve` wrote that many.
        unsafe { rows.set_len(positions.len()) };
        Ok(rows)
    }

    /// Like [`resolve`](Self::resolve), but no id is an error. Also returns whether all name a row.
    #[inline]
    pub(crate) fn resolve_leniently<'r>(
        &self,
        first: usize,
        rows: &'r mut [MaybeUninit<u64>],
    ) -> (&'r mut [u64], bool) {
        let (positions, n) = (first..first + rows.len(), self.table_rows);
        let all_named = with_id_type!(self.dtype, Id => {
            let ids = self.read::<Id>(positions.clone());
            match self.bounds {
                _ if copy_plain(rows, n, self.read::<Id>(positions)) => true,
                Bounds::Raise => fill(rows, n, ids.map(|id| counting_back(id, n))),
                Bounds::Strict | Bounds::Zero => fill(rows, n, ids.map(|id| id as u64)),
                Bounds::Remainder => fill(rows, n, ids.map(|id| remainder(id, n))),
            }
        });
        // SAFETY: `fill` wrote every element.
        (unsafe { &mut *(std::ptr::from_mut(rows) as *mut [u64]) }, all_named)
    }

    /// The error for the first bad id, if there is one.
    pub(crate) fn check(&self) -> Result<()> {
        if !self.bounds.raises() {
            return Ok(());
        }
        const SHARE_IDS: usize = 4096;
        let lowest = AtomicUsize::new(usize::MAX);
        let check_share = |share: usize| {
            let first = share * SHARE_IDS;
            if let Some(position) = self.first_bad(first..self.len.min(first + SHARE_IDS)) {
                lowest.fetch_min(position, Relaxed);
            }
        };
        threads::for_bytes(self.len * self.dtype.size(), |threads| {
            threads::for_each(self.len.div_ceil(SHARE_IDS), threads, check_share);
        });
        match lowest.into_inner() {
            usize::MAX => Ok(()),
            position => Err(self.out_of_range(position)),
        }
    }

    #[inline]
    fn first_bad(&self, positions: Range<usize>) -> Option<usize> {
        let n = self.table_rows;
        let end = if self.bounds == Bounds::Raise { n } else { 0 };
        let within = with_id_type!(self.dtype, Id => {
            let rows = || self.read::<Id>(positions.clone()).map(|id| counting_back(id, end));
            // A row is below `n` if its top bit is clear and subtracting `n` sets it. With no
            // comparison and no early exit, this pass uses vectors on any CPU.
            let all_below = rows().fold(!0, |signs, row| signs & !row & row.wrapping_sub(n)) >> 63;
            if all_below == 1 { None } else { rows().position(|row| row >= n) }
        });
        within.map(|at| positions.start + at)
    }

    #[cold]
    fn out_of_range(&self, position: usize) -> Error {
        let id = with_id_type!(self.dtype, Id => self.read::<Id>(position..position + 1).sum());
        let position = self.first_position + position;
        Error::IdOutOfRange { id, position, rows: self.table_rows(), feature: None }
    }
}

/// Copies the ids, and returns whether all are from 0 to `n - 1`, and so are rows under any rule.
///
/// That holds if an id's top bit is clear and subtracting `n` sets it. With no comparison and no early
/// exit, this uses vectors on any CPU.
#[inline(always)]
fn copy_plain(rows: &mut [MaybeUninit<u64>], n: u64, ids: impl Iterator<Item = i128>) -> bool {
    let signs = rows.iter_mut().zip(ids).fold(!0, |signs, (row, id)| {
        let id = *row.write(id as u64);
        signs & !id & id.wrapping_sub(n)
    });
    signs >> 63 == 1
}

/// Copies the candidates to `rows`, with [`NO_ROW`] for any not below `n`. Returns whether all
/// were.
#[inline(always)]
fn fill(rows: &mut [MaybeUninit<u64>], n: u64, candidates: impl Iterator<Item = u64>) -> bool {
    let mut all_named = true;
    for (row, candidate) in rows.iter_mut().zip(candidates) {
        all_named &= candidate < n;
        row.write(if candidate < n { candidate } else { NO_ROW });
    }
    all_named
}

/// An id below `-n` wraps to a number far above `n`.
#[inline(always)]
fn counting_back(id: i128, n: u64) -> u64 {
    (id as u64).wrapping_add(if id < 0 { n } else { 0 })
}

#[inline(always)]
fn remainder(id: i128, n: u64) -> u64 {
    match id < 0 {
        true => n - 1 - !(id as u64) % n,
        false => id as u64 % n,
    }
}
