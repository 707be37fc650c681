//! How a thread rounds floats, and whether it flushes subnormal ones to zero.
//!
//! Each thread has its own setting, and `torch.set_flush_denormal` changes only its caller's. Helpers
//! take on the caller's, or a row's result would depend on which thread got it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FloatMode(u64);

impl FloatMode {
    /// Runs `work`, which must not unwind, in this mode.
    pub(super) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let own = Self::current();
        if own == self {
            return work();
        }
        self.set();
        let outcome = work();
        own.set();
        outcome
    }
}

#[cfg(target_arch = "x86_64")]
impl FloatMode {
    pub(super) fn current() -> Self {
        /// These record past exceptions, and change no result.
        const STATUS_BITS: u32 = 0x3F;
        let mut register = 0u32;
        // SAFETY: it writes four bytes, to `register`.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut register, options(nostack)) };
        Self((register & !STATUS_BITS).into())
    }

    fn set(self) {
        let register = self.0 as u32;
        // SAFETY: the value was read from this register, on a thread that runs the same code.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const register, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
impl FloatMode {
    pub(super) fn current() -> Self {
        let register;
        // SAFETY: it only reads a register.
        unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) register, options(nostack)) };
        Self(register)
    }

    fn set(self) {
        // SAFETY: the value was read from this register, on a thread that runs the same code.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) self.0, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl FloatMode {
    pub(super) fn current() -> Self {
        Self(0)
    }

    fn set(self) {}
}
