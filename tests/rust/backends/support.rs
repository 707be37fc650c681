//! What the tests share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use hostgather::Device;
pub use hostgather_conformance::support::*;

/// Says that the running test was skipped, past the harness's capture.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

pub fn devices_of(backend: &str) -> Vec<Device> {
    let devices = hostgather::devices().into_iter().map(|info| info.device);
    devices.filter(|device| device.backend() == backend).collect()
}

pub fn opencl_devices() -> Vec<Device> {
    let devices = devices_of("opencl");
    if devices.is_empty() {
        let required = std::env::var_os("HOSTGATHER_REQUIRE_OPENCL").is_some();
        assert!(!required, "no OpenCL device, but one is required");
        skip("no OpenCL runtime for the part that needs one");
    }
    devices
}

/// Builds a C file of the project as the shared library `name`.
pub fn compile(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lib{name}.so"));
    let status = Command::new("cc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c99", "-O2", "-shared", "-fPIC", "-Iffi/c/include", source, "-o"])
        .arg(&library)
        .args(flags)
        .status();
    assert!(status.unwrap().success(), "{source} did not compile");
    library
}

pub static EXAMPLE: LazyLock<PathBuf> =
    LazyLock::new(|| compile("examples/backend/example.c", "example", &[]));
