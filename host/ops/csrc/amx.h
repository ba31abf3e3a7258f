// Intel's AMX: eight registers, called tiles, of up to 16 rows of 64 bytes.
//
// One instruction adds inputs[r][4q + i] * weights[q][4o + i] to sums[r][o], for every r, o, q and i.
// So a row of the weights' tile is a vector of quads, as a panel has them already.
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include "unit.h"

#define UNIT_NAME "AMX"
#define UNIT_TARGET

// GCC's intrinsics do not tell it which memory they read.
#define LOAD_TILE(tile, at, step)                                                                  \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(at), "r"((size_t)(step)) : "memory")
#define STORE_TILE(tile, at)                                                                       \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(at), "r"(sizeof(vec)) : "memory")
#define ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
// `signs` has an s or a u for the inputs, and then one for the weights.
#define ADD_PRODUCTS(signs, sums, inputs, weights)                                                 \
    __asm__ volatile("tdpb" #signs "d %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums : :)

typedef uvec Tile[UNIT_ROWS];

// Linux kills a process that uses the tiles without asking. Its answer covers all threads.
static bool claim_unit(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return __builtin_cpu_supports("amx-int8") && !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}

// Tiles 0 to 2 hold sums, 3 and 4 hold `depth` inputs of each row, and 5 and 6 their weights.
// The shapes belong to the thread, on which torch may have set others.
static void shape_tiles(int depth) {
    const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, depth, depth, 64, 64}, {16, 16, 16, 16, 16, depth / 4, depth / 4}};
    __asm__ volatile("ldtilecfg (%0)" : : "r"(&shapes), "m"(shapes));
}

// Or each switch of threads would save and restore them.
INLINE void release_tiles(void) { __asm__ volatile("tilerelease" : :); }

INLINE void begin_chunk(WeightChunk chunk, bool halves) { shape_tiles(GROUP >> halves); }

// A step is a group, or half of one. Tiles are not renamed, so steps take turns with two sets.
INLINE void multiply_step(Tile out, UnitTile tile, const Unpacked *w, int v, int step, bool halves) {
    const int g = step >> halves, quad = (step & halves) * QUADS / 2;
#define STEP(sums, inputs, weights)                                                                \
    {                                                                                              \
        ZERO_TILE(sums);                                                                           \
        LOAD_TILE(inputs, group_in(tile, 0, g)->quads + quad, tile.x_step);                        \
        LOAD_TILE(weights, &w[g].quads[0][quad][v], sizeof(RowSums));                              \
        ADD_PRODUCTS(su, sums, inputs, weights);                                                   \
        STORE_TILE(sums, out);                                                                     \
    }
    if (step % 2) STEP(1, 4, 6) else STEP(0, 3, 5)
#undef STEP
}

// The vector units scale one step's sums while the tiles are a few steps further on.
INLINE void multiply_tile(UnitTile tile, WeightChunk chunk, bool halves, bool offsets) {
    enum { LEAD = 3 };
    const Unpacked *w = chunk.weights;
    const int steps = chunk.groups << halves;
    Tile wholes[LEAD + 1];
    for (int v = 0; v < PANEL_VECS; v++) {
        vec sums[UNIT_ROWS];
        UNROLL for (int r = 0; r < UNIT_ROWS; r++) sums[r] = tile.sums[r][v];
        for (int step = -LEAD; step < steps; step++) {
            if (step + LEAD < steps) multiply_step(wholes[(step + LEAD) % (LEAD + 1)], tile, w, v, step + LEAD, halves);
            if (step < 0) continue;
            const int g = step >> halves, half = step & halves;
            if (g % PANEL_VECS == v && !half) prefetch_share(chunk, g);
            const vec scale = w[g].factors.scales[half][v], offset = offsets ? w[g].factors.offsets[v] : splat(0);
            UNROLL for (int r = 0; r < UNIT_ROWS; r++) {
                const Group *x = group_in(tile, r, g);
                sums[r] = fused(total_of(wholes[step % (LEAD + 1)][r] + start_of(x, half)), scale * x->scale, sums[r]);
                if (offsets) sums[r] = fused(offset, splat(((const CodedInputs *)x)->total), sums[r]);
            }
        }
        UNROLL for (int r = 0; r < UNIT_ROWS; r++) if (r >= tile.done) tile.sums[r][v] = sums[r];
    }
}

