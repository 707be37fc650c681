//! A table of edges on disk: one pass to check and count its nodes, and then reading any part of it.

use std::ops::Range;
use std::sync::Mutex;

use super::Site;
use super::sort::{Budget, Record};
use super::tally::Tally;
use crate::error::invalid;
use crate::format::{Monitor, Plain, Sink, Source, Spool, Writer};
use crate::graph::EdgeType;
use crate::graph::build::{changed, no_such_node};
use crate::graph::csc::Word;
use crate::os::lock;
use crate::{DType, Result};

/// Elements that are read and widened at a time, so that they stay in the cache.
const BLOCK: usize = 12 << 10;

pub(super) struct EdgeTable {
    pub edge_type: EdgeType,
    pub shape: Shape,
    /// The sources, and then the targets.
    pub ends: [End; 2],
    rows: Plain,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub edges: usize,
    dtype: DType,
    /// End `e` of edge `i` is element `firsts[e] + i * stride`.
    firsts: [usize; 2],
    stride: usize,
}

#[derive(Clone)]
pub(super) struct End {
    pub tally: Tally,
    /// The highest id, which is a negative one if there is any, and an edge that has it.
    highest: Option<(u64, usize)>,
}

/// Whether a table is laid out `[2, edges]`. With two or three edges, only its name can tell.
fn is_index(name: &str) -> bool {
    name.contains("edge_index")
}

/// For a table that the user has named. Those of a data set have the layout of their format.
pub(super) fn refuse_ambiguous(name: &str, shape: &[usize]) -> Result<()> {
    match shape {
        [2, 2 | 3] if !is_index(name) => Err(invalid!(
            "{name:?} has the shape {shape:?}, which could be a row for each edge, or sources above \
             targets; for the second, put \"edge_index\" in its name, and for either, make the graph \
             with Graph's from_edges and save it"
        )),
        _ => Ok(()),
    }
}

impl Shape {
    fn of(name: &str, source: &Source) -> Result<Self> {
        let (dtype, shape) = (source.layout.dtype(), source.layout.shape());
        let (edges, firsts, stride) = match *shape {
            _ if !dtype.is_integer() || source.quantized.is_some() => {
                return Err(invalid!("the edges in {name:?} must be integers"));
            }
            [2, edges] if is_index(name) || !(2..=3).contains(&edges) => (edges, [0, edges], 1),
            [edges, width @ (2 | 3)] => (edges, [0, width - 1], width),
            _ => {
                return Err(invalid!(
                    "{name:?} has the shape {shape:?}, which is no list of edges"
                ));
            }
        };
        Ok(Self { edges, dtype, firsts, stride })
    }

    /// The edges whose `end` is among these elements.
    fn edges_in(&self, end: usize, elements: Range<usize>) -> Range<usize> {
        let first_from = |element: usize| {
            element.saturating_sub(self.firsts[end]).div_ceil(self.stride).min(self.edges)
        };
        first_from(elements.start)..first_from(elements.end)
    }
}

/// Negative values become higher than any node.
fn widen(bytes: &[u8], dtype: DType, out: &mut Vec<u64>) {
    macro_rules! widen_from {
        ($($dtype:ident $rust:ty),*) => {
            match dtype {
                $(DType::$dtype => out.extend(
                    bytes.as_chunks().0.iter().map(|&value| i128::from(<$rust>::from_ne_bytes(value)) as u64)
                ),)*
                _ => unreachable!("the shape has checked the type"),
            }
        };
    }
    out.clear();
    widen_from!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
}

/// Takes the table's bytes in any order.
struct Survey<'a> {
    shape: Shape,
    bins: usize,
    ends: Mutex<[End; 2]>,
    /// For a table that must be decoded, so that it is decoded once.
    copy: Option<&'a Spool>,
    monitor: Monitor<'a>,
}

fn no_ends(bins: usize) -> [End; 2] {
    [(); 2].map(|()| End { tally: Tally::new(bins), highest: None })
}

