//! Tables that are keyed by raw ids, and grow.

use std::ffi::{c_char, c_void};

use hostgather::{Device, DynamicOptions, DynamicTable, Init, Lookup, Stream, Wanted};

use crate::arguments::{
    Growing, Shape, borrow, choice, fill, free, give, give_handle, read, read_required,
};
use crate::id_map::{Raw, hg_raw_ids};
use crate::named_arrays::{self, hg_named_arrays};
use crate::options::hg_gather_options;
use crate::pooling::hg_bags;
use crate::status::{Failure, Outcome, call, hg_status};
use crate::view::hg_view;

/// A table of float32 rows that are named by raw ids. It starts empty, and grows without a copy.
///
/// Any number of threads may make any calls on it at once, except hg_dynamic_table_free. A forked
/// child cannot use it.
pub struct hg_dynamic_table(pub(crate) DynamicTable);

/// The rows that some raw ids had when they were looked up, to gather and then to train.
///
/// Until its step none of its ids is evicted, and until it is freed none of its rows is reused.
pub struct hg_lookup {
    pub(crate) lookup: Lookup,
    /// The device that the raw ids were on.
    pub(crate) device: Device,
}

/// How a table admits, starts and evicts its rows.
#[repr(C)]
pub struct hg_dynamic_options {
    pub size: usize,
    /// The most ids that have a row at one time, or 0 for no limit.
    pub max_rows: usize,
    /// "lru" or "lfu" lets a full table drop old ids. With NULL, one more id is an error.
    pub evict: *const c_char,
    /// How often training must have seen an id before it gets a row. 0 means 1.
    pub admit_after: u64,
    /// The sightings of at least this many ids with no row are remembered. 0 means 1.8 million.
    pub max_waiting: usize,
    /// The standard deviation of a new row's values. NULL is 1.
    pub init_std: *const f32,
    /// If not NULL, two bounds between which those values are uniform instead.
    pub init_bounds: *const f32,
    /// The seed of new rows' values, which depend only on it and on the row's raw id.
    pub seed: u64,
}

/// What a table holds.
#[repr(C)]
pub struct hg_dynamic_table_info {
    pub size: usize,
    /// The number of ids that have a row.
    pub count: usize,
    /// The number of floats in a row.
    pub dim: usize,
    /// The size of the rows, of every optimiser's state, and of what is kept for each id.
    pub bytes: usize,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_dynamic_options {}
// SAFETY: as above.
unsafe impl Growing for hg_dynamic_table_info {}

impl hg_dynamic_options {
    /// # Safety
    /// Each pointer must be null or what the header says.
    unsafe fn convert(&self) -> Outcome<DynamicOptions> {
        // SAFETY: the caller vouches for the pointers.
        let (evict, std, bounds) = unsafe {
            let bounds = self.init_bounds.cast::<[f32; 2]>().as_ref();
            (choice(self.evict, "evict")?, self.init_std.as_ref(), bounds)
        };
        let sightings = self.admit_after.max(1).try_into().unwrap_or(u32::MAX);
        let mut options = DynamicOptions::new().admit_after(sightings).seed(self.seed);
        if self.max_rows != 0 {
            options = options.max_rows(self.max_rows);
        }
        if self.max_waiting != 0 {
            options = options.max_waiting(self.max_waiting);
        }
        if let Some(eviction) = evict {
            options = options.evict(eviction);
        }
        match (std, bounds) {
            (None, None) => Ok(options),
            (Some(&std), None) => Ok(options.init(Init::Normal { std })),
            (None, Some(&[low, high])) => Ok(options.init(Init::Uniform { low, high })),
            _ => Err(Failure::invalid("options has both init_std and init_bounds")),
        }
    }
}

/// Makes an empty table for rows of `dim` floats. Free it with hg_dynamic_table_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_new(
    dim: usize,
    options: *const hg_dynamic_options,
    table: *mut *mut hg_dynamic_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let options = read(options, "options")?.convert()?;
        give_handle(table, || Ok(hg_dynamic_table(DynamicTable::new(dim, options)?)))
    })
}

/// Looks up a batch to train on. Free the lookup with hg_lookup_free.
///
/// Unless `admits` is 0, each id counts as seen, and gets a row once it has been seen `admit_after`
/// times. Ids on a device are read after the work on `stream`. After an error, such as a full
/// table, nothing has changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_look_up(
    table: *const hg_dynamic_table,
    raw: *const hg_raw_ids,
    admits: u32,
    stream: *mut c_void,
    lookup: *mut *mut hg_lookup,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, raw) = (&borrow(table, "table")?.0, Raw::read(raw)?);
        let device = raw.ids().device();
        let stream = (!device.is_cpu()).then(|| Stream::from_raw(device, stream.addr()));
        let look_up = if admits == 0 { DynamicTable::find } else { DynamicTable::admit };
        give_handle(lookup, || {
            Ok(hg_lookup { lookup: look_up(table, raw.ids(), stream.as_ref())?, device })
        })
    })
}

