//! An id map that can remove ids, and give their rows to new ones.

use super::id_list::IdList;
use super::index::Index;
use super::list::{List, ListView};
use super::map::as_rows;
use super::raw::{Id, Reader};
use super::search::{find_all, for_each_batch, insert_each};
use super::text::Packed;
use crate::Result;
use crate::backend::Array;
use crate::memory::fallible;
use crate::os::stop;
use crate::tensor::DType;

/// Why a change cannot fail once it has been prepared.
const PREPARED: &str = "the room is reserved, and nothing else shares the arrays";

#[derive(Default)]
pub(crate) struct ReusableMap {
    ids: Ids,
    index: Index,
    /// For each row that has ever been used.
    is_live: Vec<bool>,
    len: usize,
}

/// The id of each row: 0 or empty text in a row that has none.
enum Ids {
    Integers(List),
    /// Each row has a start and an end in `bytes`, of which `unused` belong to no row any more.
    Text {
        spans: Vec<u64>,
        bytes: Vec<u8>,
        unused: usize,
    },
}

impl Default for Ids {
    fn default() -> Self {
        Self::Integers(List::default())
    }
}

impl ReusableMap {
    /// The number of ids.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The number of rows that have ever been used.
    pub(crate) fn rows(&self) -> usize {
        self.is_live.len()
    }

    pub(crate) fn is_live(&self, row: usize) -> bool {
        self.is_live[row]
    }

    pub(crate) fn live_rows(&self) -> impl Iterator<Item = usize> {
        (0..self.rows()).filter(|&row| self.is_live[row])
    }

    pub(crate) fn nbytes(&self) -> usize {
        let text = match &self.ids {
            Ids::Integers(_) => 0,
            Ids::Text { bytes, .. } => bytes.len() + self.rows() * size_of::<u64>(),
        };
        (self.index.slots.len() + self.rows()) * size_of::<u64>() + self.rows() + text
    }

    /// The row of each id or `UNKNOWN`, and whether all were known.
    pub(crate) fn search(&self, ids: &Reader<'_>) -> Result<(Array, bool)> {
        if self.len > 0 {
            ids.check_kind((!self.ids.is_text()).then_some(DType::I64))?;
        }
        let mut rows = Array::on_host(ids.shape(), DType::I64)?;
        let all_known = find_all(&self.index, self.ids.view(), ids, 0, as_rows(&mut rows)?)?;
        Ok((rows, all_known))
    }

    pub(crate) fn ids_of(&self, rows: &[usize]) -> Result<IdList> {
        let list = self.ids.view();
        IdList::collect(self.ids.is_text(), rows.iter().map(|&row| id_of(list, row)))
    }

    /// Puts `rows` in the order of their ids, which does not depend on the map's history.
    pub(crate) fn sort(&self, rows: &mut [usize]) -> Result<()> {
        let list = self.ids.view();
        match list {
            ListView::Signed(ids) => sort_by_copied_key(rows, |row| ids[row]),
            ListView::Unsigned(ids) => sort_by_copied_key(rows, |row| ids[row]),
            ListView::Text(ids) => sort_by_copied_key(rows, |row| ids.get(row)),
        }
    }

    /// Takes out the ids of `leaving`, and gives `rows` to `arriving`, which are distinct and unknown.
    ///
    /// `rows` starts with the next rows that have never been used, if any, in order. The rest have
    /// no id, or are leaving. After an error the map is as it was.
    pub(crate) fn exchange(
        &mut self,
        leaving: &[usize],
        arriving: &IdList,
        rows: &[usize],
    ) -> Result<()> {
        let (used, len) = (self.rows(), self.len - leaving.len() + rows.len());
        let unused = rows.partition_point(|&row| row >= used);
        if self.len == 0 && !rows.is_empty() && self.ids.is_text() != arriving.is_text() {
            self.ids = Ids::blank(arriving.is_text(), used)?;
        }
        fallible::reserve(&mut self.is_live, unused)?;
        let larger = (!self.index.has_room_for(len)).then(|| Index::for_len(len)).transpose()?;
        self.index.writer()?;
        self.ids.append(arriving).inspect_err(|_| self.ids.truncate(used))?;

        self.index.remove_all(leaving, self.ids.view()).expect(PREPARED);
        self.ids.clear(leaving);
        leaving.iter().for_each(|&row| self.is_live[row] = false);
        self.is_live.resize(used + unused, true);
        self.ids.copy(used + unused, &rows[unused..]);
        rows[unused..].iter().for_each(|&row| self.is_live[row] = true);
        self.ids.truncate(used + unused);
        self.ids.drop_unused_text();
        self.len = len;

        let (index, list, is_live) = (&mut self.index, self.ids.view(), &self.is_live);
        // Not interruptible: stopping halfway would leave ids out of the index.
        let entered = stop::obeying(None, || match larger {
            None => insert_each(index, list, rows.len(), |number| Some(rows[number])),
            Some(larger) => {
                *index = larger;
                insert_each(index, list, is_live.len(), |row| is_live[row].then_some(row))
            }
        });
        entered.map(drop)
    }
}

