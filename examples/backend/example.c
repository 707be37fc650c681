/* A back end that offers only memory and gather. Its two "devices" are the host's heap.
 *
 *     cc -shared -fPIC $(pkg-config --cflags hostgather) example.c -o libexample.so
 *     hostgather gather cora.npz --key features --ids 0,5 --backend ./libexample.so --device example:1
 *
 * All work is done when a call returns, so it needs no streams or events.
 */
#include <hostgather_backend.h>
#include <stdlib.h>
#include <string.h>

static uint64_t gathers;

/* Not part of the interface: it lets a program see that `gather` below is what ran. */
uint64_t example_gathers(void) { return __atomic_load_n(&gathers, __ATOMIC_RELAXED); }

static unsigned char *at(uint64_t memory, size_t offset) {
    return (unsigned char *)(uintptr_t)memory + offset;
}

static int32_t device_count(uint32_t *count) {
    *count = 2;
    return 0;
}

static int32_t describe(uint32_t device, hg_backend_device *out) {
    out->name = device == 0 ? "First example device" : "Second example device";
    out->memory_bytes = (size_t)1 << 30;
    return 0;
}

static int32_t allocate(uint32_t device, size_t bytes, uint64_t *memory) {
    (void)device;
    *memory = (uintptr_t)malloc(bytes);
    return *memory ? 0 : HG_BACKEND_OUT_OF_MEMORY;
}

static void deallocate(uint32_t device, uint64_t memory) {
    (void)device;
    free(at(memory, 0));
}

static int32_t upload(uint32_t device, size_t stream, const void *host, uint64_t memory,
                      size_t offset, size_t bytes) {
    (void)device, (void)stream;
    memcpy(at(memory, offset), host, bytes);
    return 0;
}

static int32_t download(uint32_t device, size_t stream, void *host, uint64_t memory, size_t offset,
                        size_t bytes) {
    (void)device, (void)stream;
    memcpy(host, at(memory, offset), bytes);
    return 0;
}

/* The id at `position`, widened to 64 bits. */
static uint64_t load_id(const hg_backend_batch *batch, size_t position) {
    const void *ids = at(batch->ids, batch->ids_offset);
    uint64_t id = batch->id_bytes == 8   ? ((const uint64_t *)ids)[position]
                  : batch->id_bytes == 4 ? ((const uint32_t *)ids)[position]
                  : batch->id_bytes == 2 ? ((const uint16_t *)ids)[position]
                                         : ((const uint8_t *)ids)[position];
    uint64_t sign = (uint64_t)batch->id_is_signed << (8 * batch->id_bytes - 1);
    return (id ^ sign) - sign;
}

/* The row that `id` names. A result outside the table means that it names none. */
static uint64_t row_of(const hg_backend_batch *batch, uint64_t id) {
    uint64_t rows = batch->table->rows;
    int negative = batch->id_is_signed && id >> 63;
    switch (batch->bounds) {
    case HG_BACKEND_BOUNDS_REMAINDER: return negative ? rows - 1 - ~id % rows : id % rows;
    case HG_BACKEND_BOUNDS_RAISE: return negative ? id + rows : id;
    default: return id;
    }
}

static int32_t gather(uint32_t device, size_t stream, const hg_backend_batch *batch) {
    const hg_backend_table *table = batch->table;
    (void)device, (void)stream;
    __atomic_fetch_add(&gathers, 1, __ATOMIC_RELAXED);
    for (size_t position = 0; position < batch->count; position++) {
        uint64_t id = load_id(batch, position), row = row_of(batch, id);
        unsigned char *out = at(batch->rows, batch->rows_offset + position * batch->row_stride);
        if (row < table->rows) {
            memcpy(out, (const char *)table->data + row * table->row_stride, table->row_bytes);
            continue;
        }
        memset(out, 0, table->row_bytes);
        if (batch->bounds == HG_BACKEND_BOUNDS_RAISE && position < batch->bad_id->position) {
            batch->bad_id->id = id;
            batch->bad_id->id_is_signed = batch->id_is_signed;
            batch->bad_id->position = position;
        }
    }
    return 0;
}

const hg_backend *hostgather_backend(uint32_t abi_version) {
    static const hg_backend backend = {
        .abi_version = HG_BACKEND_ABI_VERSION,
        .size = sizeof(hg_backend),
        .name = "example",
        .device_count = device_count,
        .describe = describe,
        .allocate = allocate,
        .deallocate = deallocate,
        .upload = upload,
        .download = download,
        .gather = gather,
    };
    (void)abi_version; /* The library's. A back end that knows several versions would choose by it. */
    return &backend;
}
