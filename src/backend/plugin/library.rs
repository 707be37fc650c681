//! A shared library's table of functions, as a [`Backend`].

use std::ffi::{CStr, c_char};
use std::mem::offset_of;
use std::path::Path;
use std::ptr::{self, NonNull};

use super::describe::{describe_bags, describe_table, dtype_of, with_batch, with_rule};
use super::extension::{Address, Backend, Bags, Batch, Description, Queue, Rule, unused_stream};
use super::table::*;
use crate::{Error, HostTensor, Operation, Result};

const ENTRY: &str = "hostgather_backend";
/// A table may end after the functions that are required.
const SHORTEST_TABLE: usize = offset_of!(hg_backend, error_message);

pub(super) struct Library {
    name: String,
    table: hg_backend,
}

// SAFETY: the table's one data pointer is not used after loading, and its functions take any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// # Safety
    /// As for [`load_backend`](super::load_backend).
    pub(super) unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: running the library's code, initialisers included, is what the caller asked for.
        let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            let cause = std::io::Error::other(cause.unwrap_or_else(|| error.to_string()));
            Error::at("load the back end", path, cause)
        })?;
        // Never unload it, even if it is refused: its initialisers may have left threads or
        // handlers.
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the header gives the symbol this type.
        let entry = unsafe { library.get::<unsafe extern "C" fn(u32) -> *const hg_backend>(ENTRY) }
            .map_err(|_| {
                Error::format(path, format!("it is no back end: it exports no {ENTRY}"))
            })?;
        // SAFETY: by the header's contract, the function returns null or a table.
        unsafe { Self::read(entry(HG_BACKEND_ABI_VERSION)) }.map_err(|why| Error::format(path, why))
    }

    /// # Safety
    /// `given` must be null, or a table of the version and the size that it states.
    unsafe fn read(given: *const hg_backend) -> Result<Self, String> {
        const OURS: u32 = HG_BACKEND_ABI_VERSION;
        if given.is_null() {
            return Err(format!("it has no table for back-end ABI version {OURS}"));
        }
        // SAFETY: every version starts with these two fields.
        let (version, size) = unsafe { ((*given).abi_version, (*given).size as usize) };
        if version != OURS {
            return Err(format!(
                "it has back-end ABI version {version}, but this is {OURS}; rebuild it"
            ));
        }
        if size < SHORTEST_TABLE || !size.is_multiple_of(size_of::<usize>()) {
            return Err(format!("its table cannot have {size} bytes; give sizeof(hg_backend)"));
        }
        // SAFETY: all zeros is a table with no functions, and both tables have the bytes copied.
        let table = unsafe {
            let (mut table, size): (hg_backend, _) =
                (std::mem::zeroed(), size.min(size_of::<hg_backend>()));
            given.cast::<u8>().copy_to_nonoverlapping((&raw mut table).cast(), size);
            table
        };
        if let Some(missing) = missing_function(&table) {
            return Err(format!("its table lacks {missing}"));
        }
        // SAFETY: the name is null or a string.
        let name = unsafe { text(table.name) }.ok_or("its table has no name")?;
        Ok(Self { name, table })
    }

    fn check(&self, call: &'static str, code: i32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the function takes any code, and returns null or a string.
        let words = self.table.error_message.and_then(|words| unsafe { text(words(code)) });
        let words = words.unwrap_or_else(|| "it gives no reason".into());
        let message = format!("back end {}: {words}", self.name);
        Err(Error::Driver { call, code: code.into(), message })
    }

    fn check_allocation(&self, call: &'static str, code: i32, needed: usize) -> Result<()> {
        match code {
            HG_BACKEND_OUT_OF_MEMORY => Err(Error::OutOfMemory {
                needed,
                reason: format!("{} is out of memory", self.name),
            }),
            code => self.check(call, code),
        }
    }
}

/// The name of a missing function: a required one, or the partner of one that is present.
fn missing_function(table: &hg_backend) -> Option<&'static str> {
    macro_rules! require {
        ($wanted:expr => $($name:ident),*) => {$(
            if $wanted && table.$name.is_none() {
                return Some(stringify!($name));
            }
        )*};
    }
    macro_rules! together {
        ($($name:ident),*) => {
            let any = $(table.$name.is_some())||*;
            require!(any => $($name),*);
        };
    }
    require!(true => device_count, describe, allocate, deallocate, upload, download);
    together!(allocate_pinned, deallocate_pinned);
    together!(create_stream, destroy_stream);
    together!(record, is_complete, wait, release_event);
    together!(map, unmap);
    require!(table.run_after.is_some() => record);
    require!(table.record.is_some() => synchronize);
    require!(table.write.is_some() || table.index_add.is_some() => gather);
    require!(table.pool.is_some() || table.step.is_some() => gather);
    None
}

/// # Safety
/// `text` must be null or end in NUL.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: it is not null, and so ends in NUL.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Calls one of the table's functions. If that function is null, it gives the result type's
/// default.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        // SAFETY: each method passes its own arguments, for which the trait and the header require
        // the same things, and pointers to its own local variables.
        $library.table.$name.map(|function| unsafe { function($($argument),*) }).unwrap_or_default()
    }};
}

// SAFETY: `load` requires that the library keep the header's contract, which is the trait's.
unsafe impl Backend for Library {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> Result<Vec<Description>> {
        let mut count = 0;
        self.check("device_count", call!(self.device_count(&mut count)))?;
        let describe = |device| {
            let size = size_of::<hg_backend_device>();
            let mut out = hg_backend_device { size, name: ptr::null(), memory_bytes: 0 };
            self.check("describe", call!(self.describe(device, &mut out)))?;
            // SAFETY: the name is null or a string.
            Ok(Description::new(unsafe { text(out.name) }.unwrap_or_default(), out.memory_bytes))
        };
        (0..count).map(describe).collect()
    }

