//! Moving one 64-byte cache line, in each instruction set.

pub(super) const LINE: usize = 64;

/// The vector instructions that copies use. Holding one proves that this CPU has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InstructionSet(pub(super) Vectors);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vectors {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl InstructionSet {
    /// Those that this CPU has, the fastest first.
    #[inline]
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            (
                Vectors::Avx512,
                is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("f16c"),
            ),
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")),
            (Vectors::Portable, true),
        ];
        candidates.into_iter().filter_map(|(vectors, present)| present.then_some(Self(vectors)))
    }

    #[inline]
    pub(crate) fn best() -> Self {
        Self::available().next().expect("the portable one is always there")
    }

    /// Runs `work` compiled for these instructions, as far as it is marked `#[inline(always)]`.
    #[inline]
    pub(crate) fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            Vectors::Portable => work(),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `self` proves that the CPU has them.
            Vectors::Avx2 => unsafe { x86::with_avx2(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Vectors::Avx512 => unsafe { x86::with_avx512(work) },
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn name(self) -> &'static str {
        match self.0 {
            Vectors::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512 => "AVX-512",
        }
    }
}

/// A line in registers.
///
/// # Safety
/// Every function needs the CPU to have the instruction set, and its pointers to be valid for the
/// bytes that it names.
pub(super) trait Line: Copy {
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);

    /// Stores to an aligned line without bringing it into the caches. [`end_streaming`] must follow.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: `stream` requires of its caller all that `store` does.
        unsafe { self.store(to) }
    }

    /// The `LINE - head` bytes that end at `before`, then `head` bytes from `after`. A whole line
    /// must be readable at each.
    #[inline(always)]
    unsafe fn seam(before: *const u8, after: *const u8, head: usize) -> Self {
        // SAFETY: both lines are readable, and `head` is less than a line, so the last load is in `both`.
        unsafe {
            let both = [Self::load(before.sub(LINE)), Self::load(after)];
            Self::load(both.as_ptr().cast::<u8>().add(head))
        }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Portable([u8; LINE]);

impl Line for Portable {
    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: `from` is readable for a line, and the type needs no alignment.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: as in `load`.
        unsafe { to.cast::<Self>().write(self) }
    }
}

/// Prefetches lines, into the cache level at which this CPU can have the most misses in flight.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    to_first_level: bool,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    will_write: bool,
}

impl Prefetcher {
    #[inline]
    pub(super) fn new() -> Self {
        // Intel's first level has few miss buffers. AMD's, the only cores with SSE4a, has many.
        #[cfg(target_arch = "x86_64")]
        return Self { to_first_level: is_x86_feature_detected!("sse4a"), will_write: false };
        #[cfg(not(target_arch = "x86_64"))]
        Self { to_first_level: false, will_write: false }
    }

    /// A prefetcher for lines that will be written. Where it can, it also takes them from other
    /// cores' caches, which a store would otherwise have to wait for.
    #[inline(always)]
    pub(super) fn for_writing(self) -> Self {
        Self { will_write: true, ..self }
    }

    /// Whether the L1 cache can have a hundred or more misses in flight. If so, prefetch whole
    /// rows far ahead, and for nothing else.
    #[inline(always)]
    pub(super) fn is_deep(self) -> bool {
        self.to_first_level
    }

    /// Runs `work`, which is compiled once for each cache, so that no request in it has to choose.
    #[inline(always)]
    pub(super) fn chosen_once(self, work: impl FnOnce(Self)) {
        match self.to_first_level {
            true => work(Self { to_first_level: true, ..self }),
            false => work(Self { to_first_level: false, ..self }),
        }
    }

    /// Prefetches a row's lines, or only the first ones of a long row, whose rest the hardware
    /// prefetches.
    #[inline(always)]
    pub(super) fn ask_for_row(self, start: *const u8, bytes: usize) {
        let (mut line, end) =
            (start.map_addr(|at| at & !(LINE - 1)), start.wrapping_add(bytes.min(4096)));
        while line < end {
            self.ask(line);
            line = line.wrapping_add(LINE);
        }
    }

    /// `address` need not be valid.
    #[inline(always)]
    pub(super) fn ask(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        if self.to_first_level && self.will_write {
            // SAFETY: every x86-64 CPU from AMD has the instruction, and it cannot fault.
            return unsafe {
                std::arch::asm!("prefetchw [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
            };
        }
        if self.to_first_level {
            return prefetch_near(address);
        }
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has the instruction, and it cannot fault.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: every 64-bit Arm CPU has the instruction, and it cannot fault.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Asks for a line in the first-level cache, where output is written. `address` need not be valid.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm CPU has the instruction, and it cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Whether a core streams more slowly than it stores. Those of Skylake, Cascade Lake and Cooper
/// Lake servers do, and off x86 there is no streaming here.
#[inline]
pub(super) fn streams_slowly() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bw") && !is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// Orders streamed lines before whatever this thread does next.
#[inline(always)]
pub(super) fn end_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use super::{LINE, Line};

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[target_feature(enable = "avx512bw,f16c")]
    pub(super) fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub(in super::super) struct Avx2([__m256i; 2]);

    impl Line for Avx2 {
        #[inline(always)]
        unsafe fn load(from: *const u8) -> Self {
            // SAFETY: the CPU has AVX2, and `from` is readable for a line.
            unsafe {
                Self([_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast())])
            }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut u8) {
            // SAFETY: the CPU has AVX2, and `to` is writable for a line.
            unsafe {
                _mm256_storeu_si256(to.cast(), self.0[0]);
                _mm256_storeu_si256(to.add(32).cast(), self.0[1]);
            }
        }

        #[inline(always)]
        unsafe fn stream(self, to: *mut u8) {
            // SAFETY: the CPU has AVX2, and `to` is aligned and writable for a line.
            unsafe {
                _mm256_stream_si256(to.cast(), self.0[0]);
                _mm256_stream_si256(to.add(32).cast(), self.0[1]);
            }
        }
    }

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub(in super::super) struct Avx512(__m512i);

    impl Line for Avx512 {
        #[inline(always)]
        unsafe fn load(from: *const u8) -> Self {
            // SAFETY: the CPU has AVX-512, and `from` is readable for a line.
            unsafe { Self(_mm512_loadu_si512(from.cast())) }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut u8) {
            // SAFETY: the CPU has AVX-512, and `to` is writable for a line.
            unsafe { _mm512_storeu_si512(to.cast(), self.0) }
        }

        #[inline(always)]
        unsafe fn stream(self, to: *mut u8) {
            // SAFETY: the CPU has AVX-512, and `to` is aligned and writable for a line.
            unsafe { _mm512_stream_si512(to.cast(), self.0) }
        }

        #[inline(always)]
        unsafe fn seam(before: *const u8, after: *const u8, head: usize) -> Self {
            // SAFETY: the CPU has AVX-512, and both lines are readable.
            unsafe {
                let both = [Self::load(before.sub(LINE)), Self::load(after)];
                if !head.is_multiple_of(2) {
                    return Self::load(both.as_ptr().cast::<u8>().add(head));
                }
                // In registers, since a load that spans two stores waits for both to retire.
                const HALVES: [i16; LINE] = {
                    let (mut halves, mut at) = ([0; LINE], 0);
                    while at < LINE {
                        halves[at] = at as i16;
                        at += 1;
                    }
                    halves
                };
                let picks = _mm512_loadu_si512(HALVES.as_ptr().add(head / 2).cast());
                Self(_mm512_permutex2var_epi16(both[0].0, picks, both[1].0))
            }
        }
    }
}
