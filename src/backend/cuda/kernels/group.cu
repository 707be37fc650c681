// Merging repeated ids and ordering the rest by address, in three launches.
//
// Reads in address order miss less in the GPU's and the IOMMU's address translation. Nearby is as
// good as sorted for that, so this is one counting sort into buckets, not a full radix sort.
#include "grouping.cuh"

constexpr u32 NO_SLOT = ~0u;
constexpr int SCAN_THREADS = 512;

// The summary, the slots and the buckets start as zeros.
struct Group {
    Ids ids;  // a bad one is reported only if `fault` is not null
    Grouping grouping;
    u32* slots;    // a hash table, at most half full: for each distinct row, 1 + its last position
    u32* buckets;  // a multiple of SCAN_THREADS
    u32 slots_log2;
    u32 bucket_count;
    u32 bucket_shift;
    u32 padding;
};

DEVICE u64 row_at(const Group& g, u32 position) { return row_of(g.ids, load_id(g.ids, position)); }

// Finds each id's slot, kept in `leaders` for now, and counts the distinct rows of each bucket.
KERNEL group_count(const Group g) {
    u64 first_bad = NONE;
    for (u32 position = thread_index(); position < g.ids.count; position += thread_count()) {
        u64 row = row_at(g, position);
        u32 slot = NO_SLOT, holder = 0;
        if (row < g.ids.table_rows) {
            slot = row * 0x9E3779B97F4A7C15ull >> (64 - g.slots_log2);
            // A slot's position changes, but only to another of the same row.
            while ((holder = atomicCAS(g.slots + slot, 0, position + 1)) && row_at(g, holder - 1) != row) {
                slot = (slot + 1) & ((1u << g.slots_log2) - 1);
            }
        } else {
            first_bad = min(first_bad, (u64)position);
            row = 0;
        }
        if (holder) {
            atomicMax(g.slots + slot, position + 1);
        } else {
            atomicAdd(g.buckets + (row >> g.bucket_shift), 1);
        }
        g.grouping.leaders[position] = slot;
    }
    if (first_bad == NONE) return;
    g.grouping.summary->any_bad = 1;
    if (g.ids.fault && g.ids.bounds == RAISE) report_bad_id(g.ids, first_bad);
}

// Turns the counts into starts. One block of SCAN_THREADS.
KERNEL group_scan(const Group g) {
    __shared__ u32 totals[SCAN_THREADS];
    const u32 share = g.bucket_count / SCAN_THREADS;
    u32* mine = g.buckets + threadIdx.x * share;
    u32 own = 0;
    for (u32 i = 0; i < share; ++i) own += mine[i];

    u32 through_mine = own;
#pragma unroll 1
    for (u32 apart = 1; apart < SCAN_THREADS; apart *= 2) {
        totals[threadIdx.x] = through_mine;
        __syncthreads();
        if (threadIdx.x >= apart) through_mine += totals[threadIdx.x - apart];
        __syncthreads();
    }
    if (threadIdx.x == SCAN_THREADS - 1) g.grouping.summary->distinct = through_mine;

    for (u32 i = 0, start = through_mine - own; i < share; ++i) {
        u32 count = mine[i];
        mine[i] = start;
        start += count;
    }
}

// Tells each position its leader, and puts the leaders into their buckets.
KERNEL group_place(const Group g) {
    for (u32 position = thread_index(); position < g.ids.count; position += thread_count()) {
        u32 slot = g.grouping.leaders[position];
        u32 leader = slot == NO_SLOT ? position : g.slots[slot] - 1;
        g.grouping.leaders[position] = leader;
        if (leader != position) continue;
        u64 bucket = slot == NO_SLOT ? 0 : row_at(g, position) >> g.bucket_shift;
        g.grouping.order[atomicAdd(g.buckets + bucket, 1)] = position;
    }
}
