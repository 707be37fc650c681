//! A k-d tree that is searched for a whole leaf of points at once.
//!
//! In few dimensions its boxes rule out nearly every leaf. In many they rule out none, and the
//! search becomes a blocked comparison of all pairs, to which the boxes add almost nothing.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::leaf::{LEAF, Lanes, Real, distances};
use crate::os::threads;

/// The widest axis is judged from about this many points.
const POINTS_SURVEYED: usize = 64;
const FEWEST_SPLIT_IN_PARALLEL: usize = 1 << 14;

/// Finite coordinates, `width` for each point.
pub(super) struct Points<'a, T> {
    pub values: &'a [T],
    pub width: usize,
}

/// The lowest and the highest coordinate on each axis.
type Bounds<T> = Vec<[T; 2]>;

struct Node<T> {
    bounds: Bounds<T>,
    leaves: Range<usize>,
    halves: Option<Box<[Self; 2]>>,
}

impl<T: Real> Points<'_, T> {
    /// Reorders `members`, and returns the `k` of them that are nearest to each. There must be as
    /// many.
    pub(super) fn nearest(&self, members: &mut [usize], k: usize, loops: bool) -> Vec<usize> {
        let mut neighbours = vec![0; members.len() * k];
        if k == 0 {
            return neighbours;
        }
        self.arrange(members);
        let members = &*members;
        let leaves = members.len().div_ceil(LEAF);
        let mut lanes = vec![[T::from_f64(0.0); LEAF]; leaves * self.width];
        threads::for_each_chunk(&mut lanes, self.width, |leaf, lanes| {
            for (lane, &point) in leaf_of(members, leaf).iter().enumerate() {
                lanes.iter_mut().zip(self.row(point)).for_each(|(to, &from)| to[lane] = from);
            }
        });
        let root = self.node(members, 0..leaves);

        threads::for_each_chunk(&mut neighbours, LEAF * k, |leaf, neighbours| {
            let points = leaf_of(members, leaf);
            let mut search = Search {
                members,
                lanes: &lanes,
                leaf,
                bounds: self.bounds(points.iter()),
                k,
                loops,
                found: points.iter().map(|_| Found::new(k)).collect(),
                reach: T::from_f64(f64::INFINITY),
                distances: [[T::from_f64(0.0); LEAF]; LEAF],
            };
            search.visit(&root);
            for (found, neighbours) in search.found.into_iter().zip(neighbours.chunks_mut(k)) {
                let nearest_first = found.best.into_sorted_vec();
                neighbours.iter_mut().zip(nearest_first).for_each(|(to, (_, point))| *to = point);
            }
        });
        neighbours
    }

    fn row(&self, point: usize) -> &[T] {
        &self.values[point * self.width..][..self.width]
    }

    fn bounds<'p>(&self, points: impl Iterator<Item = &'p usize>) -> Bounds<T> {
        let mut bounds = vec![[f64::INFINITY, f64::NEG_INFINITY].map(T::from_f64); self.width];
        for &point in points {
            bounds.iter_mut().zip(self.row(point)).for_each(|(ends, &at)| widen(ends, [at, at]));
        }
        bounds
    }

    /// Splits `members` at the median of their widest axis, and so on down to leaves.
    fn arrange(&self, members: &mut [usize]) {
        if members.len() <= LEAF {
            return;
        }
        let bounds = self.bounds(members.iter().step_by(members.len().div_ceil(POINTS_SURVEYED)));
        let extent = |axis: usize| (bounds[axis][1] - bounds[axis][0]).into();
        let axis = (0..self.width).max_by(|&a, &b| extent(a).total_cmp(&extent(b))).unwrap_or(0);
        let coordinate = |point: usize| self.values[point * self.width + axis].into();
        let middle = members.len().div_ceil(2 * LEAF) * LEAF;
        members.select_nth_unstable_by(middle, |&a, &b| coordinate(a).total_cmp(&coordinate(b)));
        match members.len() < FEWEST_SPLIT_IN_PARALLEL {
            true => members.chunks_mut(middle).for_each(|half| self.arrange(half)),
            false => threads::for_each_chunk(members, middle, |_, half| self.arrange(half)),
        }
    }

    fn node(&self, members: &[usize], leaves: Range<usize>) -> Node<T> {
        if leaves.len() == 1 {
            let bounds = self.bounds(leaf_of(members, leaves.start).iter());
            return Node { bounds, leaves, halves: None };
        }
        let middle = leaves.start + leaves.len().div_ceil(2);
        let halves =
            [leaves.start..middle, middle..leaves.end].map(|half| self.node(members, half));
        let mut bounds = halves[0].bounds.clone();
        bounds.iter_mut().zip(&halves[1].bounds).for_each(|(ends, &other)| widen(ends, other));
        Node { bounds, leaves, halves: Some(Box::new(halves)) }
    }
}

