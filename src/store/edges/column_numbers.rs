//! Telling the `0,1` that pandas writes above columns without names from an edge, by the edges below.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::Path;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Error, Result};

/// With fewer edges, a sign would too often show by chance.
const ENOUGH_TO_JUDGE: usize = 8;
/// How many edges are remembered, to see whether the list repeats any.
const MOST_REMEMBERED: usize = 1 << 16;

/// What the edges below a first line of `0,1` have shown so far.
#[derive(Default)]
pub(super) struct ColumnNumbers {
    line: usize,
    edges: usize,
    /// How often the line has come again as an edge.
    repeats: usize,
    is_next_edge_too: bool,
    /// The hashes of the first other edges.
    seen: HashSet<u64>,
    is_multigraph: bool,
    /// Whether some id is more than one above all before it, so that ids are not in order of first
    /// appearance.
    skips_ids: bool,
    has_node_zero: bool,
    highest_id: u64,
    /// The edges' hashes, less those of their reverses. It is 0 if each edge goes both ways.
    asymmetry: u64,
}

impl ColumnNumbers {
    pub(super) fn in_line(line: usize, ids: &[Cow<'_, [u8]>]) -> Option<Self> {
        is_zero_one(ids).then(|| Self { line, highest_id: 1, ..Self::default() })
    }

    pub(super) fn add_edge(&mut self, ids: &[Cow<'_, [u8]>]) {
        let hash = |from: &[u8], to: &[u8]| xxh3_64_with_seed(to, xxh3_64(from));
        let difference = hash(&ids[0], &ids[1]).wrapping_sub(hash(&ids[1], &ids[0]));
        let numbers = ids.iter().filter_map(|id| str::from_utf8(id).ok()?.parse::<u64>().ok());
        self.edges += 1;
        if is_zero_one(ids) {
            self.repeats += 1;
            self.is_next_edge_too |= self.edges == 1;
        } else if !self.is_multigraph {
            let edge = hash(&ids[0], &ids[1]);
            self.is_multigraph = self.seen.contains(&edge);
            if self.seen.len() < MOST_REMEMBERED {
                self.seen.insert(edge);
            }
        }
        self.has_node_zero |= ids.iter().any(|id| **id == *b"0");
        for id in numbers {
            self.skips_ids |= id > self.highest_id.saturating_add(1);
            self.highest_id = self.highest_id.max(id);
        }
        self.asymmetry = self.asymmetry.wrapping_add(difference);
    }

    /// Fails if the line would be an odd one among the edges.
    pub(super) fn check(self, path: &Path) -> Result<()> {
        let Self { line, edges, .. } = self;
        let sign = match self {
            _ if edges < ENOUGH_TO_JUDGE && !self.is_next_edge_too => return Ok(()),
            Self { repeats: 1, is_multigraph: false, .. } => "that edge alone comes again",
            Self { asymmetry: 0, .. } => "every other edge goes both ways",
            // In a path or a tree, many nodes have only one edge.
            Self { has_node_zero: false, skips_ids: true, .. }
                if edges as u64 > self.highest_id =>
            {
                "the other edges count their nodes from 1"
            }
            _ => return Ok(()),
        };
        let reason = format!(
            "line {line} may be the column numbers that pandas writes, as {sign}; set header to \
             true or false"
        );
        Err(Error::format(path, reason))
    }
}

fn is_zero_one(ids: &[Cow<'_, [u8]>]) -> bool {
    matches!(ids, [source, target] if **source == *b"0" && **target == *b"1")
}
