//! Writing parts of rows, for a language whose `table[key] = values` can pick any elements.
//!
//! The binding works out which elements the key picks. They are one strided block, as a view of the
//! table has, repeated at a list of shifts:
//!
//! ```text
//! table[:, 0]          the block is column 0            one shift, of 0
//! table[ids, 2:4]      it is columns 2 and 3 of row 0   a shift to each id's row
//! table[ids, columns]  it is the first element          a shift to each pair's element
//! ```

use std::ops::Range;

use smallvec::SmallVec;

use super::{Strided, Strides};
use crate::error::invalid;
use crate::memory::Pooled;
use crate::memory::access::overlap;
use crate::os::threads;
use crate::{Result, UnifiedTensor};

/// A smaller block is copied without asking for threads, which would cost more than the copy.
const LEAST_SHARED_BYTES: usize = 16 << 10;

/// Copies `values[i]` to `block`, moved by `shifts[i]` bytes, as one write: a gather sees all of it
/// or none. Where blocks overlap, the last wins.
///
/// # Safety
/// `values` must be readable during the call. They may lie in the table. The block's elements must
/// be distinct, and at every shift must be elements of the table: only the outermost addresses are
/// checked, and a table may have gaps between its rows.
///
/// # Errors
/// [`InvalidArgument`](crate::Error::InvalidArgument) if the values do not fit the blocks, or a block
/// leaves the table, and otherwise those of [`UnifiedTensor::write`].
pub unsafe fn assign(
    table: &UnifiedTensor,
    block: &Strided,
    shifts: &[i64],
    values: &Strided,
) -> Result<()> {
    let fits = values.shape.split_first() == Some((&shifts.len(), &block.shape[..]));
    if !fits || values.dtype != block.dtype || !values.device.is_cpu() {
        return Err(invalid!("the values must be on the host, with a block's for each shift"));
    }
    let host = table.host()?;
    if values.count() == 0 {
        return table.change_in_place(0..0, || Ok(()));
    }
    let (least, most) = (shifts.iter().min(), shifts.iter().max());
    let shifts_span = *least.expect("there are values")..*most.expect("there are values");
    let all = host.addresses();
    let written = addresses(block, shifts_span)
        .filter(|written| all.start <= written.start && written.end <= all.end)
        .ok_or_else(|| invalid!("the elements to write are not all in the table"))?;
    let row_at = |address: usize| (address - all.start) / host.layout().row_stride();

    table.change_in_place(row_at(written.start)..row_at(written.end - 1) + 1, || {
        // `table[key] += x` changes a view, and then assigns that view to itself.
        if shifts == [0] && values.start == block.start && values.strides[1..] == block.strides[..]
        {
            return Ok(());
        }
        let is_apart = addresses(values, 0..0).is_some_and(|read| !overlap(&read, &written));
        // SAFETY: the values are readable, and the table's guard keeps any in it from changing.
        let snapshot = (!is_apart).then(|| unsafe { snapshot(values) }).transpose()?;
        let values = snapshot.as_ref().map_or(values, |(values, _memory)| values);
        let loops =
            Loops::new(&block.shape, &block.strides, &values.strides[1..], block.dtype.size());
        for (index, &shift) in shifts.iter().enumerate() {
            let from = values.start.wrapping_offset(index as isize * values.strides[0]);
            // SAFETY: every block lies within `written`, which is in the table and under its guard,
            // and the caller vouches that its elements are distinct. The values have the blocks'
            // shape (`fits`), and lie outside them (`is_apart`, or else they are a snapshot).
            unsafe { loops.run(block.start.wrapping_offset(shift as isize), from) };
        }
        Ok(())
    })
}

/// From the first byte to the end of the last of an array that has elements, when it is moved by
/// `shifts.start` up to and including `shifts.end`. `None` if that overflows.
fn addresses(array: &Strided, shifts: Range<i64>) -> Option<Range<usize>> {
    let start = array.start.addr() as i128;
    let (mut first, mut last) = (start + i128::from(shifts.start), start + i128::from(shifts.end));
    for (&length, &stride) in array.shape.iter().zip(&array.strides) {
        let reach = (length as i128 - 1) * stride as i128;
        (first, last) = (first.checked_add(reach.min(0))?, last.checked_add(reach.max(0))?);
    }
    Some(first.try_into().ok()?..usize::try_from(last).ok()?.checked_add(array.dtype.size())?)
}

