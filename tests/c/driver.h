/* The CUDA driver's few functions that the tests call, so that no toolkit is needed. */
#include <stddef.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuStreamDestroy_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemFreeHost(void *);
int cuMemHostAlloc(void **, size_t, unsigned);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, void *, size_t, void *);
