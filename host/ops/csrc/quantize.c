// Rounds rows of weights and of inputs to int8, a group at a time. Each lane works on one group.
//
// A group first goes through a Hadamard transform. On both sides of a product that changes nothing
// but a factor of GROUP, and it spreads an outlier, which would otherwise take the whole range.
//
// The scales keep bytes.h's 16-bit sums exact. Each of those covers half of a group, and is at most
// the product of the two halves' lengths. Rounding adds at most 2 to a length: 192 * 170 < 2^15.
// Two neighbouring inputs add up to at most 128, since AVX2 saturates their products with 255.
#include <math.h>

#include "bytes.h"
#include "kernels.h"

static const float WEIGHT_LENGTH = 190, INPUT_LENGTH = 168, LARGEST = 127;
static const float SMALLEST_SCALE = 1e-15f;  // No square or product of scales may underflow.
enum { SCALES_TRIED = 8, BFLOAT16_STEP = 1 << 16 };

typedef vec Values[GROUP];

INLINE void hadamard(Values v) {
    UNROLL for (int gap = 1; gap < GROUP; gap *= 2)
        UNROLL for (int pair = 0; pair < GROUP / 2; pair++) {
            const int i = pair / gap * 2 * gap + pair % gap;
            const vec a = v[i], b = v[i + gap];
            v[i] = a + b;
            v[i + gap] = a - b;
        }
}

// The next LANES groups of a row that has `left` values left, transformed.
INLINE void read_groups(Values v, const float *row, int left) {
    float padded[LANES * GROUP];
    if (left < LANES * GROUP) {
        memset(padded, 0, sizeof padded);
        row = memcpy(padded, row, left * sizeof(float));
    }
    for (int i = 0; i < GROUP; i++) UNROLL for (int lane = 0; lane < LANES; lane++) v[i][lane] = row[lane * GROUP + i];
    hadamard(v);
}

// The least scale at which each half is at most `length` long, and `peak` is at most LARGEST.
INLINE vec least_scale(const Values v, float length, vec peak) {
    vec squares[4] = {0};
    UNROLL for (int i = 0; i < GROUP; i++) squares[i % 4] = fused(v[i], v[i], squares[i % 4]);
    vec longest = larger(squares[0] + squares[1], squares[2] + squares[3]);
    UNROLL for (int lane = 0; lane < LANES; lane++) longest[lane] = sqrtf(longest[lane]);
    // In this order, a NaN in the group makes the scale NaN.
    return larger(larger(peak / LARGEST, splat(SMALLEST_SCALE)), longest / length);
}

INLINE void write_groups(Group *groups, int left, const Values v, vec scale) {
    const vec inverse = 1 / scale;
    uvec quads[QUADS], start = {0};
    for (int q = 0; q < QUADS; q++) {
        uvec quad = {0};
        UNROLL for (int i = 0; i < 4; i++) quad |= ((uvec)fused(v[4 * q + i], inverse, splat(ROUNDER)) & 0xff) << 8 * i;
        start = add_products(start, WEIGHT_FLIP + (uvec){0}, (uvec)-(bvec)quad);
        quads[q] = quad;
    }
    for (int lane = 0; lane < min(LANES, ceil_div(left, GROUP)); lane++) {
        UNROLL for (int q = 0; q < QUADS; q++) groups[lane].quads[q] = quads[q][lane];
        groups[lane].start = start[lane];
        groups[lane].scale = scale[lane];
    }
}

void quantize_inputs(Group *groups, const float *row, int inputs) {
    for (int at = 0; at < inputs; at += LANES * GROUP) {
        Values v;
        read_groups(v, row + at, inputs - at);
        vec peak = {0};
        UNROLL for (int i = 0; i < GROUP; i += 2) peak = larger(magnitude(v[i]) + magnitude(v[i + 1]), peak);
        write_groups(groups + at / GROUP, inputs - at, v, least_scale(v, INPUT_LENGTH, peak));
    }
}

// Of the first few bfloat16 scales above `least`, the one that rounds the values best.
INLINE vec best_scale(const Values v, vec least) {
    vec best = least, least_error = splat(INFINITY);
    for (int step = 1; step <= SCALES_TRIED; step++) {
        const vec scale = (vec)(((uvec)least & -BFLOAT16_STEP) + step * BFLOAT16_STEP), inverse = 1 / scale;
        vec errors[4] = {0};
        UNROLL for (int i = 0; i < GROUP; i++) {
            const vec miss = fused(ROUNDER - fused(v[i], inverse, splat(ROUNDER)), scale, v[i]);
            errors[i % 4] = fused(miss, miss, errors[i % 4]);
        }
        const vec error = errors[0] + errors[1] + errors[2] + errors[3];
        best = choose(error < least_error, scale, best);
        least_error = choose(error < least_error, error, least_error);
    }
    return best;
}

void quantize_weights(Group *groups, const float *row, int inputs) {
    for (int at = 0; at < inputs; at += LANES * GROUP) {
        Values v;
        read_groups(v, row + at, inputs - at);
        vec peak = {0};
        for (int i = 0; i < GROUP; i++) peak = larger(magnitude(v[i] /= GROUP), peak);
        write_groups(groups + at / GROUP, inputs - at, v, best_scale(v, least_scale(v, WEIGHT_LENGTH, peak)));
    }
}

void restore_weights(float *row, const Group *groups, int inputs) {
    for (int at = 0; at < inputs; at += LANES * GROUP) {
        const int count = min(inputs - at, LANES * GROUP);
        Values v = {0};
        for (int lane = 0; lane < ceil_div(count, GROUP); lane++) {
            const Group *group = &groups[at / GROUP + lane];
            for (int i = 0; i < GROUP; i++) v[i][lane] = ((const int8_t *)group->quads)[i] * group->scale;
        }
        hadamard(v);
        for (int i = 0; i < count; i++) row[at + i] = v[i % GROUP][i / GROUP];
    }
}
