//! A call on many tables is ordered against the work on each of them.

use hostgather::*;

use super::GPU;
use crate::support::sim::simulated;
use crate::support::{assert_refused, on};

fn two_tables() -> ([UnifiedTensor; 2], Collection) {
    let zeros = |()| UnifiedTensor::new(HostTensor::zeros(&[2, 1], DType::F32).unwrap(), GPU);
    let tables = [(); 2].map(zeros).map(Result::unwrap);
    let members =
        [CollectionTable::new(&tables[0], ["a"]), CollectionTable::new(&tables[1], ["b"])];
    (tables, Collection::new(members).unwrap())
}

#[test]
fn a_lookup_follows_a_write_to_any_of_its_tables() {
    simulated("", || {
        let (row, value, ids) = (on(GPU, &[1]), on(GPU, &[7f32]), on(GPU, &[1, 1]));
        Stream::default_of(GPU).synchronize().unwrap();
        let (tables, collection) = two_tables();
        for (written, expected) in [[7f32, 0.], [7., 7.]].into_iter().enumerate() {
            let [writer, reader] = [(); 2].map(|()| Stream::new(GPU).unwrap());
            tables[written].write_with(&row, &value, &WriteOptions::new().stream(&writer)).unwrap();
            let rows = collection.gather(&ids, &[1, 1], &GatherOptions::new().stream(&reader));
            assert_eq!(rows.unwrap().to_vec::<f32>().unwrap(), expected);
        }
    });
}

#[test]
fn optimisers_that_would_write_one_state_at_once_are_refused() {
    simulated("", || {
        let (tables, collection) = two_tables();
        let sums = UnifiedTensor::from(HostTensor::zeros(&[2, 1], DType::F32).unwrap());
        let optimizers = tables.each_ref().map(|table| {
            Optimizer::with_state(table, Algorithm::Adagrad, Hyperparameters::new(1.0), &[&sums])
                .unwrap()
        });
        let (both, options) = (optimizers.each_ref().map(Some), WriteOptions::new());
        assert_refused(collection.step(&both, &[0, 0], &[1, 1], &[1f32; 2], &options), "share");
    });
}
