//! The operations on tables. Each checks its arguments, describes the work, and hands it to `submit`.

mod arguments;
pub(crate) mod bags;
pub(crate) mod collection;
mod gather;
mod lookup;
mod pool;
mod prefetch;
mod quantize;
mod step;
mod tune;
mod write;

pub(crate) use quantize::encode_rows;
pub use tune::Tuning;
