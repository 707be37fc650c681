//! One table's tie to one device.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;

use super::direct::Direct;
use super::stored::Stored;
use super::{MappingInfo, Route, Stats, route};
use crate::backend::runtime::{Context, InFlight, Queue};
use crate::backend::{Device, Operation, Plan, Stream, registry};
use crate::error::warn_of_fallback;
use crate::{Error, Result};

pub(super) struct Link {
    /// Settled when first asked for.
    access: OnceLock<Access>,
    warned: Once,
    /// What the device has been asked for and could not do, although it reads the table in place.
    declined: Mutex<Vec<Operation>>,
    pub plan: Mutex<Plan>,
    /// The copies of staged gathers. They have done with the table, but not with their output.
    pub staged: InFlight,
    staged_rows: AtomicU64,
    staged_bytes: AtomicU64,
    table: Stored,
    context: Arc<Context>,
}

enum Access {
    Direct(Box<Direct>),
    /// An empty table has nothing to pin, and nothing to fall back from.
    NothingToRead,
    Refused(String),
}

impl Link {
    pub(super) fn open(table: Stored, device: Device) -> Result<Self> {
        Ok(Self {
            access: OnceLock::new(),
            warned: Once::new(),
            declined: Mutex::default(),
            plan: Mutex::default(),
            staged: InFlight::default(),
            staged_rows: AtomicU64::new(0),
            staged_bytes: AtomicU64::new(0),
            table,
            context: registry::context(device)?,
        })
    }

    pub(super) fn device(&self) -> Device {
        self.context.device()
    }

    pub(super) fn queue<'a>(&'a self, stream: Option<&'a Stream>) -> Result<Queue<'a>> {
        Queue::new(&self.context, stream)
    }

    /// The mapping, if it has been made.
    pub(super) fn direct(&self) -> Option<&Direct> {
        match self.access.get()? {
            Access::Direct(direct) => Some(direct),
            _ => None,
        }
    }

    /// Raises the bad id of an earlier call on `queue`, if one has shown. Never waits otherwise.
    pub(super) fn raise_earlier(&self, queue: &Queue<'_>) -> Result<()> {
        self.direct().map_or(Ok(()), |direct| direct.raise_on(queue))
    }

    /// The mapping, if the device is to do `operation` itself; else the CPU is. Maps the table if
    /// need be, and reports a fall-back once.
    pub(super) fn direct_for(
        &self,
        operation: Operation,
        demanded: Option<Route>,
    ) -> Result<Option<&Direct>> {
        let refusal = || self.access.get_or_init(|| self.map()).refusal();
        let route = route::choose(self.device(), demanded, refusal)?;
        // For a table on disk, staging is no fall-back.
        if let (Route::Staged, None, Stored::Memory(_)) = (route, demanded, &self.table) {
            self.warned.call_once(|| {
                let (device, reason) = (self.device(), refusal().unwrap_or_default());
                warn_of_fallback!("{device} cannot read the table in place, so its rows are staged through the CPU: {reason}");
            });
        }
        match self.direct().filter(|_| route == Route::Direct) {
            Some(_) if !self.supports(operation) => {
                self.decline(operation, demanded, "its back end lacks it").map(|()| None)
            }
            direct => Ok(direct),
        }
    }

    pub(super) fn supports(&self, operation: Operation) -> bool {
        self.context.accelerator().supports(operation)
    }

    /// Reports that the device cannot do `operation`: as an error if the direct route was demanded.
    pub(super) fn decline(
        &self,
        operation: Operation,
        demanded: Option<Route>,
        why: &str,
    ) -> Result<()> {
        let device = self.device();
        if demanded == Some(Route::Direct) {
            let reason = format!("it cannot do {operation}, as {why}");
            return Err(Error::NoDirectRoute { device: device.to_string(), reason });
        }
        let mut declined = self.declined.lock();
        if !declined.contains(&operation) {
            declined.push(operation);
            drop(declined);
            let instead = if operation == Operation::Cache {
                "it reads every row from the host"
            } else {
                "the CPU does it"
            };
            warn_of_fallback!("{device} cannot do {operation}, as {why}, so {instead}");
        }
        Ok(())
    }

    fn map(&self) -> Access {
        if self.table.layout().nbytes() == 0 {
            return Access::NothingToRead;
        }
        let Some(table) = self.table.in_memory() else {
            return Access::Refused("it is on disk".into());
        };
        match Direct::map(table, &self.context) {
            Ok(direct) => Access::Direct(Box::new(direct)),
            Err(Error::NoDirectRoute { reason, .. }) => Access::Refused(reason),
            Err(error) => Access::Refused(error.to_string()),
        }
    }

    pub(super) fn count_staged(&self, rows: usize, row_bytes: usize) {
        self.staged_rows.fetch_add(rows as u64, Ordering::Relaxed);
        self.staged_bytes.fetch_add((rows * row_bytes) as u64, Ordering::Relaxed);
    }

    pub(super) fn count(&self, stats: &mut Stats, reset: bool) -> Result<()> {
        let read = |count: &AtomicU64| match reset {
            true => count.swap(0, Ordering::Relaxed),
            false => count.load(Ordering::Relaxed),
        };
        stats.rows += read(&self.staged_rows);
        stats.link_bytes += read(&self.staged_bytes);
        self.direct().map_or(Ok(()), |direct| direct.count(stats, reset))
    }

    pub(super) fn info(&self) -> Option<MappingInfo> {
        let refusal = self.access.get()?.refusal();
        let cache = self.direct().and_then(Direct::cache_allotment);
        Some(MappingInfo {
            device: self.device(),
            route: refusal.map_or(Route::Direct, |_| Route::Staged),
            pinning: self.direct().map(Direct::pinning),
            fallback_reason: refusal.map(String::from),
            declined: self.declined.lock().clone(),
            cached_rows: cache.map_or(0, |cache| cache.rows),
            cache_bytes: cache.map_or(0, |cache| cache.bytes),
        })
    }
}

impl Access {
    fn refusal(&self) -> Option<&str> {
        match self {
            Self::Refused(reason) => Some(reason),
            _ => None,
        }
    }
}
