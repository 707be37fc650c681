// Ids on the device: reading them, the bounds rule, and reporting a bad one without a trap.
#pragma once
#include "words.cuh"

enum Bounds : u32 { RAISE, ZERO, REMAINDER };

// Mapped host memory, one for each table and stream. Mirrors `FaultRecord` in interface/operands.rs.
struct Fault {
    u64 lowest;  // the lowest bad position so far, or NONE; kept with device-scope atomics
    u64 id;
    u64 id_is_signed;
};

struct Ids {
    const u8* data;  // null, when filling a cache, for every row in turn
    u64 count;
    u64 table_rows;
    Fault* fault;
    u32 id_bytes;
    u32 is_signed;
    Bounds bounds;
    u32 counts_back;  // whether a negative id counts from the end; the strict rule is RAISE without it
};

template <typename Stored, int N>
DEVICE void load_ids_as(const Ids& ids, const u64 (&position)[N], u64 (&id)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) id[i] = __ldg((const Stored*)ids.data + position[i]);
}

// The ids at N positions, widened to 64 bits. All the loads start before the first is used.
template <int N>
DEVICE void load_ids(const Ids& ids, const u64 (&position)[N], u64 (&id)[N]) {
    if (ids.id_bytes == 8) return load_ids_as<u64>(ids, position, id);
    if (ids.id_bytes == 4) {
        load_ids_as<u32>(ids, position, id);
    } else if (ids.id_bytes == 2) {
        load_ids_as<u16>(ids, position, id);
    } else {
        load_ids_as<u8>(ids, position, id);
    }
    u64 sign = (u64)ids.is_signed << (8 * ids.id_bytes - 1);
#pragma unroll
    for (int i = 0; i < N; ++i) id[i] = (id[i] ^ sign) - sign;
}

DEVICE u64 load_id(const Ids& ids, u64 position) {
    u64 id[1];
    load_ids(ids, {position}, id);
    return id[0];
}

// The row that `id` names. Any result that is not below `table_rows` means that it names none.
DEVICE u64 row_of(const Ids& ids, u64 id) {
    bool negative = ids.is_signed && (i64)id < 0;
    if (ids.bounds == REMAINDER) {
        u64 rest = (negative ? ~id : id) % ids.table_rows;
        return negative ? ids.table_rows - 1 - rest : rest;
    }
    return negative && ids.counts_back ? id + ids.table_rows : id;
}

// Records the bad id at `position` unless a lower one is known.
//
// Threads race to store the id. Each checks afterwards that it stored the lowest one's and
// stores again if not, so the last store to land is the right one and no lock is needed.
DEVICE void report_bad_id(const Ids& ids, u64 position) {
    if (atomicMin(&ids.fault->lowest, position) <= position) return;
    volatile Fault* fault = ids.fault;
    fault->id_is_signed = ids.is_signed;
    for (;;) {
        fault->id = load_id(ids, position);
        __threadfence_system();
        u64 lowest = atomicMin(&ids.fault->lowest, position);
        if (lowest >= position) return;
        position = lowest;
    }
}
