//! `hostgather bench`: every route on this machine, beside the rate of a plain copy.

mod measure;
mod workload;

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use self::measure::Measurement;
use self::workload::Workload;
use super::report::{Report, size};
use super::source::SourceArguments;
use crate::backend::registry;
use crate::error::invalid;
use crate::os::limits::MemoryLimits;
use crate::os::threads;
use crate::{DType, Device, Layout, Result, UnifiedTensor};

/// Narrow and odd rows, and those of products, papers100M, MAG240M, Reddit, IGB and Cora.
const SWEPT_WIDTHS: [usize; 10] = [4, 47, 64, 188, 400, 512, 1536, 2408, 4096, 5732];

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A table to measure [default: one of random bytes]
    path: Option<PathBuf>,
    /// Where rows go, besides the host
    #[arg(long, default_value = "auto")]
    device: String,
    /// Also try many kernel plans and, on a made table, ten row widths
    #[arg(long)]
    sweep: bool,
    /// Random ids in a batch; fewer where their rows would exceed 256 MiB
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    batch: u32,
    /// The size of the made table [default: 1024, or a quarter of the free memory if less]
    #[arg(long, conflicts_with = "path", value_parser = clap::value_parser!(u32).range(1..), value_name = "MIB")]
    table_mib: Option<u32>,
    /// The width of the made table's rows [default: 512]
    #[arg(long, conflicts_with = "path", value_parser = clap::value_parser!(u32).range(1..), value_name = "BYTES")]
    row_bytes: Option<u32>,
    #[command(flatten)]
    source: SourceArguments,
}

pub(super) fn run(arguments: &Arguments) -> Result<Report> {
    let device: Device = arguments.device.parse()?;
    let (host, accelerator) = (registry::describe(Device::CPU)?, registry::describe(device)?);
    let mut text = format!("cpu: {}, {} thread(s)\n", host.name, threads::count());
    let _ = match device.is_cpu() {
        true => writeln!(
            text,
            "No GPU is in use; `hostgather doctor` lists them, or says why there is none."
        ),
        false => writeln!(text, "{device}: {}", accelerator.name),
    };
    if cfg!(debug_assertions) {
        text += "This build is not optimised: use --release.\n";
    }

    let mut workloads = Vec::new();
    for table in tables(arguments, device)? {
        let workload = Workload::new(&table, arguments.batch as usize)?;
        let measurements = measure::all_routes(&workload, device, arguments.sweep)?;
        describe(&mut text, &workload, &measurements);
        workloads.push(to_json(&workload, &measurements));
    }
    text += "\nEvery route gave the right rows. Times are medians, and include the wait for the device.";
    let json = json!({
        "cpu": host.name,
        "threads": threads::count(),
        "device": device.to_string(),
        "device_name": accelerator.name,
        "workloads": workloads,
    });
    Ok(Report { text, json })
}

fn tables(arguments: &Arguments, device: Device) -> Result<Vec<UnifiedTensor>> {
    if let Some(path) = &arguments.path {
        return Ok(vec![arguments.source.open(path, device)?]);
    }
    let default_bytes = || (MemoryLimits::now().available / 4).min(1 << 30);
    let bytes = arguments.table_mib.map_or_else(default_bytes, |mib| (mib as usize) << 20);
    let widths = match (arguments.row_bytes, arguments.sweep) {
        (None, true) => SWEPT_WIDTHS.to_vec(),
        (width, _) => vec![width.unwrap_or(512) as usize],
    };
    if widths.iter().any(|&width| width > bytes) {
        return Err(invalid!("a table of {} has no room for a row", size(bytes)));
    }
    let storage = workload::random_bytes(bytes)?;
    let view = |width| storage.view(0, Layout::new(&[bytes / width, width], DType::U8)?);
    widths.into_iter().map(|width| UnifiedTensor::new(view(width)?, device)).collect()
}

fn describe(text: &mut String, workload: &Workload<'_>, measurements: &[Measurement]) {
    let (layout, info) = (workload.table.layout(), workload.table.info());
    let huge_pages = info
        .huge_page_bytes
        .map_or(String::new(), |bytes| format!(", {} on huge pages", size(bytes)));
    let _ = writeln!(
        text,
        "\n{} rows of {} B ({} {}{huge_pages}); {} random ids a batch",
        layout.rows(),
        layout.row_bytes(),
        size(layout.nbytes()),
        info.backing,
        workload.batch_ids(),
    );
    let _ = writeln!(
        text,
        "  {:<38}{:>8}{:>12}{:>12}{:>12}",
        "", "GB/s", "of ceiling", "batch", "one id"
    );
    for measurement in measurements {
        let one_id = measurement
            .one_id_seconds
            .map_or(String::new(), |seconds| format!("{:.2} us", seconds * 1e6));
        let _ = writeln!(
            text,
            "  {:<38}{:>8.2}{:>11.0}%{:>9.3} ms{one_id:>12}",
            measurement.label(),
            workload.batch_bytes() as f64 / measurement.seconds / 1e9,
            100.0 * measurement.ceiling_seconds / measurement.seconds,
            measurement.seconds * 1e3,
        );
    }
}

fn to_json(workload: &Workload<'_>, measurements: &[Measurement]) -> Value {
    let results = measurements.iter().map(|measurement| {
        json!({
            "route": measurement.name,
            "ids_on": measurement.ids_on.map(|device| device.to_string()),
            "plan": measurement.plan.map(|plan| plan.to_string()),
            "batch_seconds": measurement.seconds,
            "bytes_per_second": workload.batch_bytes() as f64 / measurement.seconds,
            "share_of_ceiling": measurement.ceiling_seconds / measurement.seconds,
            "one_id_seconds": measurement.one_id_seconds,
        })
    });
    json!({
        "rows": workload.table.len(),
        "row_bytes": workload.table.layout().row_bytes(),
        "batch": workload.batch_ids(),
        "results": results.collect::<Vec<_>>(),
    })
}
