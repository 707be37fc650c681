// Running many parts of an operation in one launch, from an array of their parameters.
//
// Each part is cut into `slices`, and a block takes one slice after another. So the grid keeps to its
// budget of multiprocessors, and a part with most of the work is still spread over all of them.
#pragma once
#include "words.cuh"

struct Parts {
    u64 parameters;
    u32 count;
    u32 slices;
};

// A thread's place among those that work on one part.
struct Threads {
    u32 index;
    u32 count;
};

DEVICE Threads whole_grid() { return {thread_index(), thread_count()}; }

template <typename Part, typename Body>
DEVICE void for_each_part(const Parts& parts, Body body) {
#pragma unroll 1
    for (u32 item = blockIdx.x; item < parts.count * parts.slices; item += gridDim.x) {
        const Threads threads = {item % parts.slices * blockDim.x + threadIdx.x, parts.slices * blockDim.x};
        body(global<const Part>(parts.parameters)[item / parts.slices], threads);
    }
}
