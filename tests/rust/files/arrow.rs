//! Arrow's C interfaces, against the Arrow crates.

use std::ptr::from_mut;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi, to_ffi};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::types::Int32Type;
use arrow_array::{Array, Int32Array, ListArray, RecordBatch, RecordBatchIterator, make_array};
use hostgather::{OpenOptions, Residency, Result, UnifiedTensor};

fn table_of(lists: &ListArray) -> Result<UnifiedTensor> {
    let (mut array, mut schema) = to_ffi(&lists.to_data()).unwrap();
    let (array, schema) = (from_mut(&mut array).cast(), from_mut(&mut schema).cast());
    // SAFETY: both were just exported.
    unsafe { hostgather::from_arrow(array, schema, &OpenOptions::new()) }
}

#[test]
fn one_chunk_comes_in_and_rows_go_out_without_a_copy() {
    let rows = [vec![0], vec![1, 2], vec![3, 4]].map(|row| Some(row.into_iter().map(Some)));
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(rows);
    assert!(table_of(&lists).unwrap_err().to_string().contains("row 1: ragged"));
    let table = table_of(&lists.slice(1, 2)).unwrap();
    let second = lists.values().as_primitive::<Int32Type>().values()[1..].as_ptr();
    drop(lists);
    assert_eq!(table.host().unwrap().as_ptr().addr(), second.addr());

    let rows = table.gather(&[1, 0]).unwrap();
    let start = rows.as_ptr().addr();
    let (mut array, mut schema) = (FFI_ArrowArray::empty(), FFI_ArrowSchema::empty());
    // SAFETY: both are room for their structs, and hold nothing that needs releasing.
    unsafe { rows.into_arrow(from_mut(&mut array).cast(), from_mut(&mut schema).cast()) }.unwrap();
    // SAFETY: both were just exported.
    let lists = make_array(unsafe { from_ffi(array, &schema) }.unwrap());
    let values = lists.as_fixed_size_list().values().as_primitive::<Int32Type>().values();
    assert_eq!((lists.len(), &values[..], values.as_ptr().addr()), (2, &[3, 4, 1, 2][..], start));
}

#[test]
fn a_stream_of_chunks_is_copied_unless_that_is_forbidden() {
    let open = |residency| {
        let column = |values: [i32; 2]| Arc::new(Int32Array::from(values.to_vec())) as _;
        let batch = RecordBatch::try_from_iter([("a", column([1, 2])), ("b", column([3, 4]))]);
        let batch = batch.unwrap();
        let batches =
            RecordBatchIterator::new([Ok(batch.slice(1, 1)), Ok(batch.clone())], batch.schema());
        let mut stream = FFI_ArrowArrayStream::new(Box::new(batches));
        let options = OpenOptions::new().residency(residency);
        // SAFETY: the stream was just exported.
        unsafe { hostgather::from_arrow_stream(from_mut(&mut stream).cast(), &options) }
    };
    assert_eq!(
        open(Residency::Auto).unwrap().host().unwrap().to_vec::<i32>().unwrap(),
        [2, 4, 1, 3, 2, 4]
    );
    assert!(open(Residency::Map).is_err());
}
