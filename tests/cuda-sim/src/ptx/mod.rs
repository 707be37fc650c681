//! An interpreter for a subset of PTX, a warp at a time.

mod alu;
mod decode;
mod exec;
mod float;
mod flow;
mod lex;
mod memory;
mod parse;
mod warp;

use std::ops::Range;

use crate::codes::Code;

pub use exec::Launch;
pub use memory::{Region, SpanRead, Traffic};
pub use parse::parse;

/// What every byte holds until it is written.
pub const POISON: u8 = 0xa5;

const WARP: usize = 32;

/// One register across a warp. Bits above the register's width are arbitrary.
type Lanes = [u64; WARP];
/// An index into a warp's registers. Constants and special registers have slots too.
type Slot = usize;
/// A set of lanes.
type Mask = u32;

fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

/// Why a module did not load or queued work failed.
pub struct Fault {
    pub code: Code,
    pub message: String,
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

type Result<T = ()> = std::result::Result<T, Fault>;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the parameter space.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: u64,
    pub shared_bytes: u64,
    local_bytes: u64,
    slots: usize,
    constants: Vec<(Slot, u64)>,
    specials: Vec<(Slot, Special)>,
    code: Vec<Instruction>,
}

#[derive(Clone, Copy)]
enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    LanesBelow,
    DynamicShared,
}

struct Instruction {
    op: Op,
    /// The predicate, and whether it is negated.
    guard: Option<(Slot, bool)>,
    line: u32,
    /// One PTX instruction may take several ops, of which only the first is counted.
    counted: bool,
}

enum Op {
    Alu {
        apply: alu::Operation,
        to: Slot,
        from: [Slot; 4],
    },
    Load {
        access: Access,
        to: [Slot; 4],
    },
    Store {
        access: Access,
        from: [Slot; 4],
    },
    /// Stores `apply(old, from[0], from[1])`.
    Atomic {
        access: Access,
        apply: alu::Operation,
        to: Slot,
        from: [Slot; 2],
    },
    /// An instruction that the lanes in `members` execute together. `to[1]` is a predicate.
    Collective {
        kind: warp::Collective,
        members: Slot,
        to: [Slot; 2],
        from: [Slot; 3],
    },
    ActiveMask {
        to: Slot,
    },
    /// Lanes that part here meet again at `rejoin`.
    Branch {
        target: usize,
        rejoin: usize,
    },
    Barrier {
        id: Slot,
    },
    Exit,
    Trap,
}

#[derive(Clone, Copy, PartialEq)]
enum Space {
    Generic,
    Global,
    Param,
    Shared,
    Local,
}

impl Space {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "param" => Self::Param,
            "shared" => Self::Shared,
            "local" => Self::Local,
            _ => return None,
        })
    }

    /// Where the space appears among generic addresses.
    fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            _ => (0x70 + self as u64) << 56,
        }
    }
}

#[derive(Clone, Copy)]
struct Access {
    space: Space,
    base: Slot,
    offset: u64,
    element: Type,
    count: usize,
}

#[derive(Clone, Copy)]
struct Type {
    bits: u32,
    signed: bool,
}

impl Type {
    const PREDICATE: Self = Self::unsigned(1);

    const fn unsigned(bits: u32) -> Self {
        Self { bits, signed: false }
    }

    fn integer(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self::PREDICATE);
        }
        let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok()?;
        [8, 16, 32, 64].contains(&bits).then_some(Self { bits, signed: name.starts_with('s') })
    }

    /// For instructions that only move bits, where floats do no harm.
    fn any(name: &str) -> Option<Self> {
        Self::integer(&name.replacen('f', "b", 1))
    }

    fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    /// Reads a register as this type, extended to 64 bits.
    #[inline(always)]
    fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        if self.signed {
            ((value << spare) as i64 >> spare) as u64
        } else {
            value << spare >> spare
        }
    }
}
