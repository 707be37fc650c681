//! Every operation on tables, from the user's arguments to the user's result.
//!
//! ```text
//! Argument --settle--> Lane --borrow--> Memory --Loans::lend--> the crate --deliver--> result
//! ```
//!
//! Plain arrays take these steps with no Python code between. Any other asks its adapter for the
//! step that it needs, and goes on the same way.
#![allow(unsafe_code)]

use hostgather::binding::{Shape, Strided};
use hostgather::{ArrayRef, DType, Device, Error, GatherOptions, UnifiedTensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::{Argument, Lane, Memory};
use crate::bags::Bags;
use crate::call::{self, exception};
use crate::framework::Framework;
use crate::request::{CallOptions, Reading};
use crate::source::{Open, Source};
use crate::table::Table;

/// The shape and the type of the rows that `ids` name.
#[inline]
fn rows_layout(tensor: &UnifiedTensor, ids: &Strided, dtype: Option<DType>) -> (Shape, DType) {
    let mut shape = Shape::from_slice(&ids.shape);
    shape.extend_from_slice(tensor.layout().row_shape());
    (shape, dtype.unwrap_or(tensor.dtype()))
}

/// `feats[key]` if the key is plain ids, which every framework reads in the same way.
#[inline]
pub fn index<'py>(
    source: &Bound<'py, Source>,
    key: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let are_ids =
        |key: &Strided| matches!(key.dtype, DType::I64 | DType::I32) && !key.shape.is_empty();
    let ids = Argument::peek(key, false).filter(|key| key.elements.as_ref().is_some_and(are_ids));
    let Some(ids) = ids else { return Ok(None) };
    let reading = Reading::settle(Source::home(source)?, &ids, None, CallOptions::default())?;
    let (ids, open) = (reading.lane.input(ids)?, Source::open(source, reading.lane.device)?);
    // Frameworks differ over the ids that a table with no elements allows.
    if open.tensor.shape().contains(&0) {
        return Ok(None);
    }
    read_rows(source, &open, &reading, &ids, None).map(Some)
}

#[inline]
pub fn gather<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
    options: Option<&Bound<'py, PyTuple>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (ids, out) = (Argument::integers(ids)?, out.map(Argument::output).transpose()?);
    let reading =
        Reading::settle(Source::home(source)?, &ids, out.as_ref(), CallOptions::read(options)?)?;
    let (ids, open) = (reading.lane.input(ids)?, Source::open(source, reading.lane.device)?);
    read_rows(source, &open, &reading, &ids, out)
}

fn read_rows<'py>(
    source: &Bound<'py, Source>,
    Open { table, tensor }: &Open<'py>,
    reading: &Reading<'py>,
    ids: &Memory<'py>,
    out: Option<Argument<'py>>,
) -> PyResult<Bound<'py, PyAny>> {
    let output = reading.output(out, || Ok(rows_layout(tensor, ids, reading.dtype())))?;
    // SAFETY: `read` is given them both to lend.
    let arrays = || unsafe { Ok((ids.as_input()?, output.as_output()?)) };
    let lent = [ids].into_iter().chain(&output.memory);
    let made = read(table, reading, ids, lent, arrays, |(ids, out), options| match out {
        Some(out) => tensor.gather_into(ids, out, options).map(|()| None),
        None => tensor.gather_with(ids, options).map(Some),
    })?;
    reading.deliver(source, output, made)
}

/// Runs `work` on the `arrays`, whose memory is `lent`. A read that is brief and has nothing to wait
/// for keeps the GIL, since getting it back could take far longer.
#[inline]
fn read<'a, 'py: 'a, Arrays: Send, T: Send>(
    table: &Bound<'py, Table>,
    reading: &Reading<'py>,
    ids: &Memory<'py>,
    lent: impl IntoIterator<Item = &'a Memory<'py>>,
    arrays: impl Fn() -> PyResult<Arrays>,
    work: impl Fn(Arrays, &GatherOptions) -> hostgather::Result<T> + Sync,
) -> PyResult<T> {
    let (py, table) = (table.py(), table.get());
    if table.is_brief(ids.count()) && reading.lane.device.is_cpu() {
        match work(arrays()?, &reading.options(ids).0.without_waiting()) {
            Err(Error::WouldWait) => {}
            outcome => return outcome.map_err(exception),
        }
    }
    let (arrays, (options, stream)) = (arrays()?, reading.options(ids));
    table.loans.lend(py, stream, lent, table.cost(ids.count()), || work(arrays, &options))
}

