//! Asks a CUDA driver what its documentation leaves open, and prints what it observes.
//!
//! `gpu-probe` runs every probe, each in a child process; `gpu-probe NAME` runs one in place.

mod allocations;
mod driver;
mod host;
mod pins;
mod rates;
mod reads;
mod waits;

use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use driver::Gpu;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Probe {
    name: &'static str,
    question: &'static str,
    run: fn(&Gpu) -> Result,
}

const fn probe(name: &'static str, question: &'static str, run: fn(&Gpu) -> Result) -> Probe {
    Probe { name, question, run }
}

const PROBES: &[Probe] = &[
    probe("device", "What is this platform?", pins::device),
    probe("mappings", "Which mappings pin, with and without READ_ONLY?", pins::mappings),
    probe("ranges", "How are neighbouring, overlapping and foreign pins treated?", pins::ranges),
    probe("unregister", "Does unregistering wait for kernels?", waits::unregister),
    probe(
        "chunks",
        "Can kernels and copies cross from one registration to the next?",
        reads::chunks,
    ),
    probe("fork", "What does a fork do to registered memory?", reads::fork),
    probe(
        "coherence",
        "Does ld.global.nc see a host write made between launches?",
        reads::coherence,
    ),
    probe("free", "Does freeing a page of pinned memory drain the device?", waits::free),
    probe("context-event", "Does cuCtxRecordEvent return at once?", waits::context_event),
    probe("allocators", "Does the way a table is pinned change random reads?", rates::allocators),
    probe("order", "Do sorted ids or larger pages make a gather faster?", rates::order),
    probe(
        "stride",
        "How much memory does one entry of the translation cache cover?",
        rates::stride,
    ),
];

const HOST_REGISTER_SUPPORTED: u32 = 99;
const TIME_LIMIT: Duration = Duration::from_secs(30);

fn run_in_child(probe: &Probe) -> Result<ExitStatus> {
    let mut child = Command::new(std::env::current_exe()?).arg(probe.name).spawn()?;
    let start = Instant::now();
    while start.elapsed() < TIME_LIMIT {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // No wait: a process stuck in the driver may never end.
    child.kill()?;
    Err(format!("still running after {TIME_LIMIT:?}").into())
}

fn run_all() -> Result {
    let mut broken = Vec::new();
    for (index, probe) in PROBES.iter().enumerate() {
        println!("== {}: {}", probe.name, probe.question);
        match run_in_child(probe) {
            Ok(status) if status.success() => {}
            _ if index == 0 => return Err("the driver cannot be used".into()),
            outcome => {
                let why =
                    outcome.map_or_else(|error| error.to_string(), |status| status.to_string());
                println!("the probe broke ({why})");
                broken.push(probe.name);
            }
        }
        println!();
    }
    if broken.is_empty() {
        Ok(())
    } else {
        Err(format!("these probes broke: {}", broken.join(", ")).into())
    }
}

fn run_one(name: &str) -> Result {
    let Some(probe) = PROBES.iter().find(|probe| probe.name == name) else {
        let names: Vec<_> = PROBES.iter().map(|probe| probe.name).collect();
        return Err(format!("usage: gpu-probe [{}]", names.join("|")).into());
    };
    // Some probes expect a crash, and a core dump of gigabytes would take minutes.
    let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core) };
    let gpu = Gpu::open()?;
    if name != PROBES[0].name && gpu.attribute(HOST_REGISTER_SUPPORTED)? == 0 {
        println!("this device cannot register host memory");
        return Ok(());
    }
    (probe.run)(&gpu)
}

fn main() -> ExitCode {
    match std::env::args().nth(1).map_or_else(run_all, |name| run_one(&name)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpu-probe: {error}");
            ExitCode::FAILURE
        }
    }
}
