//! The characters of a text file, in blocks of whole records.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Mutex;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::split::{Splitter, Syntax};
use crate::Result;
use crate::format::Input;
use crate::os::{lock, stop, threads};

const BLOCK_BYTES: usize = 512 << 10;
const MOST_RECORD_BYTES: usize = 16 << 20;
/// Wide files are sampled until this many lines have been seen.
pub(super) const FEWEST_SAMPLED_LINES: usize = 20;

pub(super) struct Blocks<'a> {
    input: &'a Input,
    reader: Box<dyn Read + Send>,
    splitter: Splitter,
    /// The start of a record that the last block cut.
    carried: Vec<u8>,
}

impl<'a> Blocks<'a> {
    /// The blocks from byte `start` of the text on. They are cut the same way each time.
    pub(super) fn new(input: &'a Input, start: usize, syntax: Syntax) -> Result<Self> {
        let bytes = input.unzipped();
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        io::copy(&mut text.by_ref().take(start as u64), &mut io::sink())
            .map_err(|e| input.failed(e))?;
        Ok(Self {
            input,
            reader: Box::new(text),
            splitter: Splitter::new(syntax),
            carried: Vec::new(),
        })
    }

    /// The first lines, some of them past the `skipped`, and whether they are all that there is.
    pub(super) fn sample(input: &'a Input, skipped: usize) -> Result<(Vec<u8>, bool)> {
        let (mut blocks, mut sample, mut block) =
            (Self::new(input, 0, Syntax::BLANKS)?, vec![], vec![]);
        while blocks.next(&mut block)? {
            let lines = blocks.splitter.records(&sample).skip(skipped);
            let has_enough = lines.take(FEWEST_SAMPLED_LINES).count() == FEWEST_SAMPLED_LINES;
            if has_enough || sample.len() > MOST_RECORD_BYTES {
                return Ok((sample, false));
            }
            sample.append(&mut block);
        }
        Ok((sample, true))
    }

    /// Puts the next block in `block`, and says whether there was one.
    pub(super) fn next(&mut self, block: &mut Vec<u8>) -> Result<bool> {
        stop::check()?;
        block.clear();
        block.append(&mut self.carried);
        while block.len() < MOST_RECORD_BYTES {
            let wanted = BLOCK_BYTES.max(block.len());
            let read = self.reader.by_ref().take(wanted as u64).read_to_end(block);
            if read.map_err(|error| self.input.failed(error))? < wanted {
                return Ok(!block.is_empty());
            } else if let Some(len) = self.splitter.whole_records(block) {
                self.carried = block.split_off(len);
                return Ok(true);
            }
        }
        Err(self.input.damaged(format!(
            "a line is over the limit of {MOST_RECORD_BYTES} bytes, or a quote never closes; \
             if quotes are plain characters here, set quotes to false"
        )))
    }

    /// Reads in order, and visits on every thread. Of several errors it gives the earliest.
    pub(super) fn map<T: Send>(
        self,
        visit: impl Fn(usize, &[u8], &Splitter) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (syntax, results) = (self.splitter.syntax, Mutex::new(BTreeMap::new()));
        let unread = Mutex::new(Some((self, 0)));
        threads::for_each(threads::count(), usize::MAX, |_| {
            let (mut block, splitter) = (Vec::new(), Splitter::new(syntax));
            let next = |block: &mut _| {
                let mut unread = lock(&unread);
                let (blocks, count) = unread.as_mut()?;
                *count += 1;
                Some((*count - 1, blocks.next(block))).filter(|read| !matches!(read.1, Ok(false)))
            };
            while let Some((index, read)) = next(&mut block) {
                let result = read.and_then(|_| visit(index, &block, &splitter));
                let result = result.inspect_err(|_| *lock(&unread) = None);
                lock(&results).insert(index, result);
            }
        });
        std::mem::take(&mut *lock(&results)).into_values().collect()
    }
}