    fn allocate(&self, device: u32, bytes: usize) -> Result<u64> {
        let mut memory = 0;
        self.check_allocation("allocate", call!(self.allocate(device, bytes, &mut memory)), bytes)?;
        Ok(memory)
    }

    unsafe fn free(&self, device: u32, memory: u64) {
        call!(self.deallocate(device, memory))
    }

    unsafe fn upload(
        &self,
        queue: Queue,
        from: *const u8,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        let (Queue { device, stream }, Address { memory, offset }) = (queue, to);
        self.check("upload", call!(self.upload(device, stream, from.cast(), memory, offset, bytes)))
    }

    unsafe fn download(
        &self,
        queue: Queue,
        from: Address,
        to: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let (Queue { device, stream }, Address { memory, offset }) = (queue, from);
        let code = call!(self.download(device, stream, to.cast(), memory, offset, bytes));
        self.check("download", code)
    }

    fn supports(&self, _: u32, operation: Operation) -> bool {
        match operation {
            Operation::Gather => self.table.gather.is_some(),
            Operation::Write => self.table.write.is_some(),
            Operation::IndexAdd => self.table.index_add.is_some(),
            Operation::Pool => self.table.pool.is_some(),
            Operation::Step => self.table.step.is_some(),
            _ => false,
        }
    }

    fn map(&self, device: u32, table: &HostTensor) -> Result<u64> {
        let mut mapping = 0;
        self.check(
            "map",
            call!(self.map(device, &describe_table(table, &dtype_of(table)), &mut mapping)),
        )?;
        Ok(mapping)
    }

    unsafe fn unmap(&self, device: u32, mapping: u64) {
        call!(self.unmap(device, mapping))
    }

    unsafe fn gather(&self, Queue { device, stream }: Queue, batch: &Batch<'_>) -> Result<()> {
        self.check("gather", with_batch(batch, |batch| call!(self.gather(device, stream, batch))))
    }

    unsafe fn write(&self, Queue { device, stream }: Queue, batch: &Batch<'_>) -> Result<()> {
        self.check("write", with_batch(batch, |batch| call!(self.write(device, stream, batch))))
    }

    unsafe fn index_add(&self, Queue { device, stream }: Queue, batch: &Batch<'_>) -> Result<()> {
        self.check(
            "index_add",
            with_batch(batch, |batch| call!(self.index_add(device, stream, batch))),
        )
    }

    unsafe fn pool(
        &self,
        Queue { device, stream }: Queue,
        batch: &Batch<'_>,
        bags: &Bags,
    ) -> Result<()> {
        let bags = describe_bags(bags);
        self.check(
            "pool",
            with_batch(batch, |batch| call!(self.pool(device, stream, batch, &bags))),
        )
    }

    unsafe fn step(
        &self,
        queue: Queue,
        batch: &Batch<'_>,
        bags: &Bags,
        rule: &Rule<'_>,
    ) -> Result<()> {
        let (Queue { device, stream }, bags) = (queue, describe_bags(bags));
        let step = |batch: &_| {
            with_rule(rule, |rule| call!(self.step(device, stream, batch, &bags, rule)))
        };
        self.check("step", with_batch(batch, step))
    }

    fn allocate_pinned(&self, device: u32, bytes: usize) -> Result<Option<NonNull<u8>>> {
        let mut memory = ptr::null_mut();
        let code = call!(self.allocate_pinned(device, bytes, &mut memory));
        self.check_allocation("allocate_pinned", code, bytes)?;
        Ok(NonNull::new(memory.cast()))
    }

    unsafe fn free_pinned(&self, device: u32, memory: NonNull<u8>) {
        call!(self.deallocate_pinned(device, memory.as_ptr().cast()))
    }

    fn synchronize(&self, device: u32) -> Result<()> {
        self.check("synchronize", call!(self.synchronize(device)))
    }

    fn create_stream(&self, device: u32) -> Result<usize> {
        let mut stream = unused_stream();
        self.check("create_stream", call!(self.create_stream(device, &mut stream)))?;
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, Queue { device, stream }: Queue) {
        call!(self.destroy_stream(device, stream))
    }

    unsafe fn record(&self, Queue { device, stream }: Queue) -> Result<usize> {
        let mut event = 0;
        match self.table.record {
            Some(_) => self.check("record", call!(self.record(device, stream, &mut event)))?,
            None => self.synchronize(device)?,
        }
        Ok(event)
    }

    unsafe fn is_complete(&self, device: u32, event: usize) -> Result<bool> {
        let mut done = self.table.is_complete.is_none().into();
        self.check("is_complete", call!(self.is_complete(device, event, &mut done)))?;
        Ok(done != 0)
    }

    unsafe fn wait(&self, device: u32, event: usize) -> Result<()> {
        self.check("wait", call!(self.wait(device, event)))
    }

    unsafe fn release_event(&self, device: u32, event: usize) {
        call!(self.release_event(device, event))
    }

    unsafe fn run_after(&self, Queue { device, stream }: Queue, event: usize) -> Result<()> {
        match self.table.run_after {
            Some(_) => self.check("run_after", call!(self.run_after(device, stream, event))),
            None => self.check("wait", call!(self.wait(device, event))),
        }
    }
}
