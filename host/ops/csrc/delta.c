// The gated delta rule. With unit keys k and queries q, each token does this to a head's matrix S:
//
//     change = strength * (v - decay * k S);   S = decay * S + k' change;   out = q S / sqrt(key_dim)
//
// Prefill takes one token after another too: the blocked form of the rule would round differently
// with each chunking. A task is one head of one chunk. The matrix's columns do not affect each
// other, so it is stored as [strips][key_dim][STRIP], and a strip stays in the L1 cache for a run
// of tokens. A run ends early at a checkpoint, which gets a copy of the matrix.
#include <math.h>

#include "activate.h"

enum { STRIP_VECS = LANES > 8 ? 2 : 4, STRIP = STRIP_VECS * LANES, RUN = 32, LINE_FLOATS = 16 };
_Static_assert(DELTA_COLUMNS % STRIP == 0, "a matrix must be whole strips");
static const float LENGTH_EPS = 1e-6f;

#define FOR_STRIP UNROLL for (int v = 0; v < STRIP_VECS; v++)

// One head of one token. The query and the key stay as they are, and their scales go with them.
typedef struct {
    const float *q, *k, *v;
    float *out;
    float q_scale, k_scale, overlap, decay, strength;
} Token;

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static Token prepare(const Delta *d, int row, int head) {
    const int dim = d->key_dim, keys = d->key_heads * dim, values = d->heads * d->value_dim;
    const float *qkv = row_of(d->qkv, row), *scalars = row_of(d->gates, row) + values + head;
    const float *q = qkv + head / (d->heads / d->key_heads) * dim, *k = q + keys;
    const float step = softplus(scalars[d->heads] + d->step_bias[head]);
    return (Token){
        .q = q, .k = k, .v = qkv + 2 * keys + head * d->value_dim,
        .out = d->out + (size_t)row * values + head * d->value_dim,
        .q_scale = 1 / sqrtf((dot(q, q, dim) + LENGTH_EPS) * dim),
        .k_scale = 1 / sqrtf(dot(k, k, dim) + LENGTH_EPS),
        .overlap = dot(q, k, dim),
        .decay = exp_negative(splat(-expf(d->log_rate[head]) * step))[0],
        .strength = sigmoid(scalars[0]),
    };
}

// The output comes from the old matrix, so that one pass over it gives both k S and q S.
INLINE void advance(float *strip, Token t, int key_dim, int column, int value_dim, bool last) {
    vec recalled[STRIP_VECS] = {0}, read[STRIP_VECS] = {0}, change[STRIP_VECS];
    float *row = strip;
    for (int i = 0; i < key_dim; i++, row += STRIP) FOR_STRIP {
        const vec old = load(row + v * LANES);
        recalled[v] = fused(splat(t.k[i]), old, recalled[v]);
        read[v] = fused(splat(t.q[i]), old, read[v]);
    }
    FOR_STRIP {
        const int at = column + v * LANES;
        const vec error = load_some(t.v + at, value_dim - at, 0) - recalled[v] * (t.decay * t.k_scale);
        change[v] = error * (t.strength * t.k_scale);
        store_some(t.out + at, (read[v] * t.decay + change[v] * t.overlap) * t.q_scale, value_dim - at);
    }
    row = strip;
    for (int i = 0; i < key_dim; i++, row += STRIP) {
        const vec key = splat(t.k[i]);
        if (last)  // Any earlier, the next strip would push this one out of the cache.
            UNROLL for (int at = 0; at < STRIP; at += LINE_FLOATS) __builtin_prefetch(row + key_dim * STRIP + at, 1);
        FOR_STRIP store(row + v * LANES, fused(key, change[v], load(row + v * LANES) * t.decay));
    }
}

static void gate_output(const Delta *d, float *out, const float *gate) {
    const int dim = d->value_dim;
    rms_norm(out, out, d->norm, d->eps, dim);
    for (int i = 0; i < dim; i += LANES) {
        const vec opening = activate(load_some(gate + i, dim - i, 0), d->activation);
        store_some(out + i, load_some(out + i, dim - i, 0) * opening, dim - i);
    }
}

static void run_task(const void *argument, int index) {
    const Delta *d = argument;
    // Threads begin at different heads, so that they share a long chunk.
    const Chunk *chunk = &d->state.chunks[index % d->state.num_chunks];
    const int head = index / d->state.num_chunks, end = chunk->first_row + chunk->rows;
    const size_t size = matrix_floats(d->key_dim, d->value_dim);
    float *matrix = state_of(d->state, chunk) + head * size;

    if (chunk->start == 0) memset(matrix, 0, size * sizeof(float));
    for (int first = chunk->first_row, count; first < end; first += count) {
        Token tokens[RUN];
        float *checkpoint = NULL;
        for (count = 0; count < min(RUN, end - first) && !checkpoint; count++) {
            tokens[count] = prepare(d, first + count, head);
            checkpoint = checkpoint_after(d->state, first + count);
        }
        for (int column = 0; column < d->value_dim; column += STRIP) {
            float *strip = matrix + (size_t)column * d->key_dim;
            for (int i = 0; i < count - 1; i++) advance(strip, tokens[i], d->key_dim, column, d->value_dim, false);
            advance(strip, tokens[count - 1], d->key_dim, column, d->value_dim, true);
        }
        if (checkpoint) memmove(checkpoint + head * size, matrix, size * sizeof(float));
        for (int i = 0; i < count; i++)
            gate_output(d, tokens[i].out, row_of(d->gates, first + i) + head * d->value_dim);
    }
}

void delta_rule(const Delta *d) { for_each_task(d->state.num_chunks * d->heads, run_task, d); }
