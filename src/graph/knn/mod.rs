//! The graph of each point's nearest neighbours.

mod copies;
mod leaf;
mod tree;

use std::str::FromStr;

use self::leaf::Real;
use self::tree::Points;
use super::Integers;
use super::tasks::{try_for_each, try_for_each_chunk};
use crate::backend::{Array, ArrayRef, Device};
use crate::error::invalid;
use crate::memory::fallible;
use crate::os::limits::MemoryLimits;
use crate::os::stop;
use crate::tensor::DType;
use crate::{Error, Result};

/// A pass over the coordinates looks for Ctrl-C after this many.
const VALUES_AT_ONCE: usize = 1 << 18;

/// Which way the edges of a [`knn_graph`] point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// From each neighbour to the point that it is near, as messages travel.
    #[default]
    SourceToTarget,
    /// From each point to its neighbours.
    TargetToSource,
}

impl FromStr for Flow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "source_to_target" => Ok(Self::SourceToTarget),
            "target_to_source" => Ok(Self::TargetToSource),
            _ => Err(invalid!(
                "flow must be \"source_to_target\" or \"target_to_source\", not {text:?}"
            )),
        }
    }
}

/// How to build a [`knn_graph`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct KnnOptions<'a> {
    batch: Option<ArrayRef<'a>>,
    loops: bool,
    flow: Flow,
    cosine: bool,
}

impl<'a> KnnOptions<'a> {
    /// Euclidean distance among all the points, with no self loops.
    pub fn new() -> Self {
        Self::default()
    }

    /// An integer for each point, in any order. Only points with the same one are neighbours.
    pub fn batch(self, batch: impl Into<ArrayRef<'a>>) -> Self {
        Self { batch: Some(batch.into()), ..self }
    }

    /// Whether each point is the first of its own neighbours.
    pub fn loops(self, loops: bool) -> Self {
        Self { loops, ..self }
    }

    /// Which way the edges point.
    pub fn flow(self, flow: Flow) -> Self {
        Self { flow, ..self }
    }

    /// Whether to compare by angle. A row of zeros is at a right angle to any row that is not.
    pub fn cosine(self, cosine: bool) -> Self {
        Self { cosine, ..self }
    }
}

/// The edges between each row of `x` and the `k` rows nearest to it: `int64` of shape `[2, edges]`,
/// sources and then targets, on the device where `x` is.
///
/// The search is exact and runs on every thread of the CPU, in the precision of `x`, which is
/// `float32` or `float64`. The edges come point by point, nearest first, and ties go to the lower
/// row. A point with fewer than `k` others gets them all.
///
/// ```
/// use hostgather::{KnnOptions, knn_graph};
///
/// let edges = knn_graph(&[0.0f32, 1.0, 5.0], 1, &KnnOptions::new())?;
/// assert_eq!(edges.as_slice::<i64>()?, [1, 0, 1, /* to */ 0, 1, 2]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// - [`Error::WrongDType`] unless `x` is `float32` or `float64`, and the batch is integers.
/// - [`Error::InvalidArgument`] unless `x` is contiguous and finite, and is 1-D or 2-D with at
///   least one column; or if the batch is not one value for each point.
/// - [`Error::OutOfMemory`] if the edges do not fit, which is found before the search.
pub fn knn_graph<'a>(
    x: impl Into<ArrayRef<'a>>,
    k: usize,
    options: &KnnOptions<'_>,
) -> Result<Array> {
    let x = x.into();
    let (rows, width) = match x.view.shape[..] {
        [rows] => (rows, 1),
        [rows, width] if width > 0 => (rows, width),
        ref shape => return Err(invalid!("x must have a row for each point, not shape {shape:?}")),
    };
    let edges = match x.view.dtype {
        DType::F32 => connect::<f32>(x.to_host(None)?, rows, width, k, options),
        DType::F64 => connect::<f64>(x.to_host(None)?, rows, width, k, options),
        other => Err(Error::WrongDType {
            what: "x",
            expected: "float32 or float64",
            found: other.name(),
        }),
    }?;
    match x.view.device() {
        Device::CPU => Ok(edges),
        device => Array::copy_of(&edges, device),
    }
}

/// Points that may be each other's neighbours.
struct Group<'a> {
    points: &'a mut [usize],
    k: usize,
    /// `k` for each of the first points, which are those that were searched.
    neighbours: Vec<usize>,
    /// Each other point, with the identical one whose neighbours it has.
    copies: Vec<[usize; 2]>,
}

