//! Instructions in which a warp's lanes exchange values.

use super::alu::UNDEFINED;
use super::*;

#[derive(Clone, Copy)]
pub enum Collective {
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny(Type),
    MatchAll(Type),
}

/// The lanes in which a predicate holds.
pub fn ballot(predicate: &Lanes) -> Mask {
    predicate.iter().rev().fold(0, |mask, &value| mask << 1 | (value as Mask & 1))
}

impl Collective {
    pub fn shuffle(mode: &str) -> Option<Self> {
        Some(match mode {
            "up" => Self::ShuffleUp,
            "down" => Self::ShuffleDown,
            "bfly" => Self::ShuffleButterfly,
            "idx" => Self::ShuffleIndex,
            _ => return None,
        })
    }

    pub fn vote(mode: &str) -> Option<Self> {
        Some(match mode {
            "all" => Self::All,
            "any" => Self::Any,
            "uni" => Self::Uniform,
            "ballot" => Self::Ballot,
            _ => return None,
        })
    }

    pub fn matching(mode: &str, ty: Type) -> Option<Self> {
        Some(match mode {
            "any" => Self::MatchAny(ty),
            "all" => Self::MatchAll(ty),
            _ => return None,
        })
    }

    /// The value and the predicate that each active lane receives.
    pub fn apply(self, [a, b, c]: [&Lanes; 3], members: &Lanes, active: Mask) -> [Lanes; 2] {
        let mut results = [[0; WARP]; 2];
        let votes = ballot(a);
        for lane in lanes_of(active) {
            let members = members[lane] as Mask & active;
            let ayes = votes & members;
            let equal = |ty: Type| {
                lanes_of(members)
                    .filter(|&other| ty.extend(a[other] ^ a[lane]) == 0)
                    .fold(0, |mask: Mask, other| mask | 1 << other)
            };
            let (value, predicate) = match self {
                Self::All => ((ayes == members).into(), false),
                Self::Any => ((ayes != 0).into(), false),
                Self::Uniform => ((ayes == members || ayes == 0).into(), false),
                Self::Ballot => (ayes.into(), false),
                Self::MatchAny(ty) => (equal(ty).into(), false),
                Self::MatchAll(ty) if equal(ty) == members => (members.into(), true),
                Self::MatchAll(_) => (0, false),
                _ => {
                    let source = self.source_lane(lane as i32, b[lane] as i32, c[lane] as i32);
                    let read = source.unwrap_or(lane);
                    (if members >> read & 1 == 1 { a[read] } else { UNDEFINED }, source.is_some())
                }
            };
            (results[0][lane], results[1][lane]) = (value, predicate.into());
        }
        results
    }

    /// `None` if the source lies outside the lane's segment of the warp.
    fn source_lane(self, lane: i32, operand: i32, control: i32) -> Option<usize> {
        let (operand, clamp, segment) = (operand & 31, control & 31, control >> 8 & 31);
        let bound = (lane & segment) | (clamp & !segment);
        let source = match self {
            Self::ShuffleUp => {
                return (lane - operand >= bound).then_some((lane - operand) as usize);
            }
            Self::ShuffleDown => lane + operand,
            Self::ShuffleButterfly => lane ^ operand,
            _ => (lane & segment) | (operand & !segment),
        };
        (source <= bound).then_some(source as usize)
    }
}
