// Version 1 of hostgather.h, without its comments. It must never change.
#ifndef HOSTGATHER_H
#define HOSTGATHER_H
#include <stddef.h>
#include <stdint.h>
struct DLManagedTensorVersioned;
#define HG_ABI_VERSION 1
typedef struct hg_array hg_array;
typedef struct hg_store hg_store;
typedef struct hg_table hg_table;
typedef int32_t hg_status;
typedef uint32_t hg_dtype;
typedef struct hg_view {
    size_t size;
    void *data;
    size_t bytes;
    size_t offset;
    const char *device;
    hg_dtype dtype;
    uint32_t ndim;
    const int64_t *shape;
    size_t row_stride;
    struct hg_array *array;
} hg_view;
typedef struct hg_device_info {
    size_t size;
    const char *device;
    const char *name;
    size_t memory_bytes;
    uint32_t maps_writable;
    uint32_t maps_read_only;
} hg_device_info;
typedef uint32_t hg_log_level;
typedef void (*hg_log_callback)(void *context, hg_log_level level, const char *message);
typedef struct hg_wrap_options {
    size_t size;
    const char *device;
    uint64_t writable;
    void (*release)(void *context);
    void *context;
} hg_wrap_options;
typedef uint32_t hg_residency;
typedef struct hg_open_options {
    size_t size;
    const char *device;
    const char *key;
    hg_residency residency;
    uint32_t writable;
    hg_dtype dtype;
    uint32_t ndim;
    const int64_t *shape;
    const uint64_t *offset;
    const size_t *disk_cache_bytes;
    const uint32_t *numa;
} hg_open_options;
typedef uint32_t hg_bounds;
typedef uint32_t hg_route;
typedef struct hg_gather_options {
    size_t size;
    void *stream;
    hg_dtype dtype;
    hg_bounds bounds;
    hg_route route;
    uint32_t check;
    uint64_t max_sms;
    const char *plan;
} hg_gather_options;
typedef struct hg_write_options {
    size_t size;
    void *stream;
    hg_bounds bounds;
    hg_route route;
    uint64_t check;
} hg_write_options;
typedef struct hg_table_info {
    size_t size;
    hg_dtype dtype;
    uint32_t ndim;
    const int64_t *shape;
    size_t row_bytes;
    void *data;
    size_t row_stride;
    uint64_t writable;
} hg_table_info;
typedef uint32_t hg_operations;
typedef struct hg_mapping_info {
    size_t size;
    hg_route route;
    hg_operations declined;
    const char *fallback_reason;
    size_t cached_rows;
    size_t cache_bytes;
} hg_mapping_info;
typedef struct hg_stats {
    size_t size;
    uint64_t rows;
    uint64_t merged_rows;
    uint64_t cache_hits;
    uint64_t link_bytes;
} hg_stats;
#define HG_BOOL 1
#define HG_INT8 2
#define HG_INT16 3
#define HG_INT32 4
#define HG_INT64 5
#define HG_UINT8 6
#define HG_UINT16 7
#define HG_UINT32 8
#define HG_UINT64 9
#define HG_FLOAT16 10
#define HG_BFLOAT16 11
#define HG_FLOAT32 12
#define HG_FLOAT64 13
#define HG_COMPLEX64 14
#define HG_COMPLEX128 15
#define HG_FLOAT8_E4M3FN 16
#define HG_FLOAT8_E5M2 17
#define HG_BOUNDS_RAISE 0
#define HG_BOUNDS_ZERO 1
#define HG_BOUNDS_REMAINDER 2
#define HG_ROUTE_AUTO 0
#define HG_ROUTE_CPU 1
#define HG_ROUTE_DIRECT 2
#define HG_ROUTE_STAGED 3
#define HG_RESIDENCY_AUTO 0
#define HG_RESIDENCY_MAP 1
#define HG_RESIDENCY_LOAD 2
#define HG_RESIDENCY_SHARED 3
#define HG_RESIDENCY_DISK 4
#define HG_OPERATION_GATHER 1
#define HG_OPERATION_CONVERT 2
#define HG_OPERATION_ORDER 4
#define HG_OPERATION_CACHE 8
#define HG_OPERATION_WRITE 16
#define HG_OPERATION_INDEX_ADD 32
#define HG_LOG_ERROR 1
#define HG_LOG_WARNING 2
#define HG_LOG_INFO 3
#define HG_LOG_DEBUG 4
#define HG_OK 0
#define HG_INVALID_ARGUMENT 1
#define HG_WRONG_DTYPE 2
#define HG_BUFFER_TOO_SMALL 3
#define HG_ID_OUT_OF_RANGE 4
#define HG_READ_ONLY 5
#define HG_OUT_OF_MEMORY 6
#define HG_IO_ERROR 7
#define HG_FORMAT_ERROR 8
#define HG_MISSING_KEY 9
#define HG_DEVICE_UNAVAILABLE 10
#define HG_DRIVER_ERROR 11
#define HG_NO_DIRECT_ROUTE 12
#define HG_CAPTURING 13
#define HG_INTERNAL_ERROR 14
#ifdef __cplusplus
extern "C" {
#endif // __cplusplus
uint32_t hg_abi_version(void);
const char *hg_version(void);
hg_status hg_array_empty(hg_dtype dtype,
                         uint32_t ndim,
                         const int64_t *shape,
                         const char *device,
                         struct hg_array **array);
hg_status hg_array_copy_of(const struct hg_view *data, const char *device, struct hg_array **array);
hg_status hg_array_view(struct hg_array *array, struct hg_view *view);
hg_status hg_array_use_on(const struct hg_array *array, void *stream);
void hg_array_free(struct hg_array *array);
hg_status hg_device_count(size_t *count);
hg_status hg_device_get_info(size_t index, struct hg_device_info *info);
hg_status hg_device_from_opencl(void *context, void *device_id, const char **device);
hg_status hg_load_backend(const char *path, const char **name);
hg_status hg_view_from_dlpack(const void *tensor, struct hg_view *view);
hg_status hg_table_from_dlpack(struct DLManagedTensorVersioned *tensor,
                               const char *device,
                               struct hg_table **table);
void hg_set_log_callback(hg_log_callback callback, void *context, hg_log_level level);
hg_status hg_table_wrap(const struct hg_view *data,
                        const struct hg_wrap_options *options,
                        struct hg_table **table);
hg_status hg_table_zeros(hg_dtype dtype,
                         uint32_t ndim,
                         const int64_t *shape,
                         const char *device,
                         struct hg_table **table);
hg_status hg_table_open(const char *path,
                        const struct hg_open_options *options,
                        struct hg_table **table);
hg_status hg_table_to(const struct hg_table *table, const char *device, struct hg_table **other);
hg_status hg_table_quantize(const struct hg_table *table,
                            const char *quantization,
                            struct hg_table **other);
hg_status hg_table_gather(const struct hg_table *table,
                          const struct hg_view *ids,
                          const struct hg_view *out,
                          const struct hg_gather_options *options);
hg_status hg_table_prefetch(const struct hg_table *table,
                            const struct hg_view *ids,
                            const struct hg_gather_options *options);
hg_status hg_table_write(const struct hg_table *table,
                         const struct hg_view *ids,
                         const struct hg_view *rows,
                         const struct hg_write_options *options);
hg_status hg_table_index_add(const struct hg_table *table,
                             const struct hg_view *ids,
                             const struct hg_view *rows,
                             const struct hg_write_options *options);
hg_status hg_table_cache(const struct hg_table *table,
                         const char *device,
                         size_t bytes,
                         const struct hg_view *scores,
                         size_t *cached_rows);
hg_status hg_table_refresh(const struct hg_table *table);
const char *hg_last_error(void);
size_t hg_last_error_position(void);
hg_status hg_store_open(const char *path,
                        const struct hg_open_options *options,
                        struct hg_store **store);
hg_status hg_store_create(const char *path,
                          const struct hg_open_options *options,
                          struct hg_store **store);
hg_status hg_store_count(const struct hg_store *store, size_t *count);
hg_status hg_store_key(const struct hg_store *store,
                       size_t index,
                       const char **key);
hg_status hg_store_get(const struct hg_store *store, const char *key, struct hg_table **table);
hg_status hg_store_insert(struct hg_store *store, const char *key, const struct hg_table *table);
hg_status hg_store_remove(struct hg_store *store, const char *key);
void hg_store_close(struct hg_store *store);
hg_status hg_table_get_info(const struct hg_table *table, struct hg_table_info *info);
hg_status hg_table_get_mapping(const struct hg_table *table,
                               const char *device,
                               struct hg_mapping_info *info);
hg_status hg_table_stats(const struct hg_table *table, uint32_t reset, struct hg_stats *stats);
hg_status hg_table_synchronize(const struct hg_table *table);
hg_status hg_table_flush(const struct hg_table *table);
hg_status hg_table_close(struct hg_table *table);
#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
#endif  /* HOSTGATHER_H */