// An int16 is an unsigned low byte and a signed high one, so its product takes four of bytes. A step
// takes 32 words, and makes each quad of bytes from words i and i + 16.
enum { STEP_INPUTS = 64, STEP_WORDS = STEP_INPUTS / 2, RUN_STEPS = RUN_INPUTS / STEP_INPUTS };
typedef uvec WordRow[PANEL_VECS];
typedef struct {
    Tile low, high;
} Bytes;

INLINE void split_words(Bytes *out, int row, const void *first, const void *second) {
    const uvec a = (uvec)load(first), b = (uvec)load(second);
    out->low[row] = (a & 0x00ff00ff) | (b << 8 & 0xff00ff00);
    out->high[row] = (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00);
}

// out[i] is to be shifted left by i bytes.
INLINE void multiply_bytes(Tile out[3], const Bytes *x, const Bytes *w, int steps) {
    ZERO_TILE(0);
    ZERO_TILE(1);
    ZERO_TILE(2);
    for (int step = 0; step < steps; step++) {
        LOAD_TILE(3, x[step].low, sizeof(vec));
        LOAD_TILE(5, w[step].low, sizeof(vec));
        ADD_PRODUCTS(uu, 0, 3, 5);
        LOAD_TILE(6, w[step].high, sizeof(vec));
        ADD_PRODUCTS(us, 1, 3, 6);
        LOAD_TILE(4, x[step].high, sizeof(vec));
        ADD_PRODUCTS(su, 1, 4, 5);
        ADD_PRODUCTS(ss, 2, 4, 6);
    }
    STORE_TILE(0, out[0]);
    STORE_TILE(1, out[1]);
    STORE_TILE(2, out[2]);
}

INLINE void multiply_run(UnitTile tile, const Bytes (*w)[RUN_STEPS], const WordRow scales, int steps) {
    Bytes x[RUN_STEPS];
    for (int r = 0; r < UNIT_ROWS; r++)
        for (int step = 0; step < steps; step++) {
            const uint32_t *words = (const uint32_t *)(tile.x + r * tile.x_step) + RUN_HEADER + step * STEP_WORDS;
            split_words(x + step, r, words, words + LANES);
        }
    Tile parts[PANEL_VECS][3];
    for (int v = 0; v < PANEL_VECS; v++) multiply_bytes(parts[v], x, w[v], steps);
    for (int v = 0; v < PANEL_VECS; v++)
        for (int r = tile.done; r < UNIT_ROWS; r++) {
            const uvec whole = parts[v][0][r] + (parts[v][1][r] << 8) + (parts[v][2][r] << 16);
            const vec scale = (vec)scales[v] * (vec)(*(const uint32_t *)(tile.x + r * tile.x_step) + (uvec){0});
            tile.sums[r][v] = fused(total_of(whole), scale, tile.sums[r][v]);
        }
}

static void multiply_int16(Band band, const WordRow *panel, int words) {
    const int share = ceil_div(RUN_WORDS * sizeof(WordRow), ceil_div(band.rows, UNIT_ROWS));
    shape_tiles(STEP_INPUTS);
    for (int first = 0; first < words; first += RUN_WORDS) {
        const int steps = (min(words - first, RUN_WORDS) - RUN_HEADER) / STEP_WORDS;
        Bytes w[PANEL_VECS][RUN_STEPS];
        for (int step = 0; step < steps; step++)
            for (int i = 0; i < LANES; i++) {
                const WordRow *at = panel + first + RUN_HEADER + step * STEP_WORDS + i;
                UNROLL for (int v = 0; v < PANEL_VECS; v++) split_words(&w[v][step], i, &at[0][v], &at[LANES][v]);
            }
        const WeightChunk next = {.ahead = (const char *)(panel + first + RUN_WORDS), .ahead_step = share};
        for (int row = 0; row < band.rows; row += UNIT_ROWS) {
            prefetch_share(next, row / UNIT_ROWS);
            multiply_run(unit_tile(band, row, first, sizeof(uint32_t)), w, panel[first], steps);
        }
    }
}
