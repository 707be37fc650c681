/* The example back end, with pooling and optimisers' steps on its own devices too.
 *
 *     cc -shared -fPIC $(pkg-config --cflags hostgather) training.c -lm -o libtraining.so
 */
#include <math.h>

#define hostgather_backend example_backend
#include "example.c"
#undef hostgather_backend

typedef struct { uint64_t begin, end; } span;

static float *row_in(const hg_backend_table *table, uint64_t row) {
    return (float *)((char *)table->data + row * table->row_stride);
}

static float *row_of_bag(const hg_backend_batch *batch, size_t bag) {
    return (float *)at(batch->rows, batch->rows_offset + bag * batch->row_stride);
}

/* Records a bad id. It returns 1, for the caller's count of faults. */
static int report(const hg_backend_batch *batch, uint64_t position, uint64_t id) {
    if (position < batch->bad_id->position) *batch->bad_id = (hg_backend_bad_id){position, id, batch->id_is_signed};
    return 1;
}

static uint64_t offset_at(const hg_backend_batch *batch, const hg_backend_bags *bags, size_t index) {
    /* Offsets are read as ids are. A negative one becomes larger than any count. */
    hg_backend_batch as_ids = {.ids = bags->offsets, .ids_offset = bags->offsets_offset,
                               .id_bytes = bags->offset_bytes, .id_is_signed = bags->offset_is_signed};
    if (!bags->offsets) return index * bags->even_length;
    return index < bags->offset_count ? load_id(&as_ids, index) : batch->count;
}

/* The positions of a bag's ids. Each bad offset or id is reported, and counted in `faults`. */
static span span_of(const hg_backend_batch *batch, const hg_backend_bags *bags, size_t bag, int *faults) {
    span ids = {offset_at(batch, bags, bag), offset_at(batch, bags, bag + 1)};
    int starts_badly = ids.begin > (bag ? batch->count : 0);
    uint64_t least_end = bag + 1 < bags->count ? ids.begin : batch->count;
    if (starts_badly || ids.end < least_end || ids.end > batch->count) {
        *faults |= report(batch, HG_BACKEND_BAD_OFFSET + bag + !starts_badly, 0);
        return (span){0, 0};
    }
    for (uint64_t position = ids.begin; position < ids.end; position++) {
        uint64_t id = load_id(batch, position);
        if (batch->bounds == HG_BACKEND_BOUNDS_RAISE && row_of(batch, id) >= batch->table->rows)
            *faults |= report(batch, position, id);
    }
    return ids;
}

/* The totals of one column of a bag. */
typedef struct { float sum, largest; uint64_t members, winner; } column;

static int is_padding(const hg_backend_batch *batch, const hg_backend_bags *bags, uint64_t row) {
    return row < batch->table->rows && row == bags->padding_row;
}

static float weight_at(const hg_backend_bags *bags, uint64_t position) {
    return bags->weights ? ((float *)at(bags->weights, bags->weights_offset))[position] : 1;
}

static column reduce(const hg_backend_batch *batch, const hg_backend_bags *bags, span ids, size_t index) {
    column all = {0};
    for (uint64_t position = ids.begin; position < ids.end; position++) {
        uint64_t row = row_of(batch, load_id(batch, position));
        if (is_padding(batch, bags, row)) continue;
        float value = row < batch->table->rows ? row_in(batch->table, row)[index] : 0;
        all.sum += weight_at(bags, position) * value;
        if (!all.members++ || value > all.largest || (isnan(value) && !isnan(all.largest)))
            all.largest = value, all.winner = position;
    }
    return all;
}

static int32_t pool(uint32_t device, size_t stream, const hg_backend_batch *batch, const hg_backend_bags *bags) {
    int faults = 0;
    (void)device, (void)stream;
    for (size_t bag = 0; bag < bags->count; bag++) {
        span ids = span_of(batch, bags, bag, &faults);
        for (size_t index = 0; index < batch->table->row_bytes / sizeof(float); index++) {
            column all = reduce(batch, bags, ids, index);
            if (bags->mode == HG_BACKEND_POOL_MEAN && all.members) all.sum /= all.members;
            row_of_bag(batch, bag)[index] = bags->mode == HG_BACKEND_POOL_MAX ? all.largest : all.sum;
        }
    }
    return 0;
}

static void apply(const hg_backend_rule *rule, const hg_backend_table *table, uint64_t row, float *g) {
    const size_t width = table->row_bytes / sizeof(float);
    float *w = row_in(table, row), *state[2] = {NULL, NULL}, squares = 0;
    for (uint32_t i = 0; i < rule->state_count; i++) state[i] = row_in(rule->state[i], row);
    for (size_t i = 0; i < width; i++) g[i] += rule->weight_decay * w[i], squares += g[i] * g[i];
    if (rule->algorithm == HG_BACKEND_ROWWISE_ADAGRAD) *state[0] += squares / width;
    for (size_t i = 0; i < width; i++) {
        switch (rule->algorithm) {
        case HG_BACKEND_ROWWISE_ADAGRAD: g[i] /= sqrtf(*state[0]) + rule->eps; break;
        case HG_BACKEND_ADAGRAD:
            state[0][i] += g[i] * g[i];
            g[i] /= sqrtf(state[0][i]) + rule->eps;
            break;
        case HG_BACKEND_ADAM:
            state[0][i] += rule->rates[0] * (g[i] - state[0][i]);
            state[1][i] += rule->rates[1] * (g[i] * g[i] - state[1][i]);
            g[i] = state[0][i] / (sqrtf(state[1][i]) + rule->eps);
        }
        w[i] -= rule->lr * g[i];
    }
}

/* To be short, this sums the gradients in a table of its own. A real device would group the ids. */
static int32_t step(uint32_t device, size_t stream, const hg_backend_batch *batch,
                    const hg_backend_bags *bags, const hg_backend_rule *rule) {
    const size_t rows = batch->table->rows, width = batch->table->row_bytes / sizeof(float);
    float *sums = calloc(rows, batch->table->row_bytes);
    char *is_member = calloc(rows, 1);
    int faults = !sums || !is_member, code = faults ? HG_BACKEND_OUT_OF_MEMORY : 0;
    (void)device, (void)stream;
    for (size_t bag = 0; bag < bags->count && !code; bag++) {
        span ids = span_of(batch, bags, bag, &faults);
        for (size_t index = 0; index < width; index++) {
            column all = reduce(batch, bags, ids, index);
            for (uint64_t position = ids.begin; position < ids.end; position++) {
                uint64_t row = row_of(batch, load_id(batch, position));
                if (row >= rows || is_padding(batch, bags, row)) continue;
                float share = bags->mode == HG_BACKEND_POOL_MAX    ? position == all.winner
                              : bags->mode == HG_BACKEND_POOL_MEAN ? 1.0f / all.members
                                                                   : weight_at(bags, position);
                sums[row * width + index] += share * row_of_bag(batch, bag)[index];
                is_member[row] = 1;
            }
        }
    }
    for (uint64_t row = 0; row < rows && !faults; row++)
        if (is_member[row]) apply(rule, batch->table, row, sums + row * width);
    free(sums), free(is_member);
    return code;
}

const hg_backend *hostgather_backend(uint32_t abi_version) {
    static hg_backend backend;
    backend = *example_backend(abi_version);
    backend.name = "training", backend.pool = pool, backend.step = step;
    return &backend;
}
