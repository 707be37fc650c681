//! An optimiser's steps follow the formulas, wherever the gradients are.

use std::sync::atomic::{AtomicBool, Ordering};

use hostgather::{
    Algorithm, DType, Device, Error, GatherOptions, HostTensor, Hyperparameters, Operation,
    Optimizer, Pooling, Route, Stream, UnifiedTensor, WriteOptions,
};

use crate::bags::BagCase;
use crate::devices::{accelerators, can_with};
use crate::floats::{FLOATS, encode, floats_on, random_values, table_of, values_of};
use crate::oracle::Path;
use crate::support::{assert_refused, bad_id, bytes_of, counting_table, on};
use crate::writes::places;

const ROWS: usize = 9;
const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::Sgd,
    Algorithm::Adagrad,
    Algorithm::RowwiseAdagrad,
    Algorithm::Adam,
    Algorithm::AdamW,
];

/// A device that has the operation is held to doing it itself. None does it in `float64`.
fn options_for(device: Device, table: &UnifiedTensor, given: &[DType]) -> WriteOptions {
    let itself = !device.is_cpu()
        && can_with(device, Operation::Step, [given, &[table.dtype()]].concat())
        && table.dtype() != DType::F64;
    WriteOptions::new().check(true).route(if itself { Route::Direct } else { Route::Cpu })
}

fn values(table: &UnifiedTensor) -> Vec<f64> {
    values_of(table.dtype(), &table.host().unwrap().to_bytes())
}

fn zeros(shape: &[usize], dtype: DType) -> UnifiedTensor {
    HostTensor::zeros(shape, dtype).unwrap().into()
}

/// Takes a step, and compares the table and its state with the textbook's formulas in `f64`.
#[track_caller]
fn check_step(
    table: &UnifiedTensor,
    optimizer: &Optimizer,
    case: &BagCase,
    device: Device,
    given: DType,
) {
    let (width, mut w) = (table.shape()[1], values(table));
    let mut state: Vec<_> = optimizer.state().iter().map(|(_, table)| values(table)).collect();
    let mut random = fastrand::Rng::with_seed(optimizer.steps());
    let gradients = random_values(given, case.count() * width, &mut random);

    let mut sums: Vec<Option<Vec<f64>>> = vec![None; table.len()];
    for (members, gradient) in case.members(table.len()).iter().zip(gradients.chunks(width)) {
        let value =
            |member: usize, column| members[member].0.map_or(0.0, |row| w[row * width + column]);
        let winner = |column| {
            (0..members.len())
                .reduce(|old, new| if value(new, column) > value(old, column) { new } else { old })
        };
        for (member, &(row, weight)) in members.iter().enumerate() {
            let Some(row) = row else { continue };
            for (column, sum) in sums[row].get_or_insert(vec![0.0; width]).iter_mut().enumerate() {
                *sum += gradient[column]
                    * match case.mode {
                        Pooling::Mean => 1.0 / members.len() as f64,
                        Pooling::Max => f64::from(winner(column) == Some(member)),
                        _ => weight,
                    };
            }
        }
    }
    let Hyperparameters { lr, eps, betas: (b1, b2), weight_decay, .. } =
        optimizer.hyperparameters();
    let (eps, t) = (eps.unwrap(), optimizer.steps() as i32 + 1);
    let (added, kept) = match optimizer.algorithm() {
        Algorithm::AdamW => (0.0, 1.0 - lr * weight_decay),
        _ => (weight_decay, 1.0),
    };
    for (row, sum) in sums.iter().enumerate().filter_map(|(row, sum)| Some((row, sum.as_ref()?))) {
        let g: Vec<_> = (row * width..).zip(sum).map(|(at, sum)| sum + added * w[at]).collect();
        if optimizer.algorithm() == Algorithm::RowwiseAdagrad {
            state[0][row] += g.iter().map(|g| g * g).sum::<f64>() / width as f64;
        }
        for (at, g) in (row * width..).zip(g) {
            w[at] *= kept;
            w[at] -= lr
                * match (optimizer.algorithm(), &mut state[..]) {
                    (Algorithm::RowwiseAdagrad, [sum]) => g / (sum[row].sqrt() + eps),
                    (_, [sum]) => {
                        sum[at] += g * g;
                        g / (sum[at].sqrt() + eps)
                    }
                    (_, [m, v]) => {
                        (m[at], v[at]) =
                            (b1 * m[at] + (1.0 - b1) * g, b2 * v[at] + (1.0 - b2) * g * g);
                        (1.0 - b2.powi(t)).sqrt() / (1.0 - b1.powi(t)) * m[at]
                            / (v[at].sqrt() + eps)
                    }
                    _ => g,
                };
        }
    }

    let (gradients, options) = (
        floats_on(device, given, &gradients),
        options_for(device, table, &[given, case.weight_dtype()]),
    );
    // Only the CUDA back end has AdamW's decay.
    let is_left_to_cpu = kept != 1.0 && device.backend() != "cuda";
    let options = if is_left_to_cpu { options.route(Route::Cpu) } else { options };
    case.on(device, |bags| optimizer.step_pooled(bags, &gradients, &options.bounds(case.bounds)))
        .unwrap();
    let state =
        optimizer.state().into_iter().map(|(_, table)| table).zip(state).collect::<Vec<_>>();
    for (actual, expected) in
        state.iter().map(|(table, values)| (table, values)).chain([(table, &w)])
    {
        let (relative, absolute) = match actual.dtype() {
            DType::F64 => (1e-12, 1e-12),
            DType::F32 => (1e-5, 2e-5),
            DType::F16 => (1.0 / 1024.0, 2e-5),
            _ => (1.0 / 128.0, 2e-5),
        };
        let is_off =
            |(a, b): (&f64, &f64)| (a - b).abs() > absolute + relative * b.abs() || a.is_nan();
        let wrong = values(actual).iter().zip(expected).position(is_off);
        assert_eq!(wrong, None, "in {actual:?} of {optimizer:?} on {device}, {given} {case:?}");
    }
}

