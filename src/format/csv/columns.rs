//! What the first rows show of each column, and of how numbers are spelt.

use super::decimal_commas;
use super::fields::{Cell, Notation, is_text, not_a_number, quote};
use super::sample::Line;
use super::split::Syntax;
use crate::format::{ReadOptions, holds_unread_numbers};

pub(crate) struct Column {
    pub name: String,
    pub(super) role: Role,
    pub has_numbers: bool,
    pub has_floats: bool,
    pub(super) is_bool: bool,
    /// The place of its first cell of text, and why that is not read.
    pub text: Option<String>,
    /// Whether its text is names or notes, which no table needs.
    pub(super) is_labels: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Data,
    /// The row labels that pandas and R write, or the words of word vectors.
    Index,
    /// Nameless and empty, as after a separator at the end of each line.
    Margin,
}

impl Column {
    /// The column at `at`, where `names` are the header's, if there is one.
    pub(super) fn of(
        at: usize,
        names: &[String],
        rows: &[Line<'_>],
        notation: Notation,
        options: &ReadOptions,
    ) -> Self {
        let cells = || rows.iter().filter_map(|row| Some((row.number, *row.cells.get(at)?)));
        let values = || cells().map(|(_, cell)| notation.read(cell));
        let name = names.get(at).filter(|name| !name.is_empty());
        let role = match name.map(String::as_str) {
            None if !options.is_from_pandas && cells().all(|(_, cell)| cell.is_empty()) => {
                Role::Margin
            }
            None if !names.is_empty() && at == 0 => Role::Index,
            Some(name) if is_old_index(name) => Role::Index,
            _ => Role::Data,
        };
        let number = || if role == Role::Data { at.to_string() } else { String::new() };
        let name = name.cloned().unwrap_or_else(number);
        let has_numbers = cells().any(|(_, cell)| Notation::any_reads(cell));
        // Ignore rows that are only a note: they say nothing of a column, and parsing reports them
        // later.
        let words = || {
            let words = rows.iter().filter_map(|row| Some((row, *row.cells.get(at)?)));
            let words =
                words.filter(|(row, cell)| is_text(cell) && (!has_numbers || row.has_number()));
            words.map(|(row, cell)| (row.number, cell))
        };
        let text = words().next().map(|(line, cell)| {
            format!("line {line}, column {name:?}: {} {}", quote(cell), not_a_number(cell))
        });
        let unread = || words().filter(|w| holds_unread_numbers(&String::from_utf8_lossy(w.1)));
        Self {
            has_floats: rows.is_empty() || values().any(|value| matches!(value, Cell::Float(_))),
            is_bool: values().all(|value| matches!(value, Cell::Bool(_))),
            is_labels: text.is_some() && !has_numbers && 2 * unread().count() < words().count(),
            name,
            role,
            has_numbers,
            text,
        }
    }

    pub(crate) fn is_data(&self) -> bool {
        self.role == Role::Data
    }
}

/// pandas reads a saved index back as "Unnamed: 0", the next as "Unnamed: 0.1", and so on.
fn is_old_index(name: &str) -> bool {
    name.split('.').next() == Some("Unnamed: 0")
}

/// `above` is the header or the last title, and `comment` the last comment above the rows.
pub(super) fn find_notation(
    above: Option<&Line<'_>>,
    comment: Option<&Line<'_>>,
    rows: &[Line<'_>],
    syntax: Syntax,
    options: &ReadOptions,
) -> Result<Notation, String> {
    match options.decimal {
        Some('.') => return Ok(Notation::POINT.with_groups()),
        Some(',') => return Ok(Notation::COMMA.with_groups()),
        Some(mark) => return Err(format!("the decimal mark must be \".\" or \",\", not {mark:?}")),
        None if syntax.separator == b',' && options.separator.is_none() => {
            decimal_commas::doubt(above, comment, rows, options)?
        }
        None => {}
    }
    let cells = || rows.iter().flat_map(|row| row.cells.iter().map(|&cell| (row.number, cell)));
    let reads = |notation: Notation, cell| notation.with_groups().read(cell).is_number();
    let with_commas =
        || cells().filter(|(_, cell)| cell.contains(&b',') && Notation::any_reads(cell));
    let Some((line, example)) = with_commas().next() else { return Ok(Notation::POINT) };
    if with_commas().any(|(_, cell)| !reads(Notation::POINT, cell)) {
        let grouped = with_commas().any(|(_, cell)| cell.contains(&b'.'));
        Ok(Notation { grouped, ..Notation::COMMA })
    } else if cells().any(|(_, cell)| reads(Notation::POINT, cell) && !reads(Notation::COMMA, cell))
    {
        Ok(Notation::POINT.with_groups())
    } else {
        let example = quote(example);
        Err(format!(
            "line {line}: the comma in {example} could mark decimals or thousands; set decimal"
        ))
    }
}
