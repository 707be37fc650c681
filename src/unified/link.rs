//! One table's tie to one device.

use std::sync::{Arc, Once, OnceLock};

use super::direct::Direct;
use super::{MappingInfo, Route, route};
use crate::backend::runtime::{Context, Queue};
use crate::backend::{Device, Stream, registry};
use crate::tensor::HostTensor;
use crate::{Error, Result};

pub(super) struct Link {
    /// Settled when first asked for.
    access: OnceLock<Access>,
    warned: Once,
    table: HostTensor,
    context: Arc<Context>,
}

enum Access {
    Direct(Direct),
    /// An empty table has nothing to pin, and nothing to fall back from.
    NothingToRead,
    Refused(String),
}

impl Link {
    pub(super) fn open(table: HostTensor, device: Device) -> Result<Self> {
        Ok(Self {
            access: OnceLock::new(),
            warned: Once::new(),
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

    /// Raises the bad id of an earlier gather on `queue`, if one has shown. Never waits otherwise.
    pub(super) fn raise_earlier(&self, queue: &Queue<'_>) -> Result<()> {
        self.direct().map_or(Ok(()), |direct| direct.raise_on(queue))
    }

    /// The route for rows wanted on this device. Maps the table if need be.
    pub(super) fn route(&self, demanded: Option<Route>) -> Result<Route> {
        let refusal = || self.access.get_or_init(|| self.map()).refusal();
        let route = route::choose(self.device(), demanded, refusal)?;
        if let (Route::Staged, None) = (route, demanded) {
            self.warned.call_once(|| {
                let (device, reason) = (self.device(), refusal().unwrap_or_default());
                log::warn!("{device} cannot read the table in place, so its rows are staged through the CPU: {reason}");
            });
        }
        Ok(route)
    }

    fn map(&self) -> Access {
        if self.table.layout().nbytes() == 0 {
            return Access::NothingToRead;
        }
        match Direct::map(&self.table, &self.context) {
            Ok(direct) => Access::Direct(direct),
            Err(Error::NoDirectRoute { reason, .. }) => Access::Refused(reason),
            Err(error) => Access::Refused(error.to_string()),
        }
    }

    pub(super) fn info(&self) -> Option<MappingInfo> {
        let refusal = self.access.get()?.refusal();
        Some(MappingInfo {
            device: self.device(),
            route: refusal.map_or(Route::Direct, |_| Route::Staged),
            pinning: self.direct().map(Direct::pinning),
            fallback_reason: refusal.map(String::from),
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
