//! Writes and steps. The peers are right only because no id repeats within a batch.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hostgather::{Algorithm, Hyperparameters, Optimizer};
use rayon::prelude::*;

use crate::race::Races;
use crate::table::{Table, WIDTH, add};

/// Races `ours` against a loop and against rayon, which each call their own function with an id, its
/// row and its values.
fn change_rows<F: Fn(usize, &mut [f32], &[f32]) + Sync>(
    races: &mut Races,
    work: &str,
    (table, count): (&Table, usize),
    ours: impl Fn(&[usize], &[f32]),
    [serial, parallel]: [F; 2],
) {
    let values: Vec<_> = (0..count * WIDTH).map(|at| (at % 97) as f32 / 100.0 - 0.5).collect();
    // SAFETY: races run one at a time, and no id repeats within a batch.
    let change = |how: &F, (id, values)| how(id, unsafe { table.row_mut(id) }, values);
    races.run(
        work,
        count,
        &mut [
            ("hostgather", &mut |ids, answer| table.changing(ids, answer, || ours(ids, &values))),
            ("a loop", &mut |ids, answer| {
                let pairs = ids.iter().copied().zip(values.chunks_exact(WIDTH));
                table.changing(ids, answer, || pairs.for_each(|pair| change(&serial, pair)));
            }),
            ("rayon", &mut |ids, answer| {
                let pairs = ids.par_iter().copied().zip(values.par_chunks_exact(WIDTH));
                table.changing(ids, answer, || pairs.for_each(|pair| change(&parallel, pair)));
            }),
        ],
    );
}

pub fn write(races: &mut Races, table: &Table, count: usize) {
    let ours = |ids: &[usize], rows: &[f32]| table.ours.write(ids, rows).unwrap();
    let copy = |_, row: &mut [f32], values: &[f32]| row.copy_from_slice(values);
    change_rows(races, "write", (table, count), ours, [copy; 2]);
}

pub fn index_add(races: &mut Races, table: &Table, count: usize) {
    let ours = |ids: &[usize], rows: &[f32]| table.ours.index_add(ids, rows).unwrap();
    let add = |_, row: &mut [f32], values: &[f32]| add(row, values, 1.0);
    change_rows(races, "index_add", (table, count), ours, [add; 2]);
}

pub fn step(races: &mut Races, table: &Table, count: usize) {
    const RATE: f32 = 0.01;
    let settings = Hyperparameters::new(RATE.into());
    let optimizer = Optimizer::new(&table.ours, Algorithm::RowwiseAdagrad, settings).unwrap();
    let by_hand = [(); 2].map(|()| {
        // The bits of each row's sum of squares.
        let sums: Vec<_> = (0..races.rows()).map(|_| AtomicU32::new(0)).collect();
        move |id: usize, row: &mut [f32], gradient: &[f32]| {
            let squares = ndarray::aview1(gradient).dot(&ndarray::aview1(gradient));
            let sum = f32::from_bits(sums[id].load(Relaxed)) + squares / WIDTH as f32;
            sums[id].store(sum.to_bits(), Relaxed);
            add(row, gradient, -RATE / (sum.sqrt() + 1e-8));
        }
    });
    let ours = |ids: &[usize], gradients: &[f32]| optimizer.step(ids, gradients).unwrap();
    change_rows(races, "a step of row-wise Adagrad", (table, count), ours, by_hand);
}
