//! Threads that gather, write, cache, map and drop on two devices, among forks and driver failures.
//!
//! It runs for a few seconds, or for `HOSTGATHER_SOAK_SECONDS`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostgather::{
    Array, Device, Error, GatherOptions, HostTensor, Result, Route, Stream, UnifiedTensor,
    WriteOptions,
};

use super::{GPU, OTHER_GPU};
use crate::support::counting_table;
use crate::support::process::forked;
use crate::support::sim::{counter, set, simulated};

/// A power of two. All of a row's elements are equal, and leave its number as their remainder.
const ROWS: u32 = 64;
const WIDTH: usize = 37;
const THREADS: u64 = 3;
const STEPS: usize = 12;

struct Worker<'a> {
    host: &'a HostTensor,
    table: Arc<UnifiedTensor>,
    shared: &'a Arc<UnifiedTensor>,
    random: fastrand::Rng,
}

impl Worker<'_> {
    fn step(&mut self) -> Result<()> {
        let random = &mut self.random;
        let place = [Device::CPU, GPU, OTHER_GPU][random.usize(..3)];
        let gpu = if place.is_cpu() { GPU } else { place };
        let ids: Vec<u32> = (0..random.usize(1..20)).map(|_| random.u32(..ROWS)).collect();
        let rows = |value: &dyn Fn(u32) -> u32| {
            let values: Vec<_> = ids.iter().flat_map(|&id| [value(id); WIDTH]).collect();
            Array::copy_of(&values, place)
        };
        let (placed, stream, turn) =
            (Array::copy_of(&ids, place)?, Stream::new(gpu)?, ROWS * random.u32(..1000));
        let writing = WriteOptions::new().stream(&stream);
        match random.u8(..12) {
            0 | 1 => self.table.write_with(&placed, &rows(&|id| id + turn)?, &writing),
            2 => self.table.index_add_with(&placed, &rows(&|_| turn)?, &writing),
            3 => self.table.cache(gpu, random.usize(..12_000), None).map(drop),
            4 => self.table.refresh(),
            5 => {
                UnifiedTensor::new(self.host.clone(), gpu).map(|table| self.table = Arc::new(table))
            }
            6 => {
                self.table = Arc::clone(self.shared);
                self.table.stats().map(drop)
            }
            kind => {
                let options = GatherOptions::new().device(gpu).stream(&stream);
                let options = match kind {
                    7 => GatherOptions::new().device(Device::CPU),
                    10 => options.route(Route::Split),
                    8 => options.route(Route::Staged),
                    9 => options.plan("order=on,sms=1".parse()?),
                    _ => options,
                };
                let rows = self.table.gather_with(&placed, &options)?.to_vec::<u32>()?;
                for (row, id) in rows.chunks(WIDTH).zip(ids) {
                    assert!(
                        row[0] % ROWS == id && row.iter().all(|&value| value == row[0]),
                        "{id}: {row:?}"
                    );
                }
                Ok(())
            }
        }
    }
}

fn round(number: u64) {
    let host = counting_table(ROWS, WIDTH);
    let shared = Arc::new(UnifiedTensor::from(host.clone()));
    set(&format!("fail=*:{}:999", 1 + number * 7 % 1500));
    let tables = std::thread::scope(|scope| {
        let work = |thread| {
            let random = fastrand::Rng::with_seed(number * THREADS + thread);
            let mut worker =
                Worker { host: &host, table: Arc::clone(&shared), shared: &shared, random };
            for _ in 0..STEPS {
                let outcome = worker.step();
                assert!(
                    matches!(outcome, Ok(()) | Err(Error::Driver { code: 999, .. })),
                    "{outcome:?}"
                );
            }
            worker.table
        };
        let workers: Vec<_> =
            (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        if number.is_multiple_of(8) {
            forked(|| {
                assert_eq!(shared.gather(&[9]).unwrap().to_vec::<u32>().unwrap()[0] % ROWS, 9)
            });
        }
        workers.into_iter().map(|worker| worker.join().unwrap()).collect::<Vec<_>>()
    });
    set("fail=none");

    let (all, truth): (Vec<_>, _) = ((0..ROWS).collect(), host.to_vec::<u32>().unwrap());
    for (table, gpu) in
        tables.iter().chain([&shared]).flat_map(|table| [(table, GPU), (table, OTHER_GPU)])
    {
        let rows = table.gather_with(&all, &GatherOptions::new().device(gpu)).unwrap();
        assert!(
            rows.to_vec::<u32>().unwrap() == truth,
            "round {number}: a cache on {gpu} is out of date"
        );
    }
}

#[test]
fn nothing_is_torn_stale_or_leaked() {
    simulated("", || {
        let seconds =
            std::env::var("HOSTGATHER_SOAK_SECONDS").map_or(4, |text| text.parse().unwrap());
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        assert_eq!(crate::support::gpus().len(), 2);
        let (start, before) = (Instant::now(), descriptors());
        let mut rounds = 0;
        while rounds < 10 || start.elapsed() < Duration::from_secs(seconds) {
            round(rounds);
            let held = ["registrations", "device_bytes", "host_alloc_bytes", "streams", "pending"];
            assert_eq!((held.map(counter), descriptors()), ([0; 5], before), "round {rounds}");
            rounds += 1;
        }
        assert!(counter("injected") >= 5);
    });
}
