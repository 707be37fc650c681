//! The CPU route beside Arrow's `take`, with memcpy as the ceiling.
//!
//! A 4 GiB table and 200,000 random ids, at six real row widths. Arrow reads the very same memory,
//! so it has the benefit of the huge pages too. After criterion's own output comes a table of
//! ratios, from the same timings. As a test (`cargo test --benches`) it checks a small table.

use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::cast::AsArray;
use arrow_array::{FixedSizeBinaryArray, UInt64Array};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use hostgather::{Array, DType, Device, HostTensor, Layout, Numa, UnifiedTensor};

const WIDTHS: [usize; 6] = [64, 400, 512, 1536, 2408, 4096];
/// Batches take turns, so that no run finds its rows in a cache.
const BATCHES: usize = 16;

fn main() {
    let measuring = std::env::args().any(|argument| argument == "--bench");
    let (table_bytes, batch) = if measuring { (4 << 30, 200_000) } else { (16 << 20, 2000) };
    let storage = HostTensor::build(&[table_bytes], DType::U8, Numa::default(), |bytes| {
        fastrand::Rng::with_seed(1).fill(bytes);
        Ok(())
    });
    let storage = storage.unwrap();
    let start = NonNull::new(storage.as_ptr()).unwrap();
    let owner = Arc::new(std::panic::AssertUnwindSafe(storage.clone()));
    // SAFETY: the buffer holds a clone of the table, and nothing writes to it from here on.
    let bytes = unsafe { arrow_buffer::Buffer::from_custom_allocation(start, table_bytes, owner) };

    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let medians = WIDTHS.map(|width| measure_width(&mut criterion, &storage, &bytes, width, batch));
    criterion.final_summary();
    if measuring {
        print_ratios(&medians, batch);
    }
}

/// The median seconds of hostgather, Arrow and memcpy; `None` for any that a filter left out.
fn measure_width(
    criterion: &mut Criterion,
    storage: &HostTensor,
    bytes: &arrow_buffer::Buffer,
    width: usize,
    batch: usize,
) -> [Option<f64>; 3] {
    let rows = bytes.len() / width;
    let ours = UnifiedTensor::from(
        storage.view(0, Layout::new(&[rows, width], DType::U8).unwrap()).unwrap(),
    );
    let theirs =
        FixedSizeBinaryArray::new(width as i32, bytes.slice_with_length(0, rows * width), None);
    let mut random = fastrand::Rng::with_seed(2);
    let ids: Vec<UInt64Array> =
        (0..BATCHES).map(|_| (0..batch).map(|_| random.u64(..rows as u64)).collect()).collect();

    let gather = |run: usize| ours.gather(&ids[run % BATCHES].values()[..]).unwrap();
    let take = |run: usize| arrow_select::take::take(&theirs, &ids[run % BATCHES], None).unwrap();
    assert!(gather(0).as_bytes().unwrap() == take(0).as_fixed_size_binary().value_data());
    let mut target = Array::empty(&[batch * width], DType::U8, Device::CPU).unwrap();
    let sources: Vec<_> = bytes.chunks_exact(batch * width).collect();

    let mut group = criterion.benchmark_group("gather");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes((batch * width) as u64));
    let mut measure = |name: &str, run: &mut dyn FnMut(usize)| {
        let mut times = Vec::new();
        group.bench_function(BenchmarkId::new(name, width), |bencher| {
            bencher.iter(|| {
                let began = Instant::now();
                run(times.len());
                times.push(began.elapsed());
            })
        });
        times.sort();
        times.get(times.len() / 2).map(Duration::as_secs_f64)
    };
    [
        measure("hostgather", &mut |run| drop(black_box(gather(run)))),
        measure("arrow take", &mut |run| drop(black_box(take(run)))),
        measure("memcpy", &mut |run| {
            memcpy(sources[run % sources.len()], target.as_bytes_mut().unwrap())
        }),
    ]
}

/// On every core, as the gather is.
fn memcpy(source: &[u8], target: &mut [u8]) {
    let share = source.len().div_ceil(std::thread::available_parallelism().unwrap().get());
    std::thread::scope(|scope| {
        let mut parts = source.chunks(share).zip(target.chunks_mut(share));
        let (source, target) = parts.next().unwrap();
        parts.for_each(|(source, target)| drop(scope.spawn(|| target.copy_from_slice(source))));
        target.copy_from_slice(source);
    });
}

fn print_ratios(medians: &[[Option<f64>; 3]], batch: usize) {
    println!(
        "\n| Row bytes | hostgather GB/s | Arrow GB/s | memcpy GB/s | Times Arrow | Of memcpy |\n|---|---|---|---|---|---|"
    );
    let mut ratios = Vec::new();
    for (width, medians) in WIDTHS.iter().zip(medians) {
        if let [Some(ours), Some(arrow), Some(memcpy)] =
            medians.map(|seconds| Some((batch * width) as f64 / seconds? / 1e9))
        {
            println!(
                "| {width} | {ours:.1} | {arrow:.1} | {memcpy:.1} | {:.2} | {:.0}% |",
                ours / arrow,
                100.0 * ours / memcpy
            );
            ratios.push(ours / arrow);
        }
    }
    let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    println!("Geometric mean: {mean:.2} times Arrow's take");
}
