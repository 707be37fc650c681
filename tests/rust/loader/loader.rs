use std::sync::Arc;
use std::time::Duration;

use hostgather::*;

use crate::random_edges;
use crate::support::process::{forked, isolated};
use crate::support::{assert_refused, bad_id, counting_table, gpus, on};

pub const NODES: u32 = 200;
const EDGES: u32 = 1_500;

pub fn table(rows: u32, width: usize) -> Arc<UnifiedTensor> {
    Arc::new(counting_table(rows, width).into())
}

pub fn sampler() -> NeighborSampler {
    let (sources, targets) = random_edges(NODES.into(), EDGES as usize);
    let graph = Graph::from_edges(&sources, &targets, Some(NODES as usize)).unwrap();
    NeighborSampler::new(&graph, &[3, 2]).unwrap()
}

/// A loader of `x`, whose row `i` is `[i; 3]`, for the even nodes below 100.
pub fn loader(options: &LoaderOptions) -> Loader {
    let seeds: Vec<u8> = (0..100).step_by(2).collect();
    Loader::new([("x", table(NODES, 3))], &seeds, options).unwrap()
}

fn list(array: &Array) -> Vec<i64> {
    array.to_vec().unwrap()
}

#[track_caller]
fn assert_rows(rows: &Array, ids: &Array) {
    let expected = list(ids).into_iter().flat_map(|id| vec![id as u32; rows.shape()[1]]);
    assert_eq!(rows.to_vec::<u32>().unwrap(), expected.collect::<Vec<_>>());
}

/// The ids and the edges of each batch, once its rows have been checked.
pub fn contents(batches: impl IntoIterator<Item = Result<Batch>>) -> Vec<[Vec<i64>; 2]> {
    let check = |batch: Result<Batch>| {
        let batch = batch.unwrap();
        assert_rows(&batch["x"], &batch.ids);
        let seeds: Vec<_> = list(&batch.input_ids).iter().map(|at| 2 * at).collect();
        assert_eq!(list(&batch.ids)[..batch.batch_size], seeds);
        [list(&batch.ids), batch.edge_index.as_ref().map(list).unwrap_or_default()]
    };
    batches.into_iter().map(check).collect()
}

#[test]
fn seeds_come_in_order_and_the_last_batch_may_be_dropped() {
    let ids =
        |options| contents(loader(&options).epoch(0).unwrap()).into_iter().map(|[ids, _]| ids);
    let evens: Vec<i64> = (0..100).step_by(2).collect();
    assert!(ids(LoaderOptions::new(16)).eq(evens.chunks(16)));
    assert!(ids(LoaderOptions::new(16).drop_last(true)).eq(evens.chunks_exact(16)));
    assert!(ids(LoaderOptions::new(usize::MAX).prefetch(usize::MAX)).eq([&evens[..]]));
    assert_eq!(loader(&LoaderOptions::new(16)).len(), 4);
    let none = loader(&LoaderOptions::new(51).drop_last(true));
    assert!(none.is_empty() && none.epoch(0).unwrap().next().is_none());
}

#[test]
fn batches_depend_on_the_seed_and_the_epoch_alone() {
    let options = || LoaderOptions::new(8).sampler(&sampler()).shuffle(true);
    let run = |options: LoaderOptions, epoch| contents(loader(&options).epoch(epoch).unwrap());
    let expected = run(options().prefetch(0), 3);
    for (prefetch, threads) in [(1, 1), (2, 2), (5, 3), (50, 16)] {
        assert_eq!(run(options().prefetch(prefetch).threads(threads), 3), expected);
    }
    for gpu in gpus() {
        assert_eq!(run(options().device(gpu).max_sms(2), 3), expected);
    }
    assert_ne!(run(options(), 4)[0][0][..8], expected[0][0][..8]);
    assert_ne!(run(options().seed(1), 3)[0][0][..8], expected[0][0][..8]);
    assert_ne!(run(options().shuffle(false), 3), run(options().shuffle(false), 4));
}

#[test]
fn ranks_share_out_each_shuffled_epoch() {
    let share =
        |rank| loader(&LoaderOptions::new(4).shuffle(true).shard(rank, 3)).epoch(7).unwrap();
    assert_eq!([0, 1, 2].map(|rank| share(rank).len()), [5; 3]);
    let mut all: Vec<_> =
        contents((0..3).flat_map(share)).into_iter().flat_map(|[ids, _]| ids).collect();
    all.sort_unstable();
    assert!(all.into_iter().eq((0..100).step_by(2)));
}

