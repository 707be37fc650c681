//! Sampling around links and their negatives.

use super::batch::indices;
use super::negatives::Candidates;
use super::prepared::Prepared;
use super::seeds::in_range;
use super::walk::Walk;
use super::{Exclude, LinkSeeds, Negatives, SubgraphKind, TypedBatch};
use crate::Result;
use crate::backend::{Array, Device};
use crate::error::invalid;
use crate::graph::{EdgeType, Random};
use crate::memory::fallible;
use crate::os::stop;
use crate::tensor::DType;

/// The generator's branch for negatives. The hops use those from 0 up.
const NEGATIVES_BRANCH: u64 = u64::MAX;

/// Links that have been checked against a sampler.
pub(super) struct Links<'a> {
    sampler: &'a Prepared,
    seeds: &'a LinkSeeds,
    edge_type: &'a EdgeType,
    /// The index of `edge_type`, if the graph has it.
    own_type: Option<usize>,
    /// The node types of the sources and of the targets.
    ends: [usize; 2],
}

impl<'a> Links<'a> {
    pub(super) fn new(sampler: &'a Prepared, seeds: &'a LinkSeeds) -> Result<Self> {
        let graph = &sampler.graph;
        let edge_type = match (&seeds.edge_type, graph.edge_types()) {
            (Some(edge_type), _) | (None, [edge_type]) => edge_type,
            (None, all) => {
                return Err(invalid!(
                    "the links need a type: the graph has {} edge types",
                    all.len()
                ));
            }
        };
        let own_type = match edge_type.relation.is_empty() {
            true => graph.find(edge_type),
            false => Some(graph.edge_type_index(edge_type)?),
        };
        let ends = [&edge_type.source, &edge_type.target].map(|name| graph.node_type_index(name));
        let [from, to] = ends;
        let links = Self { sampler, seeds, edge_type, own_type, ends: [from?, to?] };
        sampler.check_times(seeds.times.is_some(), false)?;
        if let Some(negatives) = &seeds.negatives {
            negatives.check(links.node_counts())?;
            links.edge_test(negatives).map(drop)?;
        }
        Ok(links)
    }

    fn node_counts(&self) -> [usize; 2] {
        self.ends.map(|end| self.sampler.graph.node_types()[end].1)
    }