/// Calls `work` with the ids and the options of a gather, and returns also the device of its rows.
pub fn with_ids<'py, T: Send>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    options: &Bound<'py, PyTuple>,
    work: impl FnOnce(&UnifiedTensor, ArrayRef<'_>, &GatherOptions) -> hostgather::Result<T> + Send,
) -> PyResult<(Device, T)> {
    let (py, ids) = (source.py(), Argument::integers(ids)?);
    let reading =
        Reading::settle(Framework::numpy(py)?, &ids, None, CallOptions::read(Some(options))?)?;
    let ids = reading.lane.input(ids)?;
    let Open { table, tensor } = Source::open(source, reading.lane.device)?;
    // SAFETY: they are lent below.
    let (input, (options, stream)) = (unsafe { ids.as_input() }?, reading.options(&ids));
    let outcome =
        table.get().loans.lend(py, stream, [&ids], 0, || work(&tensor, input, &options))?;
    Ok((reading.device(), outcome))
}

/// The same rows of several tables.
#[pyfunction]
#[pyo3(signature = (sources, home, ids, options = None, /))]
pub fn gather_each<'py>(
    sources: Vec<Bound<'py, Source>>,
    home: &Bound<'py, Framework>,
    ids: &Bound<'py, PyAny>,
    options: Option<&Bound<'py, PyTuple>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let ids = Argument::integers(ids)?;
    let reading = Reading::settle(home, &ids, None, CallOptions::read(options)?)?;
    let ids = reading.lane.input(ids)?;
    let open = sources.iter().map(|source| Source::open(source, reading.lane.device));
    let open = open.collect::<PyResult<Vec<_>>>()?;
    let Some(first) = open.first() else { return Ok(Vec::new()) };
    let tensors: Vec<&UnifiedTensor> = open.iter().map(|open| &*open.tensor).collect();
    let output_of =
        |tensor| reading.output(None, || Ok(rows_layout(tensor, &ids, reading.dtype())));
    let outputs = tensors.iter().copied().map(output_of).collect::<PyResult<Vec<_>>>()?;

    let (options, stream) = reading.options(&ids);
    let memories = || outputs.iter().flat_map(|output| &output.memory);
    // SAFETY: they are all lent below.
    let (input, mut outs) = unsafe {
        (ids.as_input()?, memories().map(|out| out.as_output()).collect::<PyResult<Vec<_>>>()?)
    };
    let gather = || match outs.is_empty() {
        true => UnifiedTensor::gather_each(&tensors, &input, &options),
        false => UnifiedTensor::gather_each_into(&tensors, &input, &mut outs, &options)
            .map(|()| Vec::new()),
    };
    let costs = open.iter().map(|open| open.table.get().cost(ids.count()));
    let (lent, cost) = ([&ids].into_iter().chain(memories()), costs.fold(0, usize::saturating_add));
    let mut made = first.table.get().loans.lend(home.py(), stream, lent, cost, gather)?.into_iter();
    drop(outs);
    let deliver = |(source, output)| reading.deliver(source, output, made.next());
    sources.iter().zip(outputs).map(deliver).collect()
}

