// A gather that changes the element type as it goes, so that only the stored bytes cross the link.
//
// It reads as rows.cuh says. Unlike in gather.cu, a group takes all of a row's windows in turn,
// because an element may straddle two and a quantised row has its scale in the first. It keeps
// reads in flight by working on LOADS rows at once.
#include "floats.cuh"
#include "rows.cuh"

constexpr int LOADS = 4;
constexpr int SCALE_BYTES = 4;

// The output is aligned to its elements.
struct Convert {
    Rows rows;
    u64 elements;  // in a row
    Number from;
    Number to;
    u32 from_size_log2;
    u32 to_size_log2;
};

// The first four elements of `word`, or two if they are f64. PyTorch goes through f32 as well.
DEVICE float4 decode(Number from, uint4 word, float scale) {
    auto bytes = [&](auto widen) {
        return make_float4(widen(word.x), widen(word.x >> 8), widen(word.x >> 16), widen(word.x >> 24));
    };
    auto halves = [&](auto widen) {
        return make_float4(widen(word.x), widen(word.x >> 16), widen(word.y), widen(word.y >> 16));
    };
    if (from == F16) return halves([](u16 bits) { return from_f16(bits); });
    if (from == BF16) return halves([](u16 bits) { return from_bf16(bits); });
    if (from == INT8_ROWWISE) return bytes([=](u8 bits) { return __fmul_rn((signed char)bits, scale); });
    if (from == E4M3) return bytes([](u8 bits) { return from_e4m3(bits); });
    if (from == E5M2) return bytes([](u8 bits) { return from_e5m2(bits); });
    if (from == F64) return make_float4(__hiloint2double(word.y, word.x), __hiloint2double(word.w, word.z), 0, 0);
    return make_float4(__uint_as_float(word.x), __uint_as_float(word.y), __uint_as_float(word.z), __uint_as_float(word.w));
}

// Stores elements [from, to) of `v`, whose element 0 belongs at `address`.
DEVICE void encode(Number type, float4 v, u64 address, int from, int to) {
    bool whole = to - from == 4;
    if (whole && type == F32 && address % 16 == 0) {
        *global<float4>(address) = v;
        return;
    }
    auto narrow = [=](float value) -> u32 { return type == F16 ? to_f16(value) : to_bf16(value); };
    if (whole && (type == F16 || type == BF16) && address % 8 == 0) {
        *global<uint2>(address) = make_uint2(narrow(v.x) | narrow(v.y) << 16, narrow(v.z) | narrow(v.w) << 16);
        return;
    }
#pragma unroll 1
    for (int i = from; i < to; ++i) {
        float value = i & 2 ? (i & 1 ? v.w : v.z) : (i & 1 ? v.y : v.x);
        if (type == F32) {
            global<float>(address)[i] = value;
        } else if (type == F64) {
            global<double>(address)[i] = value;
        } else {
            global<u16>(address)[i] = narrow(value);
        }
    }
}

// Converts a word of whole elements, of which the first is the row's number `element`.
DEVICE void convert_word(const Convert& c, uint4 word, i64 element, float scale, u64 target) {
    const int at_once = c.from == F64 ? 2 : 4;
#pragma unroll 1
    for (int left = WORD >> c.from_size_log2; left > 0; left -= at_once, element += at_once) {
        int from = min(max(-element, 0ll), (i64)at_once);
        int to = min(max((i64)c.elements - element, 0ll), (i64)at_once);
        if (from < to) encode(c.to, decode(c.from, word, scale), target + ((u64)element << c.to_size_log2), from, to);
        word = c.from_size_log2 ? make_uint4(word.z, word.w, 0, 0) : make_uint4(word.y, word.z, word.w, 0);
    }
}

// What a group knows of one row between windows.
struct Progress {
    uint2 carry = {0, 0};  // in the first lane: the last 8 bytes of the window before
    float scale = 0;
};

// Every lane of the warp must call this together.
DEVICE void convert_window(const Convert& c, uint4 word, i64 offset, u64 target, u32 lane, Progress& progress) {
    const u32 lanes = 1 << c.rows.lanes_log2;
    const bool scaled = c.from == INT8_ROWWISE;
    u32 shift = offset & (scaled ? SCALE_BYTES - 1 : (1 << c.from_size_log2) - 1);
    if (__any_sync(WHOLE_WARP, shift != 0)) {
        // Each lane takes the element that ends in its word.
        uint4 before = rotate_lanes(word, lane, lanes);
        uint2 end_of_window = make_uint2(before.z, before.w);
        if (lane == 0) before = make_uint4(0, 0, progress.carry.x, progress.carry.y);
        progress.carry = end_of_window;
        word = shift_in(before, word, shift);
        offset -= shift;
    }
    if (scaled) {
        i64 into_window = (i64)lane * WORD - offset;
        u32 bits = quarter_of(word, -offset);
        bits = __shfl_sync(WHOLE_WARP, bits, into_window / WORD, lanes);
        if ((u64)into_window < lanes * WORD) progress.scale = __uint_as_float(bits);
        offset -= SCALE_BYTES;
    }
    if (target) convert_word(c, word, offset >> c.from_size_log2, progress.scale, target);
}

DEVICE void convert_rows(const Convert& c, Threads threads) {
    const Rows& r = c.rows;
    const u32 lane = threadIdx.x & ((1 << r.lanes_log2) - 1);
    const u64 items = item_count(r), groups = threads.count >> r.lanes_log2;
    Tally tally;

    for (u64 first = threads.index >> r.lanes_log2; __any_sync(WHOLE_WARP, first < items); first += LOADS * groups) {
        u64 item[LOADS], source[LOADS], target[LOADS];
        bool tallied[LOADS];
        Progress progress[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            item[i] = first + i * groups;
            tallied[i] = lane == 0;
        }
        locate(r, item, items, tallied, tally, source, target);

#pragma unroll 1
        for (u32 window = 0; window < r.windows; ++window) {
            uint4 word[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) word[i] = begin_read(r, source[i], word_offset(r, source[i], window, lane));
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                i64 offset = word_offset(r, source[i], window, lane);
                convert_window(c, finish_read(r, source[i], offset, word[i]), offset, target[i], lane, progress[i]);
            }
        }
    }
    report(r, threads, tally, r.ids.count, items, lane);
}

KERNEL convert(const Convert c) { convert_rows(c, whole_grid()); }

KERNEL convert_parts(const Parts parts) {
    for_each_part<Convert>(parts, [](const Convert& c, Threads threads) { convert_rows(c, threads); });
}
