//! An optimiser's step: each touched row, and its state, is read once and written once.
//!
//! One thread sums a row's gradients, in the order of the ids, and rounding takes its noise from the
//! row and the column. So the result does not depend on the number of threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::HostRows;
use super::ahead::LEAST_SHARE_BYTES;
use super::arithmetic::Arithmetic;
use super::gradients::{FloatRows, Gradients};
use super::line::LINE;
use super::step_task::{BUFFERS, Task};
use super::touches::Touches;
use crate::Result;
use crate::backend::bags::HostBags;
use crate::backend::rule::Rule;
use crate::memory::Pooled;
use crate::os::stop;
use crate::os::threads::{self, Shares};
use crate::tensor::Stored;

/// One step, in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub rule: Rule,
    pub table: FloatRows,
    pub table_rows: usize,
    /// The algorithm's tables, of `f64` if the table is and otherwise of `f32`.
    pub state: &'a [HostRows],
    /// What each id names: a row of the table, or [`NO_ROW`](crate::tensor::NO_ROW).
    pub rows: &'a [u64],
    pub padding_row: Option<u64>,
    pub bags: Option<&'a HostBags<'a>>,
    /// A row for each bag or, without bags, for each id.
    pub gradients: FloatRows,
}

impl<'a> Step<'a> {
    /// Does all that can fail, and changes nothing.
    ///
    /// # Safety
    /// The table and the state must be writable for `table_rows` rows each, must not overlap, and
    /// nothing else may touch them until the result is applied or dropped. The gradients must be
    /// readable for as long, and lie outside them.
    pub(crate) unsafe fn prepare(self) -> Result<PreparedStep<'a>> {
        let elements = self.table.rows.row_bytes / self.table.float.size();
        if elements == 0 {
            return Ok(PreparedStep(None));
        }
        let arithmetic = Arithmetic::new(Stored::Float(self.table.float), elements);
        threads::for_bytes(self.rows.len().saturating_mul(self.row_cost()), |worthwhile| {
            let threads = if worthwhile > 1 { worthwhile.min(threads::count()) } else { 1 };
            // SAFETY: `prepare` requires of its caller what `prepare_for` does.
            unsafe { self.prepare_for(arithmetic, threads) }
        })
    }

    /// The bytes that are fetched for one row. A narrow row still costs a whole line.
    #[inline(always)]
    pub(super) fn row_cost(&self) -> usize {
        self.state.iter().chain([&self.table.rows]).map(|table| table.row_bytes.max(LINE)).sum()
    }

    /// # Safety
    /// As for [`prepare`](Self::prepare).
    unsafe fn prepare_for(
        self,
        arithmetic: Arithmetic,
        threads: usize,
    ) -> Result<PreparedStep<'a>> {
        let by_bag = self.bags.filter(|bags| Gradients::depend_on_bag_alone(bags));
        let by_bag = by_bag.map(|bags| &bags.offsets);
        let touches = Touches::new(self.rows, by_bag, self.padding_row, self.table_rows, threads)?;
        // SAFETY: the caller answers for the table, and `Touches` has limited the number of ids.
        let gradients = unsafe {
            Gradients::new(self.gradients, self.bags, self.rows, self.table, arithmetic)
        }?;
        // A page apart, so that one core's prefetcher does not take the lines of another.
        let gap = if threads > 1 { 4096 } else { 0 };
        let thread_bytes = arithmetic.buffer_bytes().saturating_mul(BUFFERS).saturating_add(gap);
        let is_on_the_stack = threads == 1 && thread_bytes <= size_of::<NarrowBuffers>();
        let take = || Pooled::take(thread_bytes.saturating_mul(threads));
        let buffers = (!is_on_the_stack).then(take).transpose()?;
        stop::check()?;
        Ok(PreparedStep(Some(Ready {
            step: self,
            arithmetic,
            touches,
            gradients,
            buffers,
            threads,
        })))
    }
}

/// A step that can no longer fail. It is empty if the rows have no elements.
pub(crate) struct PreparedStep<'a>(Option<Ready<'a>>);

struct Ready<'a> {
    step: Step<'a>,
    arithmetic: Arithmetic,
    touches: Touches,
    gradients: Gradients<'a>,
    /// An equal share for each thread, or `None` where [`NarrowBuffers`] will do.
    buffers: Option<Pooled>,
    threads: usize,
}

