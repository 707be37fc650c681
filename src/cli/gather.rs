//! `hostgather gather`: some rows of a table, printed or saved.

use std::fmt::Write as _;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::report::Report;
use super::source::SourceArguments;
use crate::error::invalid;
use crate::format::{Input, npy};
use crate::tensor::number::{Number, complex_part};
use crate::{Array, ArrayRef, Bounds, DType, Device, Error, GatherOptions, OpenOptions, Result};

/// Elements shown at each end of a long row, and rows at each end of a long result.
const EDGE: usize = 8;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A file, a directory of shards, or a store
    path: PathBuf,
    /// The rows: numbers, a .npy file, or a text file of numbers
    #[arg(long, allow_hyphen_values = true, value_name = "0,5,7|FILE")]
    ids: PathBuf,
    /// Where to gather: cpu, cuda[:N], opencl[:N], a loaded back end's name, or auto
    #[arg(long, default_value = "cpu")]
    device: String,
    /// What an id outside the table means: raise, zero or remainder
    #[arg(long, default_value_t)]
    bounds: Bounds,
    /// Save the rows as .npy instead of printing them
    #[arg(short, long, value_name = "OUT.npy")]
    output: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArguments,
}

pub(super) fn run(arguments: &Arguments, as_json: bool) -> Result<Report> {
    let Arguments { path, output, .. } = arguments;
    // Only now are the names of loaded back ends known.
    let device: Device = arguments.device.parse()?;
    if let Some(output) = output.as_ref().and_then(|output| output.canonicalize().ok())
        && [path, &arguments.ids].iter().any(|read| read.canonicalize().is_ok_and(|p| p == output))
    {
        return Err(invalid!("{} is an input; save the rows elsewhere", output.display()));
    }
    let ids = Array::copy_of(&read_ids(&arguments.ids)?, device)?;
    let table = arguments.source.open(path, device)?;
    let rows =
        table.gather_with(&ids, &GatherOptions::new().bounds(arguments.bounds).check(true))?;
    let rows = if device.is_cpu() { rows } else { Array::copy_of(&rows, Device::CPU)? };
    let route = table.info().mappings.first().map_or("cpu".into(), |map| map.route.to_string());

    let (dtype, shape, bytes) = (rows.dtype(), rows.shape(), rows.as_bytes()?);
    let mut text = format!("{dtype} {shape:?}, gathered on {device} by the {route} route\n");
    let mut json = json!({"dtype": dtype.name(), "shape": shape, "device": device.to_string(), "route": route});
    if let Some(output) = output {
        save(output, &npy::header(shape, dtype, 64)?, bytes)
            .map_err(|error| Error::at("write", output, error))?;
        let _ = writeln!(text, "saved as {}", output.display());
        json["output"] = output.to_string_lossy().into();
    } else if as_json {
        json["rows"] = nested(bytes, shape, dtype);
    } else {
        let row_bytes = table.layout().row_bytes().max(1);
        let row = |row: &[u8]| abridged(row, dtype.size(), " ", |item| show(item, dtype));
        text += &abridged(bytes, row_bytes, "\n", row);
    }
    Ok(Report { text, json })
}

fn read_ids(argument: &Path) -> Result<Array> {
    let is_list = |text: &&str| text.chars().all(|c| c.is_ascii_digit() || "+-, ".contains(c));
    match argument.to_str() {
        Some(list) if is_list(&list) || list.contains(',') && !argument.exists() => {
            return parse_ids(list).map_err(|reason| invalid!("--ids: {reason}"));
        }
        _ => {}
    }
    // A pipe is read as text.
    if argument.is_file() && Input::open(argument, false)?.head(6)? == npy::MAGIC {
        let table = crate::open(argument, &OpenOptions::new())?;
        let bytes = table.host()?.to_bytes();
        return Array::copy_of(ArrayRef::from(&bytes).view(0, table.layout())?, Device::CPU);
    }
    let text = fs::read(argument).map_err(|error| Error::at("read the ids in", argument, error))?;
    parse_ids(String::from_utf8_lossy(&text).trim_start_matches('\u{feff}'))
        .map_err(|reason| Error::format(argument, reason))
}

fn parse_ids(text: &str) -> Result<Array, String> {
    let mut ids = Vec::new();
    for (line, words) in (1..).zip(text.lines()) {
        for word in words.split([',', ';', ' ', '\t', '\r']).filter(|word| !word.is_empty()) {
            // numpy.savetxt writes integers as floats unless told otherwise.
            let float = word.parse().ok().filter(|id: &f64| id.fract() == 0.0 && id.abs() < 9e15);
            let id = word.parse::<i64>().ok().or(float.map(|id| id as i64));
            let word: String = word.chars().take(40).collect();
            ids.push(id.ok_or_else(|| format!("line {line}: {word:?} is not a 64-bit integer"))?);
        }
    }
    Array::copy_of(&ids, Device::CPU).map_err(|error| error.to_string())
}

/// Replaces a file whole or not at all.
fn save(path: &Path, header: &[u8], bytes: &[u8]) -> io::Result<()> {
    let write = |mut file: &File| file.write_all(header).and_then(|()| file.write_all(bytes));
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return write(&File::create(path)?);
    }
    let mut builder = tempfile::Builder::new();
    let folder = path.parent().unwrap_or(Path::new("."));
    let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    write(draft.as_file())?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

fn abridged(bytes: &[u8], size: usize, between: &str, show: impl Fn(&[u8]) -> String) -> String {
    let items = bytes.chunks(size);
    let shown: Vec<_> = match items.len() {
        count if count <= 4 * EDGE => items.map(show).collect(),
        count => (items.clone().take(EDGE).map(&show))
            .chain(["...".into()])
            .chain(items.skip(count - EDGE).map(&show))
            .collect(),
    };
    shown.join(between)
}

fn show(item: &[u8], dtype: DType) -> String {
    if let Some(part) = complex_part(dtype) {
        let (real, imaginary) = item.split_at(part.size());
        return format!("{}+{}j", show(real, part), show(imaginary, part)).replace("+-", "-");
    }
    match Number::read(dtype, item) {
        Number::Float(value) if dtype != DType::F64 => format!("{:?}", value as f32),
        number => number.to_string(),
    }
}

/// JSON has no NaN or infinity, so those are strings. A complex number is a pair.
fn nested(bytes: &[u8], shape: &[usize], dtype: DType) -> Value {
    if let Some((&count, inner)) = shape.split_first() {
        let size = bytes.len() / count.max(1);
        return (0..count).map(|at| nested(&bytes[at * size..][..size], inner, dtype)).collect();
    }
    if let Some(part) = complex_part(dtype) {
        return nested(bytes, &[2], part);
    }
    match Number::read(dtype, bytes) {
        Number::Integer(value) if dtype == DType::Bool => json!(value != 0),
        Number::Integer(value) => json!(value),
        Number::Float(value) if value.is_finite() => json!(value),
        number => json!(number.to_string()),
    }
}
