/* Pooling, training, raw ids, graphs and loaders, through the installed header.
 *
 *     training EMPTY_FOLDER [DEVICE...]
 */
#include "check.h"

#define VIEW(type, code, ...)                                                       \
    (&(hg_view){.size = sizeof(hg_view), .data = (type[]){__VA_ARGS__}, .dtype = code, \
                .bytes = sizeof((type[]){__VA_ARGS__})})
#define INTS(...) VIEW(int64_t, HG_INT64, __VA_ARGS__)
#define FLOATS(...) VIEW(float, HG_FLOAT32, __VA_ARGS__)
#define NUMBERS(...) (&(hg_raw_ids){.size = sizeof(hg_raw_ids), .integers = INTS(__VA_ARGS__)})
#define WORDS(...)                                                                  \
    (&(hg_raw_ids){.size = sizeof(hg_raw_ids), .text = (const char *[]){__VA_ARGS__}, \
                   .count = sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)})

static const char *folder;

static hg_store *new_store(const char *name) {
    char path[4096];
    hg_store *store;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    OK(hg_store_create(path, NULL, &store));
    return store;
}

/* A writable table of two columns, whose row i is {i, 10 + i}. */
static hg_table *counting_table(int64_t rows, const char *device) {
    hg_table *table;
    OK(hg_table_zeros(HG_FLOAT32, 2, (int64_t[]){rows, 2}, device, &table));
    for (int64_t row = 0; row < rows; row++) OK(hg_table_write(table, INTS(row), FLOATS(row, 10 + row), NULL));
    return table;
}

static hg_view on(const char *device, const hg_view *data) {
    hg_view view = {.size = sizeof view};
    OK(hg_array_copy_of(data, device, &view.array));
    return view;
}

/* Whether a view, on any device, has the type and the elements of `expected`. */
static int equals(const hg_view *view, const hg_view *expected) {
    hg_view host = on(NULL, view);
    OK(hg_array_view(host.array, &host));
    int same = host.dtype == expected->dtype && host.bytes == expected->bytes &&
               !memcmp(host.data, expected->data, host.bytes);
    hg_array_free(host.array);
    return same;
}

/* The same for an array, which it frees. */
static int was(hg_array *array, const hg_view *expected) {
    int same = equals(&(hg_view){.size = sizeof(hg_view), .array = array}, expected);
    hg_array_free(array);
    return same;
}

static int has(const hg_batch *batch, hg_batch_part part, size_t type, const char *name, const hg_view *expected) {
    hg_view view = {.size = sizeof view};
    OK(hg_batch_view(batch, part, type, name, &view));
    return equals(&view, expected);
}

static int has_rows(const hg_table *table, const hg_view *ids, const hg_view *expected) {
    float rows[16];
    OK(hg_table_gather(table, ids, FLAT(rows, HG_FLOAT32), NULL));
    return !memcmp(rows, expected->data, expected->bytes);
}

