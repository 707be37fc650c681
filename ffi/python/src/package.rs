//! What the native entry asks of the Python package around it. Only unusual arguments need it.

/// An attribute of one of the package's modules, looked up once.
macro_rules! package {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, concat!("hostgather.", $module), $name)
    }};
}
pub(crate) use package;
