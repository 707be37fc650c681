/* Tables, arrays and stores, through the installed header.
 *
 *     tables EMPTY_FOLDER LIBEXAMPLE [DEVICE...]
 */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

static char warning[1000];

static void remember(void *count, hg_log_level level, const char *message) {
    CHECK(level == HG_LOG_WARNING);
    ++*(int *)count;
    snprintf(warning, sizeof warning, "%s", message);
}

/* A writable 4 x 2 table whose row i is {i, 10 + i}. */
static hg_table *counting_table(const char *device) {
    hg_table *table;
    int8_t ids[] = {0, 1, 2, 3};
    float rows[] = {0, 10, 1, 11, 2, 12, 3, 13};
    OK(hg_table_zeros(HG_FLOAT32, 2, (int64_t[]){4, 2}, device, &table));
    OK(hg_table_write(table, FLAT(ids, HG_INT8), FLAT(rows, HG_FLOAT32), NULL));
    return table;
}

static hg_view on(const char *device, const hg_view *data) {
    hg_view view = {.size = sizeof view};
    OK(hg_array_copy_of(data, device, &view.array));
    return view;
}

static void read_back(const hg_view *from, void *to) {
    hg_view host = on(NULL, from);
    OK(hg_array_view(host.array, &host));
    memcpy(to, host.data, host.bytes);
    hg_array_free(host.array);
}

static hg_mapping_info mapping_of(const hg_table *table, const char *device) {
    hg_mapping_info info = {.size = sizeof info};
    OK(hg_table_get_mapping(table, device, &info));
    return info;
}

static void devices(void) {
    size_t count;
    hg_device_info info = {.size = sizeof info};
    CHECK(hg_abi_version() >= HG_ABI_VERSION && strchr(hg_version(), '.'));
    OK(hg_device_count(&count));
    OK(hg_device_get_info(0, &info));
    CHECK(!strcmp(info.device, "cpu") && info.memory_bytes > 0 && info.size == sizeof info);
    FAILS(hg_device_get_info(count, &info), HG_INVALID_ARGUMENT, "was asked for");
}

static void count_release(void *count) { ++*(int *)count; }

static void wrapping(void) {
    /* The last two columns of a 3 x 3 array. */
    float memory[] = {0, 1, 2, 3, 4, 5, 6, 7, 8}, rows[4];
    int released = 0, ids[] = {2, 0};
    hg_table *table, *other = NULL;
    hg_view data = *FLAT(memory, HG_FLOAT32);
    data.ndim = 2, data.shape = (int64_t[]){3, 2}, data.offset = 4, data.row_stride = 12;
    hg_wrap_options options = {.size = sizeof options, .release = count_release, .context = &released};
    OK(hg_table_wrap(&data, &options, &table));

    hg_table_info info = {.size = sizeof info};
    OK(hg_table_get_info(table, &info));
    CHECK(info.data == memory + 1 && info.row_bytes == 8 && info.row_stride == 12 && !info.writable);
    CHECK(info.dtype == HG_FLOAT32 && info.ndim == 2 && info.shape[0] == 3 && info.shape[1] == 2);
    FAILS(hg_table_write(table, FLAT(ids, HG_INT32), FLAT(rows, HG_FLOAT32), NULL), HG_READ_ONLY,
          "read-only");

    OK(hg_table_to(table, NULL, &other));
    OK(hg_table_close(table));
    OK(hg_table_gather(other, FLAT(ids, HG_INT32), FLAT(rows, HG_FLOAT32), NULL));
    CHECK(HOLDS(rows, 7, 8, 1, 2) && released == 0);
    OK(hg_table_close(other));
    CHECK(released == 1);

    data.offset = 8, other = NULL;
    FAILS(hg_table_wrap(&data, &options, &other), HG_BUFFER_TOO_SMALL, "needs 40");
    CHECK(released == 2 && other == NULL);
}

static void *fail_elsewhere(void *unused) {
    CHECK(!*hg_last_error());
    FAILS(hg_table_refresh(NULL), HG_INVALID_ARGUMENT, "table is null");
    return unused;
}

