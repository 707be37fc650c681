// Copying rows as bytes, between the host's table and the device. rows.cuh says how they are read.
//
// A group shifts the words of its window to the target's alignment in registers and stores them.
// Windows depend on nothing outside themselves, so the grid walks the list of all windows of all
// rows, each thread issuing LOADS reads before it uses the first. Any grid gives the same result;
// a block must be whole warps.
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
    target = JOB == FILL ? cached_row(r, r.cache.index[row / 32], row) : r.out + row * r.out_stride;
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

template <Job JOB, int LOADS>
DEVICE void copy_rows(const Rows& r) {
    if (JOB == SCATTER && is_called_off(r.grouping, r.ids)) return;
    const u32 lane = threadIdx.x & ((1 << r.lanes_log2) - 1);
    const u64 items = JOB == SPREAD ? r.ids.count : item_count(r);
    const Cursor step(thread_count() >> r.lanes_log2, r.windows);
    Cursor cursor(thread_index() >> r.lanes_log2, r.windows);
    Tally tally;

    while (__any_sync(WHOLE_WARP, cursor.item < items)) {
        u64 item[LOADS], source[LOADS] = {}, target[LOADS] = {};
        bool tallied[LOADS];
        uint4 word[LOADS];

        Cursor at = cursor;
#pragma unroll
        for (int i = 0; i < LOADS; ++i, at.advance(step, r.windows)) {
            item[i] = at.item;
            tallied[i] = at.window == 0 && lane == 0;
            if (JOB != GATHER && at.item < items) locate_one<JOB>(r, at.item, source[i], target[i]);
        }
        if (JOB == GATHER) locate(r, item, items, tallied, tally, source, target);

        at = cursor;
#pragma unroll
        for (int i = 0; i < LOADS; ++i, at.advance(step, r.windows)) {
            word[i] = begin_read(r, source[i], word_offset(r, source[i], at.window, lane));
        }

#pragma unroll
        for (int i = 0; i < LOADS; ++i, cursor.advance(step, r.windows)) {
            i64 offset = word_offset(r, source[i], cursor.window, lane);
            store_window(r, target[i], offset, finish_read(r, source[i], offset, word[i]), lane);
        }
    }
    if (JOB == GATHER) report(r, tally, items, lane);
}

// The number of loads in flight sizes register arrays, so each choice is an entry point.
KERNEL gather_1(const Rows r) { copy_rows<GATHER, 1>(r); }
KERNEL gather_2(const Rows r) { copy_rows<GATHER, 2>(r); }
KERNEL gather_4(const Rows r) { copy_rows<GATHER, 4>(r); }
KERNEL gather_8(const Rows r) { copy_rows<GATHER, 8>(r); }
KERNEL spread(const Rows r) { copy_rows<SPREAD, 2>(r); }
KERNEL fill_cache(const Rows r) { copy_rows<FILL, 4>(r); }
KERNEL scatter(const Rows r) { copy_rows<SCATTER, 2>(r); }
