//! Writes and steps on the CPU. Every id is checked before any row of any table changes.

use std::cmp::Reverse;
use std::mem::replace;
use std::sync::{Mutex, OnceLock};

use smallvec::SmallVec;

use super::batches::batches;
use super::host_arguments::HostArguments;
use super::{Part, Submission};
use crate::Result;
use crate::backend::cpu::HostRows;
use crate::backend::cpu_form::{HostWrite, PreparedWrite};
use crate::memory::Watch;
use crate::memory::access::{Access, overlap};
use crate::os::{lock, messages, threads};
use crate::table::device_cache::{self, Written};
use crate::tensor::HostTensor;

/// A table with its state, and the parts that write it.
struct Target<'a> {
    parts: &'a [Part<'a>],
    tables: SmallVec<[&'a HostTensor; 3]>,
}

impl Submission<'_> {
    pub(super) fn write_on_cpu(&self) -> Result<()> {
        let mut arguments = self.arguments_on_host()?;
        if self.ids.view.len() == 0 {
            return Ok(());
        }
        self.check_bags_of_no_part(&arguments)?;
        let mut targets = SmallVec::<[Target<'_>; 1]>::new();
        for parts in self.parts.chunk_by(Part::has_table_of) {
            let tables = parts[0].tables().map(|table| table.stored.whole());
            targets.push(Target { parts, tables: tables.collect::<Result<_>>()? });
        }
        let written = || targets.iter().flat_map(|target| &target.tables);

        let _messages = messages::defer();
        let spans: SmallVec<[_; 3]> =
            written().map(|table| (table.span(), Access::Write)).collect();
        let _guard = self.guard_for_host(&spans)?;
        // Through raw parts, the input rows may be some of the very rows that are about to change.
        if let Some(rows) = &mut arguments.inputs.rows
            && written().any(|table| overlap(&rows.addresses(), &table.addresses()))
        {
            *rows = rows.snapshot()?;
        }
        let watches = written().filter_map(|table| table.buffer().watch());
        let _catching: SmallVec<[_; 3]> = watches.map(Watch::catching).collect();
        // SAFETY: every table is guarded, and the input rows lie in none of them any more.
        unsafe {
            match &targets[..] {
                [target] => {
                    let write = self.resolve(target, &arguments)?;
                    write.prepare()?.apply();
                    target.note_write(&write)
                }
                targets => self.write_targets(targets, &arguments),
            }
        }?;
        written().try_for_each(|table| table.buffer().check_intact())
    }

    /// A bad offset stops a step even in a key that it does not train. A GPU's step has to demand that,
    /// since it finds each part's ids by their position among all.
    fn check_bags_of_no_part(&self, arguments: &HostArguments<'_>) -> Result<()> {
        let first = &self.parts[0];
        let Some(own) = first.work.bags().filter(|bags| !bags.is_all()) else { return Ok(()) };
        let keys = self.parts.iter().filter_map(|part| Some(part.work.bags()?.first));
        let mut keys: SmallVec<[_; 32]> = keys.collect();
        keys.sort_unstable();
        keys.dedup();
        match keys.len() * own.count == own.total {
            true => Ok(()),
            false => self.host_operands(first, arguments).check_all_offsets(own),
        }
    }

    /// Resolves the target's ids, and changes nothing.
    ///
    /// # Safety
    /// The tables must be under a writer's guard until the result is dropped, and the input rows
    /// must lie outside them.
    unsafe fn resolve<'a>(
        &self,
        Target { parts, tables }: &Target<'_>,
        arguments: &'a HostArguments<'_>,
    ) -> Result<HostWrite<'a>> {
        let resolve = |part: &Part<'_>| {
            let tables = tables.iter().map(|&table| HostRows::from(table)).collect();
            // SAFETY: this function's own conditions, and the sizes are checked as `Submission` says.
            unsafe { HostWrite::new(&part.work, &self.host_operands(part, arguments), tables) }
                .map_err(|error| part.name_in(error))
        };
        let write = match parts {
            [part] => resolve(part),
            parts => HostWrite::joined(parts.iter().map(resolve).collect::<Result<_>>()?),
        }?;
        tables.iter().try_for_each(|table| table.reserve_rows(write.rows()))?;
        Ok(write)
    }

    /// Gives each thread whole tables, but for those that are too large to leave to one.
    ///
    /// # Safety
    /// As for [`resolve`](Self::resolve), for each target.
    #[inline(never)]
    unsafe fn write_targets(
        &self,
        targets: &[Target<'_>],
        arguments: &HostArguments<'_>,
    ) -> Result<()> {
        let cost_of = |part: &Part<'_>| {
            let row_bytes = part.tables().map(|table| table.layout().row_bytes()).sum();
            self.host_operands(part, arguments).cost(&part.work, row_bytes)
        };
        let costs: Vec<usize> =
            targets.iter().map(|target| target.parts.iter().map(cost_of).sum()).collect();
        let bytes = costs.iter().sum();
        threads::for_bytes(bytes, |worthwhile| {
            let threads = if worthwhile > 1 { worthwhile.min(threads::count()) } else { 1 };
            let mut order: Vec<usize> = (0..targets.len()).collect();
            order.sort_by_key(|&index| Reverse(costs[index]));
            let is_large = |&index: &usize| threads > 1 && costs[index] > bytes / (2 * threads);
            let (large, small) = order.split_at(order.partition_point(is_large));
            let batches = batches(small.iter().map(|&index| costs[index]), threads);
            let for_each_target = |run: &(dyn Fn(usize) + Sync)| {
                large.iter().copied().for_each(run);
                threads::for_each(batches.len(), threads, |batch| {
                    threads::alone(|| small[batches[batch].clone()].iter().copied().for_each(run));
                });
            };

            let writes: Vec<_> = targets.iter().map(|_| OnceLock::new()).collect();
            let prepared: Vec<_> =
                targets.iter().map(|_| Mutex::new(Ok(PreparedWrite::Nothing))).collect();
            for_each_target(&|index| {
                // SAFETY: this function's own conditions.
                let write = unsafe { self.resolve(&targets[index], arguments) };
                *lock(&prepared[index]) =
                    write.and_then(|write| writes[index].get_or_init(|| write).prepare());
            });
            let take =
                |index: usize| replace(&mut *lock(&prepared[index]), Ok(PreparedWrite::Nothing));
            if let Some(failed) = prepared.iter().position(|write| lock(write).is_err()) {
                return take(failed).map(drop);
            }
            for_each_target(&|index| take(index).into_iter().for_each(PreparedWrite::apply));
            let writes = writes.iter().filter_map(OnceLock::get);
            let noted = targets.iter().zip(writes).map(|(target, write)| target.note_write(write));
            noted.reduce(Result::and).unwrap_or(Ok(()))
        })
    }
}

impl Target<'_> {
    /// Updates the devices' caches of the written rows.
    fn note_write(&self, write: &HostWrite<'_>) -> Result<()> {
        self.parts[0].tables().for_each(|table| table.count_write());
        let mut outcome = Ok(());
        for table in &self.tables {
            let filled = device_cache::after_write(table, Written::ByHost(write.rows()));
            outcome = outcome.and(filled.map(drop));
        }
        outcome
    }
}
