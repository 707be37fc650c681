//! Loading PTX and launching its kernels.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::context::write_c_string;
use super::queue::Work;
use super::*;
use crate::ptx::{self, Kernel, Launch};

pub const MAX_BLOCK_THREADS: u64 = 1024;
pub const MAX_SHARED_BYTES: u64 = 48 << 10;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

const ERROR_LOG_BUFFER: u32 = 5;
const ERROR_LOG_BUFFER_SIZE: u32 = 6;

pub struct Module {
    pub device: usize,
    functions: BTreeMap<Handle, Arc<Kernel>>,
}

/// # Safety
/// `options` and `values` must have `count` entries, as for `cuModuleLoadDataEx`.
unsafe fn write_error_log(message: &str, count: u32, options: *const u32, values: *mut usize) {
    // SAFETY: the indices are below `count`, and the caller's log buffer has the size that it states.
    unsafe {
        let value = |option| {
            (0..count as usize).find(|&i| *options.add(i) == option).map(|i| values.add(i))
        };
        if let (Some(buffer), Some(size)) = (value(ERROR_LOG_BUFFER), value(ERROR_LOG_BUFFER_SIZE))
            && *buffer != 0
            && *size as u32 > 0
        {
            *size = write_c_string(message, *buffer as *mut u8, *size as u32 as usize);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: *const c_char,
    count: u32,
    options: *const u32,
    values: *mut usize,
) -> Code {
    call_in_context("cuModuleLoadDataEx", |driver, device| {
        driver.unsafe_under_capture()?;
        require(
            !image.is_null() && (count == 0 || !(options.is_null() || values.is_null())),
            INVALID_VALUE,
        )?;
        // SAFETY: PTX must end in NUL. Where it does not, what follows it fails to parse.
        let source = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let settings = &driver.settings;
        let parsed = ptx::parse(&source, settings.ptx_isa, settings.profile.compute_capability());
        let log = parsed.as_ref().err().map_or("", |fault| &fault.message);
        // SAFETY: the caller passes `count` options with their values.
        unsafe { write_error_log(log, count, options, values) };
        let kernels = parsed.map_err(|fault| fault.code)?;
        let functions =
            kernels.into_iter().map(|kernel| (driver.new_handle(), Arc::new(kernel))).collect();
        let id = driver.new_handle();
        put(module, id)?;
        driver.modules.insert(id, Module { device, functions });
        Ok(())
    })
}

impl Driver {
    fn module(&self, handle: Handle, device: usize) -> Result<&Module> {
        self.modules.get(&handle).filter(|module| module.device == device).ok_or(INVALID_HANDLE)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    call_in_context("cuModuleGetFunction", |driver, device| {
        require(!name.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let mut functions = driver.module(module, device)?.functions.iter();
        put(function, *functions.find(|(_, kernel)| kernel.name == name).ok_or(NOT_FOUND)?.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    call_in_context("cuModuleUnload", |driver, device| {
        driver.unsafe_under_capture()?;
        let functions = &driver.module(module, device)?.functions;
        for operation in driver.streams.values().flat_map(|stream| &stream.queue) {
            if let Work::Kernel(launch) = &operation.work
                && functions.values().any(|kernel| Arc::ptr_eq(kernel, &launch.kernel))
            {
                misuse(format_args!(
                    "a module was unloaded under queued work ({})",
                    operation.work
                ));
            }
        }
        driver.modules.remove(&module);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const *const u8,
) -> Code {
    call_in_context("cuLaunchKernel", |driver, device| {
        let stream = driver.stream_for_work(stream)?;
        let mut modules = driver.modules.values().filter(|module| module.device == device);
        let kernel = modules
            .find_map(|module| module.functions.get(&function))
            .ok_or(INVALID_HANDLE)?
            .clone();
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let within = |size: [u32; 3], max: [u32; 3]| {
            (0..3).all(|axis| (1..=max[axis]).contains(&size[axis]))
        };
        require(within(grid, MAX_GRID) && within(block, MAX_BLOCK), INVALID_VALUE)?;
        require(ptx::volume(block) <= kernel.max_threads.min(MAX_BLOCK_THREADS), INVALID_VALUE)?;
        let shared_bytes = kernel.shared_bytes + u64::from(dynamic_shared);
        require(shared_bytes <= MAX_SHARED_BYTES, INVALID_VALUE)?;
        require(extra.is_null(), NOT_SUPPORTED)?;
        require(kernel.parameters.is_empty() || !arguments.is_null(), INVALID_VALUE)?;

        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller passes one pointer for each parameter, to a value of its size.
            unsafe {
                parameters[place.clone()].as_mut_ptr().copy_from(*arguments.add(index), place.len())
            };
        }
        driver.submit(
            stream,
            Work::Kernel(Launch { kernel, grid, block, shared_bytes, parameters }),
        )?;
        driver.last_grid_blocks = ptx::volume(grid);
        Ok(())
    })
}
