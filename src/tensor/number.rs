//! One element of any type. Floats round to nearest, ties to even; a value that the new type cannot
//! hold is refused.

use std::fmt;

use super::DType;

/// An element of any real type, exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    /// Reads one element of a type that is not complex.
    #[inline(always)]
    pub(crate) fn read(dtype: DType, bytes: &[u8]) -> Self {
        use bytemuck::pod_read_unaligned as get;
        match dtype {
            DType::Bool => Self::Integer((bytes[0] != 0).into()),
            DType::I8 => Self::Integer(get::<i8>(bytes).into()),
            DType::I16 => Self::Integer(get::<i16>(bytes).into()),
            DType::I32 => Self::Integer(get::<i32>(bytes).into()),
            DType::I64 => Self::Integer(get::<i64>(bytes).into()),
            DType::U8 => Self::Integer(bytes[0].into()),
            DType::U16 => Self::Integer(get::<u16>(bytes).into()),
            DType::U32 => Self::Integer(get::<u32>(bytes).into()),
            DType::U64 => Self::Integer(get::<u64>(bytes).into()),
            DType::F8E4M3Fn => Self::Float(E4M3.widen(bytes[0].into())),
            DType::F8E5M2 => Self::Float(E5M2.widen(bytes[0].into())),
            DType::F16 => Self::Float(F16.widen(get(bytes))),
            DType::BF16 => Self::Float(BF16.widen(get(bytes))),
            DType::F32 => Self::Float(get::<f32>(bytes).into()),
            DType::F64 => Self::Float(get(bytes)),
            DType::Complex64 | DType::Complex128 => unreachable!("callers split complex numbers"),
        }
    }

    #[inline(always)]
    fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        match self {
            Self::Integer(value) => value.try_into().ok(),
            Self::Float(value) if value.fract() == 0.0 => (value as i128).try_into().ok(),
            Self::Float(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn float(self) -> f64 {
        match self {
            // The CPU converts an `i64` in one instruction, but not an `i128`.
            Self::Integer(value) => {
                i64::try_from(value).map_or_else(|_| value as f64, |v| v as f64)
            }
            Self::Float(value) => value,
        }
    }

    /// Writes one element, if the type holds it.
    #[inline(always)]
    pub(crate) fn write(self, dtype: DType, out: &mut [u8]) -> Option<()> {
        fn set(out: &mut [u8], value: impl bytemuck::Pod) {
            out.copy_from_slice(bytemuck::bytes_of(&value));
        }
        match dtype {
            DType::Bool => set(out, self.integer::<u8>().filter(|&value| value <= 1)?),
            DType::I8 => set(out, self.integer::<i8>()?),
            DType::I16 => set(out, self.integer::<i16>()?),
            DType::I32 => set(out, self.integer::<i32>()?),
            DType::I64 => set(out, self.integer::<i64>()?),
            DType::U8 => set(out, self.integer::<u8>()?),
            DType::U16 => set(out, self.integer::<u16>()?),
            DType::U32 => set(out, self.integer::<u32>()?),
            DType::U64 => set(out, self.integer::<u64>()?),
            DType::F8E4M3Fn => set(out, E4M3.narrow(self.float())? as u8),
            DType::F8E5M2 => set(out, E5M2.narrow(self.float())? as u8),
            DType::F16 => set(out, F16.narrow(self.float())?),
            DType::BF16 => set(out, BF16.narrow(self.float())?),
            DType::F32 => set(out, single(self.float())?),
            DType::F64 => set(out, self.float()),
            DType::Complex64 => set(out, [single(self.float())?, 0.0]),
            DType::Complex128 => set(out, [self.float(), 0.0]),
        }
        Some(())
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

#[inline(always)]
fn single(value: f64) -> Option<f32> {
    Some(value as f32).filter(|narrow| narrow.is_finite() || !value.is_finite())
}

/// A binary float of at most 16 bits.
struct SmallFloat {
    exponent: u32,
    fraction: u32,
    /// Without an infinity, the top exponent holds numbers and only all ones is NaN.
    has_infinity: bool,
}

const F16: SmallFloat = SmallFloat { exponent: 5, fraction: 10, has_infinity: true };
const BF16: SmallFloat = SmallFloat { exponent: 8, fraction: 7, has_infinity: true };
const E4M3: SmallFloat = SmallFloat { exponent: 4, fraction: 3, has_infinity: false };
const E5M2: SmallFloat = SmallFloat { exponent: 5, fraction: 2, has_infinity: true };

impl SmallFloat {
    const fn sign(&self) -> u16 {
        1 << (self.exponent + self.fraction)
    }

    /// The first bit pattern that is not a finite number.
    const fn end(&self) -> u16 {
        self.sign() - if self.has_infinity { 1 << self.fraction } else { 1 }
    }

    /// The exponent of the smallest normal number.
    const fn lowest(&self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    #[inline(always)]
    fn widen(&self, bits: u16) -> f64 {
        let magnitude = bits & (self.sign() - 1);
        let steps = (magnitude >> self.fraction).saturating_sub(1);
        let value = match magnitude {
            _ if magnitude < self.end() => {
                let unit = power_of_two(self.lowest() + i32::from(steps) - self.fraction as i32);
                f64::from(magnitude - (steps << self.fraction)) * unit
            }
            _ if magnitude == self.end() && self.has_infinity => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// Rounds once, straight from 64 bits.
    #[inline(always)]
    fn narrow(&self, value: f64) -> Option<u16> {
        let sign = u16::from(value.is_sign_negative()) * self.sign();
        if !value.is_finite() {
            return match value.is_nan() {
                true => Some(sign | self.end() | 1 << (self.fraction - 1)),
                false => self.has_infinity.then_some(sign | self.end()),
            };
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(self.lowest(), 128);
        // Adding this offset makes the sum's last bit worth the small type's last bit, so the
        // addition does the rounding.
        let offset = power_of_two(exponent + 52 - self.fraction as i32);
        let units = (value.abs() + offset).to_bits() - offset.to_bits();
        let magnitude = units + (((exponent - self.lowest()) as u64) << self.fraction);
        (magnitude < self.end().into()).then_some(sign | magnitude as u16)
    }
}

const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The type of each half of a complex type.
pub(crate) fn complex_part(dtype: DType) -> Option<DType> {
    match dtype {
        DType::Complex64 => Some(DType::F32),
        DType::Complex128 => Some(DType::F64),
        _ => None,
    }
}

/// Converts elements that are not complex, or gives the index of the first that does not fit.
pub(crate) fn convert(from: DType, values: &[u8], to: DType, out: &mut [u8]) -> Result<(), usize> {
    #[inline(always)]
    fn each(from: DType, values: &[u8], to: DType, out: &mut [u8]) -> Result<(), usize> {
        let mut pairs = values.chunks_exact(from.size()).zip(out.chunks_exact_mut(to.size()));
        let unfit =
            pairs.position(|(value, out)| Number::read(from, value).write(to, out).is_none());
        unfit.map_or(Ok(()), Err)
    }
    // The usual pairs get loops of their own.
    match (from, to) {
        (DType::F64, DType::F32) => each(DType::F64, values, DType::F32, out),
        (DType::F32, DType::F16) => each(DType::F32, values, DType::F16, out),
        (DType::F32, DType::BF16) => each(DType::F32, values, DType::BF16, out),
        _ => each(from, values, to, out),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_float_survives_a_round_trip_and_ties_go_to_even() {
        for (kind, largest) in
            [(F16, 65504.0), (BF16, 255.0 * power_of_two(120)), (E4M3, 448.0), (E5M2, 57344.0)]
        {
            assert_eq!(kind.widen(kind.end() - 1), largest);
            for bits in 0..kind.end() - 1 {
                let (low, high) = (kind.widen(bits), kind.widen(bits + 1));
                assert_eq!(kind.narrow(-low), Some(bits | kind.sign()));
                let tie = low.midpoint(high);
                assert_eq!(kind.narrow(tie), Some(bits + bits % 2));
                assert_eq!(kind.narrow(tie.next_down()), Some(bits));
                assert_eq!(kind.narrow(tie.next_up()), Some(bits + 1));
            }
            assert_eq!((kind.narrow(largest * 1.2), kind.narrow(f64::MAX)), (None, None));
            assert!(kind.widen(kind.narrow(f64::NAN).unwrap()).is_nan());
            assert_eq!(kind.narrow(f64::INFINITY).is_some(), kind.has_infinity);
        }
    }
}
