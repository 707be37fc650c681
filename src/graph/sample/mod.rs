//! Sampling the neighbourhood of some seeds, hop by hop.
//!
//! `Prepared` settles once what does not depend on the seeds. For each sample, a `Walk` finds
//! the edges into the newest nodes, has `Draws` pick some, and numbers the nodes that they leave.

mod batch;
mod bounds;
mod columns;
mod draws;
mod labor;
mod links;
mod list;
mod negatives;
mod neighbor;
mod numbering;
mod options;
mod prepared;
mod relation;
mod repeats;
mod seeds;
mod subgraph;
mod walk;
mod weights;

use std::fmt::Debug;

pub use batch::{EdgeBatch, NodeBatch, TypedBatch};
pub use negatives::Negatives;
pub use neighbor::{NeighborSampler, Subgraph, TypedSampler};
pub use options::{Method, SamplerOptions, SubgraphKind};
pub use seeds::{Exclude, LinkSeeds, NodeSeeds, Seeds};

use super::TypedGraph;
use crate::Result;
use crate::error::invalid;

/// What a loader needs of a sampler. A graph without types is the case with one type of each.
pub trait Sampler: Debug + Send + Sync {
    /// The graph that is sampled.
    fn typed_graph(&self) -> &TypedGraph;

    /// Refuses seeds that no batch could be made from, such as those of an unknown type. A loader
    /// calls it once. An id that is out of range is left for its own batch to find.
    ///
    /// See the example on [`LinkSeeds`].
    ///
    /// # Errors
    /// The library's samplers give [`InvalidArgument`](crate::Error::InvalidArgument) for a type
    /// that is unknown, or is needed and not given; a mask or negatives' weights of the wrong
    /// length; and times that the sampler needs and the seeds lack, or the reverse.
    fn check(&self, seeds: &Seeds) -> Result<()>;

    /// Samples around `seeds`, on this thread, into a batch on the host that has no rows yet. The
    /// same `seed` gives the same sample.
    ///
    /// See the example on [`NeighborSampler`].
    ///
    /// # Errors
    /// Those of [`check`](Self::check), and [`IdOutOfRange`](crate::Error::IdOutOfRange) for a seed
    /// that names no node. [`InvalidArgument`](crate::Error::InvalidArgument) if negatives must
    /// avoid real edges and cannot, or the sample has too many nodes to number.
    fn sample_seeds(&self, seeds: &Seeds, seed: u64) -> Result<TypedBatch>;

    /// For each seed, the most edges that it can bring into a sample. A loader needs this only for
    /// [`max_edges`](crate::LoaderOptions::max_edges), which has an example.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the sampler cannot tell. Ours cannot
    /// for links, or for an induced subgraph.
    fn most_edges(&self, _seeds: &Seeds) -> Result<Vec<usize>> {
        Err(invalid!("max_edges needs a sampler that can bound its edges"))
    }
}
