//! Working out from the first lines how a file was saved. A true doubt is an error, never a guess.

use super::fields::{Cell, Notation, quote, split};
use super::header::{Line, find_data, is_text};
use super::text::records;
use crate::format::ReadOptions;

/// On a tie the earlier wins: a comma or a space may be part of a cell, and a tab hardly can.
const SEPARATORS: [u8; 5] = [b'\t', b';', b'|', b',', b' '];
const MOST_SAMPLED_LINES: usize = 1000;
const MOST_SAMPLED_BYTES: usize = 128 << 10;
const FEWEST_SAMPLED_LINES: usize = 20;
const MOST_COLUMNS: usize = 1 << 18;

#[derive(Clone)]
pub(super) struct Dialect {
    pub separator: u8,
    pub notation: Notation,
    /// The byte and the line, counted from 1, where the data starts.
    pub start: usize,
    pub first_line: usize,
    pub columns: Vec<Column>,
}

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub role: Role,
    /// An example, if the column holds text.
    pub text: Option<String>,
    pub has_floats: bool,
    pub is_bool: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Data,
    /// The row labels that pandas and R write.
    Index,
    /// Nameless and empty, as after a separator at the end of each line.
    Margin,
}

impl Column {
    pub(super) fn is_data(&self) -> bool {
        self.role == Role::Data && self.text.is_none()
    }
}

impl Dialect {
    pub(super) fn sniff(
        sample: &[u8],
        is_all: bool,
        options: &ReadOptions,
    ) -> Result<Self, String> {
        if sample.iter().take(4096).any(|&byte| byte < b'\t') {
            return Err("it is not text; unpack it if it is a compressed binary file".into());
        }
        let mut lines = sampled_lines(sample, options.skip_lines.unwrap_or(0));
        let separator = match options.separator {
            Some(mark)
                if mark.is_ascii() && !mark.is_alphanumeric() && !"\"\r\n.+-".contains(mark) =>
            {
                mark as u8
            }
            Some(mark) => return Err(format!("{mark:?} cannot be a separator")),
            None => find_separator(&lines, options),
        };
        for line in &mut lines {
            line.cells = split(line.bytes, separator).take(MOST_COLUMNS + 1).collect();
            if line.cells.len() > MOST_COLUMNS {
                return Err(format!(
                    "line {} is over the limit of {MOST_COLUMNS} cells",
                    line.number
                ));
            }
        }
        let before = lines.len();
        let blanks: Vec<_> = lines.extract_if(.., |line| line.filled() == 0).collect();
        let (header, first) = find_data(&lines, options)?;
        let (header, body) = (header.map(|at| &lines[at]), &lines[first..]);
        if body.is_empty() && (header.is_none() || !is_all || before >= MOST_SAMPLED_LINES) {
            return Err("no row of numbers was found; check separator and skip_lines".into());
        }
        if options.separator.is_none() && options.decimal.is_none() && separator == b',' {
            doubt_commas(&lines[..first], body)?;
        }
        let notation = find_notation(body, options)?;
        let columns = describe_columns(header, body, notation)?;
        // Empty cells under a header may be a row, so they are left for the reader to judge.
        let last_skipped = header.or_else(|| {
            let above = |line: &&Line<'_>| line.number < body[0].number;
            let is_padded = |title: &Line<'_>| title.cells.len() == body[0].cells.len();
            let padded_title = if lines[..first].iter().any(is_padded) { &blanks[..] } else { &[] };
            lines.iter().chain(padded_title).filter(above).max_by_key(|line| line.number)
        });
        let (start, first_line) = match last_skipped {
            Some(line) => (line.end, line.number + 1 + count_newlines(line.bytes)),
            None => {
                let mut skipped = records(sample);
                skipped.by_ref().take(options.skip_lines.unwrap_or(0)).for_each(drop);
                (sample.len() - skipped.rest.len(), skipped.line + 1)
            }
        };
        Ok(Self { separator, notation, start, first_line, columns })
    }

