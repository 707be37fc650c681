//! Keeping a graph in a store: one entry of two arrays, so that it is replaced whole or not at all.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::csc::{Csc, Edges, MOST_NARROW_NODES};
use super::typed::Schema;
use super::{EdgeType, Graph, TypedGraph};
use crate::error::invalid;
use crate::format::Source;
use crate::os::{stop, threads};
use crate::store::NewEntry;
use crate::{DType, Error, FeatureStore, HostTensor, Result};

const KIND: &str = "graph";
const HOMOGENEOUS: &str = "csc";
const TYPED: &str = "typed-csc";
const OFFSETS: &str = "offsets";
const EDGES: &str = "edges";
const TYPES: &str = "types";
const EDGES_CHECKED_AT_ONCE: usize = 1 << 20;

/// Each type with its count, as a typed graph's entry lists them.
#[derive(Serialize, Deserialize)]
struct Types {
    nodes: Vec<(String, usize)>,
    edges: Vec<((String, String, String), usize)>,
}

impl Graph {
    /// Saves a copy in `store`, in place of any entry of that name.
    ///
    /// ```
    /// use hostgather::{FeatureStore, Graph, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// Graph::from_edges(&[0, 1], &[1, 2], None)?.save(&mut store, "cites")?;
    /// assert_eq!(Graph::names(&store), ["cites"]);
    /// assert_eq!(Graph::load(&store, "cites")?.num_edges(), 2);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`FeatureStore::update`], such as [`Error::Io`] if the disk is full.
    pub fn save(&self, store: &mut FeatureStore, name: &str) -> Result<()> {
        save(&self.0, store, name, false)
    }

    /// The graph that [`save`](Self::save) wrote. Its files are mapped, so all the processes of a
    /// host share one copy, and read once to check that they are a graph.
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// - [`Error::MissingKey`] if there is no such entry.
    /// - [`Error::InvalidArgument`] if it is no graph or has types, or if `store` is a file or a
    ///   data set.
    /// - [`Error::Format`] if its files are lost or damaged, or of an unknown encoding, and
    ///   [`Error::Io`] if they cannot be mapped.
    pub fn load(store: &FeatureStore, name: &str) -> Result<Self> {
        load(store, name, HOMOGENEOUS).map(Self)
    }

    /// The keys of `store` that are graphs without types.
    ///
    /// See the example on [`save`](Self::save).
    pub fn names(store: &FeatureStore) -> Vec<String> {
        names(store, false)
    }
}

impl TypedGraph {
    /// Saves a copy in `store`, as one entry, in place of any of that name.
    ///
    /// ```
    /// use hostgather::{FeatureStore, OpenOptions, TypedGraph};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// let rates = ("user", "rates", "film");
    /// TypedGraph::from_edges([("user", 2)], [(rates, &[0], &[4])])?.save(&mut store, "ratings")?;
    /// assert_eq!(TypedGraph::names(&store), ["ratings"]);
    /// assert_eq!(TypedGraph::load(&store, "ratings")?.num_edges(rates)?, 1);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`FeatureStore::update`], such as [`Error::Io`] if the disk is full.
    pub fn save(&self, store: &mut FeatureStore, name: &str) -> Result<()> {
        save(self, store, name, true)
    }

    /// The graph that [`save`](Self::save) wrote, mapped and checked as by [`Graph::load`].
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// Those of [`Graph::load`], except that it is a graph without types that is an
    /// [`Error::InvalidArgument`].
    pub fn load(store: &FeatureStore, name: &str) -> Result<Self> {
        load(store, name, TYPED)
    }

    /// The keys of `store` that are typed graphs.
    ///
    /// See the example on [`save`](Self::save).
    pub fn names(store: &FeatureStore) -> Vec<String> {
        names(store, true)
    }
}

fn save(graph: &TypedGraph, store: &mut FeatureStore, name: &str, has_types: bool) -> Result<()> {
    let [offsets, edges] = graph.arrays().map(|array| Source::of_tensor(store.path(), array));
    store.commit(&[(name.into(), Some(new_entry(graph.schema(), [offsets?, edges?], has_types)))])
}

/// The edges are written before the offsets.
pub(super) fn new_entry(
    schema: &Schema,
    [offsets, edges]: [Source; 2],
    has_types: bool,
) -> NewEntry {
    let counts = schema.node_types.iter().map(|&(_, count)| count);
    let mut entry = NewEntry::table(edges);
    entry.meaning.kind = KIND.into();
    entry.meaning.encoding = if has_types { TYPED } else { HOMOGENEOUS }.into();
    entry.meaning.shape = vec![counts.fold(0, usize::saturating_add); 2];
    let (_, edges) = entry.arrays.pop().expect("a table has its rows");
    entry.arrays = vec![(EDGES, edges), (OFFSETS, offsets)];
    if has_types {
        let edges = schema.edge_types.iter().cloned().zip(&schema.places);
        let edges = edges.map(|(EdgeType { source, relation, target }, place)| {
            ((source, relation, target), place.edges.len())
        });
        let types = Types { nodes: schema.node_types.clone(), edges: edges.collect() };
        entry.meaning.attributes.insert(TYPES.into(), json!(types));
    }
    entry
}

