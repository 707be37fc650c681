//! Every share of the split route gives the bytes that the CPU alone does.

use hostgather::{Bags, Bounds, DType, Encoding, GatherOptions, Pooling, Route, UnifiedTensor};

use crate::floats::{encode, random_values, table_of};
use crate::oracle::{Case, Path, table_at};
use crate::support::{bytes_of, on};

pub(crate) fn paths_and_plans() -> impl Iterator<Item = (Path, hostgather::Plan)> {
    let plans = ["cpu_share=0", "cpu_share=0.03,order=on", "cpu_share=0.7,sms=1", "cpu_share=1"];
    let paths = Path::all().into_iter().filter(|path| path.route == Route::Split);
    paths.flat_map(move |path| plans.map(|plan| (path, plan.parse().unwrap())))
}

pub(crate) fn any_share_gathers_with_a_cache_or_without_and_names_the_first_bad_id() {
    for (path, plan) in paths_and_plans() {
        let table = table_at(3, 90, 47, 2);
        for budget in [0, 2000] {
            table.cache(path.rows_on, budget, None).unwrap();
            for (bounds, bad) in [
                (Bounds::Raise, &[][..]),
                (Bounds::Raise, &[98, 99]),
                (Bounds::Strict, &[5, 60]),
                (Bounds::Zero, &[0, 99]),
            ] {
                // The rows that the CPU brings get the ids from 90 on, which a caller's must not name.
                let ids =
                    (0..100).map(|at| if bad.contains(&at) { 90 + at % 2 } else { at * 7 % 90 });
                Case { bounds, plan, out_gap: 5, ..Case::of(ids) }.check(&table, &path);
            }
        }
    }
}

pub(crate) fn any_share_of_several_tables_converts_and_pools() {
    let mut random = fastrand::Rng::with_seed(1);
    let values = encode(DType::F16, &random_values(DType::F16, 50 * 21, &mut random));
    let halves = table_of(&values, DType::F16, 21, 2, 0);
    let (quantised, cached) =
        (halves.quantize(Encoding::Int8Rowwise).unwrap(), halves.to(halves.device()).unwrap());
    let tables = [&halves, &quantised, &cached];
    let ids: Vec<i32> = (0..200).map(|_| random.i32(0..50)).collect();
    let weights: Vec<f32> = (0..200).map(|_| random.f32()).collect();
    let offsets = [0, 0, 3, 50, 51, 120, 120, 190, 200];

    let results = |options: GatherOptions, place| {
        let (ids, offsets, weights) = (on(place, &ids), on(place, &offsets), on(place, &weights));
        let options = options.dtype(DType::F32);
        let mut results = UnifiedTensor::gather_each(&tables, &(&ids).into(), &options).unwrap();
        let bags = || Bags::new(&ids).offsets(&offsets);
        for bags in [bags().weights(&weights), bags().include_last_offset(true).mode(Pooling::Mean)]
        {
            results.extend(tables.map(|table| table.gather_pooled(&bags, &options).unwrap()));
        }
        results.iter().map(bytes_of).collect::<Vec<_>>()
    };
    let expected = results(GatherOptions::new(), hostgather::Device::CPU);
    for (path, plan) in paths_and_plans() {
        cached.cache(path.rows_on, 1000, None).unwrap();
        assert!(results(path.options().plan(plan), path.ids_on) == expected, "{path:?} {plan}");
    }
}
