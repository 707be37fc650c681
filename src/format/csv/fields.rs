//! Reading one cell.

/// How numbers are spelt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Notation {
    pub decimal: u8,
    /// Whether the mark that is not the decimal one may separate thousands.
    pub grouped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Missing,
    Text,
}

impl Cell {
    pub(super) fn is_number(self) -> bool {
        !matches!(self, Self::Missing | Self::Text)
    }
}

impl Notation {
    pub(super) const POINT: Self = Self { decimal: b'.', grouped: false };
    pub(super) const COMMA: Self = Self { decimal: b',', grouped: false };

    pub(super) fn with_groups(self) -> Self {
        Self { grouped: true, ..self }
    }

    /// Whether `cell` is a number in any notation.
    pub(super) fn any_reads(cell: &[u8]) -> bool {
        [Self::POINT, Self::COMMA].iter().any(|each| each.with_groups().read(cell).is_number())
    }

    pub(super) fn read(self, cell: &[u8]) -> Cell {
        let plain = if self.decimal == b'.' { read_plain(cell) } else { Cell::Text };
        match plain {
            Cell::Text => self.respell(cell).map_or(Cell::Text, |cell| read_plain(&cell)),
            plain => plain,
        }
    }

    /// The cell with a decimal point, an ASCII minus and no marks between thousands.
    fn respell(self, cell: &[u8]) -> Option<smallvec::SmallVec<[u8; 32]>> {
        let cell = match cell.is_ascii() {
            true => cell,
            false => std::str::from_utf8(cell).ok()?.trim().as_bytes(),
        };
        let (mut out, mut rest) = (smallvec::SmallVec::new(), cell);
        if let Some(after) = cell.strip_prefix(b"-").or(cell.strip_prefix("\u{2212}".as_bytes())) {
            out.push(b'-');
            rest = after;
        }
        let digits = |bytes: &[u8]| bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let (lead, other) = (digits(rest), if self.decimal == b'.' { b',' } else { b'.' });
        let may_group = (1..=3).contains(&lead) && rest[0] != b'0';
        out.extend_from_slice(&rest[..lead]);
        rest = &rest[lead..];
        // These marks are never field separators, so they are accepted even without `grouped`.
        let marks =
            ["\u{a0}".as_bytes(), "\u{202f}".as_bytes(), "\u{2019}".as_bytes(), b"'", &[other]];
        let marks = &marks[..if may_group { 4 + usize::from(self.grouped) } else { 0 }];
        while let Some(after) = marks.iter().find_map(|mark| rest.strip_prefix(*mark)) {
            (digits(after) == 3).then(|| out.extend_from_slice(&after[..3]))?;
            rest = &after[3..];
        }
        out.extend(rest.iter().map(|&byte| if byte == self.decimal { b'.' } else { byte }));
        (!rest.contains(&other) && !rest.ends_with(b",")).then_some(out)
    }
}

/// Whether `cell` is neither a number nor what stands in place of one.
pub(super) fn is_text(cell: &[u8]) -> bool {
    Notation::POINT.read(cell) == Cell::Text && !Notation::any_reads(cell) && !is_overflow(cell)
}

/// What a spreadsheet shows, and may save, in place of a number that is too wide for its column.
pub(super) fn is_overflow(cell: &[u8]) -> bool {
    cell.len() >= 3 && cell.iter().all(|&byte| byte == b'#')
}

pub(super) fn integer(cell: &[u8]) -> Option<i128> {
    str::from_utf8(cell).ok()?.parse().ok()
}

fn read_plain(cell: &[u8]) -> Cell {
    let is = |word: &str| cell.eq_ignore_ascii_case(word.as_bytes());
    let digits = cell.strip_prefix(b"-").or(cell.strip_prefix(b"+")).unwrap_or(cell);
    if digits.iter().all(u8::is_ascii_digit)
        && let Some(integer) = integer(cell)
    {
        Cell::Integer(integer)
    } else if let Ok(float) = fast_float2::parse(cell) {
        Cell::Float(float)
    } else if is("true") || is("false") {
        Cell::Bool(is("true"))
    } else if ["", "na", "n/a", "<na>", "null", "none", "\\n", "-", "?"].into_iter().any(is)
        || is_failed_formula(cell)
    {
        Cell::Missing
    } else {
        Cell::Text
    }
}

/// What a spreadsheet leaves of a formula that failed, in the user's language. All but #N/A end
/// with a mark.
fn is_failed_formula(cell: &[u8]) -> bool {
    const NOT_AVAILABLE: [&str; 9] =
        ["N/A", "NV", "N/D", "N/B", "I/T", "Н/Д", "YOK", "HIÁNYZIK", "NENÍ_K_DISPOZICI"];
    cell.strip_prefix(b"#").is_some_and(|name| {
        matches!(name, [b'A'..=b'Z' | 0x80.., .., b'!' | b'?'])
            || NOT_AVAILABLE.iter().any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
    })
}

/// What a message says after the text of a cell that is no number.
pub(super) fn not_a_number(cell: &[u8]) -> &'static str {
    match cell {
        [b'[', ..] => "is a list in a cell, which is not read; save the table as Parquet",
        _ if is_overflow(cell) => {
            "is what a spreadsheet saves of a number too wide for its column; widen that and save \
             again, or delete the line if it is a comment"
        }
        _ => "is not a number",
    }
}

/// A cell as a message shows it.
pub(super) fn quote(cell: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&cell[..cell.len().min(40)]))
}
