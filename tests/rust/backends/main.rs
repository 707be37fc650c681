//! OpenCL, and back ends from outside. Run by `tests/suites/backends`, which sets up PoCL.

mod command;
mod loadable;
mod opencl;
mod opencl_limits;
mod rust;
mod support;
