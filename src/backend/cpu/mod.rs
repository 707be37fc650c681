//! What the host's CPU does to a table: gathering, pooling, writing, and an optimiser's step.
//!
//! Random rows miss every cache, so the time goes in waiting for memory. Each loop therefore
//! prefetches rows well before it uses them. A gather writes large results with streaming stores
//! where that is faster, and elsewhere prefetches the output's lines too.

mod ahead;
mod arithmetic;
mod convert;
mod copy;
mod encode;
mod floats;
mod formulas;
mod gather;
mod gradients;
mod lanes;
mod line;
mod pool;
mod pool_block;
mod pool_tiles;
mod scatter;
mod step;
mod step_task;
mod touches;

pub(crate) use encode::{encode, encoded_bytes};
pub(crate) use gather::{HostRows, Source, gather};
pub(crate) use gradients::FloatRows;
pub(crate) use line::{InstructionSet, prefetch_near};
pub(crate) use pool::Pooler;
pub(crate) use scatter::scatter;
pub(crate) use step::{PreparedStep, Step};
