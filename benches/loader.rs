//! How much of the gathering a loader hides behind a consumer that is as busy as it is.
//!
//!     cargo bench --bench loader

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostgather::{DType, HostTensor, Loader, LoaderOptions, Numa, Result};

const WIDTH: usize = 128;
const ROUNDS: usize = 5;

/// Runs an epoch with the consumer spinning for `work` on each batch. Returns the time a batch.
fn epoch(loader: &Loader, work: Duration) -> Result<Duration> {
    let started = Instant::now();
    for batch in loader.epoch(0)? {
        let (batch, arrived) = (batch?, Instant::now());
        let (last_id, last_cell) =
            (batch.ids.as_slice::<i64>()?.last(), batch["x"].as_slice::<u32>()?.last());
        assert_eq!(last_id.map(|&id| id as u32), last_cell.copied());
        while arrived.elapsed() < work {}
    }
    Ok(started.elapsed() / loader.len() as u32)
}

fn main() -> Result<()> {
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("HOSTGATHER_NUM_THREADS", "1") };
    let is_measuring = std::env::args().any(|argument| argument == "--bench");
    let (rows, batch_size, batches) =
        if is_measuring { (1 << 22, 100_000, 100) } else { (1_000, 100, 4) };

    let table = HostTensor::build(&[rows, WIDTH], DType::U32, Numa::default(), |bytes| {
        let cells: &mut [u32] = bytemuck::cast_slice_mut(bytes);
        cells.chunks_mut(WIDTH).zip(0..).for_each(|(row, id)| row.fill(id));
        Ok(())
    })?;
    let tables = [("x", Arc::new(table.into()))];
    let mut random = fastrand::Rng::with_seed(0);
    let seeds: Vec<usize> = (0..batch_size * batches).map(|_| random.usize(..rows)).collect();
    let loader = |prefetch| {
        let options = LoaderOptions::new(batch_size).prefetch(prefetch).threads(1);
        Loader::new(tables.clone(), &seeds, &options)
    };
    let (in_turn, ahead) = (loader(0)?, loader(2)?);
    epoch(&ahead, Duration::ZERO)?;
    if !is_measuring {
        return Ok(());
    }

    println!("{batches} batches of {batch_size} rows of {} bytes, from {rows} rows", WIDTH * 4);
    println!("{:>10} {:>12} {:>12} {:>7}", "gather", "prefetch=0", "prefetch=2", "hidden");
    let mut shares = Vec::new();
    for _ in 0..ROUNDS {
        let gather = epoch(&in_turn, Duration::ZERO)?;
        let (serial, overlapped) = (epoch(&in_turn, gather)?, epoch(&ahead, gather)?);
        // The consumer's own work takes as long as a gather; the rest of its time is waiting.
        let hidden = 100.0 * (1.0 - overlapped.saturating_sub(gather).div_duration_f64(gather));
        println!("{gather:>10.2?} {serial:>12.2?} {overlapped:>12.2?} {hidden:>6.1}%");
        shares.push(hidden);
    }
    shares.sort_by(f64::total_cmp);
    println!("median share of the gather time hidden: {:.1}% (target: 80%)", shares[ROUNDS / 2]);
    Ok(())
}
