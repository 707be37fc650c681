//! The process's pins, shared by every view of the same bytes and by every GPU.
//!
//! The driver refuses to register a byte twice. So the ranges in the table never overlap: a storage
//! inside one joins it, and a storage that sticks out replaces all that it touches by their union.

use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::context::PrimaryContext;
use super::driver::{Failure, Outcome, code};
use super::facts::Facts;
use super::private_pins::PrivateBytes;
use super::registration::{Registration, find_pinned};
use crate::backend::interface::{Mapping, Pinning, Refusal};
use crate::memory::access::{self, Span, overlap};
use crate::memory::{Backing, Buffer};
use crate::os::mappings::{self, MappedPart};
use crate::os::messages;
use crate::tensor::HostTensor;
use crate::{Device, Error, Result};

/// Taken before any guard of `access`, and never by a gather.
static PINNED: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

struct Pinned {
    registration: Registration,
    /// Together they cover the registration, and keep it mapped.
    storages: Vec<Buffer>,
    users: Vec<Arc<User>>,
    _private: PrivateBytes,
}

/// One table on one GPU.
struct User {
    device: Device,
    context: PrimaryContext,
    host: usize,
    /// Changes only under a write guard on the table. 0 if the pin was lost.
    address: AtomicU64,
    pinning: Mutex<Pinning>,
    /// Changes when `address` does.
    writable: AtomicBool,
    frozen: AtomicBool,
}

/// Lets one GPU read one table. It must not be dropped under queued work or a guard of `access`.
pub(super) struct Pin {
    user: Arc<User>,
    /// Such a pin is never writable: Linux would not see a GPU's writes to a file, and so not save
    /// them.
    is_on_disk: bool,
    _storage: Buffer,
}

impl Pin {
    /// Pins the whole storage of `table`, or shares a pin that is there.
    pub(super) fn new(
        table: &HostTensor,
        facts: &Facts,
        context: PrimaryContext,
    ) -> Result<Self, Refusal> {
        let user = Arc::new(User {
            device: facts.device,
            context,
            host: table.as_ptr().expose_provenance(),
            address: AtomicU64::new(0),
            pinning: Mutex::new(Pinning::Whole),
            writable: AtomicBool::new(false),
            frozen: AtomicBool::new(false),
        });
        let pin = Self {
            user,
            is_on_disk: table.buffer().file().is_some_and(|(file, _)| is_on_disk(file)),
            _storage: table.buffer().clone(),
        };
        let outcome = pin_or_share(table, facts, &pin.user);
        match outcome {
            Err(_) if facts.shares_page_tables => {
                pin.user.set(pin.user.host as u64, Pinning::NotNeeded, table.is_writable())
            }
            outcome => outcome?,
        }
        Ok(pin)
    }
}

impl Mapping for Pin {
    fn address(&self) -> Result<u64> {
        match self.user.address.load(Ordering::Acquire) {
            0 => Err(Error::NoDirectRoute {
                device: self.user.device.to_string(),
                reason: "its pin was lost while being widened for another table; wrapping it again pins it anew"
                    .into(),
            }),
            address => Ok(address),
        }
    }

    fn pinning(&self) -> Pinning {
        *self.user.pinning.lock()
    }

    fn is_writable(&self) -> bool {
        !self.is_on_disk && self.user.writable.load(Ordering::Acquire)
    }

    fn freeze(&self) {
        self.user.frozen.store(true, Ordering::Release);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _messages = messages::defer();
        let mut table = PINNED.lock();
        table
            .iter_mut()
            .for_each(|pinned| pinned.users.retain(|user| !Arc::ptr_eq(user, &self.user)));
        let unused = table.extract_if(.., |pinned| pinned.users.is_empty());
        let storages: Vec<_> = unused.map(Pinned::unpin).collect();
        // A storage's owner may run any code as it goes, such as Python's, which may drop a table.
        drop(table);
        drop(storages);
    }
}

impl User {
    fn set(&self, address: u64, pinning: Pinning, writable: bool) {
        self.writable.store(writable, Ordering::Release);
        *self.pinning.lock() = pinning;
        self.address.store(address, Ordering::Release);
    }

