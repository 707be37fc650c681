//! An optimiser's step: each touched row, and its state, is read once and written once.
//!
//! One thread sums a row's gradients, in the order of the ids, and rounding takes its noise from the
//! row and the column. So the result does not depend on the number of threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::HostRows;
use super::arithmetic::{Arithmetic, Real, RowLoop};
use super::formulas::{Numbers, Row};
use super::gradients::{FloatRows, Gradients};
use super::lanes::Lanes;
use super::line::{LINE, Prefetcher};
use super::touches::Touches;
use crate::Result;
use crate::backend::bags::HostBags;
use crate::backend::rule::{Algorithm, Rule};
use crate::memory::Pooled;
use crate::os::{stop, threads};
use crate::tensor::Stored;

/// Enough to hide the start of a task, when nothing has been prefetched yet.
const MOST_TASK_BYTES: usize = 512 << 10;
/// So that threads that join at different times finish together.
const TASKS_PER_THREAD: usize = 4;
/// How far ahead of the arithmetic rows are asked for.
const BYTES_AHEAD: usize = 8192;
const MOST_ROWS_AHEAD: usize = 32;
/// A thread's rows: the gradient, and two of state.
const BUFFERS: usize = 3;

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
            // SAFETY: the same duties.
            unsafe { self.prepare_for(arithmetic, threads) }
        })
    }

    /// The bytes that are fetched for one row. A narrow row still costs a whole line.
    fn row_cost(&self) -> usize {
        self.state.iter().chain([&self.table.rows]).map(|table| table.row_bytes.max(LINE)).sum()
    }

    /// # Safety
    /// As for [`prepare`](Self::prepare).
    unsafe fn prepare_for(
        self,
        arithmetic: Arithmetic,
        threads: usize,
    ) -> Result<PreparedStep<'a>> {
        let touches = Touches::new(self.rows, self.padding_row, self.table_rows)?;
        // SAFETY: the caller answers for the table, and `Touches` has limited the number of ids.
        let gradients = unsafe {
            Gradients::new(self.gradients, self.bags, self.rows, self.table, arithmetic)
        }?;
        // A page apart, so that one core's prefetcher does not take the lines of another.
        let gap = if threads > 1 { 4096 } else { 0 };
        let thread_bytes = arithmetic.buffer_bytes().saturating_mul(BUFFERS).saturating_add(gap);
        let buffers = Pooled::take(thread_bytes.saturating_mul(threads))?;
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
    /// An equal share for each thread.
    buffers: Pooled,
    threads: usize,
}

impl PreparedStep<'_> {
    /// Updates the rows and their state.
    pub(crate) fn apply(self) {
        let Some(Ready { ref step, arithmetic, ref touches, ref gradients, mut buffers, threads }) =
            self.0
        else {
            return;
        };
        let (keys, row_cost) = (touches.keys().len(), step.row_cost());
        let task_keys = match threads {
            1 => keys,
            _ => (keys / (threads * TASKS_PER_THREAD)).min(MOST_TASK_BYTES / row_cost),
        }
        .max(1);
        let rows_ahead = (BYTES_AHEAD / row_cost).clamp(1, MOST_ROWS_AHEAD);
        let (next_task, thread_bytes) = (AtomicUsize::new(0), buffers.bytes().len() / threads);
        threads::for_each_chunk(buffers.bytes_mut(), thread_bytes, |_, buffers| {
            let firsts = std::iter::repeat_with(|| next_task.fetch_add(task_keys, Relaxed));
            for first in firsts.take_while(|&first| first < keys) {
                let keys = touches.whole_rows(first..first + task_keys);
                let buffers = &mut buffers[..arithmetic.buffer_bytes() * BUFFERS];
                let task = Task { step, touches, gradients, keys, rows_ahead, buffers };
                // SAFETY: `prepare` was promised the memory, and no row's keys are in two tasks.
                unsafe { arithmetic.run(task) };
            }
        });
    }
}

/// Whole rows of a step, which no other thread may have. Its memory is as [`Step::prepare`] demands.
struct Task<'a> {
    step: &'a Step<'a>,
    touches: &'a Touches,
    gradients: &'a Gradients<'a>,
    keys: &'a [u64],
    rows_ahead: usize,
    buffers: &'a mut [u8],
}

impl RowLoop for Task<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        let Self { step, touches, gradients, keys, rows_ahead, buffers } = self;
        let mut buffers = buffers.chunks_exact_mut(buffers.len() / BUFFERS);
        let mut buffer = || lanes.chunks(buffers.next().expect("there are three"));
        let mut row = Row { g: buffer(), m: buffer(), v: buffer() };
        let (numbers, prefetcher) = (Numbers::new(&step.rule), Prefetcher::new());
        let (table, state) = (step.table, step.state);
        let wide_state = if step.rule.algorithm == Algorithm::RowwiseAdagrad { &[] } else { state };
        let sizes = (table.float.size(), step.gradients.float.size());

        for &key in keys.iter().take(rows_ahead) {
            for rows in state.iter().chain([&table.rows]) {
                prefetcher.ask_for_row(rows.row(touches.row(key)), rows.row_bytes);
            }
        }
        let mut is_first = true;
        for (index, &key) in keys.iter().enumerate() {
            let key_at = |ahead: usize| keys[(index + ahead).min(keys.len() - 1)];
            let (near, far) = (key_at(rows_ahead), key_at(2 * rows_ahead));
            gradients.ask_for_place(touches.position(far), prefetcher);
            let (weights, gradient) =
                (table.rows.row(touches.row(near)), gradients.row(touches.position(near)));
            prefetcher.ask(weights.wrapping_add(table.rows.row_bytes - 1));
            prefetcher.ask(gradient.wrapping_add(step.gradients.rows.row_bytes - 1));
            for state in state {
                prefetcher.ask(state.row(touches.row(near)).wrapping_add(state.row_bytes - 1));
            }
            let number = touches.row(key);
            let is_last = keys.get(index + 1).is_none_or(|&next| touches.row(next) != number);
            // SAFETY: a key's position is one of the ids', and its row is one of the table's.
            unsafe {
                gradients.add_to(
                    lanes,
                    touches.position(key),
                    is_first,
                    row.g,
                    #[inline(always)]
                    |column| {
                        prefetcher.ask(weights.wrapping_add(column * sizes.0));
                        prefetcher.ask(gradient.wrapping_add(column * sizes.1));
                        for state in wide_state {
                            prefetcher.ask(
                                state.row(touches.row(near)).wrapping_add(column * size_of::<T>()),
                            );
                        }
                    },
                );
                if is_last {
                    row.apply(lanes, step, &numbers, number);
                }
            }
            is_first = is_last;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::InstructionSet;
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