static void mistakes(void) {
    hg_table *table = counting_table(NULL), *none;
    int64_t two[] = {1, -5};
    float rows[] = {9, 9, 9, 9}, three[3];
    double doubles[4];
    hg_view *ids = FLAT(two, HG_INT64), *out = FLAT(rows, HG_FLOAT32), bad = *out;

    FAILS(hg_table_gather(NULL, ids, out, NULL), HG_INVALID_ARGUMENT, "table is null");
    FAILS(hg_table_gather(table, NULL, out, NULL), HG_INVALID_ARGUMENT, "ids is null");
    FAILS(hg_table_gather(table, ids, NULL, NULL), HG_INVALID_ARGUMENT, "out is null");
    FAILS(hg_table_gather(table, ids, FLAT(three, HG_FLOAT32), NULL), HG_BUFFER_TOO_SMALL, "needs 16");
    FAILS(hg_table_gather(table, ids, FLAT(doubles, HG_FLOAT64), NULL), HG_WRONG_DTYPE, "float32");
    FAILS(hg_table_gather(table, FLAT(two, HG_FLOAT64), out, NULL), HG_WRONG_DTYPE, "integers");
    FAILS(hg_table_gather(table, FLAT(two, 999), out, NULL), HG_WRONG_DTYPE, "999");
    FAILS(hg_table_gather(table, FLAT(three, HG_INT64), out, NULL), HG_INVALID_ARGUMENT, "whole");
    bad.data = NULL;
    FAILS(hg_table_gather(table, ids, &bad, NULL), HG_INVALID_ARGUMENT, "null");
    bad = *out, bad.size = 0;
    FAILS(hg_table_gather(table, ids, &bad, NULL), HG_INVALID_ARGUMENT, "out.size");
    bad = *out, bad.ndim = 1, bad.shape = (int64_t[]){-4};
    FAILS(hg_table_gather(table, ids, &bad, NULL), HG_INVALID_ARGUMENT, "negative");
    bad = *out, bad.device = "tpu";
    FAILS(hg_table_gather(table, ids, &bad, NULL), HG_INVALID_ARGUMENT, "cuda[:N]");
    FAILS(hg_table_to(table, "cuda:99", &none), HG_DEVICE_UNAVAILABLE, "unavailable");
    FAILS(hg_table_to(table, NULL, NULL), HG_INVALID_ARGUMENT, "null");
    FAILS(hg_table_zeros(HG_INT8, 1, &(int64_t){1LL << 60}, NULL, &none), HG_OUT_OF_MEMORY, "allocate");

    FAILS(hg_table_gather(table, ids, out, NULL), HG_ID_OUT_OF_RANGE, "id -5");
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    CHECK(hg_last_error_position() == 1 && strstr(hg_last_error(), "id -5") && HOLDS(rows, 9, 9, 9, 9));

    /* Structs from a later header work until they ask for something new. */
    struct { hg_gather_options known; char later[2000]; } newer = {.known.size = sizeof newer};
    newer.known.bounds = HG_BOUNDS_ZERO;
    OK(hg_table_gather(table, ids, out, &newer.known));
    CHECK(HOLDS(rows, 1, 11, 0, 0));
    newer.later[1999] = 1;
    FAILS(hg_table_gather(table, ids, out, &newer.known), HG_INVALID_ARGUMENT, "lacks");
    /* And of shorter ones, nothing more is read or written. */
    hg_gather_options older = {.size = offsetof(hg_gather_options, dtype), .bounds = HG_BOUNDS_ZERO};
    FAILS(hg_table_gather(table, ids, out, &older), HG_ID_OUT_OF_RANGE, "id -5");
    hg_table_info info = {.size = offsetof(hg_table_info, row_bytes), .row_bytes = 77};
    OK(hg_table_get_info(table, &info));
    CHECK(info.ndim == 2 && info.row_bytes == 77);

    OK(hg_table_close(table));
    OK(hg_table_close(NULL));
    hg_array_free(NULL);
    hg_store_close(NULL);
}

