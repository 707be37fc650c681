//! What tests call to steer and observe the simulator.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::codes::NOT_INITIALIZED;
use crate::driver::{in_forked_child, lock};
use crate::misuse;

const ENTRY_POINTS: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxRecordEvent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuDeviceTotalMem_v2",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventElapsedTime",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuGraphDestroy",
    "cuGraphExecDestroy",
    "cuGraphInstantiateWithFlags",
    "cuGraphLaunch",
    "cuInit",
    "cuLaunchHostFunc",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemGetInfo_v2",
    "cuMemHostAlloc",
    "cuMemHostGetDevicePointer_v2",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuMemcpy2DAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoH_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyHtoD_v2",
    "cuMemsetD8Async",
    "cuModuleGetFunction",
    "cuModuleLoadDataEx",
    "cuModuleUnload",
    "cuPointerGetAttributes",
    "cuStreamBeginCapture_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamEndCapture",
    "cuStreamGetCtx",
    "cuStreamGetId",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
];

/// Outside the lock, so that a forked child can count and read them.
static CALLS: [AtomicU64; ENTRY_POINTS.len()] = [const { AtomicU64::new(0) }; ENTRY_POINTS.len()];

pub fn entry_index(name: &str) -> Option<usize> {
    ENTRY_POINTS.iter().position(|&entry| entry == name)
}

pub fn count_call(entry: &str) {
    CALLS[entry_index(entry).expect("every entry point is listed")].fetch_add(1, Relaxed);
}

fn calls_of(entry: &str) -> Option<u64> {
    Some(CALLS[entry_index(entry)?].load(Relaxed))
}

fn counter(name: &str) -> Option<u64> {
    match name {
        "calls" => Some(CALLS.iter().map(|calls| calls.load(Relaxed)).sum()),
        "allocations" => ["cuMemAlloc_v2", "cuMemHostAlloc", "cuMemHostRegister_v2"]
            .into_iter()
            .map(calls_of)
            .sum(),
        // A real driver may wait for the whole device before it releases memory.
        "blocking_calls" => ["syncs", "cuMemFree_v2", "cuMemFreeHost", "cuMemHostUnregister"]
            .into_iter()
            .map(counter)
            .sum(),
        _ if name.starts_with("cu") => calls_of(name),
        _ if in_forked_child() => misuse(format_args!("`{name}` cannot be read in a forked child")),
        _ => lock().counter(name),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaSimSet(settings: *const c_char) -> c_int {
    if in_forked_child() {
        return NOT_INITIALIZED as c_int;
    }
    // SAFETY: the caller passes a C string.
    let settings = unsafe { CStr::from_ptr(settings) };
    lock().settings.apply(&settings.to_string_lossy());
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaSimCounter(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    counter(&name).unwrap_or_else(|| misuse(format_args!("unknown counter `{name}`")))
}

/// The name of entry point number `index`, or null past the last one.
#[unsafe(no_mangle)]
extern "C" fn cudaSimEntryPoint(index: usize) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        ENTRY_POINTS.iter().map(|&name| CString::new(name).expect("no name has a NUL")).collect()
    });
    NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaSimTakeTrace(records: *mut [u64; 3], capacity: usize) -> usize {
    if in_forked_child() {
        return 0;
    }
    let trace = &mut lock().traffic.trace;
    let count = capacity.min(trace.len());
    for (index, record) in trace.drain(..count).enumerate() {
        // SAFETY: the caller has room for `capacity` records, and `index` is below that.
        unsafe { records.add(index).write(record) };
    }
    count
}
