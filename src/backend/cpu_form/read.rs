//! Gathering and pooling.

use super::HostOperands;
use crate::Result;
use crate::backend::bags::BagLayout;
use crate::backend::cpu::{self, HostRows, Pooler, Source};
use crate::backend::runtime::Piece;
use crate::backend::work::Work;
use crate::tensor::{Conversion, HostIds};

/// Gets rows in memory, a run of ids into them, and the position of its first among all the ids.
pub(crate) type RunReader<'a> = dyn FnMut(HostRows, &HostIds<'_>, usize) -> Result<()> + 'a;

/// `for_each_run` calls the reader on the ids that it is given, in their order: once for a table in
/// memory, and once for each window of a table on disk. It must call it even with no ids, since only
/// the reader writes to `out`, and empty bags need their zeros.
///
/// # Safety
/// The rows that the reader gets are guarded. `out` has the rows that `work` implies for these
/// operands, lies outside the table, and is touched by nothing else.
#[inline]
pub(crate) unsafe fn read(
    work: &Work,
    operands: &HostOperands<'_>,
    for_each_run: impl Fn(&HostIds<'_>, &mut RunReader<'_>) -> Result<()>,
    out: HostRows,
) -> Result<()> {
    match *work {
        Work::Gather(conversion) => for_each_run(&operands.ids, &mut |table, ids, first| {
            let source = Source { table, conversion, first_byte: 0, is_for_device: false };
            let out = HostRows { start: out.start.wrapping_add(first * out.row_stride), ..out };
            // SAFETY: the table is guarded, and `out` has a row for each id from `first` on.
            unsafe { cpu::gather(source, ids, 0..ids.len(), out) }
        }),
        // SAFETY: this function's own conditions.
        Work::Pool(conversion, ref bags) => unsafe {
            pool(conversion, bags, operands, &for_each_run, out)
        },
        Work::Write(_) | Work::Step(..) => unreachable!("a write has no output"),
    }
}

type ForEachRun<'a> = dyn Fn(&HostIds<'_>, &mut RunReader<'_>) -> Result<()> + 'a;

/// # Safety
/// As for [`read`].
#[inline(never)]
unsafe fn pool(
    conversion: Conversion,
    bags: &BagLayout,
    operands: &HostOperands<'_>,
    for_each_run: &ForEachRun<'_>,
    out: HostRows,
) -> Result<()> {
    let bags = operands.bags(bags)?;
    if conversion.elements == 0 {
        return bags.ids.check();
    }
    // SAFETY: `out` has a row for each bag, and nothing else touches it.
    let mut pooler = unsafe { Pooler::new(&bags, conversion, out) };
    // SAFETY: each run's rows are guarded, and are as many as its ids were told.
    for_each_run(&bags.ids, &mut |table, ids, first| unsafe { pooler.add_run(table, ids, first) })
}

/// Gathers one piece of a result into `chunk`, so that the next can be gathered while it is copied.
///
/// # Safety
/// The caller holds a guard on the table. `chunk` has room for the piece, whose columns are whole
/// elements, and nothing else touches it.
pub(crate) unsafe fn gather_piece(
    table: HostRows,
    conversion: Option<Conversion>,
    ids: &HostIds<'_>,
    Piece { rows, columns }: Piece,
    chunk: *mut u8,
) -> Result<()> {
    let source = Source { table, conversion, first_byte: columns.start, is_for_device: true };
    let chunk = HostRows { start: chunk, row_bytes: columns.len(), row_stride: columns.len() };
    // SAFETY: the caller holds the table's guard, and `chunk` has room for the piece.
    unsafe { cpu::gather(source, ids, rows, chunk) }
}