static void files(void) {
    hg_table *table = counting_table(NULL), *small;
    hg_store *store;
    uint8_t last[] = {3};
    float row[2];
    size_t count, cache_bytes = 1 << 20;
    const char *key;
    OK(hg_store_create("store", NULL, &store));
    OK(hg_store_insert(store, "x", table));
    OK(hg_store_insert(store, "y", table));
    OK(hg_store_remove(store, "x"));
    hg_store_close(store);

    OK(hg_table_quantize(table, "int8-rowwise", &small));
    OK(hg_table_gather(small, FLAT(last, HG_UINT8), FLAT(row, HG_FLOAT32), NULL));
    CHECK(row[0] > 2.9 && row[0] < 3.1 && row[1] > 12.9 && row[1] < 13.1);
    OK(hg_table_close(small));
    OK(hg_table_close(table));

    OK(hg_store_open("store", NULL, &store));
    OK(hg_store_count(store, &count));
    OK(hg_store_key(store, 0, &key));
    CHECK(count == 1 && !strcmp(key, "y"));
    FAILS(hg_store_get(store, "x", &table), HG_MISSING_KEY, "\"y\"");
    OK(hg_store_get(store, "y", &table));
    hg_store_close(store);
    OK(hg_table_gather(table, FLAT(last, HG_UINT8), FLAT(row, HG_FLOAT32), NULL));
    CHECK(HOLDS(row, 3, 13));
    OK(hg_table_close(table));

    for (hg_residency home = HG_RESIDENCY_LOAD; home <= HG_RESIDENCY_DISK; home++) {
        hg_open_options open = {.size = sizeof open, .key = "y", .residency = home};
        hg_table_info info = {.size = sizeof info};
        if (home == HG_RESIDENCY_DISK) open.disk_cache_bytes = &cache_bytes;
        OK(hg_table_open("store", &open, &table));
        OK(hg_table_get_info(table, &info));
        CHECK(!info.data == (home == HG_RESIDENCY_DISK) && info.writable == (home == HG_RESIDENCY_LOAD));
        memset(row, 0, sizeof row);
        OK(hg_table_prefetch(table, FLAT(last, HG_UINT8), NULL));
        OK(hg_table_gather(table, FLAT(last, HG_UINT8), FLAT(row, HG_FLOAT32), NULL));
        CHECK(HOLDS(row, 3, 13));
        OK(hg_table_close(table));
    }

    FILE *raw = fopen("raw", "w+");
    float zeros[9] = {0}, saved[9];
    CHECK(raw && fwrite(zeros, sizeof zeros, 1, raw) == 1 && !fflush(raw));
    hg_open_options options = {.size = sizeof options, .dtype = HG_FLOAT32, .writable = 1};
    options.ndim = 2, options.shape = (int64_t[]){-1, 2}, options.offset = &(uint64_t){4};
    options.residency = HG_RESIDENCY_MAP;
    OK(hg_table_open("raw", &options, &table));
    OK(hg_table_write(table, FLAT(last, HG_UINT8), FLAT(row, HG_FLOAT32), NULL));
    OK(hg_table_flush(table));
    CHECK(pread(fileno(raw), saved, sizeof saved, 0) == sizeof saved && HOLDS(saved + 6, 0, 3, 13));
    OK(hg_table_close(table));
    fclose(raw);
    FAILS(hg_table_open("missing", NULL, &table), HG_IO_ERROR, "missing");
    FAILS(hg_table_open("raw", NULL, &table), HG_FORMAT_ERROR, "raw");
}

/* Every device gives the same results, whatever it does itself. */
static void rows_on(const char *device) {
    hg_table *table = counting_table(device);
    int32_t numbers[] = {3, -4, 3}, wrong[] = {1, 9, 2};
    float rows[6], ones[] = {1, 1, 1, 1, 1, 1}, scores[] = {0, 0, 0, 9};
    double doubles[6];
    hg_view ids = on(device, FLAT(numbers, HG_INT32)), bad = on(device, FLAT(wrong, HG_INT32));
    hg_view values = on(device, FLAT(ones, HG_FLOAT32));
    hg_view out = {.size = sizeof out}, wide = out;
    OK(hg_array_empty(HG_FLOAT32, 2, (int64_t[]){3, 2}, device, &out.array));
    OK(hg_array_empty(HG_FLOAT64, 2, (int64_t[]){3, 2}, device, &wide.array));

    OK(hg_table_gather(table, &ids, &out, NULL));
    OK(hg_array_use_on(out.array, NULL));
    read_back(&out, rows);
    CHECK(HOLDS(rows, 3, 13, 0, 10, 3, 13));
    FAILS(hg_table_gather(table, &ids, &ids, NULL), HG_INVALID_ARGUMENT, "overlaps");

    hg_gather_options options = {.size = sizeof options, .dtype = HG_FLOAT64, .plan = "lanes=2"};
    options.bounds = HG_BOUNDS_REMAINDER, options.max_sms = 1;
    OK(hg_table_gather(table, &bad, &wide, &options));
    read_back(&wide, doubles);
    CHECK(doubles[2] == 1 && doubles[3] == 11 && doubles[5] == 12);
    options = (hg_gather_options){.size = sizeof options, .check = 1};
    FAILS(hg_table_gather(table, &bad, &out, &options), HG_ID_OUT_OF_RANGE, "id 9");
    CHECK(hg_last_error_position() == 1);

    size_t cached;
    OK(hg_table_cache(table, device, 1 << 20, FLAT(scores, HG_FLOAT32), &cached));
    CHECK(cached == (strncmp(device, "cuda", 4) ? mapping_of(table, device).cached_rows : 4));

    hg_write_options checked = {.size = sizeof checked, .check = 1};
    FAILS(hg_table_write(table, &bad, &values, &checked), HG_ID_OUT_OF_RANGE, "id 9");
    OK(hg_table_write(table, &ids, &values, NULL));
    FAILS(hg_table_index_add(table, &ids, &values, &checked), HG_ID_OUT_OF_RANGE, "id -4");
    hg_write_options wrapping = {.size = sizeof wrapping, .bounds = HG_BOUNDS_REMAINDER};
    OK(hg_table_index_add(table, &ids, &values, &wrapping));
    OK(hg_table_synchronize(table));
    hg_table_info info = {.size = sizeof info};
    OK(hg_table_get_info(table, &info));
    CHECK(HOLDS(info.data, 2, 2, 1, 11, 2, 12, 3, 3));

    hg_stats stats = {.size = sizeof stats};
    ((float *)info.data)[0] = 50;
    OK(hg_table_refresh(table));
    OK(hg_table_stats(table, 1, &stats));
    OK(hg_table_gather(table, &ids, &out, NULL));
    read_back(&out, rows);
    CHECK(HOLDS(rows, 3, 3, 50, 2, 3, 3));
    OK(hg_table_stats(table, 0, &stats));
    uint64_t counted = strcmp(device, "cpu") ? 3 : 0;
    CHECK(stats.rows == counted && stats.cache_hits == (cached ? 3 : 0));
    CHECK(stats.link_bytes == (cached ? 0 : 8 * counted));

    hg_array *arrays[] = {ids.array, bad.array, values.array, out.array, wide.array};
    for (int i = 0; i < 5; i++) hg_array_free(arrays[i]);
    OK(hg_table_close(table));
}