fn trainee(
    algorithm: Algorithm,
    dtype: DType,
    width: usize,
    decay: f64,
) -> (UnifiedTensor, Optimizer) {
    let values = random_values(dtype, ROWS * width, &mut fastrand::Rng::with_seed(2));
    let table = table_of(&encode(dtype, &values), dtype, width, 8, 8);
    let mut settings = Hyperparameters::new(0.25);
    (settings.eps, settings.betas, settings.weight_decay) = (Some(0.01), (0.8, 0.9), decay);
    let optimizer = Optimizer::new(&table, algorithm, settings).unwrap();
    (table, optimizer)
}

pub(crate) fn every_algorithm_follows_its_formula() {
    let case = BagCase::of([8, 0, 3, 3, 8, 3], &[0, 1, 2, 3, 4, 5, 6], Pooling::Sum);
    for (device, (kind, algorithm)) in places()
        .take(2)
        .flat_map(|at| ALGORITHMS.into_iter().enumerate().map(move |each| (at, each)))
    {
        for (turn, width) in (kind..).zip([1, 3, 7, 16, 37, 128, 150, 300]) {
            for dtype in [DType::F32, FLOATS[turn % 4]] {
                let (table, optimizer) =
                    trainee(algorithm, dtype, width, [0.0, 0.1, 0.0][turn % 3]);
                check_step(&table, &optimizer, &case, device, DType::F32);
                check_step(&table, &optimizer, &case, device, FLOATS[turn / 2 % 4]);
            }
        }
    }
}

pub(crate) fn a_bags_gradient_reaches_its_rows_in_every_mode() {
    let mut random = fastrand::Rng::with_seed(4);
    for device in places() {
        for (algorithm, width) in ALGORITHMS.into_iter().zip([21, 2, 133, 5, 9]) {
            let (table, optimizer) = trainee(algorithm, DType::F32, width, 0.1);
            for _ in 0..8 {
                check_step(
                    &table,
                    &optimizer,
                    &BagCase::random(ROWS, &mut random),
                    device,
                    DType::F32,
                );
            }
        }
    }
    // Enough for several threads, and for the radix sort.
    let (table, optimizer) = trainee(Algorithm::Sgd, DType::F64, 2, 0.0);
    let offsets: Vec<_> = (0..=200).map(|bag| bag * 100).collect();
    let case = BagCase::of((0..20_000).map(|at| at * at % 7), &offsets, Pooling::Mean);
    check_step(&table, &optimizer, &case, Device::CPU, DType::F64);
}

