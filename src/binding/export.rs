//! Giving arrays out by DLPack.

use std::ptr::{NonNull, null, null_mut};

use smallvec::SmallVec;

use super::{Managed, Refusal, Strided};
use crate::Device;
use crate::tensor::dlpack::{self, Legacy, Tensor, Versioned, type_code};

type Deleter<M> = unsafe extern "C" fn(*mut M);

/// What DLPack's two managed tensors have in common.
pub trait ManagedTensor: Sized {
    /// A legacy tensor has no flags.
    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self;

    /// The description of the elements.
    fn tensor_mut(&mut self) -> &mut Tensor;

    /// Takes `this` over, to be deleted on drop.
    ///
    /// # Safety
    /// It must be live, and nobody else may call its deleter.
    unsafe fn own(this: NonNull<Self>) -> Managed;
}

impl ManagedTensor for Legacy {
    fn new(tensor: Tensor, _: u64, deleter: Deleter<Self>) -> Self {
        Self { tensor, context: null_mut(), deleter: Some(deleter) }
    }

    fn tensor_mut(&mut self) -> &mut Tensor {
        &mut self.tensor
    }

    unsafe fn own(this: NonNull<Self>) -> Managed {
        // SAFETY: `own` requires of its caller what `Managed::legacy` does.
        unsafe { Managed::legacy(this) }
    }
}

impl ManagedTensor for Versioned {
    #[inline]
    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self { major: 1, minor: 1, context: null_mut(), deleter: Some(deleter), flags, tensor }
    }

    #[inline]
    fn tensor_mut(&mut self) -> &mut Tensor {
        &mut self.tensor
    }

    unsafe fn own(this: NonNull<Self>) -> Managed {
        // SAFETY: `own` requires of its caller what `Managed::versioned` does.
        unsafe { Managed::versioned(this) }
    }
}

/// DLPack's type and number for `device`. Only the host's and CUDA's memory can be handed over.
#[inline]
pub fn device_code(device: Device) -> Result<(i32, i32), Refusal> {
    match device.backend() {
        "cpu" => Ok((dlpack::CPU, 0)),
        "cuda" => Ok((dlpack::CUDA, device.index() as i32)),
        _ => Err(Refusal::Description(format!("memory on {device} cannot cross by DLPack"))),
    }
}

/// A managed tensor and all that it points to.
#[repr(C)]
struct Export<M, O> {
    /// First, so that a pointer to it is a pointer to the whole.
    managed: M,
    /// The shape, then the strides.
    axes: SmallVec<[i64; 8]>,
    _owner: O,
}

unsafe extern "C" fn delete<M, O>(managed: *mut M) {
    // SAFETY: `to_dlpack` leaked such a box, and a deleter is called once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M, O>>()) });
}

impl Strided {
    /// A new managed tensor of these elements.
    ///
    /// `owner` is called only on success. The tensor's deleter drops its result, on any thread.
    #[inline]
    pub fn to_dlpack<M: ManagedTensor, O: Send + 'static>(
        &self,
        flags: u64,
        owner: impl FnOnce() -> O,
    ) -> Result<NonNull<M>, Refusal> {
        let Self { start, shape, strides, dtype, device } = self;
        let (size, (device_type, device_id)) = (dtype.size() as isize, device_code(*device)?);
        if strides.iter().any(|stride| stride % size != 0) {
            let why = format!("DLPack cannot describe this array of {dtype}");
            return Err(Refusal::Description(why));
        }
        let mut axes = SmallVec::new();
        shape.iter().for_each(|&length| axes.push(length as i64));
        strides.iter().for_each(|stride| axes.push((stride / size) as i64));
        let tensor = Tensor {
            data: *start,
            device_type,
            device_id,
            ndim: shape.len() as i32,
            code: type_code(*dtype),
            bits: size as u8 * 8,
            lanes: 1,
            shape: null(),
            strides: null(),
            byte_offset: 0,
        };
        let managed = M::new(tensor, flags, delete::<M, O>);
        // The axes have their final address only once they are on the heap.
        let export = Box::leak(Box::new(Export { managed, axes, _owner: owner() }));
        let tensor = export.managed.tensor_mut();
        tensor.shape = export.axes.as_ptr();
        tensor.strides = export.axes[shape.len()..].as_ptr();
        Ok(NonNull::from(export).cast())
    }
}
