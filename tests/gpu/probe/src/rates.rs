//! How fast a kernel reads random rows of host memory.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::Result;
use crate::allocations::Allocation;
use crate::driver::Gpu;
use crate::host::{self, MIB, Maker, Mapping};

/// The driver may give registered memory small GPU pages even where the host's are huge, and its
/// own allocations large ones.
pub fn allocators(gpu: &Gpu) -> Result {
    let len = gpu.scale(host::affordable(8192 * MIB), 4 * MIB);
    println!("{} MiB, registered, on transparent huge pages:", len / MIB);
    let memory = Mapping::transparent_huge(len)?;
    print_rates(gpu, gpu.pin(memory.start, len)?, len)?;
    gpu.unpin(memory.start)?;
    drop(memory);

    type Allocate = fn(&Gpu, usize) -> Result<Allocation<'_>>;
    let kinds: [(&str, Allocate); _] =
        [("cuMemHostAlloc", Gpu::allocate_pinned), ("cuMemCreate", Gpu::create_on_host)];
    for (name, allocate) in kinds {
        println!("{} MiB from {name}:", len / MIB);
        let start = Instant::now();
        match allocate(gpu, len) {
            Ok(allocation) => {
                println!("  allocate: {}", gpu.took(start.elapsed()));
                allocation.memory.fill(0);
                print_rates(gpu, allocation.address, len)?;
            }
            Err(error) => println!("  cannot be made here: {error}"),
        }
    }
    Ok(())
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
        print_rates(gpu, pinned, len)?;
        let start = Instant::now();
        gpu.unpin(memory.start)?;
        println!("  unregister: {}", gpu.took(start.elapsed()));
    }
    Ok(())
}

/// Random reads of K pages slow down where K passes the entries of the cache that limits them. If
/// that is near 8,192 at both spacings, an entry is one of the GPU's pages of 64 KiB. If it is near
/// 256 at the wider, an entry covers 2 MiB, as one of an IOMMU or a hypervisor does.
pub fn stride(gpu: &Gpu) -> Result {
    let len = gpu.scale(host::affordable(32_768 * MIB), 8 * MIB);
    println!("{} MiB, registered, on transparent huge pages:", len / MIB);
    let memory = Mapping::transparent_huge(len)?;
    print_knees(gpu, gpu.pin(memory.start, len)?, len)?;
    gpu.unpin(memory.start)?;
    drop(memory);

    println!("{} MiB from cuMemCreate:", len / MIB);
    match gpu.create_on_host(len) {
        Ok(allocation) => {
            allocation.memory.fill(0);
            print_knees(gpu, allocation.address, len)
        }
        Err(error) => {
            println!("  cannot be made here: {error}");
            Ok(())
        }
    }
}

fn print_knees(gpu: &Gpu, pinned: u64, len: usize) -> Result {
    const PAGE: usize = 64 << 10;
    const LINE: usize = 128;
    const LINES_A_PAGE: u64 = (PAGE / LINE) as u64;
    for spacing in [PAGE, 2 * MIB] {
        println!("  pages {} KiB apart:", spacing >> 10);
        let counts = (gpu.scale(6, 1)..=16).map(|power| 1 << power);
        for pages in counts.take_while(|pages| pages * spacing <= len) {
            // No line is read twice in a launch, so none comes from the GPU's L2 cache.
            let mut ids = random_ids(gpu.scale(1 << 20, 256), pages * PAGE / LINE);
            let mut seen = HashSet::new();
            ids.retain(|&line| seen.insert(line));
            for line in &mut ids {
                *line = *line / LINES_A_PAGE * (spacing / LINE) as u64 + *line % LINES_A_PAGE;
            }
            println!("    {pages:>6} pages: {}", rate(gpu, pinned, LINE, &ids)?);
        }
    }
    Ok(())
}

fn print_rates(gpu: &Gpu, pinned: u64, len: usize) -> Result {
    for row_bytes in [128, 512] {
        let mut ids = random_ids(gpu.scale(1 << 20, 256), len / row_bytes);
        let unsorted = rate(gpu, pinned, row_bytes, &ids)?;
        ids.sort_unstable();
        let sorted = rate(gpu, pinned, row_bytes, &ids)?;
        println!("  {} rows of {row_bytes} bytes: unsorted {unsorted}, sorted {sorted}", ids.len());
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

/// The best of three gathers, to print. Between them, filling the GPU's L2 cache with other
/// bytes keeps it from serving any row.
fn rate(gpu: &Gpu, table: u64, row_bytes: usize, ids: &[u64]) -> Result<String> {
    const CHECKED_ROWS: usize = 128;
    const EVICTING_ROW: usize = 4096;
    let gather = gpu.prepare_gather(row_bytes, ids)?;
    let evict =
        gpu.prepare_gather(EVICTING_ROW, &vec![0; gpu.scale(256 * MIB / EVICTING_ROW, 1)])?;
    let on_device = gpu.alloc(EVICTING_ROW)?;
    let mut best = Duration::MAX;
    for _ in 0..3 {
        evict.run(on_device)?;
        best = best.min(gather.run(table)?);
    }
    gpu.free(on_device).check("cuMemFree")?;
    let row_words = row_bytes as u64 / 8;
    let expected = ids[..CHECKED_ROWS].iter().flat_map(|id| id * row_words..(id + 1) * row_words);
    if !gather.rows(CHECKED_ROWS)?.into_iter().eq(expected) {
        return Err("the gather gave wrong rows".into());
    }
    let rate = (ids.len() * row_bytes) as f64 / best.as_secs_f64() / 1e9;
    Ok(gpu.scale(format!("{rate:.1} GB/s"), "(not timed)".to_owned()))
}
