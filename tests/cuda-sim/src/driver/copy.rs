//! Copies and fills.

use std::sync::Arc;

use super::memory::{Block, FIRST_DEVICE_ADDRESS, Kind, Memory};
use super::queue::Work;
use super::stream::LEGACY;
use super::*;
use crate::footprint::{Footprint, Use};
use crate::ptx::Fault;

pub const MAX_PITCH: u64 = (1 << 31) - 1;

#[derive(Clone)]
enum Place {
    /// Device or pinned memory, by its device address.
    Mapped(u64),
    Pageable(u64),
    /// A pageable source, which the driver reads before the call returns.
    Snapshot(Arc<[u8]>),
    Fill(u8),
}

#[derive(Clone)]
pub struct Transfer {
    to: Place,
    to_pitch: u64,
    from: Place,
    from_pitch: u64,
    width: u64,
    height: u64,
}

/// One end of a copy, as the caller names it.
#[derive(Clone, Copy)]
enum Pointer {
    Host(u64),
    Device(u64),
}

impl Transfer {
    pub fn uses(&self, block: &Block) -> bool {
        [&self.to, &self.from]
            .into_iter()
            .any(|place| matches!(place, Place::Mapped(at) if block.addresses().contains(at)))
    }

    /// The bytes that it takes from the host to a device.
    pub fn uploaded_bytes(&self, memory: &Memory) -> u64 {
        let is_upload = match self.from {
            Place::Mapped(at) => memory.at(at).is_some_and(|block| block.kind != Kind::Device),
            Place::Pageable(_) | Place::Snapshot(_) => true,
            Place::Fill(_) => false,
        };
        if is_upload { self.width * self.height } else { 0 }
    }

    fn span(&self, pitch: u64) -> u64 {
        (self.height - 1) * pitch + self.width
    }

    /// Looks the memory up afresh: a graph can replay a copy long after it was checked.
    pub fn run(
        &self,
        memory: &Memory,
        device: usize,
        mut footprint: Option<&mut Footprint>,
    ) -> std::result::Result<(), Fault> {
        let locate = |place: &Place, pitch| match *place {
            Place::Mapped(at) => (memory.region(device, at))
                .and_then(|region| Some((region.locate(at, self.span(pitch))?, region.scramble)))
                .ok_or_else(|| {
                    Fault::new(ILLEGAL_ADDRESS, format!("a copy uses released memory at {at:#x}"))
                }),
            Place::Pageable(at) => Ok((at as *mut u8, 0)),
            Place::Snapshot(ref bytes) => Ok((bytes.as_ptr().cast_mut(), 0)),
            Place::Fill(_) => Ok((std::ptr::null_mut(), 0)),
        };
        let (to, to_scramble) = locate(&self.to, self.to_pitch)?;
        let (from, from_scramble) = locate(&self.from, self.from_pitch)?;
        let (width, scramble) = (self.width as usize, to_scramble ^ from_scramble);
        for row in 0..self.height {
            let to = to.wrapping_add((row * self.to_pitch) as usize);
            let from = from.wrapping_add((row * self.from_pitch) as usize);
            if let Some(footprint) = &mut footprint {
                // Pageable memory is read or written before the call returns, so it cannot race.
                for (place, used, bytes) in
                    [(&self.to, Use::Write, to), (&self.from, Use::Read, from)]
                {
                    if matches!(place, Place::Mapped(_)) {
                        footprint.add(used, bytes, self.width);
                    }
                }
            }
            // SAFETY: mapped spans were checked just now, and a snapshot holds its span. A pageable
            // target is written before the call that named it returns.
            unsafe {
                if let Place::Fill(byte) = self.from {
                    to.write_bytes(byte ^ scramble, width);
                    continue;
                }
                to.copy_from(from, width);
                std::slice::from_raw_parts_mut(to, width)
                    .iter_mut()
                    .for_each(|byte| *byte ^= scramble);
            }
        }
        Ok(())
    }
}

impl Driver {
    /// A span must lie wholly inside one block, or wholly in pageable memory.
    fn place(&self, device: usize, pointer: Pointer, span: u64, written: bool) -> Result<Place> {
        let address = match pointer {
            Pointer::Device(address) => address,
            Pointer::Host(host) => {
                let range = host..host.checked_add(span).ok_or(INVALID_VALUE)?;
                let Some(pin) = self.memory.pinned(range.clone()) else {
                    require(maps::is_mapped(range), INVALID_VALUE)?;
                    return Ok(Place::Pageable(host));
                };
                pin.address + host.checked_sub(pin.host).ok_or(INVALID_VALUE)?
            }
        };
        let block = self.memory.at(address).ok_or(INVALID_VALUE)?;
        require(block.kind != Kind::Device || block.device == device, INVALID_VALUE)?;
        require(
            span <= block.addresses().end - address && (block.writable || !written),
            INVALID_VALUE,
        )?;
        Ok(Place::Mapped(address))
    }

