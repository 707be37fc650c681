//! The options of one gather.
#![allow(unsafe_code)]

use hostgather::{Device, GatherOptions, Stream};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::array::Array;
use crate::call::parse;
use crate::options::Given;

/// The device, the bounds rule, the type, the route, the most multiprocessors, the stream's handle
/// and whether to check. A tuple is cheaper than a dict, and this is made for every batch.
#[derive(FromPyObject)]
pub struct Request(
    PyBackedStr,
    PyBackedStr,
    Option<PyBackedStr>,
    Option<PyBackedStr>,
    Option<u32>,
    usize,
    bool,
);

impl Request {
    /// The crate's options, and the stream that the work goes on.
    pub fn build(self, ids: &Array) -> PyResult<(GatherOptions, Option<Stream>)> {
        let Self(device, bounds, dtype, route, max_sms, stream, check) = self;
        let device = parse(&device)?;
        let stream = stream_on([device, ids.device], stream);
        let options = GatherOptions::new()
            .device(device)
            .bounds(parse(&bounds)?)
            .check(check)
            .given(dtype.as_deref().map(parse).transpose()?, GatherOptions::dtype)
            .given(route.as_deref().map(parse).transpose()?, GatherOptions::route)
            .given(max_sms, GatherOptions::max_sms)
            .given(stream.as_ref(), GatherOptions::stream);
        Ok((options, stream))
    }
}

/// The caller's stream, on the first of `devices` that is not the host.
pub fn stream_on(devices: [Device; 2], handle: usize) -> Option<Stream> {
    let device = devices.into_iter().find(|device| !device.is_cpu())?;
    // SAFETY: the handle is a framework's current stream on that device, or one that the program
    // passed as such. The rules for captured gathers are in the documentation of `gather`.
    Some(unsafe { Stream::from_raw(device, handle) })
}
