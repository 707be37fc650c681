//! The tables that have a row for each id: the rows themselves, and each optimiser's state.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use crate::backend::cpu::InstructionSet;
use crate::memory::Growing;
use crate::memory::access::{self, Access, Guard};
use crate::os::limits::MemoryLimits;
use crate::os::threads;
use crate::table::UnifiedTensor;
use crate::tensor::{DType, HostTensor, Layout};
use crate::{Array, Result};

/// Floats that one thread fills at a time.
const TASK: usize = 1 << 16;
/// A small table grows by at least this many bytes, since each growth maps and pins it anew.
const LEAST_GROWTH: usize = 1 << 16;

/// A table of `float32` that can grow.
pub(super) struct Column {
    memory: Growing,
    pub table: UnifiedTensor,
    /// The initial value of each element, for an optimiser's state.
    pub first_value: f32,
}

impl Column {
    fn over(memory: Growing, layout: Layout, first_value: f32) -> Self {
        Self {
            table: HostTensor::whole(memory.buffer().clone(), layout).into(),
            memory,
            first_value,
        }
    }

    fn new(rows: usize, row_shape: &[usize], first_value: f32) -> Result<Self> {
        let layout = layout_of(rows, row_shape)?;
        Ok(Self::over(Growing::new(layout.nbytes())?, layout, first_value))
    }

    fn longer(&self, rows: usize) -> Result<Self> {
        let layout = layout_of(rows, self.row_shape())?;
        Ok(Self::over(self.memory.longer(layout.nbytes())?, layout, self.first_value))
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        self.table.layout().row_shape()
    }

    fn row_bytes(&self) -> usize {
        self.table.layout().row_bytes()
    }

    pub(super) fn read(&self, rows: &[usize]) -> Result<Array> {
        self.table.gather(bytemuck::cast_slice::<_, u64>(rows))
    }

    /// Has `fill` write each of `rows`, given its place among them, on every thread.
    ///
    /// # Safety
    /// The rows must be distinct, and nothing else may be using them.
    pub(super) unsafe fn fill(&self, rows: &[usize], fill: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, instructions) = (self.table.layout().row_elements(), InstructionSet::best());
        let at_once = TASK.div_ceil(width);
        threads::for_each(rows.len().div_ceil(at_once), usize::MAX, |task| {
            let start = self.memory.buffer().start().cast::<f32>();
            let own = rows.iter().enumerate().skip(task * at_once).take(at_once);
            instructions.enable(
                #[inline(always)]
                || {
                    for (place, &row) in own {
                        assert!(row < self.table.len());
                        // SAFETY: the row lies in the table, whose start is aligned to a page. The
                        // caller vouches that nothing else uses it, and one task alone has it.
                        fill(place, unsafe {
                            std::slice::from_raw_parts_mut(start.add(row * width), width)
                        });
                    }
                },
            );
        });
    }

    /// Resets rows of an optimiser's state to their initial value.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub(super) unsafe fn reset(&self, rows: &[usize]) {
        // SAFETY: `reset` requires of its caller what `fill` does.
        unsafe { self.fill(rows, |_, row| row.fill(self.first_value)) }
    }
}

fn layout_of(rows: usize, row_shape: &[usize]) -> Result<Layout> {
    Layout::new(&[&[rows], row_shape].concat(), DType::F32)
}

/// All of a table's columns. They have the same number of rows.
pub(super) struct Columns {
    pub rows: Column,
    /// By the optimiser's number.
    pub state: BTreeMap<u64, Vec<Column>>,
}

impl Columns {
    pub(super) fn new(dim: usize) -> Result<Self> {
        Ok(Self { rows: Column::new(1, &[dim], 0.0)?, state: BTreeMap::new() })
    }

    fn all(&self) -> impl Iterator<Item = &Column> {
        [&self.rows].into_iter().chain(self.state.values().flatten())
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Column> {
        [&mut self.rows].into_iter().chain(self.state.values_mut().flatten())
    }

    /// Summed over all columns.
    pub(super) fn row_bytes(&self) -> usize {
        self.all().map(Column::row_bytes).sum()
    }

    /// Makes the first `rows` rows of each column usable. After an error their contents are
    /// unchanged.
    pub(super) fn make_room(&mut self, rows: usize) -> Result<()> {
        let (capacity, row_bytes) = (self.rows.table.len(), self.row_bytes());
        if rows > capacity {
            // The spare rows take no memory until they are used, or until a GPU pins them.
            let ample = rows.max(capacity + (capacity / 4).max(LEAST_GROWTH / row_bytes));
            let limits = MemoryLimits::now();
            let fitting = |rows: usize| {
                limits.check((rows - capacity).saturating_mul(row_bytes)).map(|()| rows)
            };
            // Rows that do not fit must never be mapped, or a GPU would try to pin them all.
            let capacity = fitting(ample).or_else(|_| fitting(rows))?;
            let longer: Vec<_> =
                self.all().map(|old| old.longer(capacity)).collect::<Result<_>>()?;
            // Dropping an old column waits for the work that devices have queued on it.
            self.all_mut().zip(longer).for_each(|(old, new)| *old = new);
        }
        self.all_mut().try_for_each(|column| column.memory.take(rows * column.row_bytes()))
    }

    /// A new column for an optimiser, in which the first `used` rows have their first value.
    pub(super) fn new_state(&self, row_shape: &[usize], first: f32, used: usize) -> Result<Column> {
        let mut column = Column::new(self.rows.table.len(), row_shape, first)?;
        column.memory.take(used * column.row_bytes())?;
        if first != 0.0 {
            let rows = crate::memory::fallible::collect(0..used)?;
            // SAFETY: the rows are distinct, and nothing else has the column yet.
            unsafe { column.reset(&rows) };
        }
        Ok(column)
    }

    /// Waits for the devices' work on every column, and keeps later work out.
    pub(super) fn guard(&self) -> Result<Guard> {
        let span = |column: &Column| Ok((column.table.host()?.span(), Access::Write));
        access::for_host(&self.all().map(span).collect::<Result<Vec<_>>>()?)
    }
}
