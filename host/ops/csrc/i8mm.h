// Arm's i8mm. One instruction multiplies 8 inputs of two rows by their weights for two outputs.
//
// A vector of sums is then a square: the first row's two outputs, and then the second row's.
#pragma once
#include <sys/auxv.h>

#include "unit.h"

#define UNIT_NAME "i8mm"
#define UNIT_TARGET __attribute__((target("+i8mm")))

enum { ROW_PAIRS = UNIT_ROWS / 2, OUTPUT_PAIRS = PANEL / 2, OCTETS = QUADS / 2 };

static bool claim_unit(void) {
    enum { I8MM_BIT = 1 << 13 };  // Older C libraries lack HWCAP2_I8MM.
    return getauxval(AT_HWCAP2) & I8MM_BIT;
}

// Two quads of four outputs become the octets of the first two outputs, and of the last two.
INLINE void begin_chunk(WeightChunk chunk, bool halves) {
    for (Unpacked *w = chunk.weights, *end = w + chunk.groups; w < end; w++)
        UNROLL for (int q = 0; q < QUADS; q += 2)
            UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                const uvec first = w->quads[0][q][v], second = w->quads[0][q + 1][v];
                w->quads[0][q][v] = __builtin_shuffle(first, second, (ivec){0, 4, 1, 5});
                w->quads[0][q + 1][v] = __builtin_shuffle(first, second, (ivec){2, 6, 3, 7});
            }
}

// Half `half` of `a`, and then the same half of `b`.
INLINE vec join(vec a, vec b, int half) { return __builtin_shuffle(a, b, (ivec){0, 1, 4, 5} + 2 * half); }

// Squares with one value for each row, and for each output.
INLINE vec by_row(vec first, vec second) { return join(first, second, 0); }
INLINE vec by_output(const vec *values, int pair) {
    uint64_t two;
    memcpy(&two, (const float *)values + 2 * pair, sizeof two);
    return (vec)vdupq_n_u64(two);
}

UNIT_TARGET INLINE void add_group_to_squares(vec *sums, const Group *a, const Group *b, const Unpacked *w, int half,
                                             int octets, bool offsets) {
    vec x[OCTETS];
    UNROLL for (int i = 0; i < octets; i++) {
        const int quad = half * QUADS / 2 + i / 2 * 4;
        x[i] = join(load(a->quads + quad), load(b->quads + quad), i % 2);
    }
    const vec start = by_row((vec)vdupq_n_u32(start_of(a, half)), (vec)vdupq_n_u32(start_of(b, half)));
    const vec scale = by_row(splat(a->scale), splat(b->scale));
    const vec total = offsets ? by_row(splat(((const CodedInputs *)a)->total), splat(((const CodedInputs *)b)->total)) : splat(0);
    UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++) {
        int32x4_t whole = (int32x4_t)start;
        UNROLL for (int i = 0; i < octets; i++)
            whole = vmmlaq_s32(whole, (int8x16_t)x[i], (int8x16_t)w->quads[0][half * QUADS / 2 + 2 * i + o % 2][o / 2]);
        sums[o] = fused(total_of((uvec)whole), by_output(w->factors.scales[half], o) * scale, sums[o]);
        if (offsets) sums[o] = fused(by_output(w->factors.offsets, o), total, sums[o]);
    }
}

UNIT_TARGET INLINE void multiply_tile(UnitTile tile, WeightChunk chunk, bool halves, bool offsets) {
    vec sums[ROW_PAIRS][OUTPUT_PAIRS];
    UNROLL for (int p = 0; p < ROW_PAIRS; p++)
        UNROLL for (int o = 0; o < OUTPUT_PAIRS; o++) sums[p][o] = join(tile.sums[2 * p][o / 2], tile.sums[2 * p + 1][o / 2], o % 2);
    for (int g = 0; g < chunk.groups; g++) {
        prefetch_share(chunk, g);
        UNROLL for (int half = 0; half <= halves; half++)
            UNROLL for (int p = 0; p < ROW_PAIRS; p++) {
                const Unpacked *w = (const Unpacked *)chunk.weights + g;
                __asm__ volatile("" : "+r"(w));  // Or the weights are kept for the next pair, and spilled.
                add_group_to_squares(sums[p], group_in(tile, 2 * p, g), group_in(tile, 2 * p + 1, g), w, half, OCTETS >> halves, offsets);
            }
    }
    UNROLL for (int r = 0; r < UNIT_ROWS; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
            if (r >= tile.done) tile.sums[r][v] = join(sums[r / 2][2 * v], sums[r / 2][2 * v + 1], r % 2);
}
