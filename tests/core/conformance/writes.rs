//! Writing rows, and seeing them on every route.

use hostgather::{ArrayRef, Bounds, DType, Device, Error, HostTensor, UnifiedTensor, WriteOptions};

use super::{Path, oracle};
use crate::support::{assert_refused, bad_id, counting_table, gpus, on};

fn places() -> impl Iterator<Item = Device> {
    [Device::CPU].into_iter().chain(gpus())
}

#[test]
fn writes_follow_the_bounds_rule_and_the_last_id_wins() {
    let ids = [2i64, -1, 7, 2, 0];
    for (device, bounds) in
        places().flat_map(|device| [(device, Bounds::Zero), (device, Bounds::Remainder)])
    {
        let table = UnifiedTensor::from(counting_table(5, 1));
        let values = [10u32, 11, 12, 13, 14];
        table
            .write_with(
                &on(device, &ids),
                &on(device, &values),
                &WriteOptions::new().bounds(bounds),
            )
            .unwrap();
        let mut expected = [0, 1, 2, 3, 4];
        for (id, value) in ids.into_iter().zip(values) {
            oracle(id.into(), 5, bounds).into_iter().for_each(|row| expected[row] = value);
        }
        assert_eq!(table.host().to_vec::<u32>().unwrap(), expected);
    }
}

#[test]
fn a_write_with_a_bad_id_changes_nothing() {
    for device in places() {
        let table = UnifiedTensor::from(counting_table(3, 1));
        assert_eq!(bad_id(table.write(&on(device, &[0, -1, 3]), &[7u32, 8, 9])), (3, 2, 3));
        assert_eq!(table.host().to_vec::<u32>().unwrap(), [0, 1, 2]);
    }
}

#[test]
fn a_write_on_many_threads_keeps_the_last_of_repeated_ids_whole() {
    let table = UnifiedTensor::from(counting_table(500, 256));
    let ids: Vec<usize> = (0..4000).map(|i| i * 7 % 400).collect();
    let values: Vec<u32> = (1000..5000).flat_map(|value| [value; 256]).collect();
    table.write(&ids, &values).unwrap();
    let last = |row| ids.iter().rposition(|&id| id == row).map_or(row, |position| 1000 + position);
    let expected: Vec<_> = (0..500).flat_map(|row| [last(row) as u32; 256]).collect();
    assert!(table.host().to_vec::<u32>().unwrap() == expected);
}

#[test]
fn a_write_waits_for_queued_gathers_and_shows_in_later_ones() {
    for path in Path::all() {
        let table = UnifiedTensor::from(counting_table(4, 2));
        let column = UnifiedTensor::from(table.host().slice_columns(1..2).unwrap());
        let gather =
            || table.gather_with(&on(path.ids_on, &[3]), &path.options().check(false)).unwrap();
        let before = gather();
        column.write(&[3], &[77u32]).unwrap();
        let after = gather();
        assert_eq!(
            [before, after].map(|rows| rows.to_vec::<u32>().unwrap()),
            [[3, 3], [3, 77]],
            "{path:?}"
        );
    }
}

#[test]
fn rows_may_be_written_from_the_table_itself() {
    let table = UnifiedTensor::from(counting_table(3, 1));
    // SAFETY: the library reads the values before it changes any of them.
    let values = unsafe {
        ArrayRef::from_raw_parts(Device::CPU, table.host().as_ptr(), &[3, 1], DType::U32)
    };
    table.write(&[1, 2, 0], values.unwrap()).unwrap();
    assert_eq!(table.host().to_vec::<u32>().unwrap(), [2, 0, 1]);
}

#[test]
fn writes_that_do_not_fit_are_refused() {
    let table = UnifiedTensor::from(counting_table(3, 2));
    assert_refused(table.write(&[0, 1], &[1u32, 2, 3]), "must have shape [2, 2], not [3]");
    assert_refused(table.write(&[0], &[1f32, 2.0]), "must be uint32, not float32");
    assert_refused(table.write(&[0.0], &[1u32, 2]), "ids must be integers");

    static BYTES: [u8; 4] = [1, 2, 3, 4];
    // SAFETY: the bytes are static, and are not borrowed as writable.
    let constant = unsafe { HostTensor::from_raw_parts(BYTES.as_ptr().cast_mut(), 4, false, ()) };
    assert!(matches!(
        UnifiedTensor::from(constant.unwrap()).write(&[0], &[9u8]),
        Err(Error::ReadOnly)
    ));
}
