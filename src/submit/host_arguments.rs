//! An operation's ids and inputs where the CPU can read them, and the CPU's guard on its tables.

use smallvec::SmallVec;

use super::{Output, Part, Submission};
use crate::backend::OnHost;
use crate::backend::cpu_form::HostOperands;
use crate::backend::work::Inputs;
use crate::memory::access::{self, Access, Guard, Span};
use crate::os::messages;
use crate::table::device_cache;
use crate::{Error, Result};

pub(super) struct HostArguments<'a> {
    ids: OnHost<'a>,
    pub inputs: Inputs<OnHost<'a>>,
}

impl Submission<'_> {
    /// Copies those that are on a device, after the work on the call's stream.
    #[inline]
    pub(super) fn arguments_on_host(&self) -> Result<HostArguments<'_>> {
        let bring = |array| self.parts[0].table.bring_to_host(array, self.options.stream.as_ref());
        Ok(HostArguments {
            ids: bring(self.ids)?,
            inputs: self.inputs.try_map(|&input| bring(input))?,
        })
    }

    #[inline]
    pub(super) fn host_operands<'a>(
        &self,
        part: &Part<'_>,
        arguments: &'a HostArguments<'_>,
    ) -> HostOperands<'a> {
        let starts = arguments.inputs.map(OnHost::start);
        HostOperands {
            ids: arguments.ids.as_ids_at(part.ids.clone(), part.table.len(), self.options.bounds),
            inputs: part.inputs_at(&self.inputs, starts, <*mut u8>::wrapping_add),
        }
    }

    /// Runs `read` under a guard on `tables`. An output in the caller's host memory may lie under
    /// another table, so filling it counts as a write to those bytes.
    #[inline]
    pub(super) fn while_reading(
        &self,
        tables: impl IntoIterator<Item = Span>,
        read: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut spans = SmallVec::<[_; 2]>::new();
        tables.into_iter().for_each(|span| spans.push((span, Access::Read)));
        let first_output = spans.len();
        for output in self.outputs {
            if let Output::Given(out) = output
                && self.device.is_cpu()
            {
                spans.push((Span::new(out.addresses(), None), Access::Write));
            }
        }
        // Refilling a cache calls the driver, which may warn.
        let _messages = (spans.len() > first_output).then(messages::defer);
        let _guard = self.guard_for_host(&spans)?;
        let mut outcome = read();
        for (output, _) in &spans[first_output..] {
            outcome = outcome.and(device_cache::after_write_within(output));
        }
        outcome
    }

    #[inline]
    pub(super) fn guard_for_host(&self, spans: &[(Span, Access)]) -> Result<Guard> {
        match self.options.never_waits {
            true => access::try_for_host(spans).ok_or(Error::WouldWait),
            false => access::for_host(spans),
        }
    }
}
