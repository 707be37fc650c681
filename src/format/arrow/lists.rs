//! Finding the numbers under nested lists, without copying the lists on the way down.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::{ArrowNativeType, Buffer, MutableBuffer};
use arrow_schema::DataType;

use super::columns::element;
use crate::format::BATCH_BYTES;
use crate::os::limits::MemoryLimits;

/// The row where an array goes wrong, and how.
pub(super) type Fault = (usize, String);

/// One level of lists.
struct Lists<'a> {
    items: &'a ArrayRef,
    spans: Spans<'a>,
}

/// Where each list's items are.
enum Spans<'a> {
    Fixed(usize),
    Varying(Box<dyn Fn(usize) -> Range<usize> + 'a>),
}

impl<'a> Lists<'a> {
    fn of(array: &'a ArrayRef) -> Option<Self> {
        fn between<O: ArrowNativeType>(offsets: &[O]) -> Spans<'_> {
            Spans::Varying(Box::new(|at| offsets[at].as_usize()..offsets[at + 1].as_usize()))
        }
        fn sized<'a, O: ArrowNativeType>(offsets: &'a [O], sizes: &'a [O]) -> Spans<'a> {
            Spans::Varying(Box::new(|at| {
                offsets[at].as_usize()..offsets[at].as_usize() + sizes[at].as_usize()
            }))
        }
        let (items, spans) = match array.data_type() {
            DataType::List(_) => {
                let lists = array.as_list::<i32>();
                (lists.values(), between(lists.offsets()))
            }
            DataType::LargeList(_) => {
                let lists = array.as_list::<i64>();
                (lists.values(), between(lists.offsets()))
            }
            DataType::ListView(_) => {
                let lists = array.as_list_view::<i32>();
                (lists.values(), sized(lists.offsets(), lists.sizes()))
            }
            DataType::LargeListView(_) => {
                let lists = array.as_list_view::<i64>();
                (lists.values(), sized(lists.offsets(), lists.sizes()))
            }
            _ => {
                let lists = array.as_fixed_size_list_opt()?;
                (lists.values(), Spans::Fixed(lists.value_length() as usize))
            }
        };
        Some(Self { items, spans })
    }

    /// The items of the lists in `runs`. A fault counts in lists.
    fn descend(&self, runs: &[Range<usize>], length: usize) -> Result<Vec<Range<usize>>, Fault> {
        let span = match &self.spans {
            Spans::Fixed(size) => {
                return Ok(runs.iter().map(|run| run.start * size..run.end * size).collect());
            }
            Spans::Varying(span) => span,
        };
        let mut items: Vec<Range<usize>> = Vec::new();
        for (at, span) in runs.iter().cloned().flatten().map(span).enumerate() {
            let found = span.len();
            if found != length {
                let cause = format!("ragged: a list of {found} values, where row 0 has {length}");
                return Err((at, cause));
            }
            match items.last_mut() {
                Some(last) if last.end == span.start => last.end = span.end,
                _ if found > 0 => items.push(span),
                _ => {}
            }
        }
        Ok(items)
    }
}

/// The length of the first list at each level, outermost first.
pub(super) fn first_lengths(mut array: &ArrayRef) -> Vec<usize> {
    let (mut lengths, mut span) = (Vec::new(), 0..array.len());
    while let Some(lists) = Lists::of(array) {
        let first = span.next().filter(|&at| array.is_valid(at));
        span = match lists.spans {
            Spans::Fixed(size) => {
                lengths.push(size);
                first.map_or(0..0, |at| at * size..(at + 1) * size)
            }
            Spans::Varying(span) => {
                let span = first.map_or(0..0, span);
                lengths.push(span.len());
                span
            }
        };
        array = lists.items;
    }
    lengths
}

/// Runs of an array of numbers. Only list views make more than one.
pub(super) struct Numbers<'a> {
    array: &'a ArrayRef,
    runs: Vec<Range<usize>>,
}

impl Numbers<'_> {
    /// In order, `size` bytes each. One run of anything but bits is not copied.
    pub(super) fn bytes(&self, size: usize) -> Buffer {
        let count = self.runs.iter().map(Range::len).sum::<usize>();
        if let Some(bits) = self.array.as_boolean_opt() {
            let mut bytes = Vec::with_capacity(count);
            for run in &self.runs {
                bytes.extend(bits.values().slice(run.start, run.len()).iter().map(u8::from));
            }
            return bytes.into();
        }
        let data = self.array.to_data();
        let part = |run: &Range<usize>| {
            data.buffers()[0]
                .slice_with_length((data.offset() + run.start) * size, run.len() * size)
        };
        if let [only] = &self.runs[..] {
            return part(only);
        }
        let mut bytes = MutableBuffer::new(count * size);
        self.runs.iter().for_each(|run| bytes.extend_from_slice(part(run).as_slice()));
        bytes.into()
    }
}

/// The numbers under all the lists, which must have these `lengths` and no nulls.
pub(super) fn flatten<'a>(top: &'a ArrayRef, lengths: &[usize]) -> Result<Numbers<'a>, Fault> {
    let (mut array, mut per_row, mut inner) = (top, 1usize, lengths.iter());
    let mut runs: Vec<_> = std::iter::once(0..top.len()).collect();
    loop {
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0)
            && runs.iter().any(|run| nulls.slice(run.start, run.len()).null_count() > 0)
        {
            let at = runs.into_iter().flatten().position(|at| nulls.is_null(at)).unwrap_or(0);
            return Err((at / per_row, "a value is null; fill or drop it first".into()));
        }
        let (Some(lists), Some(&length)) = (Lists::of(array), inner.next()) else {
            return Ok(Numbers { array, runs });
        };
        let was_whole = runs.len() <= 1;
        runs = lists.descend(&runs, length).map_err(|(at, cause)| (at / per_row, cause))?;
        if was_whole && runs.len() > 1 {
            check_fits_memory(top, lengths)?;
        }
        (array, per_row) = (lists.items, per_row.saturating_mul(length));
    }
}

/// Views may overlap, so that a small array stands for more numbers than any memory holds.
fn check_fits_memory(array: &ArrayRef, lengths: &[usize]) -> Result<(), Fault> {
    let (mut count, mut needed) = (array.len(), 0usize);
    for &length in lengths {
        // A run for each list, in a vector that grows by doubling.
        needed = needed.saturating_add(count.saturating_mul(2 * size_of::<Range<usize>>()));
        count = count.saturating_mul(length);
    }
    let size = element(array.data_type()).map_or(0, |(dtype, _)| dtype.size());
    needed = needed.saturating_add(count.saturating_mul(size));
    // Asking the system costs more than an ordinary batch does.
    if needed <= 64 * BATCH_BYTES {
        return Ok(());
    }
    let refuse = |error| (0, format!("list views of shape {lengths:?} are too large: {error}"));
    MemoryLimits::now().check(needed).map_err(refuse)
}
