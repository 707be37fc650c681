// A batch's ids with repeats merged, roughly in the table's order. group.cu makes it.
#pragma once
#include "ids.cuh"

struct Summary {
    u32 distinct;  // the length of `order`
    u32 any_bad;
};

// Of the positions that name one row, the last is their leader. A bad id leads itself.
struct Grouping {
    Summary* summary;
    u32* order;    // the leaders
    u32* leaders;  // for each position
};

// A write with a bad id changes no row at all.
DEVICE bool is_called_off(const Grouping& grouping, const Ids& ids) {
    return ids.bounds == RAISE && grouping.summary->any_bad;
}
