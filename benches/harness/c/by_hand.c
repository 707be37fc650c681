/* What a C programmer would write without the library. No id is checked. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "work.h"

static inline float *row(const work *w, int64_t id) { return w->table + id * w->width; }
static inline float *value(const work *w, size_t index) { return w->values + index * w->width; }

static inline void add(float *restrict to, const float *restrict from, float factor, size_t width) {
    for (size_t column = 0; column < width; column++) to[column] += factor * from[column];
}

static inline void sum_bag(const work *w, float *sum, size_t first_row, const int64_t *ids) {
    memset(sum, 0, w->width * sizeof(float));
    for (size_t i = 0; i < w->length; i++) add(sum, row(w, first_row + ids[i]), 1, w->width);
}

static inline void step_row(const work *w, int64_t id, const float *gradient) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t column = 0; column < w->width; column++) squares += gradient[column] * gradient[column];
    w->state[id] += squares / w->width;
    add(row(w, id), gradient, -RATE / (sqrtf(w->state[id]) + 1e-8f), w->width);
}

void by_hand_gather(const work *w, const int64_t *ids) {
    FOR_EACH(i, w->count, w, memcpy(value(w, i), row(w, ids[i]), w->width * sizeof(float));)
}

void by_hand_pool(const work *w, const int64_t *ids) {
    FOR_EACH(bag, w->count / w->length, w, sum_bag(w, value(w, bag), 0, ids + bag * w->length);)
}

void by_hand_collection(const work *w, const int64_t *ids) {
    size_t bags = w->count / w->length, each = bags / w->tables, rows = w->rows / w->tables;
    FOR_EACH(bag, bags, w, {
        size_t table = bag / each;
        sum_bag(w, value(w, bag % each * w->tables + table), table * rows, ids + bag * w->length);
    })
}

void by_hand_epoch(const work *w, const int64_t *ids) {
    work batch = *w;
    batch.count = w->length;
    for (size_t first = 0; first < w->count; first += w->length) by_hand_gather(&batch, ids + first);
}

void by_hand_save(const work *w, const char *path) {
    FILE *file = fopen(path, "wb");
    fwrite(w->table, w->width * sizeof(float), w->rows, file);
    fflush(file);
    fsync(fileno(file));
    fclose(file);
}

/* These three are right only if no id repeats. */

void by_hand_write(const work *w, const int64_t *ids) {
    FOR_EACH(i, w->count, w, memcpy(row(w, ids[i]), value(w, i), w->width * sizeof(float));)
}

void by_hand_index_add(const work *w, const int64_t *ids) {
    FOR_EACH(i, w->count, w, add(row(w, ids[i]), value(w, i), 1, w->width);)
}

void by_hand_step(const work *w, const int64_t *ids) {
    FOR_EACH(i, w->count, w, step_row(w, ids[i], value(w, i));)
}
