//! Calls that make no sense get an error that says why, on every route.

use hostgather::{Array, ArrayRef, DType, GatherOptions, Operation, Route, Stream, UnifiedTensor};

use crate::devices::{accelerators, can};
use crate::oracle::Path;
use crate::support::{assert_refused, counting_table, layout, on};

pub(crate) fn ids_and_outputs_are_checked() {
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

pub(crate) fn options_must_agree_with_the_arrays() {
    let (table, options) = (UnifiedTensor::from(counting_table(4, 1)), GatherOptions::new);
    assert_refused(
        table.gather_with(&[0], &options().route(Route::Direct)),
        "cannot put rows on cpu",
    );
    let gpus = accelerators();
    for &gpu in &gpus {
        let ids = on(gpu, &[0i64, 1]);
        assert_refused(table.gather_with(&ids, &options().max_sms(0)), "at least 1");
        assert_refused(
            table.gather_into(&ids, &mut vec![0u32; 2], &options().device(gpu)),
            "out is on cpu",
        );
        let misaligned = ArrayRef::from(&ids).view(4, &layout(&[1], DType::I64)).unwrap();
        if can(gpu, Operation::Gather) {
            assert_refused(table.gather(misaligned), "aligned to 8 bytes");
        }
        assert_refused(ids.as_slice::<i64>(), "copy it to the host");
    }
    if let [first, second, ..] = gpus[..] {
        let elsewhere = options().stream(&Stream::new(first).unwrap());
        assert_refused(
            table.gather_with(&on(second, &[0]), &elsewhere),
            &format!("the stream belongs to {first}"),
        );
    }
}
