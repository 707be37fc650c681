// Copying rows as bytes, between the host's table and the device. rows.cuh says how they are read.
//
// Windows depend on nothing outside themselves, so the grid walks the list of all windows of all
// rows. In each round every lane finds where LOADS windows of its own come from and go. Its group
// then copies them together, one lane's at a time, issuing LOADS reads before it uses the first.
// So the ids and the cache's index are read once for each window, not once for each word.
//
// Where every row is whole aligned words at both ends, a lane stores the word that it read.
// Otherwise the group first shifts the window to the target's alignment in registers, which takes
// several times the instructions.
//
// Any grid gives the same result; a block must be whole warps.
#include "rows.cuh"

enum Job {
    GATHER,   // out[i] = table[ids[i]], from the cache where it has the row
    SPREAD,   // after a grouped gather: out[i] = out[leader of i]
    FILL,     // cache[row] = table[row], for the cached rows among the ids, or among all rows
    SCATTER,  // table[ids[i]] = values[i], for the leaders of a grouping
};

// A place in the list of all windows.
struct Cursor {
    u64 item;
    u32 window;

    __device__ Cursor(u32 index, u32 windows) : item(index / windows), window(index % windows) {}

    __device__ void advance(const Cursor& step, u32 windows) {
        window += step.window;
        bool carry = window >= windows;
        item += step.item + carry;
        window -= carry ? windows : 0;
    }
};

// Where one item of a job other than GATHER reads and writes. Both stay 0 if it has nothing to do.
template <Job JOB>
DEVICE void locate_one(const Rows& r, u64 item, u64& source, u64& target) {
    if (JOB == SPREAD) {
        u64 leader = r.grouping.leaders[item];
        if (leader == item) return;
        source = r.source + leader * r.source_stride;
        target = r.out + item * r.out_stride;
        return;
    }
    u64 position = position_of(r, item);
    u64 row = r.ids.data ? row_of(r.ids, load_id(r.ids, position)) : item;
    if (row >= r.ids.table_rows) return;
    target = JOB == FILL ? cached_row(r.cache, r.row_bytes, r.cache.index[row / 32], row) : r.out + row * r.out_stride;
    if (target) source = r.source + (JOB == FILL ? row : position) * r.source_stride;
}

DEVICE int clamp_to_word(i64 bytes) { return min(max(bytes, 0ll), (i64)WORD); }

// Writes a group's window to the row at `target`. Every lane of the warp must call this together.
DEVICE void store_window(const Rows& r, u64 target, i64 offset, uint4 word, u32 lane) {
    u32 lanes = 1 << r.lanes_log2;
    int shift = target ? (target + offset) % WORD : 0;
    if (__any_sync(WHOLE_WARP, shift != 0)) {
        word = shift_in(rotate_lanes(word, lane, lanes), word, shift);
    }
    if (!target) return;
    offset -= shift;
    int from = max(clamp_to_word(-offset), lane == 0 ? shift : 0);
    store_part(target + offset, word, from, clamp_to_word(r.row_bytes - offset));
    if (lane == 0 && shift != 0) {
        // What the rotation brought to the first lane is the end of the window.
        offset += lanes * WORD;
        int to = min(shift, clamp_to_word(r.row_bytes - offset));
        store_part(target + offset, word, clamp_to_word(-offset), to);
    }
}

// N windows to copy: the rows that they are in, and which of its row's windows each is.
template <int N>
struct Windows {
    u64 source[N] = {};  // 0 for a row of zeros
    u64 target[N] = {};  // 0 if there is nothing to do
    u32 number[N];
};

// The N windows from `cursor` on, `step` apart.
template <Job JOB, int N>
DEVICE Windows<N> find_windows(const Rows& r, Cursor cursor, Cursor step, u64 items, Tally& tally) {
    Windows<N> w;
    u64 item[N];
    bool tallied[N];
#pragma unroll
    for (int i = 0; i < N; ++i, cursor.advance(step, r.windows)) {
        item[i] = cursor.item;
        w.number[i] = cursor.window;
        tallied[i] = cursor.window == 0;
        if (JOB != GATHER && item[i] < items) locate_one<JOB>(r, item[i], w.source[i], w.target[i]);
    }
    if (JOB == GATHER) locate(r, item, items, tallied, tally, w.source, w.target);
    return w;
}

// Copies the windows of each group's first `owners` lanes, at any alignment. Every lane of the warp
// must call this together.
template <int N>
DEVICE void copy_shifted(const Rows& r, const Windows<N>& mine, u32 owners, u32 lane) {
    const u32 lanes = 1 << r.lanes_log2;
#pragma unroll 1
    for (u32 owner = 0; owner < owners; ++owner) {
        auto owners_copy = [=](auto value) { return __shfl_sync(WHOLE_WARP, value, owner, lanes); };
        uint4 word[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            u64 source = owners_copy(mine.source[i]);
            word[i] = begin_read(r, source, word_offset(r, source, owners_copy(mine.number[i]), lane));
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
            // Fetched again, since keeping them for eight reads would overflow the registers.
            u64 source = owners_copy(mine.source[i]);
            i64 offset = word_offset(r, source, owners_copy(mine.number[i]), lane);
            store_window(r, owners_copy(mine.target[i]), offset, finish_read(r, source, offset, word[i]), lane);
        }
    }
}