/// A saved graph's types, each with its count, and its size.
#[cfg(feature = "cli")]
pub(crate) struct Outline {
    pub nodes: Vec<(String, usize)>,
    pub edges: Vec<(EdgeType, usize)>,
    pub bytes: usize,
}

/// Reads none of the graph's edges.
#[cfg(feature = "cli")]
pub(crate) fn outline(store: &FeatureStore, name: &str) -> Result<Outline> {
    let has_types = store.snapshot()?.meaning(name)?.encoding == TYPED;
    let (schema, arrays) = map(store, name, if has_types { TYPED } else { HOMOGENEOUS })?;
    let counts = schema.places.iter().map(|place| place.edges.len());
    let edges = schema.edge_types.into_iter().zip(counts).collect();
    let bytes = arrays.iter().map(|array| array.layout().nbytes()).sum();
    Ok(Outline { nodes: schema.node_types, edges, bytes })
}

fn names(store: &FeatureStore, typed: bool) -> Vec<String> {
    let Ok(snapshot) = store.snapshot() else { return Vec::new() };
    let is_wanted = |name: &String| {
        let meaning = snapshot.meaning(name);
        meaning.is_ok_and(|meaning| meaning.kind == KIND && (meaning.encoding == TYPED) == typed)
    };
    store.keys().into_iter().filter(is_wanted).collect()
}

/// The entry's offsets and edges, whose values have not been checked.
fn map(store: &FeatureStore, name: &str, encoding: &str) -> Result<(Schema, [HostTensor; 2])> {
    let snapshot = store.snapshot()?;
    let refuse = |reason: &str| Error::format(store.path(), format!("entry {name:?}: {reason}"));
    let meaning = snapshot.meaning(name)?;
    match (&meaning.kind[..], &meaning.encoding[..]) {
        (KIND, found) if found == encoding => {}
        (KIND, TYPED) => return Err(invalid!("the graph {name:?} has types: load a TypedGraph")),
        (KIND, HOMOGENEOUS) => {
            return Err(invalid!("the graph {name:?} has no types: load a Graph"));
        }
        (KIND, other) => {
            return Err(refuse(&format!("this release cannot open the encoding {other:?}")));
        }
        (kind, _) => return Err(invalid!("the entry {name:?} is a {kind}, not a graph")),
    }
    let [offsets, edges] = [OFFSETS, EDGES].map(|role| snapshot.mapped_array(name, role));
    let (offsets, edges) = (offsets?, edges?);
    let misshapen = || refuse("its arrays do not have the types and the shapes of a graph");
    let (DType::U64, &[num_offsets], DType::U32 | DType::U64, &[num_edges, 2]) =
        (offsets.dtype(), offsets.shape(), edges.dtype(), edges.shape())
    else {
        return Err(misshapen());
    };
    let types = match encoding {
        TYPED => Types::deserialize(meaning.attributes.get(TYPES).unwrap_or(&Value::Null))
            .map_err(|error| refuse(&format!("its list of types is damaged: {error}")))?,
        _ => Types {
            nodes: vec![(String::new(), num_offsets.saturating_sub(1))],
            edges: vec![(Default::default(), num_edges)],
        },
    };
    let edge_types = types.edges.into_iter().map(|(names, count)| (names.into(), count));
    let schema = Schema::new(types.nodes, edge_types.collect());
    let schema = schema.map_err(|error| refuse(&error.to_string()))?;
    if schema.lengths() != [num_offsets, num_edges] {
        return Err(misshapen());
    }
    Ok((schema, [offsets, edges]))
}

fn load(store: &FeatureStore, name: &str, encoding: &str) -> Result<TypedGraph> {
    let (schema, [offsets, edges]) = map(store, name, encoding)?;
    let graph = TypedGraph::of_parts(schema, offsets, edges);
    for (index, place) in graph.schema().places.iter().enumerate() {
        let reason = "it is damaged: an index is out of range";
        let damaged = || Error::format(store.path(), format!("entry {name:?}: {reason}"));
        let sources = graph.node_types()[place.ends[0]].1;
        check_indices(graph.csc(index), sources, place.edges.len(), damaged)?;
    }
    Ok(graph)
}

fn check_indices(
    csc: Csc<'_>,
    sources: usize,
    edges: usize,
    damaged: impl Fn() -> Error + Sync,
) -> Result<()> {
    let fits = matches!(csc.edges, Edges::Wide(_)) || sources <= MOST_NARROW_NODES;
    if !fits || !csc.offsets.is_sorted() || (csc.offsets[0], csc.num_edges()) != (0, edges) {
        return Err(damaged());
    }
    threads::try_for_each(edges.div_ceil(EDGES_CHECKED_AT_ONCE), |part| {
        let part = part * EDGES_CHECKED_AT_ONCE..edges.min((part + 1) * EDGES_CHECKED_AT_ONCE);
        let check = |all, [source, id]: [usize; 2]| all & (source < sources) & (id < edges);
        if part.map(|at| csc.edges.get(at)).fold(true, check) {
            stop::check()
        } else {
            Err(damaged())
        }
    })
}
