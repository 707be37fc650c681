//! OpenCL, and back ends from outside. Run by `tests/suites/backends`, which sets up PoCL.

mod command;
mod loadable;
mod opencl;
mod rust;
mod support;
