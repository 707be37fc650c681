//! An operation's ids and inputs where the CPU can read them, and the CPU's guard on its tables.

use super::{Part, Submission};
use crate::backend::OnHost;
use crate::backend::cpu_form::HostOperands;
use crate::backend::work::Inputs;
use crate::memory::access::{self, Access, Guard, Span};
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

    #[inline]
    pub(super) fn guard_for_host(&self, spans: &[(Span, Access)]) -> Result<Guard> {
        match self.options.never_waits {
            true => access::try_for_host(spans).ok_or(Error::WouldWait),
            false => access::for_host(spans),
        }
    }
}
