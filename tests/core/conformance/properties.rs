//! Seeded random cases: any table, any ids, any plan.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::{ALL_BOUNDS, Case, id_dtypes, id_range, table_at};

fn plans() -> impl Strategy<Value = String> {
    let setting = |name: &'static str, values: &'static [u32]| {
        proptest::option::of(select(values))
            .prop_map(move |value| value.map_or("auto".into(), |v| format!("{name}={v}")))
    };
    let settings = [
        setting("sms", &[1, 2, 3, 200]),
        setting("threads", &[32, 64, 512]),
        setting("loads", &[1, 2, 4, 8]),
        setting("lanes", &[1, 2, 4, 8, 16, 32]),
    ];
    settings.prop_map(|settings| settings.join(","))
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(2708),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_route_agrees_with_the_oracle(
        (rows, width, gap) in (1usize..60, prop_oneof![1usize..40, 1usize..1500], prop_oneof![Just(0usize), 0usize..200]),
        (misalignment, out_offset, out_gap) in (0usize..128, 0usize..64, prop_oneof![Just(0usize), 0usize..40]),
        raw_ids in proptest::collection::vec((any::<i64>(), 0..100), 0..80),
        id_dtype in select(id_dtypes()),
        bounds in select(&ALL_BOUNDS[..]),
        plan in plans(),
    ) {
        let (least, most) = id_range(id_dtype);
        // Most ids are near the table, so that most batches are good; one in a hundred is anywhere.
        let ids = raw_ids.iter().map(|&(raw, die)| match (i128::from(raw), die) {
            (raw, 0) => least + raw.rem_euclid(most - least + 1),
            (raw, _) if least == 0 => raw.rem_euclid(rows as i128),
            (raw, _) => raw % rows as i128,
        });
        let case = Case { id_dtype, bounds, out_offset, out_gap, plan: plan.parse().unwrap(), ..Case::of(ids) };
        case.check_on_every_path(&table_at(misalignment, rows, width, gap));
    }
}
