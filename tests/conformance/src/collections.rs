//! A collection must give, and leave behind, what its tables do one at a time on the CPU.

use hostgather::{
    Algorithm, Array, Bags, Collection, CollectionTable, DType, Device, GatherOptions, HostTensor,
    Hyperparameters, Optimizer, Pooling, UnifiedTensor, WriteOptions,
};

use crate::devices::accelerators;
use crate::shares::paths_and_plans;
use crate::support::{assert_refused, bad_id, on};

const KEYS: [&str; 5] = ["c", "unused", "a", "d", "b"];
const ROWS_OF_KEYS: [i64; 5] = [30, 1000, 4, 7, 30];
/// Rows, width, type, mode, features and algorithm. Two tables serve "a", and two features share one.
type Spec = (usize, usize, DType, Pooling, &'static [&'static str], Option<Algorithm>);
const SPECS: [Spec; 4] = [
    (4, 3, DType::F32, Pooling::Sum, &["a"], Some(Algorithm::RowwiseAdagrad)),
    (30, 150, DType::F32, Pooling::Mean, &["b", "c"], Some(Algorithm::Adam)),
    (7, 8, DType::F16, Pooling::Sum, &["d"], None),
    (5, 40, DType::F32, Pooling::Sum, &["a"], Some(Algorithm::Adagrad)),
];

fn places() -> impl Iterator<Item = Device> {
    [Device::CPU].into_iter().chain(accelerators().into_iter().take(1))
}

/// Multiples of a quarter, whose sums are exact in any order.
fn quarters(count: usize, random: &mut fastrand::Rng) -> Vec<f32> {
    (0..count).map(|_| f32::from(random.i8(-8..8)) / 4.0).collect()
}

fn floats(array: hostgather::Result<Array>) -> Vec<f32> {
    array.unwrap().to_vec().unwrap()
}

struct Model {
    tables: Vec<UnifiedTensor>,
    optimizers: Vec<Option<Optimizer>>,
    collection: Collection,
    is_weighted: bool,
}

impl Model {
    fn new(is_weighted: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(3);
        let table = |&(rows, width, dtype, ..): &Spec| {
            let single = HostTensor::from_vec(quarters(rows * width, &mut random), &[rows, width]);
            let ids: Vec<usize> = (0..rows).collect();
            let values = UnifiedTensor::from(single.unwrap())
                .gather_with(&ids, &GatherOptions::new().dtype(dtype));
            let table = UnifiedTensor::from(HostTensor::zeros(&[rows, width], dtype).unwrap());
            table.write(&ids, &values.unwrap()).map(|()| table).unwrap()
        };
        let tables: Vec<_> = SPECS.iter().map(table).collect();
        let optimizer = |(table, spec): (_, &Spec)| {
            Some(Optimizer::new(table, spec.5?, Hyperparameters::new(0.5)).unwrap())
        };
        let member = |(table, spec): (_, &Spec)| {
            CollectionTable::new(table, spec.4).mode(if is_weighted {
                Pooling::Sum
            } else {
                spec.3
            })
        };
        let collection = Collection::new(tables.iter().zip(&SPECS).map(member)).unwrap();
        Self {
            optimizers: tables.iter().zip(&SPECS).map(optimizer).collect(),
            collection: collection.with_keys(KEYS).unwrap(),
            tables,
            is_weighted,
        }
    }

    fn optimizers(&self) -> Vec<Option<&Optimizer>> {
        self.optimizers.iter().map(Option::as_ref).collect()
    }

    /// Every table's rows, as `device` reads them.
    fn rows(&self, device: Device) -> Vec<f32> {
        let options = GatherOptions::new().device(device).dtype(DType::F32);
        let all = |table: &UnifiedTensor| {
            floats(table.gather_with(&(0..table.len()).collect::<Vec<_>>(), &options))
        };
        self.tables.iter().flat_map(all).collect()
    }

