//! Keeping a graph in a store: one entry of two arrays, so that it is replaced whole or not at all.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Graph;
use super::csc::{MOST_NARROW_NODES, Word};
use crate::error::invalid;
use crate::format::{self, Monitor, Source};
use crate::os::threads;
use crate::store::NewEntry;
use crate::{DType, Error, FeatureStore, HostTensor, Numa, Result};

const KIND: &str = "graph";
const ENCODING: &str = "csc";
const OFFSETS: &str = "offsets";
const EDGES: &str = "edges";
const EDGES_CHECKED_AT_ONCE: usize = 1 << 20;

impl Graph {
    /// Saves a copy in `store`, in place of any entry of that name.
    pub fn save(&self, store: &mut FeatureStore, name: &str) -> Result<()> {
        let [offsets, edges] = self.arrays().map(|array| Source::of_tensor(store.path(), array));
        let mut entry = NewEntry::table(edges?);
        (entry.meaning.kind, entry.meaning.encoding) = (KIND.into(), ENCODING.into());
        entry.meaning.shape = vec![self.num_nodes(); 2];
        entry.arrays[0].0 = EDGES;
        entry.arrays.push((OFFSETS, offsets?));
        store.commit(&[(name.into(), Some(entry))])
    }

    /// The graph that [`save`](Self::save) wrote. Its files are mapped, so all the processes of a
    /// host share one copy, and read once to check that they are a graph.
    pub fn load(store: &FeatureStore, name: &str) -> Result<Self> {
        let snapshot = store.snapshot()?;
        let refuse =
            |reason: &str| Error::format(store.path(), format!("entry {name:?}: {reason}"));
        let meaning = snapshot.meaning(name)?;
        if meaning.kind != KIND {
            return Err(invalid!("the entry {name:?} is a {}, not a graph", meaning.kind));
        }
        if meaning.encoding != ENCODING {
            let encoding = meaning.encoding;
            return Err(refuse(&format!("this release cannot open the encoding {encoding:?}")));
        }
        let [offsets, edges] = [OFFSETS, EDGES].map(|role| open(&snapshot.array(name, role)?));
        let (offsets, edges) = (offsets?, edges?);
        let graph = match (offsets.dtype(), offsets.shape(), edges.dtype(), edges.shape()) {
            (DType::U64, [1..=usize::MAX], DType::U32 | DType::U64, [_, 2]) => {
                Self::of_arrays(offsets, edges)
            }
            _ => return Err(refuse("its arrays do not have the types and the shapes of a graph")),
        };
        let is_sound = match graph.is_narrow() {
            true => graph.num_nodes() <= MOST_NARROW_NODES && graph.is_sound::<u32>(),
            false => graph.is_sound::<u64>(),
        };
        if is_sound { Ok(graph) } else { Err(refuse("it is damaged: an index is out of range")) }
    }

    /// The keys of `store` that are graphs.
    pub fn names(store: &FeatureStore) -> Vec<String> {
        let Ok(snapshot) = store.snapshot() else { return Vec::new() };
        let is_graph =
            |name: &String| snapshot.entry(name).is_ok_and(|entry| entry["kind"] == KIND);
        store.keys().into_iter().filter(is_graph).collect()
    }

    fn is_sound<W: Word>(&self) -> bool {
        let (offsets, nodes, count) = (self.offsets(), self.num_nodes(), self.num_edges());
        let parts: Vec<_> = self.edges::<W>().chunks(EDGES_CHECKED_AT_ONCE).collect();
        let in_range = AtomicBool::new(true);
        threads::for_each(parts.len(), usize::MAX, |part| {
            let check =
                |all, [source, id]: &[W; 2]| all & (source.get() < nodes) & (id.get() < count);
            in_range.fetch_and(parts[part].iter().fold(true, check), Relaxed);
        });
        in_range.into_inner() && offsets.is_sorted() && (offsets[0], offsets[nodes]) == (0, count)
    }
}

/// Maps the array if it can be read as integers in place, and else loads it.
fn open(source: &Source) -> Result<HostTensor> {
    let layout = &source.layout;
    if let Ok(plain) = source.as_plain()
        && plain.offset.is_multiple_of(size_of::<u64>() as u64)
        && let Some(mapped) = plain.map(layout, false)?
    {
        return Ok(mapped);
    }
    let monitor = Monitor::new(None, layout.nbytes() as u64);
    format::load(source, Numa::default(), &monitor)
}
