//! The command, with OpenCL and with a loaded back end. Each run is a process of its own.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{EXAMPLE, compile, opencl_devices, skip};

fn hostgather(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hostgather"));
    command.args(arguments).arg("--backend").arg(&*EXAMPLE);
    command
}

/// Standard output, then standard error.
fn printed(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}", printed[1]);
    printed
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&printed(command.arg("--json"))[0]).unwrap()
}

/// Gathers two rows of a file of zeros, in rows of 64 bytes.
fn gather_zeros(file: &tempfile::NamedTempFile, device: &str) -> Command {
    let mut command = hostgather(&["gather", "--dtype", "u8", "--shape", "-1,64", "--ids", "0,-1"]);
    command.args(["--device", device, "--residency", "map"]).arg(file.path());
    command
}

fn zeros(bytes: u64) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(bytes).unwrap();
    file
}

#[test]
fn coras_rows_come_out_of_every_back_end() {
    let Some(data) = std::env::var_os("HOSTGATHER_TEST_DATA") else {
        return skip("HOSTGATHER_TEST_DATA is not set");
    };
    // The columns that NumPy finds are not zero.
    let expected = include_str!("../../c/cora.txt");
    for device in opencl_devices().iter().map(ToString::to_string).chain(["example:1".into()]) {
        let arguments = ["gather", "--key", "features", "--ids", "0,2707,5", "--device", &device];
        let report = report(hostgather(&arguments).arg(Path::new(&data).join("cora/cora.npz")));
        assert_eq!((&report["device"], &report["route"]), (&json!(device), &json!("direct")));
        for (position, line) in expected.lines().enumerate() {
            let mut row = vec![0.0; 1433];
            line.split(' ').skip(1).for_each(|column| row[column.parse::<usize>().unwrap()] = 1.0);
            let found =
                report["rows"][position].as_array().unwrap().iter().map(|x| x.as_f64().unwrap());
            assert!(found.eq(row), "{device}");
        }
    }
}

#[test]
fn doctor_lists_the_operations_of_each_device() {
    let report = report(&mut hostgather(&["doctor"]));
    let devices = report["devices"].as_array().unwrap();
    for name in opencl_devices().iter().map(ToString::to_string).chain(["example:0".into()]) {
        let device = devices.iter().find(|device| device["device"] == name).unwrap();
        assert_eq!(device["operations"], json!(["gather"]));
    }
    let [text, _] = printed(&mut hostgather(&["doctor"]));
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains("operations gather convert order cache write index_add"), "{text}");
    assert!(words.contains("example:1 yes by CPU no no by CPU by CPU"), "{text}");
}

#[test]
fn without_an_opencl_device_the_error_says_what_to_do() {
    let (file, nowhere) = (zeros(64), tempfile::tempdir().unwrap());
    let output =
        gather_zeros(&file, "opencl").env("OCL_ICD_VENDORS", nowhere.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("install the device's OpenCL runtime")
    );
}

/// A runtime that copies tables, if there is a runtime and its loader takes layers.
fn copying_layer(name: &str) -> Option<std::path::PathBuf> {
    if opencl_devices().is_empty() || !Path::new("/usr/include/CL/cl_layer.h").exists() {
        skip("needs OpenCL and its headers");
        return None;
    }
    Some(compile("tests/rust/backends/copying_layer.c", name, &[]))
}

#[test]
fn a_runtime_that_would_copy_the_table_is_staged_to() {
    let Some(layer) = copying_layer("copying") else { return };
    let [rows, warnings] = printed(gather_zeros(&zeros(640), "opencl").env("OPENCL_LAYERS", layer));
    assert!(rows.contains("by the staged route"), "{rows}");
    assert!(warnings.contains("would work on a copy of the table"), "{warnings}");
}

#[test]
#[expect(clippy::zombie_processes, reason = "wait4 waits, and gives the peak as well")]
fn opencl_takes_no_memory_for_the_table() {
    let Some(device) = opencl_devices().last().map(ToString::to_string) else { return };
    let peak_mib = |bytes| {
        let file = zeros(bytes);
        assert_eq!(report(&mut gather_zeros(&file, &device))["route"], "direct");
        // Measured on a second run, which finds the kernels compiled.
        let child = gather_zeros(&file, &device).stdout(Stdio::null()).spawn().unwrap();
        // SAFETY: zeros are a valid `rusage`, the pointers are valid, and the child is ours.
        unsafe {
            let (mut status, mut usage) = (1, std::mem::zeroed());
            assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0 && status == 0);
            usage.ru_maxrss >> 10
        }
    };
    let (small, large) = (peak_mib(1 << 20), peak_mib(4 << 30));
    println!("peak memory: {small} MiB with a table of 1 MiB, {large} MiB with one of 4 GiB");
    assert!(large < small + 200, "{small} MiB, then {large} MiB");
}
