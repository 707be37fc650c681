//! The driver's state, and the gate that every entry point passes through.
//!
//! One lock guards everything. Queued work runs under it, on the thread whose wait forced it.

mod capture;
mod clock;
mod context;
mod copy;
mod event;
mod maps;
mod memory;
mod module;
mod pins;
mod queue;
mod races;
mod stream;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::codes::*;
use crate::control::count_call;
use crate::misuse;
use crate::ptx::Traffic;
use crate::settings::{MAX_DEVICES, Settings};

/// An opaque pointer to the caller. Never reused, so a stale one is always noticed.
type Handle = usize;
/// A result parameter, which the caller may have left null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

#[derive(Default)]
pub struct Driver {
    pub settings: Settings,
    pub traffic: Traffic,
    clock: clock::Clock,
    initialised: bool,
    handles_issued: usize,
    contexts: [context::Context; MAX_DEVICES],
    threads: BTreeMap<u64, context::Thread>,
    memory: memory::Memory,
    streams: BTreeMap<Handle, stream::Stream>,
    events: BTreeMap<Handle, event::Event>,
    modules: BTreeMap<Handle, module::Module>,
    captures: BTreeMap<Handle, capture::Capture>,
    graphs: BTreeMap<Handle, capture::Graph>,
    syncs: u64,
    injected: u64,
    last_grid_blocks: u64,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
    let mut driver = Driver::default();
    driver.settings.apply(&std::env::var("CUDA_SIM").unwrap_or_default());
    Mutex::new(driver)
});

/// The process that called `cuInit`, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

// No destructors here: callers reach the driver from their own thread-local destructors.
thread_local! {
    static THREAD: Cell<u64> = const { Cell::new(0) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if THREAD.get() == 0 {
        THREAD.set(NEXT.fetch_add(1, Relaxed));
    }
    THREAD.get()
}

pub fn in_forked_child() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner != std::process::id()
}

pub fn lock() -> MutexGuard<'static, Driver> {
    if IN_CALLBACK.get() {
        misuse(format_args!("a host callback called the driver"));
    }
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs an entry point that works before `cuInit` and after shutdown.
fn call_any_time(entry: &str, body: impl FnOnce(&mut Driver) -> Result) -> Code {
    count_call(entry);
    if in_forked_child() {
        return NOT_INITIALIZED;
    }
    let mut driver = lock();
    if let Some(code) = driver.settings.due_failure(entry) {
        driver.injected += 1;
        return code;
    }
    body(&mut driver).err().unwrap_or(0)
}

/// Runs an entry point that needs an initialised driver.
fn call(entry: &str, body: impl FnOnce(&mut Driver) -> Result) -> Code {
    call_any_time(entry, |driver| {
        require(!driver.settings.shutdown, DEINITIALIZED)?;
        require(driver.initialised, NOT_INITIALIZED)?;
        body(driver)
    })
}

/// Runs an entry point that needs a healthy current context, and passes it that context's device.
fn call_in_context(entry: &str, body: impl FnOnce(&mut Driver, usize) -> Result) -> Code {
    call(entry, |driver| {
        let device = driver.current_device()?;
        driver.health(device)?;
        body(driver, device)
    })
}

impl Driver {
    fn new_handle(&mut self) -> Handle {
        self.handles_issued += 1;
        0x5100_0000_0000 + 16 * self.handles_issued
    }

    pub fn counter(&mut self, name: &str) -> Option<u64> {
        use memory::Kind;
        Some(match name {
            "syncs" => self.syncs,
            "injected" => self.injected,
            "last_grid_blocks" => self.last_grid_blocks,
            "warp_instructions" => self.traffic.instructions,
            "host_lines" => self.traffic.lines,
            "host_sectors" => self.traffic.sectors,
            "registrations" => self.memory.of_kind(Kind::Registered).count() as u64,
            "registered_bytes" => self.memory.bytes(Kind::Registered),
            "device_bytes" => self.memory.bytes(Kind::Device),
            "host_alloc_bytes" => self.memory.bytes(Kind::HostAlloc),
            "events" => self.events.len() as u64,
            "streams" => {
                self.streams.values().filter(|s| matches!(s.role, stream::Role::Created(_))).count()
                    as u64
            }
            "context_depth" => self.thread().contexts.len() as u64,
            "pending" => self.streams.values().map(|s| s.queue.len() as u64).sum(),
            _ => return None,
        })
    }
}

extern "C" fn check_leaks_at_exit() {
    if in_forked_child() {
        return;
    }
    let driver = lock();
    // After a shutdown or a fault the caller has no way to release anything.
    let stuck = driver.settings.shutdown || (0..MAX_DEVICES).any(|d| driver.health(d).is_err());
    if driver.settings.check_leaks && !stuck {
        let leaks: Vec<_> = driver.memory.blocks().map(ToString::to_string).collect();
        if !leaks.is_empty() {
            misuse(format_args!("leaked at exit: {}", leaks.join("; ")));
        }
    }
}
