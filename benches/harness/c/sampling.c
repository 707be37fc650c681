/* Two hops of neighbours, beside a loop by hand. Each gives the number of edges into the seeds. */
#include "calls.h"

#define HOPS 2
#define MOST_FANOUT 10

static const int64_t fanouts[HOPS] = {MOST_FANOUT, 5};
static hg_sampler *sampler;
static const int64_t *sources;
static size_t degree;
/* For each node, 1 more than its place in the sample, or else 0. */
static uint32_t *places;

/* The edges are in the order of their targets, with `each` into every node. */
void sampling_open(size_t nodes, size_t each, const int64_t *from, const int64_t *to) {
    size_t bytes = nodes * each * sizeof *from;
    hg_view ends[] = {flat(from, bytes, HG_INT64), flat(to, bytes, HG_INT64)};
    hg_sampler_options options = {.size = sizeof options, .hops = HOPS, .fanouts = fanouts};
    hg_graph *graph;
    check(hg_graph_from_edges(&ends[0], &ends[1], &nodes, &graph));
    check(hg_sampler_new(graph, &options, &sampler));
    hg_graph_free(graph);
    sources = from, degree = each, places = calloc(nodes, sizeof *places);
}

void sampling_close(void) {
    free(places);
    hg_sampler_free(sampler);
}

int library_sample(size_t count, const int64_t *given) {
    hg_view ids = flat(given, count * sizeof *given, HG_INT64), counts = {.size = sizeof counts};
    hg_seeds seeds = {.size = sizeof seeds, .nodes = &ids};
    hg_batch *batch;
    check(hg_sampler_sample(sampler, &seeds, 0, &batch));
    check(hg_batch_view(batch, HG_BATCH_NUM_SAMPLED_EDGES, 0, NULL, &counts));
    int into_seeds = *(int64_t *)((char *)counts.data + counts.offset);
    hg_batch_free(batch);
    return into_seeds;
}

/* Floyd's way to draw without replacement. */
static void draw(size_t count, size_t *drawn) {
    static uint64_t random = 1;
    for (size_t i = 0, last = degree - count; i < count; i++, last++) {
        random = random * 6364136223846793005u + 1;
        drawn[i] = (random >> 32) * (last + 1) >> 32;
        for (size_t earlier = 0; earlier < i; earlier++)
            if (drawn[earlier] == drawn[i]) drawn[i] = last;
    }
}

int by_hand_sample(size_t count, const int64_t *seeds) {
    size_t most_edges = count * fanouts[0] * (1 + fanouts[1]), found = 0, edges = 0, done = 0;
    int64_t *nodes = malloc((count + most_edges) * sizeof *nodes);
    /* Volatile, since nothing reads the edges. */
    volatile int64_t(*ends)[3] = malloc(most_edges * sizeof *ends);
    size_t after_hop[HOPS], drawn[MOST_FANOUT];
    for (; found < count; found++) nodes[found] = seeds[found], places[seeds[found]] = found + 1;
    for (int hop = 0; hop < HOPS; after_hop[hop++] = edges) {
        for (size_t end = found; done < end; done++) {
            draw(fanouts[hop], drawn);
            for (int i = 0; i < fanouts[hop]; i++, edges++) {
                int64_t edge = nodes[done] * degree + drawn[i], source = sources[edge];
                if (!places[source]) nodes[found] = source, places[source] = ++found;
                ends[edges][0] = places[source] - 1, ends[edges][1] = done, ends[edges][2] = edge;
            }
        }
    }
    while (found > 0) places[nodes[--found]] = 0;
    free(nodes), free((void *)ends);
    return after_hop[0];
}
