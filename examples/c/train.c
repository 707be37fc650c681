/* Learns a vector for each node of a graph, so that linked nodes score higher than random pairs.
 *
 *     cc train.c $(pkg-config --cflags --libs hostgather) -lm -o train
 *     ./train cora.npz cuda:0 [STEPS [BATCH_SIZE]]
 *
 * A loader draws links, wrong links and each end's neighbours, and gathers their vectors. The model
 * is a few loops on the host, where a real program has its framework. An optimiser updates the table.
 */
#include <hostgather.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 16, FANOUT = 3 };
typedef float vector[WIDTH];

static void check(hg_status status) {
    if (status == HG_OK) return;
    fprintf(stderr, "error: %s\n", hg_last_error());
    exit(1);
}

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

static hg_view flat(void *data, size_t bytes, hg_dtype dtype) {
    return (hg_view){.size = sizeof(hg_view), .data = data, .bytes = bytes, .dtype = dtype};
}

/* A copy of one of a batch's arrays on the host. Free its `array`. */
static hg_view on_host(const hg_batch *batch, hg_batch_part part, const char *name) {
    hg_view view = {.size = sizeof view};
    hg_array *copy;
    check(hg_batch_view(batch, part, 0, name, &view));
    check(hg_array_copy_of(&view, "cpu", &copy));
    check(hg_array_view(copy, &view));
    return view;
}

/* For each edge, adds `in` at its `from` end, over FANOUT, to `out` at its other end. */
static void spread(const hg_view *edge_index, int from, vector *in, vector *out) {
    const int64_t edges = edge_index->shape[1], *ends = edge_index->data;
    for (int64_t edge = 0; edge < edges; edge++)
        for (int i = 0; i < WIDTH; i++)
            out[ends[!from * edges + edge]][i] += in[ends[from * edges + edge]][i] / FANOUT;
}

