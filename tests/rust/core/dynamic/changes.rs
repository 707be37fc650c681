//! One table that follows another.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hostgather::*;

use super::{ids_of, rows_of, zeros};
use crate::support::gpus;

#[test]
fn a_reader_sees_each_set_of_changes_whole() {
    let ((trained, sgd), (served, _)) =
        (zeros(8, DynamicOptions::new()), zeros(8, DynamicOptions::new()));
    let (all, is_done) = ((0..6000).collect::<Vec<i64>>(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                // On day d, the 300 ids from 100 d on are all d.
                let rows = rows_of(&served, &all);
                let day = rows.iter().fold(0f32, |day, &value| day.max(value));
                let ids =
                    if day == 0.0 { 0..0 } else { 100 * day as usize..100 * day as usize + 300 };
                let due = |at: usize| if ids.contains(&(at / 8)) { day } else { 0.0 };
                assert!(rows.iter().enumerate().all(|(at, &value)| value == due(at)), "day {day}");
            }
        });
        for day in 1..50 {
            trained.remove(&all[100 * (day - 1)..][..100]).unwrap();
            let lookup = trained.admit(&all[100 * day..][..300], None).unwrap();
            let excess: Vec<_> =
                rows_of(&trained, &lookup).iter().map(|x| x - day as f32).collect();
            sgd.step(&lookup, &excess, &WriteOptions::new()).unwrap();
            served.apply_changes(&trained.take_changes().unwrap()).unwrap();
        }
        is_done.store(true, Relaxed);
    });
    assert_eq!(ids_of(&served), all[4900..5200]);
}

#[test]
fn a_missed_set_is_refused_and_a_checkpoint_makes_up_for_it() {
    let ((trained, _), (served, _)) =
        (zeros(1, DynamicOptions::new()), zeros(1, DynamicOptions::new()));
    let next = |id: i64| trained.admit(&[id], None).and_then(|_| trained.take_changes()).unwrap();
    let [first, second, _, fourth] = [1, 2, 3, 4].map(next);
    [&first, &second, &second].iter().for_each(|changes| served.apply_changes(*changes).unwrap());
    assert!(served.apply_changes(&fourth).unwrap_err().to_string().contains("needs number 3"));
    assert_eq!(ids_of(&served), [1, 2]);

    served.load(&trained.save().unwrap()).unwrap();
    served.apply_changes(&next(5)).unwrap();
    assert_eq!(ids_of(&served), [1, 2, 3, 4, 5]);
}

#[test]
fn removals_that_nobody_takes_do_not_pile_up() {
    let (trained, _) = zeros(1, DynamicOptions::new().max_rows(100).evict(Eviction::LeastRecent));
    let (served, _) = zeros(1, DynamicOptions::new());
    for first in (0..100_000).step_by(100) {
        trained.admit(&(first..first + 100).collect::<Vec<i64>>(), None).unwrap();
        if first == 0 {
            served.apply_changes(&trained.take_changes().unwrap()).unwrap();
        }
        assert!(trained.nbytes().unwrap() < 50_000);
    }
    served.apply_changes(&trained.take_changes().unwrap()).unwrap();
    assert_eq!(ids_of(&served), ids_of(&trained));
}

#[test]
fn a_queued_gather_reads_the_rows_from_before_the_changes() {
    for gpu in gpus() {
        let ((trained, sgd), (served, _)) =
            (zeros(1, DynamicOptions::new()), zeros(1, DynamicOptions::new()));
        let lookup = trained.admit(&[5], None).unwrap();
        served.apply_changes(&trained.take_changes().unwrap()).unwrap();
        sgd.step(&lookup, &[-1f32], &WriteOptions::new()).unwrap();

        let direct = GatherOptions::new().device(gpu).route(Route::Direct);
        let queued = served.gather(&[5], &direct).unwrap();
        served.apply_changes(&trained.take_changes().unwrap()).unwrap();
        assert_eq!((queued.to_vec::<f32>().unwrap(), rows_of(&served, &[5])), (vec![0.], vec![1.]));
    }
}

#[test]
fn damaged_checkpoints_and_changes_are_taken_whole_or_refused() {
    let options = DynamicOptions::new().max_rows(4).evict(Eviction::LeastFrequent).admit_after(2);
    let ((trained, _), mut random) = (zeros(2, options), fastrand::Rng::with_seed(0));
    trained.admit(&["a", "a", "bé", "bé", "c", "c", "d"], None).unwrap();
    let first = trained.take_changes().unwrap();
    trained.remove(&["a"]).unwrap();
    trained.admit(&["d", "e"], None).unwrap();
    let sets = [trained.take_changes().unwrap(), trained.save().unwrap()];
    let mut refused = 0;
    for round in 0..400 {
        let (served, _) = zeros(2, options);
        served.apply_changes(&first).unwrap();
        let mut given: Vec<_> =
            sets[round % 2].iter().map(|(name, array)| (*name, array)).collect();
        let at = random.usize(..given.len());
        let mut damaged = Array::copy_of(given[at].1, Device::CPU).unwrap();
        let bytes = damaged.as_bytes_mut().unwrap();
        bytes[random.usize(..bytes.len())] = random.choice([0, 1, b'c', 0x7F, 0xFF]).unwrap();
        given[at].1 = if round % 5 == 0 { given[(at + 1) % given.len()].1 } else { &damaged };
        let outcome = if round % 2 == 0 { served.apply_changes(given) } else { served.load(given) };
        if outcome.is_err() {
            refused += 1;
            let OwnedIds::Text(ids) = served.ids().unwrap() else { panic!("they are integers") };
            assert!(ids.iter().eq(["a", "bé", "c"]), "round {round}");
        }
        served.admit(&["w", "x", "y", "z"].repeat(2), None).unwrap();
        assert_eq!(served.len().unwrap(), 4, "round {round}");
    }
    assert!((80..400).contains(&refused), "{refused}");
}
