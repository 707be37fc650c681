//! A list of text ids.

use std::fmt;

use crate::Result;
use crate::memory::fallible;

/// Ids that are text, packed into one allocation.
///
/// ```
/// use hostgather::TextIds;
///
/// let mut ids = TextIds::new();
/// ids.push("tea")?;
/// ids.push("jam")?;
/// assert_eq!(ids.iter().collect::<Vec<_>>(), ["tea", "jam"]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct TextIds {
    /// Id `i` is `bytes[offsets[i]..offsets[i + 1]]`, and is UTF-8.
    pub(super) offsets: Vec<u64>,
    pub(super) bytes: Vec<u8>,
}

impl TextIds {
    /// An empty list.
    pub fn new() -> Self {
        Self { offsets: vec![0], bytes: Vec::new() }
    }

    /// Adds an id at the end.
    ///
    /// See the example on [`TextIds`].
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory), which leaves the list as it was.
    #[inline]
    pub fn push(&mut self, id: &str) -> Result<()> {
        fallible::reserve(&mut self.offsets, 1)?;
        fallible::reserve(&mut self.bytes, id.len())?;
        self.bytes.extend_from_slice(id.as_bytes());
        self.offsets.push(self.bytes.len() as u64);
        Ok(())
    }

    /// Empties the list, and keeps its memory.
    pub fn clear(&mut self) {
        self.offsets.truncate(1);
        self.bytes.clear();
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The id at `position`.
    pub fn get(&self, position: usize) -> Option<&str> {
        str::from_utf8(self.packed().get(position)?).ok()
    }

    /// The ids in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|position| self.get(position).expect("pushed as a str"))
    }

    /// Like [`iter`](Self::iter), without checking again that each is UTF-8.
    #[cfg(feature = "csv")]
    pub(crate) fn iter_bytes(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.offsets.windows(2).map(|ends| &self.bytes[ends[0] as usize..ends[1] as usize])
    }

    pub(super) fn packed(&self) -> Packed<'_> {
        Packed { offsets: &self.offsets, bytes: &self.bytes, step: 1 }
    }
}

impl Default for TextIds {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for TextIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// Borrowed text ids. They may come from a damaged file, so every use checks the offsets.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub offsets: &'a [u64],
    pub bytes: &'a [u8],
    /// 1 if each id starts where the last ends, and 2 if each has a start and an end of its own.
    pub step: usize,
}

impl<'a> Packed<'a> {
    pub(super) fn len(self) -> usize {
        self.offsets.len().saturating_sub(1).div_ceil(self.step)
    }

    #[inline]
    pub(super) fn get(self, position: usize) -> Option<&'a [u8]> {
        let [start, end] = *self.offsets.get(position.checked_mul(self.step)?..)?.first_chunk()?;
        self.bytes.get(start as usize..end as usize)
    }
}
