//! The optimisers' formulas, for one row. `kernels/step.cu` has the same for CUDA.

use super::Step;
use super::arithmetic::Real;
use super::lanes::{Lanes, update};
use crate::backend::rule::{Algorithm, Rule, split_seed};
use crate::tensor::Stored;

/// A rule's numbers, in the type that the arithmetic is done in.
pub(super) struct Numbers<T> {
    lr: T,
    eps: T,
    rates: [T; 2],
    weight_decay: T,
    kept: T,
}

impl<T: Real> Numbers<T> {
    #[inline(always)]
    pub(super) fn new(rule: &Rule) -> Self {
        Self {
            lr: T::from_f64(rule.lr),
            eps: T::from_f64(rule.eps),
            rates: rule.rates.map(T::from_f64),
            weight_decay: T::from_f64(rule.weight_decay),
            kept: T::from_f64(rule.kept),
        }
    }
}

/// One row's summed gradient and its state, named as [`Algorithm`]'s formulas name them.
/// Adagrad keeps its sum of squares in `v`.
pub(super) struct Row<'a, T, const N: usize> {
    pub g: &'a mut [[T; N]],
    pub m: &'a mut [[T; N]],
    pub v: &'a mut [[T; N]],
}

impl<T: Real, const N: usize> Row<'_, T, N> {
    /// Updates row `number` of the table and of its state. It uses up the gradient.
    ///
    /// # Safety
    /// That row must be writable in each of the step's tables, and no other thread may have it.
    #[inline(always)]
    pub(super) unsafe fn apply<const F16_LANES: usize>(
        &mut self,
        lanes: Lanes<T, N, F16_LANES>,
        step: &Step<'_>,
        &Numbers { lr, eps, rates, weight_decay, kept }: &Numbers<T>,
        number: usize,
    ) {
        let Self { g, m, v } = self;
        let (row, state) =
            (step.table.rows.row(number), |which: usize| step.state[which].row(number));
        // SAFETY: each row is read and written in its own table's type and width.
        unsafe {
            let stored = Stored::Float(step.table.float);
            if weight_decay != T::ZERO {
                lanes.read(
                    stored,
                    row,
                    g,
                    #[inline(always)]
                    |g, w, _| update(g, |at, g| g + weight_decay * w[at]),
                );
            }
            // Each algorithm leaves in `g` the direction in which to go, and says how far.
            let distance = match step.rule.algorithm {
                Algorithm::Sgd => lr,
                Algorithm::RowwiseAdagrad => {
                    let sum = state(0).cast::<T>().read_unaligned() + lanes.mean_square(g);
                    state(0).cast::<T>().write_unaligned(sum);
                    lr / (sum.sqrt() + eps)
                }
                Algorithm::Adagrad => {
                    let chunks = g.iter_mut().zip(v.iter_mut());
                    lanes.read_beside(
                        Stored::Float(T::FLOAT),
                        state(0),
                        chunks,
                        #[inline(always)]
                        |(g, v), old, _| {
                            update(v, |at, _| old[at] + g[at] * g[at]);
                            update(g, |at, g| g / (v[at].sqrt() + eps));
                        },
                    );
                    lanes.store(T::FLOAT, state(0), v, None);
                    lr
                }
                Algorithm::Adam | Algorithm::AdamW => {
                    lanes.load(T::FLOAT, state(0), m);
                    lanes.load(T::FLOAT, state(1), v);
                    for ((g, m), v) in g.iter_mut().zip(m.iter_mut()).zip(v.iter_mut()) {
                        update(m, |at, m| m + (g[at] - m) * rates[0]);
                        update(v, |at, v| v + (g[at] * g[at] - v) * rates[1]);
                        update(g, |at, _| m[at] / (v[at].sqrt() + eps));
                    }
                    lanes.store(T::FLOAT, state(0), m, None);
                    lanes.store(T::FLOAT, state(1), v, None);
                    lr
                }
            };
            let row_seed =
                step.rule.rounding_seed.map(|seed| split_seed(seed, number as u64) as u32);
            lanes.modify(step.table.float, row, g, row_seed, |w, g| kept * w - distance * g);
        }
    }
}
