//! The CUDA driver, loaded at run time.
//!
//! cudarc finds the library and supplies the types, but the calls go through a table of our own.
//! Its wrappers panic on a missing symbol, and return result codes as a closed enum, which makes a
//! code from a newer driver undefined behaviour. Here both are ordinary errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUDA_MEMCPY2D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};

use crate::backend::first_user::FirstUser;
use crate::os::fork::PerProcess;
use crate::os::messages::warning;
use crate::{Error, Result};

/// The result codes that change what happens next.
pub(super) mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const DEINITIALIZED: u32 = 4;
    pub const STUB_LIBRARY: u32 = 34;
    pub const NO_DEVICE: u32 = 100;
    pub const NOT_READY: u32 = 600;
    pub const CONTEXT_IS_DESTROYED: u32 = 709;
    pub const ALREADY_REGISTERED: u32 = 712;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const SYSTEM_NOT_READY: u32 = 802;
    pub const DRIVER_MISMATCH: u32 = 803;
    pub const COMPAT_NOT_SUPPORTED: u32 = 804;
    pub const STREAM_CAPTURE_IMPLICIT: u32 = 906;
}

/// A call that failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub call: &'static str,
    pub code: u32,
}

pub(super) type Outcome<T = ()> = std::result::Result<T, Failure>;

/// A driver function as it is looked up, before it is given its signature.
type Symbol = unsafe extern "C" fn();

macro_rules! entry_points {
    ($($(#[$optional:ident])? $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// Each method is the driver's function of that name, with its requirements. An optional
        /// one that the driver lacks fails with [`code::NOT_SUPPORTED`].
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            /// The name of the first required symbol that `find` lacks is the error.
            ///
            /// # Safety
            /// `find` must give the CUDA driver's function of each name.
            unsafe fn link(find: impl Fn(&str) -> Option<Symbol>) -> Result<Self, &'static str> {
                Ok(Self {$(
                    $name: match find(stringify!($name)) {
                        None if stringify!($($optional)?).is_empty() => return Err(stringify!($name)),
                        // SAFETY: the signatures below are cuda.h's, with enums as integers.
                        found => unsafe { std::mem::transmute::<Option<Symbol>, Option<unsafe extern "C" fn($($type),*) -> u32>>(found) },
                    },
                )*})
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                // SAFETY: the caller meets the function's requirements.
                match self.$name.map_or(code::NOT_SUPPORTED, |call| unsafe { call($($argument),*) }) {
                    0 => Ok(()),
                    code => Err(Failure { call: stringify!($name), code }),
                }
            })*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuGetErrorString(code: u32, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: u32, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();
    #[optional] cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cuMemAlloc_v2(memory: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(memory: CUdeviceptr);
    cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(memory: *mut c_void);
    cuMemHostRegister_v2(memory: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(memory: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, memory: *mut c_void, flags: c_uint);
    cuPointerGetAttributes(count: c_uint, attributes: *mut u32, values: *mut *mut c_void, pointer: CUdeviceptr);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemsetD8Async(memory: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamIsCapturing(stream: CUstream, status: *mut u32);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);
    cuModuleLoadDataEx(module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut u32, values: *mut *mut c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuLaunchHostFunc(stream: CUstream, function: unsafe extern "C" fn(*mut c_void), argument: *mut c_void);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
}

static FIRST_USER: FirstUser = FirstUser::new();
static DRIVER: PerProcess<OnceLock<Result<Driver, String>>> = PerProcess::new();

/// The initialised driver, or why there is none. The first call decides for the whole process.
pub(super) fn driver() -> Result<&'static Driver> {
    let unavailable = |reason: &String| Error::DeviceUnavailable {
        device: "cuda".into(),
        reason: reason.clone(),
    };
    FIRST_USER.refuse_children("cuda")?;
    DRIVER.get().get_or_init(load).as_ref().map_err(unavailable)
}

fn load() -> Result<Driver, String> {
    // SAFETY: loading NVIDIA's driver runs its initialisers, which is what they are for.
    if !unsafe { sys::is_culib_present() } {
        return Err(
            "the NVIDIA driver (libcuda.so.1) was not found; install version 525 or later, \
                    or in a container pass the GPUs in (docker run --gpus all)"
                .into(),
        );
    }
    FIRST_USER.claim();
    // SAFETY: as above; the library is there, so this does not panic. It is never unloaded, so the
    // functions that are looked up in it stay valid.
    let driver = unsafe {
        let library = sys::culib();
        Driver::link(|name| library.get(name.as_bytes()).ok().map(|symbol| *symbol))
    };
    let driver = driver.map_err(missing_symbol)?;
    // SAFETY: 0 is the only value that the flags may have.
    match unsafe { driver.cuInit(0) } {
        Ok(()) => Ok(driver),
        Err(Failure { code, .. }) => Err(format!(
            "cuInit failed: {} (code {code}); {}",
            driver.words_for(code),
            remedy(code)
        )),
    }
}

fn missing_symbol(name: &str) -> String {
    format!("the NVIDIA driver has no {name}; install version 525 or later")
}

fn remedy(init_code: u32) -> &'static str {
    match init_code {
        code::NO_DEVICE => "check CUDA_VISIBLE_DEVICES and that nvidia-smi shows a GPU",
        code::STUB_LIBRARY => "take the toolkit's stubs folder off LD_LIBRARY_PATH",
        code::NOT_INITIALIZED => {
            "a process that was forked after CUDA began cannot use it; start it with \"spawn\""
        }
        code::SYSTEM_NOT_READY => "start nvidia-fabricmanager",
        code::DRIVER_MISMATCH | code::COMPAT_NOT_SUPPORTED => {
            "libcuda does not match the kernel module; reboot after an upgrade, or remove cuda-compat"
        }
        _ => "see whether nvidia-smi works",
    }
}

impl Driver {
    fn words_for(&self, code: u32) -> String {
        let mut text = std::ptr::null();
        // SAFETY: the out-pointer is valid, and on success gets a static string that ends in NUL.
        unsafe {
            match self.cuGetErrorString(code, &mut text) {
                Ok(()) if !text.is_null() => CStr::from_ptr(text).to_string_lossy().into_owned(),
                _ => "unknown error".into(),
            }
        }
    }
}

impl Failure {
    /// Whether the driver has already let go of everything, as it does when the process exits.
    pub(super) fn is_shutdown(self) -> bool {
        matches!(self.code, code::DEINITIALIZED | code::CONTEXT_IS_DESTROYED)
    }
}

impl From<Failure> for Error {
    fn from(Failure { call, code }: Failure) -> Self {
        let message =
            driver().map_or_else(|error| error.to_string(), |driver| driver.words_for(code));
        Self::Driver { call, code: code.into(), message }
    }
}

/// The driver's handle that `raw` stands for.
pub(super) fn handle<T>(raw: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(raw)
}

/// Logs the failure of a release, which has no caller to return an error to.
pub(super) fn log_failure(outcome: Outcome) {
    if let Err(failure) = outcome
        && !failure.is_shutdown()
    {
        warning!("{}", Error::from(failure));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_symbol_is_named() {
        extern "C" fn never_called() {}
        // SAFETY: the table is not completed, so nothing in it can be called.
        let linked =
            unsafe { Driver::link(|name| (name != "cuEventQuery").then_some(never_called as _)) };
        let message = missing_symbol(linked.err().unwrap());
        assert!(message.contains("has no cuEventQuery"), "{message}");
    }
}
