//! The cache that a loader fills from its own visits.

use std::sync::Arc;

use hostgather::*;

use crate::support::gpus;

const ROWS: usize = 4_096;

fn table(width: usize) -> Arc<UnifiedTensor> {
    Arc::new(HostTensor::zeros(&[ROWS, width], DType::U8).unwrap().into())
}

#[test]
fn the_budget_goes_to_the_visited_rows_of_the_tables_that_save_most() {
    // The seeds are the last 20 nodes, each with one edge. The first nodes have all the other edges.
    let seeds: Vec<_> = (ROWS - 20..ROWS).collect();
    let sources: Vec<_> =
        seeds.iter().map(|seed| seed - 20).chain((0..900).map(|e| e % 30)).collect();
    let targets: Vec<_> = seeds.iter().copied().chain((0..900).map(|edge| edge / 30)).collect();
    let sampler =
        NeighborSampler::new(&Graph::from_edges(&sources, &targets, None).unwrap(), &[3]).unwrap();
    let (wide, narrow) = (table(64), table(1));
    let loader = |device| {
        let options = LoaderOptions::new(5).sampler(&sampler).device(device);
        Loader::new(
            [("narrow", Arc::clone(&narrow)), ("wide", Arc::clone(&wide))],
            &seeds,
            &options,
        )
        .unwrap()
    };
    assert_eq!(loader(Device::CPU).cache(1 << 20).unwrap(), [0, 0]);
    let Some(loader) = gpus().first().map(|&gpu| loader(gpu)) else { return };

    // There is room for the 40 wide rows that are visited, but not for a second index as well.
    assert_eq!(loader.cache(40 * 64 + ROWS / 4 + 32).unwrap(), [0, 40]);
    loader.epoch(0).unwrap().for_each(|batch| drop(batch.unwrap()));
    let hits = |table: &UnifiedTensor| table.reset_stats().unwrap().cache_hits;
    assert_eq!([hits(&narrow), hits(&wide)], [0, 40]);
    assert_eq!((loader.stats().rows, loader.stats().cache_hits), (80, 40));

    assert_eq!(loader.cache(usize::MAX).unwrap(), [ROWS; 2]);
    assert_eq!(loader.cache(0).unwrap(), [0, 0]);
}
