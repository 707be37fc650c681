//! Maps from raw ids to rows.

use std::ffi::c_char;
use std::ptr;

use hostgather::{Array, DType, Device, IdMap, OwnedIds, RawIds, TextIds};

use crate::arguments::{
    Growing, Shape, borrow, fill, free, give, give_handle, list, present, read_required, text,
};
use crate::array::hg_array;
use crate::codes::{self, hg_dtype};
use crate::status::{Failure, Outcome, call, hg_status};
use crate::store::{change, hg_store};
use crate::view::{self, Input, hg_view};

/// A map from raw ids, which are all text or all 64-bit integers, to rows and back.
///
/// Calls that take it as const may run on several threads at once. The others must run alone.
pub struct hg_id_map(pub(crate) IdMap);

/// Raw ids: `integers`, or else `count` ids of UTF-8 text.
#[repr(C)]
pub struct hg_raw_ids {
    pub size: usize,
    /// Of any width and shape. Those on a device are copied to the host, which waits for them.
    pub integers: *const hg_view,
    pub count: usize,
    /// The start of each id.
    pub text: *const *const c_char,
    /// The length of each, in bytes. With NULL, each ends in NUL.
    pub lengths: *const usize,
}

/// What a map holds.
#[repr(C)]
pub struct hg_id_map_info {
    pub size: usize,
    /// The number of ids, which is the number of rows.
    pub count: usize,
    /// The size of the ids and their index.
    pub bytes: usize,
    /// HG_INT64 or HG_UINT64, or 0 for text.
    pub dtype: hg_dtype,
    pub is_text: u32,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_raw_ids {}
// SAFETY: as above.
unsafe impl Growing for hg_id_map_info {}

pub(crate) enum Raw<'a> {
    Integers(Input<'a>),
    Text(TextIds),
}

impl Raw<'_> {
    /// # Safety
    /// `given` must be null or what the header says, for as long as the result is used.
    pub(crate) unsafe fn read(given: *const hg_raw_ids) -> Outcome<Self> {
        // SAFETY: each pointer is null or holds what the header says, and is checked for null.
        unsafe {
            let given = read_required(given, "raw")?;
            match (given.integers.is_null(), given.text.is_null()) {
                (false, false) => return Err(Failure::invalid("raw has both integers and text")),
                (false, true) => return view::input(given.integers, "raw").map(Self::Integers),
                (true, _) => {}
            }
            let mut ids = TextIds::new();
            for (index, &start) in list(given.text, given.count, "raw.text")?.iter().enumerate() {
                ids.push(match given.lengths.is_null() {
                    true => text(start, "a raw id")?,
                    false => {
                        str::from_utf8(list(start.cast(), *given.lengths.add(index), "a raw id")?)
                            .map_err(|_| Failure::invalid("a raw id is not UTF-8"))?
                    }
                })?;
            }
            Ok(Self::Text(ids))
        }
    }

    pub(crate) fn ids(&self) -> RawIds<'_> {
        match self {
            Self::Integers(ids) => ids.array.clone().into(),
            Self::Text(ids) => ids.into(),
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        match self {
            Self::Integers(ids) => ids.shape.clone(),
            Self::Text(ids) => Shape::from_slice(&[ids.len()]),
        }
    }
}

/// Makes the map in which row i has the i-th id. A repeat is an error that names both rows. Free it
/// with hg_id_map_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_new(
    raw: *const hg_raw_ids,
    map: *mut *mut hg_id_map,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give_handle(map, || Ok(hg_id_map(IdMap::new(Raw::read(raw)?.ids())?))) })
}

/// Like hg_id_map_new, with each distinct value once, in order of first appearance.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_from_values(
    values: *const hg_raw_ids,
    map: *mut *mut hg_id_map,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        give_handle(map, || Ok(hg_id_map(IdMap::from_values(Raw::read(values)?.ids())?)))
    })
}

/// Opens, without a copy, what hg_id_map_save wrote, or the id map of the table of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_load(
    store: *const hg_store,
    key: *const c_char,
    map: *mut *mut hg_id_map,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (store, key) = (&borrow(store, "store")?.store, text(key, "key")?);
        give_handle(map, || Ok(hg_id_map(IdMap::load(store, key)?)))
    })
}

