//! One record to one row.

use std::sync::Arc;

use super::columns::Role;
use super::dialect::Dialect;
use super::fields::{Cell, Notation, not_a_number, quote};
use super::split::Splitter;
use crate::DType;
use crate::tensor::number::Number;

/// Below these, the type holds every integer.
const EXACT_IN_F64: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
const EXACT_IN_F32: f64 = (1u64 << f32::MANTISSA_DIGITS) as f64;

pub(super) struct Parser {
    pub dialect: Arc<Dialect>,
    /// Bool, a 64-bit integer or a float.
    pub dtype: DType,
    pub fill: Option<Number>,
    /// For each column of the file, its place in the row.
    pub slots: Vec<Option<usize>>,
}

impl Parser {
    /// Whether no picked cell is a float. Other faults are left for [`row`](Self::row) to name.
    pub(super) fn has_only_integers(&self, record: &[u8], splitter: &Splitter) -> bool {
        let Dialect { syntax, notation, .. } = *self.dialect;
        let is_plain =
            |&byte: &u8| byte.is_ascii_digit() | (byte == syntax.separator) | (byte == b'-');
        let fills_floats = matches!(self.fill, Some(Number::Float(_)));
        let is_float =
            |cell| matches!(cell, Cell::Float(_)) || cell == Cell::Missing && fills_floats;
        (match fills_floats {
            true => self.quickly(record, splitter, short_integer, |_, _| ()).is_some(),
            // No early exit, so that it runs in vector registers.
            false => record.iter().fold(true, |all, byte| all & is_plain(byte)),
        }) || splitter
            .cells(record)
            .zip(&self.slots)
            .all(|(cell, slot)| slot.is_none() || !is_float(notation.read(cell)))
    }

    /// Parses one record into a row. The error is the rest of a message that starts "line N".
    pub(super) fn row(
        &self,
        record: &[u8],
        splitter: &Splitter,
        row: &mut [u8],
    ) -> Result<(), String> {
        fn set<T: bytemuck::Pod>(row: &mut [u8]) -> impl FnMut(usize, T) {
            |slot, value| {
                row[slot * size_of::<T>()..][..size_of::<T>()]
                    .copy_from_slice(bytemuck::bytes_of(&value))
            }
        }
        // A larger number may be an integer that the type would round.
        let below = |limit: f64, bytes: &[u8]| {
            let number = fast_float2::parse_partial::<f64, _>(bytes).ok();
            number.filter(|(value, _)| value.abs() < limit || value.is_nan())
        };
        let double = |bytes: &[u8]| below(EXACT_IN_F64, bytes);
        let single = |bytes: &[u8]| below(EXACT_IN_F32, bytes).map(|(v, len)| (v as f32, len));
        let done = match (self.dtype, self.dialect.notation.decimal) {
            (DType::F64, b'.') => self.quickly(record, splitter, double, set(row)),
            (DType::F32, b'.') => self.quickly(record, splitter, single, set(row)),
            (DType::I64, _) => self.quickly(record, splitter, short_integer, set(row)),
            _ => None,
        };
        done.map_or_else(|| self.carefully(record, splitter, row), Ok)
    }

    /// Reads a record of bare numbers in one pass, past the cells of other columns.
    #[inline]
    fn quickly<T>(
        &self,
        mut record: &[u8],
        splitter: &Splitter,
        number: impl Fn(&[u8]) -> Option<(T, usize)>,
        mut set: impl FnMut(usize, T),
    ) -> Option<()> {
        let Dialect { syntax, columns, .. } = &*self.dialect;
        for (index, slot) in self.slots.iter().enumerate() {
            if index > 0 {
                record = record.split_first().filter(|parts| syntax.parts_cells(*parts.0))?.1;
                if syntax.is_doubled {
                    record = record.strip_prefix(&[syntax.separator])?;
                }
            }
            let len = match slot {
                Some(slot) => number(record).map(|(value, len)| (set(*slot, value), len).1)?,
                None if columns[index].role == Role::Margin => return None,
                None if record.starts_with(b"\"") => splitter.cell_len(record)?,
                None => {
                    let len =
                        record.iter().take_while(|&&b| !syntax.parts_cells(b) && b != b'"').count();
                    Some(len).filter(|&len| len > 0)?
                }
            };
            record = &record[len..];
        }
        record.iter().all(|&byte| byte == b' ').then_some(())
    }

