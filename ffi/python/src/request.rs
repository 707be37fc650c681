//! A call's options, and what they settle: where the work goes, and in what form rows come back.
#![allow(unsafe_code)]

use std::sync::Mutex;

use hostgather::{ArrayMut, Bounds, DType, Device, GatherOptions, Route, Stream, WriteOptions};
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::argument::{Argument, Lane, Memory};
use crate::array::Array;
use crate::call::{DeviceError, parse};
use crate::framework::{Framework, Place};
use crate::lent::lock;
use crate::options::Given;
use crate::package::package;
use crate::source::Source;

/// The options of any operation. Python passes `None`, or the user's own values in the tuple
/// `(device, dtype, bounds, route, max_sms, stream, check)`.
#[derive(Default)]
pub struct CallOptions<'py> {
    device: Option<Bound<'py, PyAny>>,
    pub dtype: Option<DType>,
    bounds: Bounds,
    route: Option<Route>,
    max_sms: Option<u32>,
    stream: Option<Bound<'py, PyAny>>,
    check: bool,
}

/// One of the values in `tuple`, unless it is `None`.
#[inline]
pub fn given<'a, 'py>(
    tuple: &'a Bound<'py, PyTuple>,
    index: usize,
) -> PyResult<Option<Borrowed<'a, 'py, PyAny>>> {
    Ok(Some(tuple.get_borrowed_item(index)?).filter(|value| !value.is_none()))
}

#[inline]
pub fn parsed<T: std::str::FromStr<Err = hostgather::Error>>(
    text: &Bound<'_, PyAny>,
) -> PyResult<T> {
    parse(text.cast::<PyString>()?.to_str()?)
}

/// The type that a user's `name` stands for: text, or NumPy's or torch's object.
#[inline]
fn dtype_named(name: &Bound<'_, PyAny>) -> PyResult<DType> {
    const MOST_REMEMBERED: usize = 32;
    /// A program passes the same few objects again and again, and none of them can change.
    static SEEN: Mutex<Vec<(Py<PyAny>, DType)>> = Mutex::new(Vec::new());
    let py = name.py();
    if let Some(&(_, dtype)) = lock(py, &SEEN).iter().find(|(seen, _)| seen.is(name)) {
        return Ok(dtype);
    }
    let dtype = parsed(&package!(py, "_options", "dtype_name")?.call1((name,))?)?;
    let mut seen = lock(py, &SEEN);
    let _oldest = (seen.len() == MOST_REMEMBERED).then(|| seen.remove(0));
    seen.push((name.clone().unbind(), dtype));
    // The oldest is freed after the lock, since that can run Python code.
    drop(seen);
    Ok(dtype)
}

fn max_sms(value: &Bound<'_, PyAny>) -> PyResult<u32> {
    if value.lt(1)? {
        return Err(PyValueError::new_err("max_sms must be at least 1"));
    }
    match value.extract() {
        Err(error) if PyErr::is_instance_of::<PyOverflowError>(&error, value.py()) => Ok(u32::MAX),
        outcome => outcome,
    }
}

impl<'py> CallOptions<'py> {
    #[inline]
    pub fn read(options: Option<&Bound<'py, PyTuple>>) -> PyResult<Self> {
        let Some(all) = options else { return Ok(Self::default()) };
        Ok(Self {
            device: given(all, 0)?.map(|device| device.to_owned()),
            dtype: given(all, 1)?.map(|value| dtype_named(&value)).transpose()?,
            bounds: parsed(&*all.get_borrowed_item(2)?)?,
            route: given(all, 3)?.map(|route| parsed(&route)).transpose()?,
            max_sms: given(all, 4)?.map(|value| max_sms(&value)).transpose()?,
            stream: given(all, 5)?.map(|stream| stream.to_owned()),
            check: all.get_borrowed_item(6)?.is_truthy()?,
        })
    }

