//! One thread's rows of a step: summing each row's gradients, and prefetching the next rows.

use super::ahead::{Stretch, rows_ahead};
use super::arithmetic::{Arithmetic, Real, RowLoop, WIDE};
use super::formulas::{Numbers, Row};
use super::gradients::Gradients;
use super::lanes::Lanes;
use super::line::Prefetcher;
use super::touches::Packing;
use super::{HostRows, Step};
use crate::backend::rule::Algorithm;
use crate::tensor::Float;

/// The rows in a task's buffers: the gradient, and two of state.
pub(super) const BUFFERS: usize = 3;

/// Whole rows of a step, which no other thread may have.
pub(super) struct Task<'a> {
    pub step: &'a Step<'a>,
    pub packing: Packing,
    pub gradients: &'a Gradients<'a>,
    pub keys: &'a [u64],
    pub buffers: &'a mut [u8],
}

impl Task<'_> {
    /// # Safety
    /// The memory must be as [`Step::prepare`] demands, and the keys those of the step's ids.
    pub(super) unsafe fn run(self, arithmetic: Arithmetic) {
        let Step { rule, table, gradients, .. } = self.step;
        let is_usual = matches!(rule.algorithm, Algorithm::Sgd | Algorithm::RowwiseAdagrad)
            && (table.float, gradients.float) == (Float::F32, Float::F32)
            && arithmetic.elements >= WIDE
            && !self.gradients.has_winners();
        macro_rules! for_chunks {
            ($($k:literal)*) => {
                // SAFETY: the same duties.
                unsafe {
                    match arithmetic.chunks() {
                        $($k if is_usual => arithmetic.run_in_f32(Unrolled::<$k>(self)),)*
                        _ => arithmetic.run(General(self)),
                    }
                }
            };
        }
        for_chunks!(1 2 3 4 5 6 7 8)
    }
}

/// For any step. Its duties are those of [`Task::run`].
struct General<'a>(Task<'a>);

impl RowLoop for General<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        let Task { step, packing, gradients, keys, buffers } = self.0;
        let mut buffers = buffers.chunks_exact_mut(buffers.len() / BUFFERS);
        let mut buffer = || lanes.chunks(buffers.next().expect("there are three"));
        let row = Row { g: buffer(), m: buffer(), v: buffer() };
        // SAFETY: the same duties.
        unsafe { update_rows(lanes, *step, packing, gradients, keys, row, None) }
    }
}

/// The same loop for the usual steps, on rows of `K` chunks. With the types and the width known, a row
/// takes no inner loop.
struct Unrolled<'a, const K: usize>(Task<'a>);

impl<const K: usize> RowLoop for Unrolled<'_, K> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        if const { N < WIDE } {
            unreachable!("narrow rows take the general loop");
        }
        assert!((K - 1) * N < lanes.elements() && lanes.elements() <= K * N);
        let Task { step: &(mut step), packing, gradients, keys, buffers } = self.0;
        (step.table.float, step.gradients.float) = (Float::F32, Float::F32);
        let row = Row { g: &mut lanes.chunks(buffers)[..K], m: &mut [], v: &mut [] };
        // SAFETY: the same duties, and neither of the usual algorithms uses `m` or `v`.
        unsafe { update_rows(lanes, step, packing, gradients, keys, row, Some(K)) }
    }
}

/// `lines` is how many a row and a gradient each fill, for [`Unrolled`].
///
/// # Safety
/// As for [`Task::run`].
#[inline(always)]
unsafe fn update_rows<T: Real, const N: usize, const F16C: bool>(
    lanes: Lanes<T, N, F16C>,
    step: Step<'_>,
    packing: Packing,
    gradients: &Gradients<'_>,
    keys: &[u64],
    mut row: Row<'_, T, N>,
    lines: Option<usize>,
) {
    let (numbers, prefetcher) = (Numbers::new(&step.rule), Prefetcher::new());
    let (gradients, lead) = (gradients.reader(step.gradients.float), rows_ahead(step.row_cost()));
    let whole = |rows: HostRows| Stretch::new(rows, 0..rows.row_bytes);
    let (table, given) = (whole(step.table.rows), whole(step.gradients.rows));
    let mut is_first = true;
    for ahead in 0..keys.len() + lead {
        if let Some(&far) = keys.get(ahead + lead) {
            gradients.ask_for_place(packing.place(far), prefetcher);
        }
        if let Some(&key) = keys.get(ahead) {
            table.ask(packing.row(key), lines);
            given.ask(gradients.row(packing.place(key)), lines);
            match step.rule.algorithm {
                Algorithm::Sgd => {}
                Algorithm::RowwiseAdagrad => prefetcher.ask(step.state[0].row(packing.row(key))),
                _ => {
                    for state in step.state {
                        prefetcher.ask_for_row(state.row(packing.row(key)), state.row_bytes);
                    }
                }
            }
        }
        let Some(index) = ahead.checked_sub(lead) else { continue };
        let (number, place) = (packing.row(keys[index]), packing.place(keys[index]));
        let is_last = keys.get(index + 1).is_none_or(|&next| packing.row(next) != number);
        // SAFETY: a key's place is one of the ids', and its row is one of the table's.
        unsafe {
            gradients.add_to(lanes, place, is_first, row.g, lines.is_none());
            if is_last {
                row.apply(lanes, &step, &numbers, number);
            }
        }
        is_first = is_last;
    }
}