static void id_maps(void) {
    hg_id_map *map;
    hg_array *rows, *ids, *offsets;
    hg_id_map_info info = {.size = sizeof info};
    OK(hg_id_map_new(NUMBERS(70, -1, INT64_MIN), &map));
    OK(hg_id_map_to_rows(map, NUMBERS(-1, 5, 70), &(int64_t){-7}, &rows));
    CHECK(was(rows, INTS(1, -7, 0)));
    FAILS(hg_id_map_to_rows(map, NUMBERS(-1, 5), NULL, &rows), HG_UNKNOWN_ID, "5");
    CHECK(hg_last_error_position() == 1);
    FAILS(hg_id_map_to_rows(map, WORDS("70"), NULL, &rows), HG_WRONG_DTYPE, "text");
    FAILS(hg_id_map_extend(map, NUMBERS(8, 70)), HG_INVALID_ARGUMENT, "rows 0 and 4");
    OK(hg_id_map_extend(map, NUMBERS(8)));
    OK(hg_id_map_to_ids(map, INTS(3, 2), &ids, &offsets));
    CHECK(was(ids, INTS(8, INT64_MIN)) && !offsets);
    hg_id_map_free(map);

    hg_store *store = new_store("maps");
    OK(hg_id_map_from_values(WORDS("007", "7", "007"), &map));
    hg_raw_ids counted = *WORDS("7th", "", "x");
    counted.lengths = (size_t[]){1, 0, 1};
    OK(hg_id_map_add_values(map, &counted, &rows));
    CHECK(was(rows, INTS(1, 2, 3)));
    OK(hg_id_map_save(map, store, "words"));
    hg_id_map_free(map);
    OK(hg_id_map_load(store, "words", &map));
    FAILS(hg_id_map_load(store, "other", &map), HG_MISSING_KEY, "other");
    hg_store_close(store);
    OK(hg_id_map_get_info(map, &info));
    CHECK(info.count == 4 && info.is_text && info.dtype == 0 && info.bytes > 0);
    OK(hg_id_map_to_ids(map, INTS(3, 0), &ids, &offsets));
    CHECK(was(ids, VIEW(char, HG_UINT8, 'x', 0, '0', '0', '7', 0)) && was(offsets, INTS(0, 2, 6)));
    FAILS(hg_id_map_to_ids(map, INTS(0), &ids, NULL), HG_INVALID_ARGUMENT, "null");
    FAILS(hg_id_map_extend(map, WORDS("\xff")), HG_INVALID_ARGUMENT, "UTF-8");
    hg_id_map_free(map);
    hg_id_map_free(NULL);
}

/* A counting table with these raw ids. */
static hg_table *keyed_table(const hg_raw_ids *raw, const char *device) {
    hg_id_map *map;
    hg_table *plain = counting_table(raw->count, device), *table;
    OK(hg_id_map_new(raw, &map));
    OK(hg_table_with_id_map(plain, map, &table));
    hg_id_map_free(map);
    OK(hg_table_id_map(plain, &map));
    CHECK(!map);
    OK(hg_table_close(plain));
    return table;
}

static void stores(void) {
    float rows[4];
    size_t count;
    hg_id_map *map;
    hg_store *store = new_store("tables");
    hg_table *a = keyed_table(WORDS("tea", "jam"), NULL), *b = counting_table(3, NULL), *stored;
    OK(hg_store_update(store, (const char *[]){"a", "b"}, (const hg_table *[]){a, b}, 2));
    FAILS(hg_store_update(store, (const char *[]){"c", "d"}, (const hg_table *[]){a, NULL}, 2),
          HG_INVALID_ARGUMENT, "null");
    OK(hg_store_count(store, &count));
    CHECK(count == 2);
    FAILS(hg_store_append(store, "a", a), HG_INVALID_ARGUMENT, "tea");
    OK(hg_table_close(b));
    b = keyed_table(WORDS("oil"), NULL);
    OK(hg_store_append(store, "a", b));
    OK(hg_store_get(store, "a", &stored));
    OK(hg_table_lookup(stored, WORDS("oil", "jam"), FLAT(rows, HG_FLOAT32), NULL));
    CHECK(HOLDS(rows, 0, 10, 1, 11));
    OK(hg_table_close(a));
    OK(hg_table_close(b));
    OK(hg_table_close(stored));

    char path[4096];
    snprintf(path, sizeof path, "%s/prices.csv", folder);
    FILE *file = fopen(path, "w");
    CHECK(file && fputs("item,price,tax\ntea,2.5,\njam,4.5,1.5\n", file) >= 0 && !fclose(file));
    hg_open_options open = {.size = sizeof open, .dtype = HG_FLOAT32, .id_column = "item", .fill = &(double){-1}};
    OK(hg_table_open(path, &open, &stored));
    OK(hg_table_lookup(stored, WORDS("jam", "tea"), FLAT(rows, HG_FLOAT32), NULL));
    CHECK(HOLDS(rows, 4.5, 1.5, 2.5, -1));
    OK(hg_table_categories(stored, &map));
    CHECK(!map);
    OK(hg_table_id_map(stored, &map));
    CHECK(map);
    hg_id_map_free(map);
    OK(hg_table_close(stored));

    double wide[2];
    hg_import_options import = {.size = sizeof import, .reading = &open, .name = "p", .convert_to = HG_FLOAT64};
    OK(hg_store_import(store, (const char *[]){path}, 1, &import));
    OK(hg_store_get(store, "p", &stored));
    OK(hg_table_lookup(stored, WORDS("tea"), FLAT(wide, HG_FLOAT64), NULL));
    CHECK(wide[0] == 2.5 && wide[1] == -1);
    OK(hg_table_close(stored));
    hg_store_close(store);
}

