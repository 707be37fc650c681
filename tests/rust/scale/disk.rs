//! Tables that stay on disk.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostgather::{
    Backing, Bounds, DType, Device, DiskInfo, Encoding, Error, FeatureStore, GatherOptions,
    HostTensor, Loader, LoaderOptions, OpenOptions, Residency, Route, UnifiedTensor,
};

use crate::Table;
use crate::refuse::{refuse, refuse_direct_io};
use crate::support::process::{forked, isolated, memory};
use crate::support::sim::simulated;
use crate::support::{assert_refused, bad_id, bytes_of, gpus, on, skip, watch_warnings};

fn on_disk(table: &Table, cache_bytes: usize) -> UnifiedTensor {
    let options = table.options(Residency::Disk).disk_cache_bytes(cache_bytes);
    hostgather::open(table.path(), &options).unwrap()
}

fn disk(tensor: &UnifiedTensor) -> DiskInfo {
    tensor.info().disk.unwrap()
}

fn random_ids(count: usize, rows: usize, seed: u64) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.i64(0..rows as i64)).collect()
}

/// Rows of many widths, through caches from none to ample.
fn check_widths() {
    for (rows, row_bytes) in [(50_000, 1), (20_000, 188), (3000, 512), (300, 5732), (9, 200_001)] {
        let table = Table::new(rows, row_bytes);
        for cache_bytes in [0, rows * row_bytes / 5, usize::MAX] {
            let tensor = on_disk(&table, cache_bytes);
            assert!(disk(&tensor).cache_bytes <= cache_bytes);
            for (seed, count) in [0, 1, rows / 40, rows / 2, 2 * rows].into_iter().enumerate() {
                table.check(&tensor, &random_ids(count, rows, seed as u64));
            }
            table.check(&tensor, &[rows as i64 - 1, 0]);
        }
    }
}

#[test]
fn rows_of_any_width_are_those_of_the_file() {
    check_widths();
}

#[test]
fn a_refusal_of_io_uring_or_o_direct_warns_once_and_changes_no_row() {
    for (no_ring, no_direct) in [(true, false), (false, true), (true, true)] {
        isolated(&[("REFUSED", &format!("{no_ring} {no_direct}"))], || {
            let warnings = watch_warnings();
            no_ring.then(|| refuse(libc::SYS_io_uring_setup, libc::EPERM));
            no_direct.then(refuse_direct_io);
            let table = Table::new(1000, 400);
            let tensor = on_disk(&table, 0);
            (0..2).for_each(|_| table.check_all(&tensor));
            let info = disk(&tensor);
            assert!(!(no_ring && info.io_uring || no_direct && info.direct_io));
            let reason = info.fallback_reason.unwrap();
            let refusals = usize::from(!info.io_uring) + usize::from(!info.direct_io);
            assert_eq!(reason.matches("was refused").count(), refusals);
            assert_eq!(warnings.lock().unwrap().len(), refusals);
            check_widths();
        });
    }
}

#[test]
fn a_ring_that_breaks_in_use_is_replaced_by_threads() {
    isolated(&[], || {
        let table = Table::new(20_000, 400);
        let tensor = on_disk(&table, 0);
        if let Some(reason) = disk(&tensor).fallback_reason {
            return skip(&reason);
        }
        refuse(libc::SYS_io_uring_enter, libc::EPERM);
        table.check(&tensor, &random_ids(500, 20_000, 0));
        assert!(!disk(&tensor).io_uring);
    });
}

#[test]
fn every_route_rule_and_conversion_gives_what_memory_gives() {
    let table = Table::new(100, 188);
    let open = |residency| {
        let options = table.options(residency).dtype(DType::F16).shape(&[-1, 2, 47]);
        hostgather::open(table.path(), &options.disk_cache_bytes(4000)).unwrap()
    };
    let (tensor, loaded) = (open(Residency::Disk), open(Residency::Load));
    for device in [Device::CPU].into_iter().chain(gpus()) {
        for (bounds, ids) in [
            (Bounds::Raise, [99, -100, 7, 7, -1]),
            (Bounds::Zero, [100, 3, -1, i64::MIN, 3]),
            (Bounds::Zero, [-1; 5]),
            (Bounds::Remainder, [100, -1, i64::MAX, i64::MIN, 0]),
        ] {
            for dtype in [DType::F16, DType::F32] {
                let options = GatherOptions::new().bounds(bounds).dtype(dtype);
                let expected = bytes_of(&loaded.gather_with(&ids, &options).unwrap());
                let rows = tensor.gather_with(&on(device, &ids), &options).unwrap();
                assert_eq!((rows.device(), rows.shape()), (device, &[5, 2, 47][..]));
                assert_eq!(bytes_of(&rows), expected);
            }
        }
        assert_eq!(bad_id(tensor.gather(&on(device, &[0, 100, -101]))), (100, 1, 100));
        if !device.is_cpu() {
            let direct = GatherOptions::new().device(device).route(Route::Direct);
            assert_refused(tensor.gather_with(&[0], &direct), "on disk");
            assert_eq!(tensor.cache(device, 1 << 20, None).unwrap(), 0);
        }
    }
    assert_eq!((tensor.info().backing, tensor.info().writable), (Backing::Disk, false));
    assert!(matches!(tensor.write(&[0], &loaded.gather(&[0]).unwrap()), Err(Error::ReadOnly)));
    assert_refused(tensor.host(), "on disk");
}

