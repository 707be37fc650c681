//! Timing something that can be repeated.

use std::time::{Duration, Instant};

use crate::Result;

const FEWEST_RUNS: usize = 3;

/// Calls `run`, with the number of the run, for about `budget`. The first run warms pools and
/// pages, and is not counted.
pub(crate) fn median_time(
    budget: Duration,
    mut run: impl FnMut(usize) -> Result<()>,
) -> Result<Duration> {
    run(0)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < FEWEST_RUNS || start.elapsed() < budget {
        let began = Instant::now();
        run(times.len() + 1)?;
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2])
}
