//! Settings for how rows are brought to a device.

use std::fmt;
use std::str::FromStr;

use super::Route;
use crate::error::invalid;
use crate::{Error, Result};

/// How rows are brought to a device. Every plan gives the same rows; only the speed differs.
///
/// A plan prints as text and parses back, such as `route=split,cpu_share=0.6,order=on,sms=16`. The
/// library chooses whatever a plan leaves out, so the default plan, `auto`, leaves it everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The route to prefer, never `Route::Cpu`. A route in the call's options overrides it.
    pub(crate) route: Option<Route>,
    /// The CPU's share on the split route.
    pub(crate) cpu_thousandths: Option<u16>,
    /// Whether to merge repeated ids and read in address order.
    pub(crate) order: Option<bool>,
    /// The most multiprocessors to occupy.
    pub(crate) sms: Option<u32>,
    /// Threads on each of them.
    pub(crate) threads: Option<u32>,
    /// Reads that each thread keeps in flight.
    pub(crate) loads: Option<u32>,
    /// Threads that read one stretch of a row together.
    pub(crate) lanes: Option<u32>,
}

impl Plan {
    pub(crate) fn cpu_share(self) -> Option<f64> {
        self.cpu_thousandths.map(|thousandths| f64::from(thousandths) / 1000.0)
    }

    pub(crate) fn with_cpu_share(self, share: Option<f64>) -> Self {
        Self { cpu_thousandths: share.map(|share| (share * 1000.0).round() as u16), ..self }
    }

    /// Divides the budget of multiprocessors among `kernels` that run at once.
    pub(crate) fn with_sms_shared_by(self, kernels: u32) -> Self {
        Self { sms: self.sms.map(|sms| (sms / kernels).max(1)), ..self }
    }

    /// This plan, with its unset fields taken from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            route: self.route.or(other.route),
            cpu_thousandths: self.cpu_thousandths.or(other.cpu_thousandths),
            order: self.order.or(other.order),
            sms: self.sms.or(other.sms),
            threads: self.threads.or(other.threads),
            loads: self.loads.or(other.loads),
            lanes: self.lanes.or(other.lanes),
        }
    }
}

impl FromStr for Plan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut plan = Self::default();
        for setting in text.split(',').map(str::trim).filter(|&s| s != "auto") {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let refuse = |rule| invalid!("{setting:?} in a plan: {name} must be {rule}");
            let number = |is_allowed: fn(&u32) -> bool, rule| {
                value.parse().ok().filter(is_allowed).map(Some).ok_or_else(|| refuse(rule))
            };
            match name {
                "route" => {
                    let route = value.parse().ok().filter(|&route| route != Route::Cpu);
                    plan.route = Some(route.ok_or_else(|| refuse("direct, split or staged"))?);
                }
                "cpu_share" => {
                    let share = value.parse().ok().filter(|share| (0.0..=1.0).contains(share));
                    plan = plan.with_cpu_share(Some(share.ok_or_else(|| refuse("from 0 to 1"))?));
                }
                "order" if matches!(value, "on" | "off") => plan.order = Some(value == "on"),
                "order" => return Err(refuse("off or on")),
                "sms" => plan.sms = number(|&sms| sms > 0, "at least 1")?,
                "threads" => {
                    let is_allowed = |n: &u32| [32, 64, 128, 256, 512].contains(n);
                    plan.threads = number(is_allowed, "32, 64, 128, 256 or 512")?;
                }
                "loads" => plan.loads = number(|n| [1, 2, 4, 8].contains(n), "1, 2, 4 or 8")?,
                "lanes" => {
                    let is_allowed = |n: &u32| [1, 2, 4, 8, 16, 32].contains(n);
                    plan.lanes = number(is_allowed, "1, 2, 4, 8, 16 or 32")?;
                }
                _ => {
                    return Err(invalid!(
                        "a plan sets route, cpu_share, order, sms, threads, loads or lanes, not {name:?}"
                    ));
                }
            }
        }
        if plan.cpu_thousandths.is_some() && *plan.route.get_or_insert(Route::Split) != Route::Split
        {
            return Err(invalid!(
                "cpu_share in a plan is for route=split, and {text:?} has another"
            ));
        }
        Ok(plan)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn setting(name: &str, value: Option<impl fmt::Display>) -> Option<String> {
            Some(format!("{name}={}", value?))
        }
        let settings = [
            setting("route", self.route),
            setting("cpu_share", self.cpu_share().filter(|_| self.route == Some(Route::Split))),
            setting("order", self.order.map(|is_on| if is_on { "on" } else { "off" })),
            setting("sms", self.sms),
            setting("threads", self.threads),
            setting("loads", self.loads),
            setting("lanes", self.lanes),
        ];
        let text = settings.into_iter().flatten().collect::<Vec<_>>().join(",");
        f.pad(if text.is_empty() { "auto" } else { &text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_parse_back_and_bad_ones_are_refused() {
        for text in [
            "auto",
            "route=staged",
            "route=split",
            "route=split,cpu_share=0.625,order=on",
            "order=off,loads=8",
            "sms=3,threads=64,loads=2,lanes=16",
        ] {
            assert_eq!(text.parse::<Plan>().unwrap().to_string(), text);
        }
        assert_eq!("cpu_share=1".parse::<Plan>().unwrap().to_string(), "route=split,cpu_share=1");
        for text in [
            "",
            "sms=0",
            "sms",
            "loads=3",
            "threads=1024",
            "lanes=-1",
            "speed=9",
            "order=1",
            "route=cpu",
            "cpu_share=1.1",
            "cpu_share=nan",
            "route=direct,cpu_share=0.5",
        ] {
            assert!(text.parse::<Plan>().is_err(), "{text}");
        }
    }
}
