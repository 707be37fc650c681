//! Tables that grow. `test_dynamic.py` compares their training with torch's.

mod changes;
mod eviction;
mod growth;

use hostgather::*;

fn rows_of<'a>(table: &DynamicTable, ids: impl Into<Wanted<'a>>) -> Vec<f32> {
    table.gather(ids, &GatherOptions::new()).unwrap().to_vec().unwrap()
}

fn ids_of(table: &DynamicTable) -> Vec<i64> {
    let OwnedIds::Integers(ids) = table.ids().unwrap() else { panic!("they are text") };
    ids.to_vec().unwrap()
}

/// A table whose rows start at zero, and the optimiser that subtracts gradients from them.
fn zeros(dim: usize, options: DynamicOptions) -> (DynamicTable, DynamicOptimizer) {
    let table = DynamicTable::new(dim, options.init(Init::Normal { std: 0.0 })).unwrap();
    let sgd = DynamicOptimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(1.0)).unwrap();
    (table, sgd)
}

#[test]
fn first_values_depend_on_the_seed_and_the_id_alone() {
    let ids: Vec<i64> = (0..3000).map(|id| id * 7919 - 5000).collect();
    let made = |seed, batch| {
        let table = DynamicTable::new(37, DynamicOptions::new().seed(seed)).unwrap();
        ids.rchunks(batch).for_each(|ids| drop(table.admit(ids, None).unwrap()));
        rows_of(&table, &ids)
    };
    let values = made(1, ids.len());
    assert!(values == made(1, 7) && values != made(2, 7));

    let mean = |of: &dyn Fn(usize) -> f32| (0..100_000).map(|at| of(at) as f64).sum::<f64>() / 1e5;
    let moments = [1, 2, 3, 4].map(|power| mean(&|at| values[at].powi(power)));
    for (found, (normal, slack)) in
        moments.iter().zip([(0., 0.015), (1., 0.02), (0., 0.05), (3., 0.15)])
    {
        assert!((found - normal).abs() < slack, "{moments:?}");
    }
    for apart in [1, 16, 37] {
        assert!(mean(&|at| values[at] * values[at + apart]).abs() < 0.015, "{apart}");
    }
}

#[test]
fn every_64_bit_integer_is_an_id_of_its_own() {
    let table = DynamicTable::new(1, DynamicOptions::new()).unwrap();
    table.admit(&[i64::MAX, 0, -1, i64::MIN], None).unwrap();
    assert_eq!(ids_of(&table), [i64::MIN, -1, 0, i64::MAX]);
    assert_eq!(rows_of(&table, &[u64::MAX]), [0.0]);
    assert!(table.admit(&[5, u64::MAX], None).unwrap_err().to_string().contains("uint64"));
    assert_eq!(table.remove(&[-1, i64::MIN, -1, 5]).unwrap(), 2);
    table.admit(&[u64::MAX], None).unwrap();
    assert_eq!(
        table.save().unwrap()["ids"].as_slice::<u64>().unwrap(),
        [0, u64::MAX / 2, u64::MAX]
    );
}

#[test]
fn a_gradient_never_reaches_the_next_owner_of_its_row() {
    let (table, sgd) = zeros(1, DynamicOptions::new());
    let pending = table.admit(&[1], None).unwrap();
    table.remove(&[1]).unwrap();
    table.admit(&[2, 1], None).unwrap();
    sgd.step(&pending, &[5f32], &WriteOptions::new()).unwrap();
    assert_eq!(rows_of(&table, &[1, 2]), [0.0, 0.0]);

    let row = pending.rows().to_vec::<i64>().unwrap();
    drop(pending);
    let next = table.admit(&[3], None).unwrap();
    assert_eq!((next.rows().to_vec::<i64>().unwrap(), rows_of(&table, &next)), (row, vec![0.0]));

    let (other, _) = zeros(1, DynamicOptions::new());
    assert!(other.gather(&next, &GatherOptions::new()).is_err());
}

#[test]
fn sightings_are_remembered_for_a_bounded_number_of_ids() {
    let (table, _) = zeros(1, DynamicOptions::new().admit_after(2).max_waiting(100));
    for first in (0..10_000).step_by(50) {
        table.admit(&(first..first + 50).collect::<Vec<i64>>(), None).unwrap();
        assert!(table.save().unwrap()["waiting"].shape()[0] <= 200);
    }
    table.admit(&[0, 9900, 9999], None).unwrap();
    assert_eq!(ids_of(&table), [9900, 9999]);
}
