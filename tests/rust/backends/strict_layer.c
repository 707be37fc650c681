/* An OpenCL layer that uses the freedom which the specification gives a runtime: kernels take fewer
 * work-items than the device does, and a queue's reference count means nothing. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <stdio.h>
#include <stdlib.h>

#define KERNEL_LIMIT 6

static cl_icd_dispatch layer;
static const cl_icd_dispatch *below;
static int queue_references;

static cl_int kernel_info(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info name,
                          size_t size, void *value, size_t *size_out) {
    cl_int status = below->clGetKernelWorkGroupInfo(kernel, device, name, size, value, size_out);
    if (name == CL_KERNEL_WORK_GROUP_SIZE && value) *(size_t *)value = KERNEL_LIMIT;
    return status;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *origin,
                     const size_t *all, const size_t *group, cl_uint waits, const cl_event *after,
                     cl_event *event) {
    if (group && group[0] > KERNEL_LIMIT) return CL_INVALID_WORK_GROUP_SIZE;
    return below->clEnqueueNDRangeKernel(queue, kernel, dimensions, origin, all, group, waits, after, event);
}

static cl_int queue_info(cl_command_queue queue, cl_command_queue_info name, size_t size, void *value,
                         size_t *size_out) {
    if (name == CL_QUEUE_REFERENCE_COUNT) abort();
    return below->clGetCommandQueueInfo(queue, name, size, value, size_out);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device,
                                     cl_command_queue_properties properties, cl_int *error) {
    ++queue_references;
    return below->clCreateCommandQueue(context, device, properties, error);
}

static cl_int retain_queue(cl_command_queue queue) {
    ++queue_references;
    return below->clRetainCommandQueue(queue);
}

static cl_int release_queue(cl_command_queue queue) {
    --queue_references;
    return below->clReleaseCommandQueue(queue);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "references to queues at exit: %d\n", queue_references);
}

cl_int clGetLayerInfo(cl_layer_info name, size_t size, void *value, size_t *size_out) {
    if (name != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
    if (value) *(cl_layer_api_version *)value = CL_LAYER_API_VERSION_100;
    if (size_out) *size_out = sizeof(cl_layer_api_version);
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch *target, cl_uint *entries_out,
                   const cl_icd_dispatch **ours) {
    below = target;
    layer.clGetKernelWorkGroupInfo = kernel_info;
    layer.clEnqueueNDRangeKernel = launch;
    layer.clGetCommandQueueInfo = queue_info;
    layer.clCreateCommandQueue = create_queue;
    layer.clRetainCommandQueue = retain_queue;
    layer.clReleaseCommandQueue = release_queue;
    *entries_out = sizeof layer / sizeof layer.clCreateBuffer;
    *ours = &layer;
    return CL_SUCCESS;
}
