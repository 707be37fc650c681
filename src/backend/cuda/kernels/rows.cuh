// Finding rows, and reading them across the link in the fewest requests.
//
// A row is cut into windows of `lanes` aligned 16-byte words, and a group of `lanes` neighbouring
// threads reads a window with one instruction. Windows start on 128-byte lines, so each line of a
// row is requested once, and lanes whose word is outside the row request nothing:
//
//     lines     |               |               |               |
//     row             [=====================================]
//     windows   [ . . w w w w w w][w w w w w w w w][w w w w w . . ]
//
// A row that always fits one window needs no line alignment, since the one instruction asks for
// each of its lines once wherever it starts. That lets narrow rows share a warp.
#pragma once
#include "cache.cuh"
#include "grouping.cuh"
#include "ids.cuh"
#include "parts.cuh"

struct Rows {
    Ids ids;
    u64 source;      // the first byte of row 0
    u64 source_end;  // one past the last byte of the last row
    u64 source_stride;
    u64 row_bytes;
    u64 out;
    u64 out_stride;
    u32 lanes_log2;
    u32 windows;       // enough for the row that starts furthest into its first window
    u32 window_align;  // 16 or 128
    u32 brought_count;
    u64 brought;  // rows that the CPU has brought to the device, as a cache holds them
    Cache cache;
    Grouping grouping;  // null pointers if the ids are taken as they come
    u64* counters;      // rows asked for, cache hits, and repeats that were merged; or null
};

// What one thread has seen.
struct Tally {
    u64 first_bad = NONE;
    u32 hits = 0;
};

// How many ids there are to work on: all of them, or one for each distinct row.
DEVICE u64 item_count(const Rows& r) {
    return r.grouping.order ? r.grouping.summary->distinct : r.ids.count;
}

DEVICE u64 position_of(const Rows& r, u64 item) {
    return r.grouping.order ? __ldg(r.grouping.order + item) : item;
}

// Points `source` at the cache for those of N rows that it has.
template <int N>
DEVICE void prefer_cached(const Rows& r, const u64 (&row)[N], const bool (&tallied)[N], Tally& tally,
                          u64 (&source)[N]) {
    uint2 entry[N];
#pragma unroll
    for (int i = 0; i < N; ++i) entry[i] = source[i] ? __ldg(r.cache.index + row[i] / 32) : make_uint2(0, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
        u64 hit = cached_row(r.cache, r.row_bytes, entry[i], row[i]);
        tally.hits += hit && tallied[i];
        source[i] = hit ? hit : source[i];
    }
}

// For N items of a gather, where to read (0 for a row of zeros) and write (0 past the last item).
// The items must not decrease. Each step is taken for all of them before the next, so that their
// waits overlap.
template <int N>
DEVICE void locate(const Rows& r, const u64 (&item)[N], u64 items, const bool (&tallied)[N],
                   Tally& tally, u64 (&source)[N], u64 (&target)[N]) {
    u64 position[N], row[N];
#pragma unroll
    for (int i = 0; i < N; ++i) position[i] = min(item[i], items - 1);
    if (r.grouping.order) {
#pragma unroll
        for (int i = 0; i < N; ++i) position[i] = __ldg(r.grouping.order + position[i]);
    }
    load_ids(r.ids, position, row);

    // Under every bounds rule, an id inside the table is its own row.
    bool all_plain = item[N - 1] < items;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        all_plain &= row[i] < r.ids.table_rows;
        source[i] = r.source + row[i] * r.source_stride;
        target[i] = r.out + position[i] * r.out_stride;
    }
    if (!all_plain) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            row[i] = row_of(r.ids, row[i]);
            bool active = item[i] < items, valid = row[i] < r.ids.table_rows;
            if (active && !valid) tally.first_bad = min(tally.first_bad, position[i]);
            source[i] = active && valid ? r.source + row[i] * r.source_stride : 0;
            target[i] = active ? target[i] : 0;
        }
    }
    if (r.cache.index) prefer_cached(r, row, tallied, tally, source);
    if (r.brought_count) {
        // The ids after the table's last row name those.
#pragma unroll
        for (int i = 0; i < N; ++i) {
            u64 place = row[i] - r.ids.table_rows;
            if (target[i] && place < r.brought_count) source[i] = r.brought + place * r.row_bytes;
        }
    }
}

// Ends a gather of `asked` ids, of which `items` were read. Every lane of the warp must call this together.
DEVICE void report(const Rows& r, Threads threads, Tally tally, u64 asked, u64 items, u32 lane) {
    if (r.counters) {
        for (int apart = 16; apart; apart /= 2) tally.hits += __shfl_xor_sync(WHOLE_WARP, tally.hits, apart);
        if (threadIdx.x % 32 == 0 && tally.hits) atomicAdd(r.counters + 1, (u64)tally.hits);
        if (threads.index == 0) {
            atomicAdd(r.counters, asked);
            atomicAdd(r.counters + 2, asked - items);
        }
    }
    if (tally.first_bad != NONE && lane == 0 && r.ids.bounds == RAISE) report_bad_id(r.ids, tally.first_bad);
}

// Where this lane's word starts, counted from the start of the row at `source`.
DEVICE i64 word_offset(const Rows& r, u64 source, u32 window, u32 lane) {
    return (((u64)window << r.lanes_log2) + lane) * WORD - (source & (r.window_align - 1));
}

DEVICE bool is_wanted(const Rows& r, u64 source, i64 offset) {
    return source && offset > -WORD && offset < (i64)r.row_bytes;
}

// Whether the word at `address` has bytes both inside the source and outside it.
DEVICE bool is_at_edge(const Rows& r, u64 address) {
    return r.source - address - 1 < WORD - 1 || r.source_end - address - 1 < WORD - 1;
}

// Starts reading a word. Nothing here waits for it, so several can cross the link together.
DEVICE uint4 begin_read(const Rows& r, u64 source, i64 offset) {
    uint4 word = make_uint4(0, 0, 0, 0);
    if (is_wanted(r, source, offset) && !is_at_edge(r, source + offset)) word = __ldg((const uint4*)(source + offset));
    return word;
}

// The word that `begin_read` started, or the one that it had to leave for narrower loads.
DEVICE uint4 finish_read(const Rows& r, u64 source, i64 offset, uint4 word) {
    bool left = is_wanted(r, source, offset) && is_at_edge(r, source + offset);
    return left ? load_clipped(source + offset, r.source, r.source_end) : word;
}
