//! What kernels see of registered memory, and how fast.

use std::io::Error;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::Result;
use crate::driver::Gpu;
use crate::host::{self, MIB, Mapping};

type Maker = fn(usize) -> std::io::Result<Mapping>;

pub fn chunks(gpu: &Gpu) -> Result {
    const CHUNK: usize = 2 * MIB;
    const REACH: usize = 4096;
    let memory = Mapping::private(3 * CHUNK)?;
    let (first, second) = (gpu.pin(memory.start, CHUNK)?, gpu.pin(memory.start + CHUNK, CHUNK)?);
    println!("the device address is the host's: {}", first == memory.start as u64);
    let adjoin = second == first + CHUNK as u64;
    println!("the chunks adjoin on the device: {adjoin}");
    for (what, cut) in [
        ("inside a chunk", CHUNK / 2),
        ("across two chunks", CHUNK),
        ("from a chunk into pageable memory", 2 * CHUNK),
    ] {
        let [plain, asynchronous] = gpu.try_copies(&memory, cut - REACH, 2 * REACH)?;
        println!("a copy {what}: {plain}; asynchronous: {asynchronous}");
    }
    if adjoin {
        // Off a warp's boundary, so that one instruction reads from both chunks.
        let offset = CHUNK - REACH - 48;
        match gpu.reads_back(first + offset as u64, 2 * REACH, offset as u64 / 8) {
            Ok(right) => println!("a kernel reads rightly across the cut: {right}"),
            Err(error) => println!("a kernel reading across the cut: {error}"),
        }
    }
    Ok(())
}

pub fn fork(gpu: &Gpu) -> Result {
    let len = gpu.scale(host::affordable(1024 * MIB), 4 * MIB);
    let kinds: [(&str, Maker, bool); _] = [
        ("private, not registered", Mapping::private, false),
        ("private, registered", Mapping::private, true),
        ("shared, registered", Mapping::shared, true),
    ];
    for (kind, make, registered) in kinds {
        let memory = make(len)?;
        let pinned = registered.then(|| gpu.pin(memory.start, len)).transpose()?;
        println!("{} MiB, {kind}:", len / MIB);
        if let Some(flags) = memory.smaps_field(std::process::id(), "VmFlags") {
            println!("  marked MADV_DONTFORK: {}", flags.split(' ').any(|flag| flag == "dc"));
        }
        let start = Instant::now();
        let child = Child::fork(&memory)?;
        println!("  fork: {}", gpu.took(start.elapsed()));
        println!(
            "  copied for the child: {}",
            memory.smaps_total(child.pid as u32, &["Private_Clean", "Private_Dirty"])
        );
        if let Some(pinned) = pinned {
            // The child checks the last word, which this leaves alone.
            // SAFETY: the first two words are mapped and writable, and no kernel is running.
            unsafe { (memory.start as *mut [u64; 2]).write_volatile([7, 8]) };
            println!(
                "  a kernel sees the parent's later write: {}",
                gpu.reads_back(pinned, 16, 7)?
            );
            gpu.unpin(memory.start)?;
        }
        match child.finish()? {
            status if status.success() => println!("  the child can read it"),
            status => println!("  the child cannot read it ({status})"),
        }
    }
    Ok(())
}

/// A forked process that waits to be released, then checks the last word of a mapping.
struct Child {
    pid: libc::pid_t,
    hold: std::io::PipeWriter,
}

