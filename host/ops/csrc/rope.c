// Prepares attention: normalises and rotates queries and keys in place, scales the queries, and
// writes keys and values to the cache.
#include "kernels.h"

enum { TASK_ROWS = 8 };
static const float SMALLEST_RANGE = 1e-6f;  // Keeps the scale of a vector of zeros finite.

void rotate(float *head, Rope rope, int position) {
    const int half = rope.width / 2;
    const size_t cos = (size_t)position * rope.width, sin = cos + half;
    for (int i = 0; i < half; i++) {
        const float first = head[i], second = head[half + i];
        head[i] = first * rope.table[cos + i] - second * rope.table[sin + i];
        head[half + i] = second * rope.table[cos + i] + first * rope.table[sin + i];
    }
}

static void normalize(const Attention *a, float *head, const float *norm) {
    if (norm) rms_norm(head, head, norm, a->eps, a->head_dim);
}

// Some models' keys have a few huge elements, beside which int8 would lose the rest. A Hadamard
// transform spreads them over the head. Done to the queries too, it changes no score.
static void spread(const Attention *a, float *head) {
    if (a->cache_type != INT8) return;
    const int dim = a->head_dim, size = dim & -dim;
    for (int half = 1; half < size; half *= 2)
        for (int first = 0; first < dim; first += 2 * half)
            for (int i = first; i < first + half; i++) {
                const float one = head[i], other = head[i + half];
                head[i] = one + other;
                head[i + half] = one - other;
            }
    const float scale = 1 / __builtin_sqrtf(size);
    for (int i = 0; i < dim; i++) head[i] *= scale;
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
    const bool narrow = a->cache_type == INT8;
    for (int i = 0; i < count; i += LANES) {
        const uvec whole = (uvec)(load_some(head + i, count - i, 0) * ((narrow ? INT8_MAX : INT16_MAX) / top) + ROUNDER);
        for (int j = 0; j < min(LANES, count - i); j++)
            if (narrow) ((uint8_t *)to)[first + (i + j) * step] = whole[j];
            else ((uint16_t *)to)[slot_of(first + (i + j) * step, INT16)] = whole[j];
    }
    return narrow ? top / INT8_MAX : top / INT16_MAX / 65536;
}

typedef struct {
    const Attention *attention;
    int parts;  // Of the KV heads.
} Work;

static void rows_task(const void *argument, int index) {
    const Work *work = argument;
    const Attention *a = work->attention;
    const Chunk *chunk = a->chunks;
    const int dim = a->head_dim, group = a->heads / a->kv_heads, part = index % work->parts, first_row = index / work->parts * TASK_ROWS;
    const int first = a->kv_heads * part / work->parts, end = a->kv_heads * (part + 1) / work->parts;
    for (int row = first_row; row < min(first_row + TASK_ROWS, a->rows); row++) {
        while (row >= chunk->first_row + chunk->rows) chunk++;
        const int position = chunk->start + row - chunk->first_row, entry = a->rope_by_row ? row : position;
        float *q = row_of(a->qkv, row), *k = q + a->heads * dim;
        for (int h = first * group; h < end * group; h++) {
            normalize(a, q + h * dim, a->q_norm);
            rotate(q + h * dim, a->rope, entry);
            spread(a, q + h * dim);
        }
        for (int i = first * group * dim; i < end * group * dim; i++) q[i] *= a->scale;
        if (a->shared) continue;
        float *v = k + a->kv_heads * dim;
        for (int h = first; h < end; h++) {
            normalize(a, k + h * dim, a->k_norm);
            normalize(a, v + h * dim, a->v_norm);
            rotate(k + h * dim, a->rope, entry);
            spread(a, k + h * dim);
            const Block block = block_at(a, chunk, h, position);
            const int slot = position % BLOCK_TOKENS;
            block.key_scales[slot] = write_head(a, block.keys, slot, BLOCK_TOKENS, k + h * dim);
            block.value_scales[slot] = write_head(a, block.values, slot * value_width(dim), 1, v + h * dim);
        }
    }
}

// Neighbouring rows' keys share cache lines, so few rows are shared out by their heads.
void rotate_and_cache(const Attention *a) {
    const int runs = ceil_div(a->rows, TASK_ROWS), parts = min(ceil_div(thread_count(), runs), a->kv_heads);
    for_each_task(runs * parts, rows_task, &(Work){a, parts});
}
