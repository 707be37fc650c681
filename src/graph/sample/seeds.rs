//! What a sample starts from: nodes or links.

use std::str::FromStr;
use std::sync::Arc;

use super::Negatives;
use crate::backend::{Array, ArrayRef, Device};
use crate::error::invalid;
use crate::graph::{EdgeType, Integers};
use crate::memory::fallible;
use crate::tensor::DType;
use crate::{Error, Result};

/// What a sample starts from. Clones share their lists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Seeds {
    /// Nodes of one type.
    Nodes(NodeSeeds),
    /// Pairs of nodes, to be scored as links.
    Links(LinkSeeds),
}

/// Nodes as seeds. They are copied.
#[derive(Clone, Debug)]
#[must_use]
pub struct NodeSeeds {
    pub(super) ids: Arc<Vec<i64>>,
    pub(super) node_type: Option<String>,
    pub(super) times: Option<Arc<Vec<i64>>>,
    /// The length of the mask that they were given as.
    mask_len: Option<usize>,
}

/// Links as seeds. They are copied, and need not be edges of the graph.
///
/// A sample starts from both ends of every link and of every negative. Unless it is disjoint, each
/// of those nodes comes once, in order of id.
///
/// ```
/// use hostgather::{EdgeType, Graph, LinkSeeds, NeighborSampler, Sampler, SamplerOptions};
///
/// let graph = Graph::from_edges(&[0, 1], &[1, 2], None)?;
/// let options = SamplerOptions::new(&[10]).edge_times(EdgeType::default(), &[1999, 2024]);
/// let sampler = NeighborSampler::new(&graph, &options)?;
/// let links = LinkSeeds::new(&[1], &[2])?.times(&[2010])?.labels(&[4.5f32])?.into();
/// sampler.check(&links)?;
/// let batch = sampler.sample_seeds(&links, 0)?;
/// assert_eq!(batch.edges[0].edge_index.shape(), [2, 1]); // The edge of 2024 is too late.
/// assert_eq!(batch.labels.unwrap().as_slice::<f32>()?, [4.5]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LinkSeeds {
    pub(super) ends: [Arc<Vec<i64>>; 2],
    pub(super) edge_type: Option<EdgeType>,
    pub(super) times: Option<Arc<Vec<i64>>>,
    pub(super) labels: Option<Arc<Array>>,
    pub(super) negatives: Option<Negatives>,
    pub(super) exclude: Exclude,
    /// If negatives avoid real edges, all the links that were given, sorted.
    pub(super) all_links: Arc<Vec<[i64; 2]>>,
}

/// Which edges a sample leaves out, so that a model cannot read a link's answer from the graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exclude {
    /// None.
    #[default]
    Nothing,
    /// The edges of the links' type that join the ends of one of the batch's links. For links with
    /// an empty relation, those of every type between the same two node types. A bidirectional
    /// subgraph leaves out their reverses too, which would bring the links back.
    Links,
    /// Those and their reverses. The reverses of `(a, r, b)` are in `(b, rev_r, a)` if the graph has
    /// it, and are otherwise looked for in every type from `b` to `a`.
    LinksAndReverses,
}

impl FromStr for Exclude {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "nothing" => Ok(Self::Nothing),
            "links" => Ok(Self::Links),
            "links_and_reverses" => Ok(Self::LinksAndReverses),
            _ => Err(invalid!(
                "exclude must be \"nothing\", \"links\" or \"links_and_reverses\", not {text:?}"
            )),
        }
    }
}

