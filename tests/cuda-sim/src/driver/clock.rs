//! When work ran, by the cost model. The host takes no time, except to wait.

use super::queue::{Mark, Work};
use super::*;
use crate::cost::Link;

/// Past this many operations, those that are over are forgotten even though others are queued.
const MOST_OVERLAPPING: u32 = 256;

#[derive(Default)]
pub struct Clock {
    /// The host's time: the end of the last work that it has waited for.
    pub now: f64,
    /// For each stream, destroyed ones included, when each of its operations ended.
    ends: BTreeMap<Handle, Vec<f64>>,
    links: [Link; MAX_DEVICES],
    on_the_links: u32,
}

impl Clock {
    /// The first time from `earliest` on at which all of `marks` had been reached.
    pub fn after(&self, earliest: f64, marks: impl IntoIterator<Item = Mark>) -> f64 {
        let end =
            |mark: Mark| self.ends.get(&mark.stream)?.get(mark.count.checked_sub(1)? as usize);
        marks.into_iter().filter_map(end).copied().fold(earliest, f64::max)
    }
}

impl Driver {
    /// Gives a time to the operation that `stream` has just run. It could begin at `start`, and
    /// requested so many `lines` and `sectors` of the host's memory.
    pub(super) fn time(
        &mut self,
        (stream, device): (Handle, usize),
        work: &Work,
        start: f64,
        (lines, sectors): (u64, u64),
    ) {
        let (costs, clock) = (&self.settings.costs, &mut self.clock);
        let link = &mut clock.links[device];
        let demand = match work {
            Work::Transfer(transfer) => costs.of_copy(transfer.uploaded_bytes(&self.memory)),
            Work::Kernel(_) => {
                costs.of_kernel(lines, sectors, link.translate(&mut self.traffic.spans, costs))
            }
            Work::Callback(..) => costs.of_callback(),
        };
        let end = link.run(start, demand);
        clock.ends.entry(stream).or_default().push(end);
        clock.now = clock.now.max(end);
        clock.on_the_links += 1;
        if clock.on_the_links > MOST_OVERLAPPING
            || self.streams.values().all(|stream| stream.queue.is_empty())
        {
            clock.links.iter_mut().for_each(Link::clear);
            clock.on_the_links = 0;
        }
    }
}