impl Child {
    fn fork(memory: &Mapping) -> Result<Self> {
        let (released, hold) = std::io::pipe()?;
        // SAFETY: the child makes only async-signal-safe calls and never returns. If it has not
        // inherited the mapping it dies of the read, which is the finding.
        unsafe {
            match libc::fork() {
                -1 => Err(Error::last_os_error().into()),
                0 => {
                    libc::close(hold.as_raw_fd());
                    libc::read(released.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
                    let last = memory.len / 8 - 1;
                    let word = (memory.start as *const u64).add(last).read_volatile();
                    libc::_exit((word != last as u64).into())
                }
                pid => Ok(Self { pid, hold }),
            }
        }
    }

    fn finish(self) -> Result<ExitStatus> {
        drop(self.hold);
        let mut status = 0;
        // SAFETY: the status goes to a live local.
        if unsafe { libc::waitpid(self.pid, &mut status, 0) } == -1 {
            return Err(Error::last_os_error().into());
        }
        Ok(ExitStatus::from_raw(status))
    }
}

pub fn coherence(gpu: &Gpu) -> Result {
    // Small enough to stay in every cache.
    const LEN: usize = 16 << 10;
    let rounds = gpu.scale(1000, 4);
    let memory = Mapping::private(LEN)?;
    let pinned = gpu.pin(memory.start, LEN)?;
    let gather = gpu.prepare_gather(LEN, &[0])?;
    let mut stale = 0;
    for first in (1..=rounds).map(|round| round << 32) {
        memory.fill(first);
        gather.run(pinned)?;
        stale += u32::from(!gather.rows(1)?.into_iter().eq(first..first + LEN as u64 / 8));
    }
    println!("{stale} of {rounds} gathers gave stale bytes");
    gpu.unpin(memory.start)
}

pub fn order(gpu: &Gpu) -> Result {
    let len = gpu.scale(host::affordable(8192 * MIB), 4 * MIB);
    let kinds: [(&str, Maker); _] = [
        ("base pages", Mapping::private),
        ("transparent huge pages", Mapping::transparent_huge),
        ("a collapsed memfd", Mapping::huge_memfd),
        ("hugetlb", Mapping::hugetlb),
    ];
    for (kind, make) in kinds {
        let memory = match make(len) {
            Ok(memory) => memory,
            Err(error) => {
                println!("{} MiB on {kind} cannot be made here: {error}", len / MIB);
                continue;
            }
        };
        let huge = ["AnonHugePages", "ShmemPmdMapped", "Private_Hugetlb", "Shared_Hugetlb"];
        println!(
            "{} MiB on {kind}, {} of it on huge pages:",
            len / MIB,
            memory.smaps_total(std::process::id(), &huge)
        );
        let start = Instant::now();
        let pinned = match gpu.pin(memory.start, len) {
            Ok(pinned) => pinned,
            Err(error) => {
                println!("  {error}");
                continue;
            }
        };
        println!("  register: {}", gpu.took(start.elapsed()));
        for row_bytes in [128, 512] {
            let mut ids = random_ids(gpu.scale(1 << 20, 256), len / row_bytes);
            let unsorted = rate(gpu, pinned, row_bytes, &ids)?;
            ids.sort_unstable();
            let sorted = rate(gpu, pinned, row_bytes, &ids)?;
            println!(
                "  {} rows of {row_bytes} bytes: unsorted {unsorted}, sorted {sorted}",
                ids.len()
            );
        }
        let start = Instant::now();
        gpu.unpin(memory.start)?;
        println!("  unregister: {}", gpu.took(start.elapsed()));
    }
    Ok(())
}

fn random_ids(count: usize, rows: usize) -> Vec<u64> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407))
    };
    std::iter::successors(next(&1), next)
        .take(count)
        .map(|state| (state >> 24) % rows as u64)
        .collect()
}

/// The best of three gathers, to print. The rows together are larger than a GPU's L2 cache.
fn rate(gpu: &Gpu, table: u64, row_bytes: usize, ids: &[u64]) -> Result<String> {
    const CHECKED_ROWS: usize = 256;
    let gather = gpu.prepare_gather(row_bytes, ids)?;
    let mut best = Duration::MAX;
    for _ in 0..3 {
        best = best.min(gather.run(table)?);
    }
    let row_words = row_bytes as u64 / 8;
    let expected = ids[..CHECKED_ROWS].iter().flat_map(|id| id * row_words..(id + 1) * row_words);
    if !gather.rows(CHECKED_ROWS)?.into_iter().eq(expected) {
        return Err("the gather gave wrong rows".into());
    }
    let rate = (ids.len() * row_bytes) as f64 / best.as_secs_f64() / 1e9;
    Ok(gpu.scale(format!("{rate:.1} GB/s"), "(not timed)".to_owned()))
}
