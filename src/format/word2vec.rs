//! word2vec's binary files, plain or gzipped: a line of counts, and then for each row a word, a
//! space and little-endian float32.

use std::io::{self, BufRead, BufReader, Read};

use super::{BATCH_BYTES, Container, Decode, IdValues, Ids, Input, ReadOptions, Sink, Source};
use super::{BEST_RATIO, expect_no_key, word_as_text};
use crate::memory::fallible;
use crate::os::stop;
use crate::{DType, Layout, Result, TextIds};

const MOST_WORD_BYTES: u64 = 1 << 16;

#[derive(Clone)]
pub(super) struct Word2Vec {
    input: Input,
    /// The length of the line of counts.
    start: u64,
    shape: [usize; 2],
}

/// The counts that `head` starts with, and the rest of it.
pub(super) fn counts(head: &[u8]) -> Option<([usize; 2], &[u8])> {
    let (line, rest) = head.split_at(head.iter().position(|&byte| byte == b'\n')? + 1);
    let (rows, width) = str::from_utf8(line).ok()?.trim_ascii_end().split_once(' ')?;
    Some(([rows.parse().ok()?, width.parse().ok()?], rest))
}

impl Word2Vec {
    /// `None` unless counts are followed by numbers that are not written out.
    pub(super) fn open(input: &Input, head_bytes: usize) -> Option<Self> {
        let mut head = Vec::new();
        input.unzipped().take(head_bytes as u64).read_to_end(&mut head).ok()?;
        let (shape @ [_, (1..)], rest) = counts(&head)? else { return None };
        // A word in a file of text may hold any byte.
        let numbers = &rest[rest.iter().position(|&byte| byte == b' ')?..];
        let line = numbers.split(|&byte| byte == b'\n').next()?;
        let is_written = line.iter().all(|byte| b" \t\r0123456789+-.eE".contains(byte))
            && line.iter().any(u8::is_ascii_digit);
        let is_binary = !is_written && !super::recognise::is_text(numbers);
        is_binary.then(|| Self {
            input: input.clone(),
            start: (head.len() - rest.len()) as u64,
            shape,
        })
    }

    fn reader(&self) -> Result<impl BufRead> {
        let mut reader = BufReader::with_capacity(1 << 16, self.input.unzipped());
        self.skip(&mut reader, self.start).map(|()| reader)
    }

    fn skip(&self, reader: &mut impl BufRead, len: u64) -> Result<()> {
        let skipped = io::copy(&mut reader.take(len), &mut io::sink());
        skipped.map(drop).map_err(|error| self.input.failed(error))
    }

    /// Most writers end each row with a newline, which is no part of the next word.
    fn word<'a>(&self, reader: &mut impl BufRead, word: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        word.clear();
        reader.take(MOST_WORD_BYTES).read_until(b' ', word).map_err(|e| self.input.failed(e))?;
        let word = word.strip_suffix(b" ").ok_or_else(|| self.miscounted())?;
        Ok(word.strip_prefix(b"\n").unwrap_or(word))
    }

    fn words(&self) -> Result<IdValues> {
        let (mut reader, mut word, mut words) = (self.reader()?, Vec::new(), TextIds::new());
        let mut row = fallible::zeroed(self.shape[1] * size_of::<f32>())?;
        for _ in 0..self.shape[0] {
            stop::check()?;
            words.push(&word_as_text(self.word(&mut reader, &mut word)?))?;
            reader.read_exact(&mut row).map_err(|error| self.input.failed(error))?;
        }
        Ok(IdValues::Words(words))
    }

    fn miscounted(&self) -> crate::Error {
        let [rows, width] = self.shape;
        self.input.damaged(format!(
            "truncated or damaged: it does not hold the {rows} vectors of {width} that it counts"
        ))
    }
}

impl Container for Word2Vec {
    fn format(&self) -> &'static str {
        "word2vec"
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let input = &self.input;
        expect_no_key(input, options)?;
        let room = input.len().saturating_mul(if input.is_gzipped() { BEST_RATIO } else { 1 });
        let layout = Layout::new(&self.shape, DType::F32).ok();
        let layout = layout.filter(|layout| layout.nbytes().max(layout.row_bytes()) as u64 <= room);
        let layout = layout.ok_or_else(|| self.miscounted())?;
        let reason = "each row starts with its word";
        let (mut source, file) =
            (Source::encoded(input.path(), layout, reason, self.clone()), self.clone());
        source.details.ids = Some(Ids::new(move || file.words()));
        Ok(source)
    }
}

impl Decode for Word2Vec {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let (rows, row_bytes) = (self.shape[0], self.shape[1] * size_of::<f32>());
        let (mut reader, mut word, step) =
            (self.reader()?, Vec::new(), BATCH_BYTES.div_ceil(row_bytes));
        for first in (0..rows).step_by(step) {
            sink.fill(first * row_bytes, step.min(rows - first) * row_bytes, &mut |out| {
                out.chunks_mut(row_bytes).try_for_each(|row| {
                    self.word(&mut reader, &mut word)?;
                    reader.read_exact(row).map_err(|error| self.input.failed(error))
                })
            })?;
        }
        word.clear();
        reader.take(MOST_WORD_BYTES).read_to_end(&mut word).map_err(|e| self.input.failed(e))?;
        if word.trim_ascii().is_empty() { Ok(()) } else { Err(self.miscounted()) }
    }
}
