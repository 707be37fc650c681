//! The host's gather and scatter.
//!
//! Random rows miss every cache, so the time goes in waiting for memory. A gather therefore asks
//! for rows well before it copies them, and writes large results round the caches, which spares
//! reading each output line only to overwrite it.

mod convert;
mod copy;
mod gather;
mod line;
mod scatter;

pub(crate) use gather::{HostRows, Source, gather};
pub(crate) use line::InstructionSet;
pub(crate) use scatter::scatter;