    fn point_at(&self, registration: &Registration) -> Result<(), Refusal> {
        let address = registration.address(self.context, self.host).map_err(Error::from)?;
        let scattered =
            "the driver pins it only in chunks, which the GPU does not see side by side";
        self.set(
            address.ok_or_else(|| Refusal::permanent(scattered))?,
            registration.pinning(),
            !registration.read_only,
        );
        Ok(())
    }
}

impl Pinned {
    /// Returns the storages if they may now be freed. Freeing pinned memory would leave the driver
    /// an entry that the next allocation at that address collides with.
    fn unpin(mut self) -> Vec<Buffer> {
        if !self.registration.unregister() {
            std::mem::forget(std::mem::take(&mut self.storages));
        }
        self.storages
    }

    /// Registers the range again after a union with it has failed.
    fn restore(&mut self, context: PrimaryContext) {
        let Registration { bytes, read_only, .. } = &self.registration;
        // SAFETY: `storages` keeps the bytes mapped.
        let again = unsafe { Registration::new(context, bytes.clone(), *read_only) };
        let restored = again.map(|registration| self.registration = registration).is_ok();
        for user in &self.users {
            if !restored || user.point_at(&self.registration).is_err() {
                user.address.store(0, Ordering::Release);
            }
        }
    }
}

fn pin_or_share(table: &HostTensor, facts: &Facts, user: &Arc<User>) -> Result<(), Refusal> {
    let storage = table.buffer();
    let bytes = storage.addresses();
    let _messages = messages::defer();
    let mut all = PINNED.lock();
    if let Some(pinned) = all
        .iter_mut()
        .find(|pinned| pinned.registration.is_live() && covers(&pinned.registration.bytes, &bytes))
    {
        user.point_at(&pinned.registration)?;
        pinned.users.push(Arc::clone(user));
        return Ok(());
    }
    if borrow_foreign(table, &all, user) {
        return Ok(());
    }
    if !facts.registers {
        return Err(Refusal::permanent("this platform's driver does not pin existing memory"));
    }
    let mut touched: Vec<_> =
        all.extract_if(.., |pinned| overlap(&pinned.registration.bytes, &bytes)).collect();
    match pin_union(&mut touched, storage, facts, user) {
        Ok(union) => {
            all.push(union);
            Ok(())
        }
        Err(refusal) => {
            all.append(&mut touched);
            Err(refusal)
        }
    }
}

/// Points `user` at somebody else's pin, if one holds all of `table`. It is never unregistered.
fn borrow_foreign(table: &HostTensor, ours: &[Pinned], user: &User) -> bool {
    let Ok(Some((pinned, address))) = find_pinned(user.context, user.host) else {
        return false;
    };
    // The driver may answer by the page, and so mistake the table for a neighbour that we pinned.
    let is_ours = ours.iter().any(|ours| overlap(&ours.registration.bytes, &pinned));
    let usable = !is_ours && covers(&pinned, &table.addresses());
    if usable {
        // The driver does not say whether a pin is read-only, but a mapped file's is likely to be.
        user.set(address, Pinning::Foreign, table.backing() != Backing::Mapped);
    }
    usable
}

/// Pins `storage` together with the ranges that it touches, whose users move to the new pin.
/// After a failure they are as they were.
fn pin_union(
    touched: &mut [Pinned],
    storage: &Buffer,
    facts: &Facts,
    user: &Arc<User>,
) -> Result<Pinned, Refusal> {
    let ranges = touched.iter().map(|pinned| &pinned.registration.bytes);
    let union = ranges.fold(storage.addresses(), |a, b| a.start.min(b.start)..a.end.max(b.end));
    let users: Vec<_> =
        touched.iter().flat_map(|pinned| &pinned.users).chain([user]).cloned().collect();
    let storages: Vec<_> =
        touched.iter().flat_map(|pinned| &pinned.storages).chain([storage]).cloned().collect();

    let drain = || access::write(&Span::new(union.clone(), None));
    let _drained = (!touched.is_empty()).then(drain).transpose()?;
    if users.iter().any(|user| user.frozen.load(Ordering::Acquire)) {
        return Err(Refusal::temporary(
            "a part of it is pinned for a table that a graph has captured; close that table, \
             or wrap the wider one first",
        ));
    }
    touched.iter_mut().for_each(|pinned| _ = pinned.registration.unregister());

    let is_read_only_file =
        |storage: &Buffer| storage.backing() == Backing::Mapped && !storage.is_writable();
    let writable = !storages.iter().any(is_read_only_file);
    let parts = mappings::parts_of(&union);
    let no_read_pin = why_no_read_pin(&parts, facts);
    // SAFETY: `storages` covers the union, and stays with the registration.
    let registered = unsafe { register(user.context, union, writable, no_read_pin.is_none()) };
    let pinned = registered.map_err(|failure| explain(failure, storage, no_read_pin)).and_then(
        |registration| {
            let pinned =
                Pinned { registration, storages, users, _private: PrivateBytes::of(&parts) };
            match pinned.users.iter().try_for_each(|user| user.point_at(&pinned.registration)) {
                Ok(()) => Ok(pinned),
                Err(refusal) => {
                    pinned.unpin();
                    Err(refusal)
                }
            }
        },
    );
    pinned.map_err(|refusal| {
        touched.iter_mut().for_each(|pinned| pinned.restore(user.context));
        // Do not retry if other pins were touched: each try risks losing them.
        Refusal { is_temporary: refusal.is_temporary && touched.is_empty(), ..refusal }
    })
}