/* Returns the mean loss of a batch, and fills `gradients` with a row for each of its nodes. */
static double learn(const hg_batch *batch, int64_t nodes, vector *gradients) {
    hg_view rows = on_host(batch, HG_BATCH_NODE_ROWS, "vectors");
    hg_view edges = on_host(batch, HG_BATCH_EDGE_INDEX, NULL);
    hg_view links = on_host(batch, HG_BATCH_LINK_INDEX, NULL);
    hg_view labels = on_host(batch, HG_BATCH_LABELS, NULL);

    /* A node is its own vector and those of its sampled neighbours. */
    vector *own = rows.data, *mixed = zeros(nodes, sizeof(vector)), *slope = zeros(nodes, sizeof(vector));
    for (int64_t node = 0; node < nodes; node++)
        for (int i = 0; i < WIDTH; i++) mixed[node][i] = own[node][i];
    spread(&edges, 0, own, mixed);

    double loss = 0;
    const int64_t count = links.shape[1], *ends = links.data;
    for (int64_t link = 0; link < count; link++) {
        int64_t a = ends[link], b = ends[count + link];
        float score = 0, label = ((float *)labels.data)[link];
        for (int i = 0; i < WIDTH; i++) score += mixed[a][i] * mixed[b][i];
        loss += log1p(exp(label ? -score : score));
        float error = 1 / (1 + expf(-score)) - label;
        for (int i = 0; i < WIDTH; i++) {
            slope[a][i] += error * mixed[b][i];
            slope[b][i] += error * mixed[a][i];
        }
    }
    for (int64_t node = 0; node < nodes; node++)
        for (int i = 0; i < WIDTH; i++) gradients[node][i] = slope[node][i];
    spread(&edges, 1, slope, gradients);

    free(mixed), free(slope);
    hg_array_free(rows.array), hg_array_free(edges.array);
    hg_array_free(links.array), hg_array_free(labels.array);
    return loss / count;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s GRAPH.npz DEVICE [STEPS [BATCH_SIZE]]\n", argv[0]);
        return 2;
    }
    const char *device = argv[2];
    const int steps = argc > 3 ? atoi(argv[3]) : 100, batch_size = argc > 4 ? atoi(argv[4]) : 1024;

    /* The file's edge_index has the sources in one row and the targets in the other. */
    hg_table *edge_index;
    hg_table_info info = {.size = sizeof info};
    hg_open_options open = {.size = sizeof open, .key = "edge_index", .dtype = HG_INT64};
    check(hg_table_open(argv[1], &open, &edge_index));
    check(hg_table_get_info(edge_index, &info));
    if (info.shape[0] != 2) return fprintf(stderr, "error: edge_index must have two rows\n"), 1;
    hg_view sources = flat(info.data, info.row_bytes, HG_INT64), targets = sources;
    targets.data = (char *)info.data + info.row_stride;

    hg_graph *graph;
    hg_sampler *sampler;
    hg_node_type nodes = {.size = sizeof nodes};
    hg_sampler_options sampling = {.size = sizeof sampling, .hops = 1, .fanouts = (int64_t[]){FANOUT}};
    check(hg_graph_from_edges(&sources, &targets, NULL, &graph));
    check(hg_graph_node_type(graph, 0, &nodes));
    check(hg_sampler_new(graph, &sampling, &sampler));

    hg_table *table;
    hg_optimizer *optimizer;
    hg_hyperparameters settings = {.size = sizeof settings, .lr = 0.2};
    check(hg_table_zeros(HG_FLOAT32, 2, (int64_t[]){nodes.num_nodes, WIDTH}, device, &table));
    check(hg_table_get_info(table, &info));
    for (size_t i = 0; i < nodes.num_nodes * WIDTH; i++)
        ((float *)info.data)[i] = 0.2f * rand() / RAND_MAX - 0.1f;
    check(hg_optimizer_new(table, "rowwise-adagrad", &settings, &optimizer));

    /* Every step changes the table, so rows gathered ahead would be wasted: `prefetch` is 0. */
    hg_loader *loader;
    hg_negatives negatives = {.size = sizeof negatives, .mode = "binary", .amount = 1};
    hg_seeds links = {.size = sizeof links, .sources = &sources, .targets = &targets,
                      .negatives = &negatives, .exclude = "links_and_reverses"};
    hg_loader_table vectors = {.size = sizeof vectors, .name = "vectors", .table = table};
    hg_loader_options loading = {.size = sizeof loading, .batch_size = batch_size, .sampler = sampler,
                                 .device = device, .shuffle = 1, .prefetch = &(size_t){0}};
    check(hg_loader_new(&vectors, 1, &links, &loading, &loader));
    hg_sampler_free(sampler), hg_graph_free(graph);
    check(hg_table_close(edge_index));

    for (int step = 0, number = 0; step < steps; number++) {
        hg_epoch *epoch;
        hg_batch *batch;
        double loss = 0;
        int batches = 0;
        check(hg_loader_epoch(loader, number, &epoch));
        for (; step < steps && (check(hg_epoch_next(epoch, NULL, &batch)), batch); step++, batches++) {
            hg_view ids = {.size = sizeof ids}, on_device = {.size = sizeof on_device};
            check(hg_batch_view(batch, HG_BATCH_IDS, 0, NULL, &ids));
            vector *gradients = zeros(ids.shape[0], sizeof(vector));
            loss += learn(batch, ids.shape[0], gradients);

            /* With the gradients on a GPU, that GPU updates the table in place. */
            hg_view host = flat(gradients, ids.shape[0] * sizeof(vector), HG_FLOAT32);
            check(hg_array_copy_of(&host, device, &on_device.array));
            check(hg_optimizer_step(optimizer, &ids, &on_device, NULL));
            hg_array_free(on_device.array), free(gradients), hg_batch_free(batch);
        }
        hg_epoch_free(epoch);
        if (batches == 0) break;
        printf("epoch %d: loss %.3f\n", number, loss / batches);
    }

    hg_loader_free(loader), hg_optimizer_free(optimizer);
    check(hg_table_close(table));
    return 0;
}
