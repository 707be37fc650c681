//! Moving fewer bytes: ordering, the cache, narrow rows and tuning, as the simulator counts them.

use hostgather::{
    DType, Encoding, FeatureStore, GatherOptions, HostTensor, OpenOptions, Operation, Residency,
    Route, UnifiedTensor, WriteOptions,
};

use super::{GPU, assert_gathers, mapping};
use crate::support::sim::{counter, set, simulated, take_trace};
use crate::support::{assert_refused, bytes_of, counting_table, gpus, on, rows_of, watch_warnings};

/// The bytes that `work` has kernels read from the host.
fn modelled_bytes(
    table: &UnifiedTensor,
    work: impl FnOnce() -> hostgather::Result<hostgather::Array>,
) -> u64 {
    table.synchronize().unwrap();
    let before = counter("host_sectors");
    work().unwrap();
    table.synchronize().unwrap();
    32 * (counter("host_sectors") - before)
}

fn zeros(rows: usize, elements: usize, dtype: DType) -> UnifiedTensor {
    UnifiedTensor::new(HostTensor::zeros(&[rows, elements], dtype).unwrap(), GPU).unwrap()
}

fn planned(plan: &str) -> GatherOptions {
    GatherOptions::new().plan(plan.parse().unwrap())
}

#[test]
fn an_ordered_gather_reads_each_row_once_and_nearly_in_address_order() {
    simulated("", || {
        let table = zeros(100_000, 32, DType::F32);
        let mut random = fastrand::Rng::with_seed(1);
        let distinct = random.choose_multiple(0..100_000, 2000);
        let mut ids = distinct.repeat(3);
        random.shuffle(&mut ids);
        let ids = on(GPU, &ids);
        set("trace=1");
        let options = planned("order=on,sms=1,threads=32");
        assert_eq!(modelled_bytes(&table, || table.gather_with(&ids, &options)), 2000 * 128);
        let lines: Vec<_> = take_trace().iter().map(|read| read.line).collect();
        assert!(
            lines.windows(2).all(|pair| pair[1] + (256 + 1) * 128 > pair[0]),
            "no step back is longer than a bucket"
        );
        let stats = table.stats().unwrap();
        assert_eq!((stats.rows, stats.merged_rows, stats.link_bytes), (6000, 4000, 2000 * 128));
    });
}

#[test]
fn a_small_batch_is_one_launch_and_nothing_on_the_direct_route_waits() {
    simulated("", || {
        let (table, ids) = (zeros(1000, 16, DType::F32), on(GPU, &[5, 900, 5]));
        let values = on(GPU, &[1f32; 48]);
        table.cache(GPU, 4000, None).unwrap();
        let launches = counter("cuLaunchKernel");
        table.gather(&ids).unwrap();
        assert_eq!(counter("cuLaunchKernel"), launches + 1);

        let everything = || {
            table.write(&ids, &values).unwrap();
            table.index_add(&[1, 2, 1], &values).unwrap();
            table.gather_with(&ids, &planned("order=on").dtype(DType::F16)).unwrap();
        };
        everything();
        table.synchronize().unwrap();
        let before = ["syncs", "allocations"].map(counter);
        everything();
        assert_eq!(["syncs", "allocations"].map(counter), before);
    });
}

#[test]
fn a_store_orders_a_batch_once_for_all_its_tables() {
    simulated("", || {
        let folder = tempfile::tempdir().unwrap();
        let tables = [counting_table(50, 1), counting_table(50, 30), counting_table(9, 2)];
        let mut store =
            FeatureStore::create(folder.path().join("store"), &OpenOptions::new()).unwrap();
        ["y", "x", "short"]
            .iter()
            .zip(&tables)
            .for_each(|(name, table)| store.insert(name, table).unwrap());
        let options = OpenOptions::new().device(GPU).residency(Residency::Load);
        let store = FeatureStore::open(folder.path().join("store"), &options).unwrap();
        store.get("x").unwrap().cache(GPU, 1000, None).unwrap();

        let launches = counter("cuLaunchKernel");
        let rows = store
            .gather_with(&[8, 2, 8], &["y", "x", "short"], &planned("order=on").device(GPU))
            .unwrap();
        // Three for each length of table, and two for all the tables.
        assert_eq!(counter("cuLaunchKernel") - launches, 2 * 3 + 2);
        rows.iter()
            .zip(&tables)
            .for_each(|(rows, table)| assert_eq!(bytes_of(rows), rows_of(table, &[8, 2, 8])));
        assert_eq!(
            store.get("x").unwrap().stats().unwrap().cache_hits,
            1,
            "the store uses its table's cache"
        );
    });
}

