//! Reading a caller's pointers, and writing through them.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use hostgather::Device;

use crate::status::{Failure, Outcome, call};

/// No struct of the header will ever be as large, so such a size was never set.
const LARGEST_STRUCT: usize = 4096;
const MOST_AXES: usize = 64;

pub(crate) fn present<T>(pointer: *const T, name: &str) -> Outcome<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| Failure::invalid(format!("{name} is null")))
}

/// # Safety
/// `handle` must be null or live.
pub(crate) unsafe fn borrow<'a, T>(handle: *const T, name: &str) -> Outcome<&'a T> {
    // SAFETY: a handle that is not null is live.
    present(handle, name).map(|handle| unsafe { handle.as_ref() })
}

/// Writes the result of `make` to `out`. If `out` is null, it fails without running `make`.
///
/// # Safety
/// `out` must be null or writable.
pub(crate) unsafe fn give<T>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    let out = present(out, "the pointer for the result")?;
    // SAFETY: `out` is not null, and so is writable.
    make().map(|value| unsafe { out.write(value) })
}

/// Like [`give`], for a new handle.
pub(crate) unsafe fn give_handle<T>(
    out: *mut *mut T,
    make: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    // SAFETY: `out` is null or writable.
    unsafe { give(out, || make().map(|value| Box::into_raw(Box::new(value)))) }
}

/// # Safety
/// `handle` must be null, or come from [`give_handle`] and not be used again.
pub(crate) unsafe fn take_handle<T>(handle: *mut T) -> Option<Box<T>> {
    // SAFETY: `give_handle` made it from a box, and this is its last use.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })
}

/// The body of every `hg_*_free`.
///
/// # Safety
/// As for [`take_handle`].
pub(crate) unsafe fn free<T>(handle: *mut T) {
    call(|| {
        // SAFETY: this function asks what `take_handle` does.
        drop(unsafe { take_handle(handle) });
        Ok(())
    });
}

/// # Safety
/// `values` must be null or hold `count` of them.
pub(crate) unsafe fn list<'a, T>(values: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format!("{name} cannot have {count} items")));
    }
    // SAFETY: it is not null, and so holds that many, whose size was checked above.
    Ok(unsafe { std::slice::from_raw_parts(present(values, name)?.as_ptr(), count) })
}

/// The item at an index that the caller gave.
pub(crate) fn item<'a, T>(items: &'a [T], index: usize, what: &str) -> Outcome<&'a T> {
    let missing = || Failure::invalid(format!("{what} {index} of {} was asked for", items.len()));
    items.get(index).ok_or_else(missing)
}

/// A struct that may grow.
///
/// # Safety
/// It must start with its size, as a `usize`, have no padding, and be valid as all zeros.
pub(crate) unsafe trait Growing: Sized {}

unsafe fn size_of_given<T: Growing>(given: NonNull<T>, name: &str) -> Outcome<usize> {
    // SAFETY: every version of the struct starts with its size.
    match unsafe { given.cast::<usize>().read() } {
        size @ 1..LARGEST_STRUCT if size.is_multiple_of(size_of::<usize>()) => Ok(size),
        size => {
            Err(Failure::invalid(format!("{name}.size is {size}; set it to the struct's size")))
        }
    }
}

/// The caller's struct, of any version, as ours. Null is all defaults.
///
/// # Safety
/// `given` must be null, or as long as it says.
pub(crate) unsafe fn read<T: Growing>(given: *const T, name: &str) -> Outcome<T> {
    // SAFETY: zeros are a valid `T`, and no more is read than the caller's struct has.
    unsafe {
        let mut ours: T = std::mem::zeroed();
        let Some(given) = NonNull::new(given.cast_mut()) else { return Ok(ours) };
        let (size, given) = (size_of_given(given, name)?, given.cast::<u8>());
        if (size_of::<T>()..size).any(|at| given.add(at).read() != 0) {
            return Err(Failure::invalid(format!("{name} sets a field that this library lacks")));
        }
        given.as_ptr().copy_to_nonoverlapping((&raw mut ours).cast(), size.min(size_of::<T>()));
        Ok(ours)
    }
}

/// Like [`read`], for a struct that has no defaults.
pub(crate) unsafe fn read_required<T: Growing>(given: *const T, name: &str) -> Outcome<T> {
    // SAFETY: this function asks what `read` does.
    unsafe { read(present(given, name)?.as_ptr(), name) }
}

