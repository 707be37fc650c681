/* Reading rows by raw id, from a fixed table and from one that grows, beside a hash table by hand. */
#include <string.h>

#include "calls.h"

typedef struct {
    int64_t raw_id, row;
} slot;

static hg_table *named;
static hg_dynamic_table *growing;
static slot *slots;
static unsigned slot_bits;

/* The id's slot, or else the free one where it belongs. No id is 0. */
static slot *find(int64_t raw_id) {
    size_t at = (uint64_t)raw_id * 0x9E3779B97F4A7C15u >> (64 - slot_bits);
    while (slots[at].raw_id && slots[at].raw_id != raw_id) at = (at + 1) & ((1ul << slot_bits) - 1);
    return &slots[at];
}

static void gather_admitting(const hg_view *ids, const hg_view *out) {
    hg_raw_ids raw = {.size = sizeof raw, .integers = ids};
    hg_lookup *lookup;
    check(hg_dynamic_table_look_up(growing, &raw, 1, NULL, &lookup));
    check(hg_dynamic_table_gather(growing, lookup, NULL, NULL, out, NULL));
    hg_lookup_free(lookup);
}

/* Takes each row's raw id, and fills the table with the growing one's rows, so that answers agree. */
void raw_ids_open(const work *w, const int64_t *of_rows) {
    hg_view ids = flat(of_rows, w->rows * sizeof *of_rows, HG_INT64);
    hg_view rows = flat(w->table, w->rows * w->width * sizeof(float), HG_FLOAT32);
    check(hg_dynamic_table_new(w->width, NULL, &growing));
    gather_admitting(&ids, &rows);

    hg_raw_ids raw = {.size = sizeof raw, .integers = &ids};
    hg_table *plain = wrap(w, 0, w->rows);
    hg_id_map *map;
    check(hg_id_map_new(&raw, &map));
    check(hg_table_with_id_map(plain, map, &named));
    hg_id_map_free(map);
    check(hg_table_close(plain));

    for (slot_bits = 1; 1ul << slot_bits < 2 * w->rows;) slot_bits++;
    slots = calloc(1ul << slot_bits, sizeof *slots);
    for (size_t row = 0; row < w->rows; row++) *find(of_rows[row]) = (slot){of_rows[row], row};
}

void raw_ids_close(void) {
    free(slots);
    hg_dynamic_table_free(growing);
    check(hg_table_close(named));
}

void library_fixed(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), out = values_of(w, w->count);
    hg_raw_ids raw = {.size = sizeof raw, .integers = &ids};
    check(hg_table_lookup(named, &raw, &out, NULL));
}

void library_growing(const work *w, const int64_t *given) {
    hg_view ids = ids_of(w, given), out = values_of(w, w->count);
    gather_admitting(&ids, &out);
}

void by_hand_lookup(const work *w, const int64_t *ids) {
    size_t bytes = w->width * sizeof(float);
    FOR_EACH(i, w->count, w, memcpy(w->values + i * w->width, w->table + find(ids[i])->row * w->width, bytes);)
}
