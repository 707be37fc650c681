//! Pins that the driver refuses, loses or makes read-only.

use std::sync::Arc;

use hostgather::{DType, GatherOptions, HostTensor, Route, UnifiedTensor, WriteOptions};

use super::GPU;
use crate::support::sim::{counter, set, simulated};
use crate::support::{assert_refused, counting_table, layout, on};

/// The first `len` bytes of `table` as a storage of their own, which also keeps `owner`.
fn first_bytes(table: &HostTensor, len: usize, owner: impl Send + Sync + 'static) -> HostTensor {
    // SAFETY: a clone of `table` is among the owners, and `len` is within it.
    unsafe { HostTensor::from_raw_parts(table.as_ptr(), len, true, (table.clone(), owner)) }
        .unwrap()
}

#[track_caller]
fn assert_only_the_cpu_writes(table: &UnifiedTensor) {
    let (ids, values) = (on(GPU, &[1]), on(GPU, &[77u32]));
    let direct = WriteOptions::new().route(Route::Direct);
    assert_refused(table.write_with(&ids, &values, &direct), "read-only, or is a file on disk");
    table.write(&ids, &values).unwrap();
    let rows = table.gather_with(&ids, &GatherOptions::new().route(Route::Direct)).unwrap();
    assert_eq!(rows.to_vec::<u32>().unwrap(), [77]);
}

#[test]
fn no_kernel_writes_through_a_read_only_pin() {
    simulated("profile=pcie-readonly,fail=cuMemHostRegister_v2:1:1", || {
        assert_only_the_cpu_writes(&UnifiedTensor::new(counting_table(4, 1), GPU).unwrap());
    });
}

/// Linux would not know that the pages had changed, and so would not save them.
#[test]
fn no_kernel_writes_a_file_on_disk_even_where_it_could() {
    simulated("profile=gh200", || {
        let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        if rustix::fs::fstatfs(&file).unwrap().f_type == libc::TMPFS_MAGIC {
            return crate::support::skip("the build folder is not on a disk");
        }
        file.set_len(16).unwrap();
        let table = HostTensor::map_file(file, 0, layout(&[4, 1], DType::U32), true).unwrap();
        assert_only_the_cpu_writes(&UnifiedTensor::new(table, GPU).unwrap());
    });
}

#[test]
fn memory_that_cannot_be_unpinned_is_never_freed() {
    simulated("check_leaks=0", || {
        for (failure, is_kept) in [("none", false), ("cuMemHostUnregister:0:999", true)] {
            let owner = Arc::new(());
            let memory = first_bytes(&counting_table(4, 1), 16, Arc::clone(&owner));
            let table = UnifiedTensor::new(memory, GPU).unwrap();
            set(&format!("fail={failure}"));
            drop(table);
            assert_eq!(Arc::strong_count(&owner) > 1, is_kept);
        }
    });
}

#[test]
fn no_kernel_reads_through_a_pin_that_was_lost() {
    simulated("", || {
        let whole = counting_table(10, 1);
        let part = UnifiedTensor::new(first_bytes(&whole, 20, ()), GPU).unwrap();
        // Neither the wider pin nor the old one can be had.
        set("fail=cuMemHostRegister_v2:0:2");
        let _staged = UnifiedTensor::new(whole, GPU).unwrap();
        let direct = GatherOptions::new().route(Route::Direct);
        assert_refused(part.gather_with(&on(GPU, &[4]), &direct), "its pin was lost");
        assert_eq!(counter("cuLaunchKernel"), 0);
    });
}