#[test]
fn a_cache_of_a_fifth_that_serves_four_fifths_cuts_the_link_bytes() {
    simulated("", || {
        for width in [400, 512] {
            let table = zeros(5000, width, DType::U8);
            let scores: Vec<u8> = (0..5000).map(|row| (row % 5 == 0).into()).collect();
            let ids: Vec<usize> = (0..800)
                .map(|i| i * 5)
                .chain((0..200).map(|i| i * 21 / 5 * 5 + 1 + i % 4))
                .collect();
            let ids = on(GPU, &ids);
            let without = modelled_bytes(&table, || table.gather(&ids));

            let (before, budget) = (counter("device_bytes"), 1000 * width + 5000 / 4 + 16);
            assert_eq!(table.cache(GPU, budget, Some((&scores).into())).unwrap(), 1000);
            let cache_bytes = mapping(&table).cache_bytes;
            assert!(
                cache_bytes <= budget
                    && counter("device_bytes") - before == cache_bytes as u64 + 24
            );
            table.reset_stats().unwrap();
            let with = modelled_bytes(&table, || table.gather(&ids));
            println!(
                "{width}-byte rows: {without} modelled bytes without the cache, {with} with it"
            );
            assert!(without as f64 >= 4.5 * with as f64, "{without} {with}");
            assert_eq!(table.stats().unwrap().hit_rate(), 0.8);
        }
    });
}

#[test]
fn narrow_rows_cross_the_link_as_they_are_stored() {
    simulated("", || {
        let (halves, ids) = (zeros(100, 1020, DType::F16), on(GPU, &[8, 16, 40]));
        let widened = modelled_bytes(&halves, || {
            halves.gather_with(&ids, &GatherOptions::new().dtype(DType::F32))
        });
        assert_eq!(widened, modelled_bytes(&halves, || halves.gather(&ids)));
        let small = halves.quantize(Encoding::Int8Rowwise).unwrap();
        assert_eq!(
            modelled_bytes(&small, || small.gather(&ids)),
            3 * 1024,
            "the scale costs no second read"
        );
    });
}

#[test]
fn a_write_that_the_device_cannot_do_falls_to_the_cpu_and_says_so() {
    simulated("", || {
        let warnings = watch_warnings();
        let bytes = HostTensor::zeros(&[99], DType::U8).unwrap();
        let table =
            UnifiedTensor::from(bytes.view(1, crate::support::layout(&[4], DType::F32)).unwrap());
        let (ids, values) = (on(GPU, &[2, 2]), on(GPU, &[1.5f32, 2.0]));
        let direct = WriteOptions::new().route(Route::Direct);
        assert_refused(
            table.index_add_with(&ids, &values, &direct),
            "cuda:0 cannot use the table in place: it cannot do index_add",
        );
        (0..2).for_each(|_| table.index_add(&ids, &values).unwrap());
        assert_eq!(table.host().unwrap().to_vec::<f32>().unwrap(), [0.0, 0.0, 7.0, 0.0]);
        assert_eq!(
            (mapping(&table).declined, warnings.lock().unwrap().len()),
            (vec![Operation::IndexAdd], 1)
        );
    });
}

#[test]
fn tuning_keeps_the_fastest_plan_within_the_budget_and_a_plan_can_be_set_again() {
    for gpu in gpus().into_iter().take(1) {
        let table = UnifiedTensor::new(counting_table(100, 25), gpu).unwrap();
        let tuning = table.tune(&[3, 99, 3], &GatherOptions::new().max_sms(8)).unwrap();
        let fastest = tuning.trials.iter().min_by_key(|(_, time)| time).unwrap().0;
        assert_eq!((tuning.plan, table.plan(gpu)), (fastest, fastest));
        let tried: Vec<_> = tuning.trials.iter().map(|(plan, _)| plan.to_string()).collect();
        for setting in ["route=split", "order=on", "order=off", "sms=4", "loads=8"] {
            assert!(tried.iter().any(|plan| plan.contains(setting)), "{setting} in {tried:?}");
        }
        assert!(
            tried.iter().all(|plan| plan.contains("sms=4") || plan.contains("sms=8")),
            "{tried:?}"
        );
        assert_gathers(&table, gpu);

        table.set_plan(gpu, "order=on".parse().unwrap()).unwrap();
        table.reset_stats().unwrap();
        table.gather(&on(gpu, &[1, 1])).unwrap();
        assert_eq!(table.stats().unwrap().merged_rows, 1);
        assert_refused(table.tune(&[100], &GatherOptions::new()), "out of range");
        assert_eq!(table.plan(gpu).to_string(), "order=on");
    }
}
