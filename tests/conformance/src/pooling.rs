//! Pooled gathers give the bits of a loop that adds each bag's rows in order.

use hostgather::{
    ArrayMut, ArrayRef, Bags, DType, Device, Encoding, GatherOptions, HostTensor, Operation,
    Pooling, Route, UnifiedTensor,
};

use crate::bags::{BagCase, MODES, Member};
use crate::devices::{able_to, can, can_with};
use crate::floats::{FLOATS, encode, random_values, table_of, values_of};
use crate::oracle::{GUARD, GUARD_BYTES, Path};
use crate::support::{assert_refused, bad_id, bytes_of, counting_table, layout, on, pattern};

const ROWS: usize = 9;

fn random_table(dtype: DType, elements: usize, misalignment: usize, gap: usize) -> UnifiedTensor {
    let bytes = match dtype.size() {
        // With that bit clear, no float8 is a NaN or an infinity.
        1 => pattern(ROWS * elements, 3).iter().map(|byte| byte & 0xBF).collect(),
        _ => {
            encode(dtype, &random_values(dtype, ROWS * elements, &mut fastrand::Rng::with_seed(3)))
        }
    };
    table_of(&bytes, dtype, elements, misalignment, gap)
}

/// One column of one bag. `round` is applied to the result of each operation.
fn pooled(
    mode: Pooling,
    members: &[Member],
    value: impl Fn(usize) -> f64,
    round: fn(f64) -> f64,
) -> f64 {
    let values =
        members.iter().map(|&(row, weight)| round(round(weight) * row.map_or(0.0, &value)));
    match mode {
        Pooling::Max => values.reduce(|old, new| if new > old { new } else { old }).unwrap_or(0.0),
        _ => {
            let divisor = if mode == Pooling::Mean { members.len().max(1) } else { 1 };
            round(values.fold(0.0, |sum, value| round(sum + value)) / divisor as f64)
        }
    }
}

/// A device that takes arrays of those types is held to the path's route.
fn options_for(path: &Path, types: &[DType]) -> GatherOptions {
    match path.route == Route::Direct && !can_with(path.rows_on, Operation::Pool, types.to_vec()) {
        true => GatherOptions::new().device(path.rows_on).check(true),
        false => path.options(),
    }
}

/// Pools into rows with gaps between them, and compares every byte.
#[track_caller]
fn check(table: &UnifiedTensor, case: &BagCase, to: DType, paths: &[Path]) {
    let (elements, all_rows) = (table.shape()[1], (0..table.len()).collect::<Vec<_>>());
    let values = table.gather_with(&all_rows, &GatherOptions::new().dtype(DType::F64)).unwrap();
    let values = values.as_slice::<f64>().unwrap();
    let round: fn(f64) -> f64 =
        if table.dtype() == DType::F64 { |x| x } else { |x| (x as f32).into() };

    let stride = (elements + 1) * to.size();
    let untouched = vec![GUARD; 2 * GUARD_BYTES + case.count() * stride];
    let mut expected = untouched.clone();
    for (bag, members) in case.members(table.len()).iter().enumerate() {
        let column =
            |column| pooled(case.mode, members, |row| values[row * elements + column], round);
        let row = encode(to, &(0..elements).map(column).collect::<Vec<_>>());
        expected[GUARD_BYTES + bag * stride..][..row.len()].copy_from_slice(&row);
    }
    let stored = table.encoded().map_or(table.dtype(), |(_, bytes)| bytes.dtype());
    for path in paths {
        let mut buffer = on(path.rows_on, &untouched);
        let rows = layout(&[case.count(), elements], to).with_row_stride(stride).unwrap();
        let out = ArrayMut::from(&mut buffer).view(GUARD_BYTES, &rows).unwrap();
        let options =
            options_for(path, &[stored, to, case.weight_dtype()]).dtype(to).bounds(case.bounds);
        case.on(path.ids_on, |bags| table.gather_pooled_into(bags, out, &options)).unwrap();
        let wrong = bytes_of(&buffer).iter().zip(&expected).position(|(a, b)| a != b);
        assert_eq!(wrong, None, "{table:?} to {to}, {path:?}, {case:?}");
    }
}

