//! The edges of the kernel's path for aligned rows.

use hostgather::{ArrayMut, DType, HostTensor, UnifiedTensor};

use super::planned;
use crate::support::{bytes_of, gpus, layout, on, pattern, rows_of};

#[test]
fn rows_that_are_aligned_in_all_but_one_way_are_copied_exactly() {
    const ROWS: usize = 3;
    for gpu in gpus().into_iter().take(1) {
        let storage = UnifiedTensor::from(HostTensor::zeros(&[1, 512], DType::U8).unwrap());
        storage.write(&[0], &pattern(512, 1)).unwrap();
        for odd_one in 0..5 {
            let mut sizes = [16, 64, 32, 16, 48];
            sizes[odd_one] += 4;
            let [start, stride, row_bytes, out_start, out_stride] = sizes;
            let rows =
                |stride| layout(&[ROWS, row_bytes], DType::U8).with_row_stride(stride).unwrap();
            let host = storage.host().unwrap().view(start, rows(stride)).unwrap();

            let (ids, mut expected) = ([1, 2, 0], pattern(256, 2));
            let mut out = on(gpu, &expected);
            let view = ArrayMut::from(&mut out).view(out_start, &rows(out_stride)).unwrap();
            let table = UnifiedTensor::from(host.clone());
            table.gather_into(&on(gpu, &ids), view, &planned("auto")).unwrap();
            for (position, id) in ids.into_iter().enumerate() {
                let row = &mut expected[out_start + position * out_stride..][..row_bytes];
                row.copy_from_slice(&rows_of(&host, &[id]));
            }
            assert_eq!(bytes_of(&out), expected, "{sizes:?}");
        }
    }
}

#[test]
fn a_row_of_many_windows_is_one_cache_hit() {
    for gpu in gpus().into_iter().take(1) {
        let table = UnifiedTensor::from(HostTensor::zeros(&[4, 4096], DType::U8).unwrap());
        assert_eq!(table.cache(gpu, 9000, None).unwrap(), 2);
        table.gather(&on(gpu, &[0, 3, 1])).unwrap();
        assert_eq!(table.stats().unwrap().cache_hits, 2);
    }
}
