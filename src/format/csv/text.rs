//! The characters of a text file, in blocks of whole records.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Mutex;

use flate2::bufread::MultiGzDecoder;
use memchr::{memchr, memchr3, memrchr2};

use crate::format::Input;
use crate::os::{lock, threads};
use crate::{Error, Result};

const BLOCK_BYTES: usize = 512 << 10;
const MOST_RECORD_BYTES: usize = 16 << 20;
/// Wide files are sampled until this many lines have been seen.
const SAMPLE_LINES: usize = 20;

#[derive(Clone)]
pub(super) struct Text {
    pub input: Input,
    gzipped: bool,
}

impl Text {
    pub(super) fn new(input: Input) -> Result<Self> {
        Ok(Self { gzipped: input.head(2)? == [0x1f, 0x8b], input })
    }

    /// The number of bytes of text, or 0 if that is not known.
    pub(super) fn size_hint(&self) -> u64 {
        if self.gzipped { 0 } else { self.input.len() }
    }

    /// Unpacked, without a byte-order mark, and not in UTF-16.
    fn reader(&self) -> io::Result<Box<dyn Read + Send>> {
        let file = self.input.reader(0..self.input.len());
        let mut bytes: Box<dyn Read + Send> = match self.gzipped {
            true => Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, file))),
            false => Box::new(file),
        };
        let mut head = Vec::new();
        bytes.by_ref().take(3).read_to_end(&mut head)?;
        let (mark, unit): (_, Option<ReadUnit>) = match head[..] {
            [0xef, 0xbb, 0xbf] => (3, None),
            [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
            [0xfe, 0xff, ..] => (2, Some(u16::from_be_bytes)),
            _ => (0, None),
        };
        let rest = io::Cursor::new(head.split_off(mark)).chain(bytes);
        Ok(match unit {
            Some(unit) => Box::new(Utf16 { units: rest, unit, ready: io::Cursor::default() }),
            None => Box::new(rest),
        })
    }

    fn blocks(&self, start: usize) -> Result<Blocks> {
        let mut reader = self.reader().map_err(|error| self.input.failed(error))?;
        io::copy(&mut reader.by_ref().take(start as u64), &mut io::sink())
            .map_err(|error| self.input.failed(error))?;
        Ok(Blocks { reader, carried: Vec::new(), count: 0 })
    }

    /// The first records, and whether they are all that there is.
    pub(super) fn sample(&self) -> Result<(Vec<u8>, bool)> {
        let (mut blocks, mut sample, mut buffer) = (self.blocks(0)?, Vec::new(), Vec::new());
        loop {
            let Some(len) = blocks.next(&mut buffer).map_err(|e| self.input.failed(e))? else {
                return Ok((sample, true));
            };
            if sample.len() > MOST_RECORD_BYTES || records(&sample).nth(SAMPLE_LINES).is_some() {
                return Ok((sample, false));
            }
            sample.extend(&buffer[..len]);
        }
    }

    /// Reads in order from byte `start` and visits on every thread. Blocks are cut the same way
    /// each time, and of several errors the earliest in the file is the one returned.
    pub(super) fn for_each_block(
        &self,
        start: usize,
        visit: impl Fn(usize, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (blocks, failures) = (Mutex::new(self.blocks(start)?), Mutex::new(Vec::new()));
        let work = |buffer: &mut Vec<u8>| -> Result<bool, (usize, Error)> {
            let mut blocks = lock(&blocks);
            let index = blocks.count;
            let len = blocks.next(buffer).map_err(|error| (index, self.input.failed(error)))?;
            drop(blocks);
            let Some(len) = len else { return Ok(false) };
            visit(index, &buffer[..len]).map(|()| true).map_err(|error| (index, error))
        };
        threads::for_each(threads::count(), usize::MAX, |_| {
            let mut buffer = Vec::new();
            while lock(&failures).is_empty() {
                match work(&mut buffer) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(failure) => lock(&failures).push(failure),
                }
            }
        });
        let first = lock(&failures).drain(..).min_by_key(|(index, _)| *index);
        first.map_or(Ok(()), |(_, error)| Err(error))
    }
}

