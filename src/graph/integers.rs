//! Reading a caller's lists of numbers, of any type and on any device.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Random;
use crate::backend::{Array, ArrayRef, Device, Place};
use crate::error::invalid;
use crate::memory::fallible;
use crate::os::{stop, threads};
use crate::tensor::number::Number;
use crate::tensor::{DType, HostTensor};
use crate::{Error, Result};

/// A 1-D array of integers that the CPU can read.
pub(crate) struct Integers<'a> {
    array: ArrayRef<'a>,
    /// The host's copy, if the array is on a device.
    copy: Option<Array>,
}

impl<'a> Integers<'a> {
    pub(crate) fn new(array: ArrayRef<'a>, what: &'static str) -> Result<Self> {
        let view = &array.view;
        if !view.dtype.is_integer() {
            return Err(Error::WrongDType { what, expected: "integers", found: view.dtype.name() });
        }
        if view.shape.len() != 1 {
            return Err(invalid!("{what} must be 1-D, not of shape {:?}", &view.shape[..]));
        }
        view.contiguous_bytes(what)?;
        let copy = view.place.on_device().map(|_| array.to_host(None)).transpose()?;
        Ok(Self { array, copy })
    }

    /// The elements of a contiguous table, in one list.
    pub(super) fn of_table(table: &'a HostTensor, what: &'static str) -> Result<Self> {
        assert!(table.layout().is_contiguous());
        let shape = [table.shape().iter().product()];
        // SAFETY: the borrow keeps the table's bytes, which are contiguous as just checked.
        // `for_each` makes no reference to them, and allows for their changing.
        let array =
            unsafe { ArrayRef::from_raw_parts(Device::CPU, table.as_ptr(), &shape, table.dtype()) };
        Self::new(array?, what)
    }

    pub(crate) fn len(&self) -> usize {
        self.array.view.len()
    }

    /// Calls `visit` with each position and its value.
    ///
    /// Another language's thread may be changing the array, so two visits need not agree.
    #[inline(always)]
    pub(crate) fn for_each(&self, positions: Range<usize>, mut visit: impl FnMut(usize, i128)) {
        assert!(positions.end <= self.len());
        let start = match (&self.copy, self.array.view.place) {
            (Some(copy), _) => copy.as_ptr(),
            (None, Place::Host(start)) => start,
            (None, Place::Device(_)) => unreachable!("`new` copied it"),
        };
        macro_rules! visit_as {
            ($($dtype:ident $rust:ty),*) => {
                match self.array.view.dtype {
                    $(DType::$dtype => for at in positions {
                        // SAFETY: `self` borrows or owns `len` contiguous integers of this type.
                        visit(at, unsafe { start.cast::<$rust>().add(at).read_unaligned() }.into());
                    })*
                    _ => unreachable!("`new` checked the type"),
                }
            };
        }
        visit_as!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
    }

    /// All the values, or an error for the first that `i64` cannot hold.
    pub(crate) fn to_vec(&self) -> Result<Vec<i64>> {
        let (mut values, mut too_large) = (fallible::with_capacity(self.len())?, None);
        self.for_each(0..self.len(), |at, value| match i64::try_from(value) {
            Ok(value) => values.push(value),
            Err(_) => _ = too_large.get_or_insert((at, value)),
        });
        match too_large {
            None => Ok(values),
            Some((at, value)) => Err(invalid!("{value} at position {at} does not fit in int64")),
        }
    }
}

/// A hash of a list of integers, whatever their type. A binding can tell by it that it has built a
/// graph of these edges before, without keeping them.
///
/// # Errors
/// [`Error::WrongDType`] or [`Error::InvalidArgument`] unless they are 1-D, contiguous integers.
pub fn fingerprint(ids: ArrayRef<'_>) -> Result<u64> {
    const IDS_A_TASK: usize = 1 << 18;
    let (ids, hash) = (Integers::new(ids, "edges")?, Random::new(&[]));
    let sum = AtomicU64::new(ids.len() as u64);
    threads::try_for_each(ids.len().div_ceil(IDS_A_TASK), |task| {
        let (first, mut own) = (task * IDS_A_TASK, 0u64);
        ids.for_each(first..ids.len().min(first + IDS_A_TASK), |at, id| {
            own = own.wrapping_add(hash.branch(at as u64).number(id as u64));
        });
        sum.fetch_add(own, Relaxed);
        stop::check()
    })?;
    Ok(sum.into_inner())
}

/// A copy of a 1-D array of real numbers that are finite and not negative.
pub(super) fn read_weights(array: &ArrayRef<'_>, what: &'static str) -> Result<Vec<f64>> {
    let (dtype, shape) = (array.view.dtype, &array.view.shape[..]);
    if matches!(dtype, DType::Complex64 | DType::Complex128) {
        return Err(Error::WrongDType { what, expected: "real numbers", found: dtype.name() });
    }
    if shape.len() != 1 {
        return Err(invalid!("{what} must be 1-D, not of shape {shape:?}"));
    }
    let copy = array.to_host(None)?;
    let values = copy.as_bytes()?.chunks_exact(dtype.size());
    let weights = fallible::collect(values.map(|bytes| Number::read(dtype, bytes).float()))?;
    match weights.iter().position(|weight| !(0.0..f64::INFINITY).contains(weight)) {
        None => Ok(weights),
        Some(at) => Err(invalid!(
            "{what} must be finite and not negative, but the one at position {at} is {}",
            weights[at]
        )),
    }
}

/// A mask, as seeds may be.
impl<'a> From<&'a [bool]> for ArrayRef<'a> {
    fn from(mask: &'a [bool]) -> Self {
        let (start, shape) = (mask.as_ptr().cast_mut().cast(), [mask.len()]);
        // SAFETY: the slice holds one byte for each entry, and is borrowed for as long as the result.
        let array = unsafe { Self::from_raw_parts(Device::CPU, start, &shape, DType::Bool) };
        array.expect("a slice has a valid address and size")
    }
}
