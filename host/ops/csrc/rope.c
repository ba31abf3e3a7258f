// Prepares attention: normalises and rotates queries and keys in place, scales the queries, and
// writes keys and values to the cache.
#include <math.h>

#include "kernels.h"
#include "simd.h"

enum { TASK_ROWS = 8 };
static const float SMALLEST_RANGE = 1e-6f;  // Keeps the scale of a vector of zeros finite.

static void rotate(const Attention *a, float *head, const float *norm, int position, float scale) {
    const int half = a->head_dim / 2;
    const float *cos = a->rope + (size_t)position * a->head_dim, *sin = cos + half;
    if (norm) rms_norm(head, head, norm, a->eps, a->head_dim);
    for (int i = 0; i < half; i++) {
        const float first = head[i], second = head[half + i];
        head[i] = (first * cos[i] - second * sin[i]) * scale;
        head[half + i] = (second * cos[i] + first * sin[i]) * scale;
    }
}

// Writes element i of `head` as element `first + i * step` of `to`, and returns their scale.
INLINE float write_head(const Attention *a, void *to, int first, int step, const float *head) {
    const int count = a->head_dim;
    if (a->cache_type == FLOAT32) {
        for (int i = 0; i < count; i++) ((float *)to)[first + i * step] = head[i];
        return 1;
    }
    vec tops = splat(SMALLEST_RANGE);
    for (int i = 0; i < count; i += LANES) tops = larger(magnitude(load_some(head + i, count - i, 0)), tops);
    const float top = lane_max(tops);
    for (int i = 0; i < count; i += LANES) {
        const uvec whole = (uvec)(load_some(head + i, count - i, 0) * (INT16_MAX / top) + ROUNDER);
        for (int j = 0; j < min(LANES, count - i); j++) ((uint16_t *)to)[slot_of(first + (i + j) * step, INT16)] = whole[j];
    }
    return top / INT16_MAX / 65536;
}

static void rows_task(const void *argument, int index) {
    const Attention *a = argument;
    const Chunk *chunk = a->chunks;
    const int dim = a->head_dim;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, a->rows); row++) {
        while (row >= chunk->first_row + chunk->rows) chunk++;
        const int position = chunk->start + row - chunk->first_row;
        float *q = a->qkv + (size_t)row * (a->heads + 2 * a->kv_heads) * dim;
        float *k = q + a->heads * dim, *v = k + a->kv_heads * dim;
        for (int h = 0; h < a->heads; h++) rotate(a, q + h * dim, a->q_norm, position, 1 / sqrtf(dim));
        for (int h = 0; h < a->kv_heads; h++) {
            rotate(a, k + h * dim, a->k_norm, position, 1);
            const Block block = block_at(a, chunk, h, position);
            const int slot = position % BLOCK_TOKENS;
            block.key_scales[slot] = write_head(a, block.keys, slot, BLOCK_TOKENS, k + h * dim);
            block.value_scales[slot] = write_head(a, block.values, slot * value_width(dim), 1, v + h * dim);
        }
    }
}

void rotate_and_cache(const Attention *a) { for_each_task(ceil_div(a->rows, TASK_ROWS), rows_task, a); }
