//! Loading the kernels' PTX, which the driver compiles for the GPU at hand.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule, CUstream};

use super::context::PrimaryContext;
use super::driver::{Driver, Outcome};
use crate::{Error, Result};

macro_rules! ptx {
    ($name:literal) => {
        concat!(include_str!(concat!("kernels/", $name, ".ptx")), "\0")
    };
}

/// One GPU's kernels. They are loaded together, so that no later call has to wait for the compiler.
pub(super) struct Kernels {
    /// For 1, 2, 4 and 8 loads in flight.
    gather: Vec<Kernel>,
    pub spread: Kernel,
    pub fill_cache: Kernel,
    pub scatter: Kernel,
    pub convert: Kernel,
    pub group_count: Kernel,
    pub group_scan: Kernel,
    pub group_place: Kernel,
    pub sum_repeats: Kernel,
    pub add_rows: Kernel,
    _modules: [Module; 4],
}

impl Kernels {
    pub(super) fn load(context: PrimaryContext) -> Result<Self> {
        let load = |ptx| Module::load(context, ptx);
        let (copy, convert) = (load(ptx!("gather"))?, load(ptx!("convert"))?);
        let (group, accumulate) = (load(ptx!("group"))?, load(ptx!("accumulate"))?);
        let gather =
            [c"gather_1", c"gather_2", c"gather_4", c"gather_8"].map(|name| copy.kernel(name));
        Ok(Self {
            gather: gather.into_iter().collect::<Outcome<_>>()?,
            spread: copy.kernel(c"spread")?,
            fill_cache: copy.kernel(c"fill_cache")?,
            scatter: copy.kernel(c"scatter")?,
            convert: convert.kernel(c"convert")?,
            group_count: group.kernel(c"group_count")?,
            group_scan: group.kernel(c"group_scan")?,
            group_place: group.kernel(c"group_place")?,
            sum_repeats: accumulate.kernel(c"sum_repeats")?,
            add_rows: accumulate.kernel(c"add_rows")?,
            _modules: [copy, convert, group, accumulate],
        })
    }

    pub(super) fn gather(&self, loads: u32) -> &Kernel {
        &self.gather[loads.ilog2() as usize]
    }
}

struct Module {
    context: PrimaryContext,
    handle: CUmodule,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    fn load(context: PrimaryContext, ptx: &str) -> Result<Self> {
        assert!(ptx.ends_with('\0'));
        let (mut handle, mut log) = (ptr::null_mut(), [0u8; 2048]);
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER as u32,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as u32,
        ];
        let mut values: [*mut c_void; 2] =
            [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the PTX ends in NUL, and the two options describe the log, which outlives the call.
        let loaded = context.enter(|cuda| unsafe {
            cuda.cuModuleLoadDataEx(
                &mut handle,
                ptx.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        });
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        match loaded.map_err(Error::from) {
            Ok(()) => Ok(Self { context, handle }),
            Err(Error::Driver { call, code, message }) if !log.is_empty() => {
                Err(Error::Driver { call, code, message: format!("{message}: {}", log.trim()) })
            }
            Err(error) => Err(error),
        }
    }

    fn kernel(&self, name: &CStr) -> Outcome<Kernel> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, the name ends in NUL, and the out-pointer is valid.
        self.context.enter(|cuda| unsafe {
            cuda.cuModuleGetFunction(&mut function, self.handle, name.as_ptr())
        })?;
        Ok(Kernel(function))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: an open GPU keeps its kernels for good, so this follows only a failed load, when
        // nothing has been launched.
        self.context.release(|cuda| unsafe { cuda.cuModuleUnload(self.handle) });
    }
}

/// An entry point that takes one struct.
pub(super) struct Kernel(CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// # Safety
    /// The kernel's context must be current and `stream` one of its own. `P` must be the kernel's
    /// parameter, and the memory that it names must stay valid until the kernel has run.
    pub(super) unsafe fn launch<P>(
        &self,
        cuda: &Driver,
        blocks: u32,
        threads: u32,
        parameter: &P,
        stream: CUstream,
    ) -> Outcome {
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast()];
        // SAFETY: the caller's promises; the driver copies the parameter before it returns.
        unsafe {
            cuda.cuLaunchKernel(
                self.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        }
    }
}