#[test]
fn every_array_is_on_the_device_and_edge_tables_follow_edge_ids() {
    for device in gpus().into_iter().chain([Device::CPU]) {
        let options = LoaderOptions::new(2).sampler(&sampler()).device(device);
        let tables = [("x", table(NODES, 3)), ("y", table(NODES, 1))];
        let seeds = on(device, &[0, 1]);
        let loader =
            Loader::new(tables, &seeds, &options.edge_table("w", table(EDGES, 2))).unwrap();
        let batch = loader.epoch(0).unwrap().next().unwrap().unwrap();
        let (edge_ids, edge_index) =
            (batch.edge_ids.as_ref().unwrap(), batch.edge_index.as_ref().unwrap());
        assert_rows(&batch["y"], &batch.ids);
        assert_rows(&batch["w"], edge_ids);
        assert_eq!(edge_index.shape(), [2, batch.num_sampled_edges.iter().sum()]);
        assert_eq!(batch.num_sampled_edges[0], 6);
        let arrays = [&batch["x"], &batch["w"], &batch.ids, &batch.input_ids, edge_ids, edge_index];
        assert!(arrays.iter().all(|array| array.device() == device));
        assert!(batch.get("z").is_none());
    }
}

#[test]
fn a_bad_id_fails_its_own_batch_and_no_other() {
    for device in gpus().into_iter().take(1).chain([Device::CPU]) {
        let plain = LoaderOptions::new(2).device(device).prefetch(4);
        for options in [plain.clone().sampler(&sampler()), plain] {
            let seeds = on(device, &[0, 2, 4, 999, 8, 10]);
            let loader = Loader::new([("x", table(NODES, 3))], &seeds, &options).unwrap();
            let mut batches: Vec<_> = loader.epoch(0).unwrap().collect();
            assert_eq!(bad_id(batches.remove(1)), (999, 1, NODES as usize));
            assert_eq!(contents(batches).len(), 2);
        }
    }
}

#[test]
fn a_batch_keeps_its_rows_while_later_ones_reuse_memory() {
    for device in gpus().into_iter().take(1).chain([Device::CPU]) {
        let seeds: Vec<u8> = (0..40).step_by(2).collect();
        let options = LoaderOptions::new(2).device(device);
        let loader = Loader::new([("x", table(NODES, 600))], &seeds, &options).unwrap();
        let kept: Vec<_> = loader.epoch(0).unwrap().step_by(3).collect();
        loader.epoch(1).unwrap().for_each(drop);
        drop(loader);
        assert_eq!(contents(kept).len(), 4);
    }
}

#[test]
fn leaving_early_ends_the_threads_and_frees_the_tables() {
    let x = table(NODES, 3);
    let seeds: Vec<u8> = (0..100).collect();
    for taken in [0, 1, 7] {
        let options = LoaderOptions::new(1).prefetch(8).threads(4);
        let mut batches =
            Loader::new([("x", x.clone())], &seeds, &options).unwrap().epoch(0).unwrap();
        assert_eq!(batches.by_ref().take(taken).map(Result::unwrap).count(), taken);
        assert!(batches.wait(Duration::from_secs(60)));
        assert_eq!(batches.len(), 100 - taken);
        drop(batches);
        assert_eq!(Arc::strong_count(&x), 1);
    }
}

#[test]
fn a_forked_child_finishes_an_epoch_and_starts_its_own() {
    isolated(&[], || {
        let loader = loader(&LoaderOptions::new(8).sampler(&sampler()));
        let expected = contents(loader.epoch(0).unwrap());
        let begun = loader.epoch(0).unwrap();
        forked(|| {
            assert_eq!(contents(begun), expected);
            assert_eq!(contents(loader.epoch(0).unwrap()), expected);
        });
    });
}

#[test]
fn bad_options_are_named() {
    let refuse = |options: LoaderOptions, words| {
        assert_refused(Loader::new([("x", table(NODES, 1))], &[0], &options), words);
    };
    let options = || LoaderOptions::new(1);
    refuse(LoaderOptions::new(0), "batch_size must be at least 1");
    refuse(options().threads(0), "threads must be at least 1");
    refuse(options().max_sms(0), "max_sms must be at least 1");
    refuse(options().shard(0, 0), "world_size must be at least 1");
    refuse(options().shard(2, 2), "rank 2 is not below world_size 2");
    refuse(options().device(Device::cuda(99)), "is unavailable");
    refuse(options().edge_table("w", table(EDGES, 1)), "\"w\" needs a sampler");
    let sampled = || options().sampler(&sampler());
    refuse(sampled().edge_table("x", table(EDGES, 1)), "two tables are named \"x\"");
    refuse(sampled().edge_table("w", table(NODES, 1)), "200 rows, but the graph has 1500 edges");
    assert_refused(Loader::new([("x", table(9, 1))], &[0], &sampled()), "the graph has 200 nodes");
}

