//! Choosing how rows travel.

use std::fmt;
use std::str::FromStr;

use crate::backend::Device;
use crate::error::invalid;
use crate::{Error, Result};

/// How rows get from the table to where they are wanted. Every route gives the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The CPU gathers them, for the host.
    Cpu,
    /// A kernel on the device reads the pinned table in place.
    Direct,
    /// The CPU gathers them into pinned chunks, and each is copied while the next is gathered.
    Staged,
}

/// The route for rows that are wanted on `device`.
///
/// `refusal` says why the device cannot read the table in place. Asking pins the table, so it is
/// asked only if the answer matters.
#[inline]
pub(super) fn choose<'a>(
    device: Device,
    demanded: Option<Route>,
    refusal: impl FnOnce() -> Option<&'a str>,
) -> Result<Route> {
    match (device.is_cpu(), demanded) {
        (true, None | Some(Route::Cpu)) => Ok(Route::Cpu),
        (true, Some(route)) | (false, Some(route @ Route::Cpu)) => {
            Err(invalid!("the {route} route cannot put rows on {device}"))
        }
        (false, Some(Route::Staged)) => Ok(Route::Staged),
        (false, _) => match (refusal(), demanded) {
            (None, _) => Ok(Route::Direct),
            (Some(_), None) => Ok(Route::Staged),
            (Some(reason), Some(_)) => {
                Err(Error::NoDirectRoute { device: device.to_string(), reason: reason.into() })
            }
        },
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "direct" => Ok(Self::Direct),
            "staged" => Ok(Self::Staged),
            _ => Err(invalid!("route must be \"cpu\", \"direct\" or \"staged\", not {text:?}")),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Direct => "direct",
            Self::Staged => "staged",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Route::*;
    use super::*;

    #[test]
    fn the_device_and_the_demand_decide() {
        let (cpu, gpu) = (Device::CPU, Device::cuda(0));
        let never = || panic!("the table must not be pinned for this");
        assert_eq!(choose(cpu, None, never).unwrap(), Cpu);
        assert_eq!(choose(gpu, Some(Staged), never).unwrap(), Staged);
        assert!(choose(cpu, Some(Direct), never).is_err());
        assert!(choose(gpu, Some(Cpu), never).is_err());
        assert_eq!(choose(gpu, None, || None).unwrap(), Direct);
        assert_eq!(choose(gpu, None, || Some("no")).unwrap(), Staged);
        let refused = choose(gpu, Some(Direct), || Some("why")).unwrap_err();
        assert_eq!(refused.to_string(), "cuda:0 cannot use the table in place: why");
    }
}
