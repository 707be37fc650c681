//! Letting Ctrl-C stop a call whose cost cannot be told from its arguments, such as a sample.
//!
//! A call that Ctrl-C can stop needs a thread of its own, which takes longer to start than a small
//! sample does. So the call is first tried on the caller's thread, and begun again if it runs long.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hostgather::{Error, with_time_limit};
use pyo3::prelude::*;

use crate::call::{detached, interruptible};

const LONGEST_TRY: Duration = Duration::from_millis(100);
/// Beside a call that takes this long, starting a thread costs nothing worth saving.
const SLOW_FROM: Duration = Duration::from_millis(20);

/// Remembers whether the last call of a kind was slow, so that the next is not tried in vain.
#[derive(Default)]
pub struct Pace {
    is_slow: AtomicBool,
}

impl Pace {
    /// Runs `work` without the GIL. It must be safe to call again after [`Error::Interrupted`].
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Fn() -> hostgather::Result<T> + Sync,
    ) -> PyResult<T> {
        let timed = || {
            let (started, outcome) = (Instant::now(), work());
            self.is_slow.store(started.elapsed() >= SLOW_FROM, Relaxed);
            outcome
        };
        let try_here = || match with_time_limit(LONGEST_TRY, timed) {
            Err(Error::Interrupted) => Ok(None),
            outcome => outcome.map(Some),
        };
        let done = if self.is_slow.load(Relaxed) { None } else { detached(py, try_here)? };
        done.map_or_else(|| interruptible(py, timed), Ok)
    }
}