#[test]
fn links_come_in_a_plain_batch_too() {
    let links = LinkSeeds::new(&[3, 5], &[4, 3]).unwrap().labels(&[7i64, 8]).unwrap();
    let loader =
        Loader::new([("x", table(NODES, 3))], links, &LoaderOptions::new(2).sampler(&sampler()));
    let batch = loader.unwrap().epoch(0).unwrap().next().unwrap().unwrap();
    assert_rows(&batch["x"], &batch.ids);
    assert_eq!(
        [batch.link_index, batch.labels].map(|it| list(&it.unwrap())),
        [&[0, 2, 1, 0][..], &[7, 8]]
    );
}

#[test]
fn dtype_converts_the_tables_of_floats() {
    let floats =
        || Arc::new(UnifiedTensor::from(HostTensor::from_vec(vec![0.5f32, 1.5], &[2]).unwrap()));
    let tables = TypedTables::new().nodes("", "x", floats()).nodes("", "y", table(2, 1));
    let tables = tables.nodes("", "kept", floats()).dtype(DType::F32);
    for device in gpus().into_iter().take(1).chain([Device::CPU]) {
        let options = LoaderOptions::new(1).device(device).dtype(DType::F64);
        let batch = Loader::new(&tables, &[1], &options).unwrap().make_batch(&[0], 0).unwrap();
        let [(_, x), (_, y), (_, kept)] = &batch.nodes[0].rows[..] else { panic!("{batch:?}") };
        assert_eq!((x.to_vec().unwrap(), y.to_vec().unwrap()), (vec![1.5f64], vec![1u32]));
        assert_eq!(kept.to_vec::<f32>().unwrap(), [1.5]);
    }
    assert_refused(Loader::new(&tables, &[1], &LoaderOptions::new(1).dtype(DType::I32)), "a float");
}

#[test]
fn stats_count_what_was_handed_over() {
    let loader = loader(&LoaderOptions::new(8).sampler(&sampler()));
    assert_eq!(loader.stats(), LoaderStats::default());
    let rows =
        contents(loader.epoch(0).unwrap().take(3)).iter().map(|[ids, _]| ids.len() as u64).sum();
    let stats = loader.reset_stats();
    assert_eq!([stats.batches, stats.rows, stats.bytes, stats.cache_hits], [3, rows, rows * 12, 0]);
    assert!([stats.sampling, stats.gathering, stats.waiting].iter().all(|time| !time.is_zero()));
    assert_eq!(loader.stats(), LoaderStats::default());
}

#[test]
fn an_interrupted_batch_is_still_the_next() {
    let loader = loader(&LoaderOptions::new(8).sampler(&sampler()).prefetch(0));
    let mut batches = loader.epoch(0).unwrap();
    let stopped = with_time_limit(Duration::ZERO, || batches.next());
    assert!(matches!(stopped, Some(Err(Error::Interrupted))));
    assert_eq!(contents(batches), contents(loader.epoch(0).unwrap()));
}

/// Small batches are gathered many at a time.
#[test]
fn a_long_epoch_of_small_batches_is_the_same_however_it_is_made() {
    let mut seeds = Vec::from_iter((0..1_001).map(|at| at % NODES));
    seeds[500] = NODES;
    let run = |options: LoaderOptions| {
        let loader =
            Loader::new([("x", table(NODES, 3)), ("y", table(NODES, 0))], &seeds, &options);
        let mut batches = loader.unwrap().epoch(0).unwrap();
        batches.push(&[7, 7]).unwrap();
        let check = |batch: Batch| {
            assert_rows(&batch["x"], &batch.ids);
            assert_eq!(batch["y"].shape(), [batch.batch_size, 0]);
            list(&batch.input_ids)
        };
        Vec::from_iter(batches.map(|batch| batch.ok().map(check)))
    };
    for options in [LoaderOptions::new(3).shuffle(true), LoaderOptions::new(2).shard(1, 2)] {
        let in_turn = run(options.clone().prefetch(0));
        assert_eq!(run(options.clone()), in_turn);
        assert_eq!(run(options.threads(2)), in_turn);
    }
    assert_eq!(run(LoaderOptions::new(3)).iter().filter(|batch| batch.is_none()).count(), 1);
}
