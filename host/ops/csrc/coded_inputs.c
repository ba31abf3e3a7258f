// Puts a row of inputs in the order of a coded matrix's columns, and rounds each group to int8.
#include "coded.h"

enum { GROUP_VECS = GROUP / LANES, LARGEST = 127 };
static const float SMALLEST_SCALE = 1e-30f;

// Combines all lanes, and leaves the result in each.
#define ACROSS_LANES(v, combined)                                                                  \
    UNROLL for (int gap = LANES / 2; gap; gap /= 2) {                                              \
        ivec across;                                                                               \
        UNROLL for (int i = 0; i < LANES; i++) across[i] = i ^ gap;                                \
        const ivec other = __builtin_shuffle(v, across);                                           \
        v = combined;                                                                              \
    }

// Of magnitudes, as integers, among which a NaN is the largest. So it spreads to the results.
INLINE ivec higher(ivec a, ivec b) { return (ivec)choose(a > b, (vec)a, (vec)b); }

INLINE void quantize_group(CodedInputs *out, const float *x, int zero, bool halves) {
    ivec peak = {0}, sums[2] = {0};
    UNROLL for (int v = 0; v < GROUP_VECS; v++) peak = higher((ivec)magnitude(load(x + v * LANES)), peak);
    ACROSS_LANES(peak, higher(peak, other));
    const float scale = ((vec)peak)[0] / LARGEST + SMALLEST_SCALE, inverse = 1 / scale;
    UNROLL for (int v = 0; v < GROUP_VECS; v++) {
        const uvec rounded = (uvec)fused(load(x + v * LANES), splat(inverse), splat(ROUNDER));
        const ivec whole = (ivec)(rounded << 24) >> 24;  // A byte, even from a NaN.
        store_bytes((char *)out->group.quads + v * LANES, whole);
        sums[v >= GROUP_VECS / 2] += whole;
    }
    ACROSS_LANES(sums[0], sums[0] + other);
    ACROSS_LANES(sums[1], sums[1] + other);
    const int total = sums[0][0] + sums[1][0];
    out->group.start = -zero * (halves ? sums[0][0] : total);
    out->second_start = -zero * sums[1][0];
    out->group.scale = scale;
    out->total = scale * total;
}

void code_inputs(void *out, const float *row, const Matrix *matrix) {
    const Coding c = matrix->coding;
    const int zero = c.zero - (is_flipped(byte_bits(&c)) ? 128 : 0);
    const uint32_t inputs = matrix->inputs;
    for (int g = 0; g < c.groups; g++) {
        float gathered[GROUP];
        const float *x = row + g * GROUP;
        if (c.order || (g + 1u) * GROUP > inputs) {
            for (int i = 0; i < GROUP; i++) {
                const uint32_t input = c.order ? c.order[g * GROUP + i] : g * GROUP + i;
                gathered[i] = input < inputs ? row[input] : 0;
            }
            x = gathered;
        }
        if (c.fp8) memcpy((float *)out + g * GROUP, x, sizeof gathered);
        else quantize_group((CodedInputs *)out + g, x, zero, c.group_scales == 2);
    }
}
