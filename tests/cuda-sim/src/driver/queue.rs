//! Lazy execution: queued work runs only when a wait depends on it.

use std::ffi::c_void;
use std::fmt;

use super::copy::Transfer;
use super::memory::{Block, Memory};
use super::stream::Role;
use super::*;
use crate::footprint::Footprint;
use crate::ptx::{Fault, Launch, Region};
use crate::report;

/// The query of unfinished work that completes it, so that polling ends.
const PATIENCE: u32 = 64;

#[derive(Clone)]
pub enum Work {
    Transfer(Transfer),
    Kernel(Launch),
    Callback(unsafe extern "C" fn(*mut c_void), usize),
}

impl Work {
    pub fn uses(&self, block: &Block, memory: &Memory) -> bool {
        match self {
            Self::Transfer(transfer) => transfer.uses(block),
            Self::Callback(..) => false,
            Self::Kernel(launch) => {
                let words =
                    || launch.parameters.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
                // A block's first address may be there only as the end of its neighbour.
                let neighbour = memory.at(block.address - 1);
                let ends_neighbour =
                    neighbour.is_some_and(|n| words().any(|word| n.addresses().contains(&word)));
                words().any(|word| {
                    block.addresses().contains(&word) && !(word == block.address && ends_neighbour)
                })
            }
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Transfer(_) => write!(f, "a copy"),
            Self::Kernel(launch) => write!(f, "kernel {}", launch.kernel.name),
            Self::Callback(..) => write!(f, "a host callback"),
        }
    }
}

/// The moment at which a stream has run `count` operations.
#[derive(Clone, Copy)]
pub struct Mark {
    pub stream: Handle,
    pub count: u64,
}

pub struct Operation {
    pub work: Work,
    after: Vec<Mark>,
    queued_at: f64,
}

impl Operation {
    /// Whether this waits for `mark`, which is another stream's and has not been reached.
    pub fn follows(&self, mark: Mark) -> bool {
        self.after.iter().any(|after| after.stream == mark.stream && after.count >= mark.count)
    }
}

impl Driver {
    pub(super) fn reached(&self, mark: &Mark) -> bool {
        self.streams.get(&mark.stream).is_none_or(|stream| stream.completed >= mark.count)
    }

    /// What is unfinished of everything that a stream has been told to do or wait for.
    pub(super) fn frontier(&self, id: Handle) -> Vec<Mark> {
        let stream = &self.streams[&id];
        let end = Mark { stream: id, count: stream.completed + stream.queue.len() as u64 };
        stream.waits.iter().copied().chain([end]).filter(|mark| !self.reached(mark)).collect()
    }

    /// The frontiers of all of a context's streams, destroyed ones included.
    pub(super) fn context_frontier(&self, device: usize) -> Vec<Mark> {
        let streams = self.streams.iter().filter(|(_, stream)| stream.device == device);
        streams.flat_map(|(&id, _)| self.frontier(id)).collect()
    }

    /// Orders a stream's later work after `marks`.
    pub(super) fn order_after(&mut self, id: Handle, marks: Vec<Mark>) {
        let mut waits = std::mem::take(&mut self.stream_mut(id).waits);
        waits.extend(marks);
        waits.retain(|mark| !self.reached(mark));
        waits.sort_by_key(|mark| (mark.stream, std::cmp::Reverse(mark.count)));
        waits.dedup_by_key(|mark| mark.stream);
        self.stream_mut(id).waits = waits;
    }

    /// The legacy stream and a context's blocking streams wait for one another.
    pub(super) fn order_implicitly(&mut self, id: Handle) {
        let this = &self.streams[&id];
        let peers = self.streams.iter().filter(|(_, other)| {
            let one_is_legacy = (this.role == Role::Legacy) != (other.role == Role::Legacy);
            other.device == this.device && this.blocking && other.blocking && one_is_legacy
        });
        let marks = peers.flat_map(|(&peer, _)| self.frontier(peer)).collect();
        self.order_after(id, marks);
    }

