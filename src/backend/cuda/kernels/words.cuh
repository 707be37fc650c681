// Sixteen-byte words in registers: loading, shifting across lanes, and storing a part of one.
#pragma once

#define DEVICE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(512, 1)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u64 NONE = ~0ull;
constexpr u32 WHOLE_WARP = ~0u;
constexpr int WORD = 16;

DEVICE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u32 thread_count() { return gridDim.x * blockDim.x; }

// Told that an address is not in shared or local memory, the compiler uses the cheaper instructions.
template <typename T>
DEVICE T* global(u64 address) {
    return (T*)__cvta_global_to_generic(address);
}

// The bytes of the word at `address` that lie in [begin, end), with zeros for the rest.
DEVICE uint4 load_clipped(u64 address, u64 begin, u64 end) {
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u64 at = max(address, begin); at < min(address + WORD, end); ++at) {
        u64 byte = (u64)__ldg((const u8*)at) << (8 * (at & 7));
        (at & 8 ? high : low) |= byte;
    }
    return make_uint4(low, low >> 32, high, high >> 32);
}

// Each lane gets the word of the lane before it in its group; the first gets the last one's.
DEVICE uint4 rotate_lanes(uint4 word, u32 lane, u32 lanes) {
    u32 from = (lane - 1) & (lanes - 1);
    return make_uint4(__shfl_sync(WHOLE_WARP, word.x, from, lanes),
                      __shfl_sync(WHOLE_WARP, word.y, from, lanes),
                      __shfl_sync(WHOLE_WARP, word.z, from, lanes),
                      __shfl_sync(WHOLE_WARP, word.w, from, lanes));
}

// The last `shift` bytes of `before`, then the first 16 - `shift` bytes of `word`.
DEVICE uint4 shift_in(uint4 before, uint4 word, u32 shift) {
    u32 w[8] = {before.x, before.y, before.z, before.w, word.x, word.y, word.z, word.w};
    // Selects, because an array indexed at run time would leave the registers.
#pragma unroll
    for (int i = 7; i >= 2; --i) w[i] = shift & 8 ? w[i - 2] : w[i];
#pragma unroll
    for (int i = 7; i >= 3; --i) w[i] = shift & 4 ? w[i - 1] : w[i];
    u32 bits = 8 * (shift & 3);
    return make_uint4(__funnelshift_l(w[3], w[4], bits), __funnelshift_l(w[4], w[5], bits),
                      __funnelshift_l(w[5], w[6], bits), __funnelshift_l(w[6], w[7], bits));
}

// The four bytes of `word` among which is number `byte`.
DEVICE u32 quarter_of(uint4 word, int byte) {
    return byte & 8 ? (byte & 4 ? word.w : word.z) : (byte & 4 ? word.y : word.x);
}

// Stores bytes [from, to) of `word` at the same offsets from the aligned `address`, and no others.
DEVICE void store_part(u64 address, uint4 word, int from, int to) {
    u8* aligned = global<u8>(address);
    if (to - from == WORD) {
        *(uint4*)aligned = word;
        return;
    }
#pragma unroll 1
    while (from < to) {
        u32 quarter = quarter_of(word, from);
        if ((from & 3) == 0 && from + 4 <= to) {
            *(u32*)(aligned + from) = quarter;
            from += 4;
        } else {
            aligned[from] = quarter >> (8 * (from & 3));
            from += 1;
        }
    }
}
