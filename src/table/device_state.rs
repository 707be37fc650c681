//! What one table keeps for one device: its mapping or the reason for having none, and its plan.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::mapped::MappedTable;
use super::route::measurements::Measurements;
use super::route::{self, Choice, Demand, MappingStatus};
use super::stats::CpuReads;
use super::stored::Stored;
use super::{MappingInfo, Route, Stats};
use crate::backend::interface::Refusal;
use crate::backend::runtime::{Context, Fence, InFlight, Queue};
use crate::backend::{Device, Operation, Plan, Stream, registry};
use crate::error::warn_of_fallback;
use crate::os::messages;
use crate::{HostTensor, Result};

/// After a refusal that may be temporary, the next call tries to map again. Each failure then
/// multiplies the number of calls before the next try, since a try can take seconds.
const RETRY_GROWTH: u32 = 4;
const MOST_CALLS_BETWEEN_RETRIES: u32 = 1 << 16;

pub(crate) struct DeviceState {
    mapped: OnceLock<MappedTable>,
    refused: Mutex<Option<Refused>>,
    /// Held while the table is being mapped.
    mapping_turn: Mutex<()>,
    has_warned: AtomicBool,
    /// What the device has been asked for and could not do, although it reads the table in place.
    declined: Mutex<Vec<Operation>>,
    plan: Mutex<Plan>,
    measurements: Measurements,
    /// The copies of staged results. They have done with the table, but not with their output.
    staged: InFlight,
    cpu_reads: Arc<CpuReads>,
    /// See [`step_together`].
    partners: Mutex<Option<Partners>>,
    table: Stored,
    context: Arc<Context>,
}

/// Tables that have been in a step together.
type Partners = Arc<[Weak<DeviceState>]>;

struct Refused {
    refusal: Refusal,
    calls_between_retries: u32,
    calls_since: u32,
}

impl Refused {
    fn is_due_for_retry(&self) -> bool {
        self.refusal.is_temporary && self.calls_since >= self.calls_between_retries
    }
}

/// The route for an operation on these tables, all on one device. It maps them if the answer
/// depends on that, and reports a fall-back once.
///
/// `obstacle` is asked, once they are all mapped, why the device still cannot do the operation.
pub(crate) fn settle_route(
    states: &[Arc<DeviceState>],
    demand: &Demand,
    obstacle: impl Fn() -> Option<&'static str>,
) -> Result<Route> {
    let first = &states[0];
    states.iter().for_each(|state| state.count_call(demand.route));
    loop {
        let status = match states.iter().map(|state| state.status()).max() {
            Some(MappingStatus::Mapped) if !first.context.supports(demand.operation) => {
                MappingStatus::Unable("its back end lacks it")
            }
            Some(MappingStatus::Mapped) => {
                obstacle().map_or(MappingStatus::Mapped, MappingStatus::Unable)
            }
            status => status.expect("an operation has a table"),
        };
        match route::choose(demand, &status)? {
            Choice::Take(route) => return Ok(route),
            Choice::MapFirst => states.iter().for_each(|state| state.map()),
            Choice::FallBack(route) => {
                first.report_fallback(demand.operation, &status);
                return Ok(route);
            }
        }
    }
}

/// Notes that one launch writes all of these tables. A bad id calls the whole launch off but is recorded
/// for one table only, so from now on the host's readers of each look at the others' records too.
///
/// The caller holds a writer's guard on them all.
pub(crate) fn step_together<'a>(states: impl Iterator<Item = &'a Arc<DeviceState>> + Clone) {
    let mut known = states.clone().map(|state| state.partners.lock().clone());
    if let Some(Some(first)) = known.next()
        && known.all(|other| other.is_some_and(|other| Arc::ptr_eq(&first, &other)))
    {
        return;
    }
    // An earlier step with other partners may still be queued, so they are kept.
    let mut earlier: Vec<_> = states.clone().filter_map(|s| s.partners.lock().clone()).collect();
    earlier.sort_unstable_by_key(|partners| partners.as_ptr());
    earlier.dedup_by_key(|partners| partners.as_ptr());
    let alive = earlier.iter().flat_map(|all| all.iter()).filter(|old| old.strong_count() > 0);
    let mut all: Vec<_> = states.clone().map(Arc::downgrade).chain(alive.cloned()).collect();
    all.sort_unstable_by_key(Weak::as_ptr);
    all.dedup_by_key(|state| state.as_ptr());
    let all = Partners::from(all);
    states.for_each(|state| *state.partners.lock() = Some(Arc::clone(&all)));
}

