//! Offsets past 4 GiB, and results larger than a cache or the staging ring. The large tables and
//! outputs are sparse, so they cost little.

use hostgather::{Array, ArrayMut, ArrayRef, DType, Device, Error, HostTensor, UnifiedTensor};

use crate::devices::leave_out;
use crate::oracle::{Case, Path, table_at};
use crate::support::{byte_table, bytes_of, layout, on, pattern, rows_of};

const GIB: usize = 1 << 30;

/// Zeros that take no memory until they are touched.
fn sparse(len: usize) -> memmap2::MmapMut {
    memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap()
}

pub(crate) fn rows_and_row_numbers_past_32_bits() {
    let mut memory = sparse(4 * GIB + (1 << 20));
    let (len, start) = (memory.len(), memory.as_mut_ptr());
    memory[..1 << 20].copy_from_slice(&pattern(1 << 20, 1));
    memory[4 * GIB - 4096..].copy_from_slice(&pattern((1 << 20) + 4096, 2));
    // SAFETY: the mapping becomes the owner of its own bytes.
    let storage = unsafe { HostTensor::from_raw_parts(start, len, true, memory) }.unwrap();
    // Holding the pin saves a real driver from making it again for each view.
    let tables = [1, 400].map(|width| {
        UnifiedTensor::from(storage.view(0, layout(&[len / width, width], DType::U8)).unwrap())
    });
    for table in &tables {
        let edge = (4 * GIB / table.layout().row_bytes()) as i128;
        for bounds in crate::oracle::ALL_BOUNDS {
            Case { bounds, ..Case::of([edge + 1, edge, 0, -1, edge - 1, 3 * edge]) }
                .check_on_every_path(table);
        }
    }
}

pub(crate) fn outputs_past_4_gib() {
    let table = UnifiedTensor::from(byte_table(7, 188));
    // The second stride is more than a pitched copy takes.
    for (ids, stride) in [(&[6usize, 0, 3, 2][..], 3 * GIB / 2 + 4), (&[5, 1], 4 * GIB + 4)] {
        let rows = layout(&[ids.len(), 188], DType::U8).with_row_stride(stride).unwrap();
        let len = (ids.len() - 1) * stride + 188;
        for path in Path::all() {
            let mut host = sparse(len);
            let device =
                (!path.rows_on.is_cpu()).then(|| Array::empty(&[len], DType::U8, path.rows_on));
            if let Some(Err(Error::OutOfMemory { .. })) = device {
                leave_out(format!("{} has no room for an output past 4 GiB", path.rows_on));
                continue;
            }
            let mut device = device.transpose().unwrap();
            let out = device.as_mut().map_or(ArrayMut::from(&mut host[..]), ArrayMut::from);
            table
                .gather_into(&on(path.ids_on, ids), out.view(0, &rows).unwrap(), &path.options())
                .unwrap();

            let out = device.as_ref().map_or(ArrayRef::from(&host[..]), ArrayRef::from);
            for (position, &id) in ids.iter().enumerate() {
                let row = out.clone().view(position * stride, &layout(&[188], DType::U8)).unwrap();
                assert_eq!(
                    bytes_of(&on(Device::CPU, row)),
                    rows_of(table.host().unwrap(), &[id]),
                    "{path:?}"
                );
            }
        }
    }
}

pub(crate) fn results_that_stream_and_go_round_the_ring() {
    let table = table_at(4, 500, 2408, 0);
    let case = Case { out_offset: 8, ..Case::of((0..17_000).map(|i| i * 131 % 500)) };
    // The simulator would take long over a kernel of this size, which has no such thresholds.
    for path in Path::all().iter().filter(|path| !path.has_kernel() && path.ids_on.is_cpu()) {
        case.check(&table, path);
    }
}

pub(crate) fn rows_wider_than_a_staging_chunk() {
    let table = table_at(9, 2, (4 << 20) + 77, 3);
    for path in Path::all().iter().filter(|path| path.ids_on.is_cpu()) {
        Case { out_gap: 5, ..Case::of([1, 0]) }.check(&table, path);
    }
}

pub(crate) fn more_host_ids_than_one_chunk_holds() {
    let table = UnifiedTensor::from(byte_table(251, 1));
    let bytes = table.host().unwrap().to_bytes();
    let ids: Vec<u8> = (0..530_000).map(|i| (i % 251) as u8).collect();
    let expected: Vec<_> = ids.iter().map(|&id| bytes[usize::from(id)]).collect();
    for path in Path::all().iter().filter(|path| path.ids_on.is_cpu()) {
        assert!(
            bytes_of(&table.gather_with(&ids, &path.options()).unwrap()) == expected,
            "{path:?}"
        );
    }
}
