//! The one error type.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. No error leaves a table or a device unusable.
///
/// Each call lists its own errors, but may leave out those that many calls share:
/// - Any call that allocates can give [`OutOfMemory`](Self::OutOfMemory).
/// - Any call that uses an accelerator, if only to read an argument from it, can give
///   [`DeviceUnavailable`](Self::DeviceUnavailable) or [`Driver`](Self::Driver). It gives
///   [`Capturing`](Self::Capturing) if its stream is capturing a graph that cannot hold it, and
///   [`InvalidArgument`](Self::InvalidArgument) if the stream is not one of the device that works.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An id names no row of the table.
    #[error(
        "id {id} at position {position}{} is out of range for a table of {rows} rows",
        feature.as_ref().map_or(String::new(), |name| format!(", in feature {name:?},"))
    )]
    #[non_exhaustive]
    IdOutOfRange {
        /// The id as it was given.
        id: i128,
        /// Its place among the ids, counted in row-major order.
        position: usize,
        /// The number of rows in the table.
        rows: usize,
        /// The feature that has the id, in a call on several tables' features.
        feature: Option<Arc<str>>,
    },

    /// The offsets of some [`Bags`](crate::Bags) do not divide their ids.
    #[error(
        "offset {index} is wrong: offsets must start at 0, never fall, and not pass the end of the \
         ids; with include_last_offset, the last must be the number of ids"
    )]
    #[non_exhaustive]
    BadOffset {
        /// The place of the first wrong one among the offsets.
        index: usize,
    },

    /// An argument has the wrong value, shape or size.
    #[error("{0}")]
    InvalidArgument(String),

    /// An array has the wrong element type.
    #[error("{what} must be {expected}, not {found}")]
    #[non_exhaustive]
    WrongDType {
        /// The array's role, such as "ids".
        what: &'static str,
        /// The name of the type that was needed.
        expected: &'static str,
        /// The name of the type that was given.
        found: &'static str,
    },

    /// A write was aimed at a read-only table.
    #[error("the table is read-only: copy it, or open it with residency \"load\"")]
    ReadOnly,

    /// There is not enough memory, on the host or on a device.
    #[error("cannot allocate {needed} bytes: {reason}")]
    OutOfMemory {
        /// The size of the request.
        needed: usize,
        /// Which limit was reached, and how much memory it leaves.
        reason: String,
    },

    /// The operating system refused something.
    #[error("cannot {}: {source}", escaped(action))]
    Io {
        /// What was being done, with the file's name if there is one.
        action: String,
        /// The system's error.
        source: io::Error,
    },

    /// A file is damaged, or is not what it was opened as.
    #[error("{}: {}", shown(path), escaped(reason))]
    #[non_exhaustive]
    Format {
        /// The file.
        path: PathBuf,
        /// The place and the cause.
        reason: String,
    },

    /// A file or a store has no table of that name.
    #[error("{}: no table is named {key:?}; the names are {}", shown(path), list(known))]
    #[non_exhaustive]
    MissingKey {
        /// The file or the store.
        path: PathBuf,
        /// The name that was asked for.
        key: String,
        /// The names that it has.
        known: Vec<String>,
    },

    /// An id map does not hold a raw id.
    #[error("unknown id {id} at position {position}")]
    #[non_exhaustive]
    UnknownId {
        /// The id, in quotes if it is text.
        id: String,
        /// Its place among the ids.
        position: usize,
    },

    /// A progress callback asked to stop.
    #[error("interrupted")]
    Interrupted,

    /// A call that was told not to wait would have had to, and has changed nothing.
    #[doc(hidden)]
    #[error("the call would have to wait")]
    WouldWait,

    /// A device does not exist, or cannot be used from this process.
    #[error("{device} is unavailable: {reason}")]
    DeviceUnavailable {
        /// The device, or its back end if there is none.
        device: String,
        /// The cause and its remedy.
        reason: String,
    },

    /// A call into a device's driver failed.
    #[error("{call} failed: {message} (code {code})")]
    Driver {
        /// The driver's entry point.
        call: &'static str,
        /// The driver's result code.
        code: i64,
        /// The driver's message for that code.
        message: String,
    },

    /// The direct route was demanded of a device that cannot read the table in place.
    #[error("{device} cannot use the table in place: {reason}")]
    #[non_exhaustive]
    NoDirectRoute {
        /// The device.
        device: String,
        /// The cause and its remedy.
        reason: String,
    },

    /// The stream is being captured into a graph, and this call cannot be.
    #[error(
        "{operation} cannot be captured in a graph; only a direct gather can, \
         pooled or not, with device ids, a given output and a table that is already mapped"
    )]
    #[non_exhaustive]
    Capturing {
        /// What was refused.
        operation: &'static str,
    },
}

impl Error {
    /// If this is the error for a bad id, says which feature has it.
    pub(crate) fn in_feature(mut self, name: Option<&Arc<str>>) -> Self {
        if let Self::IdOutOfRange { feature, .. } = &mut self {
            *feature = name.cloned();
        }
        self
    }

    pub(crate) fn io(action: impl Into<String>, source: io::Error) -> Self {
        Self::Io { action: action.into(), source }
    }

    /// The system refused to `verb` the file.
    pub(crate) fn at(verb: &str, path: &Path, source: io::Error) -> Self {
        Self::io(format!("{verb} {}", shown(path)), source)
    }

    pub(crate) fn format(path: &Path, reason: impl ToString) -> Self {
        Self::Format { path: path.into(), reason: reason.to_string() }
    }
}

/// A path for a message, escaped, since a file's name may hold control characters.
pub(crate) fn shown(path: &Path) -> String {
    escaped(&path.to_string_lossy())
}

/// `text` with escapes in place of the control characters that a terminal would act on.
fn escaped(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars() {
        let sets_direction = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match letter.is_control() || sets_direction {
            true => shown.extend(letter.escape_default()),
            false => shown.push(letter),
        }
    }
    shown
}

/// Names for a message: quoted, and not too many.
pub(crate) fn list(names: &[String]) -> String {
    const MOST: usize = 40;
    let shown: Vec<_> = names.iter().take(MOST).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => "(none)".into(),
        1..=MOST => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - MOST),
    }
}

/// An [`Error::InvalidArgument`] from a format string.
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::Error::InvalidArgument(format!($($message)*))
    };
}
pub(crate) use invalid;

/// Warns of a fallback: the result is the same, but slower. Bindings recognise these by their log
/// target.
macro_rules! warn_of_fallback {
    ($($message:tt)*) => {{
        use $crate::os::messages::{FALLBACK, send};
        send(log::Level::Warn, FALLBACK, format!($($message)*))
    }};
}
pub(crate) use warn_of_fallback;
