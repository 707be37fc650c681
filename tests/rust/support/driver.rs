//! Calling the CUDA driver directly, as another library in the same process would.

use std::ffi::{CString, c_void};

use hostgather::{Device, Stream};

/// A function of the driver that the library uses, if it has one of that name.
pub fn symbol(name: &str) -> Option<*mut c_void> {
    let name = CString::new(name).unwrap();
    // SAFETY: the names end in NUL, and the library is the CUDA driver or its stand-in.
    unsafe {
        let mut opened = [c"libcuda.so", c"libcuda.so.1"]
            .into_iter()
            .map(|file| libc::dlopen(file.as_ptr(), libc::RTLD_NOW));
        let library = opened.find(|library| !library.is_null())?;
        Some(libc::dlsym(library, name.as_ptr())).filter(|function| !function.is_null())
    }
}

/// Calls a driver function whose arguments are integers and pointers, and returns its result code.
///
/// # Safety
/// The arguments must be the ones that the function needs.
pub unsafe fn try_call(name: &str, arguments: &[usize]) -> u32 {
    let mut all = [0; 4];
    all[..arguments.len()].copy_from_slice(arguments);
    // SAFETY: on 64-bit Linux each such argument has a register, and spare ones are ignored.
    unsafe {
        let function: extern "C" fn(usize, usize, usize, usize) -> u32 =
            std::mem::transmute(symbol(name).expect(name));
        function(all[0], all[1], all[2], all[3])
    }
}

/// # Safety
/// As for [`try_call`].
#[track_caller]
pub unsafe fn call(name: &str, arguments: &[usize]) {
    // SAFETY: the caller's promise.
    assert_eq!(unsafe { try_call(name, arguments) }, 0, "{name}");
}

fn out(slot: &mut usize) -> usize {
    std::ptr::from_mut(slot).expose_provenance()
}

/// Makes a GPU's primary context current on this thread, as the CUDA runtime would.
pub fn make_current(gpu: Device) -> usize {
    let mut context = 0;
    // SAFETY: the arguments are those of cuda.h.
    unsafe {
        call("cuInit", &[0]);
        call("cuDevicePrimaryCtxRetain", &[out(&mut context), gpu.index() as usize]);
        call("cuCtxSetCurrent", &[context]);
    }
    context
}

pub fn current_context() -> usize {
    let mut context = 0;
    // SAFETY: the out-pointer is valid.
    unsafe { call("cuCtxGetCurrent", &[out(&mut context)]) };
    context
}

/// A captured graph, ready to launch. A context must be current throughout.
pub struct Graph(usize);

impl Graph {
    /// Captures in the strictest mode, which is PyTorch's, and fails if `body` broke the capture.
    pub fn capture(stream: &Stream, body: impl FnOnce()) -> Self {
        let (mut graph, mut executable) = (0, 0);
        // SAFETY: the arguments are those of cuda.h, and the stream is live.
        unsafe {
            call("cuStreamBeginCapture_v2", &[stream.handle(), 0]);
            body();
            call("cuStreamEndCapture", &[stream.handle(), out(&mut graph)]);
            call("cuGraphInstantiateWithFlags", &[out(&mut executable), graph, 0]);
            call("cuGraphDestroy", &[graph]);
        }
        Self(executable)
    }

    /// # Safety
    /// What the graph's kernels use must be alive until they have run.
    pub unsafe fn launch(&self, stream: &Stream) {
        // SAFETY: the caller's promise; both handles are live.
        unsafe { call("cuGraphLaunch", &[self.0, stream.handle()]) };
    }
}
