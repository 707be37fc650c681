//! A kernel's loads and stores: each is checked, and those from the host are counted.

use std::collections::VecDeque;

use super::*;
use crate::codes::{ILLEGAL_ADDRESS, MISALIGNED_ADDRESS};
use crate::cost::SPAN_BYTES;
use crate::footprint::{Footprint, Use};

const LINE: u64 = 128;
const SECTOR: u64 = 32;

/// A run of addresses that a kernel may use.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    pub bytes: *mut u8,
    /// Each byte is stored XORed with this.
    pub scramble: u8,
    pub writable: bool,
    pub on_host: bool,
}

impl Region {
    pub fn locate(&self, address: u64, len: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.start);
        (offset < self.len && len <= self.len - offset)
            .then(|| self.bytes.wrapping_add(offset as usize))
    }

    /// Whether other launches can reach it, unlike parameters, shared and local memory.
    fn is_global(&self) -> bool {
        self.start < Space::Param.window()
    }

    fn over(space: Space, bytes: &mut [u8]) -> Self {
        let writable = space != Space::Param;
        Self {
            start: space.window(),
            len: bytes.len() as u64,
            bytes: bytes.as_mut_ptr(),
            scramble: 0,
            writable,
            on_host: false,
        }
    }
}

/// What kernels have executed, and what they have requested from host memory.
#[derive(Default)]
pub struct Traffic {
    /// PTX instructions, each counted once for a warp however many of its lanes take part.
    pub instructions: u64,
    pub lines: u64,
    pub sectors: u64,
    pub tracing: bool,
    /// A line's host address, the mask of its sectors, and the width of the access.
    pub trace: VecDeque<[u64; 3]>,
    /// What the running kernel has needed translated.
    pub spans: Vec<SpanRead>,
}

/// A span of the host's memory that a warp loaded from.
#[derive(PartialEq)]
pub struct SpanRead {
    /// How many loads from the host the warp had made before.
    pub turn: u32,
    pub span: u64,
}

/// Memory as the running block sees it.
pub struct Memory<'a> {
    find: &'a dyn Fn(u64) -> Option<Region>,
    found: Vec<Region>,
    pub traffic: &'a mut Traffic,
    footprint: Option<&'a mut Footprint>,
    parameters: Vec<u8>,
    shared: Vec<u8>,
    local: Vec<u8>,
    local_bytes: usize,
    /// The block's index of the running warp's first thread.
    pub first_thread: usize,
    /// How many loads from the host each warp of the block has made.
    turns: [u32; WARP],
}

/// An access that has passed its checks.
#[derive(Clone, Copy)]
struct Checked {
    bytes: *mut u8,
    scramble: u64,
    on_host: bool,
    element: Type,
}

impl Checked {
    #[inline(always)]
    fn read(self, index: usize) -> u64 {
        // SAFETY: `Memory::check` found the whole access inside a live region.
        let raw = unsafe {
            match self.element.bits {
                8 => self.bytes.add(index).read().into(),
                16 => self.bytes.cast::<u16>().add(index).read_unaligned().into(),
                32 => self.bytes.cast::<u32>().add(index).read_unaligned().into(),
                _ => self.bytes.cast::<u64>().add(index).read_unaligned(),
            }
        };
        self.element.extend(raw ^ self.scramble)
    }

    #[inline(always)]
    fn write(self, index: usize, value: u64) {
        let raw = value ^ self.scramble;
        // SAFETY: `Memory::check` found the whole access inside a live, writable region.
        unsafe {
            match self.element.bits {
                8 => self.bytes.add(index).write(raw as u8),
                16 => self.bytes.cast::<u16>().add(index).write_unaligned(raw as u16),
                32 => self.bytes.cast::<u32>().add(index).write_unaligned(raw as u32),
                _ => self.bytes.cast::<u64>().add(index).write_unaligned(raw),
            }
        }
    }
}

impl<'a> Memory<'a> {
    /// # Safety
    /// The regions that `find` gives must stay valid for as long as this lives.
    pub unsafe fn new(
        launch: &Launch,
        find: &'a dyn Fn(u64) -> Option<Region>,
        traffic: &'a mut Traffic,
        footprint: Option<&'a mut Footprint>,
    ) -> Self {
        let local_bytes = launch.kernel.local_bytes as usize;
        Self {
            find,
            found: Vec::new(),
            traffic,
            footprint,
            parameters: launch.parameters.clone(),
            shared: vec![0; launch.shared_bytes as usize],
            local: vec![0; local_bytes * volume(launch.block) as usize],
            local_bytes,
            first_thread: 0,
            turns: [0; WARP],
        }
    }

    pub fn start_block(&mut self) {
        self.shared.fill(POISON);
        self.local.fill(POISON);
        self.turns.fill(0);
    }

