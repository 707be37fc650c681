//! The split route's use of the driver, and the default that measures, on the simulator's cost model.

use std::path::Path;

use hostgather::{
    Array, Bags, DType, Device, Error, GatherOptions, HostTensor, OpenOptions, Residency, Route,
    Stream, UnifiedTensor,
};

use super::GPU;
use crate::support::sim::{calls_during, counter, set, simulated};
use crate::support::{
    assert_refused, bad_id, byte_table, bytes_of, counting_table, driver, gpus, layout, on,
    rows_of, skip,
};

fn planned(plan: &str) -> GatherOptions {
    GatherOptions::new().device(GPU).plan(plan.parse().unwrap())
}

fn assert_split_without_waiting(host: HostTensor) {
    let ids: Vec<usize> = (0..400).map(|at| at * 271 % host.shape()[0]).collect();
    for gpu in gpus() {
        let table = UnifiedTensor::new(host.clone(), gpu).unwrap();
        let options = GatherOptions::new().device(gpu).route(Route::Split);
        let given = [on(Device::CPU, &ids), on(gpu, &ids)];
        let before = ["blocking_calls", "cuLaunchHostFunc"].map(counter);
        let results = given.each_ref().map(|ids| table.gather_with(ids, &options).unwrap());
        let after = ["blocking_calls", "cuLaunchHostFunc"].map(counter);
        assert_eq!(after, [before[0], before[1] + 2], "two pieces, for the ids on the GPU");
        results.iter().for_each(|rows| assert!(bytes_of(rows) == rows_of(&host, &ids)));
        let stats = table.stats().unwrap();
        assert_eq!((stats.rows, stats.cpu_rows, stats.link_bytes), (800, 400, 800 * 5732));
    }
}

#[test]
fn neither_mover_makes_the_caller_wait() {
    simulated("", || assert_split_without_waiting(byte_table(300, 5732)));
}

#[test]
fn coras_rows_are_split_on_both_gpus() {
    let Some(data) = std::env::var_os("HOSTGATHER_TEST_DATA") else {
        return skip("HOSTGATHER_TEST_DATA is not set");
    };
    simulated("", || {
        let options = OpenOptions::new().key("features").residency(Residency::Load);
        let cora = hostgather::open(Path::new(&data).join("cora/cora.npz"), &options).unwrap();
        assert_split_without_waiting(cora.host().unwrap().clone());
    });
}

#[test]
fn host_functions_go_round_their_slots_however_early_or_late_they_run() {
    for settings in ["eager_callbacks=0", "eager_callbacks=1"] {
        simulated(settings, || {
            let table = UnifiedTensor::from(byte_table(50, 100_000));
            let batches = [1, 3].map(|step| (0..260).map(|at| at * step % 50).collect::<Vec<_>>());
            let given = batches.each_ref().map(|ids| on(GPU, ids));
            let results = given
                .each_ref()
                .map(|ids| table.gather_with(ids, &planned("cpu_share=1")).unwrap());
            assert_eq!(["cuLaunchHostFunc", "cuLaunchKernel", "syncs"].map(counter), [8, 0, 0]);
            for (rows, ids) in results.iter().zip(&batches) {
                assert!(bytes_of(rows) == rows_of(table.host().unwrap(), ids));
            }
        });
    }
}

#[test]
fn the_cpu_takes_only_misses_and_sends_rows_as_stored_or_only_their_sums() {
    simulated("", || {
        let table =
            UnifiedTensor::new(HostTensor::zeros(&[1000, 32], DType::F16).unwrap(), GPU).unwrap();
        let all = planned("cpu_share=1").dtype(DType::F32);
        for place in [Device::CPU, GPU] {
            let counts = |result: hostgather::Result<Array>| {
                let (sectors, _rows) = (counter("host_sectors"), result.unwrap());
                let stats = table.reset_stats().unwrap();
                assert_eq!(counter("host_sectors"), sectors, "no kernel reads the table");
                (stats.rows, stats.cache_hits, stats.cpu_rows, stats.link_bytes)
            };
            let (ids, offsets) = (on(place, &(0..1000).collect::<Vec<_>>()), on(place, &[0, 400]));
            table.cache(GPU, 0, None).unwrap();
            assert_eq!(counts(table.gather_with(&ids, &all)), (1000, 0, 1000, 64_000));
            let sums = table.gather_pooled(&Bags::new(&ids).offsets(&offsets), &all);
            assert_eq!(counts(sums), (1000, 0, 1000, 2 * 128));
            assert_eq!(table.cache(GPU, 800 * 64 + 256, None).unwrap(), 800);
            assert_eq!(counts(table.gather_with(&ids, &all)), (1000, 800, 200, 200 * 64));
        }
    });
}

