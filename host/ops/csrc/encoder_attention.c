// Attention in which every token of a sequence sees all of it, without a cache.
//
// A task is one head of one sequence. It copies the keys into panels, [panels][dim][PANEL], and the
// values into rows of whole panels. Each tile of queries then takes a plain softmax over all of them.
#include <math.h>
#include <stdatomic.h>

#include "tile.h"

enum { STEP_VECS = 2, STEP = STEP_VECS * LANES };  // Scores that the softmax takes at once.
enum { AHEAD_ROWS = 6 };
_Static_assert(PANEL % STEP == 0, "a row of scores is padded to whole panels");

typedef struct {
    const EncoderAttention *attention;
    atomic_bool *failed;
} Work;

typedef struct {
    const EncoderAttention *a;
    const float *queries, *bias;  // `bias` points at distance 0, or is NULL.
    float *out, *keys, *values, *scores;
    int length, padded;
} Head;

INLINE Operand panel_of(const float *at, int step) {
    return (Operand){(const char *)at, step * sizeof(float), 0, (const char *)at, 0};
}

// Turns a query's scores into weights, and returns their sum.
static float weigh(const Head *h, float *scores, int query) {
    if (h->bias)
        for (int key = 0; key < h->length; key++) scores[key] += h->bias[key - query];
    for (int key = h->length; key < h->padded; key++) scores[key] = -INFINITY;
    const vec top = splat(largest(scores, h->padded));
    vec total = {0};
    for (int at = 0; at < h->padded; at += STEP) {
        vec weights[STEP_VECS];
        UNROLL for (int v = 0; v < STEP_VECS; v++) weights[v] = load(scores + at + v * LANES) - top;
        exps_negative(weights, STEP_VECS);
        UNROLL for (int v = 0; v < STEP_VECS; v++) {
            store(scores + at + v * LANES, weights[v]);
            total += weights[v];
        }
    }
    return lane_sum(total);
}

INLINE void run_tile(const Head *h, int first, int rows) {
    const int dim = h->a->head_dim, padded = h->padded;
    const size_t step = h->a->qkv.step, out_step = (size_t)h->a->heads * dim;
    Sums sums;
    for (int at = 0; at < padded; at += PANEL) {
        FOR_SUMS(rows, 1) sums[r][p][v] = splat(0);
        accumulate(sums, rows, 1, FLOAT32, h->queries + first * step, step, panel_of(h->keys + (size_t)at * dim, PANEL), dim);
        FOR_SUMS(rows, 1) store(h->scores + r * padded + at + v * LANES, sums[r][p][v] * h->a->scale);
    }
    float shares[TILE_ROWS];
    for (int r = 0; r < rows; r++) shares[r] = 1 / weigh(h, h->scores + r * padded, first + r);
    for (int column = 0; column < dim; column += PANEL) {
        FOR_SUMS(rows, 1) sums[r][p][v] = splat(0);
        accumulate(sums, rows, 1, FLOAT32, h->scores, padded, panel_of(h->values + column, value_width(dim)), h->length);
        FOR_SUMS(rows, 1) {
            const int at = column + v * LANES;
            if (at < dim) store_some(h->out + (first + r) * out_step + at, sums[r][p][v] * shares[r], dim - at);
        }
    }
}

static void run_task(const void *argument, int index) {
    const Work *work = argument;
    const EncoderAttention *a = work->attention;
    const Chunk *chunk = &a->chunks[index / a->heads];
    const int head = index % a->heads, dim = a->head_dim, width = a->heads * dim;
    const int length = chunk->rows, padded = ceil_div(length, PANEL) * PANEL;
    float *keys = scratch((size_t)padded * (dim + value_width(dim) + TILE_ROWS) * sizeof(float));
    if (!keys) return atomic_store(work->failed, true);
    float *values = keys + (size_t)padded * dim, *scores = values + (size_t)padded * value_width(dim);
    const float *queries = row_of(a->qkv, chunk->first_row) + head * dim;

    memset(values - PANEL * dim, 0, PANEL * dim * sizeof(float));  // The last panel may not be full.
    for (int i = 0; i < length; i++) {
        const float *key = queries + i * a->qkv.step + width, *value = key + width;
        for (int d = 0; d < dim; d += CACHE_LINE / sizeof(float)) {  // Rows are too far apart for the hardware.
            __builtin_prefetch(key + AHEAD_ROWS * a->qkv.step + d);
            __builtin_prefetch(value + AHEAD_ROWS * a->qkv.step + d);
            __builtin_prefetch(key - width + d, 0, 2);
        }
        float *column = keys + (size_t)(i / PANEL) * dim * PANEL + i % PANEL;
        for (int d = 0; d < dim; d++) column[d * PANEL] = key[d];
        for (int d = 0; d < value_width(dim); d += LANES)
            store(values + (size_t)i * value_width(dim) + d, load_some(value + d, dim - d, 0));
    }
    const float *bias = a->bias.data ? row_of(a->bias, head) + a->bias.step / 2 : NULL;
    float *out = a->out + (size_t)chunk->first_row * width + head * dim;
    const Head h = {a, queries, bias, out, keys, values, scores, length, padded};
    for (int first = 0; first < length; first += TILE_ROWS)
        WITH_ROWS(min(length - first, TILE_ROWS), run_tile(&h, first, ROWS));
}

bool attend_both_ways(const EncoderAttention *a) {
    atomic_bool failed = false;
    for_each_task(a->heads * a->num_chunks, run_task, &(Work){a, &failed});
    return !failed;
}