    /// Calls `call` for each table, with the bags of its features one after another.
    fn for_each_table(&self, batch: &Batch, mut call: impl FnMut(usize, &Bags<'_>)) {
        for (index, &(_, _, _, mode, features, _)) in SPECS.iter().enumerate() {
            let (mut ids, mut offsets, mut weights) = (vec![], vec![], vec![]);
            for bag in features.iter().flat_map(|name| batch.bags_of(name)) {
                offsets.push(ids.len());
                ids.extend(&batch.ids[bag.clone()]);
                weights.extend(&batch.weights[bag]);
            }
            let (ids, weights): (Vec<i64>, Vec<f32>) = (ids, weights);
            let bags = Bags::new(&ids).offsets(&offsets);
            call(index, &if self.is_weighted { bags.weights(&weights) } else { bags.mode(mode) });
        }
    }
}

#[derive(Clone)]
struct Batch {
    size: usize,
    ids: Vec<i64>,
    /// With the end of the last bag.
    offsets: Vec<usize>,
    weights: Vec<f32>,
}

impl Batch {
    fn random(size: usize, longest: usize, random: &mut fastrand::Rng) -> Self {
        let (mut ids, mut offsets) = (vec![], vec![0]);
        for rows in ROWS_OF_KEYS.into_iter().flat_map(|rows| std::iter::repeat_n(rows, size)) {
            // Lengths of 0, 1, 2 and 4 keep a mean exact.
            let length = (1 << random.usize(..4) >> 1).min(longest);
            ids.extend((0..length).map(|_| random.i64(0..rows)));
            offsets.push(ids.len());
        }
        Self { size, weights: quarters(ids.len(), random), ids, offsets }
    }

    fn bags_of(&self, name: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
        let first = KEYS.iter().position(|key| *key == name).unwrap() * self.size;
        self.offsets[first..=first + self.size].windows(2).map(|ends| ends[0]..ends[1])
    }

    fn ids_per_key(&self) -> [usize; 5] {
        KEYS.map(|name| self.bags_of(name).map(|bag| bag.len()).sum())
    }

