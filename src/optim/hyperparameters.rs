//! An optimiser's settings, and the rule that they give for each step.

use crate::Result;
use crate::backend::rule::{Algorithm, Rule, split_seed};
use crate::error::invalid;

/// The settings of an [`Optimizer`](crate::Optimizer). [`Algorithm`] has the formulas.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// The learning rate.
    pub lr: f64,
    /// Keeps a divisor from being zero. `None` is 1e-10 for Adagrad, and 1e-8 for the others.
    pub eps: Option<f64>,
    /// How slowly Adam's two averages forget. Each is at least 0 and less than 1.
    pub betas: (f64, f64),
    /// Each row that a step names has this multiple of itself added to its gradient, or under
    /// [`Algorithm::AdamW`] shrinks by `lr` times that.
    pub weight_decay: f64,
    /// The seed for the stochastic rounding of `float16` and `bfloat16` rows.
    pub seed: u64,
}

impl Hyperparameters {
    /// That learning rate, betas of 0.9 and 0.999, no weight decay, and a seed of 0.
    pub fn new(lr: f64) -> Self {
        Self { lr, eps: None, betas: (0.9, 0.999), weight_decay: 0.0, seed: 0 }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { lr, eps, betas, weight_decay, .. } = *self;
        for (name, value) in
            [("lr", lr), ("eps", eps.unwrap_or(0.0)), ("weight_decay", weight_decay)]
        {
            // Most tables compute in `f32`.
            if !(0.0..=f32::MAX.into()).contains(&value) {
                return Err(invalid!("{name} must be finite and not negative, not {value}"));
            }
        }
        match [betas.0, betas.1].iter().all(|beta| (0.0..1.0).contains(beta)) {
            true => Ok(()),
            false => Err(invalid!("betas must be at least 0 and less than 1, not {betas:?}")),
        }
    }

    /// The rule for step number `step`, counted from 1.
    pub(crate) fn rule(&self, algorithm: Algorithm, step: u64) -> Rule {
        let (beta1, beta2) = self.betas;
        let warmed = |beta: f64| 1.0 - beta.powf(step as f64);
        let (weight_decay, kept) = match algorithm {
            Algorithm::AdamW => (0.0, 1.0 - self.lr * self.weight_decay),
            _ => (self.weight_decay, 1.0),
        };
        Rule {
            algorithm,
            lr: match algorithm {
                Algorithm::Adam | Algorithm::AdamW => {
                    self.lr * warmed(beta2).sqrt() / warmed(beta1)
                }
                _ => self.lr,
            },
            eps: self.eps.unwrap_or(if algorithm == Algorithm::Adagrad { 1e-10 } else { 1e-8 }),
            rates: [1.0 - beta1, 1.0 - beta2],
            weight_decay,
            kept,
            rounding_seed: Some(split_seed(self.seed, step)),
        }
    }
}
