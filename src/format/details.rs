//! What a file says about a table besides its numbers: raw ids, category labels and units.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::Arc;

use crate::error::invalid;
use crate::memory::fallible;
use crate::{Error, IdMap, Result, TextIds};

#[derive(Clone, Default)]
pub(crate) struct Details {
    pub ids: Option<Ids>,
    /// The label of each code, if the values are the codes of a text category.
    pub categories: Option<IdMap>,
    /// What the values count, if they are times: "days", "s", "ms", "us" or "ns".
    pub unit: Option<String>,
    /// The columns that were passed over because the caller picked none.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub left_out: Vec<String>,
}

/// The raw id of each row, read only for those who want it.
#[derive(Clone)]
pub(crate) struct Ids(Arc<dyn Fn() -> Result<IdValues> + Send + Sync>);

impl Ids {
    pub(crate) fn new(read: impl Fn() -> Result<IdValues> + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }

    pub(crate) fn known(map: IdMap) -> Self {
        Self::new(move || Ok(IdValues::Map(map.clone().into())))
    }

    pub(crate) fn read(&self) -> Result<IdValues> {
        self.0()
    }
}

/// A column of raw ids.
#[cfg_attr(not(all(feature = "arrow", feature = "csv")), allow(dead_code))]
pub(crate) enum IdValues {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Text(TextIds),
    /// Cells of a text file, whose type shows only once all of them have been seen.
    Cells(TextIds),
    /// The same for word vectors, of which a few may be repeats.
    Words(TextIds),
    Map(Box<IdMap>),
}

impl IdValues {
    /// Adds the ids of the next batch or shard.
    pub(crate) fn append(&mut self, more: Self) -> Result<()> {
        fn extend<T: Copy>(ids: &mut Vec<T>, more: &[T]) -> Result<()> {
            fallible::reserve(ids, more.len()).map(|()| ids.extend_from_slice(more))
        }
        match (self, more) {
            (Self::Signed(ids), Self::Signed(more)) => extend(ids, &more),
            (Self::Unsigned(ids), Self::Unsigned(more)) => extend(ids, &more),
            (Self::Text(ids), Self::Text(more))
            | (Self::Cells(ids), Self::Cells(more))
            | (Self::Words(ids), Self::Words(more)) => more.iter().try_for_each(|id| ids.push(id)),
            (Self::Map(ids), Self::Map(more)) => ids.extend(more.ids()),
            _ => Err(invalid!("the shards' ids are not all of one type")),
        }
    }

    pub(crate) fn into_map(self) -> Result<IdMap> {
        match self {
            Self::Signed(ids) => IdMap::new(&ids),
            Self::Unsigned(ids) => IdMap::new(&ids),
            Self::Text(ids) => IdMap::new(&ids),
            Self::Cells(cells) if cells.is_empty() => Ok(IdMap::default()),
            Self::Cells(cells) => match integers(&cells)? {
                Some(ids) => Self::Signed(ids).into_map(),
                None => integers(&cells)?.map_or(Self::Text(cells), Self::Unsigned).into_map(),
            },
            Self::Words(words) if integers::<i128>(&words)?.is_some() => {
                Self::Cells(words).into_map()
            }
            Self::Words(words) => match IdMap::new(&words) {
                Err(Error::InvalidArgument(repeat)) => without_repeats(&words, &repeat),
                outcome => outcome,
            },
            Self::Map(map) => Ok(*map),
        }
    }
}

/// Cells are integers only if each is spelt as its integer prints, so that "007" stays text.
fn integers<T: FromStr>(cells: &TextIds) -> Result<Option<Vec<T>>> {
    let is_plain = |cell: &&str| {
        *cell == "0" || !cell.strip_prefix('-').unwrap_or(cell).starts_with(['0', '+'])
    };
    let mut values = fallible::with_capacity(cells.len())?;
    values.extend(cells.iter().map_while(|cell| Some(cell).filter(is_plain)?.parse().ok()));
    Ok(Some(values).filter(|values| values.len() == cells.len()))
}

/// Published vectors repeat a few words. Every row stays, and a word finds the first of its rows.
fn without_repeats(words: &TextIds, first_repeat: &str) -> Result<IdMap> {
    let (numbers, mut ids, mut distinct) = (IdMap::default().add_values(words)?, TextIds::new(), 0);
    for (row, (word, &number)) in words.iter().zip(numbers.as_slice::<i64>()?).enumerate() {
        let is_new = number as usize == distinct;
        distinct += usize::from(is_new);
        ids.push(&if is_new { Cow::from(word) } else { format!("{word} (row {row})").into() })?;
    }
    match 4 * distinct >= 3 * words.len() {
        true => IdMap::new(&ids),
        false => Err(invalid!("{first_repeat}; give columns to read the numbers without ids")),
    }
}

/// A word of a file of vectors, in which each byte that is not UTF-8 is spelt as `\xe9`.
pub(super) fn word_as_text(word: &[u8]) -> Cow<'_, str> {
    let spell = |part: std::str::Utf8Chunk<'_>| {
        format!("{}{}", part.valid(), part.invalid().escape_ascii())
    };
    str::from_utf8(word).map_or_else(|_| word.utf8_chunks().map(spell).collect(), Cow::from)
}

/// Whether text is numbers in a form that is not read: a list, a percentage, a price or a measure.
#[cfg(any(feature = "arrow", feature = "csv"))]
pub(super) fn holds_unread_numbers(text: &str) -> bool {
    const MOST_UNIT_LETTERS: usize = 3;
    let Some(first) = text.find(|c: char| c.is_ascii_digit()) else { return false };
    let (before, rest) = text.split_at(first);
    let numbers = rest.trim_end_matches(|c: char| !c.is_ascii_digit());
    let letters = rest[numbers.len()..].chars().filter(|c| c.is_alphabetic()).count();
    let is_number = |part: &str| part.is_empty() || part.parse::<f64>().is_ok();
    before.contains("([")
        || !before.contains(|c: char| c.is_alphabetic() || c == '#')
            && letters <= MOST_UNIT_LETTERS
            && numbers.split(|c: char| c.is_whitespace() || ",;|[]".contains(c)).all(is_number)
}
