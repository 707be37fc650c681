//! The hot-row cache gives the same bytes, and stays true across writes.

use hostgather::{Bounds, Device, GatherOptions, Operation, Stream, UnifiedTensor, WriteOptions};

use crate::devices::{able_to, accelerators, can};
use crate::oracle::{Case, Path, table_at};
use crate::support::{assert_refused, bytes_of, counting_table, on};

fn direct_paths() -> Vec<Path> {
    let caches = |path: &Path| path.has_kernel() && can(path.rows_on, Operation::Cache);
    Path::all().into_iter().filter(caches).collect()
}

pub(crate) fn any_budget_gives_the_same_rows() {
    for path in direct_paths() {
        for (width, misalignment, gap) in
            [(1, 0, 0), (47, 3, 0), (64, 0, 64), (400, 16, 1), (512, 0, 0), (2408, 127, 0)]
        {
            let table = table_at(misalignment, 70, width, gap);
            let scores: Vec<u32> = (0..70).map(|row| row * 37 % 70).collect();
            for budget in [0, 30 * width + 40, 70 * width, 200 * width, 10] {
                let cached = table.cache(path.rows_on, budget, Some((&scores).into())).unwrap();
                assert!(cached * width <= budget && (budget < 200 * width || cached == 70));
                for (bounds, plan) in [(Bounds::Raise, "auto"), (Bounds::Zero, "order=on")] {
                    let ids = (0..70).rev().chain([69, 69, -3, 70]);
                    Case { bounds, plan: plan.parse().unwrap(), out_offset: 3, ..Case::of(ids) }
                        .check(&table, &path);
                }
            }
        }
    }
}

pub(crate) fn the_best_rows_are_cached_and_only_refresh_sees_a_write_behind_the_librarys_back() {
    for gpu in able_to(Operation::Cache) {
        let table = UnifiedTensor::from(counting_table(6, 4));
        let firsts = || {
            table
                .gather(&on(gpu, &[0, 1, 2, 3, 4, 5]))
                .unwrap()
                .to_vec::<u32>()
                .unwrap()
                .into_iter()
                .step_by(4)
                .collect::<Vec<_>>()
        };
        // SAFETY: the table has that many bytes, and nothing is reading them.
        let overwrite = |byte| unsafe { table.host().unwrap().as_ptr().write_bytes(byte, 6 * 16) };

        assert_eq!(
            table.cache(gpu, 40, Some((&[0.1f32, 9.0, 0.0, 0.2, 5.0, -1.0]).into())).unwrap(),
            2
        );
        overwrite(0);
        assert_eq!(firsts(), [0, 1, 0, 0, 4, 0]);
        table.refresh().unwrap();
        assert_eq!(firsts(), [0; 6]);

        assert_eq!(table.cache(gpu, 56, None).unwrap(), 3);
        overwrite(0xFF);
        assert_eq!(firsts(), [0, 0, 0, !0, !0, !0]);
        let stats = table.reset_stats().unwrap();
        assert_eq!((stats.rows, stats.cache_hits, stats.link_bytes), (18, 7, 11 * 16));
        assert_eq!(table.stats().unwrap().rows, 0);
    }
}

pub(crate) fn writes_from_anywhere_through_any_view_keep_every_cache_true() {
    let gpus = accelerators();
    let host = counting_table(40, 6);
    let views = [host.clone(), host.slice_columns(2..5).unwrap(), host.slice_rows(3..40).unwrap()]
        .map(UnifiedTensor::from);
    for (view, &gpu) in views.iter().flat_map(|view| gpus.iter().map(move |gpu| (view, gpu))) {
        assert_eq!(view.cache(gpu, 400, None).unwrap() > 10, can(gpu, Operation::Cache));
    }
    let places: Vec<_> = [Device::CPU].into_iter().chain(gpus.iter().copied()).collect();
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..60u32 {
        let (view, place) = (&views[random.usize(..3)], places[random.usize(..places.len())]);
        let replaces = random.bool();
        let least = if replaces { -37 } else { 0 };
        let ids: Vec<i16> = (0..5).map(|_| random.i16(least..37)).collect();
        let (ids, row) = (on(place, &ids), on(place, &vec![1000 + round; view.shape()[1]]));
        let options = Stream::new(place)
            .map_or(WriteOptions::new(), |stream| WriteOptions::new().stream(&stream));
        match replaces {
            true => view.write_with(&ids, &row, &options).unwrap(),
            false => view.index_add_with(&ids, &row, &options).unwrap(),
        }
        // Queued before the host looks, so that only events can order them after the write.
        let gather = |view: &UnifiedTensor, gpu| {
            let options = GatherOptions::new().stream(&Stream::new(gpu).unwrap());
            view.gather_with(&on(gpu, &(0..view.len()).collect::<Vec<_>>()), &options).unwrap()
        };
        let seen: Vec<_> = views
            .iter()
            .flat_map(|view| gpus.iter().map(move |&gpu| (view, gather(view, gpu))))
            .collect();
        for (view, rows) in seen.iter().filter(|_| round % 3 != 0) {
            assert!(
                bytes_of(rows) == view.host().unwrap().to_bytes(),
                "round {round}, {view:?}, {rows:?}"
            );
        }
    }
}

pub(crate) fn bad_scores_are_refused_and_the_host_has_no_cache() {
    let table = UnifiedTensor::from(counting_table(3, 1));
    assert_refused(table.cache(Device::CPU, 99, Some((&[1, 2]).into())), "shape [3]");
    assert_refused(
        table.cache(Device::CPU, 99, Some((&[1.0, f32::NAN, 0.0]).into())),
        "row 1 is NaN",
    );
    assert_eq!(table.cache(Device::CPU, 99, None).unwrap(), 0);
}
