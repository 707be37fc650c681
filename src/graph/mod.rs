//! Graphs, and the neighbourhoods that training samples from them.

mod build;
mod csc;
mod integers;
mod knn;
mod numbering;
mod random;
mod sampler;
mod stored;

pub use csc::Graph;
pub(crate) use integers::Integers;
pub use knn::{Flow, KnnOptions, knn_graph};
pub(crate) use random::Random;
pub use sampler::{NeighborSampler, Subgraph};
