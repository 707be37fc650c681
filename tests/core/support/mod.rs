//! What the tests share.

pub mod driver;
pub mod process;
pub mod sim;

use std::io::Write;
use std::sync::Mutex;

use hostgather::{Array, ArrayRef, DType, Device, Error, HostTensor, Layout};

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

/// Bytes in which neighbours and rows differ, and none is zero.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut block = vec![0; len.min(1_000_003)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    block.iter_mut().for_each(|byte| *byte = (*byte).max(1));
    let mut bytes = block.repeat(len.div_ceil(block.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// A borrowed table of bytes.
pub fn byte_table(rows: usize, row_bytes: usize) -> HostTensor {
    HostTensor::from_vec(pattern(rows * row_bytes, 7), &[rows, row_bytes]).unwrap()
}

/// A table whose row `i` is `[i; width]`.
pub fn counting_table(rows: u32, width: usize) -> HostTensor {
    let values = (0..rows).flat_map(|row| std::iter::repeat_n(row, width));
    HostTensor::from_vec(values.collect(), &[rows as usize, width]).unwrap()
}

/// What a gather of valid `ids` should give.
pub fn rows_of(table: &HostTensor, ids: &[usize]) -> Vec<u8> {
    ids.iter().flat_map(|&id| table.slice_rows(id..id + 1).unwrap().to_bytes()).collect()
}

pub fn on<'a>(device: Device, data: impl Into<ArrayRef<'a>>) -> Array {
    Array::copy_of(data, device).unwrap()
}

pub fn bytes_of(array: &Array) -> Vec<u8> {
    on(Device::CPU, array).as_bytes().unwrap().to_vec()
}

pub fn layout(shape: &[usize], dtype: DType) -> Layout {
    Layout::new(shape, dtype).unwrap()
}

/// The id, its position and the table's rows, from an error that must be about a bad id.
#[track_caller]
pub fn bad_id<T>(outcome: hostgather::Result<T>) -> (i128, usize, usize) {
    match outcome.map(drop) {
        Err(Error::IdOutOfRange { id, position, rows }) => (id, position, rows),
        other => panic!("expected a bad id, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: hostgather::Result<T>, words: &str) {
    let message = outcome.map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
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
