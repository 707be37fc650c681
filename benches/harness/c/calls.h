/* What all the jobs that call the library share. */
#include <stdio.h>
#include <stdlib.h>

#include "hostgather.h"
#include "work.h"

static inline void check(hg_status status) {
    if (status == HG_OK) return;
    fprintf(stderr, "libhostgather: %s\n", hg_last_error());
    exit(1);
}

static inline hg_view flat(const void *data, size_t bytes, hg_dtype dtype) {
    return (hg_view){.size = sizeof(hg_view), .data = (void *)data, .bytes = bytes, .dtype = dtype};
}

static inline hg_view ids_of(const work *w, const int64_t *ids) {
    return flat(ids, w->count * sizeof *ids, HG_INT64);
}

static inline hg_view values_of(const work *w, size_t rows) {
    return flat(w->values, rows * w->width * sizeof(float), HG_FLOAT32);
}

static inline hg_table *wrap(const work *w, size_t first_row, size_t rows) {
    int64_t shape[] = {rows, w->width};
    hg_view data = flat(w->table + first_row * w->width, rows * w->width * sizeof(float), HG_FLOAT32);
    data.ndim = 2, data.shape = shape;
    hg_wrap_options options = {.size = sizeof options, .writable = 1};
    hg_table *wrapped;
    check(hg_table_wrap(&data, &options, &wrapped));
    return wrapped;
}
