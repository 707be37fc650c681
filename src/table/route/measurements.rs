//! Timing one table's reads on one device, for the [`Chooser`] of each kind of batch.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

use super::chooser::{Choice, Chooser, CpuShare, Times, Trial};
use crate::Result;
use crate::backend::runtime::Timestamp;
use crate::backend::{Operation, Plan};

const MOST_KINDS: usize = 64;
/// A host that is further ahead of the device than this times no more calls.
const MOST_UNFINISHED: usize = 32;

/// Calls that are alike enough for the times of one to hold for the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BatchKind {
    pub operation: Operation,
    pub tables: usize,
    pub log2_ids: u32,
    /// If not, the CPU's share needs host functions.
    pub caller_can_read: bool,
    pub cached_rows: usize,
    pub plan: Plan,
    /// `None` if it is for the chooser to say.
    pub order: Option<bool>,
    pub cpu: CpuShare,
}

/// A call that was timed, and may still be running.
pub(crate) struct TimedCall {
    pub trial: Trial,
    pub ids: usize,
    pub start: Timestamp,
    pub kernel_end: Timestamp,
    pub cpu_end: Option<Timestamp>,
}

/// The kind that was used last comes last.
#[derive(Default)]
pub(crate) struct Measurements(Mutex<Vec<Measured>>);

struct Measured {
    kind: BatchKind,
    chooser: Chooser,
    unfinished: VecDeque<TimedCall>,
}

impl Measurements {
    /// How to run the next call of a kind, and whether to time it. It never waits.
    pub(crate) fn choose(&self, kind: BatchKind) -> (Choice, Option<Trial>) {
        let mut all = self.0.lock();
        let mut measured = match all.iter().rposition(|measured| measured.kind == kind) {
            Some(index) => all.remove(index),
            None => {
                let chooser = Chooser::new(kind.order, kind.cpu);
                Measured { kind, chooser, unfinished: VecDeque::new() }
            }
        };
        measured.catch_up();
        let next = match measured.unfinished.len() < MOST_UNFINISHED {
            true => measured.chooser.next(),
            false => (measured.chooser.best(), None),
        };
        all.push(measured);
        if all.len() > MOST_KINDS {
            all.remove(0);
        }
        next
    }

    pub(crate) fn add(&self, kind: BatchKind, call: TimedCall) {
        if let Some(measured) = self.0.lock().iter_mut().rfind(|measured| measured.kind == kind) {
            measured.unfinished.push_back(call);
        }
    }

    /// Looks at the chooser of the last kind that was used, with all the times that are in.
    pub(crate) fn latest<T>(&self, look: impl FnOnce(&BatchKind, &Chooser) -> T) -> Option<T> {
        let mut all = self.0.lock();
        let measured = all.last_mut()?;
        measured.catch_up();
        Some(look(&measured.kind, &measured.chooser))
    }

    /// The best so far for that kind, in those settings that were left to measurement.
    pub(crate) fn chosen(&self) -> Plan {
        let chosen = self.latest(|kind, chooser| {
            let plan = chooser.best().as_plan();
            let order = plan.order.filter(|_| kind.order.is_none());
            match kind.cpu {
                CpuShare::Fixed(_) => Plan { order, ..Plan::default() },
                _ => Plan { order, ..plan },
            }
        });
        chosen.unwrap_or_default()
    }

    pub(crate) fn forget(&self) {
        self.0.lock().clear();
    }
}

impl Measured {
    fn catch_up(&mut self) {
        while let Some(call) = self.unfinished.front() {
            match call.times() {
                Ok(None) => return,
                Ok(Some(times)) => self.chooser.record(call.trial, times),
                // If the device has failed, the call that needs it will say so.
                Err(_) => {}
            }
            self.unfinished.pop_front();
        }
    }
}

impl TimedCall {
    /// In seconds for each id, or `None` while the call is running.
    fn times(&self) -> Result<Option<Times>> {
        let Some(kernel) = self.kernel_end.since(&self.start)? else { return Ok(None) };
        let cpu = match &self.cpu_end {
            Some(end) => end.since(&self.start)?,
            None => Some(Duration::ZERO),
        };
        let each = |time: Duration| time.as_secs_f64() / self.ids as f64;
        Ok(cpu.map(|cpu| Times { kernel: each(kernel), cpu: each(cpu) }))
    }
}
