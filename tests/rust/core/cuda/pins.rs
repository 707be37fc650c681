//! Who pins what, and when it is let go.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use hostgather::{DType, GatherOptions, HostTensor, Pinning, Route, UnifiedTensor};

use super::{GPU, OTHER_GPU, assert_gathers, assert_staged, mapping};
use crate::support::process::isolated;
use crate::support::sim::{counter, set, simulated};
use crate::support::{
    assert_refused, byte_table, bytes_of, driver, gpus, layout, on, pattern, rows_of,
    watch_warnings,
};

const MIB: usize = 1 << 20;

/// Some of `bytes`' rows of 10, as a storage of their own that knows nothing of the whole.
fn separately(bytes: &HostTensor, rows: std::ops::Range<usize>) -> HostTensor {
    let start = bytes.as_ptr().wrapping_add(rows.start * 10);
    // SAFETY: the range lies within `bytes`, a clone of which becomes the owner.
    let storage =
        unsafe { HostTensor::from_raw_parts(start, rows.len() * 10, true, bytes.clone()) };
    storage.unwrap().view(0, layout(&[rows.len(), 10], DType::U8)).unwrap()
}

fn mapped(table: HostTensor) -> UnifiedTensor {
    UnifiedTensor::new(table, GPU).unwrap()
}

fn pins() -> (u64, u64) {
    (counter("registrations"), counter("registered_bytes"))
}

#[test]
fn views_and_gpus_share_one_exact_pin_until_the_last_goes() {
    simulated("", || {
        let table = byte_table(100, 10);
        let left = mapped(table.slice_columns(0..5).unwrap());
        let right = UnifiedTensor::new(table.slice_columns(5..10).unwrap(), OTHER_GPU).unwrap();
        let whole = mapped(table);
        assert_eq!(pins(), (1, 1000));
        assert_gathers(&whole, OTHER_GPU);
        drop((left, whole));
        assert_gathers(&right, GPU);
        assert_eq!((pins(), counter("cuMemHostRegister_v2")), ((1, 1000), 1));
        drop(right);
        assert_eq!(pins(), (0, 0));
    });
}

#[test]
fn overlapping_storages_share_a_pin_whichever_comes_first() {
    for gpu in gpus().into_iter().take(1) {
        let bytes = byte_table(1000, 10);
        let parts = [100..300, 600..700, 250..650, 0..1000];
        for order in [[0, 1, 2, 3], [3, 2, 1, 0], [1, 0, 3, 2]] {
            let mut tables = Vec::new();
            let mut queued = Vec::new();
            for part in order {
                let table =
                    UnifiedTensor::new(separately(&bytes, parts[part].clone()), gpu).unwrap();
                assert_eq!(mapping(&table).pinning, Some(Pinning::Whole));
                queued.push((
                    table.gather(&on(gpu, &[9])).unwrap(),
                    rows_of(table.host().unwrap(), &[9]),
                ));
                tables.push(table);
            }
            queued.iter().for_each(|(rows, expected)| assert_eq!(&bytes_of(rows), expected));
            while let Some(_last) = tables.pop() {
                tables.iter().for_each(|table| assert_gathers(table, gpu));
            }
        }
    }
}

#[test]
fn a_union_moves_its_users_or_leaves_them_as_they_were() {
    simulated("profile=wsl", || {
        let bytes = byte_table(1000, 10);
        let narrow = UnifiedTensor::new(separately(&bytes, 100..200), OTHER_GPU).unwrap();
        set("register_cap=5000");
        let too_wide = mapped(bytes.clone());
        assert_staged(&too_wide, "limit on pinned memory");
        assert_eq!(pins(), (1, 1000));
        assert_gathers(&narrow, OTHER_GPU);

        let wide = mapped(separately(&bytes, 150..400));
        assert_eq!(pins(), (1, 3000));
        assert_gathers(&narrow, OTHER_GPU);
        assert_gathers(&wide, GPU);
    });
}

#[test]
fn neighbours_on_one_page_come_and_go_independently() {
    let scenario = || {
        for gpu in gpus().into_iter().take(1) {
            let bytes = byte_table(10, 10);
            let [first, second] = [0..8, 8..10]
                .map(|rows| UnifiedTensor::new(separately(&bytes, rows), gpu).unwrap());
            assert_gathers(&first, gpu);
            drop(first);
            assert_gathers(&second, gpu);
        }
    };
    isolated(&[], scenario);
    simulated("shared_page=712", scenario);
}

#[test]
fn somebody_elses_pin_is_borrowed_and_left_alone() {
    let scenario = || {
        let Some(&gpu) = gpus().first() else { return };
        driver::make_current(gpu);
        let bytes = HostTensor::zeros(&[4096, 10], DType::U8).unwrap();
        UnifiedTensor::from(bytes.clone())
            .write(&(0..4096).collect::<Vec<_>>(), &pattern(40960, 5))
            .unwrap();
        let start = bytes.as_ptr().expose_provenance();
        // SAFETY: the bytes outlive the registration.
        unsafe { driver::call("cuMemHostRegister_v2", &[start, 20480, 3]) };

        let inside = mapped(bytes.slice_rows(7..2048).unwrap());
        assert_eq!(mapping(&inside).pinning, Some(Pinning::Foreign));
        assert_gathers(&inside, gpu);
        assert_staged(&mapped(bytes.clone()), "something else has pinned a part of it");
        drop(inside);
        // SAFETY: it is our own registration, which this shows to be still there.
        unsafe { driver::call("cuMemHostUnregister", &[start]) };
    };
    isolated(&[], scenario);
    simulated("profile=wsl", scenario);
}

