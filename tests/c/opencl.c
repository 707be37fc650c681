/* A runtime's own OpenCL context, queue and buffers. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "check.h"

int main(void) {
    cl_platform_id platform;
    cl_device_id id;
    CHECK(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, NULL));
    cl_context context = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, id, 0, NULL);
    cl_mem numbers = clCreateBuffer(context, CL_MEM_READ_WRITE, 16, NULL, NULL);
    cl_mem memory = clCreateBuffer(context, CL_MEM_READ_WRITE, 24, NULL, NULL);

    const char *device, *again;
    OK(hg_device_from_opencl(context, id, &device));
    OK(hg_device_from_opencl(context, id, &again));
    CHECK(!strcmp(device, again) && strcmp(device, "opencl:0"));
    FAILS(hg_device_from_opencl(context, NULL, &again), HG_INVALID_ARGUMENT, "not one of");

    float values[] = {0, 10, 1, 11, 2, 12}, rows[4];
    hg_view data = *FLAT(values, HG_FLOAT32);
    data.ndim = 2, data.shape = (int64_t[]){3, 2};
    hg_table *table;
    OK(hg_table_wrap(&data, NULL, &table));
    hg_view ids = {.size = sizeof ids, .data = numbers, .bytes = 16, .device = device, .dtype = HG_INT64};
    hg_view out = {.size = sizeof out, .data = memory, .bytes = 24, .offset = 8, .device = device};
    out.dtype = HG_FLOAT32;

    /* The queue is held up until after the call, so the call cannot have waited for it. */
    cl_event gate = clCreateUserEvent(context, NULL);
    int64_t wanted[] = {2, -2};
    hg_gather_options options = {.size = sizeof options, .stream = queue, .route = HG_ROUTE_DIRECT};
    CHECK(!clEnqueueWriteBuffer(queue, numbers, CL_FALSE, 0, 16, wanted, 1, &gate, NULL));
    OK(hg_table_gather(table, &ids, &out, &options));
    CHECK(!clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(!clEnqueueReadBuffer(queue, memory, CL_TRUE, 8, 16, rows, 0, NULL, NULL));
    CHECK(HOLDS(rows, 2, 12, 1, 11));

    hg_view bad = out;
    bad.bytes = 100, bad.offset = 12;
    FAILS(hg_table_gather(table, &ids, &bad, &options), HG_INVALID_ARGUMENT, "has 24 bytes");
    bad = out, bad.data = numbers, bad.offset = 0;
    FAILS(hg_table_gather(table, &ids, &bad, &options), HG_INVALID_ARGUMENT, "overlaps the ids");
    bad = out, bad.device = "opencl:0";
    FAILS(hg_table_gather(table, FLAT(wanted, HG_INT64), &bad, &options), HG_INVALID_ARGUMENT, "queue");
    FAILS(hg_table_gather(table, FLAT(wanted, HG_INT64), &bad, NULL), HG_INVALID_ARGUMENT, "buffer");
    options.stream = clCreateCommandQueue(context, id, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    if (options.stream)
        FAILS(hg_table_gather(table, &ids, &out, &options), HG_INVALID_ARGUMENT, "in order");
    OK(hg_table_close(table));
    return 0;
}
