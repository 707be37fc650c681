/* An OpenCL layer that makes a runtime do what some do: copy where it was asked to use host memory. */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>

static cl_icd_dispatch layer;
static const cl_icd_dispatch *below;

static cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *error) {
    if (flags & CL_MEM_USE_HOST_PTR && flags & CL_MEM_READ_ONLY)
        flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    return below->clCreateBuffer(context, flags, size, host, error);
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
    layer.clCreateBuffer = create_buffer;
    *entries_out = sizeof layer / sizeof layer.clCreateBuffer;
    *ours = &layer;
    return CL_SUCCESS;
}