fn leaf_of(members: &[usize], leaf: usize) -> &[usize] {
    &members[leaf * LEAF..members.len().min((leaf + 1) * LEAF)]
}

fn larger<T: Real>(a: T, b: T) -> T {
    if a > b { a } else { b }
}

fn widen<T: Real>(ends: &mut [T; 2], [low, high]: [T; 2]) {
    *ends = [if low < ends[0] { low } else { ends[0] }, larger(high, ends[1])];
}

/// The squared distance between two boxes. It is summed as [`distances`] sums, so rounding never
/// takes it above the distance of two points inside them.
fn separation<T: Real>(a: &Bounds<T>, b: &Bounds<T>) -> T {
    let zero = T::from_f64(0.0);
    a.iter().zip(b).fold(zero, |sum, (a, b)| {
        let gap = larger(larger(a[0] - b[1], b[0] - a[1]), zero);
        sum + gap * gap
    })
}

/// The best neighbours of one point so far.
struct Found<T> {
    /// A distance's bits, which sort as it does, and a point.
    best: BinaryHeap<(i64, usize)>,
    /// Nothing further away than this can join them.
    reach: T,
}

impl<T: Real> Found<T> {
    fn new(k: usize) -> Self {
        Self { best: BinaryHeap::with_capacity(k), reach: T::from_f64(f64::INFINITY) }
    }

    fn offer(&mut self, candidate: (i64, usize), k: usize) {
        if self.best.len() < k {
            self.best.push(candidate);
        } else if let Some(mut worst) = self.best.peek_mut().filter(|worst| candidate < **worst) {
            *worst = candidate;
        }
        if let Some(&(bits, _)) = self.best.peek().filter(|_| self.best.len() == k) {
            self.reach = T::from_f64(f64::from_bits(bits.max(0) as u64));
        }
    }
}

/// The search on behalf of one leaf.
struct Search<'a, T> {
    members: &'a [usize],
    lanes: &'a [Lanes<T>],
    leaf: usize,
    bounds: Bounds<T>,
    k: usize,
    loops: bool,
    found: Vec<Found<T>>,
    /// The longest of their reaches.
    reach: T,
    distances: [Lanes<T>; LEAF],
}

impl<T: Real> Search<'_, T> {
    fn visit(&mut self, node: &Node<T>) {
        let Some(halves) = &node.halves else {
            return self.compare_with(node.leaves.start);
        };
        let mut halves =
            halves.each_ref().map(|half| (separation(&self.bounds, &half.bounds), half));
        if halves[1].0 < halves[0].0 || halves[1].1.leaves.contains(&self.leaf) {
            halves.reverse();
        }
        for (separation, half) in halves {
            if separation <= self.reach {
                self.visit(half);
            }
        }
    }

    fn compare_with(&mut self, other: usize) {
        let width = self.bounds.len();
        let [from, to] = [self.leaf, other].map(|leaf| &self.lanes[leaf * width..][..width]);
        distances(from, to, &mut self.distances);
        let (points, candidates) = (leaf_of(self.members, self.leaf), leaf_of(self.members, other));
        self.reach = T::from_f64(0.0);
        for ((found, distances), &point) in self.found.iter_mut().zip(&self.distances).zip(points) {
            if distances.iter().fold(false, |any, &distance| any | (distance <= found.reach)) {
                for (&distance, &candidate) in distances.iter().zip(candidates) {
                    if candidate != point && distance <= found.reach {
                        found.offer((distance.into().to_bits() as i64, candidate), self.k);
                    } else if candidate == point && self.loops {
                        found.offer((-1, point), self.k);
                    }
                }
            }
            self.reach = larger(self.reach, found.reach);
        }
    }
}