static void gathers(const char *device) {
    hg_table *a = keyed_table(WORDS("a", "b", "c", "d"), device), *b = counting_table(3, device);
    hg_view outs[] = {on(device, FLOATS(9, 9, 9, 9)), on(device, FLOATS(9, 9, 9, 9))};
    hg_view ids = on(device, INTS(-1, 1)), offsets = on(device, INTS(0, 0, 2));
    const hg_table *both[] = {a, b};
    OK(hg_tables_gather(both, 2, &ids, outs, NULL));
    CHECK(equals(&outs[0], FLOATS(3, 13, 1, 11)) && equals(&outs[1], FLOATS(2, 12, 1, 11)));
    FAILS(hg_tables_gather(both, 2, &ids, (hg_view[]){outs[0], outs[0]}, NULL), HG_INVALID_ARGUMENT, "overlaps");

    hg_gather_options zero = {.size = sizeof zero, .bounds = HG_BOUNDS_ZERO};
    OK(hg_table_lookup(a, WORDS("?", "c"), outs, &zero));
    CHECK(equals(outs, FLOATS(0, 0, 2, 12)));
    FAILS(hg_table_lookup(a, WORDS("?", "c"), outs, NULL), HG_UNKNOWN_ID, "\"?\"");
    FAILS(hg_table_lookup(b, WORDS("a", "c"), outs, NULL), HG_INVALID_ARGUMENT, "no raw ids");

    hg_bags bags = {.size = sizeof bags, .ids = INTS(-1, 1), .offsets = &offsets, .mode = "mean", .include_last_offset = 1};
    FAILS(hg_table_gather_pooled(a, &bags, outs, NULL), HG_ID_OUT_OF_RANGE, "-1");
    hg_view members = on(device, INTS(3, 1));
    bags.ids = &members;
    OK(hg_table_gather_pooled(a, &bags, outs, NULL));
    CHECK(equals(outs, FLOATS(0, 0, 2, 12)));
    hg_array_free(members.array);
    float row[2];
    hg_view grid = *INTS(1, 0, 2);
    grid.ndim = 2, grid.shape = (int64_t[]){1, 3};
    hg_view weights = *FLOATS(2, 5, 1);
    weights.ndim = 2, weights.shape = grid.shape;
    bags = (hg_bags){.size = sizeof bags, .ids = &grid, .weights = &weights, .padding_idx = &(int64_t){0}};
    OK(hg_table_gather_pooled(a, &bags, FLAT(row, HG_FLOAT32), NULL));
    CHECK(HOLDS(row, 4, 34));
    bags.mode = "median";
    FAILS(hg_table_gather_pooled(a, &bags, outs, NULL), HG_INVALID_ARGUMENT, "median");

    const char *plan;
    if (strcmp(device, "cpu")) {
        OK(hg_table_set_plan(a, device, "route=staged"));
        OK(hg_table_plan(a, device, &plan));
        CHECK(!strcmp(plan, "route=staged"));
        FAILS(hg_table_set_plan(a, device, "fast"), HG_INVALID_ARGUMENT, "fast");
        OK(hg_table_tune(b, &ids, device, &(hg_gather_options){.size = sizeof zero, .max_sms = 1}));
        OK(hg_table_plan(b, device, &plan));
        OK(hg_table_set_plan(a, device, plan));
    } else {
        FAILS(hg_table_tune(b, &ids, device, NULL), HG_INVALID_ARGUMENT, "devices");
    }
    hg_array_free(outs[0].array), hg_array_free(outs[1].array);
    hg_array_free(ids.array), hg_array_free(offsets.array);
    OK(hg_table_close(a));
    OK(hg_table_close(b));
}