struct Blocks {
    reader: Box<dyn Read + Send>,
    /// The start of a record that the last block cut.
    carried: Vec<u8>,
    count: usize,
}

impl Blocks {
    /// Puts the next block at the start of `buffer`, and gives its length.
    fn next(&mut self, buffer: &mut Vec<u8>) -> io::Result<Option<usize>> {
        self.count += 1;
        let mut len = self.carried.len();
        buffer.resize(buffer.len().max(len), 0);
        buffer[..len].copy_from_slice(&self.carried);
        self.carried.clear();
        loop {
            let wanted = len + BLOCK_BYTES.max(len);
            buffer.resize(buffer.len().max(wanted), 0);
            while len < wanted {
                match self.reader.read(&mut buffer[len..wanted]) {
                    Ok(0) => return Ok((len > 0).then_some(len)),
                    Ok(count) => len += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            if let Some(end) = last_record_end(&buffer[..len]) {
                self.carried.extend(&buffer[end..len]);
                return Ok(Some(end));
            }
            if len >= MOST_RECORD_BYTES {
                return Err(io::Error::other(format!(
                    "a line is over the limit of {MOST_RECORD_BYTES} bytes, or a quote never closes"
                )));
            }
        }
    }
}

fn last_record_end(bytes: &[u8]) -> Option<usize> {
    // A final CR may be half of a CRLF.
    let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
    let bytes = &bytes[..=memrchr2(b'\n', b'\r', bytes)?];
    if memchr(b'"', bytes).is_none() {
        return Some(bytes.len());
    }
    let (mut all, mut end) = (records(bytes), None);
    while all.next().is_some() && !all.open_quote {
        end = Some(bytes.len() - all.rest.len());
    }
    end
}

/// Each record of `bytes`, with the number of lines before it.
pub(super) fn records(bytes: &[u8]) -> Records<'_> {
    Records { rest: bytes, line: 0, open_quote: false }
}

pub(super) struct Records<'a> {
    pub rest: &'a [u8],
    pub line: usize,
    open_quote: bool,
}

impl<'a> Iterator for Records<'a> {
    type Item = (usize, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let (bytes, line, mut at) = (self.rest, self.line, 0);
        if bytes.is_empty() {
            return None;
        }
        let end = loop {
            let Some(found) = memchr3(b'\n', b'\r', b'"', &bytes[at..]) else { break bytes.len() };
            at += found + 1;
            if bytes[at - 1] != b'"' {
                break at - 1;
            }
            // A quote within a word, as in 5" or O"Neil, opens nothing.
            if at == 1 || !bytes[at - 2].is_ascii_alphanumeric() {
                let Some(len) = memchr(b'"', &bytes[at..]) else {
                    self.open_quote = true;
                    break bytes.len();
                };
                self.line += memchr::memchr_iter(b'\n', &bytes[at..at + len]).count();
                at += len + 1;
            }
        };
        let ending = if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 };
        self.rest = &bytes[bytes.len().min(end + ending)..];
        self.line += 1;
        Some((line, &bytes[..end]))
    }
}

type ReadUnit = fn([u8; 2]) -> u16;

/// What spreadsheets call Unicode text, as UTF-8.
struct Utf16<R> {
    units: R,
    unit: ReadUnit,
    ready: io::Cursor<Vec<u8>>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            let mut bytes = Vec::new();
            self.units.by_ref().take(1 << 16).read_to_end(&mut bytes)?;
            let (units, []) = bytes.as_chunks() else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            let units: Vec<_> = units.iter().copied().map(self.unit).collect();
            self.ready = io::Cursor::new(String::from_utf16_lossy(&units).into_bytes());
        }
        self.ready.read(out)
    }
}