    fn carefully(&self, record: &[u8], splitter: &Splitter, row: &mut [u8]) -> Result<(), String> {
        let columns = &self.dialect.columns;
        let (mut count, mut fault, size) = (0, None, self.dtype.size());
        for (index, cell) in splitter.cells(record).enumerate() {
            let in_use = columns.get(index).is_some_and(|column| column.role != Role::Margin);
            if in_use || !cell.is_empty() {
                count = index + 1;
            }
            let outcome = match self.slots.get(index) {
                Some(&Some(slot)) => self.store(cell, &mut row[slot * size..][..size]),
                Some(None) if !in_use && !cell.is_empty() => {
                    Err("is in a column that was empty until here")
                }
                _ => Ok(()),
            };
            if let Err(cause) = outcome {
                fault.get_or_insert_with(|| {
                    format!(", column {:?}: {} {cause}", columns[index].name, quote(cell))
                });
            }
        }
        if count < self.dialect.width() || count > columns.len() {
            return Err(self.dialect.ragged(record, count));
        }
        fault.map_or(Ok(()), Err)
    }

    /// Parses one cell into `out`. The error is the rest of a message that starts with the cell's
    /// text.
    fn store(&self, cell: &[u8], out: &mut [u8]) -> Result<(), &'static str> {
        let is_float = matches!(self.dtype, DType::F32 | DType::F64);
        let value = match self.dialect.notation.read(cell) {
            Cell::Missing => {
                let fill =
                    self.fill.ok_or("is a missing value; set fill= to give it one, such as nan")?;
                return fill
                    .write(self.dtype, out)
                    .ok_or("is a missing value, and the dtype does not hold fill=");
            }
            Cell::Text if Notation::any_reads(cell) => {
                return Err("has another decimal mark than expected; set decimal");
            }
            Cell::Text => return Err(not_a_number(cell)),
            Cell::Float(value) if value.is_infinite() && cell.iter().any(u8::is_ascii_digit) => {
                return Err("is too large for any type");
            }
            Cell::Float(value)
                if is_float || value.fract() == 0.0 && value.abs() < EXACT_IN_F64 =>
            {
                Number::Float(value)
            }
            Cell::Float(_) => return Err("is not an exact integer"),
            Cell::Integer(value) if self.dtype == DType::F32 && value as f32 as i128 != value => {
                return Err("is not exact in float32; set dtype to float64");
            }
            Cell::Integer(value) if is_float && value as f64 as i128 != value => {
                return Err("is not exact in float64; give a key to read it alone, as integers");
            }
            Cell::Integer(0) if cell.starts_with(b"-") => Number::Float(-0.0),
            Cell::Integer(value) => Number::Integer(value),
            Cell::Bool(value) => Number::Integer(value.into()),
        };
        value.write(self.dtype, out).ok_or("is out of range; give a dtype that holds it")
    }
}

/// An integer of up to 18 digits, which cannot overflow, and its length.
#[inline]
fn short_integer(bytes: &[u8]) -> Option<(i64, usize)> {
    let sign = usize::from(bytes.first() == Some(&b'-'));
    let digits = bytes[sign..].iter().take(18).take_while(|byte| byte.is_ascii_digit());
    let (value, len) =
        digits.fold((0, 0), |(sum, len), byte| (sum * 10 + i64::from(byte - b'0'), len + 1));
    (len > 0).then_some((if sign == 1 { -value } else { value }, sign + len))
}
