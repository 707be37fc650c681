//! What an optimiser's step does to one row.

use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Result};

/// How an [`Optimizer`](crate::Optimizer) changes a row `w` whose gradients sum to `g`.
///
/// State starts at zero. The formulas are those of PyTorch's sparse optimisers, and of FBGEMM for
/// row-wise Adagrad.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// `w -= lr g`
    Sgd,
    /// `sum += g²`, then `w -= lr g / (√sum + eps)`
    Adagrad,
    /// Adagrad with one sum for each row: `sum += mean(g²)`
    RowwiseAdagrad,
    /// `m = β₁ m + (1 - β₁) g` and `v = β₂ v + (1 - β₂) g²`, then
    /// `w -= lr √(1 - β₂ᵗ) / (1 - β₁ᵗ) · m / (√v + eps)`, where `t` counts the optimiser's steps.
    /// It is lazy: `m` and `v` change only in the rows that a step names.
    Adam,
    /// Adam whose weight decay stays out of the gradient: `w *= 1 - lr weight_decay` comes first.
    AdamW,
}

impl Algorithm {
    /// The names of its state tables, which are PyTorch's.
    pub fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &[],
            Self::Adagrad | Self::RowwiseAdagrad => &["sum"],
            Self::Adam | Self::AdamW => &["exp_avg", "exp_avg_sq"],
        }
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "sgd" => Ok(Self::Sgd),
            "adagrad" => Ok(Self::Adagrad),
            "rowwise-adagrad" => Ok(Self::RowwiseAdagrad),
            "adam" => Ok(Self::Adam),
            "adamw" => Ok(Self::AdamW),
            _ => Err(invalid!(
                "the algorithm must be \"sgd\", \"adagrad\", \"rowwise-adagrad\", \"adam\" or \
                 \"adamw\", not {text:?}"
            )),
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sgd => "sgd",
            Self::Adagrad => "adagrad",
            Self::RowwiseAdagrad => "rowwise-adagrad",
            Self::Adam => "adam",
            Self::AdamW => "adamw",
        })
    }
}

/// An algorithm, with the numbers for one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    pub algorithm: Algorithm,
    /// For Adam, this includes the correction for its state's bias towards zero.
    pub lr: f64,
    pub eps: f64,
    /// How far Adam's two averages move towards each new value: 1 - β.
    pub rates: [f64; 2],
    /// The multiple of a row that is added to its gradient.
    pub weight_decay: f64,
    /// What a row is multiplied by before it moves. It is 1, except under AdamW's decay.
    pub kept: f64,
    /// The seed with which 16-bit rows round stochastically. Without one they round to nearest.
    pub rounding_seed: Option<u64>,
}

impl Rule {
    /// Adds a row's summed gradients to the row: SGD with a learning rate of -1.
    pub(crate) const ADD: Self = Self {
        algorithm: Algorithm::Sgd,
        lr: -1.0,
        eps: 0.0,
        rates: [0.0; 2],
        weight_decay: 0.0,
        kept: 1.0,
        rounding_seed: None,
    };
}

/// Number `index` of the SplitMix64 sequence that starts at `seed`. step.cu has the same function.
#[inline(always)]
pub(crate) fn split_seed(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}