#[test]
fn misses_beyond_the_room_that_was_kept_for_them_are_read_in_place() {
    simulated("", || {
        let table = UnifiedTensor::new(counting_table(1000, 1), GPU).unwrap();
        table.cache(GPU, 400, None).unwrap();
        table.gather_with(&[0], &planned("cpu_share=1")).unwrap();
        let ids: Vec<u32> = (500..1000).collect();
        for cpu_rows in [256, 500] {
            let rows = table.gather_with(&on(GPU, &ids), &planned("cpu_share=1")).unwrap();
            assert_eq!(rows.to_vec::<u32>().unwrap(), ids);
            assert_eq!(table.reset_stats().unwrap().cpu_rows, cpu_rows);
        }
    });
}

#[test]
fn what_a_host_function_finds_wrong_gives_zeros_and_is_raised_once_on_its_stream() {
    for gpu in gpus().into_iter().take(1) {
        let table =
            UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 4., 8.], &[4, 1]).unwrap());
        let other = GatherOptions::new().stream(&Stream::new(gpu).unwrap()).check(true);
        let (half, good) = (planned("cpu_share=0.5"), on(gpu, &[3]));
        let rows = table.gather_with(&on(gpu, &[0, 1, 4, 2]), &half).unwrap();
        assert_eq!(rows.to_vec::<f32>().unwrap(), [1., 2., 0., 4.]);
        table.gather_with(&good, &other).unwrap();
        assert_eq!(bad_id(table.gather(&good)), (4, 2, 4));
        table.synchronize().unwrap();

        // These leave other values than zeros in each slot of pinned memory.
        (0..8).for_each(|_| drop(table.gather_with(&on(gpu, &[3; 6]), &half).unwrap()));
        let (ids, offsets) = (on(gpu, &[0, 1, 2, 3, 3, 3]), on(gpu, &[0, 1, 2, 3, 9, 5]));
        let sums = table.gather_pooled(&Bags::new(&ids).offsets(&offsets), &half).unwrap();
        assert_eq!(sums.to_vec::<f32>().unwrap(), [1., 2., 4., 0., 0., 8.]);
        assert!(matches!(table.synchronize(), Err(Error::BadOffset { index: 4, .. })));

        table.gather_with(&on(gpu, &[0, 5]), &half).unwrap();
        assert_eq!(bad_id(table.close()), (5, 1, 4));
    }
}

#[test]
fn a_file_that_is_truncated_under_a_host_function_is_an_error_and_not_a_signal() {
    simulated("profile=pcie-readonly", || {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 20).unwrap();
        let rows = layout(&[1024, 1024], DType::U8);
        let host = HostTensor::map_file(file.try_clone().unwrap(), 0, rows, false).unwrap();
        let (table, ids) = (UnifiedTensor::new(host, GPU).unwrap(), on(GPU, &[1000]));
        table.gather_with(&ids, &planned("cpu_share=1")).unwrap();
        file.set_len(0).unwrap();
        assert_refused(table.synchronize(), "truncated");
        assert_refused(table.gather_with(&[1000], &planned("cpu_share=1")), "truncated");
        assert_refused(table.gather(&ids), "truncated");
    });
}

#[test]
fn a_write_waits_for_the_host_functions_that_read_its_table() {
    simulated("eager_callbacks=0", || {
        let table = UnifiedTensor::new(counting_table(9, 1), GPU).unwrap();
        let rows = table.gather_with(&on(GPU, &[8, 2]), &planned("cpu_share=1")).unwrap();
        table.write(&[8, 2], &[0u32; 2]).unwrap();
        assert_eq!(rows.to_vec::<u32>().unwrap(), [8, 2]);
    });
}

#[test]
fn a_captured_graph_stays_direct() {
    simulated("check_leaks=0", || {
        driver::make_current(GPU);
        let (table, stream) =
            (UnifiedTensor::new(counting_table(9, 1), GPU).unwrap(), Stream::new(GPU).unwrap());
        let (ids, mut out) = (on(GPU, &[8, 2]), on(GPU, &[0u32; 2]));
        Stream::default_of(GPU).synchronize().unwrap();
        let options = planned("cpu_share=1").route(Route::Split).stream(&stream);
        let graph = driver::Graph::capture(&stream, || {
            table.gather_into(&ids, &mut out, &options).unwrap()
        });
        // SAFETY: the table and both arrays outlive the wait.
        unsafe { graph.launch(&stream) };
        stream.synchronize().unwrap();
        assert_eq!((out.to_vec::<u32>().unwrap(), counter("cuLaunchHostFunc")), (vec![8, 2], 0));
        table.close().unwrap();
    });
}

#[test]
fn without_memory_for_the_cpus_side_the_kernel_takes_every_row() {
    simulated("", || {
        let (table, ids) =
            (UnifiedTensor::new(counting_table(9, 1), GPU).unwrap(), on(GPU, &[8, 2]));
        set("fail=cuMemHostAlloc:0:2");
        let rows = table.gather_with(&ids, &planned("cpu_share=1")).unwrap();
        assert_eq!(
            (rows.to_vec::<u32>().unwrap(), table.stats().unwrap().cpu_rows),
            (vec![8, 2], 0)
        );
    });
}