    /// The columns that make the table when none is named, if that is beyond doubt.
    pub(super) fn obvious(&self) -> Option<Vec<usize>> {
        let in_role = self.columns.iter().filter(|column| column.role == Role::Data).count();
        let data: Vec<_> =
            (0..self.columns.len()).filter(|&at| self.columns[at].is_data()).collect();
        (data.len() == 1 || data.len() == in_role && in_role > 0).then_some(data)
    }

    /// Whether a byte leaves a line blank. The last is the end mark that DOS wrote.
    pub(super) fn is_padding(&self, byte: u8) -> bool {
        byte == b' ' || byte == b'\t' && self.separator != b'\t' || byte == 0x1a
    }

    /// Whether a record is blank, or has only empty cells.
    #[inline]
    pub(super) fn is_empty(&self, record: &[u8]) -> bool {
        record.iter().all(|&byte| byte == self.separator || byte == b'"' || self.is_padding(byte))
    }
}

fn count_newlines(bytes: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', bytes).count()
}

fn sampled_lines(sample: &[u8], skip: usize) -> Vec<Line<'_>> {
    let (mut all, mut lines, mut size) = (records(sample), Vec::new(), 0);
    all.by_ref().take(skip).for_each(drop);
    while lines.len() < MOST_SAMPLED_LINES
        && (size < MOST_SAMPLED_BYTES || lines.len() < FEWEST_SAMPLED_LINES && size < 4 << 20)
        && let Some((before, bytes)) = all.next()
    {
        if !matches!(bytes.trim_ascii(), [] | [0x1a]) {
            let end = sample.len() - all.rest.len();
            lines.push(Line { number: before + 1, end, bytes, cells: Vec::new() });
            size += bytes.len();
        }
    }
    lines
}

/// The separator under which the most of the text reads as numbers.
fn find_separator(lines: &[Line<'_>], options: &ReadOptions) -> u8 {
    // Titles come first, so the last lines are the surest to be data.
    let last = || lines.iter().rev().take(FEWEST_SAMPLED_LINES);
    let score = |separator| {
        let in_numbers = |line: &Line<'_>| {
            let cells: Vec<_> = split(line.bytes, separator).take(1000).collect();
            let numbers = cells.iter().filter(|cell| Notation::any_reads(cell));
            if cells.len() > 1 { numbers.map(|cell| cell.len() + 1).sum() } else { 0 }
        };
        last().map(in_numbers).sum::<usize>()
    };
    let comma_is_decimal = options.decimal == Some(',') && !last().any(|l| l.bytes.contains(&b'"'));
    let candidates = SEPARATORS.into_iter().filter(|&mark| mark != b',' || !comma_is_decimal);
    let best =
        candidates.clone().rev().map(|mark| (score(mark), mark)).max_by_key(|(score, _)| *score);
    match best {
        Some((1.., separator)) => separator,
        // One column, or a header alone.
        _ => (candidates.filter(|&mark| mark != b' '))
            .find(|&mark| last().all(|line| split(line.bytes, mark).nth(1).is_some()))
            .unwrap_or(if comma_is_decimal { b'\t' } else { b',' }),
    }
}

/// One column with decimal commas looks like two columns of integers.
fn doubt_commas(above: &[Line<'_>], body: &[Line<'_>]) -> Result<(), String> {
    let pairs = || body.iter().filter(|line| line.cells.len() == 2);
    // Nobody writes an integer as -0, 05 or 25e-3.
    let no_integer = |line: &Line<'_>| {
        let (whole, fraction) = (line.cells[0], line.cells[1]);
        whole == b"-0"
            || matches!(fraction, [b'0', _, ..])
            || fraction.len() > 2 && fraction[2..].iter().any(|byte| b"eE".contains(byte))
    };
    let is_one_number =
        |line: &Line<'_>| Notation::COMMA.with_groups().read(line.bytes.trim_ascii()).is_number();
    let one_name = above.last().is_some_and(|line| line.cells.len() == 1);
    match pairs().next() {
        Some(line)
            if body.iter().all(is_one_number)
                && (one_name || pairs().any(no_integer) || pairs().count() < body.len()) =>
        {
            Err(format!(
                "line {}, {}, could be one number or two; set decimal or separator to \",\"",
                line.number,
                quote(line.bytes)
            ))
        }
        _ => Ok(()),
    }
}

