//! One record to one row.

use super::dialect::{Dialect, Role};
use super::fields::{Cell, Notation, quote, split};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Bool,
    Signed,
    Unsigned,
    Float,
}

pub(super) struct Parser {
    pub dialect: Dialect,
    pub mode: Mode,
    /// For each column of the file, its place in the row.
    slots: Vec<Option<usize>>,
}

impl Parser {
    /// Gives `None` if a column is picked twice.
    pub(super) fn new(dialect: Dialect, picked: &[usize]) -> Option<Self> {
        let mut slots = vec![None; dialect.columns.len()];
        let distinct = (0..).zip(picked).all(|(slot, &at)| slots[at].replace(slot).is_none());
        distinct.then_some(Self { dialect, mode: Mode::Float, slots })
    }

    /// Whether no picked cell is a float. Other faults are left for [`row`](Self::row) to name.
    pub(super) fn has_only_integers(&self, record: &[u8]) -> bool {
        let Dialect { separator, notation, .. } = self.dialect;
        let is_plain = |&byte: &u8| byte.is_ascii_digit() | (byte == separator) | (byte == b'-');
        // No early exit, so that it runs in vector registers.
        record.iter().fold(true, |all, byte| all & is_plain(byte))
            || split(record, separator).zip(&self.slots).all(|(cell, slot)| {
                slot.is_none() || !matches!(notation.read(cell), Cell::Float(_))
            })
    }

    /// The error goes on from "line N".
    pub(super) fn row(&self, record: &[u8], row: &mut [u8]) -> Result<(), String> {
        let done = match self.mode {
            Mode::Float if self.dialect.notation.decimal == b'.' => {
                self.quickly(record, row, |b| {
                    fast_float2::parse_partial(b).ok().map(|(v, len)| (f64::to_ne_bytes(v), len))
                })
            }
            Mode::Signed => self.quickly(record, row, short_integer),
            _ => None,
        };
        done.map_or_else(|| self.carefully(record, row), Ok)
    }

    /// Reads a record that has nothing but numbers and separators, in one pass.
    #[inline]
    fn quickly(
        &self,
        mut record: &[u8],
        row: &mut [u8],
        number: impl Fn(&[u8]) -> Option<([u8; 8], usize)>,
    ) -> Option<()> {
        let row = row.as_chunks_mut().0;
        for (index, slot) in self.slots.iter().enumerate() {
            if index > 0 {
                record = record.strip_prefix(&[self.dialect.separator])?;
            }
            let (value, len) = number(record)?;
            record = &record[len..];
            match slot {
                Some(slot) => row[*slot] = value,
                None if self.dialect.columns[index].role == Role::Margin => return None,
                None => {}
            }
        }
        record.is_empty().then_some(())
    }

    fn carefully(&self, record: &[u8], row: &mut [u8]) -> Result<(), String> {
        let Dialect { separator, columns, .. } = &self.dialect;
        let (mut count, mut fault) = (0, None);
        for (index, cell) in split(record, *separator).enumerate() {
            let in_use = columns.get(index).is_some_and(|column| column.role != Role::Margin);
            if in_use || !cell.is_empty() {
                count = index + 1;
            }
            let outcome = match self.slots.get(index) {
                Some(&Some(slot)) => self.store(cell, slot, row),
                Some(None) if !in_use && !cell.is_empty() => {
                    Err(format!("{} is in a column that was empty until here", quote(cell)))
                }
                _ => Ok(()),
            };
            if let Err(cause) = outcome {
                fault.get_or_insert_with(|| format!(", column {:?}: {cause}", columns[index].name));
            }
        }
        let width =
            columns.iter().rposition(|column| column.role != Role::Margin).map_or(0, |at| at + 1);
        if count < width || count > columns.len() {
            let hint =
                if *separator == b',' { "; if its commas are decimal, set decimal" } else { "" };
            return Err(format!(": ragged: {count} cell(s), where other rows have {width}{hint}"));
        }
        fault.map_or(Ok(()), Err)
    }

    fn store(&self, cell: &[u8], slot: usize, row: &mut [u8]) -> Result<(), String> {
        let refuse = |cause: &str| format!("{} {cause}", quote(cell));
        let integer = match (self.dialect.notation.read(cell), self.mode) {
            (Cell::Missing, _) => {
                return Err(refuse("is a missing value; fill it, with nan if need be"));
            }
            (Cell::Text, _) if Notation::any_reads(cell) => {
                return Err(refuse("has another decimal mark than expected; set decimal"));
            }
            (Cell::Text, _) => return Err(refuse("is not a number")),
            (Cell::Float(value), Mode::Float) => {
                row.as_chunks_mut().0[slot] = value.to_ne_bytes();
                return Ok(());
            }
            // Past 2^53, the float may not be the integer that was written.
            (Cell::Float(value), _) if value.fract() == 0.0 && value.abs() < 2f64.powi(53) => {
                value as i128
            }
            (Cell::Float(_), _) => return Err(refuse("is not an exact integer")),
            (Cell::Integer(value), _) => value,
            (Cell::Bool(value), _) => value.into(),
        };
        let bytes = match self.mode {
            Mode::Bool if matches!(integer, 0 | 1) => {
                row[slot] = integer as u8;
                return Ok(());
            }
            Mode::Bool => None,
            Mode::Signed => i64::try_from(integer).ok().map(i64::to_ne_bytes),
            Mode::Unsigned => u64::try_from(integer).ok().map(u64::to_ne_bytes),
            Mode::Float if integer == 0 && cell.starts_with(b"-") => Some((-0f64).to_ne_bytes()),
            Mode::Float => Some((integer as f64).to_ne_bytes()),
        };
        row.as_chunks_mut().0[slot] =
            bytes.ok_or_else(|| refuse("is out of range; give a dtype that holds it"))?;
        Ok(())
    }
}

/// An integer of up to 18 digits, which cannot overflow, and its length.
#[inline]
fn short_integer(bytes: &[u8]) -> Option<([u8; 8], usize)> {
    let sign = usize::from(bytes.first() == Some(&b'-'));
    let digits = bytes[sign..].iter().take(18).take_while(|byte| byte.is_ascii_digit());
    let (value, len) =
        digits.fold((0, 0), |(sum, len), byte| (sum * 10 + i64::from(byte - b'0'), len + 1));
    (len > 0).then(|| ((if sign == 1 { -value } else { value }).to_ne_bytes(), sign + len))
}
