//! A zero-copy feature store: one table in host memory, gathered from by any number of GPUs.
//!
//! A [`HostTensor`] holds the bytes. A [`UnifiedTensor`] pins them, maps them into each device
//! that asks, and gathers rows by id. Where the ids are picks the [`Route`]: on a GPU, a kernel reads
//! just those rows across the link; on the host, a tuned CPU gather serves the same call.
#![deny(unsafe_code, missing_docs)]
#![warn(clippy::missing_errors_doc)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("hostgather needs 64-bit Linux");

mod backend;
#[doc(hidden)]
pub mod binding;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod disk;
mod dynamic;
mod error;
mod export;
mod format;
mod graph;
mod ids;
mod loader;
mod memory;
mod ops;
mod optim;
mod os;
mod store;
mod submit;
mod table;
mod tensor;

pub use backend::bags::Pooling;
#[doc(hidden)]
pub use backend::pinned_private_bytes;
pub use backend::{
    Array, ArrayMut, ArrayRef, Device, DeviceInfo, Event, Operation, Pinning, Plan, Stream, devices,
};
pub use backend::{Backend, extension, load_backend, register_backend};
pub use disk::DiskInfo;
pub use dynamic::{
    DynamicOptimizer, DynamicOptions, DynamicTable, Eviction, Init, Lookup, NamedArrays, Wanted,
};
pub use error::{Error, Result};
pub use format::Progress;
#[doc(hidden)]
pub use graph::fingerprint;
pub use graph::{
    EdgeBatch, EdgeType, Exclude, Flow, Graph, GraphOptions, KnnOptions, LinkSeeds, Method,
    Negatives, NeighborSampler, NodeBatch, NodeSeeds, Sampler, SamplerOptions, Seeds, Subgraph,
    SubgraphKind, TypedBatch, TypedGraph, TypedSampler, knn_graph,
};
pub use ids::{IdMap, OwnedIds, RawIds, TextIds};
pub use loader::{
    Batch, Epoch, IntoSeeds, IntoTables, Loader, LoaderOptions, LoaderStats, TypedEpoch,
    TypedLoader, TypedTables,
};
pub use memory::{Backing, Numa};
pub use ops::Tuning;
pub use ops::bags::Bags;
pub use ops::collection::{Collection, CollectionTable};
pub use optim::{Algorithm, Hyperparameters, Optimizer};
#[doc(hidden)]
pub use os::stop::{supervise, with_time_limit};
#[cfg(feature = "csv")]
pub use store::{EdgeOptions, ImportedEdges};
pub use store::{
    FeatureStore, ImportOptions, OpenOptions, Residency, create_npy, open, open_shards,
};
#[cfg(feature = "arrow")]
pub use store::{from_arrow, from_arrow_stream};
pub use submit::{GatherOptions, WriteOptions};
pub use table::{MappingInfo, Route, Stats, TableInfo, UnifiedTensor};
pub use tensor::dlpack;
pub use tensor::{Bounds, DType, Element, Encoding, HostTensor, Layout};
