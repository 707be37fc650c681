//! Seeded random cases: any table, any ids, any plan.

use hostgather::{ArrayRef, Bounds, Device, UnifiedTensor, WriteOptions};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::devices::accelerators;
use crate::oracle::{
    ALL_BOUNDS, Case, id_dtypes, id_range, oracle, table_at, without_counting_back,
};
use crate::support::{bad_id, on, pattern};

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
    (settings, select(&["auto", "order=on"][..]))
        .prop_map(|(settings, order)| format!("{},{order}", settings.join(",")))
}

fn seeded() -> Config {
    Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(2708),
        failure_persistence: None,
        ..Config::default()
    }
}

pub(crate) fn every_route_agrees_with_the_oracle() {
    proptest!(seeded(), |(
        (rows, width, gap) in (1usize..60, prop_oneof![1usize..40, 1usize..1500], prop_oneof![Just(0usize), 0usize..200]),
        (misalignment, out_offset, out_gap) in (0usize..128, 0usize..64, prop_oneof![Just(0usize), 0usize..40]),
        raw_ids in proptest::collection::vec((any::<i64>(), 0..100), 0..80),
        id_dtype in select(id_dtypes()),
        bounds in select(&ALL_BOUNDS[..]),
        plan in plans(),
    )| {
        let (least, most) = id_range(id_dtype);
        // Most ids are near the table, so that most batches are good; one in a hundred is anywhere.
        let ids = raw_ids.iter().map(|&(raw, die)| match (i128::from(raw), die) {
            (raw, 0) => least + raw.rem_euclid(most - least + 1),
            (raw, _) if least == 0 => raw.rem_euclid(rows as i128),
            (raw, _) => raw % rows as i128,
        });
        let case = Case { id_dtype, bounds, out_offset, out_gap, plan: plan.parse().unwrap(), ..Case::of(ids) };
        case.check_on_every_path(&table_at(misalignment, rows, width, gap));
    });
}

pub(crate) fn every_write_agrees_with_the_oracle() {
    proptest!(seeded(), |(
        (rows, width, gap, misalignment) in (1usize..40, prop_oneof![1usize..40, 1usize..700], 0usize..20, 0usize..128),
        ids in proptest::collection::vec(-41i64..41, 0..50),
        bounds in select(&ALL_BOUNDS[..]),
        adds in any::<bool>(),
        (ids_on, values_on) in (0usize..3, 0usize..3),
    )| {
        let places: Vec<_> = [Device::CPU].into_iter().chain(accelerators()).collect();
        // A margin of columns shows a write that strays.
        let whole = table_at(misalignment, rows, width + gap, 0);
        let table = UnifiedTensor::from(whole.host().unwrap().slice_columns(gap / 2..gap / 2 + width).unwrap());
        let (values, mut expected) = (pattern(ids.len() * width, 9), whole.host().unwrap().to_bytes());
        let rule = if adds { without_counting_back(bounds) } else { bounds };
        let named: Vec<_> = ids.iter().map(|&id| oracle(id.into(), rows, rule)).collect();
        let bad = named.iter().position(Option::is_none).filter(|_| rule != Bounds::Zero);
        for (row, value) in named.iter().zip(values.chunks(width)).filter(|_| bad.is_none()) {
            let Some(row) = row else { continue };
            for (old, &new) in expected[row * (width + gap) + gap / 2..].iter_mut().zip(value) {
                *old = if adds { old.wrapping_add(new) } else { new };
            }
        }

        let (ids_on, values_on) = (places[ids_on % places.len()], places[values_on % places.len()]);
        let values = on(values_on, ArrayRef::from(&values).reshape(&[ids.len(), width]).unwrap());
        let options = WriteOptions::new().bounds(bounds).check(true);
        let outcome = match adds {
            true => table.index_add_with(&on(ids_on, &ids), &values, &options),
            false => table.write_with(&on(ids_on, &ids), &values, &options),
        };
        match bad {
            Some(position) => prop_assert_eq!(bad_id(outcome), (ids[position].into(), position, rows)),
            None => outcome.unwrap(),
        }
        prop_assert!(whole.host().unwrap().to_bytes() == expected);
    });
}
