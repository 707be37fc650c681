//! Steering the simulated driver. docs/simulator.md lists its settings and counters.

use std::ffi::{CString, c_char};

use super::driver::symbol;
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
