/* What the C cases time. Each job is written twice: with the library, and as a loop by hand. */
#include <stddef.h>
#include <stdint.h>

#define RATE 0.01f

/* The arguments that stay the same from call to call. `cases/c.py` has the same fields. */
typedef struct {
    float *table;
    size_t rows, width;
    /* A read's output, or the rows or gradients of a write. */
    float *values;
    /* Row-wise Adagrad's sums, for the loop by hand. */
    float *state;
    /* Ids in a call, and in each of its bags or batches. */
    size_t count, length;
    /* A collection cuts the table into this many, each with an equal share of the ids. */
    size_t tables;
} work;

/* Starting threads for less than this costs more than it gains. */
#define IS_LARGE(w) ((w)->count * (w)->width * sizeof(float) >= 64 << 10)
/* OpenMP's own `if` would still make a team, of one thread. */
#define FOR_EACH(i, end, w, ...)                            \
    if (IS_LARGE(w)) {                                      \
        _Pragma("omp parallel for")                         \
        for (size_t i = 0; i < (end); i++) { __VA_ARGS__ }  \
    } else                                                  \
        for (size_t i = 0; i < (end); i++) { __VA_ARGS__ }
