// The indexer of sparse attention.
//
// Positions form groups, whose key is the mean of theirs. A token scores each group that is
// complete, and sees the best of them and the positions after the last. Of equal scores, the
// earliest group wins. Writing a position again gives the same bytes, as it does in the KV cache.
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

enum { HEADS_AT_ONCE = 4 };

typedef struct {
    const Indexer *indexer;
    atomic_bool *failed;
} Work;

static float *key_at(const Indexer *x, const Chunk *chunk, int position) {
    const int32_t block = x->block_ids[chunk->first_block + position / BLOCK_TOKENS];
    return row_of(x->cache, block) + position % BLOCK_TOKENS * x->dim;
}

static void write_keys(const void *argument, int index) {
    const Indexer *x = argument;
    const Chunk *chunk = &x->chunks[index];
    for (int row = 0; row < chunk->rows; row++) {
        const int position = chunk->start + row, first = position + 1 - x->group;
        float *key = key_at(x, chunk, position);
        memcpy(key, row_of(x->qk, chunk->first_row + row) + x->heads * x->dim, x->dim * sizeof(float));
        if ((position + 1) % x->group) continue;
        for (int other = first; other < position; other++) {
            const float *raw = key_at(x, chunk, other);
            for (int i = 0; i < x->dim; i++) key[i] += raw[i];
        }
        for (int i = 0; i < x->dim; i++) key[i] /= x->group;
        rms_norm(key, key, x->k_norm, x->eps, x->dim);
        rotate(key, x->rope, first);
    }
}

// The sum over the heads of relu(q . key), as bits: they rank as floats do that are not negative.
static int32_t score(const float *q, const float *key, int heads, int dim) {
    float total = 0;
    for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
        vec sums[HEADS_AT_ONCE] = {0};
        for (int i = 0; i < dim; i += LANES) {
            const vec k = load_some(key + i, dim - i, 0);
            UNROLL for (int h = 0; h < HEADS_AT_ONCE; h++)
                if (first + h < heads) sums[h] = fused(load_some(q + (first + h) * dim + i, dim - i, 0), k, sums[h]);
        }
        UNROLL for (int h = 0; h < HEADS_AT_ONCE; h++) {
            const float match = lane_sum(sums[h]);
            total += match > 0 ? match : 0;
        }
    }
    int32_t bits;
    memcpy(&bits, &total, sizeof bits);
    return bits;
}

static int count_above(const int32_t *scores, int count, int32_t edge) {
    int above = 0;
    for (int i = 0; i < count; i++) above += scores[i] > edge;
    return above;
}

static void show(uint32_t *visible, int begin, int end) {
    for (int i = begin; i < end; i++) visible[i / BLOCK_TOKENS] |= 1u << i % BLOCK_TOKENS;
}

static void pick_row(const void *argument, int row) {
    const Work *work = argument;
    const Indexer *x = work->indexer;
    const Chunk *chunk = x->chunks;
    while (row >= chunk->first_row + chunk->rows) chunk++;
    const int position = chunk->start + row - chunk->first_row, groups = (position + 1) / x->group;
    uint32_t *visible = x->visible + (size_t)row * x->words;
    memset(visible, groups <= x->budget ? 0xff : 0, x->words * sizeof *visible);
    if (groups <= x->budget) return;

    int32_t *scores = malloc(groups * sizeof *scores);
    if (!scores) {
        *work->failed = true;
        return;
    }
    float *q = row_of(x->qk, row);
    for (float *head = q; head < q + x->heads * x->dim; head += x->dim) {
        rms_norm(head, head, x->q_norm, x->eps, x->dim);
        rotate(head, x->rope, position);
    }
    for (int g = 0; g < groups; g++) scores[g] = score(q, key_at(x, chunk, (g + 1) * x->group - 1), x->heads, x->dim);

    int32_t edge = 0;  // The lowest score that is picked, found one bit at a time.
    for (int32_t bit = 1 << 30; bit; bit >>= 1)
        if (count_above(scores, groups, (edge | bit) - 1) >= x->budget) edge |= bit;
    int ties = x->budget - count_above(scores, groups, edge);
    for (int g = 0; g < groups; g++)
        if (scores[g] > edge || (scores[g] == edge && ties-- > 0)) show(visible, g * x->group, (g + 1) * x->group);
    show(visible, groups * x->group, position + 1);
    free(scores);
}

bool pick_positions(const Indexer *x) {
    atomic_bool failed = false;
    for_each_task(x->num_chunks, write_keys, x);
    for_each_task(x->rows, pick_row, &(Work){x, &failed});
    return !failed;
}