impl Sink for Survey<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.fill_through_buffer(at, len, write)
    }

    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        let Shape { dtype, firsts, stride, .. } = self.shape;
        let (mut ends, mut values) = (no_ends(self.bins), Vec::new());
        for (first, block) in
            (at / dtype.size()..).step_by(BLOCK).zip(bytes.chunks(BLOCK * dtype.size()))
        {
            widen(block, dtype, &mut values);
            for (index, end) in ends.iter_mut().enumerate() {
                let edges = self.shape.edges_in(index, first..first + values.len());
                let ids =
                    || edges.clone().map(|edge| values[firsts[index] + edge * stride - first]);
                let Some(high) = ids().max() else { continue };
                if end.highest.is_none_or(|(highest, _)| high > highest) {
                    end.highest = ids().zip(edges.clone()).find(|&(id, _)| id == high);
                }
                end.tally.cover(high);
                end.tally.count(ids());
            }
        }
        for (whole, part) in lock(&self.ends).iter_mut().zip(&ends) {
            whole.tally.add(&part.tally);
            whole.highest = whole.highest.max(part.highest);
        }
        self.copy.map_or(Ok(()), |copy| copy.write_at(at, bytes))?;
        self.monitor.advance(bytes.len())
    }
}

impl EdgeTable {
    /// Reads the table through, which also checks it against its checksum. A `source` that must be
    /// decoded becomes a plain copy of itself.
    pub(super) fn survey(
        edge_type: EdgeType,
        name: &str,
        source: &mut Source,
        site: &Site<'_>,
    ) -> Result<Self> {
        let shape = Shape::of(name, source)?;
        let copy = source.as_plain().err().map(|_| Spool::new(site.folder)).transpose()?;
        let bins = Budget::new::<u32>(site.memory_bytes, 2 * shape.edges).bins(shape.edges);
        let (ends, monitor) = (Mutex::new(no_ends(bins)), Monitor::new(site.progress, 0));
        let survey = Survey { shape, bins, ends, copy: copy.as_ref(), monitor };
        source.decode(&survey)?;
        if let Some(copy) = &copy {
            source.bytes = copy.table(0, source.layout.clone())?.bytes;
        }
        let rows = source.as_plain().expect("it is plain, or has been copied").clone();
        Ok(Self { edge_type, shape, ends: lock(&survey.ends).clone(), rows })
    }

    /// One more than the highest node at this `end`, which must be below `given`.
    pub(super) fn nodes_needed(&self, end: usize, given: Option<usize>) -> Result<usize> {
        let Some((id, edge)) = self.ends[end].highest else { return Ok(0) };
        if id < given.unwrap_or(isize::MAX as usize) as u64 {
            return Ok(id as usize + 1);
        }
        let node = if self.shape.dtype == DType::U64 { id.into() } else { i128::from(id as i64) };
        Err(self.edge_type.blame(no_such_node(edge, ["source", "target"][end], node, given)))
    }

    /// Fills `out` with the edges from `first` on. They go into their `target_end`, and their ids
    /// start at `first_id`.
    pub(super) fn read<W: Word>(
        &self,
        first: usize,
        target_end: usize,
        first_id: usize,
        out: &mut [Record<W>],
    ) -> Result<()> {
        let Shape { dtype, firsts, stride, .. } = self.shape;
        let (mut bytes, mut values) = (vec![0; BLOCK * dtype.size()], Vec::new());
        for (done, out) in (0..).step_by(BLOCK / stride).zip(out.chunks_mut(BLOCK / stride)) {
            for (end, field) in [(1 - target_end, 0), (target_end, 2)] {
                // Where an edge is a row, one read brings both of its ends.
                let (start, column) = if stride == 1 { (firsts[end], 0) } else { (0, firsts[end]) };
                if stride == 1 || field == 0 {
                    let at = (start + (first + done) * stride) * dtype.size();
                    let bytes = &mut bytes[..out.len() * stride * dtype.size()];
                    self.rows.input.read_at(self.rows.offset + at as u64, bytes)?;
                    widen(bytes, dtype, &mut values);
                }
                let (limit, mut highest) = (self.ends[end].highest.unwrap_or_default().0, 0);
                for ((record, row), id) in
                    out.iter_mut().zip(values.chunks_exact(stride)).zip(first_id + done..)
                {
                    (record[field], record[1]) = (W::new(row[column] as usize), W::new(id));
                    highest = highest.max(row[column]);
                }
                if highest > limit {
                    return Err(changed());
                }
            }
        }
        Ok(())
    }
}
