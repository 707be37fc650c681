//! A back end in Rust that runs queued work as late as it may, so that a missing wait shows.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use hostgather::extension::{Address, BadId, Batch, Description, Queue};
use hostgather::{Backend, Bounds, Device, Error, Operation, Result};
use hostgather_conformance::oracle::oracle;

use crate::support::{assert_refused, devices_of};

/// Device 0 gathers and writes. Device 1 has only memory.
static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    hostgather::register_backend(Late::default()).unwrap();
    devices_of("late")
});

hostgather_conformance::tests!(DEVICES.clone());

/// Both devices share one queue, and an event is the number of jobs queued before it.
#[derive(Default)]
struct Late {
    jobs: Mutex<VecDeque<Job>>,
    finished: AtomicUsize,
}

struct Job(Box<dyn FnOnce()>);

// SAFETY: a job holds only addresses that the library keeps valid until it has run.
unsafe impl Send for Job {}

impl Late {
    fn queue(&self, job: impl FnOnce() + 'static) -> Result<()> {
        self.jobs.lock().unwrap().push_back(Job(Box::new(job)));
        Ok(())
    }

    fn run_until(&self, event: usize) -> Result<()> {
        let mut jobs = self.jobs.lock().unwrap();
        while self.finished.load(Ordering::Acquire) < event
            && let Some(Job(job)) = jobs.pop_front()
        {
            job();
            self.finished.fetch_add(1, Ordering::Release);
        }
        Ok(())
    }

    /// Queues `apply`, which is given each id's row in the table, if any, and its row on the device.
    fn queue_batch(&self, batch: &Batch<'_>, apply: fn(Vec<RowPair>, usize, Bounds)) -> Result<()> {
        let Batch { count, ids, id_dtype, bounds, rows, row_stride, bad_id, .. } = *batch;
        let (table, layout) = (batch.table.as_ptr(), batch.table.layout().clone());
        let (size, signed) = (id_dtype.size(), id_dtype.name().starts_with('i'));
        self.queue(move || {
            let pair = |position: usize| {
                let (mut bytes, unused) = ([0; 16], 128 - 8 * size);
                // SAFETY: the batch has that many ids.
                unsafe { at(ids).add(position * size).copy_to(bytes.as_mut_ptr(), size) };
                let id = i128::from_le_bytes(bytes);
                let id = if signed { id << unused >> unused } else { id };
                let row = oracle(id, layout.rows(), bounds);
                if row.is_none() && bounds == Bounds::Raise {
                    report(bad_id, position as u64, id, signed);
                }
                let in_table = row.map(|row| table.wrapping_add(row * layout.row_stride()));
                (in_table, at(rows).wrapping_add(position * row_stride))
            };
            apply((0..count).map(pair).collect(), layout.row_bytes(), bounds);
        })
    }
}

type RowPair = (Option<*mut u8>, *mut u8);

fn at(address: Address) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address.memory as usize + address.offset)
}

fn report(mut record: NonNull<BadId>, position: u64, id: i128, signed: bool) {
    // SAFETY: the record stays until the work has run, and jobs run one at a time.
    let record = unsafe { record.as_mut() };
    if position < record.position {
        (record.id, record.id_is_signed, record.position) = (id as u64, signed.into(), position);
    }
}

// SAFETY: jobs run in order, touch only what they were given, and have run when an event says so.
unsafe impl Backend for Late {
    fn name(&self) -> &str {
        "late"
    }

    fn devices(&self) -> Result<Vec<Description>> {
        Ok(vec![Description::new("Late", 1 << 30); 2])
    }

    fn supports(&self, device: u32, operation: Operation) -> bool {
        // It also claims operations that no outside back end is asked for.
        device == 0 && ![Operation::IndexAdd, Operation::Pool, Operation::Step].contains(&operation)
    }

    fn allocate(&self, _: u32, bytes: usize) -> Result<u64> {
        // SAFETY: any size may be asked for.
        match unsafe { libc::malloc(bytes) }.expose_provenance() {
            0 => Err(Error::OutOfMemory { needed: bytes, reason: "malloc failed".into() }),
            memory => Ok(memory as u64),
        }
    }

    unsafe fn free(&self, _: u32, memory: u64) {
        // SAFETY: it came from `malloc`.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(memory as usize)) }
    }

    unsafe fn upload(&self, _: Queue, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: both ranges stay until the work has run.
        self.queue(move || unsafe { from.copy_to(at(to), bytes) })
    }

    unsafe fn download(&self, _: Queue, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: as above.
        self.queue(move || unsafe { at(from).copy_to(to, bytes) })
    }

    unsafe fn gather(&self, _: Queue, batch: &Batch<'_>) -> Result<()> {
        self.queue_batch(batch, |pairs, bytes, _| {
            for (row, out) in pairs {
                // SAFETY: each is a row of that length.
                unsafe {
                    row.map_or_else(|| out.write_bytes(0, bytes), |row| row.copy_to(out, bytes))
                }
            }
        })
    }

    unsafe fn write(&self, _: Queue, batch: &Batch<'_>) -> Result<()> {
        self.queue_batch(batch, |pairs, bytes, bounds| {
            if bounds != Bounds::Raise || pairs.iter().all(|(row, _)| row.is_some()) {
                for (row, value) in pairs {
                    // SAFETY: each is a row of that length.
                    row.inspect(|row| unsafe { row.copy_from(value, bytes) });
                }
            }
        })
    }

    fn synchronize(&self, _: u32) -> Result<()> {
        self.run_until(usize::MAX)
    }

    unsafe fn record(&self, _: Queue) -> Result<usize> {
        let jobs = self.jobs.lock().unwrap();
        Ok(self.finished.load(Ordering::Acquire) + jobs.len())
    }

    unsafe fn is_complete(&self, _: u32, event: usize) -> Result<bool> {
        Ok(self.finished.load(Ordering::Acquire) >= event)
    }

    unsafe fn wait(&self, _: u32, event: usize) -> Result<()> {
        self.run_until(event)
    }
}

#[test]
fn operations_are_per_device_and_the_name_is_taken_once() {
    let own = |device: Device| {
        Operation::ALL
            .iter()
            .filter(|&&one| device.supports(one).unwrap())
            .copied()
            .collect::<Vec<_>>()
    };
    assert_eq!(own(DEVICES[0]), [Operation::Gather, Operation::Write]);
    assert_eq!(own(DEVICES[1]), []);
    assert_eq!("late:1".parse::<Device>().unwrap(), DEVICES[1]);
    assert_refused(hostgather::register_backend(Late::default()), "\"late\" is taken");
}