static void optimizers(const char *device) {
    const char *name;
    hg_optimizer *optimizer, *resumed;
    hg_table *table = counting_table(3, device), *state;
    hg_optimizer_info info = {.size = sizeof info};
    hg_view ids = on(device, INTS(1, 1)), gradients = on(device, FLOATS(1, -1, 2, -3));
    hg_hyperparameters settings = {.size = sizeof settings, .lr = 0.5, .eps = &(double){0}};
    FAILS(hg_optimizer_new(table, "newton", &settings, &optimizer), HG_INVALID_ARGUMENT, "newton");
    OK(hg_optimizer_new(table, "adagrad", &settings, &optimizer));
    OK(hg_optimizer_step(optimizer, &ids, &gradients, NULL));
    FAILS(hg_optimizer_step(optimizer, INTS(0, 3), &gradients, NULL), HG_ID_OUT_OF_RANGE, "3");
    OK(hg_optimizer_flush(optimizer));
    CHECK(has_rows(table, INTS(0, 1), FLOATS(0, 10, 0.5, 11.5)));
    OK(hg_optimizer_get_info(optimizer, &info));
    CHECK(info.steps == 1 && info.state_count == 1);
    FAILS(hg_optimizer_state(optimizer, 1, NULL, &state), HG_INVALID_ARGUMENT, "was asked for");
    OK(hg_optimizer_state(optimizer, 0, &name, &state));
    hg_optimizer_free(optimizer);
    CHECK(!strcmp(name, "sum") && has_rows(state, INTS(1), FLOATS(9, 16)));

    /* The sums become 25, so a rate of 5 moves each element by its gradient. */
    OK(hg_optimizer_resume(table, "adagrad", &settings, (const hg_table *[]){state}, 1, info.steps, &resumed));
    OK(hg_table_close(state));
    settings.lr = -1;
    FAILS(hg_optimizer_set_hyperparameters(resumed, &settings), HG_INVALID_ARGUMENT, "lr");
    settings.lr = 5;
    OK(hg_optimizer_set_hyperparameters(resumed, &settings));
    hg_array_free(gradients.array);
    gradients = on(device, FLOATS(2, 1.5));
    hg_bags bags = {.size = sizeof bags, .ids = &ids, .offsets = INTS(0)};
    OK(hg_optimizer_step_pooled(resumed, &bags, &gradients, NULL));
    CHECK(has_rows(table, INTS(1), FLOATS(-3.5, 8.5)));
    OK(hg_optimizer_get_info(resumed, &info));
    CHECK(info.steps == 2);
    hg_array_free(ids.array), hg_array_free(gradients.array);
    OK(hg_table_close(table));
    hg_optimizer_free(resumed);
}

/* Users 0 and 1 rate films 2 and 0, and user 1 also film 2. Film 1 is unrated. */
static hg_graph *ratings(void) {
    hg_graph *graph;
    hg_node_type nodes[] = {{sizeof *nodes, "user", 2}, {sizeof *nodes, "film", 3}};
    hg_view *users = INTS(0, 1, 1), *films = INTS(2, 0, 2);
    hg_edge_list edges[] = {{sizeof *edges, "user", "rates", "film", users, films},
                            {sizeof *edges, "film", "rev_rates", "user", films, users}};
    OK(hg_graph_from_typed_edges(nodes, 2, edges, 2, &graph));
    return graph;
}

