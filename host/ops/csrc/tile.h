// The inner loop of every matmul: a few rows times a few panels, summed in registers.
//
// `rows`, `panels` and `type` must be constants where these functions are inlined.
#pragma once
#include "bytes.h"
#include "kernels.h"

enum { PANEL_VECS = PANEL / LANES, TILE_ROWS = ACCUMULATORS / PANEL_VECS, CACHE_LINE = 64 };
enum { INT16_TILE_ROWS = FEW_MULTIPLIERS ? 4 : TILE_ROWS };  // Winograd's inner product needs more registers.

typedef vec Sums[TILE_ROWS][PANEL_GROUP][PANEL_VECS];
typedef uvec Wholes[TILE_ROWS][PANEL_GROUP][PANEL_VECS];

// Runs `statement` with ROWS as a constant that equals `rows`.
#define ROWS_CASE(count, statement)                                                                \
    case count: {                                                                                  \
        enum { ROWS = count < TILE_ROWS ? count : TILE_ROWS };                                     \
        statement;                                                                                 \
    } break;
#define WITH_ROWS(rows, statement)                                                                 \
    switch (rows) {                                                                                \
        ROWS_CASE(1, statement) ROWS_CASE(2, statement) ROWS_CASE(3, statement)                    \
        ROWS_CASE(4, statement) ROWS_CASE(5, statement) ROWS_CASE(6, statement)                    \
    }
_Static_assert(TILE_ROWS <= 6, "WITH_ROWS needs more cases");

#define FOR_SUMS(rows, panels)                                                                     \
    UNROLL for (int r = 0; r < (rows); r++) UNROLL for (int p = 0; p < (panels); p++)              \
        UNROLL for (int v = 0; v < PANEL_VECS; v++)

// Few rows take several panels at once, or each sum would wait for its own previous addition.
INLINE int panels_for(int rows) {
    return rows * PANEL_GROUP <= TILE_ROWS ? PANEL_GROUP : rows * 2 <= TILE_ROWS ? 2 : 1;
}

// Where tile `index` begins, when `rows` are cut into `tiles` of nearly equal height.
INLINE int tile_start(int rows, int tiles, int index) { return rows * index / tiles; }

// Vector `v` of the PANEL values at `at`. An int16 comes out 65,536 times as large.
INLINE vec load_panel(const char *at, int v, Type type) {
    if (type == FLOAT32) return load(at + v * sizeof(vec));
    if (type == INT8) return __builtin_convertvector(load_bytes(at + v * LANES, true), vec);
    if (type == FLOAT16) return load_half(at + v * sizeof(hvec));
    const uvec pairs = (uvec)load(at + v % (PANEL_VECS / 2) * sizeof(vec));
    const uvec word = v < PANEL_VECS / 2 ? pairs << 16 : pairs & 0xffff0000;
    return type == BFLOAT16 ? (vec)word : __builtin_convertvector((ivec)word, vec);
}

typedef struct {
    const char *at;
    size_t step, panel_step;  // Bytes to the next input's values, and to the next panel's.
    const char *ahead;        // Memory to prefetch meanwhile,
    size_t ahead_step;        // and how many bytes of it for each input.
} Operand;

// sums[r][p] += x[r][k] * w[p][k], for k from 0 to depth - 1 in that order.
INLINE void accumulate(Sums sums, int rows, int panels, Type type, const float *x, size_t x_step,
                       Operand w, int depth) {
    const int lines = ceil_div(panels * PANEL * type_size(type), CACHE_LINE);
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; k++) {
        UNROLL for (int line = 0; line < lines; line++)
            __builtin_prefetch(w.ahead + line * CACHE_LINE, 0, 2);
        UNROLL for (int p = 0; p < panels; p++) {
            vec weights[PANEL_VECS];
            UNROLL for (int v = 0; v < PANEL_VECS; v++)
                weights[v] = load_panel(w.at + p * w.panel_step, v, type);
            UNROLL for (int r = 0; r < rows; r++) {
                const vec input = splat(x[r * x_step + k]);
                UNROLL for (int v = 0; v < PANEL_VECS; v++)
                    sums[r][p][v] = fused(input, weights[v], sums[r][p][v]);
            }
        }
        w.at += w.step;
        w.ahead += w.ahead_step;
    }
}

