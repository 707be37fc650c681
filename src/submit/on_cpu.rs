//! The CPU route: running an operation's CPU form under its guards.

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::{Input, Output, TableOperation, Target};
use crate::Result;
use crate::backend::cpu::HostRows;
use crate::backend::cpu_form::{self, HostOperands, HostTables, PartReader};
use crate::backend::work::{InputAt, Inputs};
use crate::backend::{Array, OnHost, Place};
use crate::memory::access::{self, Access, overlap};
use crate::memory::fallible;
use crate::os::messages;
use crate::table::device_cache::{self, Written};
use crate::table::route::{self, MappingStatus};
use crate::tensor::HostIds;

/// The inputs that the CPU can read, each beside its description.
type HostInputs<'a> = Inputs<(OnHost<'a>, Input<'a>)>;

fn addresses_of(inputs: &HostInputs<'_>) -> Inputs<InputAt<*mut u8>> {
    inputs.map(|(on_host, input)| input.at(on_host.start()))
}

impl Input<'_> {
    pub(super) fn at<Address>(&self, start: Address) -> InputAt<Address> {
        let (view, row_stride) = (&self.array.view, self.row_stride);
        InputAt { start, dtype: view.dtype, len: view.len(), row_stride }
    }
}

impl Output<'_> {
    #[inline]
    fn on_host(&self, start: *mut u8) -> HostRows {
        HostRows { start, row_bytes: self.row_bytes, row_stride: self.row_stride() }
    }
}

impl TableOperation<'_> {
    #[inline]
    pub(super) fn run_on_cpu(&self) -> Result<Option<Array>> {
        let ids = self.bring_to_host(self.ids)?;
        let ids = ids.as_ids(self.first_table().layout(), self.options.bounds);
        let Some(output) = &self.output else {
            return self.write_on_cpu(&ids).map(|()| None);
        };
        let (new, start) = match &output.target {
            Target::New { shape, dtype } => {
                let new = Array::on_host(shape.clone(), *dtype)?;
                let start = new.as_ptr();
                (Some(new), start)
            }
            Target::Given { view, .. } => {
                let Place::Host(start) = view.place else { unreachable!("a device's is staged") };
                // A bad id must leave the caller's memory as it was.
                ids.check()?;
                (None, start)
            }
        };
        // SAFETY: the memory is new or borrowed mutably, has the output's rows, and has passed
        // `check_output_is_apart`.
        unsafe { self.read_on_cpu(&ids, output.on_host(start)) }.map(|()| new)
    }

    /// Runs a read from and to the host if it need not wait for anything, and returns whether it ran.
    #[inline]
    pub(crate) fn try_submit(&self) -> Result<bool> {
        let table = self.first_table();
        let (Some(output @ Output { target: Target::Given { view, .. }, .. }), Some(in_memory)) =
            (&self.output, table.stored.in_memory())
        else {
            return Ok(false);
        };
        let (Place::Host(start), true) =
            (view.place, self.arrays_read().all(|a| a.device().is_cpu()))
        else {
            return Ok(false);
        };
        self.check_output_is_apart()?;
        route::choose(&self.demand(), &MappingStatus::Untried)?;
        let (ids, inputs) = (OnHost::new(self.ids, None)?, self.inputs_on_host()?);
        let ids = ids.as_ids(table.layout(), self.options.bounds);
        ids.check()?;
        let Some(_guard) = access::try_read(in_memory.span()) else { return Ok(false) };
        let for_each_part = |reader: &mut PartReader<'_>| {
            table.stored.for_each_part(&ids, |part, ids, first| reader(part.into(), ids, first))
        };
        let operands = HostOperands {
            tables: HostTables::Read(&for_each_part),
            ids: &ids,
            inputs: addresses_of(&inputs),
            out: Some(output.on_host(start)),
        };
        // SAFETY: the table is guarded, the sizes are checked as `TableOperation` says, and the
        // output is borrowed mutably and has passed `check_output_is_apart`.
        unsafe { cpu_form::run(&self.work, &operands) }.map(|()| true)
    }

    #[inline]
    fn inputs_on_host(&self) -> Result<HostInputs<'_>> {
        self.inputs.try_map(|input| Ok((self.bring_to_host(input.array)?, *input)))
    }

    /// # Safety
    /// `out` must have the output's rows, lie outside the table, and be touched by nothing else.
    #[inline]
    pub(super) unsafe fn read_on_cpu(&self, ids: &HostIds<'_>, out: HostRows) -> Result<()> {
        let inputs = self.inputs_on_host()?;
        let for_each_part = |reader: &mut PartReader<'_>| {
            self.first_table().stored.for_each_part(ids, |part, ids, first| {
                let _guard = access::for_host(&[(part.span(), Access::Read)])?;
                reader(part.into(), ids, first)
            })
        };
        let tables = HostTables::Read(&for_each_part);
        let operands = HostOperands { tables, ids, inputs: addresses_of(&inputs), out: Some(out) };
        // SAFETY: each part is guarded while it is read, and the sizes are checked as
        // `TableOperation` says.
        unsafe { cpu_form::run(&self.work, &operands) }
    }

    fn write_on_cpu(&self, ids: &HostIds<'_>) -> Result<()> {
        let mut inputs = self.inputs_on_host()?;
        // Every id is resolved before any row changes, so that a bad one changes nothing.
        let mut rows = fallible::with_capacity::<u64>(ids.len())?;
        let rows: &mut [MaybeUninit<u64>] = &mut rows.spare_capacity_mut()[..ids.len()];
        let rows = &*ids.resolve(0, rows)?;
        if rows.is_empty() {
            return Ok(());
        }
        let tables = self.tables.iter().map(|&(table, access)| Ok((table.stored.whole()?, access)));
        let tables = tables.collect::<Result<SmallVec<[_; 3]>>>()?;
        let written = || {
            tables.iter().filter(|(_, access)| *access == Access::Write).map(|&(table, _)| table)
        };

        written().try_for_each(|table| table.reserve_rows(rows))?;

        let _messages = messages::defer();
        let spans: SmallVec<[_; 3]> =
            tables.iter().map(|&(table, access)| (table.span(), access)).collect();
        let _guard = access::for_host(&spans)?;
        // Through raw parts, an input may be some of the very rows that are about to change.
        for (input, _) in
            [&mut inputs.rows, &mut inputs.offsets, &mut inputs.weights].into_iter().flatten()
        {
            if written().any(|table| overlap(&input.addresses(), &table.addresses())) {
                *input = input.snapshot()?;
            }
        }
        let host_rows: SmallVec<[HostRows; 3]> =
            tables.iter().map(|&(table, _)| table.into()).collect();
        let operands = HostOperands {
            tables: HostTables::Written { tables: &host_rows, rows },
            ids,
            inputs: addresses_of(&inputs),
            out: None,
        };
        // SAFETY: every table is guarded, the sizes are checked as `TableOperation` says, and no
        // input lies in a written table any more.
        let outcome = unsafe { cpu_form::run(&self.work, &operands) };
        // Even after an error, since some rows may have changed.
        written().for_each(|table| _ = device_cache::after_write(table, Written::ByHost(rows)));
        self.count_write();
        outcome
    }

    pub(super) fn count_write(&self) {
        let written = self.tables.iter().filter(|(_, access)| *access == Access::Write);
        written.for_each(|(table, _)| table.count_write());
    }
}