#[test]
fn a_batch_larger_than_a_window_is_whole_and_a_late_bad_id_leaves_the_output_alone() {
    let table = Table::new(100, 100_000);
    let (tensor, mut ids) = (on_disk(&table, 1 << 20), random_ids(800, 100, 0));
    let expected = table.rows(&ids);
    for device in [Device::CPU].into_iter().chain(gpus().pop()) {
        assert!(bytes_of(&tensor.gather(&on(device, &ids[..])).unwrap()) == expected);
    }
    ids[799] = 100;
    let mut out = vec![0u8; expected.len()];
    let outcome = tensor.gather_into(&ids[..], &mut out[..], &GatherOptions::new());
    assert_eq!(bad_id(outcome), (100, 799, 100));
    assert!(out == vec![0; out.len()]);
}

#[test]
fn empty_tables_and_empty_rows_gather() {
    let table = Table::new(0, 8);
    let zero = GatherOptions::new().bounds(Bounds::Zero);
    assert_eq!(bytes_of(&on_disk(&table, 100).gather_with(&[0], &zero).unwrap()), [0; 8]);
    let options = table.options(Residency::Disk).shape(&[5, 0]);
    let tensor = hostgather::open(table.path(), &options).unwrap();
    tensor.prefetch(&[1]).unwrap();
    assert_eq!(tensor.gather(&[4, 1]).unwrap().shape(), [2, 0]);
    assert_eq!(bad_id(tensor.gather(&[5])), (5, 0, 5));
}

#[test]
fn repeats_and_neighbours_share_reads_and_cached_rows_need_none_until_a_refresh() {
    let mut table = Table::new(10_000, 400);
    let (tensor, ids) = (on_disk(&table, 1 << 20), [9000, 3, 1, 9000, 2]);
    (0..2).for_each(|_| table.check(&tensor, &ids));
    let DiskInfo { hits, misses, reads, .. } = disk(&tensor);
    assert_eq!((hits, misses, reads), (4, 4, 2));

    table.file.as_file().write_all_at(&[0], Table::HEADER as u64 + 400).unwrap();
    table.bytes[400] = 0;
    tensor.refresh().unwrap();
    table.check(&tensor, &ids);
}

#[test]
fn prefetched_rows_are_read_in_the_background_and_only_once() {
    let table = Table::new(20_000, 400);
    let tensor = on_disk(&table, 1 << 20);
    let batch = |number: i64| (0..500).map(|id| id * 40 + number).collect::<Vec<_>>();
    for number in 0..10 {
        let ids = batch(number);
        tensor.prefetch(&[&ids[..], &[i64::MAX, i64::MIN]].concat()[..]).unwrap();
        let (started, reads) = (Instant::now(), 500 * (number as u64 + 1));
        while disk(&tensor).reads < reads {
            assert!(started.elapsed() < Duration::from_secs(60));
            std::thread::yield_now();
        }
        table.check(&tensor, &ids);
        assert_eq!((disk(&tensor).reads, disk(&tensor).misses), (reads, 0));
    }
    // Whoever gets to a row first reads it.
    tensor.prefetch(&batch(20)[..]).unwrap();
    table.check(&tensor, &batch(20));
    assert_eq!(disk(&tensor).reads, 5500);
}

