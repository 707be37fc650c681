//! The staged route: the CPU makes the result, and the device copies it from pinned chunks.

use super::host_arguments::HostArguments;
use super::on_device::DeviceOutput;
use super::{Part, Submission};
use crate::Result;
use crate::backend::cpu::HostRows;
use crate::backend::cpu_form;
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{Piece, Queue};
use crate::backend::work::Work;
use crate::memory::Pooled;
use crate::memory::access::{self, Access};
use crate::table::device_state::DeviceState;
use crate::tensor::{Conversion, HostIds};

impl Submission<'_> {
    /// Returns when the table has been read. The last copies are still queued.
    pub(super) fn stage(
        &self,
        part: &Part<'_>,
        arguments: &HostArguments<'_>,
        state: &DeviceState,
        queue: &Queue<'_>,
        out: DeviceOutput<'_>,
    ) -> Result<()> {
        let operands = self.host_operands(part, arguments);
        match part.work {
            Work::Gather(conversion) => {
                // A bad id must leave the output alone, and the first chunks leave before the last
                // ids are read.
                operands.ids.check().map_err(|error| part.name_in(error))?;
                Self::stage_in_pieces(part, conversion, &operands.ids, queue, out)
            }
            _ => self.stage_whole(part, arguments, queue, out),
        }?;
        let bytes = out.rows.rows * out.rows.row_bytes;
        state.add_staged(&queue.fence()?, operands.id_count(&part.work), bytes);
        Ok(())
    }

    /// A gather's rows do not depend on each other, so each chunk is filled while the last is copied.
    fn stage_in_pieces(
        part: &Part<'_>,
        conversion: Option<Conversion>,
        ids: &HostIds<'_>,
        queue: &Queue<'_>,
        out: DeviceOutput<'_>,
    ) -> Result<()> {
        part.table.stored.for_each_run(ids, |run, ids, first| {
            let rows = out.rows.slice(first..first + ids.len());
            let _guard = access::for_host(&[(run.span(), Access::Read)])?;
            // SAFETY: the run is guarded. `upload` lends a chunk with room for the piece, and cuts
            // a row only at multiples of the chunk size, which are between elements.
            let fill = |piece, chunk| unsafe {
                cpu_form::gather_piece(run.into(), conversion, ids, piece, chunk)
            };
            // SAFETY: `rows` are some of the output's, which is writable memory of this device.
            unsafe { queue.upload(rows, out.memory, fill) }
        })
    }

    fn stage_whole(
        &self,
        part: &Part<'_>,
        arguments: &HostArguments<'_>,
        queue: &Queue<'_>,
        out: DeviceOutput<'_>,
    ) -> Result<()> {
        let DeviceRows { rows, row_bytes, .. } = out.rows;
        let result = Pooled::take(rows * row_bytes)?;
        // SAFETY: the memory is new, and has the output's rows.
        unsafe {
            self.read_part(
                part,
                arguments,
                HostRows { start: result.start(), row_bytes, row_stride: row_bytes },
            )
        }?;
        let fill = |Piece { rows, columns }, chunk: *mut u8| {
            // A piece is whole rows, or a part of one.
            let piece = &result.bytes()[rows.start * row_bytes + columns.start..]
                [..rows.len() * columns.len()];
            // SAFETY: the chunk has room for the piece, and is other memory.
            unsafe { chunk.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            Ok(())
        };
        // SAFETY: the output is writable memory of this device.
        unsafe { queue.upload(out.rows, out.memory, fill) }
    }
}