constexpr u32 PAST_ANY_ROW = 1u << 31;

// Whether each word is wholly inside its row or wholly outside, and offsets in a row fit 32 bits.
DEVICE bool is_aligned(const Rows& r) {
    u64 every_address = r.source | r.source_stride | r.out | r.out_stride | r.cache.rows | r.row_bytes;
    return every_address % WORD == 0 && r.row_bytes < PAST_ANY_ROW;
}

// As `copy_shifted`, where `is_aligned` holds.
template <int N>
DEVICE void copy_aligned(const Rows& r, const Windows<N>& mine, u32 owners, u32 lane) {
    const u32 lanes = 1 << r.lanes_log2;
    u32 start[N];  // of the window in its row; one that is before the row wraps round
#pragma unroll
    for (int i = 0; i < N; ++i) start[i] = mine.target[i] ? word_offset(r, mine.source[i], mine.number[i], 0) : PAST_ANY_ROW;
#pragma unroll 1
    for (u32 owner = 0; owner < owners; ++owner) {
        auto owners_copy = [=](auto value) { return __shfl_sync(WHOLE_WARP, value, owner, lanes); };
        u32 offset[N];
        uint4 word[N] = {};
#pragma unroll
        for (int i = 0; i < N; ++i) {
            u64 source = owners_copy(mine.source[i]);
            offset[i] = owners_copy(start[i]) + lane * WORD;
            if (source && offset[i] < (u32)r.row_bytes) word[i] = __ldg((const uint4*)(source + offset[i]));
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
            u64 target = owners_copy(mine.target[i]);
            if (offset[i] < (u32)r.row_bytes) *global<uint4>(target + offset[i]) = word[i];
        }
    }
}

template <Job JOB, int LOADS>
DEVICE void copy_rows(const Rows& r, Threads threads) {
    if (JOB == SCATTER && is_called_off(r.grouping, r.ids)) return;
    // Only the device knows whether there were repeats, so the host always launches this.
    if (JOB == SPREAD && r.grouping.summary->distinct == r.ids.count) return;
    const u32 lanes = 1 << r.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const u32 groups = threads.count >> r.lanes_log2, group = threads.index >> r.lanes_log2;
    const u64 items = JOB == SPREAD ? r.ids.count : item_count(r);
    const bool aligned = is_aligned(r);
    Tally tally;

    // The groups copy neighbouring windows at the same time, which keeps an ordered gather in order.
    const Cursor step(groups, r.windows), round(threads.count * LOADS, r.windows);
    for (Cursor cursor(group + groups * LOADS * lane, r.windows);; cursor.advance(round, r.windows)) {
        // The warp's first group is the last to run out of windows.
        u32 busy_lanes = __popc(__ballot_sync(WHOLE_WARP, cursor.item < items) << (32 - lanes));
        if (busy_lanes == 0) break;
        const auto mine = find_windows<JOB, LOADS>(r, cursor, step, items, tally);
        if (aligned) {
            copy_aligned(r, mine, busy_lanes, lane);
        } else {
            copy_shifted(r, mine, busy_lanes, lane);
        }
    }
    // No other lane has seen this one's ids, so each reports as the first of its group would.
    if (JOB == GATHER) report(r, threads, tally, r.ids.count, items, 0);
}

// The number of loads in flight sizes register arrays, so each choice is an entry point.
KERNEL gather_1(const Rows r) { copy_rows<GATHER, 1>(r, whole_grid()); }
KERNEL gather_2(const Rows r) { copy_rows<GATHER, 2>(r, whole_grid()); }
KERNEL gather_4(const Rows r) { copy_rows<GATHER, 4>(r, whole_grid()); }
KERNEL gather_8(const Rows r) { copy_rows<GATHER, 8>(r, whole_grid()); }
KERNEL spread(const Rows r) { copy_rows<SPREAD, 2>(r, whole_grid()); }
KERNEL fill_cache(const Rows r) { copy_rows<FILL, 4>(r, whole_grid()); }
KERNEL scatter(const Rows r) { copy_rows<SCATTER, 2>(r, whole_grid()); }

KERNEL gather_parts(const Parts parts) {
    for_each_part<Rows>(parts, [](const Rows& r, Threads threads) { copy_rows<GATHER, 4>(r, threads); });
}

KERNEL spread_parts(const Parts parts) {
    for_each_part<Rows>(parts, [](const Rows& r, Threads threads) { copy_rows<SPREAD, 2>(r, threads); });
}