/// The smallest table and batch that are measured. The settings scale the H100 down to them, so that
/// a row costs the kernel about 30 ns.
struct Job {
    table: UnifiedTensor,
    random: fastrand::Rng,
}

const SMALL_REACH: &str = "reach_bytes=2097152,launch_ns=100,callback_ns=1000";

impl Job {
    fn new(rows: usize) -> Self {
        let table = UnifiedTensor::new(HostTensor::zeros(&[rows, 64], DType::U8).unwrap(), GPU);
        Self { table: table.unwrap(), random: fastrand::Rng::with_seed(0) }
    }

    fn ids(&mut self, count: usize, place: Device) -> Array {
        on(place, &(0..count).map(|_| self.random.usize(..self.table.len())).collect::<Vec<_>>())
    }

    /// Returns the share of the rows that the CPU read.
    fn run(&mut self, calls: usize, place: Device) -> f64 {
        for _ in 0..calls {
            let (ids, waits) = (self.ids(4096, place), counter("blocking_calls"));
            self.table.gather_with(&ids, &GatherOptions::new().device(GPU)).unwrap();
            assert_eq!(counter("blocking_calls"), waits);
            Stream::default_of(GPU).synchronize().unwrap();
        }
        self.table.reset_stats().unwrap().cpu_rows as f64 / (4096 * calls) as f64
    }

    fn plan(&self) -> String {
        self.table.plan(GPU).to_string()
    }
}

#[test]
fn the_default_gives_the_cpu_a_share_of_host_ids_while_that_is_a_clear_gain() {
    simulated(SMALL_REACH, || {
        let mut job = Job::new(4 << 20);
        job.run(16, Device::CPU);
        assert!(
            job.run(4, Device::CPU) > 0.8 && job.plan().starts_with("route=split,cpu_share=0."),
            "{}",
            job.plan()
        );
        assert_eq!(counter("cuLaunchHostFunc"), 0);

        // A write that has yet to run would make the caller wait.
        job.table.write(&on(GPU, &[0]), &on(GPU, &[0u8; 64])).unwrap();
        assert_eq!(job.run(1, Device::CPU), 0.0);

        set("fill_gbps=0.25");
        job.run(24, Device::CPU);
        assert!(
            job.run(4, Device::CPU) == 0.0 && job.plan().starts_with("route=direct"),
            "{}",
            job.plan()
        );
    });
}

#[test]
fn ids_on_the_device_are_ordered_by_measurement_but_split_only_when_asked() {
    simulated(SMALL_REACH, || {
        let mut job = Job::new(4 << 20);
        assert_eq!((job.run(7, GPU), job.plan().as_str()), (0.0, "order=on"));
        set("miss_ns=0,launch_ns=4000");
        job.table.set_plan(GPU, "auto".parse().unwrap()).unwrap();
        assert_eq!((job.run(7, GPU), job.plan().as_str()), (0.0, "order=off"));
        assert_eq!(counter("cuLaunchHostFunc"), 0);

        set("miss_ns=30,launch_ns=100");
        let (ids, options) =
            (job.ids(1000, GPU), GatherOptions::new().plan("sms=4,loads=4".parse().unwrap()));
        let tuned = job.table.tune(&ids, &options).unwrap().plan;
        job.table.reset_stats().unwrap();
        assert!(job.run(1, GPU) > 0.7 && job.table.plan(GPU) == tuned, "{tuned}");
    });
}

#[test]
fn small_batches_and_small_tables_pay_nothing() {
    simulated(SMALL_REACH, || {
        for (rows, count) in [(4 << 20, 4095), ((4 << 20) - 1, 4096)] {
            let mut job = Job::new(rows);
            let ids = job.ids(count, Device::CPU);
            let calls = calls_during(|| drop(job.table.gather_with(&ids, &planned("auto"))));
            assert_eq!((calls.by_name["cuLaunchKernel"], calls.by_name["cuEventRecord"]), (1, 2));
            assert_eq!(job.plan(), "auto");
        }
    });
}

#[test]
fn the_simulators_times_are_near_the_h100s() {
    // A 64 GiB table, scaled down with the translation cache, and one within its reach. The H100
    // moved rows of 512 bytes from those at 13.8 and 48.0 GB/s.
    for (reach, measured) in [(2 << 20, 13.8), (512 << 20, 48.0)] {
        simulated(&format!("reach_bytes={reach},launch_ns=40"), || {
            let table = UnifiedTensor::from(HostTensor::zeros(&[1 << 19, 512], DType::U8).unwrap());
            let mut random = fastrand::Rng::with_seed(0);
            let ids: Vec<_> = (0..1000).map(|_| random.usize(..table.len())).collect();
            let tuning =
                table.tune(&on(GPU, &ids), &planned("route=direct,order=off,sms=4,loads=4"));
            let modelled = 512_000.0 / tuning.unwrap().trials[0].1.as_nanos() as f64;
            assert!((modelled / measured - 1.0).abs() < 0.3, "{modelled} for {measured}");
        });
    }
}
