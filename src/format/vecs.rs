//! The binary vector files of nearest-neighbour benchmarks, which only their names identify.
//!
//! A .fbin file starts with its counts of rows and columns. A .fvecs file repeats the count of
//! columns before each row. All counts are little-endian and 32 bits wide.

use super::{BATCH_BYTES, Container, Decode, Input, ReadOptions, Sink, Source};
use super::{expect_no_key, for_each_part};
use crate::memory::fallible;
use crate::{DType, Layout, Result};

const COUNT_BYTES: usize = 4;

const ENDINGS: [(&str, DType); 8] = [
    ("fvecs", DType::F32),
    ("ivecs", DType::I32),
    ("bvecs", DType::U8),
    ("fbin", DType::F32),
    ("f16bin", DType::F16),
    ("ibin", DType::I32),
    ("u8bin", DType::U8),
    ("i8bin", DType::I8),
];

#[derive(Clone)]
pub(super) struct Vectors {
    input: Input,
    ending: &'static str,
    layout: Layout,
}

impl Vectors {
    /// Gives `None` for a file of another name, or one that the caller's shape describes as raw.
    pub(super) fn open(input: &Input, options: &ReadOptions) -> Option<Result<Self>> {
        let &(ending, dtype) = ENDINGS.iter().find(|kind| input.has_extension(&[kind.0]))?;
        let found = Self::measure(input, ending, dtype);
        let has_width = |vectors: &Self, shape: &[i64]| {
            shape.last() == Some(&(vectors.layout.row_elements() as i64))
        };
        match (&found, &options.shape) {
            (Ok(vectors), Some(shape)) if has_width(vectors, shape) => Some(found),
            (_, Some(_)) => None,
            (_, None) => Some(found),
        }
    }

    fn measure(input: &Input, ending: &'static str, dtype: DType) -> Result<Self> {
        let count = |at: usize| -> Result<usize> {
            let mut bytes = [0; COUNT_BYTES];
            input.read_at((at * COUNT_BYTES) as u64, &mut bytes)?;
            Ok(u32::from_le_bytes(bytes) as usize)
        };
        let len = input.len() as usize;
        let (rows, width, counts) = if ending.ends_with("vecs") {
            let rows = len.div_ceil(COUNT_BYTES + count(0)? * dtype.size());
            (rows, count(0)?, rows)
        } else {
            (count(0)?, count(1)?, 2)
        };
        if width == 0 {
            return Err(
                input.damaged(format!("damaged, or not .{ending}: its rows have no values"))
            );
        }
        let layout = Layout::new(&[rows, width], dtype).map_err(|error| input.damaged(error))?;
        match layout.nbytes() + counts * COUNT_BYTES {
            // A file of true neighbours has their distances after their ids.
            needed if needed == len || ending == "ibin" && needed + layout.nbytes() == len => {
                Ok(Self { input: input.clone(), ending, layout })
            }
            needed => Err(input.damaged(format!(
                "truncated, or not .{ending}: {rows} rows of {width} {dtype} take {needed} bytes, \
                 but there are {len}"
            ))),
        }
    }
}

impl Container for Vectors {
    fn format(&self) -> &'static str {
        self.ending
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let (input, layout) = (&self.input, self.layout.clone());
        expect_no_key(input, options)?;
        if self.ending.ends_with("vecs") {
            let reason = "each row starts with its length";
            return Ok(Source::encoded(input.path(), layout, reason, self.clone()));
        }
        Source::plain(input, 2 * COUNT_BYTES as u64, layout)
    }
}

impl Decode for Vectors {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let (rows, row_bytes) = (self.layout.rows(), self.layout.row_bytes());
        let (width, stride) = (self.layout.row_elements() as u32, COUNT_BYTES + row_bytes);
        let step = (BATCH_BYTES / stride).max(1);
        for_each_part(rows.div_ceil(step), |part| {
            let (first, count) = (part * step, step.min(rows - part * step));
            let mut saved = fallible::zeroed(count * stride)?;
            self.input.read_at((first * stride) as u64, &mut saved)?;
            sink.fill(first * row_bytes, count * row_bytes, &mut |out| {
                for (row, (saved, out)) in
                    (first..).zip(saved.chunks(stride).zip(out.chunks_mut(row_bytes)))
                {
                    if !saved.starts_with(&width.to_le_bytes()) {
                        let reason = format!("ragged: row {row} does not have {width} values");
                        return Err(self.input.damaged(reason));
                    }
                    out.copy_from_slice(&saved[COUNT_BYTES..]);
                }
                Ok(())
            })
        })
    }
}