pub(crate) fn every_device_rounds_16_bit_rows_as_the_cpu_does() {
    let gradients = random_values(DType::F32, 3 * 50, &mut fastrand::Rng::with_seed(6));
    for (algorithm, dtype) in [(Algorithm::Adam, DType::BF16), (Algorithm::Adagrad, DType::F16)] {
        let trained = |device, seed| {
            let (table, optimizer) = trainee(algorithm, dtype, 50, 0.1);
            let mut settings = optimizer.hyperparameters();
            settings.seed = seed;
            optimizer.set_hyperparameters(settings).unwrap();
            let (ids, gradients) =
                (on(device, &[4, 0, 7]), floats_on(device, DType::F32, &gradients));
            (0..2).for_each(|_| {
                optimizer.step_with(&ids, &gradients, &options_for(device, &table, &[])).unwrap()
            });
            values(&table)
        };
        assert_ne!(trained(Device::CPU, 1), trained(Device::CPU, 2));
        places()
            .for_each(|device| assert_eq!(trained(device, 1), trained(Device::CPU, 1), "{device}"));
    }
}

pub(crate) fn tiny_updates_are_kept_on_average() {
    const STEPS: u32 = 20;
    let least_f16 = 2f64.powi(-24);
    // Each update is a twentieth of the gap between neighbours, which rounding to nearest would lose.
    let starts = [
        (DType::BF16, 1.0, 1.0 / 128.0),
        (DType::F16, 1.0, 1.0 / 1024.0),
        (DType::F16, least_f16, least_f16),
    ];
    for (device, (dtype, start, gap)) in
        places().take(2).flat_map(|device| starts.map(|start| (device, start)))
    {
        let table = table_of(&encode(dtype, &[start; 1024]), dtype, 256, 0, 0);
        let optimizer =
            Optimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(gap / f64::from(STEPS)))
                .unwrap();
        let (ids, gradients) = (on(device, &[0, 1, 2, 3]), on(device, &[-1f32; 1024]));
        (0..STEPS).for_each(|_| {
            optimizer.step_with(&ids, &gradients, &options_for(device, &table, &[])).unwrap()
        });
        let gaps: Vec<_> = values(&table).iter().map(|value| (value - start) / gap).collect();
        // Twenty independent draws of one in twenty have a mean of 1 and a variance of 0.95.
        let mean = gaps.iter().sum::<f64>() / 1024.0;
        let variance = gaps.iter().map(|moved| (moved - mean).powi(2)).sum::<f64>() / 1024.0;
        assert!(
            (mean - 1.0).abs() < 0.1 && (variance - 0.95).abs() < 0.2,
            "{dtype}: {mean}, {variance}"
        );
        assert_ne!(gaps[..256], gaps[256..512]);
    }
}

pub(crate) fn a_step_with_a_bad_id_or_offset_changes_nothing() {
    for device in places() {
        let (table, optimizer) = trainee(Algorithm::Adam, DType::F32, 2, 0.1);
        let (before, gradients) = (values(&table), on(device, &[1f32; 4]));
        let step = |case: BagCase| {
            case.on(device, |bags| {
                optimizer.step_pooled(bags, &gradients, &options_for(device, &table, &[]))
            })
        };
        assert_eq!(bad_id(step(BagCase::of([0, 1, 9], &[0, 1, 3], Pooling::Sum))), (9, 2, ROWS));
        assert_eq!(bad_id(step(BagCase::of([0, -1], &[0, 1, 2], Pooling::Sum))), (-1, 1, ROWS));
        assert_refused(step(BagCase::of([0, 1, 2], &[0, 1, 2], Pooling::Sum)), "offset 2 is wrong");
        assert_refused(step(BagCase::of([0, 1, 2], &[0, 2, 1], Pooling::Max)), "offset 2 is wrong");
        assert_eq!((values(&table), optimizer.steps()), (before, 0));
        assert!(optimizer.state().iter().all(|(_, state)| values(state) == [0.0; 2 * ROWS]));
    }
}

