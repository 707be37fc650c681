/* The manual's examples, which the suite copies to example.inc, on a table of 3 by 2 floats. */
#include "check.h"
#include "driver.h"

static int batches;

static void queue_model(void *stream, const hg_view *rows, const hg_view *edges) {
    float first[2];
    CHECK(!cuMemcpyDtoHAsync_v2(first, rows->data, sizeof first, stream) && !cuStreamSynchronize(stream));
    CHECK(batches++ ? HOLDS(first, 4, 5) : HOLDS(first, 0, 1));
    CHECK(rows->shape[0] == 3 && edges->shape[0] == 2 && !strcmp(edges->device, "cuda:0"));
}

int main(void) {
    void *context, *stream, *d_ids, *d_rows;
    size_t n = 1, capacity = 8;
    float gathered[2];
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
    CHECK(!cuStreamCreate(&stream, 1) && !cuMemAlloc_v2(&d_ids, 8) && !cuMemAlloc_v2(&d_rows, capacity));
    CHECK(!cuMemcpyHtoDAsync_v2(d_ids, (int64_t[]){2}, 8, stream));
#include "example.inc"
    CHECK(!cuMemcpyDtoHAsync_v2(gathered, d_rows, sizeof gathered, stream) && !cuStreamSynchronize(stream));
    CHECK(HOLDS(gathered, 4, 5) && HOLDS(oil, 4, 5) && batches == 2 && !*hg_last_error());
    return 0;
}