    /// Queues `height` rows of `width` bytes; each end comes with its pitch.
    ///
    /// # Safety
    /// A pageable source must be readable, and a pageable target writable, during the call.
    unsafe fn copy(
        &mut self,
        stream: Handle,
        (to, to_pitch): (Pointer, u64),
        (from, from_pitch): (Pointer, u64),
        (width, height): (u64, u64),
    ) -> Result {
        let stream = self.stream_for_work(stream)?;
        if width == 0 || height == 0 {
            return Ok(());
        }
        let device = self.streams[&stream].device;
        let span = |pitch: u64| (height - 1).saturating_mul(pitch).saturating_add(width);
        let to = self.place(device, to, span(to_pitch), true)?;
        let from = self.place(device, from, span(from_pitch), false)?;
        let mut transfer = Transfer { to, to_pitch, from, from_pitch, width, height };

        let blocks = matches!(transfer.to, Place::Pageable(_));
        if blocks || matches!(transfer.from, Place::Pageable(_)) {
            self.forbid_while_capturing(stream)?;
        }
        if let Place::Pageable(host) = transfer.from {
            let mut bytes = Vec::with_capacity((width * height) as usize);
            for start in (0..height).map(|row| host + row * from_pitch) {
                // SAFETY: the caller promises that a pageable source is readable.
                bytes.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(start as *const u8, width as usize)
                });
            }
            (transfer.from, transfer.from_pitch) = (Place::Snapshot(bytes.into()), width);
        }
        self.submit(stream, Work::Transfer(transfer))?;
        if blocks { self.wait_for_stream(stream) } else { Ok(()) }
    }

    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn copy_and_wait(&mut self, to: Pointer, from: Pointer, len: u64) -> Result {
        self.syncs += 1;
        self.unsafe_under_capture()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(LEGACY, (to, len), (from, len), (len, 1)) }?;
        let stream = self.stream(LEGACY)?;
        self.wait_for_stream(stream)
    }

    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn copy_async(
        &mut self,
        stream: Handle,
        to: (Pointer, u64),
        from: (Pointer, u64),
        size: (u64, u64),
    ) -> Result {
        // A copy into pageable memory blocks, whatever its name says.
        if matches!(to.0, Pointer::Host(host) if self.memory.pinned(host..host.saturating_add(1)).is_none())
        {
            self.syncs += 1;
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(stream, to, from, size) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) -> Code {
    call_in_context("cuMemcpyHtoD_v2", |driver, _| {
        // SAFETY: the caller passes `len` readable bytes.
        unsafe { driver.copy_and_wait(Pointer::Device(to), Pointer::Host(from), len) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) -> Code {
    call_in_context("cuMemcpyDtoH_v2", |driver, _| {
        // SAFETY: the caller passes `len` writable bytes.
        unsafe { driver.copy_and_wait(Pointer::Host(to), Pointer::Device(from), len) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Code {
    call_in_context("cuMemcpyHtoDAsync_v2", |driver, _| {
        // SAFETY: the caller passes `len` readable bytes.
        unsafe {
            driver.copy_async(
                stream,
                (Pointer::Device(to), len),
                (Pointer::Host(from), len),
                (len, 1),
            )
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Code {
    call_in_context("cuMemcpyDtoHAsync_v2", |driver, _| {
        // SAFETY: the caller passes `len` writable bytes.
        unsafe {
            driver.copy_async(
                stream,
                (Pointer::Host(to), len),
                (Pointer::Device(from), len),
                (len, 1),
            )
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Code {
    call_in_context("cuMemcpyDtoDAsync_v2", |driver, _| {
        // SAFETY: neither end is pageable.
        unsafe {
            driver.copy_async(
                stream,
                (Pointer::Device(to), len),
                (Pointer::Device(from), len),
                (len, 1),
            )
        }
    })
}

/// Half of `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    x: u64,
    y: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

#[repr(C)]
struct Memcpy2D {
    from: Side,
    to: Side,
    width: u64,
    height: u64,
}

impl Side {
    fn end(&self, width: u64) -> Result<(Pointer, u64)> {
        require((self.x.saturating_add(width)..=MAX_PITCH).contains(&self.pitch), INVALID_VALUE)?;
        let start = |base: u64| {
            base.saturating_add(self.y.saturating_mul(self.pitch)).saturating_add(self.x)
        };
        const HOST: u32 = 1;
        const DEVICE: u32 = 2;
        const UNIFIED: u32 = 4;
        let pointer = match self.memory_type {
            HOST => Pointer::Host(start(self.host)),
            UNIFIED if self.device < FIRST_DEVICE_ADDRESS => Pointer::Host(start(self.device)),
            DEVICE | UNIFIED => Pointer::Device(start(self.device)),
            _ => return Err(INVALID_VALUE),
        };
        Ok((pointer, self.pitch))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: Option<&Memcpy2D>, stream: Handle) -> Code {
    call_in_context("cuMemcpy2DAsync_v2", |driver, _| {
        let copy = copy.ok_or(INVALID_VALUE)?;
        let (to, from) = (copy.to.end(copy.width)?, copy.from.end(copy.width)?);
        // SAFETY: the caller promises that pageable rows are as it describes them.
        unsafe { driver.copy_async(stream, to, from, (copy.width, copy.height)) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: u64, stream: Handle) -> Code {
    call_in_context("cuMemsetD8Async", |driver, device| {
        let stream = driver.stream_for_work(stream)?;
        if len == 0 {
            return Ok(());
        }
        let to = driver.place(device, Pointer::Device(to), len, true)?;
        let fill = Transfer {
            to,
            to_pitch: len,
            from: Place::Fill(byte),
            from_pitch: len,
            width: len,
            height: 1,
        };
        driver.submit(stream, Work::Transfer(fill))
    })
}
