//! Allocated, mapped and pooled memory, and the thread pool.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use hostgather::{Backing, DType, Error, HostTensor, Numa, UnifiedTensor};

use crate::support::process::{isolated, memory};
use crate::support::{assert_refused, byte_table, counting_table, layout, skip};

const MIB: usize = 1 << 20;

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_table_larger_than_memory_is_an_error() {
    let outcome = HostTensor::zeros(&[1 << 50], DType::U8);
    assert!(matches!(&outcome, Err(Error::OutOfMemory { needed, .. }) if *needed == 1 << 50));
    assert_refused(outcome, "bytes available");
    let ids = vec![0u8; 1 << 24];
    assert_refused(UnifiedTensor::from(byte_table(1, 1 << 24)).gather(&ids), "bytes available");
}

#[test]
fn an_allocated_table_is_present_costs_its_size_and_goes_with_its_last_user() {
    isolated(&[], || {
        let len = (1 << 27) + 4096;
        let table = HostTensor::zeros(&[len], DType::U8).unwrap();
        let fd = format!("/proc/self/fd/{}", table.shared_fd().unwrap().0.as_raw_fd());
        assert!(
            (len..len + 2 * MIB)
                .contains(&(std::fs::metadata(&fd).unwrap().blocks() as usize * 512))
        );
        drop(table);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(std::fs::metadata(&fd).is_err() && !maps.contains("memfd:hostgather"));
    });
}

#[test]
fn huge_pages_are_reported_as_the_kernel_granted_them() {
    isolated(&[], || {
        let table = UnifiedTensor::from(HostTensor::zeros(&[9 * MIB], DType::U8).unwrap());
        let Some(reported @ 1..) = table.info().huge_page_bytes else {
            return skip("the kernel granted no huge pages");
        };
        assert_eq!(memory("ShmemPmdMapped"), Some(reported));
    });
}

#[test]
fn a_table_is_bound_to_the_node_that_is_asked_for() {
    assert_refused(counting_table(1, 1).copy(Numa::Node(999)), "no NUMA node 999");
    match counting_table(1000, 100).copy(Numa::Node(0)) {
        Ok(table) => {
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            assert!(maps.contains(&format!("{:x} bind:0", table.as_ptr().addr())), "{maps}");
        }
        Err(error) => skip(&error.to_string()),
    }
}

#[test]
fn a_descriptor_gives_another_mapping_of_the_same_bytes() {
    let table = counting_table(6, 2).copy(Numa::default()).unwrap().slice_rows(4..6).unwrap();
    let (fd, offset) = table.shared_fd().unwrap();
    let file = File::from(fd.try_clone_to_owned().unwrap());
    let other = HostTensor::map_file(file, offset, table.layout().clone(), true).unwrap();
    UnifiedTensor::from(other).write(&[0], &[8u32, 9]).unwrap();
    assert_eq!(
        (table.backing(), table.to_vec::<u32>().unwrap()),
        (Backing::Allocated, vec![8, 9, 5, 5])
    );
    assert!(counting_table(1, 1).shared_fd().is_none());
}

#[test]
fn writes_to_a_writable_mapping_reach_the_file() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(9).unwrap();
    let map = |rows| {
        HostTensor::map_file(file.try_clone().unwrap(), 3, layout(&[rows, 2], DType::U8), true)
    };
    assert_refused(map(4), "do not fit a file of 9 bytes");
    let table = UnifiedTensor::from(map(3).unwrap());
    table.write(&[-1], &[7u8, 8]).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    table.host().unwrap().flush().unwrap();
    assert!(file.metadata().unwrap().mtime() > 0, "other processes can tell that it has changed");
    let mut bytes = [1; 9];
    file.read_exact_at(&mut bytes, 0).unwrap();
    assert_eq!(bytes, [0, 0, 0, 0, 0, 0, 0, 7, 8]);
}

#[test]
fn borrowed_memory_is_not_copied_and_its_owner_outlives_every_use() {
    let (mut values, owner) = (vec![1u8, 2, 3], Arc::new(()));
    // SAFETY: `values` outlives the table, and is not touched meanwhile.
    let host =
        unsafe { HostTensor::from_raw_parts(values.as_mut_ptr(), 3, true, Arc::clone(&owner)) }
            .unwrap();
    let view = UnifiedTensor::from(host.slice_rows(1..3).unwrap());
    drop(host);
    view.write(&[1], &[9u8]).unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(view);
    assert_eq!((Arc::strong_count(&owner), values), (1, vec![1, 2, 9]));
}

#[test]
fn results_reuse_memory_within_the_pools_bound() {
    isolated(&[("HOSTGATHER_POOL_BYTES", "20000000")], || {
        let table = UnifiedTensor::from(byte_table(2, MIB));
        let first = table.gather(&[0; 8]).unwrap();
        let address = first.as_ptr();
        drop(first);
        let _in_the_way = std::hint::black_box(vec![1u8; 10 * MIB]);
        assert_eq!(table.gather(&[1; 7]).unwrap().as_ptr(), address);

        let Some(before) = memory("Anonymous") else {
            return skip("the kernel does not report memory");
        };
        let many: Vec<_> = (0..10).map(|_| table.gather(&[0; 8]).unwrap()).collect();
        assert!(memory("Anonymous").unwrap() > before + 70 * MIB);
        drop(many);
        assert!(memory("Anonymous").unwrap() < before + 12 * MIB);
    });
}

#[test]
fn small_batches_start_no_threads_and_large_ones_as_many_as_asked() {
    isolated(&[("HOSTGATHER_NUM_THREADS", "5")], || {
        let table = UnifiedTensor::from(byte_table(10, 400));
        let before = threads();
        table.gather(&[3; 100]).unwrap();
        assert_eq!(threads(), before);
        for _ in 0..2 {
            table.gather(&vec![3; 20_000]).unwrap();
            assert_eq!(threads(), before + 4);
        }
    });
}

#[test]
fn a_thread_that_is_ending_can_still_gather() {
    struct GathersOnDrop(UnifiedTensor);

    impl Drop for GathersOnDrop {
        fn drop(&mut self) {
            assert_eq!(self.0.gather(&[2]).unwrap().as_slice::<u32>().unwrap(), [2]);
        }
    }

    thread_local! {
        static LAST: GathersOnDrop = GathersOnDrop(counting_table(3, 1).into());
    }
    // `LAST` is made before the library's own thread-locals, and so is dropped after them.
    let work = || LAST.with(|last| last.0.gather(&[0]).map(drop));
    isolated(&[], || std::thread::spawn(work).join().unwrap().unwrap());
}
