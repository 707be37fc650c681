//! Options of single calls.

use super::Route;
use crate::Result;
use crate::backend::{Device, Plan, Stream};
use crate::error::invalid;
use crate::tensor::Bounds;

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
    pub(super) device: Option<Device>,
    pub(super) bounds: Bounds,
    pub(super) route: Option<Route>,
    pub(super) stream: Option<Stream>,
    pub(super) check: bool,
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

    /// The kernel's shape, within [`max_sms`](Self::max_sms).
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan, ..self }
    }

    pub(super) fn plan_within_budget(&self) -> Result<Plan> {
        if self.max_sms == Some(0) {
            return Err(invalid!("max_sms must be at least 1"));
        }
        let sms = self.max_sms.into_iter().chain(self.plan.sms).min();
        Ok(Plan { sms, ..self.plan })
    }
}

/// How to write.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WriteOptions {
    pub(super) bounds: Bounds,
    pub(super) stream: Option<Stream>,
}

impl WriteOptions {
    /// A bad id is an error, and no row changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// What an id outside the table means.
    pub fn bounds(self, bounds: Bounds) -> Self {
        Self { bounds, ..self }
    }

    /// The stream that produces the ids or rows that are on a device.
    pub fn stream(self, stream: &Stream) -> Self {
        Self { stream: Some(stream.clone()), ..self }
    }
}
