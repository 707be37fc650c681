//! Cutting text into records and cells. Only `csv-core` decides where a quoted cell ends.

use std::borrow::Cow;
use std::cell::RefCell;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use memchr::{memchr, memchr_iter, memchr2, memchr3, memmem, memrchr2};

use super::fields::Notation;

/// Where files are joined, it stands before each repeat of the header.
pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Syntax {
    /// A space stands for any run of blanks.
    pub separator: u8,
    /// Whether the separator is written twice, as MovieLens's `::` is.
    pub is_doubled: bool,
    pub has_quotes: bool,
    pub vectors: Option<Vectors>,
}

/// Lines of a word and then numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Vectors {
    pub width: usize,
    /// Whether the file states the width. Only then may a word end in a number.
    pub is_declared: bool,
}

impl Syntax {
    /// No quotes, so a line is a record.
    pub(super) const BLANKS: Self =
        Self { separator: b' ', is_doubled: false, has_quotes: false, vectors: None };

    /// Whether a byte leaves a line blank. The last is the end mark that DOS wrote.
    pub(super) fn is_padding(self, byte: u8) -> bool {
        byte == b' ' || byte == b'\t' && self.separator != b'\t' || byte == 0x1a
    }

    pub(super) fn parts_cells(self, byte: u8) -> bool {
        byte == self.separator || self.separator == b' ' && byte == b'\t'
    }

    pub(super) fn separator_len(self) -> usize {
        1 + usize::from(self.is_doubled)
    }
}

/// Whether a line starts as comments do and ids seldom do: `# note` or `%---`, but not `#7`.
pub(super) fn has_comment_mark(line: &[u8]) -> bool {
    matches!(line, [b'#' | b'%'] | [b'#' | b'%', b' ' | b'#' | b'%' | b'-' | b'=' | b'*', ..])
}

pub(super) struct Splitter {
    pub syntax: Syntax,
    reader: RefCell<Reader>,
}

impl Splitter {
    pub(super) fn new(syntax: Syntax) -> Self {
        Self { syntax, reader: ReaderBuilder::new().delimiter(syntax.separator).build().into() }
    }

    /// The length of the cell that `bytes` starts with, or `None` if its quote never closes.
    pub(super) fn cell_len(&self, bytes: &[u8]) -> Option<usize> {
        let syntax = self.syntax;
        let mut at = bytes.iter().take_while(|&&byte| syntax.is_padding(byte)).count();
        if syntax.is_doubled {
            return memmem::find(bytes, &[syntax.separator; 2]).or(Some(bytes.len()));
        } else if !syntax.has_quotes || bytes.get(at) != Some(&b'"') {
            let is_inside = |&&byte: &&u8| !syntax.parts_cells(byte) && !b"\n\r".contains(&byte);
            return Some(at + bytes[at..].iter().take_while(is_inside).count());
        }
        let (mut reader, mut unused) = (self.reader.borrow_mut(), [0; 64]);
        loop {
            // The reader takes only one separator, so where any blank separates, give it a space
            // for a tab.
            let input = match &bytes[at..bytes.len().min(at + unused.len())] {
                [] => b"\n",
                [b'\t', ..] if syntax.separator == b' ' => b" ",
                rest if syntax.separator == b' ' => {
                    &rest[..memchr(b'\t', rest).unwrap_or(rest.len())]
                }
                rest => rest,
            };
            match reader.read_field(input, &mut unused) {
                (ReadFieldResult::Field { .. }, read, _) => return Some(at + read - 1),
                // Closes the quote, so that the reader is ready for another cell.
                _ if at == bytes.len() => return (reader.read_field(b"\"\n", &mut unused), None).1,
                (_, read, _) => at += read,
            }
        }
    }