/// A copy of `values` and its memory. An axis that repeats one value stays as small.
///
/// # Safety
/// `values` must be readable.
unsafe fn snapshot(values: &Strided) -> Result<(Strided, Pooled)> {
    let Strided { shape, strides, dtype, device, .. } = values;
    let axes = shape.iter().zip(strides);
    let distinct: Vec<_> = axes.map(|(&len, &stride)| if stride == 0 { 1 } else { len }).collect();
    let memory = Pooled::take(distinct.iter().fold(dtype.size(), |n, &len| n.saturating_mul(len)))?;
    let compact = Strided::compact(memory.start(), &distinct, *dtype, *device);
    // SAFETY: the memory is new, and has room for the distinct values.
    unsafe {
        Loops::new(&distinct, &compact.strides, strides, dtype.size())
            .run(compact.start, values.start);
    }
    let repeating = |(&new, &old): (&isize, &isize)| if old == 0 { 0 } else { new };
    let strides: Strides = compact.strides.iter().zip(strides).map(repeating).collect();
    Ok((Strided { shape: shape.clone(), strides, ..compact }, memory))
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    to_stride: isize,
    from_stride: isize,
}

/// The loops that copy one strided array to another.
struct Loops {
    /// At least one. Neighbours that one loop can walk are merged.
    axes: SmallVec<[Axis; 4]>,
    element_size: usize,
}

impl Loops {
    fn new(shape: &[usize], to: &[isize], from: &[isize], element_size: usize) -> Self {
        let mut axes = SmallVec::<[Axis; 4]>::new();
        for axis in (0..shape.len()).filter(|&axis| shape[axis] != 1) {
            let inner = Axis { len: shape[axis], to_stride: to[axis], from_stride: from[axis] };
            let whole = [inner.to_stride, inner.from_stride].map(|s| s * inner.len as isize);
            match axes.last_mut() {
                Some(outer) if [outer.to_stride, outer.from_stride] == whole => {
                    *outer = Axis { len: outer.len * inner.len, ..inner };
                }
                _ => axes.push(inner),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { len: 1, to_stride: 0, from_stride: 0 });
        }
        Self { axes, element_size }
    }

    /// Shares the first axis among as many threads as the copy is worth.
    ///
    /// # Safety
    /// The elements at `to` must be writable and all distinct, and those at `from` readable and
    /// apart from them.
    unsafe fn run(&self, to: *mut u8, from: *const u8) {
        let (&first, rest) = self.axes.split_first().expect("there is an axis");
        let bytes = self.axes.iter().fold(self.element_size, |n, axis| n.saturating_mul(axis.len));
        if bytes < LEAST_SHARED_BYTES {
            // SAFETY: this function's own conditions.
            return unsafe { self.walk(first, rest, to, from) };
        }
        let (to, from) = (to.expose_provenance(), from.expose_provenance());
        threads::for_bytes(bytes, |worthwhile| {
            let threads = if worthwhile > 1 { worthwhile.min(threads::count()) } else { 1 };
            let each = first.len.div_ceil(threads);
            threads::for_each(first.len.div_ceil(each), threads, |task| {
                let share = Axis { len: each.min(first.len - task * each), ..first };
                let skipped = (task * each) as isize;
                let to = to.wrapping_add_signed(skipped * first.to_stride);
                let from = from.wrapping_add_signed(skipped * first.from_stride);
                let [to, from] = [to, from].map(std::ptr::with_exposed_provenance_mut);
                // SAFETY: this function's own conditions, and no two tasks have the same elements.
                unsafe { self.walk(share, rest, to, from) };
            });
        });
    }

    /// # Safety
    /// As for [`run`](Self::run), for the elements of these axes.
    unsafe fn walk(&self, axis: Axis, rest: &[Axis], to: *mut u8, from: *const u8) {
        let (Axis { len, to_stride, from_stride }, size) = (axis, self.element_size);
        let places = (0..len as isize)
            .map(|at| (to.wrapping_offset(at * to_stride), from.wrapping_offset(at * from_stride)));
        // SAFETY: each place is that of an element of `size` bytes, or of the inner axes' first.
        unsafe {
            match (rest.split_first(), size) {
                (Some((&next, rest)), _) => {
                    places.for_each(|(to, from)| self.walk(next, rest, to, from));
                }
                _ if [to_stride, from_stride] == [size as isize; 2] => {
                    to.copy_from_nonoverlapping(from, len * size);
                }
                // With a constant size, each copy is one instruction and not a call.
                (_, 1) => places.for_each(|(to, from)| to.copy_from_nonoverlapping(from, 1)),
                (_, 2) => places.for_each(|(to, from)| to.copy_from_nonoverlapping(from, 2)),
                (_, 4) => places.for_each(|(to, from)| to.copy_from_nonoverlapping(from, 4)),
                (_, 8) => places.for_each(|(to, from)| to.copy_from_nonoverlapping(from, 8)),
                _ => places.for_each(|(to, from)| to.copy_from_nonoverlapping(from, size)),
            }
        }
    }
}
