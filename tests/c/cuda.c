/* A runtime's own stream and device memory. */
#include "check.h"
#include "driver.h"

int main(void) {
    void *context, *stream, *memory, *pinned;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 1) && !cuCtxPushCurrent_v2(context));
    CHECK(!cuStreamCreate(&stream, 1) && !cuMemAlloc_v2(&memory, 64) && !cuMemHostAlloc(&pinned, 64, 0));

    static float values[] = {0, 10, 1, 11, 2, 12};
    hg_view data = *FLAT(values, HG_FLOAT32);
    data.ndim = 2, data.shape = (int64_t[]){3, 2};
    hg_table *table;
    OK(hg_table_wrap(&data, &(hg_wrap_options){sizeof(hg_wrap_options), "cuda:1", 1, NULL, NULL}, &table));

    /* The ids and the rows share one allocation. Nothing waits until the rows are copied back. */
    hg_view ids = {.size = sizeof ids, .data = memory, .bytes = 12, .device = "cuda:1", .dtype = HG_INT32};
    hg_view out = ids;
    out.bytes = 64, out.offset = 16, out.dtype = HG_FLOAT32;
    hg_gather_options options = {.size = sizeof options, .stream = stream, .route = HG_ROUTE_DIRECT};
    memcpy(pinned, (int32_t[]){2, 7, -3}, 12);
    CHECK(!cuMemcpyHtoDAsync_v2(memory, pinned, 12, stream));
    OK(hg_table_gather(table, &ids, &out, &options));
    CHECK(!cuMemcpyDtoHAsync_v2(pinned, (char *)memory + 16, 24, stream) && !cuStreamSynchronize(stream));
    CHECK(HOLDS(pinned, 2, 12, 0, 0, 0, 10));
    FAILS(hg_table_synchronize(table), HG_ID_OUT_OF_RANGE, "id 7 at position 1");

    /* The CPU takes the last two, in the stream's order, and finds the bad id. */
    options.route = HG_ROUTE_SPLIT;
    OK(hg_table_set_plan(table, "cuda:1", "cpu_share=0.7"));
    OK(hg_table_gather(table, &ids, &out, &options));
    FAILS(hg_table_synchronize(table), HG_ID_OUT_OF_RANGE, "id 7 at position 1");
    hg_stats stats = {.size = sizeof stats};
    OK(hg_table_stats(table, 0, &stats));
    CHECK(stats.rows == 6 && stats.cpu_rows == 2);

    /* Those rows go back, to rows 2, 1 and 0. */
    hg_write_options write = {.size = sizeof write, .stream = stream, .route = HG_ROUTE_DIRECT};
    write.bounds = HG_BOUNDS_REMAINDER, out.bytes = 40;
    OK(hg_table_write(table, &ids, &out, &write));
    OK(hg_table_close(table));
    CHECK(HOLDS(values, 0, 10, 0, 0, 2, 12));
    CHECK(!cuStreamDestroy_v2(stream) && !cuMemFree_v2(memory) && !cuMemFreeHost(pinned));
    return 0;
}
