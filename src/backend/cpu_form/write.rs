//! Writing, adding and steps, in stages of which only the last changes rows, and that cannot fail.

use smallvec::SmallVec;

use super::HostOperands;
use crate::Result;
use crate::backend::bags::{BagLayout, HostBags};
use crate::backend::cpu::{self, FloatRows, HostRows, PreparedStep};
use crate::backend::interface::{Number, Update};
use crate::backend::rule::Rule;
use crate::backend::work::Work;
use crate::memory::{Pooled, fallible};
use crate::tensor::{DType, Float};

/// A write to one table whose ids have all been resolved.
pub(crate) struct HostWrite<'a> {
    work: Work,
    /// The table, and then its state.
    tables: SmallVec<[HostRows; 3]>,
    table_rows: usize,
    /// The row that each id names, or `NO_ROW`.
    rows: Vec<u64>,
    /// `None` if each id has an input row of its own.
    bags: Option<HostBags<'a>>,
    values: HostRows,
    value_dtype: DType,
    /// Holds the values of a joined write.
    _copy: Option<Pooled>,
}

// SAFETY: its addresses are of memory that `new` was promised for its life, on any thread.
unsafe impl Send for HostWrite<'_> {}
// SAFETY: as above. Only a `PreparedWrite` writes, and `submit` makes one.
unsafe impl Sync for HostWrite<'_> {}

impl<'a> HostWrite<'a> {
    /// # Safety
    /// For as long as the result lives, `tables` are under a writer's guard, and the input rows are
    /// readable and lie outside them. All have the sizes that `work` implies for these ids.
    pub(crate) unsafe fn new(
        work: &Work,
        operands: &HostOperands<'a>,
        tables: SmallVec<[HostRows; 3]>,
    ) -> Result<Self> {
        let given = operands.inputs.rows.expect("a write has input rows");
        let is_pooled = |bags: &&BagLayout| {
            bags.even_length != Some(1) || !bags.is_all() || operands.inputs.weights.is_some()
        };
        let bags = work.bags().filter(is_pooled).map(|bags| operands.bags(bags)).transpose()?;
        let ids = bags.as_ref().map_or(operands.ids, |bags| bags.ids);
        let row_bytes = match work {
            Work::Step(_, float, _) => tables[0].row_bytes / float.size() * given.dtype.size(),
            _ => tables[0].row_bytes,
        };
        Ok(Self {
            work: *work,
            table_rows: ids.table_rows(),
            rows: ids.rows_at(0..ids.len())?,
            bags,
            values: HostRows { start: given.start, row_bytes, row_stride: given.row_stride },
            value_dtype: given.dtype,
            tables,
            _copy: None,
        })
    }

    /// One step from several with the same tables and rule, so that a row's gradients are all summed.
    pub(crate) fn joined(mut steps: Vec<Self>) -> Result<Self> {
        let row_bytes = steps[0].values.row_bytes;
        let copy = Pooled::take(steps.iter().map(Self::value_rows).sum::<usize>() * row_bytes)?;
        let sources = steps.iter().flat_map(|step| {
            let HostRows { start, row_stride, .. } = step.values;
            (0..step.value_rows()).map(move |row| start.wrapping_add(row * row_stride))
        });
        for (row, source) in sources.enumerate() {
            // SAFETY: `new` was promised each source, and the copy is new and has a row for each.
            unsafe {
                copy.start().add(row * row_bytes).copy_from_nonoverlapping(source, row_bytes)
            };
        }
        let mut joined = steps.remove(0);
        for Self { rows, bags, .. } in steps {
            fallible::reserve(&mut joined.rows, rows.len())?;
            joined.rows.extend(rows);
            joined.bags.as_mut().zip(bags).map_or(Ok(()), |(all, more)| all.append(more))?;
        }
        let values = HostRows { start: copy.start(), row_bytes, row_stride: row_bytes };
        Ok(Self { values, _copy: Some(copy), ..joined })
    }

    fn value_rows(&self) -> usize {
        self.bags.as_ref().map_or(self.rows.len(), |bags| bags.offsets.bags())
    }

    pub(crate) fn rows(&self) -> &[u64] {
        &self.rows
    }

    /// Does all that can still fail, and changes nothing.
    pub(crate) fn prepare(&self) -> Result<PreparedWrite<'_>> {
        match self.work {
            _ if self.rows.is_empty() => Ok(PreparedWrite::Nothing),
            Work::Step(rule, float, bags) => self.step(rule, float, bags.padding_row),
            // A step sums an id's repeats in `f32`, where adding them one by one would round each time.
            Work::Write(Update::Add(Number::Float(float @ (Float::F16 | Float::BF16)))) => {
                self.step(Rule::ADD, float, None)
            }
            Work::Write(update) => Ok(PreparedWrite::Scatter(self, update)),
            Work::Gather(_) | Work::Pool(..) => unreachable!("a read has no input rows"),
        }
    }

    fn step(
        &self,
        rule: Rule,
        float: Float,
        padding_row: Option<u64>,
    ) -> Result<PreparedWrite<'_>> {
        let gradient_float = Float::of(self.value_dtype).expect("checked to be floats");
        let step = cpu::Step {
            rule,
            table: FloatRows { rows: self.tables[0], float },
            table_rows: self.table_rows,
            state: &self.tables[1..],
            rows: &self.rows,
            padding_row,
            bags: self.bags.as_ref(),
            gradients: FloatRows { rows: self.values, float: gradient_float },
        };
        // SAFETY: `new` was promised the guard. `rows` are the tables', and the gradients have a row
        // for each bag, outside them.
        unsafe { step.prepare() }.map(PreparedWrite::Step)
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost a small step an allocation")]
pub(crate) enum PreparedWrite<'a> {
    Nothing,
    Scatter(&'a HostWrite<'a>, Update),
    Step(PreparedStep<'a>),
}

impl PreparedWrite<'_> {
    pub(crate) fn apply(self) {
        match self {
            Self::Nothing => {}
            // SAFETY: the rows are the table's, which `HostWrite::new` was promised is under a
            // writer's guard. The values have a row for each, and lie outside it.
            Self::Scatter(write, update) => unsafe {
                cpu::scatter(write.tables[0], &write.rows, write.values, update);
            },
            Self::Step(step) => step.apply(),
        }
    }
}