    /// The cells of `record`, with their quotes but without padding.
    pub(super) fn cells_as_written<'a>(&self, record: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let record = if self.syntax.separator == b' ' { record.trim_ascii_end() } else { record };
        let word = self.syntax.vectors.and_then(|vectors| vectors.word_in(record));
        let mut rest = Some(&record[word.map_or(0, <[u8]>::len)..]);
        // A word may itself be a blank.
        let word = word.map(|w| if w.trim_ascii().is_empty() { w } else { w.trim_ascii() });
        word.into_iter().chain(std::iter::from_fn(move || {
            let bytes = rest?;
            let len = self.cell_len(bytes).unwrap_or(bytes.len());
            rest = bytes.get(len + self.syntax.separator_len()..);
            Some(bytes[..len].trim_ascii())
        }))
    }

    /// The cells of `record`, without padding or quotes.
    pub(super) fn cells<'a>(&self, record: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.cells_as_written(record)
            .map(|cell| self.unquoted(cell).map_or(cell, <[u8]>::trim_ascii))
    }

    fn unquoted<'a>(&self, cell: &'a [u8]) -> Option<&'a [u8]> {
        cell.strip_prefix(b"\"")?.strip_suffix(b"\"").filter(|_| self.syntax.has_quotes)
    }

    /// Exactly the text that a cell as written stands for.
    pub(super) fn text<'a>(&self, cell: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(inner) = self.unquoted(cell) else { return cell.into() };
        let mut is_escape = false;
        let is_kept = |&byte: &u8| {
            is_escape = byte == b'"' && !is_escape;
            !is_escape
        };
        inner.iter().copied().filter(is_kept).collect()
    }

    /// Each record of `bytes`, with the number of lines before it.
    pub(super) fn records<'a>(&self, bytes: &'a [u8]) -> Records<'_, 'a> {
        Records { splitter: self, rest: bytes, line: 0, has_open_quote: false }
    }

    /// The length of the whole records that `bytes` starts with, if there are any.
    pub(super) fn whole_records(&self, bytes: &[u8]) -> Option<usize> {
        // A final CR may be half of a CRLF.
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        let bytes = &bytes[..=memrchr2(b'\n', b'\r', bytes)?];
        let mut records = self.records(bytes);
        let open = memchr(b'"', bytes)
            .and_then(|_| records.by_ref().last())
            .filter(|_| records.has_open_quote);
        Some(bytes.len() - open.map_or(0, |(_, record)| record.len())).filter(|&len| len > 0)
    }
}

impl Vectors {
    /// All that comes before a line's numbers, or `None` if it has too few cells or too many.
    /// GloVe has words with spaces in them, such as ". . .".
    fn word_in(self, line: &[u8]) -> Option<&[u8]> {
        let is_blank = |byte: &u8| Syntax::BLANKS.parts_cells(*byte);
        let first = line.iter().position(is_blank)?;
        let rest = &line[first + 1..];
        let is_usual = first > 0 && memchr(b'\t', rest).is_none();
        if is_usual && memchr_iter(b' ', rest).count() + 1 == self.width {
            return Some(&line[..first]);
        }
        let end = (0..self.width).try_fold(line.len(), |end, _| {
            line[..end].trim_ascii_end().iter().rposition(is_blank)
        })?;
        let tail = line[..end].rsplit(is_blank).next().filter(|tail| tail.len() < end);
        let is_sure = self.is_declared || line[end] == b'\t';
        (is_sure || !tail.is_some_and(Notation::any_reads)).then(|| &line[..end])
    }
}

pub(super) struct Records<'s, 'a> {
    splitter: &'s Splitter,
    pub rest: &'a [u8],
    pub line: usize,
    /// Whether the last record ran to the end of the text, inside a quoted cell.
    pub has_open_quote: bool,
}

impl<'a> Iterator for Records<'_, 'a> {
    type Item = (usize, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let (bytes, line, mut at) =
            (Some(self.rest).filter(|rest| !rest.is_empty())?, self.line, 0);
        // Only a cell with a quote in it can hide the end of a line.
        let end = loop {
            let found = at + memchr3(b'\n', b'\r', b'"', &bytes[at..]).unwrap_or(bytes.len() - at);
            if bytes.get(found) != Some(&b'"') {
                break found;
            } else if !self.splitter.syntax.has_quotes || has_comment_mark(bytes) {
                break memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len());
            }
            let before =
                bytes[at..found].iter().rposition(|&byte| self.splitter.syntax.parts_cells(byte));
            let start = before.map_or(at, |before| at + before + 1);
            let len = self.splitter.cell_len(&bytes[start..]);
            (at, self.has_open_quote) = (len.map_or(bytes.len(), |len| start + len), len.is_none());
            self.line += memchr_iter(b'\n', &bytes[start..at]).count();
        };
        let ending = if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 };
        (self.rest, self.line) = (&bytes[bytes.len().min(end + ending)..], self.line + 1);
        Some((line, &bytes[..end]))
    }
}
