//! Numbering a sample's nodes in the order in which they are met.

use super::csc::Word;

/// A hash table from nodes to their numbers, with linear probing. Its size follows the sample's and
/// not the graph's, so it stays in cache and costs little to clear.
pub(super) struct Numbering<W> {
    /// A node and its number, or `W::MAX` twice. The length is a power of two.
    slots: Vec<[W; 2]>,
    /// The node that has each number.
    nodes: Vec<i64>,
}

impl<W: Word> Numbering<W> {
    /// Numbers the seeds by position. A repeated seed is known by its first.
    pub(super) fn new(seeds: Vec<i64>) -> Self {
        Self { slots: Vec::new(), nodes: seeds }
    }

    pub(super) fn nodes(&self) -> &[i64] {
        &self.nodes
    }

    pub(super) fn into_nodes(self) -> Vec<i64> {
        self.nodes
    }

    /// Replaces each of `nodes` by its number. The graph has `num_nodes` in all.
    pub(super) fn relabel(&mut self, nodes: &mut [i64], num_nodes: usize) {
        let (known, most) = (self.nodes.len(), num_nodes.min(self.nodes.len() + nodes.len()));
        self.make_room(most);
        // Whether a node is new cannot be predicted, so both cases take the same path: each node is
        // written after the last, and stays there only if it is new.
        self.nodes.resize(known + nodes.len().min(most) + 1, 0);
        let mut count = known;
        for node in nodes {
            let slot = find(&mut self.slots, *node);
            let number = slot[1].get().min(count);
            *slot = [W::new(*node as usize), W::new(number)];
            self.nodes[count] = std::mem::replace(node, number as i64);
            count += usize::from(number == count);
        }
        self.nodes.truncate(count);
    }

    fn make_room(&mut self, nodes: usize) {
        let slots = (2 * nodes).max(2).next_power_of_two();
        if slots <= self.slots.len() {
            return;
        }
        self.slots = vec![[W::MAX; 2]; slots];
        for (number, &node) in self.nodes.iter().enumerate().rev() {
            *find(&mut self.slots, node) = [W::new(node as usize), W::new(number)];
        }
    }
}

/// The slot that holds `node`, or the empty one where it belongs.
#[inline(always)]
fn find<W: Word>(slots: &mut [[W; 2]], node: i64) -> &mut [W; 2] {
    let hash = (node as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut at = (hash >> (64 - slots.len().trailing_zeros())) as usize;
    let node = W::new(node as usize);
    while (slots[at][0].get() ^ node.get()).min(slots[at][0].get() ^ W::MAX.get()) != 0 {
        at = (at + 1) & (slots.len() - 1);
    }
    &mut slots[at]
}
