//! One thread's rows of a step: summing each row's gradients, and prefetching the next rows.

use super::ahead::{Stretch, rows_ahead};
use super::arithmetic::{Arithmetic, Real, RowLoop, WIDE, inlined};
use super::formulas::{Numbers, Row};
use super::gradients::Gradients;
use super::lanes::{Lanes, update};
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
                // SAFETY: both loops need what this function requires of its caller. `is_usual` and
                // the match give `Unrolled` its types and its width.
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

/// For any step. Running it requires what [`Task::run`] does.
struct General<'a>(Task<'a>);

impl RowLoop for General<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        let Task { step, packing, gradients, keys, buffers } = self.0;
        let mut buffers = buffers.chunks_exact_mut(buffers.len() / BUFFERS);
        let mut buffer = || lanes.chunks(buffers.next().expect("there are three"));
        let row = Row { g: buffer(), m: buffer(), v: buffer() };
        // SAFETY: the caller meets the conditions of `Task::run`.
        unsafe { update_rows(lanes, *step, packing, gradients, keys, row, None) }
    }
}

/// The same loop for the usual steps, on rows of `K` chunks. With the types and the width known, a row
/// takes no inner loop, and its gradient stays in registers.
struct Unrolled<'a, const K: usize>(Task<'a>);

impl<const K: usize> RowLoop for Unrolled<'_, K> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        if const { N < WIDE } {
            unreachable!("narrow rows take the general loop");
        }
        assert!(lanes.elements().div_ceil(N) == K);
        let Task { step: &(mut step), packing, gradients, keys, .. } = self.0;
        assert!(matches!(step.rule.algorithm, Algorithm::Sgd | Algorithm::RowwiseAdagrad));
        (step.table.float, step.gradients.float) = (Float::F32, Float::F32);
        let row = Row { g: &mut [[T::ZERO; N]; K], m: &mut [], v: &mut [] };
        // SAFETY: the caller meets the conditions of `Task::run`, and neither of the algorithms
        // asserted above uses `m` or `v`.
        unsafe { update_rows(lanes, step, packing, gradients, keys, row, Some(K)) }
    }
}

/// `lines` is how many a row and a gradient each fill, for [`Unrolled`].
///
/// # Safety
/// As for [`Task::run`].
#[inline(always)]
unsafe fn update_rows<T: Real, const N: usize, const F16_LANES: usize>(
    lanes: Lanes<T, N, F16_LANES>,
    step: Step<'_>,
    packing: Packing,
    gradients: &Gradients<'_>,
    keys: &[u64],
    mut row: Row<'_, T, N>,
    lines: Option<usize>,
) {
    let (numbers, prefetcher) = (Numbers::new(&step.rule), Prefetcher::new());
    let (gradients, lead) = (gradients.reader(step.gradients.float), rows_ahead(step.row_cost()));
    let writer = prefetcher.for_writing();
    let whole = |rows: HostRows| Stretch::new(rows, 0..rows.row_bytes);
    let (table, given) = (whole(step.table.rows), whole(step.gradients.rows));
    let ask = inlined(
        #[inline(always)]
        |index: usize| {
            if let Some(&far) = keys.get(index + lead) {
                gradients.ask_for_place(packing.place(far), prefetcher);
            }
            let Some(&key) = keys.get(index) else { return };
            table.ask(packing.row(key), lines, writer);
            given.ask(gradients.row(packing.place(key)), lines, prefetcher);
            match step.rule.algorithm {
                Algorithm::Sgd => {}
                Algorithm::RowwiseAdagrad => writer.ask(step.state[0].row(packing.row(key))),
                _ => {
                    for state in step.state {
                        writer.ask_for_row(state.row(packing.row(key)), state.row_bytes);
                    }
                }
            }
        },
    );
    for index in 0..lead {
        ask(index);
    }
    let mut index = 0;
    while let Some(number) = keys.get(index).map(|&key| packing.row(key)) {
        for sum in &mut *row.g {
            update(sum, |_, _| T::ZERO);
        }
        while let Some(&key) = keys.get(index).filter(|&&key| packing.row(key) == number) {
            ask(index + lead);
            // SAFETY: a key's place is one of the ids'.
            unsafe { gradients.add_to(lanes, packing.place(key), row.g, lines.is_none()) };
            index += 1;
        }
        // SAFETY: a key's row is one of the table's.
        unsafe { row.apply(lanes, &step, &numbers, number) };
    }
}