pub(crate) fn a_step_is_ordered_with_gathers_and_keeps_caches_true() {
    for (device, path) in
        places().flat_map(|device| Path::all().into_iter().map(move |path| (device, path)))
    {
        let table = zeros(&[4, 1], DType::F32);
        let optimizer =
            Optimizer::new(&table, Algorithm::Adagrad, Hyperparameters::new(1.0)).unwrap();
        let (_, sums) = optimizer.state().remove(0);
        for (table, gpu) in accelerators().into_iter().flat_map(|gpu| [(&table, gpu), (&sums, gpu)])
        {
            table.cache(gpu, 1000, None).unwrap();
        }
        let gather = |table: &UnifiedTensor| {
            table.gather_with(&on(path.ids_on, &[3]), &path.options().check(false)).unwrap()
        };
        let (ids, gradients) = (on(device, &[3, 3]), on(device, &[1f32, 2.0]));
        let options =
            Stream::new(device).map_or(WriteOptions::new(), |own| WriteOptions::new().stream(&own));
        let before = [&table, &sums].map(gather);
        optimizer.step_with(&ids, &gradients, &options).unwrap();
        let after = [&table, &sums].map(gather);
        let seen = [after, before].map(|both| both.map(|rows| rows.to_vec::<f32>().unwrap()[0]));
        assert_eq!(seen, [[-1.0, 9.0], [0.0, 0.0]], "a step on {device}, {path:?}");
    }
}

pub(crate) fn gathers_see_a_step_whole() {
    let (table, ids) = (zeros(&[64, 16], DType::F32), (0..64).collect::<Vec<u8>>());
    let optimizer = Optimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(1.0)).unwrap();
    let (devices, done) = (places().take(2).collect::<Vec<_>>(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut steps = devices.iter().cycle().take(20);
            let outcome =
                steps.try_for_each(|&at| optimizer.step(&on(at, &ids), &on(at, &[1f32; 1024])));
            done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
        for &device in devices.iter().cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
            let rows =
                bytes_of(&table.gather_with(&ids, &GatherOptions::new().device(device)).unwrap());
            assert!(rows[4..] == rows[..rows.len() - 4], "a gather to {device} saw part of a step");
        }
    });
    assert_eq!(values(&table), [-20.0; 1024]);
}

pub(crate) fn what_cannot_be_trained_is_refused() {
    let (table, settings) = (zeros(&[3, 2], DType::F16), Hyperparameters::new(0.1));
    let new = |table: &UnifiedTensor, settings| Optimizer::new(table, Algorithm::Adagrad, settings);
    assert_refused(new(&counting_table(3, 2).into(), settings), "not uint32");
    assert_refused(new(&table, Hyperparameters::new(f64::NAN)), "lr must be finite");
    let quantised = table.quantize(hostgather::Encoding::Int8Rowwise).unwrap();
    assert!(matches!(new(&quantised, settings), Err(Error::ReadOnly)));

    let state = zeros(&[3, 2], DType::F32);
    let adam =
        |state: &[&UnifiedTensor]| Optimizer::with_state(&table, Algorithm::Adam, settings, state);
    assert_refused(adam(&[&state]), "keeps the state");
    assert_refused(adam(&[&state, &state]), "overlaps");
    assert_refused(adam(&[&state, &zeros(&[2, 2], DType::F32)]), "must be float32 [3, 2]");

    let optimizer = new(&table, settings).unwrap();
    assert_refused(optimizer.step(&[0, 1], &[1f32; 3]), "must have shape [2, 2], not [3]");
    assert_refused(optimizer.step(&[0], &[1, 1]), "not int32");
    assert_eq!(optimizer.steps(), 0);
}
