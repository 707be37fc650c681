// Version 1 of hostgather_backend.h, without its comments. It must never change.
#pragma once
#include <stddef.h>
#include <stdint.h>
#define HG_BACKEND_ABI_VERSION 1
#define HG_BACKEND_OUT_OF_MEMORY -12
#define HG_BACKEND_BOUNDS_RAISE 0
#define HG_BACKEND_BOUNDS_ZERO 1
#define HG_BACKEND_BOUNDS_REMAINDER 2
typedef struct hg_backend_device {
    size_t size;
    const char *name;
    size_t memory_bytes;
} hg_backend_device;
typedef struct hg_backend_table {
    size_t size;
    void *data;
    size_t rows;
    size_t row_bytes;
    size_t row_stride;
    uint64_t writable;
    const char *dtype;
} hg_backend_table;
typedef struct hg_backend_bad_id {
    uint64_t position;
    uint64_t id;
    uint64_t id_is_signed;
} hg_backend_bad_id;
typedef struct hg_backend_batch {
    size_t size;
    const struct hg_backend_table *table;
    uint64_t mapping;
    size_t count;
    uint64_t ids;
    size_t ids_offset;
    size_t id_bytes;
    uint32_t id_is_signed;
    uint32_t bounds;
    uint64_t rows;
    size_t rows_offset;
    size_t row_stride;
    struct hg_backend_bad_id *bad_id;
} hg_backend_batch;
typedef struct hg_backend {
    uint32_t abi_version;
    uint32_t size;
    const char *name;
    int32_t (*device_count)(uint32_t *count);
    int32_t (*describe)(uint32_t device, struct hg_backend_device *out);
    int32_t (*allocate)(uint32_t device, size_t bytes, uint64_t *memory);
    void (*deallocate)(uint32_t device, uint64_t memory);
    int32_t (*upload)(uint32_t device,
                      size_t stream,
                      const void *host,
                      uint64_t memory,
                      size_t offset,
                      size_t bytes);
    int32_t (*download)(uint32_t device,
                        size_t stream,
                        void *host,
                        uint64_t memory,
                        size_t offset,
                        size_t bytes);
    const char *(*error_message)(int32_t code);
    int32_t (*allocate_pinned)(uint32_t device, size_t bytes, void **memory);
    void (*deallocate_pinned)(uint32_t device, void *memory);
    int32_t (*synchronize)(uint32_t device);
    int32_t (*create_stream)(uint32_t device, size_t *stream);
    void (*destroy_stream)(uint32_t device, size_t stream);
    int32_t (*record)(uint32_t device, size_t stream, size_t *event);
    int32_t (*is_complete)(uint32_t device, size_t event, uint32_t *done);
    int32_t (*wait)(uint32_t device, size_t event);
    void (*release_event)(uint32_t device, size_t event);
    int32_t (*run_after)(uint32_t device, size_t stream, size_t event);
    int32_t (*map)(uint32_t device, const struct hg_backend_table *table, uint64_t *mapping);
    void (*unmap)(uint32_t device, uint64_t mapping);
    int32_t (*gather)(uint32_t device, size_t stream, const struct hg_backend_batch *batch);
    int32_t (*write)(uint32_t device, size_t stream, const struct hg_backend_batch *batch);
    int32_t (*index_add)(uint32_t device, size_t stream, const struct hg_backend_batch *batch);
} hg_backend;
#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default"))) const hg_backend *hostgather_backend(uint32_t abi_version);
