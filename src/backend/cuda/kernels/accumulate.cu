// table[ids[i]] += values[i], in two launches after a grouping.
//
// Atomics do not cross PCIe. So repeats are summed in device memory first, and then one thread
// reads, adds to and writes each element of the host's row.
#include "floats.cuh"
#include "grouping.cuh"

constexpr int LOADS = 4;

// Mirrors `AccumulateParams` in launch.rs. The table and the values are aligned to their elements.
struct Accumulate {
    Ids ids;
    Grouping grouping;
    u64 table;
    u64 table_stride;
    u64 values;
    u64 values_stride;
    u64 sums;  // zeros: a row of `Sum` for each position, of which only the leaders' are used
    u64 elements;
    Number type;
    u32 lanes_log2;
};

// How elements are stored, and in what they are added.
template <typename S, typename Wide>
struct Plain {
    using Stored = S;
    using Sum = Wide;
    DEVICE Sum widen(S value) { return value; }
    DEVICE S narrow(Sum value) { return value; }
};

template <bool BRAIN>
struct Half {
    using Stored = u16;
    using Sum = float;
    DEVICE float widen(u16 bits) { return BRAIN ? from_bf16(bits) : from_f16(bits); }
    DEVICE u16 narrow(float value) { return BRAIN ? to_bf16(value) : to_f16(value); }
};

template <typename T, bool APPLY>
DEVICE void accumulate(const Accumulate& a) {
    using Stored = typename T::Stored;
    using Sum = typename T::Sum;
    const u32 lanes = 1 << a.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const u64 items = APPLY ? a.grouping.summary->distinct : a.ids.count;

    for (u64 item = thread_index() >> a.lanes_log2; item < items; item += thread_count() >> a.lanes_log2) {
        const u64 position = APPLY ? a.grouping.order[item] : item;
        const u64 leader = APPLY ? position : a.grouping.leaders[position];
        const Stored* values = global<Stored>(a.values + position * a.values_stride);
        Sum* sums = global<Sum>(a.sums) + leader * a.elements;
        if (!APPLY) {
            if (leader == position) continue;
#pragma unroll 1
            for (u64 e = lane; e < a.elements; e += lanes) atomicAdd(sums + e, T::widen(values[e]));
            continue;
        }

        const u64 row = row_of(a.ids, load_id(a.ids, position));
        if (row >= a.ids.table_rows) continue;
        Stored* host = global<Stored>(a.table + row * a.table_stride);
#pragma unroll 1
        for (u64 first = lane; first < a.elements; first += LOADS * lanes) {
            Stored old[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                if (first + i * lanes < a.elements) old[i] = host[first + i * lanes];
            }
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                u64 e = first + i * lanes;
                if (e < a.elements) host[e] = T::narrow(T::widen(old[i]) + (sums[e] + T::widen(values[e])));
            }
        }
    }
}

template <bool APPLY>
DEVICE void accumulate_any(const Accumulate& a) {
    if (is_called_off(a.grouping, a.ids)) return;
    if (a.type == F32) return accumulate<Plain<float, float>, APPLY>(a);
    if (a.type == F16) return accumulate<Half<false>, APPLY>(a);
    if (a.type == BF16) return accumulate<Half<true>, APPLY>(a);
    if (a.type == F64) return accumulate<Plain<double, double>, APPLY>(a);
    if (a.type == INT8) return accumulate<Plain<u8, u32>, APPLY>(a);
    if (a.type == INT16) return accumulate<Plain<u16, u32>, APPLY>(a);
    if (a.type == INT32) return accumulate<Plain<u32, u32>, APPLY>(a);
    accumulate<Plain<u64, u64>, APPLY>(a);
}

KERNEL sum_repeats(const Accumulate a) { accumulate_any<false>(a); }
KERNEL add_rows(const Accumulate a) { accumulate_any<true>(a); }