/// The CPU, and the first device's kernel.
fn two_paths() -> Vec<Path> {
    Path::all().into_iter().take(2).collect()
}

pub(crate) fn every_type_pools_at_any_width_and_alignment() {
    let widths = [1, 3, 5, 16, 37, 128, 250, 600];
    let places = [(0, 0), (16, 16), (4, 0), (1, 0), (127, 3)];
    for (kind, dtype) in
        FLOATS.into_iter().chain([DType::F8E4M3Fn, DType::F8E5M2, DType::I8]).enumerate()
    {
        for (turn, elements) in (kind..).zip(widths) {
            for (turn, (misalignment, gap)) in [(turn, places[0]), (turn + 1, places[1 + turn % 4])]
            {
                let table = match dtype {
                    DType::I8 => quantised_table(elements, misalignment, gap),
                    _ => random_table(dtype, elements, misalignment, gap),
                };
                let case = BagCase::of([8, 0, 3, 3, 5, 1, 8], &[0, 5, 5, 7], MODES[turn % 3]);
                check(&table, &case, FLOATS[turn % 4], &two_paths());
            }
        }
    }
}

fn quantised_table(elements: usize, misalignment: usize, gap: usize) -> UnifiedTensor {
    let encoding = Encoding::Int8Rowwise;
    let quantised = random_table(DType::F32, elements, 0, 0).quantize(encoding).unwrap();
    let (_, bytes) = quantised.encoded().unwrap();
    let moved = table_of(&bytes.to_bytes(), DType::U8, bytes.shape()[1], misalignment, gap);
    UnifiedTensor::from_encoded(moved.host().unwrap().clone(), encoding, &[elements], Device::CPU)
        .unwrap()
}

pub(crate) fn every_option_pools_as_the_oracle_does() {
    let mut random = fastrand::Rng::with_seed(11);
    let tables = [(DType::F32, 19), (DType::F64, 5), (DType::BF16, 2)];
    let tables = tables.map(|(dtype, elements)| random_table(dtype, elements, 8, 0));
    for table in tables.iter().cycle().take(45) {
        check(table, &BagCase::random(ROWS, &mut random), table.dtype(), &Path::all());
    }
}

pub(crate) fn many_bags_and_long_bags() {
    let table = random_table(DType::F32, 4, 0, 0);
    let offsets: Vec<_> = (0..300).map(|bag| bag * bag / 100).chain([3500, 3500, 20_000]).collect();
    let case = BagCase::of((0..20_000).map(|at| at * at % 9), &offsets, Pooling::Mean);
    check(&table, &case, DType::F32, &Path::among(&[]));
    let shorter = BagCase::of(case.ids[..3500].to_vec(), &offsets[..301], Pooling::Mean);
    check(&table, &shorter, DType::F32, &two_paths());
}

pub(crate) fn bags_may_be_empty_or_absent() {
    let table = random_table(DType::F8E5M2, 3, 0, 0);
    for mode in MODES {
        check(&table, &BagCase::of([], &[0, 0, 0], mode), DType::F32, &Path::all());
        check(&table, &BagCase::of([], &[0], mode), DType::F32, &Path::all());
    }
    let numbers = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 4., 8.], &[4]).unwrap());
    let nothing = UnifiedTensor::from(HostTensor::zeros(&[4, 0], DType::F32).unwrap());
    for path in Path::all() {
        let (ids, options) =
            (on(path.ids_on, &[0u8, 1, 2, 3, 3, 3]), options_for(&path, &[table.dtype()]));
        let bags = Bags::new(ArrayRef::from(&ids).reshape(&[3, 1, 2]).unwrap());
        let sums = numbers.gather_pooled(&bags, &options).unwrap();
        assert_eq!(
            (sums.shape(), sums.to_vec::<f32>().unwrap()),
            (&[3, 1][..], vec![3., 12., 16.])
        );
        assert_eq!(table.gather_pooled(&bags, &options).unwrap().dtype(), DType::F32);
        let anywhere = GatherOptions::new().device(path.rows_on);
        assert_eq!(nothing.gather_pooled(&bags, &anywhere).unwrap().shape(), [3, 1, 0]);
    }
}

