//! Graphs, and the neighbourhoods that training samples from them.

mod build;
mod csc;
mod homogeneous;
mod import;
mod integers;
mod knn;
mod ogb;
mod random;
mod sample;
mod stored;
mod tasks;
mod typed;

pub use homogeneous::Graph;
pub use import::GraphOptions;
#[cfg(feature = "cli")]
pub(crate) use import::data_set::Parts;
pub(crate) use integers::Integers;
pub use integers::fingerprint;
pub use knn::{Flow, KnnOptions, knn_graph};
pub(crate) use random::Random;
pub use sample::{
    EdgeBatch, Exclude, LinkSeeds, Method, Negatives, NeighborSampler, NodeBatch, NodeSeeds,
    Sampler, SamplerOptions, Seeds, Subgraph, SubgraphKind, TypedBatch, TypedSampler,
};
#[cfg(feature = "cli")]
pub(crate) use stored::outline;
pub use typed::{EdgeType, TypedGraph};
