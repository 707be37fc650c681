//! Finding values by the bytes that they use.
//!
//! A step of a collection asks once for each table, so an answer must not take a pass over them all.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use super::{FileId, Span, overlap};
use crate::os::lock;

/// Values found by the bytes that they use. An entry lasts for as long as its value.
pub(crate) struct BySpan<T: ?Sized> {
    entries: Mutex<Entries<T>>,
    /// Spares a process that uses no device the lock.
    was_used: AtomicBool,
}

struct Entries<T: ?Sized> {
    /// Oldest first.
    all: Vec<(Span, Weak<T>)>,
    /// Made by the first search after a change.
    index: Option<Index>,
}

/// The positions of some spans, sorted in both of the ways in which spans can meet.
struct Index {
    by_start: Vec<Start>,
    by_file: Vec<(FileId, usize)>,
}

struct Start {
    address: usize,
    /// The highest end of this span and of those that start before it.
    reach: usize,
    position: usize,
}

impl Index {
    fn new<T>(entries: &[(Span, T)]) -> Self {
        let (mut by_start, mut by_file) = (Vec::with_capacity(entries.len()), Vec::new());
        for (position, (span, _)) in entries.iter().enumerate() {
            let (address, reach) = (span.addresses.start, span.addresses.end);
            by_start.push(Start { address, reach, position });
            by_file.extend(span.files().iter().map(|&file| (file, position)));
        }
        by_file.sort_unstable();
        by_start.sort_unstable_by_key(|start| start.address);
        for at in 1..by_start.len() {
            by_start[at].reach = by_start[at].reach.max(by_start[at - 1].reach);
        }
        Self { by_start, by_file }
    }

    /// In rising order, the positions of the `entries` that share bytes with `span`.
    fn find<T>(&self, entries: &[(Span, T)], span: &Span) -> SmallVec<[usize; 4]> {
        let wanted = &span.addresses;
        let earlier = self.by_start.partition_point(|start| start.address < wanted.end);
        let near = self.by_start[..earlier].iter().rev();
        let near = near.take_while(|start| start.reach > wanted.start).map(|start| start.position);
        let mut found: SmallVec<_> =
            near.filter(|&position| overlap(&entries[position].0.addresses, wanted)).collect();
        for file in span.files() {
            let first = self.by_file.partition_point(|(other, _)| other < file);
            let same = self.by_file[first..].iter().take_while(|(other, _)| other == file);
            found.extend(same.map(|&(_, position)| position));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

impl<T: ?Sized> Default for BySpan<T> {
    fn default() -> Self {
        let entries = Mutex::new(Entries { all: Vec::new(), index: None });
        Self { entries, was_used: AtomicBool::new(false) }
    }
}

impl<T: ?Sized> BySpan<T> {
    pub(crate) fn insert(&self, span: Span, value: Weak<T>) {
        self.was_used.store(true, Ordering::Release);
        let mut entries = lock(&self.entries);
        entries.index = None;
        entries.all.retain(|(_, value)| value.strong_count() > 0);
        entries.all.push((span, value));
    }

    /// The values that use any byte of `span`, oldest first.
    #[inline]
    pub(crate) fn find(&self, span: &Span) -> SmallVec<[Arc<T>; 2]> {
        match self.was_used.load(Ordering::Acquire) {
            true => self.search(span),
            false => SmallVec::new(),
        }
    }

    fn search(&self, span: &Span) -> SmallVec<[Arc<T>; 2]> {
        let Entries { all, index } = &mut *lock(&self.entries);
        let found = index.get_or_insert_with(|| Index::new(all)).find(all, span);
        found.into_iter().filter_map(|position| all[position].1.upgrade()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_a_pass_over_the_live_entries_would() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut span = || {
            let (start, file) = (random.usize(..300), (0, random.u64(..30)));
            let longest = if random.u8(..10) == 0 { 200 } else { 8 };
            let addresses = start..start + random.usize(..longest);
            match random.u8(..6) {
                0 => Span::new(addresses, Some(file)),
                1 => Span::of_files(addresses, [file, (0, file.1 + 2)].into()),
                _ => Span::new(addresses, None),
            }
        };
        let (by_span, mut live) = (BySpan::default(), Vec::new());
        for number in 0..200 {
            let (used, value) = (span(), Arc::new(number));
            by_span.insert(used.clone(), Arc::downgrade(&value));
            live.push((used, value));
            live.retain(|(_, value)| **value != number * 2 / 3 || number % 2 == 0);
            for wanted in [span(), span(), span()] {
                let sharing = live.iter().filter(|(used, _)| used.shares_bytes_with(&wanted));
                assert!(by_span.find(&wanted).iter().eq(sharing.map(|(_, value)| value)));
            }
        }
    }
}
