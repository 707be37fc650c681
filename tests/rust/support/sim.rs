//! Steering the simulated driver. docs/testing.md lists its settings and counters.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use hostgather::Device;

use super::driver::{make_current, symbol};
use super::process::isolated;

/// Runs `body` in a process of its own on the simulator, which then checks for leaks.
pub fn simulated(settings: &str, body: impl FnOnce()) {
    if symbol("cudaSimSet").is_none() {
        return super::skip("needs the simulated driver");
    }
    let leaks = format!("detect_leaks={}", u8::from(!settings.contains("check_leaks=0")));
    let settings = format!("check_leaks=1,{settings}");
    isolated(&[("CUDA_SIM", settings.trim_end_matches(',')), ("LSAN_OPTIONS", &leaks)], body);
}

fn call(name: &str, text: &str) -> u64 {
    let text = CString::new(text).unwrap();
    // SAFETY: both control functions take a string and return an integer.
    let function: extern "C" fn(*const c_char) -> u64 =
        unsafe { std::mem::transmute(symbol(name).unwrap()) };
    function(text.as_ptr())
}

pub fn set(settings: &str) {
    assert_eq!(call("cudaSimSet", settings) as u32, 0);
}

pub fn counter(name: &str) -> u64 {
    call("cudaSimCounter", name)
}

/// The driver calls attempted so far, or `None` on a real driver.
pub fn calls() -> Option<u64> {
    symbol("cudaSimCounter").map(|_| counter("calls"))
}

/// How often each function of the driver was called. Those that were not are left out.
#[derive(Debug)]
pub struct Calls {
    pub by_name: BTreeMap<&'static str, u64>,
}

impl Calls {
    pub fn total(&self) -> u64 {
        self.by_name.values().sum()
    }
}

/// The driver calls that any thread makes while `body` runs.
pub fn calls_during(body: impl FnOnce()) -> Calls {
    // SAFETY: this is the function's signature.
    let entry_point: extern "C" fn(usize) -> *const c_char =
        unsafe { std::mem::transmute(symbol("cudaSimEntryPoint").unwrap()) };
    let names = (0..).map(|index| entry_point(index)).take_while(|name| !name.is_null());
    // SAFETY: each name is a C string that the simulator keeps for good.
    let names = names.map(|name| unsafe { CStr::from_ptr(name) }.to_str().unwrap());
    let before: Vec<_> = names.map(|name| (name, counter(name))).collect();
    body();
    let made = before.into_iter().map(|(name, before)| (name, counter(name) - before));
    Calls { by_name: made.filter(|&(_, count)| count > 0).collect() }
}

/// One line of host memory that one warp's load touched.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct HostRead {
    pub line: usize,
    pub sectors: usize,
    pub width: usize,
}

pub fn take_trace() -> Vec<HostRead> {
    let mut reads = vec![HostRead::default(); 1 << 14];
    // SAFETY: this is the function's signature, and the capacity is the vector's.
    let count = unsafe {
        let take: extern "C" fn(*mut HostRead, usize) -> usize =
            std::mem::transmute(symbol("cudaSimTakeTrace").unwrap());
        take(reads.as_mut_ptr(), reads.len())
    };
    assert!(count < reads.len());
    reads.truncate(count);
    reads
}

#[test]
fn calls_are_counted_by_name_and_an_entry_point_can_be_hidden() {
    simulated("hide=cuCtxRecordEvent", || {
        let calls = calls_during(|| (0..2).for_each(|_| _ = make_current(Device::cuda(0))));
        assert_eq!((calls.by_name["cuInit"], calls.by_name.len(), calls.total()), (2, 3, 6));
        assert!(symbol("cuCtxRecordEvent").is_none() && symbol("cuEventRecord").is_some());
    });
}