impl DeviceState {
    pub(crate) fn open(table: Stored, device: Device) -> Result<Self> {
        Ok(Self {
            mapped: OnceLock::new(),
            refused: Mutex::default(),
            mapping_turn: Mutex::default(),
            has_warned: AtomicBool::new(false),
            declined: Mutex::default(),
            plan: Mutex::default(),
            measurements: Measurements::default(),
            staged: InFlight::default(),
            cpu_reads: Arc::default(),
            partners: Mutex::default(),
            table,
            context: registry::context(device)?,
        })
    }

    pub(crate) fn device(&self) -> Device {
        self.context.device()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn queue<'a>(&'a self, stream: Option<&'a Stream>) -> Result<Queue<'a>> {
        Queue::new(&self.context, stream)
    }

    pub(crate) fn plan(&self) -> Plan {
        *self.plan.lock()
    }

    pub(crate) fn set_plan(&self, plan: Plan) {
        *self.plan.lock() = plan;
        self.measurements.forget();
    }

    pub(crate) fn measurements(&self) -> &Measurements {
        &self.measurements
    }

    pub(crate) fn cpu_reads(&self) -> &Arc<CpuReads> {
        &self.cpu_reads
    }

    /// The mapping, if it has been made.
    pub(crate) fn mapped(&self) -> Option<&MappedTable> {
        self.mapped.get()
    }

    /// The mapping, made now if need be, if the device is to do `operation` on this table itself.
    pub(crate) fn mapped_for(
        self: &Arc<Self>,
        operation: Operation,
        demanded: Option<Route>,
    ) -> Result<Option<&MappedTable>> {
        let demand = Demand { route: demanded, ..Demand::to_read(self.device(), operation) };
        let route = settle_route(std::slice::from_ref(self), &demand, || None)?;
        Ok(self.mapped().filter(|_| route == Route::Direct))
    }

    /// Raises the bad id of an earlier call on `queue`, if one has shown. Never waits otherwise.
    pub(crate) fn raise_earlier(&self, queue: &Queue<'_>) -> Result<()> {
        self.mapped().map_or(Ok(()), |mapped| mapped.raise_on(queue))
    }

    /// Raises a bad id that has shown on any stream, in this table or in one of its partners.
    pub(crate) fn raise_unseen(&self) -> Result<()> {
        let raise = |state: &Self| state.mapped().map_or(Ok(()), MappedTable::raise_any);
        raise(self)?;
        let Some(partners) = self.partners.lock().clone() else { return Ok(()) };
        partners.iter().filter_map(Weak::upgrade).try_for_each(|partner| raise(&partner))
    }

    fn status(&self) -> MappingStatus {
        if self.mapped().is_some() {
            return MappingStatus::Mapped;
        }
        match &*self.refused.lock() {
            _ if self.table.layout().nbytes() == 0 => MappingStatus::Empty,
            Some(refused) if !refused.is_due_for_retry() => {
                MappingStatus::Refused(refused.refusal.reason.clone())
            }
            _ => MappingStatus::Untried,
        }
    }

    /// Counts a call towards the next retry of a refused mapping. Demanding the direct route
    /// retries at once.
    fn count_call(&self, demanded: Option<Route>) {
        if self.mapped().is_none()
            && let Some(refused) = &mut *self.refused.lock()
        {
            let calls = if demanded == Some(Route::Direct) { u32::MAX } else { 1 };
            refused.calls_since = refused.calls_since.saturating_add(calls);
        }
    }

    fn map(&self) {
        let _messages = messages::defer();
        let _turn = self.mapping_turn.lock();
        if self.status() != MappingStatus::Untried {
            return;
        }
        let table = match self.table.why_staged() {
            Some(reason) => Err(Refusal::permanent(reason)),
            None => self.table.whole().map_err(Refusal::from),
        };
        // Pinning reads every byte. If they are damaged, the staged route then raises that.
        let pin = |table: &HostTensor| {
            let mapped = MappedTable::new(table, &self.context)?;
            table.verify_checksum().map(|()| mapped).map_err(Refusal::from)
        };
        match table.and_then(pin) {
            Ok(mapped) => _ = self.mapped.set(mapped),
            Err(refusal) => {
                let mut refused = self.refused.lock();
                let calls_between_retries = refused.as_ref().map_or(1, |before| {
                    (before.calls_between_retries * RETRY_GROWTH).min(MOST_CALLS_BETWEEN_RETRIES)
                });
                *refused = Some(Refused { refusal, calls_between_retries, calls_since: 0 });
            }
        }
    }

    fn report_fallback(&self, operation: Operation, status: &MappingStatus) {
        let device = self.device();
        match status {
            // For a table that was asked to stay in its files, staging is no fall-back.
            MappingStatus::Refused(_) if self.table.why_staged().is_some() => {}
            MappingStatus::Refused(reason) if !self.has_warned.swap(true, Ordering::Relaxed) => {
                warn_of_fallback!(
                    "{device} cannot read the table in place, so its rows are staged through the CPU: {reason}"
                );
            }
            MappingStatus::Unable(why) if self.note_declined(operation) => {
                let instead = match operation {
                    Operation::Cache => "it reads every row from the host",
                    _ => "the CPU does it",
                };
                warn_of_fallback!("{device} cannot do {operation}, as {why}, so {instead}");
            }
            _ => {}
        }
    }

    /// Returns whether this is the first time.
    fn note_declined(&self, operation: Operation) -> bool {
        let mut declined = self.declined.lock();
        let is_new = !declined.contains(&operation);
        declined.extend(is_new.then_some(operation));
        is_new
    }

    pub(crate) fn add_staged(&self, copied: &Fence, ids: usize, bytes: usize) {
        self.staged.add(copied);
        self.cpu_reads.count(ids, bytes);
    }

    /// Waits for all the work that the table has queued here, and gives back the memory that was
    /// kept for large results.
    pub(crate) fn wait(&self) -> Result<()> {
        self.staged.wait()?;
        self.mapped().map_or(Ok(()), MappedTable::wait)?;
        self.context.trim();
        Ok(())
    }

    pub(crate) fn count(&self, stats: &mut Stats, reset: bool) -> Result<()> {
        // This waits for the host functions too.
        self.mapped().map_or(Ok(()), |mapped| mapped.count(stats, reset))?;
        self.cpu_reads.add_to(stats, reset);
        Ok(())
    }

    /// `None` until the device has been asked to map the table.
    pub(crate) fn info(&self) -> Option<MappingInfo> {
        let fallback_reason = match self.status() {
            MappingStatus::Mapped | MappingStatus::Empty => None,
            _ => Some(self.refused.lock().as_ref()?.refusal.reason.clone()),
        };
        let cache = self.mapped().and_then(MappedTable::cache_allotment);
        Some(MappingInfo {
            device: self.device(),
            route: fallback_reason.as_ref().map_or(Route::Direct, |_| Route::Staged),
            pinning: self.mapped().map(|mapped| mapped.mapping().pinning()),
            fallback_reason,
            declined: self.declined.lock().clone(),
            cached_rows: cache.map_or(0, |cache| cache.rows),
            cache_bytes: cache.map_or(0, |cache| cache.bytes),
        })
    }
}
