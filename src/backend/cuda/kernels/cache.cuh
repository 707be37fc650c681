// Hot rows in device memory, in the table's order.
#pragma once
#include "words.cuh"

struct Cache {
    const uint2* index;  // for each 32 rows: which are cached, and how many before them; or null
    u64 rows;
};

// Where the cache keeps `row`, given its entry in the index; or 0.
DEVICE u64 cached_row(const Cache& cache, u64 row_bytes, uint2 entry, u64 row) {
    u32 bit = 1u << (row % 32);
    return entry.x & bit ? cache.rows + (entry.y + __popc(entry.x & (bit - 1))) * row_bytes : 0;
}
