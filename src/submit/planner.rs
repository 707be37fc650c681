//! Deciding whether a direct read is ordered, and how much of it the CPU takes.

use smallvec::SmallVec;

use super::Submission;
use super::on_device::Planned;
use crate::Result;
use crate::backend::runtime::Queue;
use crate::backend::work::Work;
use crate::backend::{DevicePlace, Route};
use crate::memory::access::{self, Access};
use crate::table::pending::PendingWork;
use crate::table::route::chooser::{Choice, CpuShare};
use crate::table::route::measurements::{BatchKind, TimedCall};

/// A smaller table fits the GPU's translation cache: an H100's covers twice this.
const LEAST_MEASURED_TABLE_BYTES: usize = 256 << 20;
/// Reading fewer ids is quicker than sorting them or waking the CPU's threads.
const LEAST_MEASURED_IDS: usize = 4096;

/// A read for which there is something to choose. It names parts by their numbers.
struct ReadToPlan {
    kind: BatchKind,
    /// The part whose table keeps the measurements.
    leader: usize,
    /// Of the parts that the choice is about.
    ids: usize,
    /// The parts that the CPU may take rows of.
    sharers: SmallVec<[usize; 1]>,
}

impl Submission<'_> {
    /// Queues parts whose route is direct, in the way that their plans or the measurements say.
    /// Returns what [`launch`](Self::launch) does.
    #[inline]
    pub(super) fn plan_and_launch(
        &self,
        parts: &[&Planned<'_>],
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<bool> {
        let has_a_choice = self.access() == Access::Read
            && parts.iter().any(|planned| self.is_large(planned) || self.demands_split(planned))
            && !queue.is_capturing()
            && queue.context().accelerator().splitter().is_some();
        match has_a_choice.then(|| self.read_to_plan(parts)).flatten() {
            Some(read) => self.launch_as_measured(read, parts, queue, outputs).map(|()| true),
            None => self.launch(parts, queue, outputs),
        }
    }

    #[inline]
    fn is_large(&self, planned: &Planned<'_>) -> bool {
        self.options.is_tuning
            || self.ids.view.len() >= LEAST_MEASURED_IDS
                && planned.part.table.stored.layout().nbytes() >= LEAST_MEASURED_TABLE_BYTES
    }

    #[inline]
    fn demands_split(&self, planned: &Planned<'_>) -> bool {
        self.options.route.or(planned.plan.route) == Some(Route::Split)
    }

    /// Which of the parts the CPU may take rows of, and on what terms.
    fn sharing(&self, parts: &[&Planned<'_>]) -> (SmallVec<[usize; 1]>, CpuShare) {
        let among = |is_wanted: &dyn Fn(&Planned<'_>) -> bool| -> SmallVec<[_; 1]> {
            (0..parts.len())
                .filter(|&at| is_wanted(parts[at]) && parts[at].can_be_split())
                .collect()
        };
        let demanding = among(&|planned| self.demands_split(planned));
        if let Some(&first) = demanding.first() {
            return (
                demanding,
                parts[first].plan.cpu_share().map_or(CpuShare::Balanced, CpuShare::Fixed),
            );
        }
        let free = among(&|planned| {
            self.is_large(planned) && self.options.route.or(planned.plan.route).is_none()
        });
        // Otherwise a stream would wait for the host, which it does only when asked to, until the whole
        // of `tests/gpu/check` has passed with that as the default.
        match !free.is_empty() && (self.options.is_tuning || self.caller_can_read(parts)) {
            true => (free, CpuShare::IfFaster),
            false => (SmallVec::new(), CpuShare::Fixed(0.0)),
        }
    }

    /// Whether the calling thread could read its share now, without waiting for a device.
    pub(super) fn caller_can_read(&self, parts: &[&Planned<'_>]) -> bool {
        let is_written = |planned: &&Planned<'_>| {
            let users = PendingWork::on(&planned.mapped_table().host().span());
            users.iter().any(|user| !user.conflicting_with(Access::Read).has_passed(|_| true))
        };
        self.arrays_read().all(|array| array.device().is_cpu())
            && !(access::a_device_has_written() && parts.iter().any(is_written))
    }

    /// `None` if there is nothing to choose and nothing for the CPU to do.
    fn read_to_plan(&self, parts: &[&Planned<'_>]) -> Option<ReadToPlan> {
        let (sharers, cpu) = self.sharing(parts);
        let large = || (0..parts.len()).filter(|&at| self.is_large(parts[at]));
        let measured: SmallVec<[_; 1]> =
            if sharers.is_empty() { large().collect() } else { sharers.clone() };
        let ids: usize = measured.iter().map(|&at| parts[at].id_count()).sum();
        let leader = *measured.first()?;
        let Planned { part, plan, .. } = parts[leader];
        let may_order = self.can_order() && self.is_large(parts[leader]);
        let order = plan.order.or((!may_order).then_some(false));
        if order.is_some() && cpu == CpuShare::Fixed(0.0) && !self.options.is_tuning {
            return None;
        }
        let kind = BatchKind {
            operation: part.work.operation(),
            tables: parts.len(),
            log2_ids: ids.checked_ilog2()?,
            caller_can_read: self.caller_can_read(parts),
            cached_rows: parts[leader]
                .mapped_table()
                .cache_allotment()
                .map_or(0, |cache| cache.rows),
            plan: *plan,
            order,
            cpu,
        };
        Some(ReadToPlan { kind, leader, ids, sharers })
    }

    fn launch_as_measured(
        &self,
        ReadToPlan { kind, leader, ids, sharers }: ReadToPlan,
        parts: &[&Planned<'_>],
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<()> {
        let measurements = parts[leader].states[0].measurements();
        let (choice, trial) = match (kind.order, kind.cpu) {
            (Some(order), CpuShare::Fixed(cpu_share)) if !self.options.is_tuning => {
                (Choice { order, cpu_share }, None)
            }
            _ => measurements.choose(kind),
        };
        let mut ordered: SmallVec<[_; 1]> = parts.iter().map(|&planned| planned.clone()).collect();
        for planned in ordered.iter_mut().filter(|planned| self.is_large(planned)) {
            planned.plan.order.get_or_insert(choice.order);
        }

        let sizes: Vec<_> =
            sharers.iter().map(|&at| (parts[at].id_count(), parts[at].part.rows.count)).collect();
        let is_balancing = choice.cpu_share > 0.0 && !matches!(kind.cpu, CpuShare::Fixed(_));
        // To be timed, the CPU and the kernel each need a row.
        let one_row = 1.0 / sizes.iter().map(|&(_, rows)| rows).sum::<usize>().max(2) as f64;
        let least = if is_balancing { one_row } else { 0.0 };
        let kept = kernel_rows(&sizes, choice.cpu_share.clamp(least, 1.0 - least));
        let cuts: Vec<_> = sharers.into_iter().zip(kept).collect();

        let start = trial.and_then(|_| queue.timestamp());
        let ends = self.launch_split(&ordered, &cuts, start.is_some(), queue, outputs)?;
        if let (Some(trial), Some(start), Some(kernel_end)) = (trial, start, ends.kernel)
            && ends.cpu.is_some() == (choice.cpu_share > 0.0)
        {
            measurements.add(kind, TimedCall { trial, ids, start, kernel_end, cpu_end: ends.cpu });
        }
        Ok(())
    }
}

impl Planned<'_> {
    /// As though all bags were of one length, since only a device may know the offsets.
    fn id_count(&self) -> usize {
        match self.part.work {
            Work::Pool(_, bags) => self.part.ids.len().div_ceil(bags.total.div_ceil(bags.count)),
            _ => self.part.ids.len(),
        }
    }
}

/// For parts with so many ids and output rows, how many of those rows the kernel keeps. The CPU
/// takes `share` of the ids, from the end, so that at most one part is cut.
fn kernel_rows(parts: &[(usize, usize)], share: f64) -> Vec<usize> {
    let mut left = parts.iter().map(|&(ids, _)| ids as f64).sum::<f64>() * share;
    let mut kept = vec![0; parts.len()];
    for (kept, &(ids, rows)) in kept.iter_mut().zip(parts).rev() {
        let taken = left.min(ids as f64);
        *kept = rows - (taken / ids.max(1) as f64 * rows as f64).round() as usize;
        left -= taken;
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_takes_whole_parts_from_the_end_and_cuts_one() {
        let parts = [(100, 100), (200, 10), (100, 100)];
        let kept = [0.0, 0.125, 0.5, 1.0].map(|share| kernel_rows(&parts, share));
        assert_eq!(kept, [[100, 10, 100], [100, 10, 50], [100, 5, 0], [0, 0, 0]]);
    }
}
