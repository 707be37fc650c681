//! Sampling the neighbourhoods of seeds.

use std::ffi::c_char;
use std::sync::Arc;

use hostgather::{ArrayRef, NeighborSampler, Sampler, SamplerOptions, TypedGraph};

use crate::arguments::{Growing, borrow, choice, free, give_handle, list, read_required};
use crate::batch::hg_batch;
use crate::graph::hg_graph;
use crate::seeds::{self, hg_seeds};
use crate::status::{Outcome, call, hg_status};
use crate::view::{self, hg_view};

/// Samples the neighbourhood of some seeds, hop by hop. Any number of threads may use it at once.
pub struct hg_sampler(pub(crate) Arc<dyn Sampler>);

/// How a sampler draws. Each list by type is NULL, or has a pointer or NULL for every type.
#[repr(C)]
pub struct hg_sampler_options {
    pub size: usize,
    pub hops: usize,
    /// For each hop, the most edges of each type to draw into a node. -1 takes them all.
    pub fanouts: *const i64,
    /// By edge type, fan-outs in place of those.
    pub fanouts_of: *const *const i64,
    /// By edge type, a weight for each edge.
    pub weights: *const *const hg_view,
    /// By node type, an integer time for each node. No sample reaches one later than its seed.
    pub node_times: *const *const hg_view,
    /// The same for edges.
    pub edge_times: *const *const hg_view,
    /// The edges that a sample holds: "directional" or NULL, "bidirectional" or "induced".
    pub subgraph: *const c_char,
    /// Not 0 to draw with replacement.
    pub replace: u32,
    /// Not 0 to give each seed a subgraph that shares no node with the others.
    pub disjoint: u32,
    /// Not 0 to take the latest edges that are early enough, rather than draw among them.
    pub latest: u64,
    /// "uniform" or NULL, or "labor" for nodes to prefer the same neighbours, which gives fewer rows.
    pub method: *const c_char,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_sampler_options {}

/// Each of `types` whose pointer in `given` is not null, with that pointer.
///
/// # Safety
/// `given` must be null or have a pointer for each type.
unsafe fn by_type<K, T>(
    types: &[K],
    given: *const *const T,
) -> impl Iterator<Item = (&K, *const T)> {
    let types = if given.is_null() { &[] } else { types };
    // SAFETY: `given` is not null, and so has a pointer for each type.
    let pointers = (0..types.len()).map(move |index| unsafe { *given.add(index) });
    types.iter().zip(pointers).filter(|(_, pointer)| !pointer.is_null())
}

impl hg_sampler_options {
    /// # Safety
    /// The struct must be what the header says, for as long as the result is used.
    unsafe fn convert<'a>(&self, graph: &TypedGraph) -> Outcome<SamplerOptions<'a>> {
        // SAFETY: each pointer is null or what the header says.
        unsafe {
            let array =
                |view, name| -> Outcome<ArrayRef<'a>> { Ok(view::input(view, name)?.array) };
            let mut options = match self.fanouts.is_null() && self.hops > 0 {
                true => SamplerOptions::default(),
                false => SamplerOptions::new(list(self.fanouts, self.hops, "fanouts")?),
            };
            for (edge_type, fanouts) in by_type(graph.edge_types(), self.fanouts_of) {
                options = options.fanouts_of(edge_type, list(fanouts, self.hops, "fanouts_of")?);
            }
            for (edge_type, weights) in by_type(graph.edge_types(), self.weights) {
                options = options.weights(edge_type, array(weights, "weights")?);
            }
            for ((node_type, _), times) in by_type(graph.node_types(), self.node_times) {
                options = options.node_times(node_type, array(times, "node_times")?);
            }
            for (edge_type, times) in by_type(graph.edge_types(), self.edge_times) {
                options = options.edge_times(edge_type, array(times, "edge_times")?);
            }
            Ok(options
                .subgraph(choice(self.subgraph, "subgraph")?.unwrap_or_default())
                .method(choice(self.method, "method")?.unwrap_or_default())
                .replace(self.replace != 0)
                .disjoint(self.disjoint != 0)
                .latest(self.latest != 0))
        }
    }
}

/// Makes a sampler, which copies what the options point to. Free it with hg_sampler_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_sampler_new(
    graph: *const hg_graph,
    options: *const hg_sampler_options,
    sampler: *mut *mut hg_sampler,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let graph = &borrow(graph, "graph")?.typed;
        let options = read_required(options, "options")?.convert(graph)?;
        give_handle(sampler, || Ok(hg_sampler(Arc::new(NeighborSampler::new(graph, options)?))))
    })
}

/// Samples around `seeds`, into a batch on the host that has no rows. The same `seed` gives the same
/// sample. Free it with hg_batch_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_sampler_sample(
    sampler: *const hg_sampler,
    seeds: *const hg_seeds,
    seed: u64,
    batch: *mut *mut hg_batch,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let sampler = &borrow(sampler, "sampler")?.0;
        let seeds = seeds::read(seeds, Some(sampler.typed_graph()))?;
        sampler.check(&seeds)?;
        give_handle(batch, || hg_batch::new(sampler.sample_seeds(&seeds, seed)?))
    })
}

/// Frees the handle. Its loaders keep the sampler. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_sampler_free(sampler: *mut hg_sampler) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(sampler) }
}