// The same in int8, for one panel. Within a group the sums are whole numbers, and so exact.
INLINE void accumulate_groups(Sums sums, int rows, const Group *x, Operand w, int groups) {
    const GroupPanel *panel = (const GroupPanel *)w.at;
    for (int g = 0; g < groups; g++, panel++, w.ahead += w.ahead_step) {
        uvec whole[TILE_ROWS][1][PANEL_VECS];
        FOR_SUMS(rows, 1) whole[r][p][v] = (WEIGHT_FLIP ? x[r * groups + g].start : 0) + (uvec){0};
        UNROLL for (int line = 0; line < ceil_div(sizeof *panel, CACHE_LINE); line++)
            __builtin_prefetch(w.ahead + line * CACHE_LINE, 0, 2);
        UNROLL for (int q = 0; q < QUADS; q++) {
            uvec weights[PANEL_VECS];
            UNROLL for (int v = 0; v < PANEL_VECS; v++) weights[v] = (uvec)load(&panel->quads[q][v * LANES]);
            FOR_SUMS(rows, 1)
                whole[r][p][v] = add_products(whole[r][p][v], weights[v], x[r * groups + g].quads[q] + (uvec){0});
        }
        FOR_SUMS(rows, 1) {
            const vec scale = load_panel((const char *)panel->scales, v, BFLOAT16) * x[r * groups + g].scale;
            sums[r][p][v] = fused(total_of(whole[r][p][v]), scale, sums[r][p][v]);
        }
    }
}

// whole[r] += x[r][0] * w[0] + x[r][1] * w[1], where each factor is a pair of int16.
//
// Winograd's inner product takes one multiply for the two: (x[0] + w[1]) * (x[1] + w[0]). That is too
// large by x[0] * x[1] + w[0] * w[1], which the terms in the runs' headers take off again.
INLINE void add_two_words(Wholes whole, int rows, const uint32_t *x, long x_step, const uvec (*w)[PANEL_VECS]) {
    UNROLL for (int r = 0; r < rows; r++) {
        const uvec first = x[r * x_step] + (uvec){0}, second = x[r * x_step + 1] + (uvec){0};
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            const uvec a = (uvec)load(&w[0][v]), b = (uvec)load(&w[1][v]), sum = whole[r][0][v];
            if (!FEW_MULTIPLIERS) whole[r][0][v] = add_pair_products(add_pair_products(sum, a, first), b, second);
            else whole[r][0][v] = add_pair_products(sum, (uvec)((usvec)first + (usvec)b), (uvec)((usvec)second + (usvec)a));
        }
    }
}

INLINE void prefetch_words(Operand w, long k) {
    UNROLL for (int line = 0; line < 2 * PANEL * sizeof(uint32_t) / CACHE_LINE; line++)
        __builtin_prefetch(w.ahead + k * w.ahead_step + line * CACHE_LINE, 0, 2);
}

// The same as `accumulate` in int16, for one panel. Within a run the sums are exact too.
INLINE void accumulate_words(Sums sums, int rows, const uint32_t *x, Operand w, int words) {
    for (int first = 0; first < words; first += RUN_WORDS) {
        const char *scales = w.at + first * w.step;
        prefetch_words(w, first);
        Wholes whole;
        FOR_SUMS(rows, 1)
            whole[r][p][v] = FEW_MULTIPLIERS ? (uvec)load(scales + w.step + v * sizeof(vec)) + x[(long)r * words + first + 1] : (uvec){0};
        for (long k = first + RUN_HEADER, end = min(first + RUN_WORDS, words); k < end; k += 2) {
            prefetch_words(w, k);
            add_two_words(whole, rows, x + k, words, (const void *)(w.at + k * w.step));
        }
        FOR_SUMS(rows, 1) {
            const vec scale = load(scales + v * sizeof(vec)) * (vec)(x[(long)r * words + first] + (uvec){0});
            sums[r][p][v] = fused(__builtin_convertvector((ivec)whole[r][p][v], vec), scale, sums[r][p][v]);
        }
    }
}
