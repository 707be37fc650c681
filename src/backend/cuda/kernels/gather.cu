// out[i] = table[ids[i]], where the table is host memory that is read across the link.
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
//
// The group then shifts its words to the output's alignment in registers and stores them. Windows
// depend on nothing outside themselves, so the grid walks the list of all windows of all rows,
// each thread issuing LOADS reads before it uses the first. Any grid gives the same result; a
// block must be whole warps.
#include "ids.cuh"

// Mirrors `GatherParams` in launch.rs.
struct Gather {
    Ids ids;
    u64 table;      // the first byte of row 0
    u64 table_end;  // one past the last byte of the last row
    u64 row_stride;
    u64 row_bytes;
    u8* out;
    u64 out_stride;
    u32 lanes_log2;
    u32 windows;       // enough for the row that starts furthest into its first window
    u32 window_align;  // 16 or 128
    u32 padding;
};

// A place in the list of all windows.
struct Cursor {
    u64 position;  // in the ids
    u32 window;    // in that id's row

    __device__ Cursor(u32 index, u32 windows) : position(index / windows), window(index % windows) {}

    __device__ void advance(const Cursor& step, u32 windows) {
        window += step.window;
        bool carry = window >= windows;
        position += step.position + carry;
        window -= carry ? windows : 0;
    }
};

// Where this lane's word starts, counted from the start of the row at `source`.
DEVICE i64 word_offset(const Gather& g, u64 source, u32 window, u32 lane) {
    return (((u64)window << g.lanes_log2) + lane) * WORD - (source & (g.window_align - 1));
}

DEVICE bool overlaps_row(const Gather& g, i64 offset) {
    return offset > -WORD && offset < (i64)g.row_bytes;
}

DEVICE bool inside_table(const Gather& g, u64 address) {
    return address >= g.table && address + WORD <= g.table_end;
}

DEVICE int clamp_to_word(i64 bytes) { return min(max(bytes, 0ll), (i64)WORD); }

// Writes a group's window to the output row. Every lane of the warp must call this together.
DEVICE void store_window(const Gather& g, u8* row, i64 offset, uint4 word, u32 lane, bool active) {
    u32 lanes = 1 << g.lanes_log2;
    int shift = active ? (u64)(row + offset) % WORD : 0;
    if (__any_sync(WHOLE_WARP, shift != 0)) {
        word = shift_in(rotate_lanes(word, lane, lanes), word, shift);
    }
    if (!active) return;
    offset -= shift;
    int from = max(clamp_to_word(-offset), lane == 0 ? shift : 0);
    store_part(row + offset, word, from, clamp_to_word(g.row_bytes - offset));
    if (lane == 0 && shift != 0) {
        // What the rotation brought to the first lane is the end of the window.
        offset += lanes * WORD;
        int to = min(shift, clamp_to_word(g.row_bytes - offset));
        store_part(row + offset, word, clamp_to_word(-offset), to);
    }
}

template <int LOADS>
DEVICE void gather(const Gather& g) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 lane = thread & ((1 << g.lanes_log2) - 1);
    const Cursor step((gridDim.x * blockDim.x) >> g.lanes_log2, g.windows);
    Cursor cursor(thread >> g.lanes_log2, g.windows);
    u64 first_bad = NONE;

    while (__any_sync(WHOLE_WARP, cursor.position < g.ids.count)) {
        u64 id[LOADS], source[LOADS];  // a source of 0 stands for a row of zeros
        uint4 word[LOADS];

        Cursor at = cursor;
#pragma unroll
        for (int i = 0; i < LOADS; ++i, at.advance(step, g.windows)) {
            id[i] = load_id(g.ids, min(at.position, g.ids.count - 1));
        }

        at = cursor;
#pragma unroll
        for (int i = 0; i < LOADS; ++i, at.advance(step, g.windows)) {
            u64 row = row_of(g.ids, id[i]);
            bool active = at.position < g.ids.count, valid = row < g.ids.table_rows;
            if (active && !valid) first_bad = min(first_bad, at.position);
            source[i] = active && valid ? g.table + row * g.row_stride : 0;
        }

        // Nothing here waits for a load, so all of them cross the link together.
        at = cursor;
#pragma unroll
        for (int i = 0; i < LOADS; ++i, at.advance(step, g.windows)) {
            i64 offset = word_offset(g, source[i], at.window, lane);
            word[i] = make_uint4(0, 0, 0, 0);
            if (source[i] && overlaps_row(g, offset) && inside_table(g, source[i] + offset)) {
                word[i] = __ldg((const uint4*)(source[i] + offset));
            }
        }

#pragma unroll
        for (int i = 0; i < LOADS; ++i, cursor.advance(step, g.windows)) {
            i64 offset = word_offset(g, source[i], cursor.window, lane);
            if (source[i] && overlaps_row(g, offset) && !inside_table(g, source[i] + offset)) {
                word[i] = load_clipped(source[i] + offset, g.table, g.table_end);
            }
            store_window(g, g.out + cursor.position * g.out_stride, offset, word[i], lane,
                         cursor.position < g.ids.count);
        }
    }

    if (first_bad != NONE && lane == 0 && g.ids.bounds == RAISE) report_bad_id(g.ids, first_bad);
}

// The number of loads in flight sizes register arrays, so each choice is an entry point.
#define GATHER_KERNEL(LOADS)                                                              \
    extern "C" __global__ void __launch_bounds__(512, 1) gather_##LOADS(const Gather g) { \
        gather<LOADS>(g);                                                                 \
    }

GATHER_KERNEL(1)
GATHER_KERNEL(2)
GATHER_KERNEL(4)
GATHER_KERNEL(8)
