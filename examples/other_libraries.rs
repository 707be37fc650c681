//! Gathering straight into ndarray's memory on the host, and into cudarc's on a GPU.
//!
//!     cargo run --example other_libraries

use std::error::Error;
use std::ptr::with_exposed_provenance_mut as pointer;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use hostgather::{
    ArrayMut, ArrayRef, DType, Device, GatherOptions, HostTensor, Stream, UnifiedTensor,
};
use ndarray::{Array2, ArrayView2};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WIDTH: usize = 3;

fn with_ndarray(table: &UnifiedTensor, ids: &[i64]) -> Result<Array2<f32>> {
    // A view of the library's own result.
    let rows = table.gather(ids)?;
    let view = ArrayView2::from_shape((ids.len(), WIDTH), rows.as_slice::<f32>()?)?;

    // Or an array that ndarray owns.
    let mut owned = Array2::<f32>::zeros((ids.len(), WIDTH));
    table.gather_into(ids, owned.as_slice_mut().expect("it is new"), &GatherOptions::new())?;
    assert_eq!(owned, view);
    Ok(owned)
}

/// Queues the gather on cudarc's `stream`. candle keeps its CUDA tensors in such slices too.
fn with_cudarc(
    table: &UnifiedTensor,
    ids: &CudaSlice<i64>,
    rows: &mut CudaSlice<f32>,
    stream: &CudaStream,
) -> Result<()> {
    let gpu = Device::cuda(stream.context().ordinal().try_into()?);
    let (id_count, element_count) = (ids.len(), rows.len());
    // Dropping these guards tells cudarc that the work queued so far uses the slices.
    let ((ids, _reading), (rows, _writing)) = (ids.device_ptr(stream), rows.device_ptr_mut(stream));
    // SAFETY: the addresses are those of such arrays in the GPU's primary context, as the stream is.
    // cudarc frees a slice only after the work that it knows to use it.
    let (ids, rows, stream) = unsafe {
        (
            ArrayRef::from_raw_parts(gpu, pointer(ids as usize), &[id_count], DType::I64)?,
            ArrayMut::from_raw_parts(gpu, pointer(rows as usize), &[element_count], DType::F32)?,
            Stream::from_raw(gpu, stream.cu_stream().expose_provenance()),
        )
    };
    Ok(table.gather_into(ids, rows, &GatherOptions::new().stream(&stream))?)
}

fn main() -> Result<()> {
    let values = (0..4 * WIDTH).map(|value| value as f32).collect();
    let (table, ids) = (UnifiedTensor::from(HostTensor::from_vec(values, &[4, WIDTH])?), [3, 1]);
    let on_host = with_ndarray(&table, &ids)?;
    assert_eq!(on_host, ndarray::array![[9., 10., 11.], [3., 4., 5.]]);
    println!("{on_host}");
    if Device::auto().is_cpu() {
        println!("SKIPPED cudarc: there is no GPU");
        return Ok(());
    }

    let stream = CudaContext::new(0)?.default_stream();
    let (ids, mut rows) = (stream.clone_htod(&ids)?, stream.clone_htod(&[0f32; 2 * WIDTH])?);
    with_cudarc(&table, &ids, &mut rows, &stream)?;
    table.synchronize()?;
    assert_eq!(Some(&stream.clone_dtoh(&rows)?[..]), on_host.as_slice());
    Ok(())
}

#[test]
fn both_libraries_get_the_rows() {
    // The simulated driver has no `cuMemAllocAsync`, which cudarc would otherwise use.
    // SAFETY: this is the only test, so no other thread reads the environment.
    unsafe { std::env::set_var("CUDA_SIM", "profile=no-pools") };
    main().unwrap();
}