#[test]
fn a_table_over_the_drivers_cap_is_pinned_in_chunks() {
    simulated("register_cap=1048576", || {
        let table = mapped(byte_table(3 * MIB / 5732, 5732));
        assert!(matches!(mapping(&table).pinning, Some(Pinning::Chunks(3 | 4))));
        let ids: Vec<usize> = (0..table.len()).collect();
        assert!(
            bytes_of(&table.gather(&on(GPU, &ids)).unwrap()) == table.host().unwrap().to_bytes()
        );
        drop(table);
        assert_eq!(pins(), (0, 0));
    });
}

#[test]
fn a_refused_chunk_undoes_the_earlier_ones() {
    simulated("register_cap=1048576", || {
        // Three calls are too large; then the third chunk of five fails.
        set("fail=cuMemHostRegister_v2:6:2");
        let table = mapped(byte_table(4500, 1000));
        assert_eq!((counter("cuMemHostUnregister"), pins()), (2, (0, 0)));
        let reason = mapping(&table).fallback_reason.unwrap();
        assert!(
            reason.contains("pinning 4500000 bytes of borrowed memory was refused"),
            "{reason}"
        );
        assert_gathers(&table, GPU);
        assert_eq!(mapping(&table).pinning, Some(Pinning::Chunks(5)), "the next call tried again");
    });
}

#[test]
fn chunks_that_the_gpu_sees_apart_are_not_used() {
    simulated("profile=wsl,register_cap=1048576", || {
        assert_staged(&mapped(byte_table(3000, 1000)), "side by side");
        assert_eq!(pins(), (0, 0));
    });
}

#[test]
fn a_fall_back_warns_once_and_can_be_forbidden() {
    simulated("profile=no-register", || {
        let warnings = watch_warnings();
        let table = mapped(byte_table(10, 10));
        assert_staged(&table, "does not pin");
        assert_gathers(&table, GPU);
        let direct = GatherOptions::new().device(GPU).route(Route::Direct);
        assert_refused(table.gather_with(&[0], &direct), "cuda:0 cannot use the table in place");
        let warnings = warnings.lock().unwrap();
        assert!(matches!(&warnings[..], [only] if only.contains("does not pin")), "{warnings:?}");
    });
}

#[test]
fn a_read_only_file_is_pinned_where_the_gpu_allows_and_staged_elsewhere() {
    let file_table = || {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&pattern(5000, 4)).unwrap();
        mapped(HostTensor::map_file(file, 191, layout(&[12, 100], DType::F32), false).unwrap())
    };
    simulated("profile=pcie", || assert_staged(&file_table(), "residency \"load\""));
    for profile in ["profile=pcie-readonly", "profile=gh200"] {
        simulated(profile, || {
            let table = file_table();
            assert_eq!(mapping(&table).pinning, Some(Pinning::Whole));
            assert_gathers(&table, GPU);
        });
    }
    simulated("profile=gh200,fail=cuMemHostRegister_v2:0:801", || {
        let table = file_table();
        assert_eq!(mapping(&table).pinning, Some(Pinning::NotNeeded));
        assert_gathers(&table, GPU);
    });
    isolated(&[], || gpus().into_iter().take(1).for_each(|gpu| assert_gathers(&file_table(), gpu)));
}

/// pyarrow's `memory_map` makes such a mapping.
#[test]
fn a_private_read_only_mapping_of_a_file_is_staged() {
    let borrowed = || {
        let mut file = tempfile::NamedTempFile::with_suffix(OsStr::from_bytes(b"caf\xe9")).unwrap();
        file.write_all(&pattern(5000, 4)).unwrap();
        // SAFETY: nothing else has the file, and the mapping becomes its bytes' owner.
        let bytes = unsafe {
            let mapping = memmap2::MmapOptions::new().map_copy_read_only(&file).unwrap();
            HostTensor::from_raw_parts(mapping.as_ptr().cast_mut(), 5000, false, mapping)
        };
        mapped(bytes.unwrap().view(0, layout(&[500, 10], DType::U8)).unwrap())
    };
    simulated("profile=pcie-readonly", || assert_staged(&borrowed(), "private, read-only"));
    isolated(&[], || gpus().into_iter().take(1).for_each(|gpu| assert_gathers(&borrowed(), gpu)));
}

#[test]
fn an_empty_table_is_not_pinned_and_nothing_is_launched() {
    simulated("", || {
        let warnings = watch_warnings();
        assert_eq!(mapped(byte_table(5, 0)).gather(&on(GPU, &[1, 2])).unwrap().shape(), [2, 0]);
        assert_eq!(mapped(byte_table(0, 5)).gather(&on(GPU, &[0; 0])).unwrap().shape(), [0, 5]);
        assert_eq!(counter("cuMemHostRegister_v2"), 0);
        mapped(byte_table(5, 5)).gather(&on(GPU, &[0; 0])).unwrap();
        assert_eq!((counter("cuLaunchKernel"), warnings.lock().unwrap().len()), (0, 0));
    });
}