    /// The lane of a write or a step: on the rows' device, or else on the ids'.
    #[inline]
    pub fn lane_to_write(&self, ids: &Argument<'py>, rows: &Argument<'py>) -> PyResult<Lane<'py>> {
        let leader = if rows.place.device().is_cpu() { ids } else { rows };
        Lane::new(leader.place.device(), &leader.framework, self.stream.as_ref())
    }

    #[inline]
    pub fn to_write(&self, stream: Option<&Stream>) -> WriteOptions {
        WriteOptions::new()
            .bounds(self.bounds)
            .check(self.check)
            .given(self.route, WriteOptions::route)
            .given(stream, WriteOptions::stream)
    }
}

/// The framework and the place of rows that have no `out`. `home` is for NumPy's ids and Python's.
#[inline]
fn destination<'py>(
    home: &Bound<'py, Framework>,
    (origin, ids_place): (&Bound<'py, Framework>, &Place<'py>),
    device: Option<&Bound<'py, PyAny>>,
) -> PyResult<(Bound<'py, Framework>, Place<'py>)> {
    let (py, numpy) = (home.py(), Framework::numpy(home.py())?);
    let usual = if origin.is(numpy) { home } else { origin };
    let Some(device) = device else { return Ok((usual.clone(), ids_place.clone())) };
    let place = place_of(device)?;
    let is_torchs = || device.get_type().module().is_ok_and(|module| module == "torch");
    let framework = match &place {
        Place::TorchOnly(_) => Framework::torch(py)?,
        _ if place.is_host() && usual.getattr("name")?.eq("dlpack")? => home.clone(),
        _ if !place.is_host() && usual.is(numpy) && is_torchs() => Framework::torch(py)?,
        _ => usual.clone(),
    };
    Ok((framework, place))
}

/// Where a call's rows would go, for ids of `origin` that are on `ids_device`.
#[pyfunction(name = "destination")]
pub fn destination_of<'py>(
    home: &Bound<'py, Framework>,
    origin: &Bound<'py, Framework>,
    ids_device: Bound<'py, PyAny>,
    device: Option<&Bound<'py, PyAny>>,
) -> PyResult<(Bound<'py, Framework>, Bound<'py, PyAny>)> {
    let (framework, place) = destination(home, (origin, &Place::named(ids_device)?), device)?;
    Ok((framework, place.name(home.py())))
}

fn place_of<'py>(device: &Bound<'py, PyAny>) -> PyResult<Place<'py>> {
    Place::named(package!(device.py(), "_devices", "name_of")?.call1((device,))?)
}

fn check_place_of_output<'py>(out: &Argument<'py>, wanted: &Bound<'py, PyAny>) -> PyResult<()> {
    let (found, wanted) = (&out.place, place_of(wanted)?);
    if matches!((found, &wanted), (Place::Device(a), Place::Device(b)) if a == b) {
        return Ok(());
    }
    let [found, wanted] = [found, &wanted].map(|place| place.name(out.object.py()).to_string());
    // A device of torch's may be named without its index.
    match found == wanted || found.split(':').next() == Some(&wanted) {
        true => Ok(()),
        false => Err(PyValueError::new_err(format!(
            "out is on {found}, but the rows are wanted on {wanted}"
        ))),
    }
}

/// A call that gives rows, settled.
pub struct Reading<'py> {
    pub lane: Lane<'py>,
    /// The framework of the rows.
    framework: Bound<'py, Framework>,
    place: Place<'py>,
    options: CallOptions<'py>,
}

/// Where one table's rows are put.
pub struct Output<'py> {
    /// The framework's array, unless the library is to allocate the rows.
    object: Option<Bound<'py, PyAny>>,
    /// `None` if the library allocates the rows, or torch has to copy them into `object`.
    pub memory: Option<Memory<'py>>,
}

impl Output<'_> {
    /// # Safety
    /// As for [`Memory::as_input`].
    #[inline]
    pub unsafe fn as_output(&self) -> PyResult<Option<ArrayMut<'_>>> {
        // SAFETY: it is one of a lane's outputs, and the caller has the other duty.
        self.memory.as_ref().map(|memory| unsafe { memory.as_output() }).transpose()
    }
}

