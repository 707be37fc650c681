//! Bad ids that kernels met, kept for each stream and feature until someone asks.
//!
//! The records are pinned host memory, so looking at one costs a load and no driver call.

use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam::queue::ArrayQueue;

use super::{InFlight, Pinned};
use crate::backend::interface::{Accelerator, BAD_OFFSET, FaultRecord, FaultSlot, StreamKey};
use crate::os::messages::{UNSEEN, send};
use crate::{Error, Result};

const RECORDS_PER_PAGE: usize = 4096 / size_of::<FaultRecord>();
const NO_FAULT: u64 = u64::MAX;

/// Where the host functions of one stream leave their first error. It takes no lock. They cannot use
/// the kernels' record, since a device's atomics do not exclude the host's.
#[derive(Clone)]
pub(crate) struct LateErrors(Arc<ArrayQueue<Error>>);

impl LateErrors {
    pub(crate) fn report(&self, error: Error) {
        _ = self.0.push(error);
    }
}

/// One table's records on one device.
///
/// Its owner keeps it locked from choosing a record until the kernel's fence is in the table's
/// [`InFlight`], and drops it only after that work has run.
pub(crate) struct Faults {
    accelerator: &'static dyn Accelerator,
    table_rows: usize,
    /// Each with its address on the device, which would cost a driver call to ask for again.
    pages: Vec<(Pinned, u64)>,
    /// The user of each record, in order.
    users: Vec<StreamKey>,
    /// For each record, the feature that an error names.
    features: Vec<Option<Arc<str>>>,
    late: Vec<(StreamKey, LateErrors)>,
}

impl Faults {
    pub(crate) fn new(accelerator: &'static dyn Accelerator, table_rows: usize) -> Result<Self> {
        let (pages, users, features, late) = Default::default();
        let mut faults = Self { accelerator, table_rows, pages, users, features, late };
        faults.add_page()?;
        Ok(faults)
    }

    fn add_page(&mut self) -> Result<()> {
        let bytes = RECORDS_PER_PAGE * size_of::<FaultRecord>();
        let page = Pinned::allocate(self.accelerator, bytes)?;
        // SAFETY: the page is new and that long. All ones make each position `NO_FAULT`.
        unsafe { page.start().write_bytes(0xFF, bytes) };
        let on_device = self.accelerator.address_of_pinned(page.start())?;
        self.pages.push((page, on_device));
        Ok(())
    }

    fn record(&self, index: usize) -> NonNull<FaultRecord> {
        let page = self.pages[index / RECORDS_PER_PAGE].0.start().cast::<FaultRecord>();
        // SAFETY: a page holds that many records.
        unsafe { page.add(index % RECORDS_PER_PAGE) }
    }

    fn is_set(&self, index: usize) -> bool {
        // SAFETY: the record is live and aligned. Volatile, because a device may be writing it.
        unsafe { (&raw const (*self.record(index).as_ptr()).position).read_volatile() != NO_FAULT }
    }

    fn first_set(&self, wanted: impl Fn(StreamKey) -> bool) -> Option<usize> {
        (0..self.users.len()).find(|&index| wanted(self.users[index]) && self.is_set(index))
    }

    /// The record for a kernel that is about to be queued on `stream`.
    pub(crate) fn record_for(
        &mut self,
        stream: StreamKey,
        feature: Option<&Arc<str>>,
        in_flight: &InFlight,
    ) -> Result<FaultSlot> {
        let mut records = self.users.iter().zip(&self.features);
        let index =
            match records.position(|(&user, name)| (user, name.as_ref()) == (stream, feature)) {
                Some(known) => known,
                None => self.admit(stream, feature, in_flight)?,
            };
        let offset = index % RECORDS_PER_PAGE * size_of::<FaultRecord>();
        let on_device = self.pages[index / RECORDS_PER_PAGE].1 + offset as u64;
        Ok(FaultSlot { on_host: self.record(index), on_device })
    }

    fn admit(
        &mut self,
        stream: StreamKey,
        feature: Option<&Arc<str>>,
        in_flight: &InFlight,
    ) -> Result<usize> {
        // A graph may write its record at any time, so that one never passes to another stream.
        // Another record of this stream may be for an earlier part of the same launch.
        let unused = self.users.iter().enumerate().position(|(index, &old)| {
            old != stream
                && !old.is_capture()
                && in_flight.has_passed(|s| s == old)
                && !self.is_set(index)
        });
        if let Some(index) = unused {
            (self.users[index], self.features[index]) = (stream, feature.cloned());
            return Ok(index);
        }
        if self.users.len() == self.pages.len() * RECORDS_PER_PAGE {
            self.add_page()?;
        }
        self.users.push(stream);
        self.features.push(feature.cloned());
        Ok(self.users.len() - 1)
    }

    /// For host functions that are about to be queued beside `stream`.
    pub(crate) fn late_errors(&mut self, stream: StreamKey) -> LateErrors {
        self.late.retain(|(_, LateErrors(late))| Arc::strong_count(late) > 1 || !late.is_empty());
        let known = self.late.iter().position(|&(user, _)| user == stream);
        let index = known.unwrap_or_else(|| {
            self.late.push((stream, LateErrors(Arc::new(ArrayQueue::new(1)))));
            self.late.len() - 1
        });
        self.late[index].1.clone()
    }

    /// Raises, once, the first fault recorded on the streams that `wanted` picks. If there is none,
    /// it does not wait.
    pub(crate) fn raise(
        &mut self,
        wanted: impl Fn(StreamKey) -> bool,
        in_flight: &InFlight,
    ) -> Result<()> {
        let late = self.late.iter().find(|(user, late)| wanted(*user) && !late.0.is_empty());
        let set = self.first_set(&wanted).map(|index| self.users[index]);
        let Some(user) = set.or(late.map(|&(user, _)| user)) else { return Ok(()) };
        // Wait first: the kernel may still record a lower position.
        match user.is_capture() {
            true => self.accelerator.synchronize()?,
            false => in_flight.wait_for(|stream| stream == user)?,
        }
        let late =
            self.late.iter().find(|(stream, _)| *stream == user).and_then(|(_, late)| late.0.pop());
        // In a split call the kernel's ids precede the CPU's.
        let Some(index) = self.first_set(|stream| stream == user) else {
            return late.map_or(Ok(()), Err);
        };
        let record = self.record(index).as_ptr();
        // SAFETY: the record is live and aligned, its kernels have run, and `&mut self` keeps new
        // ones from being queued. `Stream::from_raw` has the caller keep a graph's replays away.
        let fault @ FaultRecord { position, .. } = unsafe { record.read_volatile() };
        // SAFETY: as above.
        unsafe { (&raw mut (*record).position).write_volatile(NO_FAULT) };
        if position & BAD_OFFSET != 0 {
            return Err(Error::BadOffset { index: (position ^ BAD_OFFSET) as usize });
        }
        Err(Error::IdOutOfRange {
            id: fault.id(),
            position: position as usize,
            rows: self.table_rows,
            feature: self.features[index].clone(),
        })
    }

    /// Logs the faults that nobody was told of. All work has run.
    pub(crate) fn log_unseen(&mut self, in_flight: &InFlight) {
        // Forget which records are a graph's: raising those synchronises the device, which a
        // finaliser must not do.
        self.users.fill(StreamKey::Default);
        for _ in 0..self.users.len() + self.late.len() {
            if let Err(error) = self.raise(|_| true, in_flight) {
                send(log::Level::Warn, UNSEEN, format!("{error}, and nothing checked for it"));
            }
        }
    }
}
