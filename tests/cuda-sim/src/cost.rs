//! The cost model behind event times. Its defaults are fitted to an H100 and an H200 on PCIe 5.
//!
//! Work takes as long as the slowest thing that it waits for: the link, address translation, or the
//! host's cores. Work that overlaps in time shares the link. All times are in nanoseconds.

use crate::ptx::SpanRead;

/// What one entry of the translation cache covers.
pub const SPAN_BYTES: u64 = 64 << 10;
const SECTOR_BYTES: f64 = 32.0;

pub struct Costs {
    /// Bytes a nanosecond, which is GB/s.
    link_gbps: f64,
    /// The link's time for one request of a kernel, however few bytes that asks for.
    request_ns: f64,
    miss_ns: f64,
    reach_bytes: f64,
    /// How fast the host's cores make the bytes of an upload.
    fill_gbps: f64,
    launch_ns: f64,
    callback_ns: f64,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            link_gbps: 51.0,
            request_ns: 2.1,
            miss_ns: 30.0,
            reach_bytes: (512 << 20).into(),
            fill_gbps: 33.0,
            launch_ns: 4000.0,
            callback_ns: 70_000.0,
        }
    }
}

/// What one piece of work needs.
#[derive(Default)]
pub struct Demand {
    /// Before it uses the link.
    setup: f64,
    /// Its length if the link were infinitely fast.
    least: f64,
    /// Its length if nothing but the link held it up.
    link: f64,
}

impl Costs {
    pub fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let (field, may_be_zero) = match key {
            "link_gbps" => (&mut self.link_gbps, false),
            "request_ns" => (&mut self.request_ns, true),
            "miss_ns" => (&mut self.miss_ns, true),
            "reach_bytes" => (&mut self.reach_bytes, false),
            "fill_gbps" => (&mut self.fill_gbps, false),
            "launch_ns" => (&mut self.launch_ns, true),
            "callback_ns" => (&mut self.callback_ns, true),
            _ => return None,
        };
        let is_allowed =
            |&value: &f64| value.is_normal() && value > 0.0 || may_be_zero && value == 0.0;
        *field = value.parse().ok().filter(is_allowed)?;
        Some(())
    }

    pub fn of_kernel(&self, lines: u64, sectors: u64, misses: u64) -> Demand {
        let link =
            (sectors as f64 * SECTOR_BYTES / self.link_gbps).max(lines as f64 * self.request_ns);
        Demand { setup: self.launch_ns, least: misses as f64 * self.miss_ns, link }
    }

    /// The link's other direction, and the device's own memory, are never the limit.
    pub fn of_copy(&self, uploaded_bytes: u64) -> Demand {
        let bytes = uploaded_bytes as f64;
        Demand {
            setup: self.launch_ns,
            least: bytes / self.fill_gbps,
            link: bytes / self.link_gbps,
        }
    }

    pub fn of_callback(&self) -> Demand {
        Demand { setup: self.callback_ns, ..Demand::default() }
    }
}

/// One device's way to the host's memory.
#[derive(Default)]
pub struct Link {
    /// Times at which the part of the link that is taken changes, each with the change.
    changes: Vec<(f64, f64)>,
    /// The span that each entry of the translation cache holds.
    translated: Vec<u64>,
}

impl Link {
    /// Counts a kernel's misses in translation, as though its warps had run in step.
    pub fn translate(&mut self, reads: &mut Vec<SpanRead>, costs: &Costs) -> u64 {
        let entries = (costs.reach_bytes as u64).div_ceil(SPAN_BYTES).clamp(1, 1 << 24);
        self.translated.resize(entries as usize, u64::MAX);
        reads.sort_unstable_by_key(|read| (read.turn, read.span));
        let is_miss = |read: &SpanRead| {
            let entry = &mut self.translated[(read.span % entries) as usize];
            std::mem::replace(entry, read.span) != read.span
        };
        reads.drain(..).filter(is_miss).count() as u64
    }

    /// When work that begins at `start` ends. It gets what earlier work has left of the link.
    pub fn run(&mut self, start: f64, Demand { setup, least, link }: Demand) -> f64 {
        let mut now = start + setup;
        if link == 0.0 {
            return now + least;
        }
        let (wanted, mut left, mut taken) = (link / link.max(least), link, 0.0);
        let mut own = Vec::new();
        for &(at, change) in self.changes.iter().chain([&(f64::INFINITY, 0.0)]) {
            let part = wanted.min(1.0 - taken);
            if at > now && part > 1e-9 {
                let end = at.min(now + left / part);
                own.extend([(now, part), (end, -part)]);
                left -= (end - now) * part;
                if end < at {
                    now = end;
                    break;
                }
            }
            (now, taken) = (now.max(at), taken + change);
        }
        self.changes.extend(own);
        self.changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        now
    }

    /// Forgets all work so far, which no later work may overlap.
    pub fn clear(&mut self) {
        self.changes.clear();
    }
}