fn connect<T: Real>(
    mut x: Array,
    rows: usize,
    width: usize,
    k: usize,
    options: &KnnOptions<'_>,
) -> Result<Array> {
    let values: &mut [T] = bytemuck::cast_slice_mut(x.as_bytes_mut()?);
    for (part, chunk) in values.chunks(VALUES_AT_ONCE).enumerate() {
        stop::check()?;
        if let Some(at) = chunk.iter().position(|&value| !value.into().is_finite()) {
            let row = (part * VALUES_AT_ONCE + at) / width;
            return Err(invalid!("row {row} of x holds {}", chunk[at].into()));
        }
    }
    let mut with_zero_axis;
    let (values, width) = match options.cosine {
        true => {
            with_zero_axis = directions(values, width)?;
            (&mut with_zero_axis[..], width + 1)
        }
        false => (values, width),
    };
    let mut largest = 0.0;
    for chunk in values.chunks(VALUES_AT_ONCE) {
        largest = largest_of(chunk).max(largest);
        stop::check()?;
    }
    try_for_each_chunk(values, VALUES_AT_ONCE, |_, chunk| {
        rescale(chunk, largest);
        Ok(())
    })?;

    let batch = options.batch.clone().map(|batch| Integers::new(batch, "batch")?.to_vec());
    let batch = batch.unwrap_or_else(|| fallible::zeroed(rows))?;
    if batch.len() != rows {
        return Err(invalid!("x has {rows} rows, but batch has {} values", batch.len()));
    }
    let mut order = fallible::collect(0..rows)?;
    order.sort_unstable_by_key(|&point| (batch[point], point));
    let mut groups = Vec::new();
    for points in order.chunk_by_mut(|&a, &b| batch[a] == batch[b]) {
        let k = k.min(points.len() - usize::from(!options.loops));
        fallible::reserve(&mut groups, 1)?;
        groups.push(Group { points, k, neighbours: Vec::new(), copies: Vec::new() });
    }
    let counts = groups.iter().map(|group| group.points.len().saturating_mul(group.k));
    let edges = counts.fold(0, usize::saturating_add);
    if edges >= 1 << 22 {
        MemoryLimits::now().check(edges.saturating_mul(3 * size_of::<i64>()))?;
    }

    // Taken first, so that a result that cannot fit is refused before the search.
    let edge_index = Array::empty(&[2, edges], DType::I64, Device::CPU)?;
    let points = Points { values, width };
    try_for_each(&mut groups, |_, Group { points: members, k, neighbours, copies }| {
        *copies = copies::set_aside(&points, members, *k)?;
        let searched = members.len() - copies.len();
        *neighbours = points.nearest(&mut members[..searched], *k, options.loops)?;
        Ok(())
    })?;
    list_edges(&groups, rows, edge_index, options)
}

/// The rows at unit length, where distance grows with angle. Rows of zeros have no direction, so
/// they get an axis of their own.
fn directions<T: Real>(values: &mut [T], width: usize) -> Result<Vec<T>> {
    let mut directions = fallible::with_capacity(values.len() / width * (width + 1))?;
    for row in values.chunks_mut(width) {
        stop::check()?;
        rescale(row, largest_of(row));
        let length = row.iter().map(|&value| value.into().powi(2)).sum::<f64>().sqrt();
        let is_zero = length == 0.0;
        let length = if is_zero { 1.0 } else { length };
        directions.extend(row.iter().map(|&value| T::from_f64(value.into() / length)));
        directions.push(T::from_f64(is_zero.into()));
    }
    Ok(directions)
}

fn largest_of<T: Real>(values: &[T]) -> f64 {
    values.iter().fold(0.0, |largest: f64, &value| largest.max(value.into().abs()))
}

/// Multiplies by a power of two, which is exact, so that squares neither overflow nor vanish.
fn rescale<T: Real>(values: &mut [T], largest: f64) {
    let factor = 2f64.powi((40.0 - largest.log2()).clamp(-1000.0, 1000.0) as i32);
    values.iter_mut().for_each(|value| *value = T::from_f64((*value).into() * factor));
}

fn list_edges(
    groups: &[Group<'_>],
    rows: usize,
    mut edge_index: Array,
    options: &KnnOptions<'_>,
) -> Result<Array> {
    let mut neighbours_of: Vec<&[usize]> = fallible::collect((0..rows).map(|_| &[][..]))?;
    for group in groups.iter().filter(|group| group.k > 0) {
        for (&point, neighbours) in group.points.iter().zip(group.neighbours.chunks(group.k)) {
            neighbours_of[point] = neighbours;
        }
        group.copies.iter().for_each(|&[copy, kept]| neighbours_of[copy] = neighbours_of[kept]);
    }
    let cells: &mut [usize] = bytemuck::cast_slice_mut(edge_index.as_bytes_mut()?);
    let (near, centres) = match (options.flow, cells.split_at_mut(cells.len() / 2)) {
        (Flow::SourceToTarget, (sources, targets)) => (sources, targets),
        (Flow::TargetToSource, (sources, targets)) => (targets, sources),
    };
    let mut at = 0;
    for (point, neighbours) in neighbours_of.into_iter().enumerate() {
        near[at..][..neighbours.len()].copy_from_slice(neighbours);
        if options.loops && !neighbours.is_empty() {
            near[at] = point;
        }
        centres[at..][..neighbours.len()].fill(point);
        at += neighbours.len();
        stop::check()?;
    }
    Ok(edge_index)
}