    fn region(&mut self, space: Space, address: u64, lane: usize) -> Option<Region> {
        let within =
            |window: Space| space != Space::Global && address >> 32 == window.window() >> 32;
        if within(Space::Param) {
            return Some(Region::over(Space::Param, &mut self.parameters));
        }
        if within(Space::Shared) {
            return Some(Region::over(Space::Shared, &mut self.shared));
        }
        if within(Space::Local) {
            let start = (self.first_thread + lane) * self.local_bytes;
            return Some(Region::over(Space::Local, &mut self.local[start..][..self.local_bytes]));
        }
        let known = self.found.iter().find(|region| region.locate(address, 1).is_some());
        known.copied().or_else(|| (self.find)(address).inspect(|&region| self.found.push(region)))
    }

    /// `recent` carries a region from one lane to the next, which nearly always uses the same.
    #[inline(always)]
    fn check(
        &mut self,
        access: &Access,
        base: u64,
        lane: usize,
        used: Use,
        recent: &mut Option<Region>,
    ) -> Result<Checked> {
        let address = match (access.space, base.wrapping_add(access.offset)) {
            (Space::Generic | Space::Global, address) => address,
            (space, offset) => space.window() | (offset & 0xffff_ffff),
        };
        let width = (access.element.bytes() * access.count) as u64;
        let write = used != Use::Read;
        let refuse = |code, why| Err(refusal(code, lane, write, width, address, why));
        if address & (width - 1) != 0 {
            return refuse(MISALIGNED_ADDRESS, "is misaligned");
        }
        if recent.is_none_or(|region| {
            region.start == Space::Local.window() || region.locate(address, 1).is_none()
        }) {
            *recent = self.region(access.space, address, lane);
        }
        let Some(region) = recent else {
            return refuse(ILLEGAL_ADDRESS, "is outside all memory that this device can reach");
        };
        let Some(bytes) = region.locate(address, width) else {
            return refuse(ILLEGAL_ADDRESS, "runs past the end of its memory");
        };
        if write && !region.writable {
            return refuse(ILLEGAL_ADDRESS, "is to read-only memory");
        }
        if let Some(footprint) = &mut self.footprint
            && region.is_global()
        {
            footprint.add(used, bytes, width);
        }
        let scramble = u64::from_ne_bytes([region.scramble; 8]);
        Ok(Checked { bytes, scramble, on_host: region.on_host, element: access.element })
    }

    pub fn load(
        &mut self,
        access: &Access,
        registers: &mut [Lanes],
        to: &[Slot; 4],
        active: Mask,
    ) -> Result {
        let mut recent = None;
        let (mut lines, mut line_count) = ([(0, 0u8); WARP], 0);
        for lane in lanes_of(active) {
            let checked =
                self.check(access, registers[access.base][lane], lane, Use::Read, &mut recent)?;
            for (index, &slot) in to[..access.count].iter().enumerate() {
                registers[slot][lane] = checked.read(index);
            }
            if checked.on_host {
                let host = checked.bytes as u64;
                let line = host - host % LINE;
                let entry = lines[..line_count]
                    .iter()
                    .rposition(|seen| seen.0 == line)
                    .unwrap_or(line_count);
                line_count = line_count.max(entry + 1);
                lines[entry] = (line, lines[entry].1 | 1 << (host % LINE / SECTOR));
            }
        }
        let turn = &mut self.turns[self.first_thread / WARP];
        for &(line, sectors) in &lines[..line_count] {
            let read = SpanRead { turn: *turn, span: line / SPAN_BYTES };
            if self.traffic.spans.last() != Some(&read) {
                self.traffic.spans.push(read);
            }
            self.traffic.lines += 1;
            self.traffic.sectors += u64::from(sectors.count_ones());
            if self.traffic.tracing {
                let width = access.element.bytes() * access.count;
                self.traffic.trace.push_back([line, sectors.into(), width as u64]);
            }
        }
        *turn += u32::from(line_count > 0);
        Ok(())
    }

    pub fn store(
        &mut self,
        access: &Access,
        registers: &[Lanes],
        from: &[Slot; 4],
        active: Mask,
    ) -> Result {
        let mut recent = None;
        for lane in lanes_of(active) {
            let checked =
                self.check(access, registers[access.base][lane], lane, Use::Write, &mut recent)?;
            for (index, &slot) in from[..access.count].iter().enumerate() {
                checked.write(index, registers[slot][lane]);
            }
        }
        Ok(())
    }

    /// Replaces the value that one lane addresses, and gives the old one.
    pub fn update(
        &mut self,
        access: &Access,
        base: u64,
        lane: usize,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64> {
        let checked = self.check(access, base, lane, Use::Atomic, &mut None)?;
        let old = checked.read(0);
        checked.write(0, change(old));
        Ok(old)
    }
}

#[cold]
fn refusal(code: Code, lane: usize, write: bool, width: u64, address: u64, why: &str) -> Fault {
    let what = if write { "store" } else { "load" };
    Fault::new(code, format!("lane {lane}'s {what} of {width} bytes at {address:#x} {why}"))
}
