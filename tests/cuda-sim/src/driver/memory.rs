//! The address space that devices see, and device allocations.

use std::fmt;
use std::ops::Range;

use super::*;
use crate::ptx::{POISON, Region};

/// Made-up addresses start above anything that Linux hands out, so the host faults on them.
pub const FIRST_DEVICE_ADDRESS: u64 = 1 << 48;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    HostAlloc,
    Registered,
}

pub struct Block {
    pub kind: Kind,
    /// The device whose context made it.
    pub device: usize,
    /// Where devices see it.
    pub address: u64,
    /// Where its bytes are in this process.
    pub host: u64,
    pub len: u64,
    pub writable: bool,
    /// Of the file behind a registration's first byte, to notice a remapping.
    pub inode: u64,
    pub id: Handle,
}

impl Block {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.len
    }

    pub fn host_range(&self) -> Range<u64> {
        self.host..self.host + self.len
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (what, at) = match self.kind {
            Kind::Device => ("device allocation", self.address),
            Kind::HostAlloc => ("pinned allocation", self.host),
            Kind::Registered => ("registration", self.host),
        };
        write!(f, "{what} of {} bytes at {at:#x}", self.len)
    }
}

#[derive(Default)]
pub struct Memory {
    /// By device address.
    blocks: BTreeMap<u64, Block>,
    addresses_issued: u64,
}

impl Memory {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values()
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Block> {
        self.blocks().filter(move |block| block.kind == kind)
    }

    pub fn bytes(&self, kind: Kind) -> u64 {
        self.of_kind(kind).map(|block| block.len).sum()
    }

    pub fn insert(&mut self, block: Block) {
        self.blocks.insert(block.address, block);
    }

    pub fn at(&self, address: u64) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        block.addresses().contains(&address).then_some(block)
    }

    /// A pinned block that overlaps a range of host addresses.
    pub fn pinned(&self, range: Range<u64>) -> Option<&Block> {
        self.blocks().find(|block| {
            block.kind != Kind::Device
                && block.host < range.end
                && range.start < block.host + block.len
        })
    }

    /// Page-aligned device addresses, never used before and not adjoining any others.
    pub fn fresh_addresses(&mut self, len: u64) -> u64 {
        const GAP: u64 = 1 << 21;
        let start = FIRST_DEVICE_ADDRESS + self.addresses_issued;
        self.addresses_issued += len.next_multiple_of(GAP) + 2 * GAP;
        start
    }

    /// The memory round `address`, if `device` can reach it.
    pub fn region(&self, device: usize, address: u64) -> Option<Region> {
        let block = self.at(address)?;
        let on_device = block.kind == Kind::Device;
        if block.kind == Kind::Registered && !maps::is_mapped(block.host_range()) {
            misuse(format_args!("the {block} was unmapped while registered"));
        }
        (!on_device || block.device == device).then_some(Region {
            start: block.address,
            len: block.len,
            bytes: block.host as *mut u8,
            // Untouched pages are zero, so they read as poison and cost nothing.
            scramble: if on_device { POISON } else { 0 },
            writable: block.writable,
            on_host: !on_device,
        })
    }

    fn free_on(&self, device: usize, capacity: u64) -> u64 {
        let owned = self.of_kind(Kind::Device).filter(|block| block.device == device);
        capacity.saturating_sub(owned.map(|block| block.len).sum())
    }
}

const SPARSE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

pub fn map_sparse(len: u64) -> Result<u64> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new anonymous mapping disturbs nothing.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), len as usize, access, SPARSE, -1, 0) };
    require(start != libc::MAP_FAILED, OUT_OF_MEMORY)?;
    // SAFETY: the advice is about our own mapping. It keeps scattered writes from costing 2 MiB each.
    unsafe { libc::madvise(start, len as usize, libc::MADV_NOHUGEPAGE) };
    Ok(start as u64)
}

