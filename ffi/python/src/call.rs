//! Calling the crate: without the GIL, and with its errors and warnings turned into Python's.

use std::cell::RefCell;
use std::io::{self, Write};
use std::ops::{ControlFlow, Deref};
use std::str::FromStr;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use hostgather::Error;
use pyo3::exceptions::{PyIndexError, PyKeyError, PyMemoryError, PyOSError, PyRuntimeError};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(hostgather._errors, DeviceError);
pyo3::import_exception!(hostgather._errors, FormatError);
pyo3::import_exception!(hostgather._errors, OffsetError);

/// Less than this takes about 0.1 s at most, and is not worth a thread of its own.
const LONG_CALL_BYTES: usize = 512 << 20;

/// How many threads are in [`interruptible`].
static LONG_CALLS: AtomicIsize = AtomicIsize::new(0);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::IdOutOfRange { .. } => PyIndexError::new_err(message),
        Error::InvalidArgument(_) | Error::ReadOnly => PyValueError::new_err(message),
        Error::BadOffset { .. } => OffsetError::new_err(message),
        Error::WrongDType { .. } => PyTypeError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        // Given a number, `OSError` picks its subclass, such as `FileNotFoundError`.
        Error::Io { source, .. } => match source.raw_os_error() {
            Some(number) => PyOSError::new_err((number, message)),
            None => io::Error::new(source.kind(), message).into(),
        },
        Error::Format { .. } => FormatError::new_err(message),
        Error::MissingKey { .. } | Error::UnknownId { .. } => PyKeyError::new_err(message),
        Error::DeviceUnavailable { .. }
        | Error::Driver { .. }
        | Error::NoDirectRoute { .. }
        | Error::Capturing { .. } => DeviceError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

pub fn parse<T: FromStr<Err = Error>>(text: &str) -> PyResult<T> {
    text.parse().map_err(exception)
}

struct Warning {
    message: String,
    is_fallback: bool,
}

thread_local! {
    /// What the crate has logged during this thread's call, if it is in one. It logs under its own
    /// locks, where running Python code could deadlock, so the warnings wait for the call to end.
    static WARNINGS: RefCell<Option<Vec<Warning>>> = const { RefCell::new(None) };
    /// What a signal's handler has raised during this thread's call.
    static SIGNALLED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Lets Ctrl-C stop the call that this thread is in. The crate's own threads never take the GIL.
fn check_signals() -> ControlFlow<()> {
    if WARNINGS.with_borrow(Option::is_some)
        && let Err(raised) = Python::attach(|py| py.check_signals())
    {
        SIGNALLED.set(Some(raised));
        return ControlFlow::Break(());
    }
    ControlFlow::Continue(())
}

struct Collector;

impl log::Log for Collector {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() <= log::Level::Warn
    }

    fn log(&self, record: &log::Record<'_>) {
        let message = record.args().to_string();
        if record.target() == "hostgather::unseen" {
            crate::exit::fail_at_exit(message.clone());
        }
        let is_fallback = record.target() == "hostgather::fallback";
        let keep = |warnings: &RefCell<Option<Vec<_>>>| {
            warnings
                .borrow_mut()
                .as_mut()
                .map(|warnings| warnings.push(Warning { message: message.clone(), is_fallback }))
        };
        if WARNINGS.try_with(keep).ok().flatten().is_none() {
            let _ = writeln!(io::stderr(), "warning: {message}");
        }
    }

    fn flush(&self) {}
}

pub fn collect_warnings() {
    if log::set_logger(&Collector).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// Runs `work`, and returns what it logged on this thread beside its outcome.
fn collecting<T>(work: impl FnOnce() -> T) -> (T, Vec<Warning>) {
    let outer = WARNINGS.replace(Some(Vec::new()));
    (work(), WARNINGS.replace(outer).unwrap_or_default())
}

fn warn_of(py: Python<'_>, warnings: Vec<Warning>) -> PyResult<()> {
    warnings.into_iter().try_for_each(|Warning { message, is_fallback }| {
        let warn = if is_fallback { "warn_of_fallback" } else { "warn" };
        match py.import("hostgather._errors") {
            Ok(errors) => errors.call_method1(warn, (message,)).map(drop),
            // The interpreter is shutting down.
            Err(_) => Ok(writeln!(io::stderr(), "warning: {message}")?),
        }
    })
}

/// Runs `work` without the GIL, and turns what it logged into warnings.
fn reporting<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let (outcome, warnings) = py.detach(|| collecting(work));
    match SIGNALLED.take().map_or_else(|| warn_of(py, warnings), Err) {
        Ok(()) => Ok(outcome),
        Err(raised) => {
            py.detach(|| drop(outcome));
            Err(raised)
        }
    }
}

/// Runs `work` without the GIL.
pub fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> hostgather::Result<T> + Send,
) -> PyResult<T> {
    reporting(py, work)?.map_err(exception)
}

/// Runs `work` without the GIL and on a thread of its own, while this one runs signal handlers.
///
/// The worker holds every lock, so a handler that calls back into the library waits its turn.
fn supervised<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> hostgather::Result<T> + Send,
) -> PyResult<T> {
    detached(py, || {
        let (outcome, warnings) = hostgather::supervise(check_signals, || Ok(collecting(work)))?;
        WARNINGS.with_borrow_mut(|own| own.get_or_insert_default().extend(warnings));
        outcome
    })
}

/// Runs long `work` without the GIL, so that Ctrl-C can stop it.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> hostgather::Result<T> + Send,
) -> PyResult<T> {
    struct Counted;

    impl Drop for Counted {
        fn drop(&mut self) {
            LONG_CALLS.fetch_sub(1, Relaxed);
        }
    }

    LONG_CALLS.fetch_add(1, Relaxed);
    let _counted = Counted;
    supervised(py, work)
}

/// Runs `work`, which touches about that many `bytes` of a table, without the GIL. Ctrl-C can stop
/// it if it is long, or may have to wait for a call that is.
pub fn sized<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> hostgather::Result<T> + Send,
) -> PyResult<T> {
    match bytes {
        LONG_CALL_BYTES.. => interruptible(py, work),
        _ if LONG_CALLS.load(Relaxed) > 0 => supervised(py, work),
        _ => detached(py, work),
    }
}

/// Resets the count in a forked child, where the other threads' calls will never end.
#[pyfunction]
pub fn forget_long_calls() {
    LONG_CALLS.store(0, Relaxed);
}

/// Runs a finaliser's `work` with the GIL, and with any pending exception set aside meanwhile. Once
/// the interpreter has gone it does nothing.
pub fn undisturbed(work: impl FnOnce(Python<'_>)) {
    Python::try_attach(|py| {
        let raised = PyErr::take(py);
        work(py);
        if let Some(raised) = raised {
            raised.restore(py);
        }
    });
}

/// Drops `value`, which may wait for a device, without the GIL.
pub fn dispose(value: impl Send) {
    undisturbed(|py| {
        if let Err(error) = reporting(py, || drop(value)) {
            error.write_unraisable(py, None);
        }
    });
}

/// A value that is [disposed](dispose) of when it is dropped.
pub struct Disposed<T: Send>(Option<T>);

impl<T: Send> Disposed<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Disposed<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("taken only on drop")
    }
}

impl<T: Send> Drop for Disposed<T> {
    fn drop(&mut self) {
        dispose(self.0.take());
    }
}