    pub(super) fn submit(&mut self, id: Handle, work: Work) -> Result {
        if let Some(capture) = self.capture_of(id) {
            return capture.add(id, work);
        }
        self.order_implicitly(id);
        let is_eager = self.settings.eager_callbacks && matches!(work, Work::Callback(..));
        let queued_at = self.clock.now;
        let stream = self.stream_mut(id);
        let after = stream.waits.clone();
        stream.queue.push_back(Operation { work, after, queued_at });
        if is_eager {
            self.run_until(&self.frontier(id));
        }
        Ok(())
    }

    pub(super) fn wait_for_stream(&mut self, id: Handle) -> Result {
        let device = self.streams[&id].device;
        self.run_until(&self.frontier(id));
        self.health(device)
    }

    /// Answers a query of `marks`, of which `queries` have come before, and updates that count.
    pub(super) fn poll(&mut self, marks: &[Mark], queries: &mut u32) -> Result {
        *queries += 1;
        require(*queries >= PATIENCE || marks.iter().all(|mark| self.reached(mark)), NOT_READY)?;
        *queries = 0;
        self.run_until(marks);
        Ok(())
    }

    pub(super) fn run_until(&mut self, marks: &[Mark]) {
        let mut goals = marks.to_vec();
        while let Some(&goal) = goals.last() {
            if self.reached(&goal) {
                goals.pop();
                continue;
            }
            let next = &self.streams[&goal.stream].queue[0];
            match next.after.iter().find(|mark| !self.reached(mark)) {
                Some(&earlier) => goals.push(earlier),
                None => self.run_next(goal.stream),
            }
        }
    }

    fn run_next(&mut self, id: Handle) {
        let rivals = self.rivals(Mark { stream: id, count: self.streams[&id].completed + 1 });
        let stream = self.stream_mut(id);
        let operation = stream.queue.pop_front().expect("an unreached mark has work before it");
        let previous = Mark { stream: id, count: stream.completed };
        stream.completed += 1;
        let device = stream.device;
        if stream.queue.is_empty() {
            stream.queries = 0;
            if stream.role == Role::Destroyed {
                self.streams.remove(&id);
            }
        }
        if self.health(device).is_err() {
            return;
        }
        let (lines, sectors) = (self.traffic.lines, self.traffic.sectors);
        let mut footprint = Footprint::default();
        let recording = rivals.is_some().then_some(&mut footprint);
        if let Err(fault) = self.perform(&operation.work, device, recording) {
            report(format_args!("fault {} on device {device}: {}", fault.code, fault.message));
            self.contexts[device].fault = Some(fault.code);
        } else if let Some(rivals) = rivals {
            self.check_for_races(&operation.work, device, footprint, rivals);
        }
        let earlier = operation.after.into_iter().chain([previous]);
        let start = self.clock.after(operation.queued_at, earlier);
        let requested = (self.traffic.lines - lines, self.traffic.sectors - sectors);
        self.time((id, device), &operation.work, start, requested);
    }

    fn perform(
        &mut self,
        work: &Work,
        device: usize,
        footprint: Option<&mut Footprint>,
    ) -> std::result::Result<(), Fault> {
        match work {
            Work::Transfer(transfer) => transfer.run(&self.memory, device, footprint),
            Work::Kernel(launch) => {
                let reads_pageable = self.settings.profile.uses_host_page_tables();
                let find = |address| {
                    let region = self.memory.region(device, address);
                    region.or_else(|| reads_pageable.then(|| pageable_region(address))?)
                };
                self.traffic.tracing = self.settings.trace;
                // SAFETY: regions are live blocks, which nobody can release while the lock is held,
                // or mappings that the launch's caller must keep until it has run.
                unsafe { launch.run(&find, &mut self.traffic, footprint) }
            }
            &Work::Callback(function, argument) => {
                IN_CALLBACK.set(true);
                // SAFETY: the caller of cuLaunchHostFunc asked for exactly this call.
                unsafe { function(argument as *mut c_void) };
                IN_CALLBACK.set(false);
                Ok(())
            }
        }
    }
}

fn pageable_region(address: u64) -> Option<Region> {
    let mapping = maps::covering(address..address.checked_add(1)?)?.pop()?;
    mapping.readable.then_some(Region {
        start: mapping.range.start,
        len: mapping.range.end - mapping.range.start,
        bytes: mapping.range.start as *mut u8,
        scramble: 0,
        writable: mapping.writable,
        on_host: true,
    })
}
