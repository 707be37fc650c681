//! The bounds rule.

use hostgather::{Bounds, DType, GatherOptions, Operation, Stream, UnifiedTensor};

use crate::devices::able_to;
use crate::oracle::{ALL_BOUNDS, Case, id_dtypes, id_range, table_at};
use crate::support::{bad_id, counting_table, on};

pub(crate) fn every_id_type_under_every_rule_at_the_edges() {
    let table = table_at(3, 100, 20, 0);
    for id_dtype in id_dtypes() {
        let (least, most) = id_range(id_dtype);
        let edges =
            [0, 99, -1, -100, 100, -101, 1 << 32, (1 << 32) + 5, -(1 << 32), 1 << 63, least, most];
        for bounds in ALL_BOUNDS {
            for id in edges.into_iter().filter(|id| (least..=most).contains(id)) {
                Case { id_dtype, bounds, ..Case::of([1, id, 2]) }.check_on_every_path(&table);
            }
        }
    }
}

pub(crate) fn a_narrow_negative_id_is_not_taken_for_a_high_row() {
    let table = table_at(0, 300, 4, 0);
    for ids in [[5, 127], [5, -1]] {
        let case = Case { id_dtype: DType::I8, bounds: Bounds::Strict, ..Case::of(ids) };
        for device in crate::writes::places() {
            let options = GatherOptions::new().bounds(case.bounds).check(true);
            match table.gather_with(&case.ids_on(device), &options) {
                Ok(rows) => assert_eq!((ids[1], rows.shape()), (127, &[2, 4][..])),
                refused => assert_eq!(bad_id(refused), (-1, 1, 300)),
            }
        }
    }
}

pub(crate) fn of_many_bad_ids_the_first_is_named() {
    let table = table_at(0, 10, 64, 0);
    for first in [0, 31, 4321, 8999] {
        let ids =
            (0..9000).map(|i| if i >= first && (i - first) % 3 == 0 { 9010 - i } else { i % 10 });
        for plan in ["auto", "order=on"] {
            Case { plan: plan.parse().unwrap(), ..Case::of(ids.clone()) }
                .check_on_every_path(&table);
        }
    }
}

pub(crate) fn very_wide_rows_of_zeros() {
    Case { bounds: Bounds::Zero, ..Case::of([1, -1, 2]) }
        .check_on_every_path(&table_at(1, 2, 40_000, 0));
}

pub(crate) fn a_bad_device_id_is_raised_once_by_whoever_asks_first() {
    for gpu in able_to(Operation::Gather) {
        let table = UnifiedTensor::new(counting_table(10, 2), gpu).unwrap();
        let (bad, good) = (on(gpu, &[4, 10, -11]), on(gpu, &[7]));
        let works = || assert_eq!(table.gather(&good).unwrap().to_vec::<u32>().unwrap(), [7, 7]);

        let rows = table.gather(&bad).unwrap();
        assert_eq!(bad_id(table.synchronize()), (10, 1, 10));
        assert_eq!(rows.to_vec::<u32>().unwrap(), [4, 4, 0, 0, 0, 0]);
        table.synchronize().unwrap();
        works();

        // The stream's next call raises it, and does nothing else.
        table.gather(&bad).unwrap().to_vec::<u32>().unwrap();
        let mut out = on(gpu, &[55u32, 55]);
        assert_eq!(bad_id(table.gather_into(&good, &mut out, &GatherOptions::new())), (10, 1, 10));
        assert_eq!(out.to_vec::<u32>().unwrap(), [55, 55]);
        works();

        table.gather(&bad).unwrap();
        assert_eq!(bad_id(table.close()), (10, 1, 10));
    }
}

pub(crate) fn a_bad_device_id_stays_with_its_table_and_stream() {
    for gpu in able_to(Operation::Gather) {
        let table = UnifiedTensor::new(counting_table(10, 1), gpu).unwrap();
        let other_table = table.to(gpu).unwrap();
        let streams: Vec<_> = (0..150).map(|_| Stream::new(gpu).unwrap()).collect();
        let on_stream = |stream| GatherOptions::new().stream(stream);
        for (stream, id) in streams.iter().zip(100i64..) {
            table.gather_with(&on(gpu, &[id]), &on_stream(stream)).unwrap();
            stream.synchronize().unwrap();
        }
        let good = on(gpu, &[1]);
        table.gather_with(&good, &GatherOptions::new().check(true)).unwrap();
        other_table.gather_with(&good, &on_stream(&streams[0]).check(true)).unwrap();
        for (stream, id) in streams.iter().zip(100..) {
            assert_eq!(bad_id(table.gather_with(&good, &on_stream(stream))), (id, 0, 10));
        }
        table.close().unwrap();
    }
}
