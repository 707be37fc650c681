// Bags of ids on the device. backend/bags.rs has the same rules for the host.
#pragma once
#include "floats.cuh"
#include "ids.cuh"

enum Pooling : u32 { SUM, MEAN, MAX };

// In a fault record, this bit marks the index of a bad offset. It sorts after every id's position.
constexpr u64 BAD_OFFSET = 1ull << 62;

struct Bags {
    Ids offsets;  // read as ids are; with no data, each bag has `even_length` ids
    u64 first;    // the work is on `count` bags from this one on
    u64 count;
    u64 total;
    u64 even_length;
    u64 weights;      // or 0
    u64 padding_row;  // or NONE
    Number weight_type;
    Pooling mode;
};

// The positions of a bag's ids.
struct Span {
    u64 begin;
    u64 end;
    u64 bad_offset;  // or NONE
};

DEVICE u64 offset_at(const Bags& bags, const Ids& ids, u64 index) {
    if (!bags.offsets.data) return index * bags.even_length;
    return index < bags.offsets.count ? load_id(bags.offsets, index) : ids.count;
}

// `bag` counts among all the bags.
// A bag with a bad offset at either end is empty, so no offset leads to a read outside the ids.
// A negative offset is widened to a number beyond any count.
DEVICE Span span_of(const Bags& bags, const Ids& ids, u64 bag) {
    const u64 begin = offset_at(bags, ids, bag), end = offset_at(bags, ids, bag + 1);
    if (begin > (bag ? ids.count : 0)) return {0, 0, bag};
    if (end < (bag + 1 < bags.total ? begin : ids.count) || end > ids.count) return {0, 0, bag + 1};
    return {begin, end, NONE};
}

DEVICE void report_bad_offset(const Ids& ids, u64 index) { atomicMin(&ids.fault->lowest, BAD_OFFSET | index); }

// Element `index` of an aligned array of F64, F32, F16 or BF16.
template <typename Real>
DEVICE Real load_float(Number type, u64 array, u64 index) {
    if (type == F32) return global<float>(array)[index];
    if (type == F64) return global<double>(array)[index];
    const u16 bits = global<u16>(array)[index];
    return type == F16 ? from_f16(bits) : from_bf16(bits);
}
