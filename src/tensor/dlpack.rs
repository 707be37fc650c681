//! The structs and codes of DLPack 1, in which [`Array::into_dlpack`](crate::Array::into_dlpack)
//! gives rows out. They have the layout of `dlpack.h`, so a pointer can be cast to any other
//! crate's type for the same struct.

use std::ffi::c_void;

use super::DType;

/// `kDLCPU`.
pub const CPU: i32 = 1;
/// `kDLCUDA`.
pub const CUDA: i32 = 2;
pub(crate) const CUDA_HOST: i32 = 3;
pub(crate) const OPENCL: i32 = 4;
pub(crate) const ROCM_HOST: i32 = 11;
pub(crate) const CUDA_MANAGED: i32 = 13;

pub(crate) const READ_ONLY: u64 = 1;
#[doc(hidden)]
pub const IS_COPIED: u64 = 2;

/// `DLTensor`: where an array's elements are.
#[repr(C)]
pub struct Tensor {
    /// The memory, on the host or on the device.
    pub data: *mut u8,
    /// Such as [`CPU`] or [`CUDA`].
    pub device_type: i32,
    /// Which device of that type.
    pub device_id: i32,
    /// The number of axes.
    pub ndim: i32,
    /// The kind of the elements, a `DLDataTypeCode`.
    pub code: u8,
    /// The width of an element.
    pub bits: u8,
    /// 1, except for vector types.
    pub lanes: u16,
    /// The length of each axis.
    pub shape: *const i64,
    /// In elements. Null means compact.
    pub strides: *const i64,
    /// From `data` to the first element.
    pub byte_offset: u64,
}

/// `DLManagedTensor`, from before DLPack had versions.
#[doc(hidden)]
#[repr(C)]
pub struct Legacy {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`: a tensor, and the means to free it.
#[repr(C)]
pub struct Versioned {
    /// DLPack's major version.
    pub major: u32,
    /// Its minor version.
    pub minor: u32,
    /// For the producer's own use.
    pub context: *mut c_void,
    /// Frees the elements and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// `DLPACK_FLAG_BITMASK_*`.
    pub flags: u64,
    /// The elements.
    pub tensor: Tensor,
}

#[doc(hidden)]
#[inline]
pub fn type_code(dtype: DType) -> u8 {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Complex64 | DType::Complex128 => 5,
        DType::Bool => 6,
        DType::F8E4M3Fn => 10,
        DType::F8E5M2 => 12,
    }
}

impl Tensor {
    /// The element type, or why there is none.
    ///
    /// # Errors
    /// A message, if the library has no such type.
    #[inline]
    pub fn dtype(&self) -> Result<DType, String> {
        let Self { code, bits, lanes, .. } = *self;
        let matches = |&dtype: &DType| {
            type_code(dtype) == code && dtype.size() * 8 == usize::from(bits) && lanes == 1
        };
        let found = DType::ALL.iter().copied().find(matches);
        found.ok_or_else(|| format!("DLPack type {code} of {bits} bits x {lanes} is not supported"))
    }
}
