//! Streaming files into a store.

use std::ffi::c_char;

use hostgather::ImportOptions;

use crate::arguments::{self, Growing, choice, list, read, text};
use crate::codes::{self, hg_dtype};
use crate::open::{hg_open_options, open_options};
use crate::status::{Outcome, call, hg_status};
use crate::store::{change, hg_store};

/// What to import, and how to keep it.
#[repr(C)]
pub struct hg_import_options {
    pub size: usize,
    /// How to read the sources, or NULL.
    pub reading: *const hg_open_options,
    /// If not NULL, one table of this name is made, and several sources are its shards.
    pub name: *const c_char,
    /// If not NULL, the rows are stored as this, which is "int8-rowwise".
    pub quantization: *const c_char,
    /// Converts the values. Floats are rounded, and a value that does not fit is an error.
    pub convert_to: hg_dtype,
    /// Not 0 to leave out, with a warning, the tables that cannot be read.
    pub skip_unreadable: u32,
    /// Not 0 to replace tables of the same names. Otherwise only `name` replaces one.
    pub replace: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_import_options {}

/// Streams the tables of `count` files or directories into the store, in bounded memory, all or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_import(
    store: *mut hg_store,
    paths: *const *const c_char,
    count: usize,
    options: *const hg_import_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let paths = list(paths, count, "paths")?.iter().map(|&path| arguments::path(path));
        let (paths, given) = (paths.collect::<Outcome<Vec<_>>>()?, read(options, "options")?);
        let mut options = ImportOptions::new()
            .replace(given.replace != 0)
            .skip_unreadable(given.skip_unreadable != 0);
        if !given.name.is_null() {
            options = options.name(text(given.name, "name")?);
        }
        if let Some(dtype) = codes::optional_dtype(given.convert_to)? {
            options = options.convert_to(dtype);
        }
        if let Some(encoding) = choice(given.quantization, "quantization")? {
            options = options.quantize(encoding);
        }
        let reading = open_options(given.reading)?;
        change(store, |store| store.import_all(&paths, &reading, &options).map(drop))
    })
}
