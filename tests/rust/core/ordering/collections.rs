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

#[test]
fn every_table_of_a_step_that_was_called_off_raises_its_bad_id() {
    simulated("", || {
        let (tables, collection) = two_tables();
        let adagrad = |table| Optimizer::new(table, Algorithm::Adagrad, Hyperparameters::new(1.0));
        let optimizers = tables.each_ref().map(|table| adagrad(table).unwrap());
        let [sums_a, sums_b] = optimizers.each_ref().map(|each| each.state().remove(0).1);
        let (ids, gradients) = (on(GPU, &[0, 9]), on(GPU, &[1f32; 2]));
        let (both, options) = (optimizers.each_ref().map(Some), WriteOptions::new());
        for table in [&tables[0], &tables[1], &sums_a, &sums_b] {
            collection.step(&both, &ids, &[1, 1], &gradients, &options).unwrap();
            assert_refused(table.gather(&[0]), "id 9");
            assert_eq!(table.gather(&[0]).unwrap().to_vec::<f32>().unwrap(), [0.]);
        }
        // A later step with other partners does not make a table forget the first.
        let stream = Stream::new(GPU).unwrap();
        collection.step(&both, &ids, &[1, 1], &gradients, &options.stream(&stream)).unwrap();
        adagrad(&tables[0]).unwrap().step(&on(GPU, &[0, 1]), &gradients).unwrap();
        assert_refused(tables[0].synchronize(), "id 9");
        tables.iter().for_each(|table| table.synchronize().unwrap());
    });
}

#[test]
fn a_bad_offset_stops_a_step_on_every_device_whichever_key_has_it() {
    simulated("", || {
        let (tables, collection) = two_tables();
        let collection = collection.with_keys(["a", "b", "unused"]).unwrap();
        let sgd = |table| Optimizer::new(table, Algorithm::Sgd, Hyperparameters::new(1.0)).unwrap();
        let [a, b] = tables.each_ref().map(sgd);
        for device in [Device::CPU, GPU] {
            for optimizers in [[Some(&a), Some(&b)], [Some(&a), None]] {
                let (ids, gradients) = (on(device, &[0; 6]), on(device, &[1f32; 4]));
                let step = |offsets: &[i64]| {
                    let offsets = on(device, offsets);
                    let bags = Bags::new(&ids).offsets(&offsets);
                    let options = WriteOptions::new().check(true);
                    collection.step_pooled(&optimizers, &bags, &gradients, &options)
                };
                let row = || tables[0].gather(&[0]).unwrap().to_vec::<f32>().unwrap()[0];
                let before = row();
                let refused = step(&[0, 1, 2, 3, 4, 3]);
                assert!(matches!(refused, Err(Error::BadOffset { index: 5, .. })), "{refused:?}");
                step(&[0, 1, 2, 3, 4, 5]).unwrap();
                assert_eq!(row(), before - 2.);
            }
        }
    });
}
