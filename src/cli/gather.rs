//! `hostgather gather`: some rows of a table, printed or saved.

use std::fmt::Write as _;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::ids;
use super::report::Report;
use super::source::SourceArguments;
use crate::error::{invalid, shown};
use crate::format::npy;
use crate::os::permissions::FileMode;
use crate::tensor::number::{Number, complex_part};
use crate::{Array, Bounds, DType, Device, Error, GatherOptions, Result};

/// Elements shown at each end of a long row, and rows at each end of a long result.
const EDGE: usize = 8;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A file, a directory of shards, or a store
    path: PathBuf,
    /// The rows: numbers, a .npy file, or a text file of numbers
    #[arg(long, allow_hyphen_values = true, value_name = "0,5,7|FILE")]
    #[arg(required_unless_present = "raw_ids", conflicts_with = "raw_ids")]
    ids: Option<PathBuf>,
    /// The rows by their raw ids, in a table that has them; a file of text ids has one on each line
    #[arg(long, allow_hyphen_values = true, value_name = "A,B,C|FILE")]
    raw_ids: Option<PathBuf>,
    /// Where to gather: cpu, cuda[:N], opencl[:N], a loaded back end's name, or auto
    #[arg(long, default_value = "cpu")]
    device: String,
    /// What an id outside the table, or an unknown raw id, means: raise, zero or remainder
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
    let named = arguments.ids.as_ref().or(arguments.raw_ids.as_ref()).expect("one is required");
    // Only now are the names of loaded back ends known.
    let device: Device = arguments.device.parse()?;
    if let Some(output) = output.as_ref().and_then(|output| output.canonicalize().ok())
        && [path, named].iter().any(|read| read.canonicalize().is_ok_and(|p| p == output))
    {
        return Err(invalid!("{} is an input; save the rows elsewhere", shown(&output)));
    }
    let ids = arguments.ids.as_deref().map(|ids| Array::copy_of(&ids::rows(ids)?, device));
    let (ids, table) = (ids.transpose()?, arguments.source.open(path, device)?);
    let options = GatherOptions::new().device(device).bounds(arguments.bounds).check(true);
    let rows = match &ids {
        Some(ids) => table.gather_with(ids, &options),
        None => table.lookup_with(ids::raw(named, table.id_map())?.as_raw(), &options),
    }?;
    let rows = if device.is_cpu() { rows } else { Array::copy_of(&rows, Device::CPU)? };
    let route = table.info().mappings.first().map_or("cpu".into(), |map| map.route.to_string());

    let (dtype, shape, bytes) = (rows.dtype(), rows.shape(), rows.as_bytes()?);
    let mut text = format!("{dtype} {shape:?}, gathered on {device} by the {route} route\n");
    let mut json = json!({"dtype": dtype.name(), "shape": shape, "device": device.to_string(), "route": route});
    if let Some(output) = output {
        save(output, &npy::header(shape, dtype, 64)?, bytes)
            .map_err(|error| Error::at("write", output, error))?;
        let _ = writeln!(text, "saved as {}", shown(output));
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

/// Replaces a file whole or not at all.
fn save(path: &Path, header: &[u8], bytes: &[u8]) -> io::Result<()> {
    let write = |mut file: &File| file.write_all(header).and_then(|()| file.write_all(bytes));
    let existing = fs::symlink_metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return write(&File::create(path)?);
    }
    let mut builder = tempfile::Builder::new();
    let folder = path.parent().unwrap_or(Path::new("."));
    let first_mode = Permissions::from_mode(if existing.is_some() { 0o600 } else { 0o666 });
    let draft = builder.permissions(first_mode).tempfile_in(folder)?;
    existing.inspect(|existing| FileMode::of(existing).apply(draft.as_file()));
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
