//! Where the library's warnings go.

use std::ffi::{c_char, c_void};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock};

use log::{Level, LevelFilter};

use crate::arguments::c_string;

/// How much a message matters. Lower is more severe.
pub type hg_log_level = u32;
pub const HG_LOG_ERROR: hg_log_level = 1;
pub const HG_LOG_WARNING: hg_log_level = 2;
pub const HG_LOG_INFO: hg_log_level = 3;
pub const HG_LOG_DEBUG: hg_log_level = 4;

/// Takes one message, which lasts only for the call. It may run on any thread, on several at once,
/// and under the library's locks, so it must not call the library.
pub type hg_log_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, level: hg_log_level, message: *const c_char)>;

struct Logger(RwLock<(hg_log_callback, usize)>);

static LOGGER: Logger = Logger(RwLock::new((None, 0)));

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &log::Record<'_>) {
        let (level, word) = match record.level() {
            Level::Error => (HG_LOG_ERROR, "error"),
            Level::Warn => (HG_LOG_WARNING, "warning"),
            Level::Info => (HG_LOG_INFO, "info"),
            Level::Debug | Level::Trace => (HG_LOG_DEBUG, "debug"),
        };
        match *self.0.read().unwrap_or_else(PoisonError::into_inner) {
            (Some(callback), context) => {
                let message = c_string(&record.args().to_string());
                let context = std::ptr::with_exposed_provenance_mut(context);
                // SAFETY: the two were given to be called together, and the lock keeps them set.
                unsafe { callback(context, level, message.as_ptr()) }
            }
            (None, _) => drop(writeln!(io::stderr(), "hostgather: {word}: {}", record.args())),
        }
    }

    fn flush(&self) {}
}

#[inline]
pub(crate) fn install() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Acquire) {
        if log::set_logger(&LOGGER).is_ok() {
            log::set_max_level(LevelFilter::Warn);
        }
        INSTALLED.store(true, Ordering::Release);
    }
}

/// Sends messages up to `level` to `callback`, or with NULL to standard error, where warnings go at
/// first. Level 0 silences them all. Once this returns, the earlier callback is no longer running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_set_log_callback(
    callback: hg_log_callback,
    context: *mut c_void,
    level: hg_log_level,
) {
    install();
    *LOGGER.0.write().unwrap_or_else(PoisonError::into_inner) =
        (callback, context.expose_provenance());
    log::set_max_level(match level {
        0 => LevelFilter::Off,
        HG_LOG_ERROR => LevelFilter::Error,
        HG_LOG_WARNING => LevelFilter::Warn,
        HG_LOG_INFO => LevelFilter::Info,
        HG_LOG_DEBUG.. => LevelFilter::Debug,
    });
}
