//! Settings for how rows are brought to a device.

use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Result};

/// How rows are brought to a device. Every plan gives the same rows; only the speed differs.
///
/// A plan prints as text and parses back, such as `route=direct,order=on,sms=16,loads=4`. The back
/// end chooses whatever a plan leaves out, so the default plan, `auto`, leaves it everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Whether to prefer the staged route. A route that the caller demands comes first.
    pub(crate) staged: Option<bool>,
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

const ROUTES: [&str; 2] = ["direct", "staged"];
const SWITCH: [&str; 2] = ["off", "on"];

impl Plan {
    /// This plan, with `other`'s choices where it makes none.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            staged: self.staged.or(other.staged),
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
            if let Some((field, words)) = match name {
                "route" => Some((&mut plan.staged, ROUTES)),
                "order" => Some((&mut plan.order, SWITCH)),
                _ => None,
            } {
                if !words.contains(&value) {
                    return Err(invalid!(
                        "{setting:?} in a plan: {name} must be {}",
                        words.join(" or ")
                    ));
                }
                *field = Some(value == words[1]);
                continue;
            }
            let value: u32 = value.parse().unwrap_or(0);
            let power_of_two_in =
                |least, most| value.is_power_of_two() && (least..=most).contains(&value);
            let (field, allowed, rule) = match name {
                "sms" => (&mut plan.sms, value > 0, "at least 1"),
                "threads" => {
                    (&mut plan.threads, power_of_two_in(32, 512), "32, 64, 128, 256 or 512")
                }
                "loads" => (&mut plan.loads, power_of_two_in(1, 8), "1, 2, 4 or 8"),
                "lanes" => (&mut plan.lanes, power_of_two_in(1, 32), "1, 2, 4, 8, 16 or 32"),
                _ => {
                    return Err(invalid!(
                        "a plan sets route, order, sms, threads, loads or lanes, not {name:?}"
                    ));
                }
            };
            if !allowed {
                return Err(invalid!("{setting:?} in a plan: {name} must be {rule}"));
            }
            *field = Some(value);
        }
        Ok(plan)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = [
            ("sms", self.sms),
            ("threads", self.threads),
            ("loads", self.loads),
            ("lanes", self.lanes),
        ];
        let set = fields.iter().filter_map(|&(name, value)| Some(format!("{name}={}", value?)));
        let choices = [("route", self.staged, ROUTES), ("order", self.order, SWITCH)];
        let chosen = choices.iter().filter_map(|&(name, value, words)| {
            Some(format!("{name}={}", words[usize::from(value?)]))
        });
        let text = chosen.chain(set).collect::<Vec<_>>().join(",");
        f.pad(if text.is_empty() { "auto" } else { &text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_parse_back_and_bad_ones_are_refused() {
        for text in
            ["auto", "route=staged", "order=off,loads=8", "sms=3,threads=64,loads=2,lanes=16"]
        {
            assert_eq!(text.parse::<Plan>().unwrap().to_string(), text);
        }
        for text in
            ["", "sms=0", "sms", "loads=3", "threads=1024", "lanes=-1", "speed=9", "order=1"]
        {
            assert!(text.parse::<Plan>().is_err(), "{text}");
        }
    }
}
