//! Eviction, against a model that sorts every id each time.

use std::collections::BTreeMap;

use hostgather::*;

use super::zeros;

#[test]
fn the_lowest_ranked_ids_go_and_no_others() {
    for (seed, eviction) in (0..4).zip([Eviction::LeastRecent, Eviction::LeastFrequent].repeat(2)) {
        let (mut random, most) = (fastrand::Rng::with_seed(seed), 400);
        let (table, sgd) = zeros(1, DynamicOptions::new().max_rows(most).evict(eviction));
        let (mut model, mut clock) = (BTreeMap::<String, (u32, u64)>::new(), 0);
        let mut pending: Vec<(Lookup, Vec<String>)> = Vec::new();
        for _ in 0..400 {
            let skewed = |_| format!("item {}", (random.f64().powi(3) * 3000.0) as u32);
            let batch: Vec<String> = (0..1 + clock % 40).map(skewed).collect();
            if random.u8(..10) == 0 {
                table.remove(&batch).unwrap();
                model.retain(|id, _| !batch.contains(id));
                pending.iter_mut().for_each(|(_, ids)| ids.retain(|id| !batch.contains(id)));
            }
            for id in &batch {
                let (uses, last) = model.entry(id.clone()).or_default();
                clock += 1;
                (*uses, *last) = (*uses + u32::from(eviction == Eviction::LeastFrequent), clock);
            }
            pending.push((table.admit(&batch, None).unwrap(), batch));
            let is_free = |id: &String| pending.iter().all(|(_, ids)| !ids.contains(id));
            let mut ranked: Vec<_> = model.iter().map(|(id, &rank)| (rank, id.clone())).collect();
            ranked.sort();
            for (_, id) in
                ranked.iter().filter(|(_, id)| is_free(id)).take(model.len().saturating_sub(most))
            {
                model.remove(id);
            }
            let OwnedIds::Text(ids) = table.ids().unwrap() else { panic!("they are integers") };
            assert!(ids.iter().eq(model.keys()), "seed {seed}, time {clock}");
            if random.bool() || pending.len() > 4 {
                for (lookup, _) in pending.drain(..) {
                    let gradients = vec![1f32; lookup.rows().shape()[0]];
                    sgd.step(&lookup, &gradients, &WriteOptions::new()).unwrap();
                }
            }
        }
        assert!(table.nbytes().unwrap() < 100 * most, "rows and text are not reused");
    }
}

#[test]
fn a_table_that_cannot_make_room_stays_as_it_was() {
    let (full, _) = zeros(1, DynamicOptions::new().max_rows(2));
    full.admit(&[1], None).unwrap();
    assert!(full.admit(&[2, 3], None).unwrap_err().to_string().contains("evict="));
    assert_eq!(super::ids_of(&full), [1]);

    let (table, sgd) = zeros(1, DynamicOptions::new().max_rows(2).evict(Eviction::LeastRecent));
    assert!(table.admit(&[1, 2, 3], None).unwrap_err().to_string().contains("need 3 rows"));
    let pending = table.admit(&[1, 2], None).unwrap();
    assert!(table.admit(&[3], None).unwrap_err().to_string().contains("await their step"));
    sgd.step(&pending, &[1f32, 1.], &WriteOptions::new()).unwrap();
    table.admit(&[3], None).unwrap();
    assert_eq!(super::ids_of(&table), [2, 3]);
}

#[test]
fn a_row_that_was_freed_and_reused_is_evicted_once() {
    let (table, _) = zeros(1, DynamicOptions::new().max_rows(64).evict(Eviction::LeastFrequent));
    let admit = |ids: &[i64]| drop(table.admit(ids, None).unwrap());
    admit(&(0..64).chain(0..64).collect::<Vec<_>>());
    // This evicts 0, and leaves the next few as candidates. Then 101 takes the row of one of them.
    admit(&[100; 3]);
    table.remove(&[2]).unwrap();
    admit(&[101]);
    admit(&[102, 103, 104]);
    assert_eq!(super::ids_of(&table), (4..64).chain([100, 102, 103, 104]).collect::<Vec<_>>());
}

#[test]
fn a_refused_batch_leaves_the_order_of_eviction_as_it_was() {
    let (table, _) = zeros(1, DynamicOptions::new().max_rows(4).evict(Eviction::LeastRecent));
    table.admit(&[1, 2], None).unwrap();
    let pending = table.admit(&[3, 4], None).unwrap();
    table.admit(&[5, 6, 7], None).unwrap_err();
    drop(pending);
    table.admit(&[5], None).unwrap();
    assert_eq!(super::ids_of(&table), [2, 3, 4, 5]);
}
