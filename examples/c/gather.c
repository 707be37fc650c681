/* Prints where some rows of a float32 table are not zero, gathering them on any device.
 *
 *     cc gather.c $(pkg-config --cflags --libs hostgather) -o gather
 *     ./gather cora.npz features cuda:0 0 2707 5
 *
 * With BACKEND set to a shared library, its devices can be named too.
 */
#include <hostgather.h>
#include <stdio.h>
#include <stdlib.h>

static void check(hg_status status) {
    if (status == HG_OK) return;
    fprintf(stderr, "error: %s\n", hg_last_error());
    exit(1);
}

int main(int argc, char **argv) {
    if (argc < 5) {
        fprintf(stderr, "usage: %s PATH KEY DEVICE ID...\n", argv[0]);
        return 2;
    }
    const char *device = argv[3];
    if (getenv("BACKEND")) check(hg_load_backend(getenv("BACKEND"), NULL));

    hg_table *table;
    hg_open_options options = {.size = sizeof options, .key = argv[2], .device = device};
    hg_table_info info = {.size = sizeof info};
    check(hg_table_open(argv[1], &options, &table));
    check(hg_table_get_info(table, &info));

    /* A view without a shape is flat. */
    int64_t count = argc - 4, width = info.row_bytes / sizeof(float), numbers[argc];
    for (int i = 0; i < count; i++) numbers[i] = atoll(argv[4 + i]);
    hg_view ids = {
        .size = sizeof ids, .data = numbers, .bytes = count * sizeof *numbers, .dtype = HG_INT64};

    /* A runtime would describe its own device memory here. This program has none. */
    hg_view rows = {.size = sizeof rows};
    check(hg_array_empty(HG_FLOAT32, 1, &(int64_t){count * width}, device, &rows.array));
    check(hg_table_gather(table, &ids, &rows, NULL));

    hg_array *copy;
    hg_view host = {.size = sizeof host};
    check(hg_array_copy_of(&rows, "cpu", &copy));
    check(hg_array_view(copy, &host));
    for (int64_t row = 0; row < count; row++) {
        printf("%s:", argv[4 + row]);
        for (int64_t column = 0; column < width; column++)
            if (((float *)host.data)[row * width + column] != 0) printf(" %lld", (long long)column);
        printf("\n");
    }

    hg_array_free(copy);
    hg_array_free(rows.array);
    check(hg_table_close(table));
    return 0;
}
