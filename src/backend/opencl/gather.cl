// OpenCL C 1.2 with no extensions. `Gather` in kernels.rs mirrors the struct below.

enum { RAISE, ZERO, REMAINDER, STRICT };

#define NONE ULONG_MAX

typedef struct {
    ulong ids_offset, count, id_bytes, id_is_signed, bounds;
    ulong table_rows, row_bytes, row_stride;
    ulong out_offset, out_stride;
    ulong lanes;  // work-items that copy one row together
} Gather;

// The id at `position`, widened to 64 bits.
ulong load_id(Gather g, global const uchar* ids, ulong position) {
    global const uchar* at = ids + g.ids_offset + position * g.id_bytes;
    ulong id = g.id_bytes == 8   ? *(global const ulong*)at
               : g.id_bytes == 4 ? *(global const uint*)at
               : g.id_bytes == 2 ? *(global const ushort*)at
                                 : *at;
    ulong sign = g.id_is_signed << (8 * g.id_bytes - 1);
    return (id ^ sign) - sign;
}

// The row that `id` names. Any result that is not below `table_rows` means that it names none.
ulong row_of(Gather g, ulong id) {
    if (!g.id_is_signed || (long)id >= 0) return g.bounds == REMAINDER ? id % g.table_rows : id;
    if (g.bounds == REMAINDER) return g.table_rows - 1 - ~id % g.table_rows;
    return g.bounds == RAISE ? id + g.table_rows : NONE;
}

// Neighbouring lanes move neighbouring words, of the widest kind that both addresses allow.
void copy(global uchar* to, global const uchar* from, ulong bytes, ulong lane, ulong lanes) {
    size_t addresses = (size_t)to | (size_t)from;
    ulong done = 0;
    if (addresses % 16 == 0) {
        for (ulong i = lane; i < bytes / 16; i += lanes)
            ((global uint4*)to)[i] = ((global const uint4*)from)[i];
        done = bytes / 16 * 16;
    } else if (addresses % 4 == 0) {
        for (ulong i = lane; i < bytes / 4; i += lanes)
            ((global uint*)to)[i] = ((global const uint*)from)[i];
        done = bytes / 4 * 4;
    }
    for (ulong i = done + lane; i < bytes; i += lanes) to[i] = from[i];
}

// Copies what lies in one segment, bytes `first` to `end` of the table, of each row that is asked
// for. A row may straddle segments. The first segment's launch also deals with bad ids.
kernel void gather(Gather g, global const uchar* ids, global uchar* out, global uint* saw_bad_id,
                   global const uchar* segment, ulong segment_offset, ulong first, ulong end) {
    ulong lane = get_global_id(0) % g.lanes, step = get_global_size(0) / g.lanes;
    for (ulong position = get_global_id(0) / g.lanes; position < g.count; position += step) {
        ulong row = row_of(g, load_id(g, ids, position));
        global uchar* to = out + g.out_offset + position * g.out_stride;
        if (row < g.table_rows) {
            ulong start = row * g.row_stride;
            ulong low = max(start, first), high = min(start + g.row_bytes, end);
            if (low < high)
                copy(to + (low - start), segment + segment_offset + (low - first), high - low, lane,
                     g.lanes);
        } else if (first == 0) {
            for (ulong i = lane; i < g.row_bytes; i += g.lanes) to[i] = 0;
            if (g.bounds == RAISE || g.bounds == STRICT) *saw_bad_id = 1;
        }
    }
}

// One work-group finds the lowest bad position, if `gather` met one. A minimum taken inside `gather`
// would need 64-bit atomics on host memory, which few devices have.
kernel void report(Gather g, global const uchar* ids, global uint* saw_bad_id, global ulong* faults,
                   ulong fault_word) {
    local ulong lowest[LARGEST_GROUP];
    const size_t group = get_local_size(0);
    ulong mine = NONE;
    if (*saw_bad_id)
        for (ulong position = get_local_id(0); position < g.count && mine == NONE; position += group)
            if (row_of(g, load_id(g, ids, position)) >= g.table_rows) mine = position;
    lowest[get_local_id(0)] = mine;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0 && *saw_bad_id) {
        *saw_bad_id = 0;
        for (size_t i = 1; i < group; i++) mine = min(mine, lowest[i]);
        global ulong* fault = faults + fault_word;  // position, id, id_is_signed
        if (mine < fault[0]) {
            fault[1] = load_id(g, ids, mine);
            fault[2] = g.id_is_signed;
            fault[0] = mine;
        }
    }
}

kernel void peek(global const uchar* from, ulong offset, global uchar* to) { *to = from[offset]; }
