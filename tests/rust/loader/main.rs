//! Tests of graphs, samplers and loaders through the public interface.

mod bounded;
mod cache;
mod chances;
mod graph;
mod knn;
mod labor;
mod links;
mod loader;
mod oracle;
mod sampler;
mod stored;
mod streams;
#[allow(dead_code, reason = "it is shared with other test programs")]
#[path = "../support/mod.rs"]
mod support;
mod typed;
mod writes;

/// Seeded sources and targets. Low ids are far more often targets than high ones.
fn random_edges(nodes: i64, edges: usize) -> (Vec<i64>, Vec<i64>) {
    let mut random = fastrand::Rng::with_seed(nodes as u64);
    let mut edge = |_| {
        let highest = random.i64(0..nodes);
        (random.i64(0..nodes), random.i64(0..=highest))
    };
    (0..edges).map(&mut edge).unzip()
}

/// The elements of an `int64` array on the host.
fn list(array: &hostgather::Array) -> &[i64] {
    array.as_slice().unwrap()
}