#[inline]
pub fn gather_pooled<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    pooling: &Bound<'py, PyTuple>,
    out: Option<&Bound<'py, PyAny>>,
    options: Option<&Bound<'py, PyTuple>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (ids, out) = (Argument::integers(ids)?, out.map(Argument::output).transpose()?);
    let reading =
        Reading::settle(Source::home(source)?, &ids, out.as_ref(), CallOptions::read(options)?)?;
    let bags = Bags::read(&reading.lane, ids, pooling)?;
    if bags.mode.is_none() {
        return Err(PyTypeError::new_err("mode must be \"sum\", \"mean\" or \"max\", not None"));
    }
    let Open { table, tensor } = Source::open(source, reading.lane.device)?;
    let output = reading.output(out, || {
        // SAFETY: no work is queued.
        let (bags, (options, _)) = (unsafe { bags.as_input() }?, reading.options(&bags.ids));
        let layout = tensor.pooled_layout(&bags, &options).map_err(exception)?;
        Ok((Shape::from_slice(layout.shape()), layout.dtype()))
    })?;
    // SAFETY: `read` is given them all to lend.
    let arrays = || unsafe { Ok((bags.as_input()?, output.as_output()?)) };
    let lent = bags.arrays().chain(&output.memory);
    let made = read(&table, &reading, &bags.ids, lent, arrays, |(bags, out), options| match out {
        Some(out) => tensor.gather_pooled_into(&bags, out, options).map(|()| None),
        None => tensor.gather_pooled(&bags, options).map(Some),
    })?;
    reading.deliver(source, output, made)
}

/// Sets rows. If `rows` is no array of the table's type and of a shape that fits,
/// `convert(source, shape of the ids, rows)` makes one.
pub fn write<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    value: &Bound<'py, PyAny>,
    convert: &Bound<'py, PyAny>,
) -> PyResult<()> {
    let (py, options) = (source.py(), CallOptions::default());
    let (ids, rows) = (Argument::integers(ids)?, Argument::rows(value)?);
    let lane = options.lane_to_write(&ids, &rows)?;
    let (ids, open) = (lane.input(ids)?, Source::open(source, lane.device)?);
    let is_array = !rows.framework.is(Framework::numpy(py)?)
        || value.is_instance_of::<numpy::PyUntypedArray>();
    let (shape, dtype) = rows_layout(&open.tensor, &ids, None);
    let fits = |rows: &Memory<'_>| {
        rows.dtype == dtype && (rows.shape == shape || rows.shape[..] == shape[ids.shape.len()..])
    };
    let rows = match is_array.then(|| lane.input(rows)).transpose()?.filter(fits) {
        Some(rows) => rows,
        None => Memory::Borrowed(
            convert.call1((source, PyTuple::new(py, &ids.shape)?, value))?.cast_into()?,
        ),
    };
    update(source, &open, (&lane, &options), [&ids, &rows], false)
}

pub fn index_add<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    rows: &Bound<'py, PyAny>,
    options: Option<&Bound<'py, PyTuple>>,
) -> PyResult<()> {
    let (ids, rows, options) =
        (Argument::integers(ids)?, Argument::rows(rows)?, CallOptions::read(options)?);
    let lane = options.lane_to_write(&ids, &rows)?;
    let (ids, rows) = (lane.input(ids)?, lane.input(rows)?);
    update(source, &Source::open(source, lane.device)?, (&lane, &options), [&ids, &rows], true)
}

fn update<'py>(
    source: &Bound<'py, Source>,
    Open { table, tensor }: &Open<'py>,
    (lane, options): (&Lane<'py>, &CallOptions<'py>),
    [ids, rows]: [&Memory<'py>; 2],
    adds: bool,
) -> PyResult<()> {
    let table = table.get();
    if !table.writable {
        return Err(exception(Error::ReadOnly));
    }
    let stream = lane.stream(rows.device, ids.device);
    let options = options.to_write(stream.as_ref());
    // SAFETY: both are lent below.
    let (input, values) = unsafe { (ids.as_input()?, rows.as_input()?) };
    table.loans.lend(source.py(), stream, [ids, rows], table.cost(ids.count()), || match adds {
        true => tensor.index_add_with(input, values, &options),
        false => tensor.write_with(input, values, &options),
    })?;
    finish_write(source, tensor, rows.device)
}

/// Waits for a write that `device` has queued if the program can read the table's memory without
/// asking the library, which would have waited.
pub fn finish_write(
    source: &Bound<'_, Source>,
    tensor: &UnifiedTensor,
    device: Device,
) -> PyResult<()> {
    let py = source.py();
    match !device.is_cpu() && source.call_method0(intern!(py, "is_exposed"))?.is_truthy()? {
        true => call::detached(py, || tensor.wait_until_readable()),
        false => Ok(()),
    }
}