impl Driver {
    /// Forgets the block at a device address. Nothing waits for queued work first.
    pub(super) fn release(&mut self, address: u64) {
        let block = &self.memory.blocks[&address];
        let mut queued = self.streams.values().flat_map(|stream| &stream.queue);
        if let Some(user) = queued.find(|op| op.work.uses(block, &self.memory)) {
            misuse(format_args!("the {block} was released under queued work ({})", user.work));
        }
        let (bytes, len) = (block.host as *mut libc::c_void, block.len as usize);
        match block.kind {
            // SAFETY: `map_sparse` made this mapping, and only this block refers to it.
            Kind::Device => _ = unsafe { libc::munmap(bytes, len) },
            Kind::HostAlloc => {
                // SAFETY: as above. The addresses stay reserved, so that a use after free faults.
                _ = unsafe {
                    libc::mmap(bytes, len, libc::PROT_NONE, SPARSE | libc::MAP_FIXED, -1, 0)
                }
            }
            Kind::Registered => {
                if maps::covering(block.host_range()).is_none_or(|now| now[0].inode != block.inode)
                {
                    misuse(format_args!("the {block} was unmapped while registered"));
                }
            }
        }
        self.memory.blocks.remove(&address);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    call_in_context("cuMemGetInfo_v2", |driver, device| {
        let capacity = driver.settings.device_bytes;
        put(free, driver.memory.free_on(device, capacity))?;
        put(total, capacity)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: Out<u64>, len: u64) -> Code {
    call_in_context("cuMemAlloc_v2", |driver, device| {
        driver.unsafe_under_capture()?;
        require(len > 0 && pointer.is_some(), INVALID_VALUE)?;
        require(len <= driver.memory.free_on(device, driver.settings.device_bytes), OUT_OF_MEMORY)?;
        let host = map_sparse(len)?;
        // Aligned to the 256 bytes that CUDA promises, and no further.
        let address = driver.memory.fresh_addresses(len) + 256;
        let id = driver.new_handle();
        driver.memory.insert(Block {
            kind: Kind::Device,
            device,
            address,
            host,
            len,
            writable: true,
            inode: 0,
            id,
        });
        put(pointer, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    call_in_context("cuMemFree_v2", |driver, _| {
        driver.unsafe_under_capture()?;
        let block = driver.memory.at(address).ok_or(INVALID_VALUE)?;
        require(block.kind == Kind::Device && block.address == address, INVALID_VALUE)?;
        driver.release(address);
        Ok(())
    })
}

/// Unknown memory is no error here: every answer is zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    ids: *const u32,
    answers: *const *mut u8,
    pointer: u64,
) -> Code {
    call_in_context("cuPointerGetAttributes", |driver, _| {
        require(count > 0 && !ids.is_null() && !answers.is_null(), INVALID_VALUE)?;
        let memory = &driver.memory;
        let found = (memory.at(pointer).map(|block| (block, block.address))).or_else(|| {
            memory.pinned(pointer..pointer.saturating_add(1)).map(|block| (block, block.host))
        });
        let fact = |read: &dyn Fn(&Block, u64) -> u64| {
            found.map_or(0, |(block, base)| read(block, pointer - base))
        };
        for index in 0..count as usize {
            // SAFETY: both arrays have `count` entries.
            let (id, answer) = unsafe { (*ids.add(index), *answers.add(index)) };
            let (value, size) = match id {
                1 => (fact(&|block, _| context::context_handle(block.device) as u64), 8),
                2 => (fact(&|block, _| if block.kind == Kind::Device { 2 } else { 1 }), 4),
                3 => (fact(&|block, offset| block.address + offset), 8),
                4 => (
                    fact(&|block, offset| {
                        if block.kind == Kind::Device { 0 } else { block.host + offset }
                    }),
                    8,
                ),
                7 => (fact(&|block, _| block.id as u64), 8),
                8 => (0, 4), // IS_MANAGED
                9 => (fact(&|block, _| block.device as u64), 4),
                11 => (fact(&|_, offset| pointer - offset), 8),
                12 => (fact(&|block, _| block.len), 8),
                _ => return Err(INVALID_VALUE),
            };
            require(!answer.is_null(), INVALID_VALUE)?;
            // SAFETY: the caller provides room for the attribute's documented type, of `size` bytes.
            unsafe { answer.copy_from(value.to_le_bytes().as_ptr(), size) };
        }
        Ok(())
    })
}
