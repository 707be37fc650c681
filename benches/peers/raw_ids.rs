//! Maps of raw ids and tables that grow, beside the standard map with a fast hash.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use hostgather::{DynamicOptions, DynamicTable, GatherOptions, IdMap};

use crate::race::Races;
use crate::table::{WIDTH, row};

/// Spreads numbers out, so that neither side can use them as positions.
fn raw(ids: &[usize]) -> Vec<i64> {
    ids.iter().map(|&id| ((id as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 1) as i64).collect()
}

/// The raw ids of all rows, and a map from each to its row.
fn known(races: &Races) -> (Vec<i64>, HashMap<i64, usize, FixedState>) {
    let all = raw(&Vec::from_iter(0..races.rows()));
    let map = all.iter().copied().zip(0..).collect();
    (all, map)
}

pub fn look_up(races: &mut Races) {
    let (all, theirs) = known(races);
    let ours = IdMap::new(&all).unwrap();
    for count in races.batch_sizes() {
        races.run(
            "IdMap::to_rows",
            count,
            &mut [
                ("hostgather", &mut |ids, answer| {
                    let rows = ours.to_rows(&raw(ids)).unwrap();
                    answer.give_with(|| {
                        rows.as_slice::<i64>().unwrap().iter().map(|&row| row as f32).collect()
                    });
                }),
                ("HashMap", &mut |ids, answer| {
                    let rows: Vec<_> = raw(ids).iter().map(|id| theirs[id]).collect();
                    answer.give_with(|| rows.iter().map(|&row| row as f32).collect());
                }),
            ],
        );
    }
}

pub fn growing_table(races: &mut Races) {
    let ((all, map), options) = (known(races), GatherOptions::new());
    let ours = DynamicTable::new(WIDTH, DynamicOptions::new()).unwrap();
    let copy = ours.gather(&ours.admit(&all, None).unwrap(), &options).unwrap();
    let cells = copy.as_slice().unwrap();
    for count in races.batch_sizes() {
        let [mut a, mut b] = [(); 2].map(|()| vec![0f32; count * WIDTH]);
        races.run(
            "DynamicTable::gather_into",
            count,
            &mut [
                ("hostgather", &mut |ids, answer| {
                    ours.gather_into(&raw(ids), &mut a, &options).unwrap();
                    answer.give(&a);
                }),
                ("HashMap and a loop", &mut |ids, answer| {
                    let rows: Vec<_> = raw(ids).iter().map(|id| map[id]).collect();
                    b.chunks_exact_mut(WIDTH)
                        .zip(rows)
                        .for_each(|(out, at)| out.copy_from_slice(row(cells, at)));
                    answer.give(&b);
                }),
            ],
        );
    }
}
