//! Choosing how rows travel.

pub(crate) mod chooser;
pub(crate) mod measurements;

pub use crate::backend::Route;
use crate::backend::{Device, Operation};
use crate::error::invalid;
use crate::memory::access::Access;
use crate::{Error, Result};

/// What a call asks for.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// Where the rows go or, for a write, where they are.
    pub device: Device,
    pub operation: Operation,
    pub access: Access,
    /// The route that the caller insists on.
    pub route: Option<Route>,
    /// The plan's preference, which `route` and a capture overrule.
    pub prefers_staged: bool,
    pub capture: Capture,
}

impl Demand {
    #[inline]
    pub(crate) fn to_read(device: Device, operation: Operation) -> Self {
        let (access, capture) = (Access::Read, Capture::No);
        Self { device, operation, access, route: None, prefers_staged: false, capture }
    }
}

/// Whether the call's stream is capturing a graph.
#[derive(Clone, Copy)]
pub(crate) enum Capture {
    No,
    Possible,
    /// With what a graph cannot hold.
    Impossible(&'static str),
}

/// Whether a device can use a table in place. For several tables, the latest variant among them
/// decides.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MappingStatus {
    Mapped,
    /// It is mapped, but for this reason the device cannot do the operation.
    Unable(&'static str),
    /// An empty table has nothing to pin, and nothing to fall back from.
    Empty,
    Untried,
    /// With the cause and its remedy.
    Refused(String),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Take(Route),
    /// The route is not the best one, and the user should hear why.
    FallBack(Route),
    /// The answer depends on a mapping. Making one pins the table, so it waits until now.
    MapFirst,
}

/// The one place where a route is chosen. The split route counts as the direct one here, since it
/// needs the same mapping. How much of it the CPU then takes is the planner's question.
#[inline]
pub(crate) fn choose(demand: &Demand, mapping: &MappingStatus) -> Result<Choice> {
    use MappingStatus::{Empty, Mapped, Refused, Unable, Untried};
    use Route::{Cpu, Direct, Split, Staged};
    let Demand { device, operation, access, route, .. } = *demand;
    let impossible = |route| Err(invalid!("the {route} route cannot put rows on {device}"));
    let not_direct = |reason| Err(Error::NoDirectRoute { device: device.to_string(), reason });
    let not_in_a_graph = |operation| Err(Error::Capturing { operation });

    if device.is_cpu() {
        return match (access, route) {
            (Access::Write, Some(Direct)) => {
                Err(invalid!("the direct route writes rows that are on a device"))
            }
            (Access::Read, Some(route @ (Direct | Split | Staged))) => impossible(route),
            _ => Ok(Choice::Take(Cpu)),
        };
    }
    let by_the_cpu = if access == Access::Read { Staged } else { Cpu };
    match (demand.capture, route, mapping) {
        (Capture::Impossible(what), _, _) => not_in_a_graph(what),
        (Capture::Possible, None | Some(Direct | Split), Mapped) => Ok(Choice::Take(Direct)),
        (Capture::Possible, None | Some(Direct | Split), Empty | Untried | Refused(_)) => {
            not_in_a_graph("a gather from a table that is not mapped for the device")
        }
        (Capture::Possible, _, _) => not_in_a_graph("a gather by the CPU"),

        (_, Some(Cpu), _) if access == Access::Read => impossible(Cpu),
        (_, Some(Cpu | Staged), _) | (_, _, Empty) => Ok(Choice::Take(by_the_cpu)),
        (_, None, _) if demand.prefers_staged => Ok(Choice::Take(by_the_cpu)),
        (_, _, Untried) => Ok(Choice::MapFirst),
        (_, _, Mapped) => Ok(Choice::Take(Direct)),
        (_, None | Some(Split), Refused(_) | Unable(_)) => Ok(Choice::FallBack(by_the_cpu)),
        (_, Some(Direct), Refused(reason)) => not_direct(reason.clone()),
        (_, Some(Direct), Unable(why)) => not_direct(format!("it cannot do {operation}, as {why}")),
    }
}

#[cfg(test)]
mod tests {
    use super::Choice::*;
    use super::MappingStatus::*;
    use super::Route::*;
    use super::*;

    fn on(device: Device, route: Option<Route>) -> Demand {
        Demand { route, ..Demand::to_read(device, Operation::Gather) }
    }

    #[test]
    fn a_table_is_mapped_only_if_the_answer_depends_on_it() {
        let (cpu, gpu) = (Device::CPU, Device::cuda(0));
        let untried = |demand| choose(&demand, &Untried).ok();
        assert_eq!(untried(on(cpu, None)), Some(Take(Cpu)));
        assert_eq!(untried(on(gpu, Some(Staged))), Some(Take(Staged)));
        assert_eq!(untried(Demand { prefers_staged: true, ..on(gpu, None) }), Some(Take(Staged)));
        assert_eq!(untried(on(cpu, Some(Direct))), None);
        assert_eq!(untried(on(gpu, Some(Cpu))), None);
        assert_eq!(untried(on(gpu, None)), Some(MapFirst));
    }

    #[test]
    fn a_refusal_is_a_fall_back_unless_the_direct_route_is_demanded() {
        let (any, direct) = (on(Device::cuda(0), None), on(Device::cuda(0), Some(Direct)));
        assert_eq!(choose(&any, &Mapped).unwrap(), Take(Direct));
        assert_eq!(choose(&any, &Refused("no".into())).unwrap(), FallBack(Staged));
        let write = Demand { access: Access::Write, ..any };
        assert_eq!(choose(&write, &Unable("no")).unwrap(), FallBack(Cpu));
        let refused = choose(&direct, &Refused("why".into())).unwrap_err();
        assert_eq!(refused.to_string(), "cuda:0 cannot use the table in place: why");
        assert_eq!(choose(&direct, &Empty).unwrap(), Take(Staged));
        let split = Demand { prefers_staged: true, ..on(Device::cuda(0), Some(Split)) };
        assert_eq!(choose(&split, &Mapped).unwrap(), Take(Direct));
        assert_eq!(choose(&split, &Refused("no".into())).unwrap(), FallBack(Staged));
    }

    #[test]
    fn a_graph_holds_only_the_direct_route_and_never_maps() {
        let capturing = Demand {
            capture: Capture::Possible,
            prefers_staged: true,
            ..on(Device::cuda(0), None)
        };
        assert_eq!(choose(&capturing, &Mapped).unwrap(), Take(Direct));
        for status in [Untried, Unable("no"), Refused("no".into())] {
            assert!(matches!(choose(&capturing, &status), Err(Error::Capturing { .. })));
        }
    }
}
