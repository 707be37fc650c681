//! `hostgather bench`: every route on this machine, beside the rate of a plain copy.

use super::report::Report;
use crate::Result;

#[derive(clap::Args)]
pub(super) struct Arguments {}

pub(super) fn run(_: &Arguments) -> Result<Report> {
    Err(crate::error::invalid!("not built yet"))
}
