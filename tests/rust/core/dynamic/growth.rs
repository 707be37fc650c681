//! Growing beside devices, threads and forks, and when memory runs out.

use hostgather::*;

use super::{ids_of, rows_of, zeros};
use crate::support::process::{forked, isolated, memory};
use crate::support::{gpus, on};

#[test]
fn a_table_grows_and_reuses_rows_under_queued_work() {
    for gpu in gpus() {
        let (table, _) = zeros(64, DynamicOptions::new());
        let adagrad = DynamicOptimizer::new(&table, Algorithm::Adagrad, Hyperparameters::new(1.0));
        let (adagrad, stream) = (adagrad.unwrap(), Stream::new(gpu).unwrap());
        let (mut read, gradients) = (Vec::new(), on(gpu, &vec![-1f32; 64 * 300]));
        for round in 0..12 {
            let ids: Vec<i64> = (300 * round..300 * round + 300).collect();
            let lookup = table.admit(&on(gpu, &ids), Some(&stream)).unwrap();
            adagrad.step(&lookup, &gradients, &WriteOptions::new().stream(&stream)).unwrap();
            read.push(table.gather(&lookup, &GatherOptions::new().stream(&stream)).unwrap());
            drop(lookup);
            table.remove(&ids[..100 * (round as usize % 2)]).unwrap();
            table.admit(&(0..50).map(|id| !(50 * round + id)).collect::<Vec<_>>(), None).unwrap();
        }
        for rows in read {
            assert_eq!((rows.device(), rows.to_vec::<f32>().unwrap()), (gpu, vec![1.0; 64 * 300]));
        }
        let trained: Vec<_> =
            ids_of(&table).iter().flat_map(|&id| [f32::from(id >= 0); 64]).collect();
        assert!(table.save().unwrap()["rows"].to_vec::<f32>().unwrap() == trained);
        assert!(adagrad.save().unwrap()["sum"].to_vec::<f32>().unwrap() == trained);
    }
}

#[test]
fn threads_lose_no_id_and_no_step() {
    let (table, sgd) = zeros(16, DynamicOptions::new());
    let all: Vec<i64> = (0..20_000).collect();
    std::thread::scope(|scope| {
        for batch in [130, 500, 4500] {
            let (table, sgd, all) = (&table, &sgd, &all);
            scope.spawn(move || {
                for ids in all.chunks(batch) {
                    let lookup = table.admit(ids, None).unwrap();
                    sgd.step(&lookup, &vec![-1f32; 16 * ids.len()], &WriteOptions::new()).unwrap();
                }
            });
        }
    });
    assert!(ids_of(&table) == all && rows_of(&table, &all) == vec![3.0; 16 * all.len()]);
}

#[test]
fn growing_takes_no_second_copy_and_a_shortage_loses_nothing() {
    isolated(&[], || {
        let (table, sgd) = zeros(4096, DynamicOptions::new());
        let before = memory("Pss");
        for first in (0..4000).step_by(100) {
            let lookup = table.admit(&(first..first + 100).collect::<Vec<i64>>(), None).unwrap();
            if first == 0 {
                sgd.step(&lookup, &vec![-1f32; 100 * 4096], &WriteOptions::new()).unwrap();
            }
        }
        if let (Some(before), Some(after)) = (before, memory("Pss")) {
            assert!(after - before < 4000 * 4096 * 4 + (12 << 20), "{before} {after}");
        }

        let wide =
            DynamicTable::new(1 << 22, DynamicOptions::new().init(Init::Normal { std: 0.0 }));
        let wide = wide.unwrap();
        wide.admit(&[-1], None).unwrap();
        let too_many: Vec<i64> = (0..1 << 20).collect();
        assert!(matches!(wide.admit(&too_many, None), Err(Error::OutOfMemory { .. })));
        wide.admit(&[7], None).unwrap();
        assert_eq!(ids_of(&wide), [-1, 7]);

        forked(|| assert!(table.admit(&[-5], None).unwrap_err().to_string().contains("forked")));
        assert_eq!((table.len().unwrap(), rows_of(&table, &[99])), (4000, vec![1.0; 4096]));
    });
}

#[test]
fn a_row_with_no_id_stays_out_of_a_larger_index() {
    let (table, _) = zeros(1, DynamicOptions::new());
    // The lookup keeps the row empty while the table grows.
    let _held = table.admit(&[-1], None).unwrap();
    table.remove(&[-1]).unwrap();
    table.admit(&(1..100).collect::<Vec<i64>>(), None).unwrap();
    assert_eq!(table.find(&[0, -1], None).unwrap().rows().as_slice::<i64>().unwrap(), [-1, -1]);
}

/// A GPU pins every row that is mapped, so the refused ones would take all memory at its next read.
#[test]
fn a_refused_growth_leaves_no_rows_mapped() {
    isolated(&[], || {
        let mapped_pages = || -> usize {
            let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
            sizes.split(' ').next().unwrap().parse().unwrap()
        };
        let (wide, _) = zeros(1 << 22, DynamicOptions::new());
        let (too_many, before) = ((0..1 << 20).collect::<Vec<i64>>(), mapped_pages());
        assert!(matches!(wide.admit(&too_many, None), Err(Error::OutOfMemory { .. })));
        assert!(mapped_pages() < before + (1 << 24));
    });
}