static void graphs(void) {
    hg_store *store = new_store("graphs");
    hg_graph *graph = ratings();
    hg_graph_info info = {.size = sizeof info};
    hg_node_type nodes = {.size = sizeof nodes};
    hg_edge_type edges = {.size = sizeof edges};
    OK(hg_graph_save(graph, store, "typed"));
    hg_graph_free(graph);
    OK(hg_graph_load(store, "typed", &graph));
    OK(hg_graph_get_info(graph, &info));
    OK(hg_graph_node_type(graph, 1, &nodes));
    OK(hg_graph_edge_type(graph, 1, &edges));
    CHECK(info.node_types == 2 && info.edge_types == 2 && !strcmp(nodes.name, "film") && nodes.num_nodes == 3);
    CHECK(edges.source == 1 && edges.target == 0 && !strcmp(edges.relation, "rev_rates") && edges.num_edges == 3);
    FAILS(hg_graph_edge_type(graph, 2, &edges), HG_INVALID_ARGUMENT, "was asked for");

    /* Only the rating with a weight is drawn, and no edge of the other type. */
    hg_batch *batch;
    hg_sampler *sampler;
    hg_sampler_options options = {.size = sizeof options, .hops = 2, .fanouts = (int64_t[]){1, 1}};
    options.fanouts_of = (const int64_t *[]){NULL, (int64_t[]){0, 0}};
    options.weights = (const hg_view *[]){FLOATS(0, 1, 1), NULL};
    OK(hg_sampler_new(graph, &options, &sampler));
    hg_seeds seeds = {.size = sizeof seeds, .type_index = 1, .nodes = INTS(2)};
    OK(hg_sampler_sample(sampler, &seeds, 0, &batch));
    CHECK(has(batch, HG_BATCH_IDS, 0, NULL, INTS(1)) && has(batch, HG_BATCH_EDGE_IDS, 0, NULL, INTS(2)));
    CHECK(has(batch, HG_BATCH_NUM_SAMPLED_EDGES, 1, NULL, INTS(0, 0)));
    hg_batch_free(batch), hg_sampler_free(sampler), hg_graph_free(graph);

    /* Of the edges into node 0 that are early enough, the latest. */
    FAILS(hg_graph_from_edges(INTS(5), INTS(0), &(size_t){2}, &graph), HG_INVALID_ARGUMENT, "5");
    OK(hg_graph_from_edges(INTS(1, 2, 3), INTS(0, 0, 0), NULL, &graph));
    OK(hg_graph_save(graph, store, "plain"));
    hg_graph_free(graph);
    OK(hg_graph_load(store, "plain", &graph));
    options = (hg_sampler_options){.size = sizeof options, .hops = 1, .fanouts = (int64_t[]){1}, .latest = 1};
    options.edge_times = (const hg_view *[]){INTS(10, 20, 30)};
    OK(hg_sampler_new(graph, &options, &sampler));
    seeds = (hg_seeds){.size = sizeof seeds, .nodes = INTS(0, 0), .times = INTS(25, 10)};
    OK(hg_sampler_sample(sampler, &seeds, 0, &batch));
    CHECK(has(batch, HG_BATCH_IDS, 0, NULL, INTS(0, 0, 2, 1)) && has(batch, HG_BATCH_SEED_TIMES, 0, NULL, INTS(25, 10)));
    CHECK(has(batch, HG_BATCH_SUBGRAPH_IDS, 0, NULL, INTS(0, 1, 0, 1)));
    CHECK(has(batch, HG_BATCH_EDGE_INDEX, 0, NULL, INTS(2, 3, 0, 1)));
    CHECK(has(batch, HG_BATCH_NUM_SAMPLED_NODES, 0, NULL, INTS(2, 2)));
    hg_batch_free(batch);
    seeds.sources = seeds.nodes;
    FAILS(hg_sampler_sample(sampler, &seeds, 0, &batch), HG_INVALID_ARGUMENT, "for links");
    hg_sampler_free(sampler);

    /* With LABOR, copies of a seed pick the same neighbour. */
    options.method = "labor";
    FAILS(hg_sampler_new(graph, &options, &sampler), HG_INVALID_ARGUMENT, "does not combine with");
    options = (hg_sampler_options){.size = sizeof options, .hops = 1, .fanouts = (int64_t[]){1}, .method = "labor"};
    OK(hg_sampler_new(graph, &options, &sampler));
    seeds = (hg_seeds){.size = sizeof seeds, .nodes = INTS(0, 0, 0, 0, 0, 0, 0, 0)};
    OK(hg_sampler_sample(sampler, &seeds, 0, &batch));
    CHECK(has(batch, HG_BATCH_NUM_SAMPLED_NODES, 0, NULL, INTS(8, 1)));
    hg_batch_free(batch);

    /* Three seeds fill max_edges, and their 4 rows of 2 floats are converted. */
    hg_loader *loader;
    hg_epoch *epoch;
    hg_table *table = counting_table(4, "cpu");
    hg_loader_table x = {.size = sizeof x, .name = "x", .table = table};
    hg_loader_options loading = {.size = sizeof loading, .batch_size = 8, .sampler = sampler, .max_edges = 3, .dtype = HG_FLOAT64};
    hg_loader_stats stats = {.size = sizeof stats};
    OK(hg_loader_new(&x, 1, &seeds, &loading, &loader));
    OK(hg_loader_epoch(loader, 0, &epoch));
    OK(hg_epoch_next(epoch, NULL, &batch));
    OK(hg_loader_get_stats(loader, 0, &stats));
    CHECK(stats.batches == 1 && stats.rows == 4 && stats.bytes == 4 * 2 * 8 && stats.sampling_seconds > 0);
    hg_batch_free(batch), hg_epoch_free(epoch), hg_loader_free(loader);
    OK(hg_table_close(table));
    hg_sampler_free(sampler), hg_graph_free(graph), hg_store_close(store);
}

