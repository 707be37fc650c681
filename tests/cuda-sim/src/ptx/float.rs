//! The float arithmetic that conversions and sums need. All of it rounds to nearest, ties to even.

use half::f16;

use super::alu::{Operation, each_lane};

/// The operation with this whole opcode, and its number of inputs.
pub fn lookup(opcode: &str) -> Option<(Operation, usize)> {
    Some(match opcode.replace(".rn", "").as_str() {
        "add.f32" => each_lane!(|a, b| bits(single(a) + single(b))),
        "mul.f32" => each_lane!(|a, b| bits(single(a) * single(b))),
        "add.f64" => each_lane!(|a, b| (f64::from_bits(a) + f64::from_bits(b)).to_bits()),
        "cvt.f32.f16" => each_lane!(|a| bits(f16::from_bits(a as u16).to_f32())),
        "cvt.f16.f32" => each_lane!(|a| f16::from_f32(single(a)).to_bits().into()),
        "cvt.f64.f32" => each_lane!(|a| f64::from(single(a)).to_bits()),
        "cvt.f32.f64" => each_lane!(|a| bits(f64::from_bits(a) as f32)),
        "cvt.f32.s16" => each_lane!(|a| bits((a as i16).into())),
        _ => return None,
    })
}

fn single(register: u64) -> f32 {
    f32::from_bits(register as u32)
}

fn bits(value: f32) -> u64 {
    value.to_bits().into()
}