/// Reads the caller's array of structs, whose stride is the `size` of the first.
///
/// # Safety
/// `given` must be null or hold `count` of them.
pub(crate) unsafe fn read_all<T: Growing>(
    given: *const T,
    count: usize,
    name: &str,
) -> Outcome<Vec<T>> {
    // SAFETY: each struct is read at its place in the caller's array, once its size is that of the
    // first.
    let read_one = |index: usize| unsafe {
        let first = present(given, name)?;
        let (size, name) = (size_of_given(first, name)?, format!("{name}[{index}]"));
        let own = first.byte_add(index * size);
        match size_of_given(own, &name)? == size {
            true => read(own.as_ptr(), &name),
            false => Err(Failure::invalid(format!("{name}.size differs from that of the first"))),
        }
    };
    (0..count).map(read_one).collect()
}

/// Fills the caller's struct, of any version, except its `size`. Fields that we lack become zero.
///
/// # Safety
/// `out` must be null, or as long as it says.
pub(crate) unsafe fn fill<T: Growing>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    const SIZE: usize = size_of::<usize>();
    let out = present(out, "the struct for the result")?;
    // SAFETY: no more is written than the caller's struct has, nor read than ours has.
    unsafe {
        let (size, ours) = (size_of_given(out, "result")?, make()?);
        let (fields, from) = (out.cast::<u8>().add(SIZE), (&raw const ours).cast::<u8>().add(SIZE));
        fields.write_bytes(0, size - SIZE);
        from.copy_to_nonoverlapping(fields.as_ptr(), size.min(size_of::<T>()) - SIZE);
    }
    Ok(())
}

/// # Safety
/// Here and below, a string must be null or end in NUL.
pub(crate) unsafe fn text<'a>(string: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: it is not null, and so ends in NUL.
    let string = unsafe { CStr::from_ptr(present(string, name)?.as_ptr()) };
    string.to_str().map_err(|_| Failure::invalid(format!("{name} is not UTF-8")))
}

/// Null is the empty name.
pub(crate) unsafe fn text_or_empty<'a>(string: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: it is not null, and so ends in NUL.
    if string.is_null() { Ok("") } else { unsafe { text(string, name) } }
}

/// One of the crate's words for a choice, such as "mean". Null leaves the default.
pub(crate) unsafe fn choice<T: FromStr<Err = hostgather::Error>>(
    word: *const c_char,
    name: &str,
) -> Outcome<Option<T>> {
    // SAFETY: it is not null, and so ends in NUL.
    (!word.is_null()).then(|| Ok(unsafe { text(word, name) }?.parse()?)).transpose()
}

pub(crate) unsafe fn path<'a>(string: *const c_char) -> Outcome<&'a Path> {
    // SAFETY: it is not null, and so ends in NUL.
    let string = unsafe { CStr::from_ptr(present(string, "path")?.as_ptr()) };
    Ok(Path::new(OsStr::from_bytes(string.to_bytes())))
}

/// Null is the host.
pub(crate) unsafe fn device(name: *const c_char) -> Outcome<Device> {
    match name.is_null() {
        true => Ok(Device::CPU),
        // SAFETY: it ends in NUL.
        false => Ok(unsafe { text(name, "device") }?.parse()?),
    }
}

/// # Safety
/// `values` must be null or hold that many.
pub(crate) unsafe fn axes<'a>(values: *const i64, ndim: usize) -> Outcome<&'a [i64]> {
    match ndim {
        // SAFETY: `values` is null or holds that many.
        ..=MOST_AXES => unsafe { list(values, ndim, "shape") },
        _ => {
            Err(Failure::invalid(format!("ndim is {ndim}, but at most {MOST_AXES} axes are taken")))
        }
    }
}

pub(crate) type Shape = smallvec::SmallVec<[usize; 4]>;

pub(crate) fn shape(axes: &[i64]) -> Outcome<Shape> {
    let negative = |_| Failure::invalid(format!("shape {axes:?} has a negative length"));
    axes.iter().map(|&length| usize::try_from(length).map_err(negative)).collect()
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Interned C strings, whose addresses stay valid for as long as this lives.
#[derive(Default)]
pub(crate) struct Strings(Mutex<BTreeSet<CString>>);

impl Strings {
    pub(crate) fn keep(&self, text: &str) -> *const c_char {
        let (text, mut kept) =
            (c_string(text), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        kept.insert(text.clone());
        kept.get(&text).expect("just inserted").as_ptr()
    }
}

/// For names of devices, which are few.
pub(crate) fn static_name(name: impl ToString) -> *const c_char {
    static NAMES: Strings = Strings(Mutex::new(BTreeSet::new()));
    match name.to_string().as_str() {
        // Without the lock, which a forked child may have inherited held.
        "cpu" => c"cpu".as_ptr(),
        name => NAMES.keep(name),
    }
}
