//! Offsets past 4 GiB in the buffers of every operation. They are sparse, so they cost little.
//!
//! Those that only a batch of gigabytes could reach are in `tests/cuda-sim/tests/sim/offsets.rs`.

use hostgather::{
    Algorithm, Array, ArrayMut, ArrayRef, Bags, DType, Device, Error, HostTensor, Hyperparameters,
    Layout, Optimizer, Pooling, Route, UnifiedTensor, WriteOptions,
};

use super::{GPU, planned};
use crate::support::sim::{set, simulated};
use crate::support::{gpus, layout, on, skip};

const FAR: usize = (4 << 30) + 64;

/// A table whose memory is not touched until it is written.
fn sparse(rows: Layout) -> HostTensor {
    let len = (rows.rows() - 1) * rows.row_stride() + rows.row_bytes();
    let mut memory = memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
    // SAFETY: the mapping becomes the owner of its own bytes.
    let storage = unsafe { HostTensor::from_raw_parts(memory.as_mut_ptr(), len, true, memory) };
    storage.unwrap().view(0, rows).unwrap()
}

/// Two rows of four numbers, more than 4 GiB apart.
fn far_apart(dtype: DType) -> Layout {
    layout(&[2, 4], dtype).with_row_stride(FAR).unwrap()
}

/// Device memory for [`far_apart`] rows.
struct FarRows(Array);

impl FarRows {
    fn new(gpu: Device) -> Option<Self> {
        match Array::empty(&[FAR + 32], DType::U8, gpu) {
            Err(Error::OutOfMemory { .. }) => skip("the GPU has no room for 4 GiB"),
            memory => return Some(Self(memory.unwrap())),
        }
        None
    }

    fn as_out(&mut self, dtype: DType) -> ArrayMut<'_> {
        ArrayMut::from(&mut self.0).view(0, &far_apart(dtype)).unwrap()
    }

    fn as_f32(&self) -> ArrayRef<'_> {
        ArrayRef::from(&self.0).view(0, &far_apart(DType::F32)).unwrap()
    }

    fn first_of_each<T: hostgather::Element>(&self, dtype: DType) -> [T; 2] {
        [0, FAR].map(|offset| {
            let first = ArrayRef::from(&self.0).view(offset, &layout(&[1], dtype)).unwrap();
            on(Device::CPU, first).to_vec().unwrap()[0]
        })
    }
}

/// A far-apart table with rows of ones and of twos.
fn ones_and_twos(gpu: Device) -> UnifiedTensor {
    let table = UnifiedTensor::new(sparse(far_apart(DType::F32)), gpu).unwrap();
    table.write(&[0, 1], &[1f32, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]).unwrap();
    table
}

fn first_of_each(table: &UnifiedTensor) -> [f32; 2] {
    [0, 1].map(|id| table.gather(&[id]).unwrap().to_vec().unwrap()[0])
}

#[test]
fn gathers_writes_and_sums_reach_rows_past_4_gib() {
    for gpu in gpus().into_iter().take(1) {
        let Some(mut rows) = FarRows::new(gpu) else { return };
        let table = ones_and_twos(gpu);
        for (ids, plan) in [([1, 0], "order=off"), ([0, 1], "order=on"), ([1, 1], "order=on")] {
            let (options, expected) = (planned(plan), ids.map(|id| id as f32 + 1.0));
            let (ids, widened) = (on(gpu, &ids), options.clone().dtype(DType::F64));
            table.gather_into(&ids, rows.as_out(DType::F64), &widened).unwrap();
            assert_eq!(rows.first_of_each::<f64>(DType::F64), expected.map(f64::from));
            table.gather_into(&ids, rows.as_out(DType::F32), &options).unwrap();
            assert_eq!(rows.first_of_each::<f32>(DType::F32), expected);
        }

        table.gather_into(&on(gpu, &[0, 1]), rows.as_out(DType::F32), &planned("auto")).unwrap();
        let direct = WriteOptions::new().route(Route::Direct);
        table.write_with(&on(gpu, &[1, 0]), rows.as_f32(), &direct).unwrap();
        assert_eq!(first_of_each(&table), [2.0, 1.0]);
        table.index_add_with(&on(gpu, &[1, 1]), rows.as_f32(), &direct).unwrap();
        assert_eq!(first_of_each(&table), [2.0, 4.0]);
    }
}

#[test]
fn pooling_and_steps_reach_rows_and_state_past_4_gib() {
    for gpu in gpus().into_iter().take(1) {
        let Some(mut rows) = FarRows::new(gpu) else { return };
        let (table, ids, offsets) = (ones_and_twos(gpu), on(gpu, &[0, 1, 1]), on(gpu, &[0, 1]));
        let bags = || Bags::new(&ids).offsets(&offsets);
        table.gather_pooled_into(&bags(), rows.as_out(DType::F32), &planned("auto")).unwrap();
        assert_eq!(rows.first_of_each::<f32>(DType::F32), [1.0, 4.0]);

        // The pooled rows serve as gradients. With betas of zero, Adam's state is the last gradient
        // and its square, and each row moves by the learning rate.
        let state = [(); 2].map(|()| UnifiedTensor::from(sparse(far_apart(DType::F32))));
        let mut settings = Hyperparameters::new(0.5);
        settings.betas = (0.0, 0.0);
        let adam = Optimizer::with_state(&table, Algorithm::Adam, settings, &state.each_ref());
        let direct = WriteOptions::new().route(Route::Direct);
        adam.unwrap().step_pooled(&bags().mode(Pooling::Max), rows.as_f32(), &direct).unwrap();
        assert_eq!(state.each_ref().map(first_of_each), [[1.0, 4.0], [1.0, 16.0]]);
        assert_eq!(first_of_each(&table), [0.5, 1.5]);
    }
}

#[test]
fn a_cache_above_4_gib_keeps_its_last_rows_apart_from_its_first() {
    const ROW_BYTES: usize = 64 << 10;
    const ROWS: usize = (4 << 30) / ROW_BYTES + 2;
    simulated("", || {
        let table = UnifiedTensor::new(sparse(layout(&[ROWS, ROW_BYTES], DType::U8)), GPU).unwrap();
        // The first fill would take minutes, so it is told to succeed without running.
        set("fail=cuLaunchKernel:1:0");
        assert_eq!(table.cache(GPU, 5 << 30, None).unwrap(), ROWS);

        let ids = on(GPU, &[1, ROWS - 1]);
        let values = [[1u8; ROW_BYTES], [2; ROW_BYTES]].concat();
        table.write(&ids, &on(GPU, &values)).unwrap();
        assert!(table.gather(&ids).unwrap().to_vec::<u8>().unwrap() == values);
        assert_eq!(table.stats().unwrap().cache_hits, 2);
    });
}