pub(crate) fn pooling_reads_the_cache() {
    let paths = Path::all().into_iter().filter(Path::checks_on_device);
    for path in paths
        .filter(|path| can(path.rows_on, Operation::Cache) && can(path.rows_on, Operation::Pool))
    {
        for (elements, misalignment) in [(7, 2), (128, 0), (300, 16)] {
            let table = random_table(DType::F32, elements, misalignment, 16);
            assert_eq!(table.cache(path.rows_on, 4 * 4 * elements + 20, None).unwrap(), 4);
            check(&table, &BagCase::of(0..9, &[0, 2, 9], Pooling::Sum), DType::F32, &[path]);
            let stats = table.stats().unwrap();
            // The CPU pools its bags from the table alone.
            assert_eq!((stats.rows, stats.cache_hits), (9, 4.min(9 - stats.cpu_rows)));
        }
    }
}

pub(crate) fn a_bad_id_or_offset_is_an_error_and_reads_nothing_else() {
    let table = random_table(DType::F32, 2, 0, 0);
    for path in Path::all() {
        let options = path.options_for(Operation::Pool);
        let pool = |case: BagCase| case.on(path.ids_on, |bags| table.gather_pooled(bags, &options));
        assert_eq!(
            bad_id(pool(BagCase::of([0, 1, 9, -10], &[0, 1, 4], Pooling::Max))),
            (9, 2, ROWS)
        );
        assert_eq!(bad_id(pool(BagCase::of([0, -1], &[0, 2], Pooling::Sum))), (-1, 1, ROWS));
        let huge = i64::MAX.into();
        for (offsets, culprit) in [
            ([1, 2, 3], 0),
            ([0, 2, 1], 2),
            ([0, -1, 3], 1),
            ([0, 1, 4], 2),
            ([0, 1, 2], 2),
            ([0, huge, huge], 1),
        ] {
            let outcome = pool(BagCase::of([0, 1, 2], &offsets, Pooling::Mean));
            assert_refused(outcome, &format!("offset {culprit} is wrong"));
        }
    }
    for gpu in able_to(Operation::Pool) {
        let case = BagCase::of([0, 1, 2], &[0, 1, 99], Pooling::Sum);
        let rows = case.on(gpu, |bags| table.gather_pooled(bags, &GatherOptions::new())).unwrap();
        assert_refused(table.synchronize(), "offset 2 is wrong");
        let first_row = &values_of(DType::F32, &table.host().unwrap().to_bytes())[..2];
        assert_eq!(values_of(DType::F32, &bytes_of(&rows)), [first_row, &[0.0; 2]].concat());
        table.synchronize().unwrap();
    }
}

pub(crate) fn bags_that_make_no_sense_are_refused() {
    let (table, options) = (random_table(DType::F32, 2, 0, 0), GatherOptions::new());
    let (ids, none): ([i32; 2], [i32; 0]) = ([0, 1], []);
    let (flat, square) =
        (Bags::new(&ids), Bags::new(ArrayRef::from(&ids).reshape(&[1, 2]).unwrap()));
    for (bags, words) in [
        (flat.clone(), "need offsets"),
        (square.clone().offsets(&[0]), "must be 1-D"),
        (flat.clone().offsets(&[0f32]), "offsets must be integers"),
        (flat.offsets(&none).include_last_offset(true), "at least one offset"),
        (square.clone().weights(&[1f32]), "the ids' shape [1, 2]"),
        (square.clone().weights(&[1, 1]), "not int32"),
        (square.clone().weights(&[1f32; 2]).mode(Pooling::Mean), "need the mode \"sum\""),
        (square.clone().padding_idx(-10), "padding_idx -10 is out of range"),
    ] {
        assert_refused(table.gather_pooled(&bags, &options), words);
    }
    assert_refused(table.gather_pooled_into(&square, &mut [0f32; 4], &options), "shape [1, 2]");
    assert_refused(
        UnifiedTensor::from(counting_table(2, 1)).gather_pooled(&square, &options),
        "not uint32",
    );
    assert_refused(table.gather_pooled(&square, &options.dtype(DType::I32)), "not int32");
}