    /// Whether a pair is one that `negatives` must avoid.
    fn edge_test(&self, negatives: &Negatives) -> Result<impl Fn([i64; 2]) -> bool + 'a> {
        let (sampler, links) = (self.sampler, &self.seeds.all_links);
        let own_type = self.own_type.filter(|_| negatives.avoid_edges);
        let is_edge = own_type.map(|own| sampler.relations[own].edge_test(&sampler.graph));
        let is_edge = is_edge.transpose()?;
        Ok(move |pair| {
            is_edge.as_ref().is_some_and(|is_edge| is_edge(pair))
                || links.binary_search(&pair).is_ok()
        })
    }

    pub(super) fn sample(&self, random: Random) -> Result<TypedBatch> {
        let (seeds, size, counts) = (self.seeds, self.seeds.sources().len(), self.node_counts());
        let mut ends =
            [in_range(seeds.sources(), counts[0])?, in_range(seeds.targets(), counts[1])?];
        if let Some(negatives) = &seeds.negatives {
            self.add_negatives(negatives, &mut ends, random.branch(NEGATIVES_BRANCH))?;
        }
        // Every `size`th pair belongs to the same link, and the targets follow all the sources.
        let (pairs, nodes) = (ends[0].len(), ends[0].len() + ends[1].len());
        let link_of = |seed: usize| seed.checked_sub(pairs).unwrap_or(seed) % size;

        let (forward, backward, both) = self.hidden_links()?;
        let mut walk = Walk::new(self.sampler, nodes)?;
        if seeds.exclude != Exclude::Nothing {
            let graph = &self.sampler.graph;
            let places = &graph.schema().places;
            let holds_links = |index: usize| {
                self.own_type.map_or(places[index].ends == self.ends, |own| own == index)
            };
            let mut reverses = match seeds.exclude {
                Exclude::LinksAndReverses => graph.reverses_of(self.edge_type),
                _ => Vec::new(),
            };
            // A bidirectional subgraph would turn these types' edges back into the links.
            let turned = self.sampler.reverses.iter().enumerate();
            reverses.extend(turned.filter(|&(index, _)| holds_links(index)).map(|(_, &from)| from));
            reverses.sort_unstable();
            let hidden = (0..places.len()).map(|index| {
                match (holds_links(index), reverses.binary_search(&index).is_ok()) {
                    (true, true) => &both[..],
                    (true, false) => &forward,
                    (false, true) => &backward,
                    (false, false) => &[],
                }
            });
            walk.hidden = hidden.collect();
        }
        if let Some(times) = &seeds.times {
            walk.seed_times = fallible::collect((0..nodes).map(|seed| times[link_of(seed)]))?;
        }
        self.start(&mut walk, &mut ends)?;
        walk.run(random)?;

        let times = || indices(&[pairs], walk.seed_times.iter().copied());
        let seed_times = seeds.times.is_some().then(times).transpose()?;
        let mut batch = TypedBatch { seed_times, ..walk.into_batch(size, link_of)? };
        let [sources, targets] = &ends;
        batch.link_index = Some(indices(&[2, pairs], sources.iter().chain(targets).copied())?);
        batch.labels = self.labels(pairs)?;
        if let Some(negatives) = seeds.negatives.as_ref().filter(|negatives| negatives.is_triplet) {
            let rows = (0..size).flat_map(|link| targets[size + link..].iter().step_by(size));
            batch.negative_index =
                Some(indices(&[size, negatives.for_each_link()], rows.copied())?);
        }
        Ok(batch)
    }

    fn add_negatives(
        &self,
        negatives: &Negatives,
        [sources, targets]: &mut [Vec<i64>; 2],
        random: Random,
    ) -> Result<()> {
        let candidates = Candidates {
            negatives,
            nodes: self.node_counts(),
            times: self.ends.map(|end| self.sampler.node_times[end].as_ref()),
            is_real: self.edge_test(negatives)?,
            sums_by_time: Default::default(),
        };
        let (size, count) = (sources.len(), negatives.count(sources.len()));
        fallible::reserve(targets, count)?;
        fallible::reserve(sources, if negatives.is_triplet { 0 } else { count })?;
        for (index, link) in (0..count).zip((0..size).cycle()) {
            if index.is_multiple_of(1 << 12) {
                stop::check()?;
            }
            let time = self.seeds.times.as_ref().map_or(i64::MAX, |times| times[link]);
            let [source, target] =
                candidates.draw(random.branch(index as u64), sources[link], time)?;
            sources.extend((!negatives.is_triplet).then_some(source));
            targets.push(target);
        }
        Ok(())
    }

    fn hides_reverses(&self) -> bool {
        match self.seeds.exclude {
            Exclude::Nothing => false,
            Exclude::Links => self.sampler.rules.subgraph == SubgraphKind::Bidirectional,
            Exclude::LinksAndReverses => true,
        }
    }

    /// The links as sorted targets and sources, their reverses likewise, and both together.
    fn hidden_links(&self) -> Result<(Pairs, Pairs, Pairs)> {
        let (seeds, mut both) = (self.seeds, Vec::new());
        let sorted = |first: &[i64], second: &[i64], is_needed: bool| {
            let pairs = first.iter().zip(second).map(|(&first, &second)| [first, second]);
            let mut pairs = fallible::collect(pairs.take(if is_needed { usize::MAX } else { 0 }))?;
            pairs.sort_unstable();
            Ok::<_, crate::Error>(pairs)
        };
        let has_reverses = self.hides_reverses();
        let forward = sorted(seeds.targets(), seeds.sources(), seeds.exclude != Exclude::Nothing)?;
        let backward = sorted(seeds.sources(), seeds.targets(), has_reverses)?;
        if has_reverses && self.ends[0] == self.ends[1] {
            fallible::reserve(&mut both, 2 * forward.len())?;
            both.extend(forward.iter().chain(&backward));
            both.sort_unstable();
        }
        Ok((forward, backward, both))
    }

    /// Gives the walk its seeds, and replaces each of `ends` by its number there.
    fn start(&self, walk: &mut Walk<'_>, [sources, targets]: &mut [Vec<i64>; 2]) -> Result<()> {
        if self.ends[0] == self.ends[1] {
            return self.start_type(walk, self.ends[0], &mut [sources, targets]);
        }
        self.start_type(walk, self.ends[0], &mut [sources])?;
        self.start_type(walk, self.ends[1], &mut [targets])
    }

    fn start_type(
        &self,
        walk: &mut Walk<'_>,
        node_type: usize,
        lists: &mut [&mut Vec<i64>],
    ) -> Result<()> {
        let mut seeds = fallible::with_capacity(lists.iter().map(|list| list.len()).sum())?;
        lists.iter().for_each(|list| seeds.extend_from_slice(list));
        let ids = lists.iter_mut().flat_map(|list| list.iter_mut());
        if self.sampler.rules.disjoint {
            ids.zip(0..).for_each(|(id, number)| *id = number);
            return walk.add_seeds(node_type, &seeds);
        }
        seeds.sort_unstable();
        seeds.dedup();
        walk.add_seeds(node_type, &seeds)?;
        let numbering = &mut walk.nodes[node_type].numbering;
        numbering.make_room(0)?;
        ids.for_each(|id| *id = numbering.get(*id as u64).expect("it is a seed").into());
        Ok(())
    }

    /// The links' labels, then zeros up to `pairs`.
    fn labels(&self, pairs: usize) -> Result<Option<Array>> {
        let ones;
        let (dtype, row_shape, given) = match (&self.seeds.labels, &self.seeds.negatives) {
            (Some(labels), _) => (labels.dtype(), &labels.shape()[1..], labels.as_bytes()?),
            (None, Some(negatives)) if !negatives.is_triplet => {
                ones = fallible::collect(self.seeds.sources().iter().map(|_| 1f32))?;
                (DType::F32, &[][..], bytemuck::cast_slice(&ones))
            }
            _ => return Ok(None),
        };
        let mut labels = Array::empty(&[&[pairs], row_shape].concat(), dtype, Device::CPU)?;
        let (real, negative) = labels.as_bytes_mut()?.split_at_mut(given.len());
        real.copy_from_slice(given);
        negative.fill(0);
        Ok(Some(labels))
    }
}

type Pairs = Vec<[i64; 2]>;
