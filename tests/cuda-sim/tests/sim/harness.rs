//! Bindings, and a process of its own for each test: the driver's state is global, and it aborts.

use std::ffi::{CString, c_char, c_void};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::ptr::{null, null_mut};

use cuda_sim as _;

pub type Handle = usize;

// Calls that take addresses as integers are marked safe for brevity: the simulator checks those
// against its own tables, and each test has its process to itself.
unsafe extern "C" {
    fn cudaSimSet(settings: *const c_char) -> i32;
    fn cudaSimCounter(name: *const c_char) -> u64;
    fn cudaSimTakeTrace(records: *mut [u64; 3], capacity: usize) -> usize;
    fn cuModuleLoadDataEx(
        module: &mut Handle,
        ptx: *const c_char,
        count: u32,
        options: *const u32,
        values: *mut usize,
    ) -> u32;
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) -> u32;
    fn cuLaunchKernel(
        function: Handle,
        gx: u32,
        gy: u32,
        gz: u32,
        bx: u32,
        by: u32,
        bz: u32,
        shared: u32,
        stream: Handle,
        arguments: *const *const c_void,
        extra: *const c_void,
    ) -> u32;
    pub fn cuPointerGetAttributes(
        count: u32,
        ids: *const u32,
        answers: *const *mut u64,
        pointer: u64,
    ) -> u32;
    pub safe fn cuInit(flags: u32) -> u32;
    pub safe fn cuGetErrorName(code: u32, name: &mut usize) -> u32;
    pub safe fn cuDeviceGetCount(count: &mut i32) -> u32;
    pub safe fn cuDeviceGetName(name: &mut [u8; 64], len: i32, device: i32) -> u32;
    pub safe fn cuDeviceGetAttribute(value: &mut i32, id: u32, device: i32) -> u32;
    pub safe fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) -> u32;
    pub safe fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32;
    pub safe fn cuCtxPushCurrent_v2(context: Handle) -> u32;
    pub safe fn cuCtxPopCurrent_v2(context: &mut Handle) -> u32;
    pub safe fn cuCtxSetCurrent(context: Handle) -> u32;
    pub safe fn cuCtxGetCurrent(context: &mut Handle) -> u32;
    pub safe fn cuCtxRecordEvent(context: Handle, event: Handle) -> u32;
    pub safe fn cuCtxSynchronize() -> u32;
    pub safe fn cuMemAlloc_v2(address: &mut u64, len: u64) -> u32;
    pub safe fn cuMemFree_v2(address: u64) -> u32;
    pub safe fn cuMemHostAlloc(host: &mut u64, len: u64, flags: u32) -> u32;
    pub safe fn cuMemFreeHost(host: u64) -> u32;
    pub safe fn cuMemHostRegister_v2(host: u64, len: u64, flags: u32) -> u32;
    pub safe fn cuMemHostUnregister(host: u64) -> u32;
    pub safe fn cuMemHostGetDevicePointer_v2(address: &mut u64, host: u64, flags: u32) -> u32;
    pub safe fn cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) -> u32;
    pub safe fn cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) -> u32;
    pub safe fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> u32;
    pub safe fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> u32;
    pub safe fn cuMemcpy2DAsync_v2(copy: &[u64; 16], stream: Handle) -> u32;
    pub safe fn cuMemsetD8Async(to: u64, byte: u8, len: u64, stream: Handle) -> u32;
    pub safe fn cuStreamCreate(stream: &mut Handle, flags: u32) -> u32;
    pub safe fn cuStreamDestroy_v2(stream: Handle) -> u32;
    pub safe fn cuStreamSynchronize(stream: Handle) -> u32;
    pub safe fn cuStreamQuery(stream: Handle) -> u32;
    pub safe fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> u32;
    pub safe fn cuStreamIsCapturing(stream: Handle, status: &mut u32) -> u32;
    pub safe fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> u32;
    pub safe fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> u32;
    pub safe fn cuGraphInstantiateWithFlags(
        executable: &mut Handle,
        graph: Handle,
        flags: u64,
    ) -> u32;
    pub safe fn cuGraphLaunch(executable: Handle, stream: Handle) -> u32;
    pub safe fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32;
    pub safe fn cuEventCreate(event: &mut Handle, flags: u32) -> u32;
    pub safe fn cuEventRecord(event: Handle, stream: Handle) -> u32;
    pub safe fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) -> u32;
    pub safe fn cuEventQuery(event: Handle) -> u32;
    pub safe fn cuEventSynchronize(event: Handle) -> u32;
    pub safe fn cuLaunchHostFunc(
        stream: Handle,
        function: extern "C" fn(usize),
        argument: usize,
    ) -> u32;
}

/// Runs the calling test again in a child, where `body` runs. The child never returns.
fn in_child(settings: &str, body: impl FnOnce()) -> Output {
    const MARK: &str = "CUDA_SIM_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live value.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core) };
        body();
        eprintln!("body finished");
        std::process::exit(0);
    }
    Command::new(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .envs([(MARK, "1"), ("CUDA_SIM", settings)])
        .output()
        .unwrap()
}