impl<'py> Reading<'py> {
    #[inline]
    pub fn settle(
        home: &Bound<'py, Framework>,
        ids: &Argument<'py>,
        out: Option<&Argument<'py>>,
        options: CallOptions<'py>,
    ) -> PyResult<Self> {
        let (device, stream) = (options.device.as_ref(), options.stream.as_ref());
        let (framework, place) = match out {
            Some(out) => {
                device.map_or(Ok(()), |wanted| check_place_of_output(out, wanted))?;
                (out.framework.clone(), out.place.clone())
            }
            None => destination(home, (&ids.framework, &ids.place), device)?,
        };
        let lane = match &place {
            Place::TorchOnly(name) => {
                check_staging(name, options.route)?;
                Lane::new(Device::CPU, &framework, None)
            }
            _ if place.is_host() => Lane::new(ids.place.device(), &ids.framework, stream),
            Place::Device(device) => Lane::new(*device, &framework, stream),
        };
        Ok(Self { lane: lane?, framework, place, options })
    }

    /// The crate's options, and the stream that the work goes on.
    #[inline]
    pub fn options(&self, ids: &Memory<'py>) -> (GatherOptions, Option<Stream>) {
        let CallOptions { dtype, bounds, route, max_sms, check, .. } = self.options;
        let stream = self.lane.stream(self.place.device(), ids.device);
        let options = GatherOptions::new()
            .device(self.place.device())
            .bounds(bounds)
            .check(check)
            .given(dtype, GatherOptions::dtype)
            .given(route.filter(|_| matches!(self.place, Place::Device(_))), GatherOptions::route)
            .given(max_sms, GatherOptions::max_sms)
            .given(stream.as_ref(), GatherOptions::stream);
        (options, stream)
    }

    /// The device that the library puts the rows on.
    pub fn device(&self) -> Device {
        self.place.device()
    }

    /// The type that the caller wants the rows in, if any.
    #[inline]
    pub fn dtype(&self) -> Option<DType> {
        self.options.dtype
    }

    /// The caller's `out`, or else a new array of the shape and the type that `layout` gives.
    ///
    /// On the host the library allocates, since its pool spares a large result its page faults.
    #[inline]
    pub fn output<Shape: AsRef<[usize]>>(
        &self,
        out: Option<Argument<'py>>,
        layout: impl FnOnce() -> PyResult<(Shape, DType)>,
    ) -> PyResult<Output<'py>> {
        let device = self.place.device();
        if let Some(out) = out {
            out.framework.get().count_write(&out.object)?;
            let object = Some(out.object.clone());
            let is_filled_directly = matches!(self.place, Place::Device(_));
            let memory = is_filled_directly.then(|| self.lane.output(out)).transpose()?;
            return Ok(Output { object, memory });
        }
        if device.is_cpu() {
            return Ok(Output { object: None, memory: None });
        }
        let (shape, dtype) = layout()?;
        let object = Framework::empty(&self.framework, shape.as_ref(), dtype, device)?;
        let memory = object.as_ref().map(|new| self.lane.new_output(&self.framework, new));
        Ok(Output { memory: memory.transpose()?, object })
    }

    /// The call's result. `made` has the rows if `output` had no memory for them.
    #[inline]
    pub fn deliver(
        &self,
        source: &Bound<'py, Source>,
        output: Output<'py>,
        made: Option<hostgather::Array>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match (made, &self.place) {
            (None, _) => Ok(output.object.expect("its memory was filled")),
            (Some(rows), Place::Device(_)) => Framework::give(&self.framework, rows),
            (Some(rows), Place::TorchOnly(device)) => {
                let is_fallback = self.options.route != Some(Route::Staged);
                let arguments = (source, Array::from(rows), device, output.object, is_fallback);
                package!(source.py(), "_arguments", "send_through_torch")?.call1(arguments)
            }
        }
    }
}

fn check_staging(device: &Bound<'_, PyAny>, route: Option<Route>) -> PyResult<()> {
    match route {
        None | Some(Route::Staged | Route::Split) => Ok(()),
        Some(Route::Direct) => Err(DeviceError::new_err(format!(
            "{device} cannot read the table in place: there is no kernel for it"
        ))),
        Some(route) => {
            Err(PyValueError::new_err(format!("the route '{route}' cannot put rows on {device}")))
        }
    }
}
