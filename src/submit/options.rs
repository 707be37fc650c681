//! Options of single calls.

use crate::Result;
use crate::backend::{Device, Plan, Stream, View};
use crate::error::invalid;
use crate::table::Route;
use crate::tensor::{Bounds, DType};

/// How to gather.
///
/// ```
/// use hostgather::{Bounds, Device, GatherOptions};
///
/// let options = GatherOptions::new().device(Device::cuda(0)).bounds(Bounds::Zero).max_sms(8);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GatherOptions {
    pub(crate) device: Option<Device>,
    pub(crate) dtype: Option<DType>,
    pub(crate) bounds: Bounds,
    pub(crate) route: Option<Route>,
    pub(crate) stream: Option<Stream>,
    pub(crate) check: bool,
    pub(crate) never_waits: bool,
    /// Whether to measure a call whatever its size, and wherever its ids are.
    pub(super) is_tuning: bool,
    max_sms: Option<u32>,
    plan: Plan,
}

impl GatherOptions {
    /// Rows go where the ids are, by the best route, and a bad id is an error.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the rows go.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The type of the result, converted in the same pass, bit for bit as PyTorch converts: among
    /// `float64`, `float32`, `float16` and `bfloat16`, and to them from `float8`.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// What an id outside the table means.
    pub fn bounds(self, bounds: Bounds) -> Self {
        Self { bounds, ..self }
    }

    /// Demands a route. With [`Route::Direct`], what would be a fall-back is an error.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// The stream for the work: one of the rows' device or, if they go to the host, of the ids'.
    pub fn stream(self, stream: &Stream) -> Self {
        Self { stream: Some(stream.clone()), ..self }
    }

    /// Whether to wait for a kernel that was given device ids, so that this call raises a bad one.
    pub fn check(self, check: bool) -> Self {
        Self { check, ..self }
    }

    /// The most multiprocessors that the kernel may occupy, leaving the rest to other streams.
    pub fn max_sms(self, max_sms: u32) -> Self {
        Self { max_sms: Some(max_sms), ..self }
    }

    /// Choices that come before those of the table's own [plan](crate::UnifiedTensor::plan).
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan, ..self }
    }

    /// Makes the call give [`Error::WouldWait`](crate::Error::WouldWait) unless the CPU can do it at
    /// once, so that a binding can try it without letting go of its interpreter's lock.
    #[doc(hidden)]
    pub fn without_waiting(self) -> Self {
        Self { never_waits: true, ..self }
    }

    /// The same options for pooling, adding or a step, in which no id counts from the end.
    pub(crate) fn without_counting_back(&self) -> Self {
        self.clone().bounds(self.bounds.without_counting_back())
    }

    /// Where a read's rows go: to `out` if there is one, and otherwise by default to the ids' device.
    #[inline]
    pub(crate) fn device_of_rows(&self, ids: &View<'_>, out: Option<&View<'_>>) -> Result<Device> {
        match (out.map(View::device), self.device) {
            (Some(device), Some(wanted)) if wanted != device => {
                Err(invalid!("out is on {device}, but the rows are wanted on {wanted}"))
            }
            (device, wanted) => Ok(device.or(wanted).unwrap_or(ids.device())),
        }
    }

    pub(crate) fn tuning(self) -> Self {
        Self { is_tuning: true, ..self }
    }

    pub(crate) fn plan_within_budget(&self, tables: Plan) -> Result<Plan> {
        if self.max_sms == Some(0) {
            return Err(invalid!("max_sms must be at least 1"));
        }
        let plan = self.plan.or(tables);
        Ok(Plan { sms: self.max_sms.into_iter().chain(plan.sms).min(), ..plan })
    }
}

/// How to write.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WriteOptions(pub(crate) GatherOptions);

impl WriteOptions {
    /// A bad id is an error, and no row changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// What an id outside the table means.
    pub fn bounds(self, bounds: Bounds) -> Self {
        Self(self.0.bounds(bounds))
    }

    /// Demands that the rows' device write them ([`Route::Direct`]), or that the CPU do.
    pub fn route(self, route: Route) -> Self {
        Self(self.0.route(route))
    }

    /// Whether to wait for a kernel that was given device ids, so that this call raises a bad one.
    pub fn check(self, check: bool) -> Self {
        Self(self.0.check(check))
    }

    /// As [`GatherOptions::without_waiting`].
    #[doc(hidden)]
    pub fn without_waiting(self) -> Self {
        Self(self.0.without_waiting())
    }

    /// The stream for the work: one of the device that the rows are on, or else the ids.
    pub fn stream(self, stream: &Stream) -> Self {
        Self(self.0.stream(stream))
    }
}
