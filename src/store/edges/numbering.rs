//! One id map, fed with the text of its ids.

use crate::error::invalid;
use crate::{FeatureStore, IdMap, OwnedIds, RawIds, Result, TextIds};

/// How many ids are converted to text at a time, when a map of integers meets its first text.
const CONVERTED_AT_ONCE: usize = 1 << 16;

pub(super) struct Numbering {
    pub name: String,
    pub map: IdMap,
    /// A table's map gains no ids.
    pub is_fixed: bool,
    /// A map from the store keeps the kind of its ids.
    is_new: bool,
    is_text: bool,
    /// Whether some id needs `int64`, and whether some needs `uint64`.
    needs: (bool, bool),
    /// The ids that wait for [`number`](Self::number).
    pub waiting: TextIds,
}

/// The value of text that is exactly how a 64-bit integer prints, so that nothing is lost.
pub(super) fn plain_integer(text: &[u8]) -> Option<i128> {
    let (sign, digits) = match text {
        [b'0'] | [b'1'..=b'9', ..] => (1, text),
        [b'-', b'1'..=b'9', ..] => (-1, &text[1..]),
        _ => return None,
    };
    let size = digits.iter().try_fold(0u64, |size, &byte| {
        let digit = byte.is_ascii_digit().then(|| u64::from(byte - b'0'))?;
        size.checked_mul(10)?.checked_add(digit)
    })?;
    Some(sign * i128::from(size)).filter(|&value| value >= i64::MIN.into())
}

impl Numbering {
    pub(super) fn open(store: &FeatureStore, name: &str, text_ids: bool) -> Result<Self> {
        let is_stored = store.keys().iter().any(|key| key == name);
        let map = if is_stored { IdMap::load(store, name)? } else { IdMap::default() };
        Ok(Self {
            name: name.into(),
            is_fixed: is_stored && !IdMap::names(store).iter().any(|key| key == name),
            is_new: map.is_empty(),
            is_text: if map.is_empty() { text_ids } else { map.is_text() },
            needs: (false, false),
            waiting: TextIds::new(),
            map,
        })
    }

    /// The rows of the waiting ids. An id that the map cannot take gives `Err` with its position.
    pub(super) fn number(&mut self) -> Result<Result<Vec<i64>, usize>> {
        let mut integers = Vec::new();
        if !self.is_text {
            integers.extend(self.waiting.iter_bytes().map_while(plain_integer));
            self.needs.0 |= integers.iter().any(|&id| id < 0);
            self.needs.1 |= integers.iter().any(|&id| id > i64::MAX.into());
            match integers.len() < self.waiting.len() {
                true if !self.is_new => return Ok(Err(integers.len())),
                has_text if has_text || self.is_new && self.needs == (true, true) => {
                    if let Some(position) = self.stray_among_numbers() {
                        return Ok(Err(position));
                    }
                    self.become_text()?;
                }
                _ => {}
            }
        }
        let ids = if self.is_text { (&self.waiting).into() } else { RawIds::of_wide(&integers) };
        let rows = match self.is_fixed {
            true => self.map.to_rows_or(ids, -1),
            false => self.map.add_values(ids),
        };
        let rows = rows?.to_vec::<i64>()?;
        Ok(rows.iter().position(|&row| row < 0).map_or(Ok(rows), Err))
    }

    /// Among ids that are mostly numbers, the position of the first like "5.0", "1,007" or "n/a".
    /// Such an id is more likely a fault of the export than a sign that the ids are text.
    fn stray_among_numbers(&self) -> Option<usize> {
        let is_number = |id: &&str| id.replace([',', ' '], "").parse::<f64>().is_ok();
        let numbers = self.waiting.iter().filter(is_number).count();
        let is_digits = |id: &str| {
            let digits = id.strip_prefix(['-', '+']).unwrap_or(id);
            !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
        };
        let stray = self.waiting.iter().position(|id| !is_digits(id));
        stray.filter(|_| self.map.len() + numbers > self.waiting.len() - numbers)
    }

    fn become_text(&mut self) -> Result<()> {
        let (mut map, mut text) = (IdMap::default(), TextIds::new());
        for first in (0..self.map.len()).step_by(CONVERTED_AT_ONCE) {
            let rows: Vec<_> = (first..self.map.len().min(first + CONVERTED_AT_ONCE)).collect();
            let OwnedIds::Integers(ids) = self.map.to_ids(&rows)? else {
                return Err(invalid!("the ids of {:?} are text already", self.name));
            };
            text.clear();
            match (ids.as_slice::<i64>(), ids.as_slice::<u64>()) {
                (Ok(ids), _) => ids.iter().try_for_each(|id| text.push(&id.to_string()))?,
                (_, ids) => ids?.iter().try_for_each(|id| text.push(&id.to_string()))?,
            }
            map.extend(&text)?;
        }
        (self.map, self.is_text) = (map, true);
        Ok(())
    }

    /// Why [`number`](Self::number) refused the id at `position`.
    pub(super) fn refusal(&self, position: usize) -> String {
        let (id, name) = (self.waiting.get(position).unwrap_or_default(), &self.name);
        match self.is_text || plain_integer(id.as_bytes()).is_some() {
            false if self.is_new && !self.is_fixed => format!(
                "the ids are mostly numbers, but {id:?} is no plain integer; \
                 save them as integers, or set text_ids to keep them as they are written"
            ),
            true => format!("the table {name:?} has no row with the id {id:?}"),
            false => format!("the ids of {name:?} are integers, and {id:?} is not one"),
        }
    }
}
