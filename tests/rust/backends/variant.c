/* The example back end under another name, NAME, and with the statement CHANGE made to its table. */
#include <hostgather_backend.h>
#include <stdio.h>

#define hostgather_backend example_backend
#include "../../../examples/backend/example.c"
#undef hostgather_backend

/* The optional functions that were called, in order. */
char calls[1000];

static int32_t note(const char *name) {
    snprintf(calls + strlen(calls), sizeof calls - strlen(calls), "%s ", name);
    return 0;
}

static int32_t allocate_pinned(uint32_t device, size_t bytes, void **memory) {
    extern void *valloc(size_t);
    return *memory = valloc(bytes), note("allocate_pinned");
}
static void deallocate_pinned(uint32_t device, void *memory) { free(memory), note("deallocate_pinned"); }
static int32_t synchronize(uint32_t device) { return note("synchronize"); }
static int32_t create_stream(uint32_t device, size_t *stream) { return *stream = 70, note("create_stream"); }
static void destroy_stream(uint32_t device, size_t stream) { note(stream == 70 ? "destroy_stream" : "?"); }
static int32_t record(uint32_t device, size_t stream, size_t *event) { return *event = 71, note("record"); }
static int32_t is_complete(uint32_t device, size_t event, uint32_t *done) { return *done = 0, event != 71; }
static int32_t wait(uint32_t device, size_t event) { return note(event == 71 ? "wait" : "?"); }
static void release_event(uint32_t device, size_t event) { note(event == 71 ? "release_event" : "?"); }
static int32_t run_after(uint32_t device, size_t stream, size_t event) {
    return note((stream == 70 || stream == 0) && event == 71 ? "run_after" : "?");
}
static int32_t map(uint32_t device, const hg_backend_table *table, uint64_t *mapping) {
    return *mapping = 72, note(table->dtype);
}
static void unmap(uint32_t device, uint64_t mapping) { note(mapping == 72 ? "unmap" : "?"); }
static int32_t write(uint32_t device, size_t stream, const hg_backend_batch *batch) {
    return note(stream == 70 && batch->mapping == 72 && batch->table->writable ? "write" : "?");
}
static int32_t index_add(uint32_t device, size_t stream, const hg_backend_batch *batch) {
    return note("index_add");
}

#define EVERYTHING                                                                                \
    table.allocate_pinned = allocate_pinned, table.deallocate_pinned = deallocate_pinned,         \
    table.synchronize = synchronize, table.create_stream = create_stream,                         \
    table.destroy_stream = destroy_stream, table.record = record, table.is_complete = is_complete, \
    table.wait = wait, table.release_event = release_event, table.run_after = run_after,          \
    table.map = map, table.unmap = unmap, table.write = write, table.index_add = index_add

static int32_t fail(uint32_t device, size_t stream, const hg_backend_batch *batch) { return 42; }
static const char *error_message(int32_t code) { return code == 42 ? "the link is down" : NULL; }

/* Takes every id for an unsigned one. */
static int32_t misread(uint32_t device, size_t stream, const hg_backend_batch *batch) {
    hg_backend_batch wrong = *batch;
    wrong.id_is_signed = 0;
    return gather(device, stream, &wrong);
}

const hg_backend *hostgather_backend(uint32_t abi_version) {
    static struct { hg_backend table; char later[64]; } longer;
    hg_backend table = *example_backend(abi_version);
    table.name = NAME;
    CHANGE;
    longer.table = table;
    memset(longer.later, 0xFF, sizeof longer.later);
    return &longer.table;
}