fn find_notation(body: &[Line<'_>], options: &ReadOptions) -> Result<Notation, String> {
    match options.decimal {
        Some('.') => return Ok(Notation::POINT.with_groups()),
        Some(',') => return Ok(Notation::COMMA.with_groups()),
        Some(mark) => return Err(format!("the decimal mark must be \".\" or \",\", not {mark:?}")),
        None => {}
    }
    let cells = || body.iter().flat_map(|line| line.cells.iter().map(|&cell| (line.number, cell)));
    let reads = |notation: Notation, cell| notation.read(cell).is_number();
    let with_commas =
        || cells().filter(|(_, cell)| cell.contains(&b',') && Notation::any_reads(cell));
    let Some((line, example)) = with_commas().next() else { return Ok(Notation::POINT) };
    let settles = |one: Notation, other: Notation, cell| {
        reads(one.with_groups(), cell) && !reads(other.with_groups(), cell)
    };
    if with_commas().any(|(_, cell)| settles(Notation::COMMA, Notation::POINT, cell)) {
        let grouped = with_commas().any(|(_, cell)| cell.contains(&b'.'));
        Ok(Notation { grouped, ..Notation::COMMA })
    } else if cells().any(|(_, cell)| settles(Notation::POINT, Notation::COMMA, cell)) {
        Ok(Notation::POINT.with_groups())
    } else {
        let example = quote(example);
        Err(format!(
            "line {line}: the comma in {example} could mark decimals or thousands; set decimal"
        ))
    }
}

fn describe_columns(
    header: Option<&Line<'_>>,
    body: &[Line<'_>],
    notation: Notation,
) -> Result<Vec<Column>, String> {
    let name = |cell: &&[u8]| String::from_utf8_lossy(cell).replace("\"\"", "\"");
    let mut names: Vec<_> = header.iter().flat_map(|line| &line.cells).map(name).collect();
    if header.is_some_and(Line::is_comment) {
        names[0] = names[0].trim_start_matches(['#', ' ']).into();
    }
    let width = body.first().map_or(names.len(), |line| line.cells.len());
    let used =
        |line: &Line<'_>| line.cells.iter().rposition(|c| !c.is_empty()).map_or(0, |at| at + 1);
    if let (Some(header), Some(row)) = (header, body.first())
        && used(row) > names.len()
    {
        // R gives its row labels, which it quotes, no name at all.
        if used(row) > names.len() + 1 || !row.bytes.starts_with(b"\"") {
            return Err(format!(
                "line {} has {} names, but line {} has {width} cells; if it is a title, set \
                 skip_lines, and if the commas are decimal, the file needs another separator",
                header.number,
                names.len(),
                row.number
            ));
        }
        names.insert(0, String::new());
    }
    let mut columns: Vec<Column> = Vec::new();
    for at in 0..width.max(names.len()) {
        let cells = || body.iter().filter_map(|line| Some((line.number, *line.cells.get(at)?)));
        let values = || cells().map(|(_, cell)| notation.read(cell));
        let name = names.get(at).filter(|name| !name.is_empty());
        let role = match name.map(String::as_str) {
            None if cells().all(|(_, cell)| cell.is_empty()) => Role::Margin,
            None | Some("Unnamed: 0") if header.is_some() && at == 0 => Role::Index,
            _ => Role::Data,
        };
        let number = || if role == Role::Data { at.to_string() } else { String::new() };
        let name = name.cloned().unwrap_or_else(number);
        let words = cells().find(|(_, cell)| is_text(cell));
        let text = words.filter(|_| !cells().any(|(_, cell)| Notation::any_reads(cell))).map(
            |(line, cell)| format!("line {line}, column {name:?}: {} is not a number", quote(cell)),
        );
        let has_floats = body.is_empty() || values().any(|value| matches!(value, Cell::Float(_)));
        let is_bool = values().all(|value| matches!(value, Cell::Bool(_)));
        columns.push(Column { name, role, text, has_floats, is_bool });
    }
    Ok(columns)
}
