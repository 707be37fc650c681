//! Finding the numbers under nested lists, without copying the lists on the way down.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::{ArrowNativeType, NullBuffer};
use arrow_schema::DataType;

use super::kinds::Kind;
use crate::format::BATCH_BYTES;
use crate::os::limits::MemoryLimits;

/// The row where an array goes wrong, and how.
pub(super) type Fault = (usize, String);

pub(super) const NULL: &str = "a value is null; set fill= to give it one, or drop its row";

/// Where nulls are allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nulls {
    Nowhere,
    /// In place of a number, but not of a list.
    InValues,
    Anywhere,
}

/// Items that follow one another in an array. Of a run of nulls, only the length counts.
pub(super) struct Run {
    pub items: Range<usize>,
    pub is_null: bool,
}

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

    fn span(&self, at: usize) -> Range<usize> {
        match &self.spans {
            Spans::Fixed(size) => at * size..(at + 1) * size,
            Spans::Varying(span) => span(at),
        }
    }

    /// The items of the lists in `runs`. An error gives the index of the bad list among those.
    fn descend(&self, runs: &[Run], length: usize) -> Result<Vec<Run>, Fault> {
        let (mut found, mut passed) = (Vec::<Run>::new(), 0);
        for &Run { ref items, is_null } in runs {
            if is_null || matches!(self.spans, Spans::Fixed(_)) {
                found.push(Run { items: items.start * length..items.end * length, is_null });
                passed += items.len();
                continue;
            }
            for span in items.clone().map(|at| self.span(at)) {
                if span.len() != length {
                    let own = span.len();
                    let cause =
                        format!("ragged: a list of {own} values, where the first has {length}");
                    return Err((passed, cause));
                }
                passed += 1;
                match found.last_mut() {
                    Some(last) if !last.is_null && last.items.end == span.start => {
                        last.items.end = span.end;
                    }
                    _ => found.push(Run { items: span, is_null }),
                }
            }
        }
        found.retain(|run| !run.items.is_empty());
        Ok(found)
    }
}

/// The length of the first list at each level, outermost first, in the first row where none of
/// those is null.
pub(super) fn first_lengths(top: &ArrayRef) -> Option<Vec<usize>> {
    (0..top.len()).find_map(|row| {
        let (mut array, mut lengths, mut span) = (top, Vec::new(), row..row + 1);
        while let Some(lists) = Lists::of(array) {
            if !span.is_empty() {
                span = lists.span(span.find(|&at| array.is_valid(at))?);
            }
            lengths.push(span.len());
            array = lists.items;
        }
        Some(lengths)
    })
}

/// The array of values under all the lists, which must have these `lengths`, and the runs of it
/// that make the rows. Only list views and nulls make more than one run.
pub(super) fn flatten<'a>(
    top: &'a ArrayRef,
    lengths: &[usize],
    allowed: Nulls,
) -> Result<(&'a ArrayRef, Vec<Run>), Fault> {
    let (mut array, mut per_row, mut inner) = (top, 1usize, lengths.iter());
    let mut runs = vec![Run { items: 0..top.len(), is_null: false }];
    loop {
        let below = Lists::of(array).zip(inner.next());
        if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
            runs = split_at_nulls(runs, &nulls);
            let is_allowed =
                allowed == Nulls::Anywhere || allowed == Nulls::InValues && below.is_none();
            if let Some(first) = runs.iter().position(|run| run.is_null).filter(|_| !is_allowed) {
                let before: usize = runs[..first].iter().map(|run| run.items.len()).sum();
                return Err((before / per_row, NULL.into()));
            }
        }
        let Some((lists, &length)) = below else { return Ok((array, runs)) };
        let was_whole = runs.len() <= 1;
        runs = lists.descend(&runs, length).map_err(|(at, cause)| (at / per_row, cause))?;
        if was_whole && runs.len() > 1 {
            check_fits_memory(top, lengths)?;
        }
        (array, per_row) = (lists.items, per_row.saturating_mul(length));
    }
}

fn split_at_nulls(runs: Vec<Run>, nulls: &NullBuffer) -> Vec<Run> {
    let mut split = Vec::new();
    for Run { items, is_null } in runs {
        let mut at = items.start;
        if !is_null {
            for (start, end) in nulls.slice(items.start, items.len()).valid_slices() {
                split.push(Run { items: at..items.start + start, is_null: true });
                at = items.start + end;
                split.push(Run { items: items.start + start..at, is_null: false });
            }
        }
        split.push(Run { items: at..items.end, is_null: true });
    }
    split.retain(|run| !run.items.is_empty());
    split
}

/// Views may overlap, so that a small array stands for more numbers than any memory holds.
fn check_fits_memory(array: &ArrayRef, lengths: &[usize]) -> Result<(), Fault> {
    let (mut count, mut needed) = (array.len(), 0usize);
    for &length in lengths {
        // A run for each list, in a vector that grows by doubling.
        needed = needed.saturating_add(count.saturating_mul(2 * size_of::<Run>()));
        count = count.saturating_mul(length);
    }
    let size = Kind::of(array.data_type()).map_or(0, |kind| kind.dtype.size());
    needed = needed.saturating_add(count.saturating_mul(size));
    // Asking the system costs more than an ordinary batch does.
    if needed <= 64 * BATCH_BYTES {
        return Ok(());
    }
    let refuse = |error| (0, format!("list views of shape {lengths:?} are too large: {error}"));
    MemoryLimits::now().check(needed).map_err(refuse)
}