impl NodeSeeds {
    /// From 1-D ids, of which a negative one counts from the end, or from a mask with an entry for
    /// each node.
    ///
    /// See the example on [`NeighborSampler`](crate::NeighborSampler).
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless they are integers or a 1-D mask. [`Error::InvalidArgument`]
    /// unless they are 1-D and contiguous, and fit `int64`.
    pub fn new<'a>(ids: impl Into<ArrayRef<'a>>) -> Result<Self> {
        let ids = ids.into();
        let (ids, mask_len) = match (ids.view.dtype, &ids.view.shape[..]) {
            (DType::Bool, &[len]) => (true_positions(&ids)?, Some(len)),
            _ => (Integers::new(ids, "seeds")?.to_vec()?, None),
        };
        Ok(Self { ids: ids.into(), node_type: None, times: None, mask_len })
    }

    /// Their type, which a graph with several needs.
    pub fn of_type(self, node_type: impl Into<String>) -> Self {
        Self { node_type: Some(node_type.into()), ..self }
    }

    /// An integer time for each seed, which nothing in its sample is later than.
    ///
    /// See the example on [`NeighborSampler`](crate::NeighborSampler).
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless they are integers. [`Error::InvalidArgument`] unless they are
    /// 1-D and contiguous, fit `int64`, and are as many as the seeds.
    pub fn times<'a>(self, times: impl Into<ArrayRef<'a>>) -> Result<Self> {
        Ok(Self { times: Some(read_times(times.into(), self.ids.len())?), ..self })
    }

    /// The ids.
    pub fn ids(&self) -> &[i64] {
        &self.ids
    }

    /// Refuses a mask whose length is none of `lengths`, if there are any.
    pub(crate) fn check_mask(&self, lengths: &[usize]) -> Result<()> {
        match (self.mask_len, lengths.first()) {
            (Some(len), Some(rows)) if !lengths.contains(&len) => Err(invalid!(
                "a mask of seeds needs an entry for each of the {rows} rows, not {len}"
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn needs_sampler(&self) -> bool {
        self.node_type.is_some() || self.times.is_some()
    }
}

impl LinkSeeds {
    /// A link from each of `sources` to the matching one of `targets`.
    ///
    /// See the example on [`LinkSeeds`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless both lists are integers. [`Error::InvalidArgument`] unless they
    /// are 1-D, contiguous and equally long, or if a node is negative or does not fit `int64`.
    pub fn new<'a, 'b>(
        sources: impl Into<ArrayRef<'a>>,
        targets: impl Into<ArrayRef<'b>>,
    ) -> Result<Self> {
        let sources = Integers::new(sources.into(), "the links' sources")?.to_vec()?;
        let targets = Integers::new(targets.into(), "the links' targets")?.to_vec()?;
        if sources.len() != targets.len() {
            let (sources, targets) = (sources.len(), targets.len());
            return Err(invalid!("the links have {sources} sources but {targets} targets"));
        }
        for (end, ids) in [("source", &sources), ("target", &targets)] {
            if let Some(link) = ids.iter().position(|&id| id < 0) {
                let id = ids[link];
                return Err(invalid!(
                    "link {link} has the {end} {id}, but nodes are numbered from 0"
                ));
            }
        }
        Ok(Self {
            ends: [sources.into(), targets.into()],
            edge_type: None,
            times: None,
            labels: None,
            negatives: None,
            exclude: Exclude::Nothing,
            all_links: Arc::default(),
        })
    }

    /// Their type, which a graph with several needs. For links that are like none of the graph's
    /// edges, name the two node types and leave the relation empty.
    pub fn of_type(self, edge_type: impl Into<EdgeType>) -> Self {
        Self { edge_type: Some(edge_type.into()), ..self }
    }

    /// An integer time for each link, which nothing in its sample or its negatives' is later than.
    ///
    /// See the example on [`LinkSeeds`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] or [`Error::InvalidArgument`], as for [`NodeSeeds::times`].
    pub fn times<'a>(self, times: impl Into<ArrayRef<'a>>) -> Result<Self> {
        Ok(Self { times: Some(read_times(times.into(), self.ends[0].len())?), ..self })
    }

    /// A label for each link, of any type and shape.
    ///
    /// See the example on [`LinkSeeds`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless they are contiguous, and their first axis counts the
    /// links.
    pub fn labels<'a>(self, labels: impl Into<ArrayRef<'a>>) -> Result<Self> {
        let (labels, links) = (labels.into(), self.ends[0].len());
        match &labels.view.shape[..] {
            [rows, ..] if *rows == links => {
                Ok(Self { labels: Some(labels.to_host(None)?.into()), ..self })
            }
            shape => {
                Err(invalid!("there are {links} links, but the labels have the shape {shape:?}"))
            }
        }
    }

    /// Adds negatives to each batch, drawn afresh.
    ///
    /// See the example on [`Negatives`].
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if they must avoid real edges, and a sorted copy of the links does
    /// not fit.
    pub fn negatives(self, negatives: Negatives) -> Result<Self> {
        let mut all_links = Vec::new();
        if negatives.avoid_edges {
            let pairs = self.sources().iter().zip(self.targets());
            all_links = fallible::collect(pairs.map(|(&source, &target)| [source, target]))?;
            all_links.sort_unstable();
        }
        Ok(Self { negatives: Some(negatives), all_links: all_links.into(), ..self })
    }

    /// Which edges each batch's sample leaves out. The others fill its fan-outs.
    pub fn exclude(self, exclude: Exclude) -> Self {
        Self { exclude, ..self }
    }

    /// The nodes that the links leave.
    pub fn sources(&self) -> &[i64] {
        &self.ends[0]
    }

    /// The nodes that the links enter.
    pub fn targets(&self) -> &[i64] {
        &self.ends[1]
    }
}

impl Seeds {
    /// The number of nodes or of links.
    pub fn len(&self) -> usize {
        match self {
            Self::Nodes(nodes) => nodes.ids.len(),
            Self::Links(links) => links.ends[0].len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The seeds at `positions`, of which a negative one counts from the end.
    pub(crate) fn select(&self, positions: &[i64]) -> Result<Self> {
        let positions = in_range(positions, self.len())?;
        let pick = |all: &Arc<Vec<i64>>| {
            fallible::collect(positions.iter().map(|&at| all[at as usize])).map(Arc::new)
        };
        Ok(match self {
            Self::Nodes(nodes) => Self::Nodes(NodeSeeds {
                ids: pick(&nodes.ids)?,
                times: nodes.times.as_ref().map(pick).transpose()?,
                ..nodes.clone()
            }),
            Self::Links(links) => Self::Links(LinkSeeds {
                ends: [pick(&links.ends[0])?, pick(&links.ends[1])?],
                times: links.times.as_ref().map(pick).transpose()?,
                labels: links.labels.as_ref().map(|all| rows_of(all, &positions)).transpose()?,
                ..links.clone()
            }),
        })
    }
}

impl From<NodeSeeds> for Seeds {
    fn from(nodes: NodeSeeds) -> Self {
        Self::Nodes(nodes)
    }
}

impl From<LinkSeeds> for Seeds {
    fn from(links: LinkSeeds) -> Self {
        Self::Links(links)
    }
}

/// `ids` with the negative ones counted from the end, or an error for the first that is out of range.
pub(super) fn in_range(ids: &[i64], rows: usize) -> Result<Vec<i64>> {
    let from_start = ids.iter().map(|&id| if id < 0 { id.wrapping_add(rows as i64) } else { id });
    let resolved = fallible::collect(from_start)?;
    match resolved.iter().position(|&id| id as usize >= rows) {
        Some(position) => {
            Err(Error::IdOutOfRange { id: ids[position].into(), position, rows, feature: None })
        }
        None => Ok(resolved),
    }
}

fn true_positions(mask: &ArrayRef<'_>) -> Result<Vec<i64>> {
    let copy = mask.to_host(None)?;
    let entries = copy.as_bytes()?;
    let mut ids = fallible::with_capacity(entries.iter().filter(|&&entry| entry != 0).count())?;
    ids.extend(entries.iter().zip(0..).filter(|&(&entry, _)| entry != 0).map(|(_, id)| id));
    Ok(ids)
}

fn read_times(times: ArrayRef<'_>, seeds: usize) -> Result<Arc<Vec<i64>>> {
    let times = Integers::new(times, "the seeds' times")?;
    match times.len() == seeds {
        true => times.to_vec().map(Arc::new),
        false => Err(invalid!("there are {seeds} seeds but {} times", times.len())),
    }
}

fn rows_of(all: &Array, positions: &[i64]) -> Result<Arc<Array>> {
    let shape = [&[positions.len()], &all.shape()[1..]].concat();
    let mut rows = Array::empty(&shape, all.dtype(), Device::CPU)?;
    let (from, width) = (all.as_bytes()?, all.nbytes() / all.shape()[0].max(1));
    for (row, &at) in rows.as_bytes_mut()?.chunks_exact_mut(width.max(1)).zip(positions) {
        row.copy_from_slice(&from[at as usize * width..][..width]);
    }
    Ok(rows.into())
}
