/* What the C and C++ tests share. Unlike assert, these cannot be compiled away. */
#include <hostgather.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                       \
    do {                                                                                       \
        if (condition) break;                                                                  \
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,         \
                hg_last_error());                                                              \
        exit(1);                                                                               \
    } while (0)

#define OK(call) CHECK((call) == HG_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(hg_last_error(), words))

/* C only: a flat view of an array variable, and whether floats are those listed. */
#define FLAT(array, type) \
    (&(hg_view){.size = sizeof(hg_view), .data = array, .bytes = sizeof array, .dtype = type})
#define HOLDS(data, ...) (!memcmp(data, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__})))