/// Gathers the rows of `lookup` or, if that is NULL, of `raw`, which adds and counts nothing. An id
/// with no row reads as zeros.
///
/// With `bags`, whose `ids` must be NULL, `out` has one row for each bag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_gather(
    table: *const hg_dynamic_table,
    lookup: *const hg_lookup,
    raw: *const hg_raw_ids,
    bags: *const hg_bags,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed in both ways.
    call(|| unsafe {
        let (table, out) = (&borrow(table, "table")?.0, hg_view::read(out, "out")?);
        let given;
        let (wanted, device, mut shape): (Wanted<'_>, _, Shape) = match lookup.as_ref() {
            Some(_) if !raw.is_null() => {
                return Err(Failure::invalid("give lookup or raw, not both"));
            }
            Some(hg_lookup { lookup, device }) => {
                (lookup.into(), *device, lookup.rows().shape().into())
            }
            None => {
                out.refuse_among([read_required(raw, "raw")?.integers], "the ids")?;
                given = Raw::read(raw)?;
                (given.ids().into(), given.ids().device(), given.shape())
            }
        };
        let mut pooled = None;
        if !bags.is_null() {
            let bags = read_required(bags, "bags")?;
            out.refuse_among([bags.offsets, bags.weights], "the bags")?;
            let bagged = bags.convert_without_ids(device, shape)?;
            (pooled, shape) = (Some(bagged.bags), bagged.shape);
        }
        shape.push(table.dim());
        let (out, out_device) = out.output_of_shape(shape)?;
        let options = read(options, "options")?.convert([out_device, device])?;
        Ok(match pooled {
            Some(bags) => table.gather_pooled_into(wanted, &bags, out, &options),
            None => table.gather_into(wanted, out, &options),
        }?)
    })
}

/// Takes away those ids' rows and their state. `removed`, unless it is NULL, gets how many had one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_remove(
    table: *const hg_dynamic_table,
    raw: *const hg_raw_ids,
    removed: *mut usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let count = borrow(table, "table")?.0.remove(Raw::read(raw)?.ids())?;
        if removed.is_null() { Ok(()) } else { give(removed, || Ok(count)) }
    })
}

/// Describes a table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_get_info(
    table: *const hg_dynamic_table,
    info: *mut hg_dynamic_table_info,
) -> hg_status {
    let describe = |table: &DynamicTable| {
        let (count, dim, bytes) = (table.len()?, table.dim(), table.nbytes()?);
        Ok(hg_dynamic_table_info { size: 0, count, dim, bytes })
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || describe(&borrow(table, "table")?.0)) })
}

/// Gives a checkpoint: "ids" in order, their "rows", and what training needs to go on. Free it with
/// hg_named_arrays_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_save(
    table: *const hg_dynamic_table,
    checkpoint: *mut *mut hg_named_arrays,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give_handle(checkpoint, || Ok(borrow(table, "table")?.0.save()?.into())) })
}

/// Replaces the table's contents with a checkpoint, given as `count` names and views.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_load(
    table: *const hg_dynamic_table,
    names: *const *const c_char,
    views: *const hg_view,
    count: usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(table, "table")?.0.load(named_arrays::given(names, views, count)?)?)
    })
}

/// Gives what has changed since the last call: "ids" and "rows" that are new or were trained, the
/// ids "removed", and "counters". The first call gives the whole table. Free them with
/// hg_named_arrays_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_take_changes(
    table: *const hg_dynamic_table,
    changes: *mut *mut hg_named_arrays,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        give_handle(changes, || Ok(borrow(table, "table")?.0.take_changes()?.into()))
    })
}

/// Applies a set from another table's hg_dynamic_table_take_changes. A gather by raw id sees all of
/// them or none. If an earlier set was missed, it is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_apply_changes(
    table: *const hg_dynamic_table,
    names: *const *const c_char,
    views: *const hg_view,
    count: usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(table, "table")?.0.apply_changes(named_arrays::given(names, views, count)?)?)
    })
}

/// Frees a lookup. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_lookup_free(lookup: *mut hg_lookup) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(lookup) }
}

/// Frees a table. Its optimisers keep it until they are freed. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_table_free(table: *mut hg_dynamic_table) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(table) }
}
