//! Widths, alignments, types and shapes.

use hostgather::{ArrayRef, DType, HostTensor, UnifiedTensor};

use crate::oracle::{Case, Path, table_at};
use crate::support::{byte_table, bytes_of, counting_table, layout, on, pattern, rows_of};

const REAL_WIDTHS: [usize; 8] = [188, 400, 512, 1536, 2408, 4096, 5732, 20_000];

pub(crate) fn every_width_at_awkward_alignments() {
    let paths = Path::all();
    for width in (1..=70).chain(110..=145).chain(480..=530).chain(REAL_WIDTHS) {
        for (misalignment, out_offset) in [(0, 0), (16, 4), (width % 128, width % 16), (127, 0)] {
            let table = table_at(misalignment, 19, width, 0);
            let case = Case { out_offset, ..Case::of([18, 0, 7, 7, 1, 17, 12, 3, 10]) };
            paths.iter().for_each(|path| case.check(&table, path));
        }
    }
}

pub(crate) fn every_pair_of_table_and_output_alignments_under_every_plan() {
    let paths: Vec<_> =
        Path::all().into_iter().filter(|path| path.ids_on == path.rows_on).take(2).collect();
    let plans = ["lanes=1,loads=1", "lanes=8,loads=2", "lanes=16,loads=4", "lanes=32,loads=8"];
    for width in [1, 5, 16, 47, 188, 601] {
        for misalignment in (0..16).chain(112..128) {
            let table = table_at(misalignment, 5, width, 0);
            for out_offset in 0..16 {
                let plan =
                    format!("sms=1,threads=32,{}", plans[(out_offset + misalignment / 3) % 4])
                        .parse()
                        .unwrap();
                let case = Case { out_offset, plan, ..Case::of([4, 0, 2]) };
                paths.iter().for_each(|path| case.check(&table, path));
            }
        }
    }
}

pub(crate) fn strided_tables_and_outputs() {
    for (width, gap, out_gap) in
        [(4, 4, 0), (47, 1, 3), (400, 112, 112), (400, 0, 7), (2408, 5000, 1)]
    {
        Case { out_gap, ..Case::of([8, 0, 3, 8]) }
            .check_on_every_path(&table_at(12, 9, width, gap));
    }
    let right_half = counting_table(6, 10).slice_columns(5..10).unwrap();
    Case::of([5, 0]).check_on_every_path(&right_half.into());
}

pub(crate) fn every_dtype_comes_back_bit_for_bit() {
    let storage = HostTensor::from_vec(pattern(4 * 33 * 16, 3), &[4 * 33 * 16]).unwrap();
    for &dtype in DType::ALL {
        for shape in [&[4][..], &[4, 1], &[4, 3], &[4, 33], &[4, 2, 3]] {
            let table = UnifiedTensor::from(storage.view(0, layout(shape, dtype)).unwrap());
            for path in Path::all() {
                let rows =
                    table.gather_with(&on(path.ids_on, &[3i32, 0]), &path.options()).unwrap();
                assert_eq!((rows.dtype(), rows.device()), (dtype, path.rows_on));
                assert_eq!(bytes_of(&rows), rows_of(table.host().unwrap(), &[3, 0]));
            }
        }
    }
}

pub(crate) fn the_result_has_the_shape_of_the_ids_and_then_of_a_row() {
    let table =
        UnifiedTensor::from(byte_table(9, 6).view(0, layout(&[9, 2, 3], DType::U8)).unwrap());
    let ids = [8usize, 1, 1, 0, 4, 2];
    for shape in [&[][..], &[1], &[2, 3], &[1, 2, 1, 3, 1], &[0], &[3, 0]] {
        let ids = &ids[..shape.iter().product()];
        for path in Path::all() {
            let shaped = on(path.ids_on, ArrayRef::from(ids).reshape(shape).unwrap());
            let rows = table.gather_with(&shaped, &path.options()).unwrap();
            assert_eq!(
                (rows.shape(), rows.device()),
                (&[shape, &[2, 3]].concat()[..], path.rows_on)
            );
            assert_eq!(bytes_of(&rows), rows_of(table.host().unwrap(), ids));
        }
    }
}

pub(crate) fn rows_follow_their_ids_by_default() {
    let table = UnifiedTensor::from(counting_table(4, 1));
    for path in Path::all() {
        let rows = table.gather(&on(path.ids_on, &[3, 1])).unwrap();
        assert_eq!((rows.device(), rows.to_vec::<u32>().unwrap()), (path.ids_on, vec![3, 1]));
    }
}

pub(crate) fn empty_ids_and_empty_tables() {
    for (rows, width) in [(5, 8), (0, 8), (5, 0), (0, 0)] {
        let table = table_at(0, rows, width, 0);
        for bounds in crate::oracle::ALL_BOUNDS {
            for ids in [&[][..], &[0, 4], &[2, 5]] {
                Case { bounds, ..Case::of(ids.iter().copied()) }.check_on_every_path(&table);
            }
        }
    }
}

pub(crate) fn many_ids_and_one_repeated_id() {
    let table = table_at(16, 1000, 100, 0);
    Case::of((0..6000).map(|i| i * 7919 % 1000)).check_on_every_path(&table);
    Case::of([999; 300]).check_on_every_path(&table);
}
