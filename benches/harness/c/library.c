/* The jobs of work.h, as a C program calls the library for them. */
#include <string.h>

#include "calls.h"

#define MOST_TABLES 256

static hg_table *table;
static hg_optimizer *optimizer;
static hg_collection *collection;

void library_open(const work *w) {
    table = wrap(w, 0, w->rows);
    hg_hyperparameters settings = {.size = sizeof settings, .lr = RATE};
    check(hg_optimizer_new(table, "rowwise-adagrad", &settings, &optimizer));

    char names[MOST_TABLES][8];
    const char *features[MOST_TABLES];
    hg_collection_table members[MOST_TABLES];
    size_t count = w->tables < MOST_TABLES ? w->tables : MOST_TABLES, rows = w->rows / w->tables;
    for (size_t i = 0; i < count; i++) {
        snprintf(names[i], sizeof names[i], "t%d", (int)i);
        features[i] = names[i];
        members[i] = (hg_collection_table){.size = sizeof *members, .table = wrap(w, i * rows, rows),
                                           .features = &features[i], .feature_count = 1};
    }
    check(hg_collection_new(members, count, NULL, 0, &collection));
    for (size_t i = 0; i < count; i++) check(hg_table_close((hg_table *)members[i].table));
}

void library_close(void) {
    hg_collection_free(collection);
    hg_optimizer_free(optimizer);
    check(hg_table_close(table));
}

void library_gather(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), out = values_of(w, w->count);
    check(hg_table_gather(table, &ids, &out, NULL));
}

static void pool(const work *w, const int64_t *given, int from_collection) {
    int64_t shape[] = {w->count / w->length, w->length};
    hg_view ids = ids_of(w, given), out = values_of(w, shape[0]);
    ids.ndim = 2, ids.shape = shape;
    hg_bags bags = {.size = sizeof bags, .ids = &ids};
    check(from_collection ? hg_collection_gather_pooled(collection, &bags, &out, NULL)
                          : hg_table_gather_pooled(table, &bags, &out, NULL));
}

void library_pool(const work *w, const int64_t *ids) { pool(w, ids, 0); }

void library_collection(const work *w, const int64_t *ids) { pool(w, ids, 1); }

/* Leaves the last batch in `values`, as the loop by hand does. */
void library_epoch(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given);
    hg_loader_table x = {.size = sizeof x, .name = "x", .table = table};
    hg_seeds seeds = {.size = sizeof seeds, .nodes = &ids};
    hg_loader_options options = {.size = sizeof options, .batch_size = w->length};
    hg_loader *loader;
    hg_epoch *epoch;
    check(hg_loader_new(&x, 1, &seeds, &options, &loader));
    check(hg_loader_epoch(loader, 0, &epoch));
    for (size_t left = w->count / w->length; left > 0; left--) {
        hg_batch *batch;
        hg_view rows = {.size = sizeof rows};
        check(hg_epoch_next(epoch, NULL, &batch));
        check(hg_batch_view(batch, HG_BATCH_NODE_ROWS, 0, "x", &rows));
        if (left == 1) memcpy(w->values, (char *)rows.data + rows.offset, values_of(w, w->length).bytes);
        hg_batch_free(batch);
    }
    hg_epoch_free(epoch);
    hg_loader_free(loader);
}

void library_write(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), rows = values_of(w, w->count);
    check(hg_table_write(table, &ids, &rows, NULL));
}

void library_index_add(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), rows = values_of(w, w->count);
    check(hg_table_index_add(table, &ids, &rows, NULL));
}

void library_step(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), gradients = values_of(w, w->count);
    check(hg_optimizer_step(optimizer, &ids, &gradients, NULL));
}

void library_save(const char *store_path) {
    hg_store *store;
    check(hg_store_open(store_path, NULL, &store));
    check(hg_store_insert(store, "x", table));
    hg_store_close(store);
}
