//! The same ids from several tables, in one call.

use hostgather::{ArrayMut, ArrayRef, DType, Device, GatherOptions, HostTensor, UnifiedTensor};

use crate::devices::accelerators;
use crate::oracle::table_at;
use crate::support::{bad_id, bytes_of, on, rows_of};

fn places() -> impl Iterator<Item = Device> {
    [Device::CPU].into_iter().chain(accelerators().into_iter().take(1))
}

pub(crate) fn several_tables_give_what_each_gives_alone_under_any_plan() {
    let tables = [(0, 50, 64, 0), (3, 41, 7, 2), (16, 50, 700, 16), (0, 90, 0, 0), (1, 50, 1, 0)]
        .map(|(misalignment, rows, row_bytes, gap)| table_at(misalignment, rows, row_bytes, gap));
    let mut random = fastrand::Rng::with_seed(1);
    for device in places() {
        tables[2].cache(device, 9000, None).unwrap();
        tables[4].set_plan(device, "route=staged".parse().unwrap()).unwrap_or_default();
        let all: Vec<_> = tables.iter().chain(&tables[..1]).collect();
        for (count, plan) in [(0, "auto"), (1, "auto"), (333, "order=on"), (1500, "sms=3")] {
            let ids: Vec<usize> = (0..count).map(|_| random.usize(..41)).collect();
            let options = GatherOptions::new().device(device).plan(plan.parse().unwrap());
            for ids_device in [Device::CPU, device] {
                let given = on(ids_device, &ids);
                let rows = UnifiedTensor::gather_each(&all, &(&given).into(), &options).unwrap();
                for (table, rows) in all.iter().zip(&rows) {
                    assert_eq!(bytes_of(rows), rows_of(table.host().unwrap(), &ids), "{plan}");
                }
            }
        }
    }
}

pub(crate) fn several_tables_are_converted_or_copied_together() {
    let wide = UnifiedTensor::from(HostTensor::from_vec(vec![1f64, 2., 3., 4.], &[2, 2]).unwrap());
    let plain = UnifiedTensor::from(HostTensor::from_vec(vec![5f32, 6.], &[2]).unwrap());
    for device in places() {
        let (ids, options) = (on(device, &[1, -2, 1]), GatherOptions::new().dtype(DType::F32));
        let rows = UnifiedTensor::gather_each(&[&wide, &plain], &(&ids).into(), &options).unwrap();
        assert_eq!(rows[0].to_vec::<f32>().unwrap(), [3., 4., 1., 2., 3., 4.]);
        assert_eq!(rows[1].to_vec::<f32>().unwrap(), [6., 5., 6.]);
    }
}

pub(crate) fn an_id_that_several_tables_lack_is_raised_once() {
    let tables = [table_at(0, 9, 1, 0), table_at(0, 5, 1, 0), table_at(0, 4, 1, 0)];
    let (all, checked) = (tables.each_ref(), GatherOptions::new().check(true));
    for device in places() {
        let ids = on(device, &[0, 7]);
        assert_eq!(bad_id(UnifiedTensor::gather_each(&all, &(&ids).into(), &checked)), (7, 1, 5));
        tables.iter().for_each(|table| table.synchronize().unwrap());
    }
    let mut outs = [[0u8; 2]; 3];
    let mut views = outs.each_mut().map(ArrayMut::from);
    bad_id(UnifiedTensor::gather_each_into(&all, &ArrayRef::from(&[0, 4]), &mut views, &checked));
    assert_eq!(outs, [[0; 2]; 3]);
}
