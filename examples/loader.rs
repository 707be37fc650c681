//! Loads sampled neighbourhoods of a made-up graph onto the first GPU, or the host if there is none.
//!
//!     cargo run --release --example loader

use std::sync::Arc;

use hostgather::{
    DType, Device, Graph, HostTensor, Loader, LoaderOptions, NeighborSampler, Result, Stream,
};

const NODES: usize = 2_000;

fn main() -> Result<()> {
    let (sources, targets): (Vec<usize>, Vec<usize>) =
        (0..8 * NODES).map(|edge| (edge * edge % 1_999, edge % NODES)).unzip();
    let graph = Graph::from_edges(&sources, &targets, Some(NODES))?;
    let features = HostTensor::zeros(&[NODES, 16], DType::F32)?;
    let labels = HostTensor::from_vec((0..NODES as i64).map(|node| node % 7).collect(), &[NODES])?;

    let device = Device::auto();
    let sampler = NeighborSampler::new(&graph, &[5, 3])?;
    let options = LoaderOptions::new(64).sampler(&sampler).shuffle(true).device(device);
    let tables = [("x", Arc::new(features.into())), ("y", Arc::new(labels.into()))];
    let training_nodes: Vec<usize> = (0..NODES).step_by(10).collect();
    let loader = Loader::new(tables, &training_nodes, &options)?;

    for epoch in 0..2 {
        for batch in loader.epoch(epoch)? {
            let batch = batch?;
            // Kernels queued on this stream from here on may read `batch["x"].as_ptr()`.
            batch.use_on(&Stream::default_of(device))?;
            println!("epoch {epoch}: {} seeds, x is {:?}", batch.batch_size, batch["x"]);
        }
    }
    Ok(())
}