static void plain_loaders(const char *device) {
    size_t count;
    hg_loader *loader;
    hg_epoch *epoch;
    hg_batch *batch;
    hg_array *rows;
    hg_table *table = counting_table(4, device);
    hg_loader_table x = {.size = sizeof x, .name = "x", .table = table};
    hg_seeds seeds = {.size = sizeof seeds, .nodes = INTS(3, 0, 9, 1, 2)};
    hg_loader_options options = {.size = sizeof options, .device = device};
    FAILS(hg_loader_new(&x, 1, &seeds, &options, &loader), HG_INVALID_ARGUMENT, "batch_size");
    options.batch_size = 2;
    OK(hg_loader_new(&x, 1, &seeds, &options, &loader));
    OK(hg_table_close(table));
    OK(hg_loader_count(loader, &count));
    CHECK(count == 3);
    OK(hg_loader_epoch(loader, 0, &epoch));
    hg_loader_free(loader);

    OK(hg_epoch_next(epoch, NULL, &batch));
    OK(hg_batch_take(batch, HG_BATCH_NODE_ROWS, 0, "x", &rows));
    FAILS(hg_batch_take(batch, HG_BATCH_NODE_ROWS, 0, "x", &rows), HG_MISSING_KEY, "\"x\"");
    hg_batch_free(batch);
    CHECK(was(rows, FLOATS(3, 13, 0, 10)));
    FAILS(hg_epoch_next(epoch, NULL, &batch), HG_ID_OUT_OF_RANGE, "9");
    OK(hg_epoch_next(epoch, NULL, &batch));
    CHECK(has(batch, HG_BATCH_INPUT_IDS, 0, NULL, INTS(4)));
    hg_batch_free(batch);
    OK(hg_epoch_next(epoch, NULL, &batch));
    CHECK(!batch);
    hg_epoch_free(epoch);
}

