//! Arrays that the caller describes.

use std::ffi::{c_char, c_void};

use hostgather::{ArrayMut, ArrayRef, DType, Device, Layout, UnifiedTensor};

use crate::arguments::{self, Growing, Shape};
use crate::array::hg_array;
use crate::codes::{self, hg_dtype};
use crate::status::{Failure, HG_BUFFER_TOO_SMALL, Outcome};

/// An array in memory that the view does not own. Each row is contiguous.
///
/// The library is done with the struct, and with host memory, when a call returns. Device memory
/// must be ready when the call's stream reaches its work, and must stay until that has run.
#[repr(C)]
pub struct hg_view {
    pub size: usize,
    /// A pointer; for OpenCL, a cl_mem; for a loaded back end, whatever its `allocate` gives.
    pub data: *mut c_void,
    /// The length of the memory at `data`. Nothing beyond it is touched.
    pub bytes: usize,
    /// Bytes from `data` to the first element.
    pub offset: usize,
    /// Where the memory is. NULL is the host.
    pub device: *const c_char,
    pub dtype: hg_dtype,
    pub ndim: u32,
    /// The length of each axis. With NULL, an output takes the result's shape, and any other view
    /// is one axis of as many elements as its memory holds.
    pub shape: *const i64,
    /// Bytes from one index of the first axis to the next. 0 means that there are no gaps.
    pub row_stride: usize,
    /// If not NULL, the view is all of this array, and the other fields are not read.
    pub array: *mut hg_array,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_view {}

/// A view of the caller's memory, checked to fit within its `bytes`.
pub(crate) struct Checked {
    pub device: Device,
    /// For a scalar, the layout of one element.
    pub layout: Layout,
    is_scalar: bool,
}

impl hg_view {
    /// # Safety
    /// Here and below, the view must be what the header says, for as long as the result is used.
    pub(crate) unsafe fn read(view: *const Self, name: &str) -> Outcome<Self> {
        // SAFETY: the view is null or as long as it says.
        unsafe { arguments::read_required(view, name) }
    }

    pub(crate) unsafe fn device(&self) -> Outcome<Device> {
        // SAFETY: the array is null or live, and the name is null or ends in NUL.
        unsafe {
            match self.array.as_ref() {
                Some(hg_array { array }) => Ok(array.device()),
                None => arguments::device(self.device),
            }
        }
    }

    /// Checks that the view fits its memory. `implied` is the shape to use if the view gives none.
    pub(crate) unsafe fn check(&self, name: &str, implied: Option<Shape>) -> Outcome<Checked> {
        let dtype = codes::dtype(self.dtype)?;
        let room = self.bytes.saturating_sub(self.offset);
        let shape = match implied {
            // SAFETY: the shape is null or has `ndim` lengths.
            _ if !self.shape.is_null() || self.ndim > 0 => unsafe {
                arguments::shape(arguments::axes(self.shape, self.ndim as usize)?)?
            },
            Some(shape) => shape,
            None if room.is_multiple_of(dtype.size()) => Shape::from_slice(&[room / dtype.size()]),
            None => {
                return Err(Failure::invalid(format!(
                    "{name} has {room} bytes, which is no whole number of {dtype}"
                )));
            }
        };
        let is_scalar = shape.is_empty();
        let layout = Layout::new(if is_scalar { &[1] } else { &shape }, dtype)?;
        let layout = match self.row_stride {
            0 => layout,
            stride => layout.with_row_stride(stride)?,
        };
        match self.offset.saturating_add(layout.extent()) {
            needed if needed > self.bytes => Err(Failure::new(
                HG_BUFFER_TOO_SMALL,
                format!(
                    "{name} has {} bytes, but {dtype} {:?} needs {needed}",
                    self.bytes,
                    &shape[..]
                ),
            )),
            _ => Ok(Checked {
                // SAFETY: the name is null or ends in NUL.
                device: unsafe { arguments::device(self.device) }?,
                layout,
                is_scalar,
            }),
        }
    }

    pub(crate) unsafe fn input<'a>(&self, name: &str) -> Outcome<Input<'a>> {
        // SAFETY: the array is live, or the memory has `bytes`, within which `check` keeps the view.
        unsafe {
            if let Some(hg_array { array, .. }) = self.array.as_ref() {
                return Ok(Input {
                    array: array.into(),
                    device: array.device(),
                    shape: array.shape().into(),
                });
            }
            let Checked { device, layout, is_scalar } = self.check(name, None)?;
            let whole =
                ArrayRef::from_raw_parts(device, self.data.cast(), &[self.bytes], DType::U8)?;
            let array = whole.view(self.offset, &layout)?;
            Ok(match is_scalar {
                true => Input { array: array.reshape(&[])?, device, shape: Shape::new() },
                false => Input { array, device, shape: layout.shape().into() },
            })
        }
    }

    /// Fails if this output names the same `hg_array` as one of `inputs`, which may be null.
    pub(crate) unsafe fn refuse_among(
        &self,
        inputs: impl IntoIterator<Item = *const Self>,
        name: &str,
    ) -> Outcome {
        for input in inputs.into_iter().filter(|input| !input.is_null() && !self.array.is_null()) {
            // SAFETY: the view is what the header says.
            if unsafe { Self::read(input, name) }?.array == self.array {
                return Err(Failure::invalid(format!("out overlaps {name}")));
            }
        }
        Ok(())
    }

    /// The view as the output of rows of `table`, one for each element of the shape `ids`.
    pub(crate) unsafe fn output<'a>(
        &self,
        ids: &[usize],
        table: &UnifiedTensor,
    ) -> Outcome<(ArrayMut<'a>, Device)> {
        // SAFETY: the same condition.
        unsafe { self.output_of_shape(ids.iter().chain(&table.shape()[1..]).copied().collect()) }
    }

    /// The view as an output, whose shape is `result` unless it states one.
    pub(crate) unsafe fn output_of_shape<'a>(
        &self,
        result: Shape,
    ) -> Outcome<(ArrayMut<'a>, Device)> {
        // SAFETY: the array is live, or the memory has `bytes`, within which `check` keeps the view.
        unsafe {
            if let Some(hg_array { array, .. }) = self.array.as_mut() {
                let device = array.device();
                return Ok((array.into(), device));
            }
            // A scalar may stay one element in one axis, which a gather takes for any shape.
            let Checked { device, layout, .. } = self.check("out", Some(result))?;
            let whole =
                ArrayMut::from_raw_parts(device, self.data.cast(), &[self.bytes], DType::U8)?;
            Ok((whole.view(self.offset, &layout)?, device))
        }
    }
}

pub(crate) struct Input<'a> {
    pub array: ArrayRef<'a>,
    pub device: Device,
    pub shape: Shape,
}

/// # Safety
/// As for [`hg_view::read`].
pub(crate) unsafe fn input<'a>(view: *const hg_view, name: &str) -> Outcome<Input<'a>> {
    // SAFETY: the view is null or what the header says.
    unsafe { hg_view::read(view, name)?.input(name) }
}

/// Like [`input`], for a view that may be null.
pub(crate) unsafe fn optional<'a>(
    view: *const hg_view,
    name: &str,
) -> Outcome<Option<ArrayRef<'a>>> {
    // SAFETY: the view is what the header says.
    (!view.is_null()).then(|| Ok(unsafe { input(view, name) }?.array)).transpose()
}
