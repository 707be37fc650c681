//! The checkpoints and the changes of a table that grows.

use std::ffi::c_char;

use hostgather::{ArrayRef, NamedArrays};

use crate::arguments::{fill, free, give, item, list, present, read_all, static_name, text};
use crate::array::{hg_array, view_of};
use crate::status::{Outcome, call, hg_status};
use crate::view::hg_view;

/// Plain arrays on the host, with names, for any file format or transport to carry.
///
/// Ids are HG_INT64 or HG_UINT64. Text is HG_UINT8: the UTF-8 of each id, followed by the byte 0xFF.
pub struct hg_named_arrays(Vec<(&'static str, hg_array)>);

impl From<NamedArrays> for hg_named_arrays {
    fn from(arrays: NamedArrays) -> Self {
        Self(arrays.into_iter().map(|(name, array)| (name, hg_array { array })).collect())
    }
}

/// # Safety
/// `names` and `views` must each be null or have `count` items, as the header says.
pub(crate) unsafe fn given<'a>(
    names: *const *const c_char,
    views: *const hg_view,
    count: usize,
) -> Outcome<Vec<(&'a str, ArrayRef<'a>)>> {
    // SAFETY: the caller vouches for the lists, and each pointer is checked for null.
    unsafe {
        let pairs = list(names, count, "names")?.iter().zip(read_all(views, count, "views")?);
        pairs.map(|(&name, view)| Ok((text(name, "a name")?, view.input("views")?.array))).collect()
    }
}

/// Gives the number of arrays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_named_arrays_count(
    arrays: *const hg_named_arrays,
    count: *mut usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give(count, || Ok(present(arrays, "arrays")?.as_ref().0.len())) })
}

/// Gives one array's name, as static text, and a view that is valid until the arrays are freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_named_arrays_get(
    arrays: *mut hg_named_arrays,
    index: usize,
    name: *mut *const c_char,
    view: *mut hg_view,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and `item` has checked the index.
    call(|| unsafe {
        let arrays = &mut present(arrays, "arrays")?.as_mut().0;
        let own_name = item(arrays, index, "arrays")?.0;
        fill(view, || view_of(&raw mut (*arrays.as_mut_ptr().add(index)).1))?;
        give(name, || Ok(static_name(own_name)))
    })
}

/// Frees the arrays. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_named_arrays_free(arrays: *mut hg_named_arrays) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(arrays) }
}
