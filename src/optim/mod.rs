//! Training a table in place: optimisers that touch only the rows that a step names.

mod collection;
mod files;
mod hyperparameters;
mod optimizer;

pub use hyperparameters::Hyperparameters;
pub use optimizer::Optimizer;

pub use crate::backend::rule::Algorithm;
