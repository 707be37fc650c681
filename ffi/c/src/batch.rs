//! What a sampler or a loader hands out.

use std::ffi::c_char;
use std::mem::ManuallyDrop;

use hostgather::{Array, Device, TypedBatch};

use crate::arguments::{borrow, fill, free, give, present, text_or_empty};
use crate::array::{hg_array, view_of};
use crate::status::{Failure, HG_MISSING_KEY, Outcome, call, hg_status};
use crate::view::hg_view;

/// The arrays of one batch. Calls that take it as const may run on several threads at once.
pub struct hg_batch(Vec<Part>);

/// Which array of a batch. Those that are indices are HG_INT64.
pub type hg_batch_part = u32;
/// By node type: the seeds, then the other nodes in order of hop.
pub const HG_BATCH_IDS: hg_batch_part = 1;
/// By node type and name: a table's rows for those ids.
pub const HG_BATCH_NODE_ROWS: hg_batch_part = 2;
/// By node type, and always on the host: the number of seeds, then of the nodes that each hop added.
pub const HG_BATCH_NUM_SAMPLED_NODES: hg_batch_part = 3;
/// By node type, in a disjoint sample: the seed that each node was sampled for.
pub const HG_BATCH_SUBGRAPH_IDS: hg_batch_part = 4;
/// By edge type: a row of sources and a row of targets, as positions in the ids of their node
/// types.
pub const HG_BATCH_EDGE_INDEX: hg_batch_part = 5;
/// By edge type: the id of each edge.
pub const HG_BATCH_EDGE_IDS: hg_batch_part = 6;
/// By edge type and name: a table's rows for those ids.
pub const HG_BATCH_EDGE_ROWS: hg_batch_part = 7;
/// By edge type, and always on the host: the number of edges that each hop added.
pub const HG_BATCH_NUM_SAMPLED_EDGES: hg_batch_part = 8;
/// The position of each seed among all those that were given. Its length is the batch's size.
pub const HG_BATCH_INPUT_IDS: hg_batch_part = 9;
/// The times that the seeds were given.
pub const HG_BATCH_SEED_TIMES: hg_batch_part = 10;
/// A row of the links' sources and a row of their targets, as positions in the ids. Binary
/// negatives follow the links.
pub const HG_BATCH_LINK_INDEX: hg_batch_part = 11;
/// With triplet negatives, a row of wrong targets for each link, as positions in the ids.
pub const HG_BATCH_NEGATIVE_INDEX: hg_batch_part = 12;
/// A label for each link. Binary negatives get zeros and, without labels, the links get float32 ones.
pub const HG_BATCH_LABELS: hg_batch_part = 13;

struct Part {
    key: (hg_batch_part, usize, String),
    array: Handle,
}

/// An array that the batch owns. It is a pointer and not a box, since callers' views point to it too.
struct Handle(*mut hg_array);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and one that is taken out of the batch is not dropped.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl hg_batch {
    pub(crate) fn new(batch: TypedBatch) -> Outcome<Self> {
        let mut parts = Vec::new();
        let mut add = |part, index, name: &str, array: Option<Array>| {
            let array = array.map(|array| Handle(Box::into_raw(Box::new(hg_array { array }))));
            parts.extend(array.map(|array| Part { key: (part, index, name.into()), array }));
        };
        let counts = |counts: Vec<usize>| {
            let counts: Vec<_> = counts.into_iter().map(|count| count as i64).collect();
            Array::copy_of(&counts, Device::CPU).map(Some)
        };
        for (index, nodes) in batch.nodes.into_iter().enumerate() {
            add(HG_BATCH_IDS, index, "", Some(nodes.ids));
            add(HG_BATCH_SUBGRAPH_IDS, index, "", nodes.subgraph_ids);
            add(HG_BATCH_NUM_SAMPLED_NODES, index, "", counts(nodes.num_sampled)?);
            for (name, rows) in nodes.rows {
                add(HG_BATCH_NODE_ROWS, index, &name, Some(rows));
            }
        }
        for (index, edges) in batch.edges.into_iter().enumerate() {
            add(HG_BATCH_EDGE_INDEX, index, "", Some(edges.edge_index));
            add(HG_BATCH_EDGE_IDS, index, "", edges.edge_ids);
            add(HG_BATCH_NUM_SAMPLED_EDGES, index, "", counts(edges.num_sampled)?);
            for (name, rows) in edges.rows {
                add(HG_BATCH_EDGE_ROWS, index, &name, Some(rows));
            }
        }
        add(HG_BATCH_INPUT_IDS, 0, "", Some(batch.input_ids));
        add(HG_BATCH_SEED_TIMES, 0, "", batch.seed_times);
        add(HG_BATCH_LINK_INDEX, 0, "", batch.link_index);
        add(HG_BATCH_NEGATIVE_INDEX, 0, "", batch.negative_index);
        add(HG_BATCH_LABELS, 0, "", batch.labels);
        Ok(Self(parts))
    }

    fn position(&self, part: hg_batch_part, index: usize, name: &str) -> Outcome<usize> {
        let is_wanted = |Part { key, .. }: &Part| (key.0, key.1, &*key.2) == (part, index, name);
        self.0.iter().position(is_wanted).ok_or_else(|| {
            let named = if name.is_empty() { String::new() } else { format!(" named {name:?}") };
            let message = format!("the batch has no part {part} of type {index}{named}");
            Failure::new(HG_MISSING_KEY, message)
        })
    }
}

/// Fills in a view of one of a batch's arrays, which is valid until that array is taken or the
/// batch is freed. `type_index` is 0 and `name` is NULL where they do not apply. An array that the
/// batch lacks is HG_MISSING_KEY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_batch_view(
    batch: *const hg_batch,
    part: hg_batch_part,
    type_index: usize,
    name: *const c_char,
    view: *mut hg_view,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let batch = borrow(batch, "batch")?;
        let position = batch.position(part, type_index, text_or_empty(name, "name")?)?;
        fill(view, || view_of(batch.0[position].array.0))
    })
}

/// Takes one of the arrays out of the batch, to keep it or to pass it to hg_array_into_dlpack.
/// Otherwise free it with hg_array_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_batch_take(
    batch: *mut hg_batch,
    part: hg_batch_part,
    type_index: usize,
    name: *const c_char,
    array: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let batch = present(batch, "batch")?.as_mut();
        let position = batch.position(part, type_index, text_or_empty(name, "name")?)?;
        give(array, || Ok(ManuallyDrop::new(batch.0.swap_remove(position).array).0))
    })
}

/// Frees a batch, even one that queued work still uses. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_batch_free(batch: *mut hg_batch) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(batch) }
}
