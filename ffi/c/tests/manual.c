/* The manual's example, which the suite copies to example.inc, on a table of 3 by 2 floats. */
#include "check.h"
#include "driver.h"

int main(void) {
    void *context, *stream, *d_ids, *d_rows;
    size_t n = 1, capacity = 8;
    float row[2];
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
    CHECK(!cuStreamCreate(&stream, 1) && !cuMemAlloc_v2(&d_ids, 8) && !cuMemAlloc_v2(&d_rows, capacity));
    CHECK(!cuMemcpyHtoDAsync_v2(d_ids, (int64_t[]){2}, 8, stream));
#include "example.inc"
    CHECK(!cuMemcpyDtoHAsync_v2(row, d_rows, sizeof row, stream) && !cuStreamSynchronize(stream));
    CHECK(HOLDS(row, 4, 5));
    return 0;
}