/// Spares a small step an allocation, which a collection would make for each table.
#[repr(align(64))]
struct NarrowBuffers([u8; BUFFERS * 8 * LINE]);

impl PreparedStep<'_> {
    /// Updates the rows and their state.
    pub(crate) fn apply(self) {
        let Some(Ready { ref step, arithmetic, ref touches, ref gradients, mut buffers, threads }) =
            self.0
        else {
            return;
        };
        let shares =
            Shares::new(touches.keys().len(), LEAST_SHARE_BYTES / step.row_cost(), threads);
        let mut narrow = NarrowBuffers([0; _]);
        let buffers = buffers.as_mut().map_or(&mut narrow.0[..], Pooled::bytes_mut);
        let (next_share, thread_bytes) = (AtomicUsize::new(0), buffers.len() / threads);
        threads::for_each_chunk(buffers, thread_bytes, |_, buffers| {
            let claims = std::iter::repeat_with(|| next_share.fetch_add(1, Relaxed));
            for share in claims.take_while(|&share| share < shares.count()) {
                let keys = touches.whole_rows(shares.get(share));
                let buffers = &mut buffers[..arithmetic.buffer_bytes() * BUFFERS];
                let task = Task { step, packing: touches.packing, gradients, keys, buffers };
                // SAFETY: `prepare` was promised the memory, and no row's keys are in two tasks.
                unsafe { task.run(arithmetic) };
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::InstructionSet;
    use crate::backend::rule::Algorithm;
    use crate::tensor::Float;

    /// The conformance suite sees only this CPU's best instructions, on all of its threads.
    #[test]
    fn any_instruction_set_and_any_number_of_threads_give_the_same_bits() {
        const ROWS: usize = 40;
        const ELEMENTS: usize = 37;
        let mut random = fastrand::Rng::with_seed(7);
        let rows: Vec<_> = (0..150).map(|_| random.u64(..ROWS as u64)).collect();
        let mut given: Vec<_> = (0..rows.len() * ELEMENTS).map(|_| random.f32() - 0.5).collect();
        let rows_of = |values: &mut [f32], row_bytes| HostRows {
            start: values.as_mut_ptr().cast(),
            row_bytes,
            row_stride: 4 * ELEMENTS,
        };
        let gradients = FloatRows { rows: rows_of(&mut given, 4 * ELEMENTS), float: Float::F32 };
        for (algorithm, float) in [
            (Algorithm::Sgd, Float::F16),
            (Algorithm::Sgd, Float::F32),
            (Algorithm::Adagrad, Float::BF16),
            (Algorithm::RowwiseAdagrad, Float::F32),
            (Algorithm::Adam, Float::F16),
        ] {
            let (rates, rounding_seed) = ([0.1, 0.001], Some(3));
            let rule = Rule {
                algorithm,
                lr: 0.1,
                eps: 1e-8,
                rates,
                weight_decay: 0.01,
                kept: 0.99,
                rounding_seed,
            };
            let after_two_steps = |instructions, threads| {
                let mut memory = [[0f32; ROWS * ELEMENTS]; 3];
                let [w, m, v] = &mut memory;
                let table = FloatRows { rows: rows_of(w, float.size() * ELEMENTS), float };
                let state = &[rows_of(m, 4 * ELEMENTS), rows_of(v, 4 * ELEMENTS)];
                let step = Step {
                    rule,
                    table,
                    table_rows: ROWS,
                    state,
                    rows: &rows,
                    padding_row: None,
                    bags: None,
                    gradients,
                };
                let arithmetic = Arithmetic { elements: ELEMENTS, double: false, instructions };
                for _ in 0..2 {
                    // SAFETY: each table has its own array, with room for every row as `f32`.
                    unsafe { step.prepare_for(arithmetic, threads) }.unwrap().apply();
                }
                memory.map(|table| table.map(f32::to_bits))
            };
            let expected = after_two_steps(InstructionSet::best(), 1);
            assert!(expected[0].iter().any(|&bits| bits != 0));
            for (instructions, threads) in InstructionSet::available().zip([7, 2, 1]) {
                assert!(
                    after_two_steps(instructions, threads) == expected,
                    "{algorithm} {instructions:?}"
                );
            }
        }
    }
}