#[test]
fn threads_gather_and_prefetch_at_once_and_so_does_a_child_forked_meanwhile() {
    isolated(&[], || {
        let table = Table::new(20_000, 100);
        let tensor = on_disk(&table, 200_000);
        let work = |seed: u64| {
            for seed in seed * 100..seed * 100 + 30 {
                tensor.prefetch(&random_ids(400, 20_000, seed + 1)[..]).unwrap();
                table.check(&tensor, &random_ids(400, 20_000, seed));
            }
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|seed| _ = scope.spawn(move || work(seed)));
            work(3);
            forked(|| work(4));
        });
        tensor.prefetch(&random_ids(700, 20_000, 9)[..]).unwrap();
        forked(|| work(5));
        work(6);
    });
}

#[test]
fn a_truncated_file_is_an_error_and_the_rest_of_it_still_reads() {
    let table = Table::new(10_000, 400);
    let tensor = on_disk(&table, 1 << 20);
    table.file.as_file().set_len((Table::HEADER + 5000 * 400 + 399) as u64).unwrap();
    for ids in [vec![5000], vec![9999], random_ids(9000, 10_000, 0)] {
        tensor.prefetch(&ids[..]).unwrap();
        assert!(matches!(tensor.gather(&ids[..]), Err(Error::Format { .. })));
        assert_refused(tensor.gather(&ids[..]), "truncated");
    }
    table.check(&tensor, &[4999, 0]);
}

#[test]
fn a_failing_drive_is_an_error() {
    isolated(&[], || {
        let table = Table::new(10_000, 400);
        refuse(libc::SYS_io_uring_setup, libc::ENOSYS);
        let tensor = on_disk(&table, 1 << 20);
        refuse(libc::SYS_pread64, libc::EIO);
        match tensor.gather(&random_ids(100, 10_000, 0)[..]) {
            Err(Error::Io { source, .. }) => assert_eq!(source.raw_os_error(), Some(libc::EIO)),
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn auto_leaves_a_table_larger_than_memory_on_disk_for_a_device() {
    simulated("", || {
        let (table, warnings) = (Table::new(1, 4096), watch_warnings());
        let (last, file) = (1i64 << 31, table.file.as_file());
        if file.write_all_at(&table.bytes, Table::HEADER as u64 + last as u64 * 4096).is_err() {
            return skip("needs a sparse file of 8 TiB");
        }
        assert_eq!(table.open(Residency::Auto).info().backing, Backing::Mapped);
        let options = table.options(Residency::Auto).device(Device::cuda(0));
        let tensor = hostgather::open(table.path(), &options).unwrap();
        let info = tensor.info();
        assert_eq!((info.backing, info.mappings[0].route), (Backing::Disk, Route::Staged));
        let rows = tensor.gather(&on(Device::cuda(0), &[last, 1 << 20])).unwrap();
        assert_eq!(bytes_of(&rows), [&table.bytes[..], &[0; 4096]].concat());
        assert!(memory("VmHWM:").is_none_or(|peak| peak < 1 << 30));
        assert!(warnings.lock().unwrap().iter().any(|warning| warning.contains("does not fit")));
    });
}

#[test]
fn a_loader_reads_from_disk() {
    let table = Table::new(1000, 188);
    let (tensor, seeds) = (Arc::new(on_disk(&table, 20_000)), random_ids(1000, 1000, 0));
    for device in [Device::CPU].into_iter().chain(gpus().pop()) {
        let options = LoaderOptions::new(300).device(device);
        let loader = Loader::new([("x", Arc::clone(&tensor))], &seeds[..], &options).unwrap();
        let batches = loader.epoch(0).unwrap().flat_map(|batch| bytes_of(&batch.unwrap()["x"]));
        assert!(batches.eq(table.rows(&seeds)));
    }
}

#[test]
fn a_stores_quantised_table_reads_the_same_from_disk_and_when_shared() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let floats = HostTensor::from_vec((0..4700).map(|x| x as f32).collect(), &[100, 47]).unwrap();
    let small = UnifiedTensor::from(floats).quantize(Encoding::Int8Rowwise).unwrap();
    let mut store = FeatureStore::create(folder.path(), &OpenOptions::new()).unwrap();
    store.insert_table("x", &small).unwrap();
    let expected = bytes_of(&small.gather(&[99, 0, 50]).unwrap());
    for (residency, backing) in
        [(Residency::Disk, Backing::Disk), (Residency::Shared, Backing::Shared)]
    {
        let store =
            FeatureStore::open(folder.path(), &OpenOptions::new().residency(residency)).unwrap();
        assert_eq!(store.get("x").unwrap().info().backing, backing);
        for device in [Device::CPU].into_iter().chain(gpus().pop()) {
            let rows = store.gather(&on(device, &[99, 0, 50]), &["x"]).unwrap();
            assert_eq!(bytes_of(&rows[0]), expected);
        }
    }
}