    fn on<T>(&self, device: Device, is_weighted: bool, call: impl FnOnce(&Bags<'_>) -> T) -> T {
        let (ids, offsets, weights) =
            (on(device, &self.ids), on(device, &self.offsets), on(device, &self.weights));
        let bags = Bags::new(&ids).offsets(&offsets).include_last_offset(true);
        call(&if is_weighted { bags.weights(&weights) } else { bags })
    }
}

/// The features' widths, in the order of a result.
fn widths() -> impl Iterator<Item = (usize, usize)> {
    SPECS.iter().enumerate().flat_map(|(table, spec)| spec.4.iter().map(move |_| (table, spec.1)))
}

/// A table's columns of a pooled result, feature after feature.
fn columns_of(table: usize, pooled: &[f32]) -> Vec<f32> {
    let (total, mut first) = (widths().map(|(_, width)| width).sum(), 0);
    let mut columns = vec![];
    for (owner, width) in widths() {
        if owner == table {
            pooled.chunks(total).for_each(|row| columns.extend(&row[first..first + width]));
        }
        first += width;
    }
    columns
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let apart = found.iter().zip(expected).position(|(a, b)| a.is_nan() || (a - b).abs() > 1e-5);
    assert_eq!(apart.map(|at| (at, found[at], expected[at])), None);
}

pub(crate) fn a_collection_pools_and_trains_as_its_tables_do_alone() {
    let mut random = fastrand::Rng::with_seed(1);
    for (device, is_weighted) in places().flat_map(|device| [(device, false), (device, true)]) {
        let (together, alone) = (Model::new(is_weighted), Model::new(is_weighted));
        together.collection.cache(device, 6000).unwrap();
        let large = if device.is_cpu() { 700 } else { 20 };
        for (size, longest, ids_device) in
            [(3, 4, device), (large, 4, Device::CPU), (0, 4, device), (2, 0, device)]
        {
            let batch = Batch::random(size, longest, &mut random);
            let options = GatherOptions::new().device(device);
            let pooled = floats(batch.on(ids_device, is_weighted, |bags| {
                together.collection.gather_pooled(bags, &options)
            }));
            let gradients = quarters(pooled.len(), &mut random);
            alone.for_each_table(&batch, |index, bags| {
                let rows = alone.tables[index]
                    .gather_pooled(bags, &GatherOptions::new().dtype(DType::F32));
                assert_close(&columns_of(index, &pooled), &floats(rows));
                if let Some(optimizer) = &alone.optimizers[index] {
                    optimizer
                        .step_pooled(bags, &columns_of(index, &gradients), &WriteOptions::new())
                        .unwrap();
                }
            });
            let (gradients, optimizers) = (on(device, &gradients), together.optimizers());
            let step = |bags: &Bags<'_>| {
                together.collection.step_pooled(&optimizers, bags, &gradients, &WriteOptions::new())
            };
            batch.on(ids_device, is_weighted, step).unwrap();
            assert_close(&together.rows(device), &alone.rows(Device::CPU));
            assert_eq!(together.rows(device), together.rows(Device::CPU), "the caches are true");
        }
        assert_ne!(together.rows(Device::CPU), Model::new(is_weighted).rows(Device::CPU));
    }
}

pub(crate) fn a_collection_gathers_and_trains_without_pooling() {
    let mut random = fastrand::Rng::with_seed(2);
    for device in places() {
        let (together, alone) = (Model::new(false), Model::new(false));
        for size in [1, if device.is_cpu() { 700 } else { 12 }] {
            let batch = Batch::random(size, 4, &mut random);
            let (ids, per_key) = (on(device, &batch.ids), batch.ids_per_key());
            let rows = floats(together.collection.gather(&ids, &per_key, &GatherOptions::new()));
            let gradients = quarters(rows.len(), &mut random);
            let mut first = 0;
            for (index, spec) in SPECS.iter().enumerate() {
                let positions = spec.4.iter().flat_map(|name| batch.bags_of(name)).flatten();
                let ids: Vec<i64> = positions.map(|position| batch.ids[position]).collect();
                let own = first..first + ids.len() * spec.1;
                let expected =
                    alone.tables[index].gather_with(&ids, &GatherOptions::new().dtype(DType::F32));
                assert_close(&rows[own.clone()], &floats(expected));
                first = own.end;
                alone.optimizers[index]
                    .iter()
                    .for_each(|one| one.step(&ids, &gradients[own.clone()]).unwrap());
            }
            assert_eq!(first, rows.len());
            let (gradients, options) = (on(device, &gradients), WriteOptions::new());
            together
                .collection
                .step(&together.optimizers(), &ids, &per_key, &gradients, &options)
                .unwrap();
            assert_close(&together.rows(device), &alone.rows(Device::CPU));
        }
    }
}

pub(crate) fn the_cpu_may_take_any_share_of_a_collections_features() {
    let (model, batch) = (Model::new(true), Batch::random(9, 4, &mut fastrand::Rng::with_seed(4)));
    let read = |batch: &Batch, ids_device, options: &GatherOptions| {
        let rows =
            model.collection.gather(&on(ids_device, &batch.ids), &batch.ids_per_key(), options);
        (rows, batch.on(ids_device, true, |bags| model.collection.gather_pooled(bags, options)))
    };
    let (rows, pooled) = read(&batch, Device::CPU, &GatherOptions::new());
    let expected = (floats(rows), floats(pooled));
    let mut bad = batch.clone();
    bad.ids[batch.bags_of("d").flatten().next().unwrap()] = 7;
    for (path, plan) in paths_and_plans() {
        model.collection.cache(path.rows_on, 6000).unwrap();
        let (rows, pooled) = read(&batch, path.ids_on, &path.options().plan(plan));
        assert_eq!((floats(rows), floats(pooled)), expected, "{path:?} {plan}");
        let (rows, pooled) = read(&bad, path.ids_on, &path.options().plan(plan));
        [rows, pooled].into_iter().for_each(|outcome| assert_refused(outcome, "\"d\""));
    }
}

pub(crate) fn a_bad_id_names_its_feature_and_changes_no_table() {
    let good = Batch { size: 1, ids: vec![0; 5], offsets: (0..=5).collect(), weights: vec![0.; 5] };
    for device in places() {
        let model = Model::new(false);
        let (before, optimizers) = (model.rows(Device::CPU), model.optimizers());
        let gradients = on(device, &vec![1f32; model.collection.pooled_width()]);
        let pool = |batch: &Batch| {
            batch.on(device, false, |bags| {
                model.collection.gather_pooled(bags, &GatherOptions::new().check(true))
            })
        };
        let step = |batch: &Batch| {
            let options = WriteOptions::new().check(true);
            batch.on(device, false, |bags| {
                model.collection.step_pooled(&optimizers, bags, &gradients, &options)
            })
        };
        for (ids, culprit, name) in [
            ([30, 0, 0, 0, 0], (30, 0, 30), "\"c\""),
            ([0, 0, 0, 0, -1], (-1, 4, 30), "\"b\""),
            ([0, 0, 4, 0, 0], (4, 2, 4), "\"a\""),
        ] {
            let batch = Batch { ids: ids.to_vec(), ..good.clone() };
            assert_eq!((bad_id(pool(&batch)), bad_id(step(&batch))), (culprit, culprit));
            assert_refused(pool(&batch), name);
            assert_refused(step(&batch), name);
            let checked = GatherOptions::new().check(true);
            assert_refused(model.collection.gather(&on(device, &ids), &[1; 5], &checked), name);
        }
        let falling = Batch { offsets: vec![0, 1, 2, 3, 5, 4], ..good.clone() };
        assert_refused(pool(&falling), "offset 5 is wrong");
        assert_refused(step(&falling), "offset 5 is wrong");
        model.tables.iter().for_each(|table| table.synchronize().unwrap());
        assert_eq!(model.rows(Device::CPU), before);
        assert!(optimizers.iter().flatten().all(|optimizer| optimizer.steps() == 0));
        pool(&Batch { ids: vec![0, -77, 0, 0, 0], ..good.clone() }).expect("no table has that key");
    }
}

pub(crate) fn collections_and_batches_that_make_no_sense_are_refused() {
    let (model, options) = (Model::new(false), GatherOptions::new());
    let (collection, table) = (&model.collection, &model.tables[0]);
    assert_refused(Collection::new([]), "needs a table");
    assert_refused(Collection::new([CollectionTable::new(table, ["a"]).mode(Pooling::Max)]), "max");
    assert_refused(collection.with_keys(["a", "b", "d"]), "lacks the feature \"c\"");
    assert_refused(collection.with_keys(["a", "b", "c", "d", "a"]), "more than once");
    let bags = Bags::new(&[0; 5]).offsets(&[0, 1, 2, 3, 4]);
    assert_refused(collection.gather_pooled(&bags.clone().offsets(&[0, 1]), &options), "5 keys");
    assert_refused(
        collection.gather_pooled(&bags.clone().weights(&[1f32; 5]), &options),
        "weights",
    );
    assert_refused(collection.gather_pooled(&bags.clone().padding_idx(0), &options), "padding");
    assert_refused(collection.gather_pooled_into(&bags, &mut [0f32; 3], &options), "shape");
    assert_refused(collection.gather(&[0; 5], &[1, 1, 1, 1, 2], &options), "add up");

    let mut optimizers = model.optimizers();
    let (gradients, options) = (vec![1f32; collection.pooled_width()], WriteOptions::new());
    assert_refused(collection.step_pooled(&optimizers, &bags, &gradients[1..], &options), "shape");
    optimizers.swap(0, 1);
    assert_refused(
        collection.step_pooled(&optimizers, &bags, &gradients, &options),
        "its own optimiser",
    );
    let twice =
        Collection::new(["a", "b"].map(|name| CollectionTable::new(table, [name]))).unwrap();
    assert_refused(
        twice.step(&[optimizers[1]; 2], &[0, 0], &[1, 1], &[1f32; 6], &options),
        "share memory",
    );
}
