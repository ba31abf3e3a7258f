// Rounds rows of weights and of inputs to int16, a run at a time.
//
// A run's scale makes its length at most LENGTH. A product of two runs is at most the product of
// their lengths, so it fits 32 bits and is exact. A value's error is about 1e-4 of its run's root
// mean square, where bfloat16's is about 1e-3 of the value.
#include <math.h>

#include "bytes.h"
#include "kernels.h"

static const float LENGTH = 46300;           // Rounding adds at most 8, and 46340^2 < 2^31.
static const float SMALLEST_SCALE = 1e-15f;  // No product of scales may underflow.

// Minus the sum of each even pair's product with the pair after it. It may wrap round.
static uint32_t winograd_term(const hvec *values) {
    ivec neighbours;
    UNROLL for (int i = 0; i < LANES; i++) neighbours[i] = i ^ 1;
    uvec sums = {0};
    for (int v = 0; v < RUN_INPUTS / LANES; v += 2) {
        const uvec pairs = (uvec)load(values + v);
        sums = add_pair_products(sums, pairs, __builtin_shuffle(pairs, neighbours));
    }
    uint32_t term = 0;
    UNROLL for (int i = 0; i < LANES; i += 2) term -= sums[i];
    return term;
}

static void round_run(uint32_t *words, const float *x, int count, float largest) {
    float padded[RUN_INPUTS];
    if (count < RUN_INPUTS) x = memcpy(memset(padded, 0, sizeof padded), x, count * sizeof(float));
    vec squares[4] = {0}, peak = {0};
    for (int i = 0; i < RUN_INPUTS; i += 4 * LANES)
        UNROLL for (int v = 0; v < 4; v++) {
            const vec values = load(x + i + v * LANES);
            squares[v] = fused(values, values, squares[v]);
            peak = larger(magnitude(values), peak);
        }
    const float least = fmaxf(lane_max(peak) / largest, SMALLEST_SCALE);
    const float by_length = sqrtf(lane_sum(squares[0] + squares[1] + squares[2] + squares[3])) / LENGTH;
    const float scale = least > by_length ? least : by_length;  // In this order, a NaN spreads.
    hvec rounded[RUN_INPUTS / LANES];
    for (int v = 0; v < RUN_INPUTS / LANES; v++)
        rounded[v] = __builtin_convertvector((uvec)fused(load(x + v * LANES), splat(1 / scale), splat(ROUNDER)), hvec);
    memcpy(words, &scale, sizeof scale);
    words[1] = winograd_term(rounded);
    memcpy(words + RUN_HEADER, rounded, (words_of(count) - RUN_HEADER) * sizeof *words);
}

void round_to_words(uint32_t *words, const float *row, int inputs, int largest) {
    for (int at = 0; at < inputs; at += RUN_INPUTS, words += RUN_WORDS)
        round_run(words, row + at, min(inputs - at, RUN_INPUTS), largest);
}

void restore_words(float *row, const uint32_t *words, size_t step, int inputs) {
    for (int at = 0; at < inputs; at += RUN_INPUTS, words += RUN_WORDS * step) {
        float scale;
        memcpy(&scale, words, sizeof scale);
        for (int i = 0; i < min(inputs - at, RUN_INPUTS); i++) row[at + i] = (int16_t)(words[(RUN_HEADER + i / 2) * step] >> i % 2 * 16) * scale;
    }
}
