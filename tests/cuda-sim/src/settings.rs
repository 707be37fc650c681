//! The platform being imitated and the failures to inject.

use crate::codes::Code;
use crate::control::entry_index;
use crate::cost::Costs;
use crate::hide::hide;
use crate::misuse;

pub const MAX_DEVICES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Pcie,
    PcieReadOnly,
    Wsl,
    Gh200,
    NoRegister,
    NoPools,
    Stub,
    NoDevice,
}

impl Profile {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pcie" => Self::Pcie,
            "pcie-readonly" => Self::PcieReadOnly,
            "wsl" => Self::Wsl,
            "gh200" => Self::Gh200,
            "no-register" => Self::NoRegister,
            "no-pools" => Self::NoPools,
            "stub" => Self::Stub,
            "no-device" => Self::NoDevice,
            _ => return None,
        })
    }

    pub fn registers(self) -> bool {
        self != Self::NoRegister
    }

    pub fn registers_read_only(self) -> bool {
        matches!(self, Self::PcieReadOnly | Self::Gh200)
    }

    pub fn keeps_host_addresses(self) -> bool {
        self != Self::Wsl
    }

    pub fn uses_host_page_tables(self) -> bool {
        self == Self::Gh200
    }

    pub fn compute_capability(self) -> u32 {
        if self == Self::Gh200 { 90 } else { 80 }
    }
}

struct Failure {
    entry: String,
    /// Matching calls until it fires; 0 fires on every call.
    countdown: u64,
    code: Code,
}

impl Failure {
    fn parse(text: &str) -> Option<Self> {
        let [entry, countdown, code] = text.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        (entry == "*" || entry_index(entry).is_some()).then_some(Self {
            entry: entry.to_owned(),
            countdown: countdown.parse().ok()?,
            code: code.parse().ok()?,
        })
    }

    fn matches(&self, entry: &str) -> bool {
        // A caller cannot recover when the calls that describe an error or restore its thread fail.
        let spared = entry.starts_with("cuGetError")
            || entry == "cuCtxPopCurrent_v2"
            || entry == "cuThreadExchangeStreamCaptureMode";
        self.entry == entry || (self.entry == "*" && !spared)
    }
}

pub struct Settings {
    pub profile: Profile,
    pub devices: usize,
    pub device_bytes: u64,
    pub register_cap: u64,
    pin_budget: Option<u64>,
    pub refuse_shared_page: bool,
    pub ptx_isa: u32,
    pub check_leaks: bool,
    pub shutdown: bool,
    pub trace: bool,
    pub eager_callbacks: bool,
    pub costs: Costs,
    failures: Vec<Failure>,
}

const DEFAULT_REGISTER_CAP: u64 = (512 << 30) - 1;

impl Default for Settings {
    fn default() -> Self {
        Self {
            profile: Profile::Pcie,
            devices: 2,
            device_bytes: 16 << 30,
            register_cap: DEFAULT_REGISTER_CAP,
            pin_budget: None,
            refuse_shared_page: false,
            ptx_isa: 84,
            check_leaks: false,
            shutdown: false,
            trace: false,
            eager_callbacks: false,
            costs: Costs::default(),
            failures: Vec::new(),
        }
    }
}

impl Settings {
    pub fn apply(&mut self, pairs: &str) {
        for pair in pairs.split(',').map(str::trim).filter(|p| !p.is_empty()) {
            if self.set(pair).is_none() {
                misuse(format_args!("unknown or malformed setting `{pair}`"));
            }
        }
    }

    fn set(&mut self, pair: &str) -> Option<()> {
        match pair.split_once('=')? {
            ("profile", name) => self.profile = Profile::named(name)?,
            ("devices", n) => self.devices = n.parse().ok().filter(|&n| n <= MAX_DEVICES)?,
            ("device_bytes", n) => self.device_bytes = n.parse().ok()?,
            ("register_cap", "none") => self.register_cap = DEFAULT_REGISTER_CAP,
            ("register_cap", n) => self.register_cap = n.parse().ok()?,
            ("pin_budget", "none") => self.pin_budget = None,
            ("pin_budget", n) => self.pin_budget = Some(n.parse().ok()?),
            ("shared_page", code @ ("0" | "712")) => self.refuse_shared_page = code == "712",
            ("ptx_isa", n) => self.ptx_isa = n.parse().ok()?,
            ("check_leaks", on @ ("0" | "1")) => self.check_leaks = on == "1",
            ("shutdown", on @ ("0" | "1")) => self.shutdown = on == "1",
            ("trace", on @ ("0" | "1")) => self.trace = on == "1",
            ("eager_callbacks", on @ ("0" | "1")) => self.eager_callbacks = on == "1",
            ("hide", name) => entry_index(name).map(|_| hide(name))?,
            ("fail", "none") => self.failures.clear(),
            ("fail", rule) => {
                let failure = Failure::parse(rule)?;
                self.failures.retain(|old| old.entry != failure.entry);
                self.failures.push(failure);
            }
            (key, value) => self.costs.set(key, value)?,
        }
        Some(())
    }

    pub fn pin_budget(&self) -> u64 {
        self.pin_budget.unwrap_or(match self.profile {
            Profile::Wsl => 1 << 30,
            _ => u64::MAX,
        })
    }

    /// Counts a call of `entry` against the injected failures, and gives the code if one is due.
    pub fn due_failure(&mut self, entry: &str) -> Option<Code> {
        let mut due = None;
        self.failures.retain_mut(|failure| {
            if !failure.matches(entry) {
                return true;
            }
            if failure.countdown > 1 {
                failure.countdown -= 1;
                return true;
            }
            due = Some(failure.code);
            failure.countdown == 0
        });
        due
    }
}