/* The link from user 0 to film 2, whose only wrong link with a weight is to film 1. */
static void link_loaders(const char *device) {
    hg_graph *graph = ratings();
    hg_sampler *sampler;
    hg_sampler_options sampling = {.size = sizeof sampling, .hops = 1, .fanouts = (int64_t[]){-1}};
    OK(hg_sampler_new(graph, &sampling, &sampler));
    hg_table *table = counting_table(3, device);
    hg_loader_table tables[] = {{sizeof *tables, "year", table, 1, 0}, {sizeof *tables, "stars", table, 0, 1}};
    hg_negatives negatives = {.size = sizeof negatives, .amount = 1, .target_weights = FLOATS(0, 1, 0)};
    hg_seeds seeds = {.size = sizeof seeds, .sources = INTS(0), .targets = INTS(2), .negatives = &negatives,
                      .exclude = "links"};
    hg_loader_options options = {.size = sizeof options, .batch_size = 4, .sampler = sampler, .device = device};
    for (int is_triplet = 0; is_triplet < 2; is_triplet++) {
        hg_loader *loader;
        hg_epoch *epoch;
        hg_batch *batch;
        negatives.mode = is_triplet ? "triplet" : "binary";
        negatives.source_weights = is_triplet ? NULL : FLOATS(1, 0);
        OK(hg_loader_new(tables, 2, &seeds, &options, &loader));
        OK(hg_loader_cache(loader, 1024));
        OK(hg_loader_epoch(loader, 0, &epoch));
        OK(hg_epoch_next(epoch, NULL, &batch));
        hg_epoch_free(epoch), hg_loader_free(loader);
        CHECK(has(batch, HG_BATCH_IDS, 0, NULL, INTS(0, 1)) && has(batch, HG_BATCH_IDS, 1, NULL, INTS(1, 2)));
        CHECK(has(batch, HG_BATCH_NODE_ROWS, 1, "year", FLOATS(1, 11, 2, 12)));
        CHECK(has(batch, HG_BATCH_EDGE_ROWS, 0, "stars", FLOATS(2, 12)));
        if (is_triplet) {
            CHECK(has(batch, HG_BATCH_LINK_INDEX, 0, NULL, INTS(0, 1)));
            CHECK(has(batch, HG_BATCH_NEGATIVE_INDEX, 0, NULL, INTS(0)));
        } else {
            CHECK(has(batch, HG_BATCH_LINK_INDEX, 0, NULL, INTS(0, 0, 1, 0)));
            CHECK(has(batch, HG_BATCH_LABELS, 0, NULL, FLOATS(1, 0)));
        }
        hg_batch_free(batch);
    }
    hg_sampler_free(sampler), hg_graph_free(graph);
    OK(hg_table_close(table));
}

static void collections(const char *device) {
    hg_table *users = counting_table(2, device), *items = counting_table(4, device);
    hg_collection_table tables[] = {
        {.size = sizeof *tables, .table = users, .features = (const char *[]){"user"}, .feature_count = 1},
        {.size = sizeof *tables, .table = items, .features = (const char *[]){"seen"}, .feature_count = 1, .mode = "mean"},
    };
    hg_collection *collection;
    OK(hg_collection_new(tables, 2, (const char *[]){"seen", "user"}, 2, &collection));
    OK(hg_collection_cache(collection, device, 64));

    hg_view ids = on(device, INTS(1, 3, 0)), out = on(device, FLOATS(0, 0, 0, 0));
    hg_bags bags = {.size = sizeof bags, .ids = &ids, .offsets = INTS(0, 2)};
    OK(hg_collection_gather_pooled(collection, &bags, &out, NULL));
    CHECK(equals(&out, FLOATS(0, 10, 2, 12)));

    hg_optimizer *sgd;
    OK(hg_optimizer_new(items, "sgd", &(hg_hyperparameters){.size = sizeof(hg_hyperparameters), .lr = 1}, &sgd));
    const hg_optimizer *optimizers[] = {NULL, sgd};
    const size_t per_key[] = {2, 1};
    OK(hg_collection_step_pooled(collection, optimizers, &bags, &out, NULL));
    OK(hg_collection_step(collection, optimizers, &ids, per_key, 2, FLOATS(9, 9, 0, 0, 1, 1), NULL));
    hg_view *rows = FLOATS(0, 0, 0, 0, 0, 0);
    OK(hg_collection_gather(collection, &ids, per_key, 2, rows, NULL));
    CHECK(equals(rows, FLOATS(0, 10, 0, 5, 1, 6)));
    CHECK(hg_collection_gather(collection, INTS(1, 3, 2), per_key, 2, rows, NULL) == HG_ID_OUT_OF_RANGE);
    CHECK(strstr(hg_last_error(), "\"user\""));

    hg_array_free(ids.array), hg_array_free(out.array), hg_optimizer_free(sgd), hg_collection_free(collection);
    OK(hg_table_close(users));
    OK(hg_table_close(items));
}

/* Has `to` take what `arrays` hold, and frees them. */
#define PASS(arrays, take, to)                                                                  \
    do {                                                                                        \
        const char *names[8];                                                                   \
        hg_view views[8];                                                                       \
        size_t count;                                                                           \
        OK(hg_named_arrays_count(arrays, &count));                                              \
        for (size_t i = 0; i < count; i++) {                                                    \
            views[i].size = sizeof *views;                                                      \
            OK(hg_named_arrays_get(arrays, i, &names[i], &views[i]));                           \
        }                                                                                       \
        OK(take(to, names, views, count));                                                      \
        hg_named_arrays_free(arrays);                                                           \
    } while (0)

