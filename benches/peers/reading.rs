//! Gathers, pooling, collections and loaders.

use std::ptr::NonNull;
use std::sync::Arc;

use arrow_array::{FixedSizeBinaryArray, UInt64Array, cast::AsArray};
use half::{f16, slice::HalfBitsSliceExt, slice::HalfFloatSliceExt};
use hostgather::{
    Bags, Collection, CollectionTable, DType, GatherOptions, HostTensor, Loader, LoaderOptions,
    Numa, UnifiedTensor,
};
use ndarray::{ArrayView2, Axis};
use rayon::prelude::*;

use crate::race::Races;
use crate::table::{Table, WIDTH, add, row};

/// Races `ours` against a loop and against rayon, which call `fill` with the number of each output row.
fn fill_rows(
    races: &mut Races,
    work: &str,
    (count, rows_out): (usize, usize),
    mut ours: impl FnMut(&[usize], &mut [f32]),
    fill: impl Fn(&[usize], usize, &mut [f32]) + Sync,
) {
    let [mut a, mut b, mut c] = [(); 3].map(|()| vec![0f32; rows_out * WIDTH]);
    races.run(
        work,
        count,
        &mut [
            ("hostgather", &mut |ids, answer| {
                ours(ids, &mut a);
                answer.give(&a);
            }),
            ("a loop", &mut |ids, answer| {
                b.chunks_exact_mut(WIDTH).enumerate().for_each(|(at, out)| fill(ids, at, out));
                answer.give(&b);
            }),
            ("rayon", &mut |ids, answer| {
                c.par_chunks_exact_mut(WIDTH).enumerate().for_each(|(at, out)| fill(ids, at, out));
                answer.give(&c);
            }),
        ],
    );
}

/// The table's cells, for the peers of this file.
fn cells(table: &Table) -> &[f32] {
    // SAFETY: races run one at a time, and none in this file writes.
    unsafe { table.cells() }
}

pub fn gather(races: &mut Races, table: &Table, count: usize) {
    let (cells, options) = (cells(table), GatherOptions::new());
    fill_rows(
        races,
        "gather_into",
        (count, count),
        |ids, out| table.ours.gather_into(ids, out, &options).unwrap(),
        |ids, at, out| out.copy_from_slice(row(cells, ids[at])),
    );
}

pub fn allocate_and_gather(races: &mut Races, table: &Table, count: usize) {
    let matrix = ArrayView2::from_shape((races.rows(), WIDTH), cells(table)).unwrap();
    let start = NonNull::new(table.host.as_ptr()).unwrap();
    let owner = Arc::new(std::panic::AssertUnwindSafe(table.host.clone()));
    // SAFETY: the buffer holds a clone of the table, and nothing writes to it during this race.
    let bytes =
        unsafe { arrow_buffer::Buffer::from_custom_allocation(start, 4 * matrix.len(), owner) };
    let arrow = FixedSizeBinaryArray::new(4 * WIDTH as i32, bytes, None);
    races.run(
        "gather",
        count,
        &mut [
            ("hostgather", &mut |ids, answer| {
                answer.give(table.ours.gather(ids).unwrap().as_slice().unwrap())
            }),
            ("ndarray's select", &mut |ids, answer| {
                answer.give(matrix.select(Axis(0), ids).as_slice().unwrap())
            }),
            ("Arrow's take", &mut |ids, answer| {
                let ids = UInt64Array::from_iter_values(ids.iter().map(|&id| id as u64));
                let rows = arrow_select::take::take(&arrow, &ids, None).unwrap();
                answer.give(bytemuck::cast_slice(rows.as_fixed_size_binary().value_data()));
            }),
        ],
    );
}