static void back_end(const char *path) {
    const char *name;
    FAILS(hg_load_backend("./missing.so", NULL), HG_IO_ERROR, "missing.so");
    OK(hg_load_backend(path, &name));
    CHECK(!strcmp(name, "example"));
    FAILS(hg_load_backend(path, NULL), HG_INVALID_ARGUMENT, "is taken");
    uint64_t (*gathers)(void);
    *(void **)&gathers = dlsym(dlopen(path, RTLD_NOW), "example_gathers");

    int warnings = 0, first[] = {1};
    float row[2];
    double doubles[2] = {0};
    hg_set_log_callback(remember, &warnings, HG_LOG_WARNING);
    hg_table *table = counting_table("example:1");
    hg_view out = on("example:1", FLAT(doubles, HG_FLOAT64));
    hg_gather_options options = {.size = sizeof options, .dtype = HG_FLOAT64, .route = HG_ROUTE_DIRECT};
    FAILS(hg_table_gather(table, FLAT(first, HG_INT32), &out, &options), HG_NO_DIRECT_ROUTE, "convert");
    CHECK(strstr(hg_last_error(), "example:1") && warnings == 0);
    options.route = HG_ROUTE_AUTO;
    for (int i = 0; i < 2; i++) OK(hg_table_gather(table, FLAT(first, HG_INT32), &out, &options));
    read_back(&out, doubles);
    CHECK(doubles[1] == 11 && gathers() == 0 && warnings == 1 && strstr(warning, "convert"));
    hg_mapping_info info = mapping_of(table, "example:1");
    CHECK(info.route == HG_ROUTE_DIRECT && info.declined == HG_OPERATION_CONVERT && !info.fallback_reason);
    CHECK(mapping_of(table, "example:0").route == HG_ROUTE_AUTO);

    /* This back end's memory is the heap, so a plain pointer is its device memory too. */
    hg_view own = *FLAT(row, HG_FLOAT32);
    own.device = "example:1";
    OK(hg_table_gather(table, FLAT(first, HG_INT32), &own, NULL));
    CHECK(HOLDS(row, 1, 11) && gathers() == 1);
    hg_array_free(out.array);
    OK(hg_table_close(table));

    hg_set_log_callback(NULL, NULL, 0);
    rows_on("example:0");
}

int main(int argc, char **argv) {
    CHECK(argc >= 3 && !chdir(argv[1]));
    devices();
    wrapping();
    mistakes();
    files();
    back_end(argv[2]);
    rows_on("cpu");
    for (int i = 3; i < argc; i++) rows_on(argv[i]);
    return 0;
}
