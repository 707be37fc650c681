//! `CUresult` values.

use std::ffi::CStr;

pub type Code = u32;
pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! codes {
    ($($name:ident = $value:literal, $text:literal;)*) => {
        // Some codes only ever arrive by injection.
        $(#[allow(dead_code)] pub const $name: Code = $value;)*

        /// The name and the description of a listed code.
        pub fn describe(code: Code) -> Option<(&'static CStr, &'static CStr)> {
            let name = match code {
                0 => return Some((c"CUDA_SUCCESS", c"no error")),
                $($value => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
                _ => return None,
            };
            Some((CStr::from_bytes_with_nul(name.0.as_bytes()).ok()?, name.1))
        }
    };
}

codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"driver shutting down";
    STUB_LIBRARY = 34, c"the driver is a stub library";
    DEVICE_UNAVAILABLE = 46, c"the device is busy or unavailable";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_CONTEXT = 201, c"invalid device context";
    INVALID_PTX = 218, c"PTX compilation failed";
    JIT_COMPILER_NOT_FOUND = 221, c"no PTX compiler was found";
    UNSUPPORTED_PTX_VERSION = 222, c"the PTX is newer than the driver";
    JIT_COMPILATION_DISABLED = 223, c"PTX compilation is disabled";
    OPERATING_SYSTEM = 304, c"an operating system call failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation is not valid in this state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_OUT_OF_RESOURCES = 701, c"too many resources requested for launch";
    LAUNCH_TIMEOUT = 702, c"the launch timed out";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"part or all of the range is already mapped";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the pointer is not that of a registered range";
    ILLEGAL_INSTRUCTION = 715, c"an illegal instruction was encountered";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    SYSTEM_NOT_READY = 802, c"system not yet initialized";
    SYSTEM_DRIVER_MISMATCH = 803, c"the kernel module and the driver library differ in version";
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804, c"forward compatibility is not supported on this device";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, c"an earlier error invalidated the capture";
    STREAM_CAPTURE_MERGE = 902, c"the operation would merge two captures";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture did not begin in this stream";
    STREAM_CAPTURE_UNJOINED = 904, c"the capture has unjoined work";
    STREAM_CAPTURE_ISOLATION = 905, c"a dependency would cross the capture's boundary";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capturing stream";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture began on another thread";
    UNKNOWN = 999, c"unknown error";
}

pub fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
