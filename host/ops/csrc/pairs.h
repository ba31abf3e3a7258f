// Attention's products in int16, two to a lane. Keys and values are integers in the cache already,
// so only the queries and the softmax's weights are rounded.
//
// A row's scale makes its magnitudes add up to less than 2^15. Its products with any int16 values
// then add up within 32 bits, and so exactly.
#pragma once
#include "tile.h"

static const float PAIRS_TOTAL = 32500;  // Rounding adds at most MAX_HEAD_DIM / 2.
static const float SMALLEST_TOTAL = 1e-25f;

// Replaces floats `from` to `to` - 1 of a row with int16 values `from` to `to` - 1, and returns
// their scale. Both are multiples of PANEL. The lanes of `totals` add up to the floats' magnitudes.
INLINE float round_to_pairs(float *row, int from, int to, vec totals) {
    const float total = lane_sum(totals) + SMALLEST_TOTAL;
    const vec inverse = splat(PAIRS_TOTAL / total);
    usvec evens;
    UNROLL for (int i = 0; i < 2 * LANES; i++) evens[i] = 2 * i;
    for (int i = from; i < to; i += 2 * LANES) {
        const vec first = fused(load(row + i), inverse, splat(ROUNDER)), second = fused(load(row + i + LANES), inverse, splat(ROUNDER));
        store(row + i / 2, (vec)__builtin_shuffle((usvec)first, (usvec)second, evens));
    }
    return total * (1 / PAIRS_TOTAL);
}

// Vector `v` of the PANEL values at `at`, each paired with the value `step` bytes on. In INT32,
// they are pairs already.
INLINE uvec load_pairs(const char *at, size_t step, int v, Type type) {
    if (type == INT32) return (uvec)load(at + v * sizeof(vec));
    if (type == INT8) return low_halves((uvec)load_bytes(at + v * LANES, true), (uvec)load_bytes(at + step + v * LANES, true));
    at += v % (PANEL_VECS / 2) * sizeof(vec);
    const uvec first = (uvec)load(at), second = (uvec)load(at + step);
    return v < PANEL_VECS / 2 ? low_halves(first, second) : high_halves(first, second);
}

// `accumulate` for rows that `round_to_pairs` has made, over `count` pairs of inputs.
INLINE void accumulate_pairs(Wholes whole, int rows, int panels, Type type, const char *x, size_t x_step, Operand w, int count) {
    const int lines = type == INT32 ? 0 : ceil_div(panels * PANEL * type_size(type), CACHE_LINE);
    _Pragma("GCC unroll 2") for (int k = 0; k < count; k++) {
        UNROLL for (int line = 0; line < 2 * lines; line++)
            __builtin_prefetch(w.ahead + line / lines * w.ahead_step + line % lines * CACHE_LINE, 0, 2);
        UNROLL for (int p = 0; p < panels; p++) {
            uvec weights[PANEL_VECS];
            UNROLL for (int v = 0; v < PANEL_VECS; v++) weights[v] = load_pairs(w.at + p * w.panel_step, w.step, v, type);
            UNROLL for (int r = 0; r < rows; r++) {
                uint32_t pair;
                memcpy(&pair, x + r * x_step + k * sizeof pair, sizeof pair);
                UNROLL for (int v = 0; v < PANEL_VECS; v++) whole[r][p][v] = add_pair_products(whole[r][p][v], weights[v], pair + (uvec){0});
            }
        }
        w.at += type == INT32 ? w.step : 2 * w.step;
        w.ahead += 2 * w.ahead_step;
    }
}
