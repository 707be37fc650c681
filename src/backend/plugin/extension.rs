//! What an outside back end implements, and what it is given.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use super::arguments::{Address, BadId, Bags, Batch, Description, Offsets, Queue, Rule};
use crate::error::invalid;
use crate::{HostTensor, Operation, Result};

/// A family of devices, for [`register_backend`](crate::register_backend).
///
/// Only the methods that list devices, allocate and copy are required. With those alone, the CPU
/// gathers and the library uploads the rows. Each operation that [`supports`](Self::supports)
/// reports runs on the device instead.
///
/// The provided methods suit a device whose work is done when a call returns. One that queues its
/// work must also have [`synchronize`](Self::synchronize); with streams and events too, the host no
/// longer waits for each call.
///
/// Devices are numbered from 0, in the order of [`devices`](Self::devices). The `unsafe` methods are
/// given only live handles of their device, and ranges that are inside their memory and that stay
/// there until the work has run. A shortage should be an [`Error::OutOfMemory`](crate::Error), after
/// which the library frees its idle memory and tries again.
///
/// ```
/// use hostgather::extension::{Address, Description, Queue};
/// use hostgather::*;
///
/// /// One device, whose memory is the host's heap.
/// struct Heap;
///
/// fn pointer(at: Address) -> *mut u8 {
///     (at.memory as usize + at.offset) as *mut u8
/// }
///
/// // SAFETY: each method touches only the bytes that it is given, and is done when it returns.
/// unsafe impl Backend for Heap {
///     fn name(&self) -> &str {
///         "heap"
///     }
///     fn devices(&self) -> Result<Vec<Description>> {
///         Ok(vec![Description::new("The heap", 1 << 30)])
///     }
///     fn allocate(&self, _: u32, bytes: usize) -> Result<u64> {
///         match unsafe { libc::malloc(bytes.max(1)) } as u64 {
///             0 => Err(Error::OutOfMemory { needed: bytes, reason: "the heap is full".into() }),
///             memory => Ok(memory),
///         }
///     }
///     unsafe fn free(&self, _: u32, memory: u64) {
///         unsafe { libc::free(memory as *mut _) }
///     }
///     unsafe fn upload(&self, _: Queue, from: *const u8, to: Address, len: usize) -> Result<()> {
///         Ok(unsafe { from.copy_to(pointer(to), len) })
///     }
///     unsafe fn download(&self, _: Queue, from: Address, to: *mut u8, len: usize) -> Result<()> {
///         Ok(unsafe { to.copy_from(pointer(from), len) })
///     }
/// }
///
/// register_backend(Heap)?;
/// let device: Device = "heap:0".parse()?;
///
/// // From here on it is a device like any other, with streams, events, statistics and plans.
/// let table = UnifiedTensor::new(HostTensor::from_vec(vec![1f32, 2., 3.], &[3])?, device)?;
/// let (stream, consumer) = (Stream::new(device)?, Stream::new(device)?);
/// let options = GatherOptions::new().device(device).stream(&stream);
/// let rows = table.gather_with(&[2, 0], &options)?;
/// Event::record(&stream)?.synchronize()?;
/// rows.use_on(&consumer)?;
/// consumer.synchronize()?;
/// assert_eq!(rows.to_vec::<f32>()?, [3., 1.]);
/// assert_eq!((table.reset_stats()?.rows, table.stats()?.rows), (2, 0));
///
/// let fastest = table.tune(&[2, 0], &options)?.plan;
/// let other = table.to(device)?;
/// other.set_plan(device, fastest)?;
/// assert_eq!(other.plan(device), table.plan(device));
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Safety
/// Each method must do what it says and touch no other memory, whatever the ids are. Work on one
/// stream must run in order, and must be over once an event or `synchronize` says so.
#[allow(unused_variables, clippy::missing_safety_doc)]
pub unsafe trait Backend: Send + Sync + 'static {
    /// The part of its devices' names before the colon.
    fn name(&self) -> &str;

    /// The devices, or why there are none. The answer must not change.
    ///
    /// # Errors
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable), with the cause and its remedy.
    fn devices(&self) -> Result<Vec<Description>>;

    /// Device memory, aligned for any type, as a pointer or a handle that is not 0.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) for a shortage, and
    /// [`Driver`](crate::Error::Driver) for any other failure.
    fn allocate(&self, device: u32, bytes: usize) -> Result<u64>;

    /// Frees memory that no queued work uses.
    unsafe fn free(&self, device: u32, memory: u64);

    /// Queues a copy from the host.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses.
    unsafe fn upload(&self, queue: Queue, from: *const u8, to: Address, bytes: usize)
    -> Result<()>;

    /// Queues a copy to the host.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses.
    unsafe fn download(&self, queue: Queue, from: Address, to: *mut u8, bytes: usize)
    -> Result<()>;

    /// Whether the device has the operation. The answer must not change.
    ///
    /// Only the operations that have a method here are used, and none without the gather. Say yes
    /// only to those that you implement, since later releases may add methods.
    fn supports(&self, device: u32, operation: Operation) -> bool {
        false
    }

    /// Lets the device use a table, which is not empty, in place. The result is passed to each
    /// operation on that table, and may be 0 only if nothing had to be pinned. After an error its
    /// rows are staged, and the user is told why.
    ///
    /// # Errors
    /// Any whose message says why the device cannot use the table, such as
    /// [`Driver`](crate::Error::Driver).
    fn map(&self, device: u32, table: &HostTensor) -> Result<u64> {
        Ok(0)
    }

    /// Undoes [`map`](Self::map), once no queued work uses the table. Tables may overlap or repeat,
    /// and the other mappings of the same bytes must stand.
    unsafe fn unmap(&self, device: u32, mapping: u64) {}

    /// [`Operation::Gather`]: queues a copy of each id's row from the table to the rows on the
    /// device. An id that names no row gives zeros.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses. A bad id is no error here: it goes
    /// into the [`BadId`] record. The default gives
    /// [`InvalidArgument`](crate::Error::InvalidArgument).
    unsafe fn gather(&self, queue: Queue, batch: &Batch<'_>) -> Result<()> {
        Err(invalid!("{} has no gather", self.name()))
    }

    /// [`Operation::Write`]: queues a copy of each row on the device to its id's row of the table.
    /// If an id repeats, its last row is the one written, in full. An id that names no row is
    /// passed over, but under [`Bounds::Raise`](crate::Bounds::Raise) it means that no row changes
    /// at all.
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    unsafe fn write(&self, queue: Queue, batch: &Batch<'_>) -> Result<()> {
        Err(invalid!("{} has no write", self.name()))
    }

    /// [`Operation::IndexAdd`]: like [`write`](Self::write), but every row is added. The elements
    /// are aligned integers, which wrap, or complex numbers, or floats of 16 bits or more.
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    unsafe fn index_add(&self, queue: Queue, batch: &Batch<'_>) -> Result<()> {
        Err(invalid!("{} has no index_add", self.name()))
    }

    /// [`Operation::Pool`]: queues the pooling of each bag's rows, in the order of its ids, into its
    /// row on the device. An empty bag gives zeros. The table and the rows hold aligned `f32`; the
    /// CPU pools other types.
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    unsafe fn pool(&self, queue: Queue, batch: &Batch<'_>, bags: &Bags) -> Result<()> {
        Err(invalid!("{} has no pool", self.name()))
    }

    /// [`Operation::Step`]: queues an optimiser's step, as [`step_pooled`] describes it, with the
    /// rows on the device as gradients. If anything is reported, no row and no state changes. The
    /// types are as for [`pool`](Self::pool).
    ///
    /// # Errors
    /// As for [`gather`](Self::gather).
    ///
    /// [`step_pooled`]: crate::Optimizer::step_pooled
    unsafe fn step(
        &self,
        queue: Queue,
        batch: &Batch<'_>,
        bags: &Bags,
        rule: &Rule<'_>,
    ) -> Result<()> {
        Err(invalid!("{} has no step", self.name()))
    }

    /// Page-aligned host memory for copies and for [`BadId`] records, or `None` if any will do.
    ///
    /// # Errors
    /// As for [`allocate`](Self::allocate).
    fn allocate_pinned(&self, device: u32, bytes: usize) -> Result<Option<NonNull<u8>>> {
        Ok(None)
    }

    /// Frees pinned memory that no queued work uses.
    unsafe fn free_pinned(&self, device: u32, memory: NonNull<u8>) {}

    /// Waits for all work on the device.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the work failed.
    fn synchronize(&self, device: u32) -> Result<()> {
        Ok(())
    }

    /// A new stream, which is not 0. By default it is only a unique number, so a back end that
    /// looks at [`Queue::stream`] must override this.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses.
    fn create_stream(&self, device: u32) -> Result<usize> {
        Ok(unused_stream())
    }

    /// Destroys a stream. Work already queued must still run.
    unsafe fn destroy_stream(&self, queue: Queue) {}

    /// A new event that completes with the work queued so far. By default it waits for the device.
    /// If you override it, also override `is_complete`, `wait` and `release_event`.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses.
    unsafe fn record(&self, queue: Queue) -> Result<usize> {
        self.synchronize(queue.device).map(|()| 0)
    }

    /// Whether the event has completed. It must not wait.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the work failed.
    unsafe fn is_complete(&self, device: u32, event: usize) -> Result<bool> {
        Ok(true)
    }

    /// Waits for the event.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the work failed.
    unsafe fn wait(&self, device: u32, event: usize) -> Result<()> {
        Ok(())
    }

    /// Releases an event, which need not be complete.
    unsafe fn release_event(&self, device: u32, event: usize) {}

    /// Makes later work on the queue wait for the event. By default the host waits for it.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the device refuses.
    unsafe fn run_after(&self, queue: Queue, event: usize) -> Result<()> {
        // SAFETY: the unsafe methods are given only live handles.
        unsafe { self.wait(queue.device, event) }
    }
}

pub(super) fn unused_stream() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
