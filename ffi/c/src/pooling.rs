//! Gathering bags of rows, each as one row.

use std::ffi::c_char;

use hostgather::{Bags, Device};

use crate::arguments::{Growing, Shape, borrow, choice, read, read_required};
use crate::options::hg_gather_options;
use crate::status::{Failure, Outcome, call, hg_status};
use crate::table::hg_table;
use crate::view::{self, hg_view};

/// Ids in bags, as torch's embedding_bag takes them.
#[repr(C)]
pub struct hg_bags {
    pub size: usize,
    /// One axis if there are offsets. Otherwise the last of two or more axes is the bag.
    pub ids: *const hg_view,
    /// Where each bag starts among the ids, or NULL.
    pub offsets: *const hg_view,
    /// A factor for each id, for "sum", or NULL.
    pub weights: *const hg_view,
    /// "sum", "mean" or "max". NULL is "sum". An empty bag gives zeros.
    pub mode: *const c_char,
    /// If not NULL, an id that is left out of its bag.
    pub padding_idx: *const i64,
    /// Not 0 if the last offset is the end of the last bag.
    pub include_last_offset: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_bags {}

pub(crate) struct Bagged<'a> {
    pub bags: Bags<'a>,
    /// Of the ids.
    pub device: Device,
    /// Of a result, without the shape of a row.
    pub shape: Shape,
}

impl hg_bags {
    /// Like [`convert`](Self::convert), for a call that borrows `out` to write it.
    pub(crate) unsafe fn convert_beside<'a>(&self, out: &hg_view) -> Outcome<Bagged<'a>> {
        // SAFETY: each pointer is null or what the header says.
        unsafe {
            out.refuse_among([self.ids, self.offsets, self.weights], "the bags")?;
            self.convert()
        }
    }

    /// # Safety
    /// The struct must be what the header says, for as long as the result is used.
    pub(crate) unsafe fn convert<'a>(&self) -> Outcome<Bagged<'a>> {
        // SAFETY: each pointer is null or what the header says.
        unsafe {
            let view::Input { array, device, shape } = view::input(self.ids, "bags.ids")?;
            self.complete(Bags::new(array), device, shape)
        }
    }

    /// Like [`convert`](Self::convert), for raw ids on that device and of that shape.
    pub(crate) unsafe fn convert_without_ids<'a>(
        &self,
        device: Device,
        shape: Shape,
    ) -> Outcome<Bagged<'a>> {
        if !self.ids.is_null() {
            return Err(Failure::invalid("bags.ids must be NULL, since the ids are given apart"));
        }
        // SAFETY: the same condition.
        unsafe { self.complete(Bags::of_raw_ids(), device, shape) }
    }

    unsafe fn complete<'a>(
        &self,
        bags: Bags<'a>,
        device: Device,
        mut shape: Shape,
    ) -> Outcome<Bagged<'a>> {
        // SAFETY: each pointer is null or what the header says.
        unsafe {
            let includes_last = self.include_last_offset != 0;
            let mut bags = bags.include_last_offset(includes_last);
            shape.pop();
            if !self.offsets.is_null() {
                let offsets = view::input(self.offsets, "bags.offsets")?;
                let count = offsets.shape.iter().product::<usize>();
                shape = Shape::from_slice(&[count.saturating_sub(includes_last.into())]);
                bags = bags.offsets(offsets.array);
            }
            if let Some(weights) = view::optional(self.weights, "bags.weights")? {
                bags = bags.weights(weights);
            }
            if let Some(mode) = choice(self.mode, "bags.mode")? {
                bags = bags.mode(mode);
            }
            if let Some(&id) = self.padding_idx.as_ref() {
                bags = bags.padding_idx(id);
            }
            Ok(Bagged { bags, device, shape })
        }
    }
}

/// Like hg_table_gather, with one row in `out` for each bag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_gather_pooled(
    table: *const hg_table,
    bags: *const hg_bags,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed in both ways.
    call(|| unsafe {
        let tensor = &borrow(table, "table")?.tensor;
        let (bags, out) = (read_required(bags, "bags")?, hg_view::read(out, "out")?);
        let Bagged { bags, device: ids, shape } = bags.convert_beside(&out)?;
        let (out, device) = out.output(&shape, tensor)?;
        let options = read(options, "options")?.convert([device, ids])?;
        Ok(tensor.gather_pooled_into(&bags, out, &options)?)
    })
}
