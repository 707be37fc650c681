//! Calls that make no sense get an error that says why, on every route.

use hostgather::{
    Array, ArrayMut, ArrayRef, DType, Device, GatherOptions, HostTensor, Route, Stream,
    UnifiedTensor,
};

use super::Path;
use crate::support::{assert_refused, counting_table, gpus, layout, on};

#[test]
fn ids_and_outputs_are_checked() {
    let table = UnifiedTensor::from(counting_table(4, 3));
    for path in Path::all() {
        let (ids, options) = (on(path.ids_on, &[0i64, 1, 2, 3]), path.options());
        let into = |shape: &[usize], dtype| {
            table.gather_into(
                &ids,
                &mut Array::empty(shape, dtype, path.rows_on).unwrap(),
                &options,
            )
        };
        into(&[12], DType::U32).unwrap();
        assert_refused(into(&[11], DType::U32), "out must have shape [4, 3], not [11]");
        assert_refused(into(&[3, 4], DType::U32), "out must have shape [4, 3], not [3, 4]");
        assert_refused(into(&[4, 3], DType::F32), "out must be uint32, not float32");
        assert_refused(
            table.gather_with(&on(path.ids_on, &[0f32]), &options),
            "ids must be integers, not float32",
        );
        let every_other = layout(&[2], DType::I64).with_row_stride(16).unwrap();
        let strided = ArrayRef::from(&ids).view(0, &every_other).unwrap();
        assert_refused(table.gather_with(strided, &options), "ids must be contiguous");
    }
}

#[test]
fn an_output_may_not_be_the_table() {
    let table = UnifiedTensor::from(counting_table(4, 3));
    // SAFETY: the call refuses the array before it writes to it.
    let out = unsafe {
        ArrayMut::from_raw_parts(Device::CPU, table.host().unwrap().as_ptr(), &[1, 3], DType::U32)
    };
    assert_refused(
        table.gather_into(&[2], out.unwrap(), &GatherOptions::new()),
        "overlaps the table",
    );
}

#[test]
fn options_must_agree_with_the_arrays() {
    let (table, options) = (UnifiedTensor::from(counting_table(4, 1)), GatherOptions::new);
    assert_refused(
        table.gather_with(&[0], &options().route(Route::Direct)),
        "cannot put rows on cpu",
    );
    let gpus = gpus();
    for &gpu in &gpus {
        let ids = on(gpu, &[0i64, 1]);
        assert_refused(table.gather_with(&ids, &options().max_sms(0)), "at least 1");
        assert_refused(
            table.gather_into(&ids, &mut vec![0u32; 2], &options().device(gpu)),
            "out is on cpu",
        );
        let misaligned = ArrayRef::from(&ids).view(4, &layout(&[1], DType::I64)).unwrap();
        assert_refused(table.gather(misaligned), "aligned to 8 bytes");
        assert_refused(ids.as_slice::<i64>(), "copy it to the host");
    }
    if let [first, second, ..] = gpus[..] {
        let elsewhere = options().stream(&Stream::new(first).unwrap());
        assert_refused(
            table.gather_with(&on(second, &[0]), &elsewhere),
            "the stream belongs to cuda:0",
        );
    }
}

#[test]
fn views_stay_inside_their_table() {
    let table = counting_table(4, 3);
    assert_refused(table.slice_rows(2..5), "2..5 is not a range of axis 0");
    assert_refused(
        table.slice_rows(0..2).unwrap().view(4, layout(&[6], DType::U32)),
        "there are 24 in all",
    );
    assert_refused(HostTensor::from_vec(vec![0u8; 5], &[2, 3]), "5 values do not have the shape");
    assert_eq!(table.slice_columns(1..2).unwrap().slice_rows(4..4).unwrap().shape(), [0, 1]);
}

#[test]
fn device_names() {
    let names = ["cpu", "cuda", "cuda:3"].map(|name| name.parse::<Device>().unwrap());
    assert_eq!(names, [Device::CPU, Device::cuda(0), Device::cuda(3)]);
    assert_refused("tpu:0".parse::<Device>(), "cuda[:N]");
    assert_refused("cuda:-1".parse::<Device>(), "needs a number");
    assert_refused(UnifiedTensor::new(counting_table(1, 1), Device::cuda(99)), "is unavailable");
}
