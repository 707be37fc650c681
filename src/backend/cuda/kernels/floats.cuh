// Narrow floats as bits. They round to nearest, ties to even, as in PyTorch.
#pragma once
#include "words.cuh"

// Mirrors `number_code` in launch/parameters.rs.
enum Number : u32 { F64, F32, F16, BF16, E4M3, E5M2, INT8_ROWWISE, INT8, INT16, INT32, INT64 };

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }

DEVICE u16 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Its fields fit those of an f16, whose exponent bias is 8 more. It has NaNs but no infinities.
DEVICE float from_e4m3(u8 bits) {
    u16 magnitude = (bits & 0x7F) == 0x7F ? 0x7E00 : (bits & 0x7F) << 7;
    return __fmul_rn(from_f16((bits & 0x80) << 8 | magnitude), 256.0f);
}

DEVICE float from_e5m2(u8 bits) { return from_f16(bits << 8); }
