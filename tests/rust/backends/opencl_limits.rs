//! OpenCL under `strict_layer.c`, which keeps to the specification and to nothing more.

use std::path::Path;
use std::process::Command;

use hostgather::{Device, GatherOptions, Route, Stream, UnifiedTensor};

use crate::support::{bad_id, byte_table, bytes_of, compile, on, opencl_devices, rows_of, skip};

const LAYERS: &str = "OPENCL_LAYERS";

fn gather_on_many_streams(device: Device) {
    let table = UnifiedTensor::new(byte_table(50, 700), device).unwrap();
    let direct = GatherOptions::new().route(Route::Direct).check(true);
    for id in 0..50 {
        let options = direct.clone().stream(&Stream::new(device).unwrap());
        let rows = table.gather_with(&on(device, &[id, 7]), &options).unwrap();
        assert!(bytes_of(&rows) == rows_of(table.host().unwrap(), &[id, 7]));
    }
    let ids: Vec<_> = (0..99).map(|position| if position == 41 { 50 } else { 0 }).collect();
    assert_eq!(bad_id(table.gather_with(&on(device, &ids), &direct)), (50, 41, 50));
}

#[test]
fn a_kernels_own_limit_is_kept_and_dropped_streams_are_released() {
    let Some(&device) = opencl_devices().first() else { return };
    if std::env::var_os(LAYERS).is_some() {
        return gather_on_many_streams(device);
    }
    if !Path::new("/usr/include/CL/cl_layer.h").exists() {
        return skip("needs OpenCL's headers");
    }
    // The loader reads its layers once, so this test runs again in a process of its own.
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(LAYERS, compile("tests/rust/backends/strict_layer.c", "strict", &[]))
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}");
    let (_, left) = printed.split_once("references to queues at exit: ").expect(&printed);
    assert!(left.trim().parse::<u32>().unwrap() < 10, "{printed}");
}