pub fn convert(races: &mut Races, table: &Table, count: usize) {
    let (cells, options) = (cells(table), GatherOptions::new().dtype(DType::F32));
    let host = HostTensor::build(table.host.shape(), DType::F16, Numa::default(), |bytes| {
        bytemuck::cast_slice_mut::<_, u16>(bytes)
            .reinterpret_cast_mut::<f16>()
            .convert_from_f32_slice(cells);
        Ok(())
    });
    let host = host.unwrap();
    // SAFETY: the table has that many, and nothing writes it.
    let halves: &[f16] = unsafe { std::slice::from_raw_parts(host.as_ptr().cast(), cells.len()) };
    let ours = UnifiedTensor::from(host);
    fill_rows(
        races,
        "gather_into from f16",
        (count, count),
        |ids, out| ours.gather_into(ids, out, &options).unwrap(),
        |ids, at, out| halves[ids[at] * WIDTH..][..WIDTH].convert_to_f32_slice(out),
    );
}

fn sum_rows(cells: &[f32], ids: &[usize], sum: &mut [f32]) {
    sum.fill(0.0);
    ids.iter().for_each(|&id| add(sum, row(cells, id), 1.0));
}

pub fn pool(races: &mut Races, table: &Table, count: usize) {
    const LENGTH: usize = 10;
    let (cells, options) = (cells(table), GatherOptions::new());
    let offsets: Vec<_> = (0..count).step_by(LENGTH).collect();
    fill_rows(
        races,
        "pooling bags of 10",
        (count, offsets.len()),
        |ids, out| {
            table.ours.gather_pooled_into(&Bags::new(ids).offsets(&offsets), out, &options).unwrap()
        },
        |ids, bag, out| sum_rows(cells, &ids[offsets[bag]..][..LENGTH], out),
    );
}

pub fn collection(races: &mut Races, table: &Table, count: usize) {
    const TABLES: usize = 10;
    const LENGTH: usize = 2;
    let (cells, options) = (cells(table), GatherOptions::new());
    // All are over the same rows, so that any id suits any of them.
    let member = |at| CollectionTable::new(&table.host.clone().into(), [format!("feature {at}")]);
    let ours = Collection::new((0..TABLES).map(member)).unwrap();
    let offsets: Vec<_> = (0..count).step_by(LENGTH).collect();
    let bags = offsets.len() / TABLES;
    fill_rows(
        races,
        "a collection of 10, bags of 2",
        (count, offsets.len()),
        |ids, out| {
            ours.gather_pooled_into(&Bags::new(ids).offsets(&offsets), out, &options).unwrap()
        },
        |ids, at, out| {
            sum_rows(cells, &ids[offsets[at % TABLES * bags + at / TABLES]..][..LENGTH], out)
        },
    );
}

/// The time includes making the loader.
pub fn epoch(races: &mut Races, table: &Table, count: usize) {
    const BATCHES: usize = 100;
    let (cells, tables) =
        (cells(table), [("x", Arc::new(UnifiedTensor::from(table.host.clone())))]);
    let batch = count.min(races.rows() / BATCHES / 2);
    let [mut serial, mut parallel] = [(); 2].map(|()| vec![0f32; batch * WIDTH]);
    let copy = |(out, &id): (&mut [f32], &usize)| out.copy_from_slice(row(cells, id));
    races.run(
        "a loader's 100 batches",
        BATCHES * batch,
        &mut [
            ("hostgather", &mut |ids, answer| {
                let loader = Loader::new(tables.clone(), ids, &LoaderOptions::new(batch)).unwrap();
                for made in loader.epoch(0).unwrap() {
                    answer.give(made.unwrap()["x"].as_slice().unwrap());
                }
            }),
            ("a loop", &mut |ids, answer| {
                for ids in ids.chunks(batch) {
                    serial.chunks_exact_mut(WIDTH).zip(ids).for_each(copy);
                    answer.give(&serial);
                }
            }),
            ("rayon", &mut |ids, answer| {
                for ids in ids.chunks(batch) {
                    parallel.par_chunks_exact_mut(WIDTH).zip(ids).for_each(copy);
                    answer.give(&parallel);
                }
            }),
        ],
    );
}