/// Runs `body` against a fresh driver, and gives what it printed.
pub fn uninitialised(settings: &str, body: impl FnOnce()) -> String {
    let output = in_child(settings, body);
    let printed = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success() && printed.contains("body finished"), "{printed}");
    printed
}

/// As [`uninitialised`], with device 0 current.
pub fn simulate(settings: &str, body: impl FnOnce()) -> String {
    uninitialised(settings, || {
        enter(0);
        body();
    })
}

pub fn dies(signal: i32, settings: &str, complaint: &str, body: impl FnOnce()) {
    let output = in_child(settings, || {
        enter(0);
        body();
    });
    let printed = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(signal), "{printed}");
    assert!(printed.contains(complaint), "{printed}");
}

pub fn aborts(complaint: &str, body: impl FnOnce()) {
    dies(libc::SIGABRT, "", complaint, body);
}

#[track_caller]
pub fn ok(code: u32) {
    assert_eq!(code, 0);
}

/// The result parameter of a call that must succeed.
#[track_caller]
pub fn get<T: Default>(call: impl FnOnce(&mut T) -> u32) -> T {
    let mut value = T::default();
    ok(call(&mut value));
    value
}

pub fn set(settings: &str) {
    // SAFETY: the argument is a C string that outlives the call.
    assert_eq!(unsafe { cudaSimSet(CString::new(settings).unwrap().as_ptr()) }, 0);
}

pub fn counter(name: &str) -> u64 {
    // SAFETY: the argument is a C string that outlives the call.
    unsafe { cudaSimCounter(CString::new(name).unwrap().as_ptr()) }
}

pub fn take_trace(capacity: usize) -> Vec<[u64; 3]> {
    let mut records = vec![[0; 3]; capacity];
    // SAFETY: there is room for `capacity` records.
    let count = unsafe { cudaSimTakeTrace(records.as_mut_ptr(), capacity) };
    records.truncate(count);
    records
}

pub fn enter(device: i32) {
    ok(cuInit(0));
    ok(cuCtxPushCurrent_v2(get(|context| cuDevicePrimaryCtxRetain(context, device))));
}

pub fn side_stream() -> Handle {
    get(|stream| cuStreamCreate(stream, 1))
}

pub fn recorded(stream: Handle) -> Handle {
    let event = get(|event| cuEventCreate(event, 2));
    ok(cuEventRecord(event, stream));
    event
}

pub fn alloc(len: u64) -> u64 {
    get(|address| cuMemAlloc_v2(address, len))
}

pub fn upload<T>(values: &[T]) -> u64 {
    let len = size_of_val(values) as u64;
    let address = alloc(len);
    ok(cuMemcpyHtoD_v2(address, values.as_ptr() as u64, len));
    address
}

pub fn download<T: Default + Clone>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    ok(cuMemcpyDtoH_v2(values.as_mut_ptr() as u64, address, size_of_val(&values[..]) as u64));
    values
}

pub fn map(len: u64, access: i32, flags: i32, file: i32) -> u64 {
    // SAFETY: a new mapping disturbs nothing.
    let start = unsafe { libc::mmap(null_mut(), len as usize, access, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start as u64
}

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub fn pages(len: u64) -> u64 {
    map(len, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1)
}

pub fn poke(host: u64, bytes: &[u8]) {
    // SAFETY: tests pass addresses from `pages` or cuMemHostAlloc, which Rust holds no reference to.
    unsafe { (host as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
}

/// Registers a range and gives its device address.
pub fn pin(host: u64, len: u64) -> u64 {
    ok(cuMemHostRegister_v2(host, len, 3));
    get(|address| cuMemHostGetDevicePointer_v2(address, host, 0))
}

/// The function, or the code and the error log.
pub fn load(ptx: &str, name: &str) -> Result<Handle, (u32, String)> {
    let (ptx, name) = (CString::new(ptx).unwrap(), CString::new(name).unwrap());
    let (mut module, mut log) = (0, [0u8; 256]);
    let mut values = [log.as_mut_ptr() as usize, log.len()];
    // SAFETY: both strings end in NUL, and the two options describe `log`.
    unsafe {
        match cuModuleLoadDataEx(&mut module, ptx.as_ptr(), 2, [5, 6].as_ptr(), values.as_mut_ptr())
        {
            0 => Ok(get(|function| cuModuleGetFunction(function, module, name.as_ptr()))),
            code => Err((code, String::from_utf8_lossy(&log[..values[1]]).into_owned())),
        }
    }
}

/// Launches, on the legacy stream, a kernel whose only parameter is a `T`.
pub fn launch<T>(function: Handle, blocks: u32, threads: u32, parameter: &T) -> u32 {
    let arguments = [std::ptr::from_ref(parameter).cast()];
    // SAFETY: there is one pointer for the kernel's one parameter.
    unsafe {
        cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, 0, arguments.as_ptr(), null())
    }
}