static void growing_tables(const char *device) {
    hg_dynamic_options options = {.size = sizeof options, .max_rows = 3, .init_bounds = (float[]){1, 1}};
    hg_hyperparameters settings = {.size = sizeof settings, .lr = 1};
    hg_dynamic_table *table, *served;
    hg_dynamic_optimizer *adagrad, *resumed;
    hg_named_arrays *arrays;
    hg_lookup *lookup;
    OK(hg_dynamic_table_new(1, &options, &table));
    OK(hg_dynamic_table_new(1, NULL, &served));
    OK(hg_dynamic_optimizer_new(table, "adagrad", &settings, &adagrad));

    hg_view out = on(device, FLOATS(0, 0));
    hg_bags bags = {.size = sizeof bags, .offsets = INTS(0, 2)};
    OK(hg_dynamic_table_look_up(table, WORDS("tea", "jam", "ham"), 1, NULL, &lookup));
    OK(hg_dynamic_table_gather(table, lookup, NULL, &bags, &out, NULL));
    CHECK(equals(&out, FLOATS(2, 1)));
    OK(hg_dynamic_optimizer_step(adagrad, lookup, &bags, FLOATS(-3, 0), NULL));
    hg_lookup_free(lookup);
    FAILS(hg_dynamic_table_look_up(table, WORDS("egg"), 1, NULL, &lookup), HG_INVALID_ARGUMENT, "evict=");

    OK(hg_dynamic_table_save(table, &arrays));
    PASS(arrays, hg_dynamic_table_load, served);
    OK(hg_dynamic_optimizer_new(served, "adagrad", &settings, &resumed));
    OK(hg_dynamic_optimizer_save(adagrad, &arrays));
    PASS(arrays, hg_dynamic_optimizer_load, resumed);
    settings.lr = 5;
    OK(hg_dynamic_optimizer_set_hyperparameters(resumed, &settings));
    OK(hg_dynamic_table_look_up(served, WORDS("tea", "egg"), 0, NULL, &lookup));
    OK(hg_dynamic_optimizer_step(resumed, lookup, NULL, FLOATS(-4, 9), NULL));
    OK(hg_dynamic_table_gather(served, lookup, NULL, NULL, &out, NULL));
    CHECK(equals(&out, FLOATS(6, 0)));

    size_t removed;
    hg_dynamic_table_info info = {.size = sizeof info};
    OK(hg_dynamic_table_remove(table, WORDS("ham", "egg"), &removed));
    OK(hg_dynamic_table_take_changes(table, &arrays));
    PASS(arrays, hg_dynamic_table_apply_changes, served);
    OK(hg_dynamic_table_gather(served, NULL, WORDS("ham", "tea"), NULL, &out, NULL));
    OK(hg_dynamic_table_get_info(served, &info));
    CHECK(equals(&out, FLOATS(0, 2)) && removed == 1 && info.count == 2);

    hg_array_free(out.array), hg_lookup_free(lookup), hg_dynamic_table_free(table), hg_dynamic_table_free(served);
    hg_dynamic_optimizer_free(adagrad), hg_dynamic_optimizer_free(resumed);
}

static void ignore(void *context, hg_log_level level, const char *message) {
    (void)context, (void)level, (void)message;
}

int main(int argc, char **argv) {
    CHECK(argc >= 2 && hg_abi_version() >= HG_ABI_VERSION);
    folder = argv[1];
    if (getenv("BACKEND")) OK(hg_load_backend(getenv("BACKEND"), NULL));
    /* A device that lacks an operation warns that the CPU does it. */
    hg_set_log_callback(ignore, NULL, HG_LOG_WARNING);
    id_maps();
    stores();
    graphs();
    for (int i = 1; i < argc; i++) {
        const char *device = i == 1 ? "cpu" : argv[i];
        gathers(device);
        optimizers(device);
        collections(device);
        growing_tables(device);
        plain_loaders(device);
        link_loaders(device);
    }
    return 0;
}
