//! The one shape of every export: no panic gets out, and a failure is a code and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use hostgather::Error;

use crate::arguments::c_string;

/// HG_OK, or why a call failed. Later versions may add codes; none changes its meaning.
pub type hg_status = i32;

/// Success.
pub const HG_OK: hg_status = 0;
/// A null, or a wrong value or shape.
pub const HG_INVALID_ARGUMENT: hg_status = 1;
/// An array has the wrong element type.
pub const HG_WRONG_DTYPE: hg_status = 2;
/// A view's memory is too short for its shape, or for the result.
pub const HG_BUFFER_TOO_SMALL: hg_status = 3;
/// An id names no row. See hg_last_error_position.
pub const HG_ID_OUT_OF_RANGE: hg_status = 4;
/// The table takes no writes.
pub const HG_READ_ONLY: hg_status = 5;
/// The host or a device is short of memory.
pub const HG_OUT_OF_MEMORY: hg_status = 6;
/// The operating system refused something.
pub const HG_IO_ERROR: hg_status = 7;
/// A file is damaged, or is not what it was opened as.
pub const HG_FORMAT_ERROR: hg_status = 8;
/// A file, a store or a batch has nothing of that name.
pub const HG_MISSING_KEY: hg_status = 9;
/// A device does not exist, or cannot be used from this process.
pub const HG_DEVICE_UNAVAILABLE: hg_status = 10;
/// A call into a device's driver or back end failed.
pub const HG_DRIVER_ERROR: hg_status = 11;
/// HG_ROUTE_DIRECT was demanded, and the device cannot do that.
pub const HG_NO_DIRECT_ROUTE: hg_status = 12;
/// The stream is being captured into a graph, and this call cannot be.
pub const HG_CAPTURING: hg_status = 13;
/// A fault in the library. Please report it, with the message.
pub const HG_INTERNAL_ERROR: hg_status = 14;
/// An id map does not hold a raw id. See hg_last_error_position.
pub const HG_UNKNOWN_ID: hg_status = 15;

pub(crate) struct Failure {
    status: hg_status,
    message: String,
    position: Option<usize>,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub(crate) fn new(status: hg_status, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), position: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(HG_INVALID_ARGUMENT, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let position = match error {
            Error::IdOutOfRange { position, .. } | Error::UnknownId { position, .. } => {
                Some(position)
            }
            _ => None,
        };
        let status = match error {
            Error::IdOutOfRange { .. } => HG_ID_OUT_OF_RANGE,
            Error::UnknownId { .. } => HG_UNKNOWN_ID,
            Error::InvalidArgument(_) | Error::BadOffset { .. } => HG_INVALID_ARGUMENT,
            Error::WrongDType { .. } => HG_WRONG_DTYPE,
            Error::ReadOnly => HG_READ_ONLY,
            Error::OutOfMemory { .. } => HG_OUT_OF_MEMORY,
            Error::Io { .. } => HG_IO_ERROR,
            Error::Format { .. } => HG_FORMAT_ERROR,
            Error::MissingKey { .. } => HG_MISSING_KEY,
            Error::DeviceUnavailable { .. } => HG_DEVICE_UNAVAILABLE,
            Error::Driver { .. } => HG_DRIVER_ERROR,
            Error::NoDirectRoute { .. } => HG_NO_DIRECT_ROUTE,
            Error::Capturing { .. } => HG_CAPTURING,
            _ => HG_INTERNAL_ERROR,
        };
        Self { status, message: error.to_string(), position }
    }
}

thread_local! {
    static LAST: RefCell<(CString, Option<usize>)> = RefCell::default();
}

pub(crate) fn call(body: impl FnOnce() -> Outcome) -> hg_status {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        crate::logging::install();
        body()
    }));
    let Failure { status, message, position } = match outcome {
        Ok(Ok(())) => return HG_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Failure::new(HG_INTERNAL_ERROR, format!("internal error: {text}"))
        }
    };
    // A thread's destructors may call the library after its own storage has gone.
    let _ = LAST.try_with(|last| last.replace((c_string(&message), position)));
    status
}

/// Why this thread's latest failing call failed, or "". The text lasts until the thread's next
/// failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn hg_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// If that failure was HG_ID_OUT_OF_RANGE or HG_UNKNOWN_ID, the bad id's place among the ids; or
/// else SIZE_MAX.
#[unsafe(no_mangle)]
pub extern "C" fn hg_last_error_position() -> usize {
    LAST.try_with(|last| last.borrow().1).ok().flatten().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_text() {
        assert_eq!(call(|| panic!("row {}\0", 7)), HG_INTERNAL_ERROR);
        LAST.with_borrow(|(text, _)| assert_eq!(text.to_str(), Ok("internal error: row 7\\0")));
    }
}
