//! Placing a table on the host's memory nodes.

use std::fmt;
use std::io;
use std::path::Path;
use std::ptr::NonNull;
use std::str::FromStr;

use crate::error::invalid;
use crate::os::limits::{field, text};
use crate::{Error, Result};

/// Which NUMA nodes hold a table. Pinned pages cannot move, so this is settled at allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numa {
    /// All nodes in turn, so that every socket's GPUs get the same rate. Where the system forbids
    /// choosing, as many containers do, the kernel places the table.
    #[default]
    Interleave,
    /// One node, for a table that only that socket's GPUs and cores read.
    Node(u32),
}

const NODES: &str = "/sys/devices/system/node";
const MOST_NODES: usize = 1024;

impl Numa {
    /// The nodes that have memory.
    pub(crate) fn nodes() -> Vec<u32> {
        parse_list(&text(&Path::new(NODES).join("has_memory")))
    }

    /// Applies the policy to `len` untouched bytes at `start`. Returns how many nodes share them.
    pub(super) fn apply(self, start: NonNull<u8>, len: usize) -> Result<usize> {
        let nodes = Self::nodes();
        match self {
            Self::Interleave => {
                let spread =
                    nodes.len() > 1 && bind(start, len, libc::MPOL_INTERLEAVE, &nodes).is_ok();
                Ok(if spread { nodes.len() } else { 1 })
            }
            Self::Node(node) if nodes.contains(&node) => {
                check_room(node, len)?;
                bind(start, len, libc::MPOL_BIND, &[node]).map_err(|error| {
                    Error::io(format!("bind memory to NUMA node {node}"), error)
                })?;
                Ok(1)
            }
            Self::Node(node) => {
                Err(invalid!("there is no NUMA node {node} with memory; this host has {nodes:?}"))
            }
        }
    }
}

fn check_room(node: u32, needed: usize) -> Result<()> {
    let meminfo = text(&Path::new(NODES).join(format!("node{node}/meminfo")));
    let parts = ["MemFree:", "Active(file):", "Inactive(file):"];
    let kibibytes: Option<usize> = parts.iter().map(|name| field(&meminfo, name)).sum();
    match kibibytes.map(|size| size * 1024) {
        Some(available) if available < needed => Err(Error::OutOfMemory {
            needed,
            reason: format!("NUMA node {node} has {available} bytes available"),
        }),
        _ => Ok(()),
    }
}

fn bind(start: NonNull<u8>, len: usize, policy: i32, nodes: &[u32]) -> io::Result<()> {
    let mut mask = [0u64; MOST_NODES / 64];
    for &node in nodes {
        mask[node as usize / 64] |= 1 << (node % 64);
    }
    let (start, policy) = (start.as_ptr(), libc::c_long::from(policy));
    // SAFETY: the kernel reads one bit fewer than it is told, all inside `mask`. A policy does not
    // change what memory holds.
    let status = unsafe {
        libc::syscall(libc::SYS_mbind, start, len, policy, mask.as_ptr(), MOST_NODES + 1, 0usize)
    };
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Reads the kernel's list syntax, such as `0-2,5`.
fn parse_list(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

impl FromStr for Numa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "interleave" => Ok(Self::Interleave),
            _ => text.parse().map(Self::Node).map_err(|_| {
                invalid!("numa must be \"interleave\" or a node's number, not {text:?}")
            }),
        }
    }
}

impl fmt::Display for Numa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interleave => f.write_str("interleave"),
            Self::Node(node) => node.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn node_lists_are_read() {
        assert_eq!(super::parse_list("0-2,5\n"), [0, 1, 2, 5]);
        assert_eq!(super::parse_list(""), [0; 0]);
    }
}