fn id_of(list: ListView<'_>, row: usize) -> Id<'_> {
    list.get(row).expect("the row has been used")
}

/// Sorting by a key that is looked up would miss the cache at every comparison.
fn sort_by_copied_key<K: Ord>(rows: &mut [usize], key_of: impl Fn(usize) -> K) -> Result<()> {
    let mut keyed = fallible::collect(rows.iter().map(|&row| (key_of(row), row)))?;
    keyed.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    rows.iter_mut().zip(keyed).for_each(|(row, (_, sorted))| *row = sorted);
    Ok(())
}

impl Ids {
    fn blank(is_text: bool, rows: usize) -> Result<Self> {
        Ok(match is_text {
            true => Self::Text { spans: fallible::zeroed(2 * rows)?, bytes: Vec::new(), unused: 0 },
            false => Self::Integers(IdList::collect(false, (0..rows).map(|_| Id::Integer(0)))?.0),
        })
    }

    fn is_text(&self) -> bool {
        matches!(self, Self::Text { .. })
    }

    fn view(&self) -> ListView<'_> {
        match self {
            Self::Integers(list) => list.view(),
            Self::Text { spans, bytes, .. } => {
                ListView::Text(Packed { offsets: spans, bytes, step: 2 })
            }
        }
    }

    /// Appends `ids`, which must be of the same kind, integers or text, or be empty.
    fn append(&mut self, ids: &IdList) -> Result<()> {
        match (self, ids.0.view()) {
            (Self::Integers(list), _) => {
                let reader = ids.reader();
                for_each_batch(&reader, 0..ids.len(), |_, batch| list.append(batch))
            }
            (Self::Text { spans, bytes, .. }, ListView::Text(text)) => {
                fallible::reserve(spans, 2 * text.len())?;
                fallible::reserve(bytes, text.bytes.len())?;
                let start = bytes.len() as u64;
                spans.extend(text.offsets.windows(2).flatten().map(|offset| start + offset));
                bytes.extend_from_slice(text.bytes);
                Ok(())
            }
            (Self::Text { .. }, _) => Ok(()),
        }
    }

    fn truncate(&mut self, rows: usize) {
        match self {
            Self::Integers(list) => list.truncate(rows),
            Self::Text { spans, .. } => spans.truncate(2 * rows),
        }
    }

    /// Copies the ids of the rows from `first` on to the rows `to`.
    fn copy(&mut self, first: usize, to: &[usize]) {
        let moves = (first..).zip(to);
        match self {
            Self::Integers(list) => {
                let ids = integers_of(list);
                moves.for_each(|(from, &to)| ids[to] = ids[from]);
            }
            Self::Text { spans, .. } => {
                moves.for_each(|(from, &to)| spans.copy_within(2 * from..2 * from + 2, 2 * to));
            }
        }
    }

    fn clear(&mut self, rows: &[usize]) {
        match self {
            Self::Integers(list) => {
                let ids = integers_of(list);
                rows.iter().for_each(|&row| ids[row] = 0);
            }
            Self::Text { spans, unused, .. } => {
                for &row in rows {
                    *unused += (spans[2 * row + 1] - spans[2 * row]) as usize;
                    spans[2 * row..][..2].fill(0);
                }
            }
        }
    }

    /// Compacts the text once over half of it is unused, if there is memory to do so.
    fn drop_unused_text(&mut self) {
        if let Self::Text { spans, bytes, unused } = self
            && *unused > bytes.len() / 2 + spans.len()
            && let Ok(mut packed) = fallible::with_capacity(bytes.len() - *unused)
        {
            for span in spans.chunks_exact_mut(2) {
                let start = packed.len() as u64;
                packed.extend_from_slice(&bytes[span[0] as usize..span[1] as usize]);
                span.copy_from_slice(&[start, packed.len() as u64]);
            }
            (*bytes, *unused) = (packed, 0);
        }
    }
}

fn integers_of(list: &mut List) -> &mut [u64] {
    let List::Integers { values, .. } = list else { unreachable!("text has spans") };
    values.reserve(0).expect(PREPARED)
}
