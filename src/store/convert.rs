//! Changing a source's element type as it is read. A value that does not fit is an error.

use crate::format::{Decode, Sink, Source, Writer};
use crate::tensor::number::{Number, complex_part, convert};
use crate::{DType, Layout, Result};

/// The values whose whole numbers must not be rounded, since they name or count things.
pub(super) enum Exact {
    None,
    All,
    Columns(Vec<bool>),
}

/// `source` with its values converted as they are read.
pub(crate) fn converted(source: Source, to: DType) -> Result<Source> {
    converted_keeping(source, to, Exact::None)
}

pub(super) fn converted_keeping(source: Source, to: DType, exact: Exact) -> Result<Source> {
    source.refuse_quantized("converted on import")?;
    let from = source.layout.dtype();
    if from == to {
        return Ok(source);
    }
    if complex_part(from).is_some() && complex_part(to).is_none() {
        return Err(source.damaged(format!("{from} values do not fit {to}")));
    }
    let (path, layout) = (source.path.clone(), Layout::new(source.layout.shape(), to)?);
    let reason = source.as_plain().err().unwrap_or("its type is converted");
    let (columns, stamps) = (source.columns.clone(), source.stamps.clone());
    let details = source.details.clone();
    Ok(Source {
        columns,
        stamps,
        details,
        ..Source::encoded(&path, layout, reason, Converted { source, to, exact })
    })
}

struct Converted {
    source: Source,
    to: DType,
    exact: Exact,
}

impl Decode for Converted {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        self.source.decode(&Converting { table: self, sink })
    }
}

struct Converting<'a> {
    table: &'a Converted,
    sink: &'a dyn Sink,
}

impl Sink for Converting<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.fill_through_buffer(at, len, write)
    }

    fn put(&self, at: usize, values: &[u8]) -> Result<()> {
        let Converted { source, to: wanted, exact } = self.table;
        let own = source.layout.dtype();
        let (from, to) = complex_part(own).zip(complex_part(*wanted)).unwrap_or((own, *wanted));
        let scale = |bytes| bytes / from.size() * to.size();
        let value =
            |index: usize| Number::read(from, &values[index * from.size()..][..from.size()]);
        let place = |index: usize| {
            let (at, row_bytes) = (at + index * from.size(), source.layout.row_bytes());
            (at / row_bytes, at % row_bytes / own.size())
        };
        let refuse = |index: usize, cause: String| {
            let (row, column) = place(index);
            source.damaged(format!("row {row}, column {column}: {} {cause}", value(index)))
        };
        self.sink.fill(scale(at), scale(values.len()), &mut |out| {
            convert(from, values, to, out)
                .map_err(|index| refuse(index, format!("does not fit {wanted}")))?;
            let is_kept = |index: usize| match exact {
                Exact::Columns(columns) => columns[place(index).1],
                _ => true,
            };
            if matches!(exact, Exact::None) || to.is_integer() {
                return Ok(());
            }
            let real = complex_part(to).unwrap_or(to);
            let stored = out.chunks_exact(to.size()).map(|out| Number::read(real, &out[..real.size()]));
            let mut stored = stored.enumerate();
            match stored.find(|&(index, stored)| is_rounded(value(index), stored) && is_kept(index)) {
                Some((index, stored)) => Err(refuse(
                    index,
                    format!("would become {stored} as {wanted}; integers, ids and labels are never rounded"),
                )),
                None => Ok(()),
            }
        })
    }
}

/// Whether `value` is a whole number, and `stored` another.
fn is_rounded(value: Number, stored: Number) -> bool {
    match value {
        Number::Integer(value) => stored.float() as i128 != value,
        Number::Float(value) => value.fract() == 0.0 && stored.float() != value,
    }
}
