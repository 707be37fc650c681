//! What the tests share.

pub mod driver;
pub mod process;
pub mod sim;

use std::io::Write;
use std::sync::Mutex;

use hostgather::Device;
pub use hostgather_conformance::support::*;

/// Says that the running test was skipped, past the harness's capture.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

pub fn gpus() -> Vec<Device> {
    let devices = hostgather::devices().into_iter().map(|info| info.device);
    let gpus: Vec<_> = devices.filter(|device| device.backend() == "cuda").collect();
    if gpus.is_empty() {
        assert!(
            std::env::var_os("HOSTGATHER_REQUIRE_GPU").is_none(),
            "no GPU, but one is required"
        );
        skip("no GPU for the part that needs one");
    }
    gpus
}

/// Collects the library's warnings from now on. For a test that has its process to itself.
pub fn watch_warnings() -> &'static Mutex<Vec<String>> {
    struct Collector(Mutex<Vec<String>>);
    static COLLECTOR: Collector = Collector(Mutex::new(Vec::new()));

    impl log::Log for Collector {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }

    log::set_logger(&COLLECTOR).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    &COLLECTOR.0
}