/// Why the driver must not be asked to pin `parts` for reading only, with the remedy.
fn why_no_read_pin(parts: &[MappedPart], facts: &Facts) -> Option<&'static str> {
    if !facts.registers_read_only {
        return Some(
            "this GPU cannot pin a file's pages or read-only memory; open it with residency \
             \"load\", or copy the table",
        );
    }
    if parts.is_empty() {
        return Some("/proc/self/maps cannot be read to tell what it is; load or copy the table");
    }
    // Driver 580 on Linux 6.18 never returned from such a call.
    parts.iter().any(|part| part.is_private && part.has_file).then_some(
        "a private, read-only mapping of a file cannot be pinned safely; let hostgather open the \
         file, or copy the table",
    )
}

/// # Safety
/// As for [`Registration::new`].
unsafe fn register(
    context: PrimaryContext,
    bytes: Range<usize>,
    writable: bool,
    allows_read_pin: bool,
) -> Outcome<Registration> {
    // SAFETY: the bytes stay mapped, which is this function's own condition.
    let attempt = |read_only| unsafe { Registration::new(context, bytes.clone(), read_only) };
    match (writable, allows_read_pin) {
        // Try a write pin first, even for a table that refuses writes: under a read pin, a later
        // write to private memory may move the page and leave the GPU the old one. Linux refuses a
        // write pin on a disk file's pages.
        (true, true) => attempt(false).or_else(|failure| match failure.code {
            code::INVALID_VALUE => attempt(true),
            _ => Err(failure),
        }),
        (false, true) => attempt(true),
        (_, false) => attempt(false),
    }
}

fn explain(failure: Failure, storage: &Buffer, no_read_pin: Option<&str>) -> Refusal {
    let (len, backing) = (storage.addresses().len(), storage.backing());
    let is_file = backing == Backing::Mapped || !storage.is_writable();
    let cause = match (failure.code, no_read_pin) {
        (code::ALREADY_REGISTERED, _) => {
            "something else has pinned a part of it; pin all of it or none, or copy the table"
        }
        (code::OUT_OF_MEMORY, _) => {
            "the limit on pinned memory is likely used up (under WSL it can be as low as 1 GiB); \
             close other tables, or free host memory"
        }
        (code::INVALID_VALUE | code::NOT_SUPPORTED, Some(cause)) if is_file => cause,
        _ => "the driver does not pin this kind of memory; a copy of the table may do",
    };
    let words = Error::from(failure);
    Refusal {
        reason: format!("pinning {len} bytes of {backing} memory was refused: {cause} [{words}]"),
        is_temporary: !matches!(failure.code, code::INVALID_VALUE | code::NOT_SUPPORTED),
    }
}

fn is_on_disk(file: &File) -> bool {
    let mut system = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, and the call fills the struct if it succeeds.
    unsafe {
        libc::fstatfs(file.as_raw_fd(), system.as_mut_ptr()) != 0
            || !matches!(system.assume_init().f_type, libc::TMPFS_MAGIC | libc::HUGETLBFS_MAGIC)
    }
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
