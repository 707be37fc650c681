//! OpenCL, on whichever runtime is there. `tests/c/opencl.c` brings a context of its own.

use hostgather::{Bounds, DType, GatherOptions, HostTensor, Pinning, Route, UnifiedTensor};

use crate::support::{bad_id, bytes_of, layout, on, opencl_devices, pattern, skip};

hostgather_conformance::tests!(opencl_devices());

#[test]
fn a_host_write_behind_the_librarys_back_shows_in_the_next_gather() {
    for device in opencl_devices() {
        let host = HostTensor::from_vec(vec![1u32; 300], &[100, 3]).unwrap();
        let table = UnifiedTensor::new(host.clone(), device).unwrap();
        let direct = GatherOptions::new().route(Route::Direct);
        let last =
            || table.gather_with(&on(device, &[-1]), &direct).unwrap().to_vec::<u32>().unwrap();
        assert_eq!(last(), [1, 1, 1]);
        // SAFETY: it is the table's last element, and the gather is over.
        unsafe { host.as_ptr().cast::<u32>().add(299).write(7) };
        assert_eq!(last(), [1, 1, 7]);
    }
}

#[test]
fn rows_that_straddle_segments_come_back_whole() {
    const SEGMENT: usize = 256 << 20;
    const WIDTH: usize = 1001;
    let len = 2 * SEGMENT + (1 << 20);
    let mut memory = memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
    let (mut ids, mut expected) = (Vec::new(), Vec::new());
    for row in
        [SEGMENT / WIDTH, 2 * SEGMENT / WIDTH].into_iter().flat_map(|edge| edge - 1..=edge + 1)
    {
        memory[row * WIDTH..][..WIDTH].copy_from_slice(&pattern(WIDTH, row as u64));
        expected.extend(pattern(WIDTH, row as u64));
        ids.push(row);
    }
    // SAFETY: the mapping becomes the owner of its own bytes.
    let storage = unsafe { HostTensor::from_raw_parts(memory.as_mut_ptr(), len, true, memory) };
    let host = storage.unwrap().view(0, layout(&[len / WIDTH, WIDTH], DType::U8)).unwrap();
    ids.push(len);
    expected.extend([0; WIDTH]);
    for device in opencl_devices() {
        let table = UnifiedTensor::new(host.clone(), device).unwrap();
        match std::env::var("POCL_MEMORY_LIMIT").as_deref() {
            Ok("1") => assert_eq!(table.info().mappings[0].pinning, Some(Pinning::Chunks(3))),
            _ => skip("the device's buffers are not known to hold 256 MiB"),
        }
        let (ids, options) =
            (on(device, &ids), GatherOptions::new().route(Route::Direct).check(true));
        assert_eq!(bad_id(table.gather_with(&ids, &options)).1, 6);
        assert!(
            bytes_of(&table.gather_with(&ids, &options.bounds(Bounds::Zero)).unwrap()) == expected
        );
    }
}