/// Saves a copy, atomically, in place of any entry of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_save(
    map: *const hg_id_map,
    store: *mut hg_store,
    key: *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (map, key) = (&borrow(map, "map")?.0, text(key, "key")?);
        change(store, |store| map.save(store, key))
    })
}

/// Describes a map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_get_info(
    map: *const hg_id_map,
    info: *mut hg_id_map_info,
) -> hg_status {
    let describe = |map: &IdMap| hg_id_map_info {
        size: 0,
        count: map.len(),
        bytes: map.nbytes(),
        dtype: map.dtype().map_or(0, codes::of_dtype),
        is_text: map.is_text().into(),
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || Ok(describe(&borrow(map, "map")?.0))) })
}

/// Gives the row of each id: HG_INT64 on the host, in the ids' shape. An unknown id gets
/// `*default_row` or, if that is NULL, is HG_UNKNOWN_ID. Free the rows with hg_array_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_to_rows(
    map: *const hg_id_map,
    raw: *const hg_raw_ids,
    default_row: *const i64,
    rows: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (map, raw) = (&borrow(map, "map")?.0, Raw::read(raw)?);
        give_handle(rows, || {
            let array = match default_row.as_ref() {
                Some(&default) => map.to_rows_or(raw.ids(), default),
                None => map.to_rows(raw.ids()),
            }?;
            Ok(hg_array { array })
        })
    })
}

/// Gives the id of each row, on the host. Free the results with hg_array_free.
///
/// Integers come in `ids`, and `offsets`, unless it is NULL, gets NULL. For text, `ids` has the bytes
/// of them all, each followed by a NUL, and `offsets` has where each starts and then their length,
/// as HG_INT64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_to_ids(
    map: *const hg_id_map,
    rows: *const hg_view,
    ids: *mut *mut hg_array,
    offsets: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (map, rows) = (&borrow(map, "map")?.0, view::input(rows, "rows")?);
        present(ids, "ids")?;
        let array = match map.to_ids(rows.array)? {
            OwnedIds::Integers(array) if offsets.is_null() => array,
            OwnedIds::Integers(array) => give(offsets, || Ok(ptr::null_mut())).map(|()| array)?,
            OwnedIds::Text(text) => {
                let (bytes, array) = pack(&text)?;
                give_handle(offsets, || Ok(hg_array { array })).map(|()| bytes)?
            }
        };
        give_handle(ids, || Ok(hg_array { array }))
    })
}

/// The bytes of the ids as C strings, and their offsets.
fn pack(ids: &TextIds) -> Outcome<(Array, Array)> {
    let len = ids.iter().map(|id| id.len() + 1).sum();
    let mut bytes = Array::empty(&[len], DType::U8, Device::CPU)?;
    let mut offsets = Array::empty(&[ids.len() + 1], DType::I64, Device::CPU)?;
    let (out, mut at) = (bytes.as_bytes_mut()?, 0);
    let (starts, mut ids) = (offsets.as_bytes_mut()?.as_chunks_mut().0, ids.iter());
    for start in starts {
        *start = (at as i64).to_ne_bytes();
        if let Some(id) = ids.next() {
            out[at..][..id.len()].copy_from_slice(id.as_bytes());
            out[at + id.len()] = 0;
            at += id.len() + 1;
        }
    }
    Ok((bytes, offsets))
}

/// Gives the next rows to these ids. A repeat, or an id that the map holds, is an error, and the map
/// is then as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_extend(
    map: *mut hg_id_map,
    raw: *const hg_raw_ids,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { Ok(present(map, "map")?.as_mut().0.extend(Raw::read(raw)?.ids())?) })
}

/// Like hg_id_map_to_rows, once the values that the map lacks have been given the next rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_add_values(
    map: *mut hg_id_map,
    values: *const hg_raw_ids,
    rows: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (map, values) = (&mut present(map, "map")?.as_mut().0, Raw::read(values)?);
        give_handle(rows, || Ok(hg_array { array: map.add_values(values.ids())? }))
    })
}

/// Frees a map. Tables that were given it keep it. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_id_map_free(map: *mut hg_id_map) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(map) }
}
