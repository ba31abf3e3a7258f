// Each row's product with the two factors of its own variant.
//
// The rows of one variant are gathered into tiles, wherever they lie, so that a decode step reads
// each variant once. A task is one tile, and all parts of the layer unless threads would be idle.
#include <stdatomic.h>
#include <stdlib.h>

#include "tile.h"

enum { MOST_ROWS = 3, AHEAD_BYTES = 1024, AHEAD_OUTPUTS = 128, FAR_AHEAD_BYTES = 96 << 10 };

typedef struct {
    int slot, count;
    int rows[MOST_ROWS];
} Tile;

typedef struct {
    const float *x[MOST_ROWS];
    float *out[MOST_ROWS];
} Rows;

typedef struct {
    const LowRank *call;
    const Tile *tiles;
    int shares;  // Tasks to a tile.
    atomic_bool *failed;
} Work;

INLINE void add_input(Sums sums, int odd, Rows at, int rows, Type type, const char *weights, long k) {
    FOR_SUMS(rows, 1) sums[r][odd][v] = fused(splat(at.x[r][k]), load_panel(weights, v, type), sums[r][odd][v]);
}

// out[r] = matrix @ x[r]. Returns where the matrix ends. Even and odd inputs have sums of their own,
// or with so few rows each sum would wait for its previous addition.
INLINE const char *multiply(Rows at, int rows, Type type, const char *matrix, int inputs, int outputs) {
    const size_t step = min(outputs, PANEL) * type_size(type);
    for (int first = 0; first < outputs; first += PANEL) {
        Sums sums;
        FOR_SUMS(rows, 2) sums[r][p][v] = splat(0);
        FOR_SUMS(rows, 1) __builtin_prefetch(at.out[r] + first + v * LANES + AHEAD_OUTPUTS, 1);
        long k = 0;
        for (; k + 2 <= inputs; k += 2, matrix += 2 * step) {
            __builtin_prefetch(matrix + AHEAD_BYTES);
            add_input(sums, 0, at, rows, type, matrix, k);
            add_input(sums, 1, at, rows, type, matrix + step, k + 1);
        }
        for (; k < inputs; k++, matrix += step) add_input(sums, 0, at, rows, type, matrix, k);
        FOR_SUMS(rows, 1) sums[r][0][v] += sums[r][1][v];
        if (first + PANEL <= outputs) FOR_SUMS(rows, 1) store(at.out[r] + first + v * LANES, sums[r][0][v]);
        else FOR_SUMS(rows, 1) store_some(at.out[r] + first + v * LANES, sums[r][0][v], outputs - first - v * LANES);
    }
    return matrix;
}

static const char *multiply_tile(const Rows *at, int rows, Type type, const char *matrix, int inputs, int outputs) {
#define MULTIPLY(rows, type) multiply(*at, rows, type, matrix, inputs, outputs)
#define IN(type) (rows == 1 ? MULTIPLY(1, type) : rows == 2 ? MULTIPLY(2, type) : MULTIPLY(MOST_ROWS, type))
    return type == FLOAT16 ? IN(FLOAT16) : IN(FLOAT32);
}

static void run_task(const void *argument, int index) {
    const Work *work = argument;
    const LowRank *call = work->call;
    const Tile tile = work->tiles[index / work->shares];
    const FactorPair *pairs = call->table + tile.slot * call->parts;
    int most_rank = 0;
    for (int part = 0; part < call->parts; part++) most_rank = max(most_rank, pairs[part].rank);
    const size_t floats = (size_t)call->inputs + most_rank;
    float *memory = scratch(MOST_ROWS * floats * sizeof(float));
    if (!memory) {
        *work->failed = true;
        return;
    }
    Rows shrink, expand;
    for (int r = 0; r < tile.count; r++) {
        const float *x = call->x + (size_t)tile.rows[r] * call->inputs;
        float *own = memory + r * floats;
        if (call->norm && most_rank) rms_norm(own, x, call->norm, call->eps, call->inputs);
        shrink.x[r] = call->norm ? own : x;
        expand.x[r] = shrink.out[r] = own + call->inputs;
    }
    for (int part = index % work->shares; part < call->parts; part += work->shares) {
        const FactorPair pair = pairs[part];
        const int outputs = pair.stop - pair.start;
        for (int r = 0; r < tile.count; r++) {
            expand.out[r] = row_of(call->out, tile.rows[r]) + pair.start;
            if (!pair.rank)  // Adding this zero changes no bit of any sum.
                for (int i = 0; i < outputs; i++) expand.out[r][i] = -0.0f;
        }
        if (!pair.rank) continue;
        const char *b = multiply_tile(&shrink, tile.count, call->type, (const char *)pair.address, call->inputs, pair.rank);
        multiply_tile(&expand, tile.count, call->type, b, pair.rank, outputs);
    }
}

// A variant's factors lie in the order of their use, so those of the next layers follow these.
static void want_what_follows(const LowRank *call, int slot) {
    const char *first = NULL;
    size_t values = 0;
    for (const FactorPair *pair = call->table + slot * call->parts, *end = pair + call->parts; pair < end; pair++) {
        first = first ? first : (const char *)pair->address;
        values += pair->rank * (call->inputs + pair->stop - pair->start);
    }
    if (!first || wanted_soon.count == MOST_SPANS) return;
    wanted_soon.at[wanted_soon.count] = first + FAR_AHEAD_BYTES;
    wanted_soon.bytes[wanted_soon.count++] = values * type_size(call->type);
}

bool low_rank(const LowRank *call) {
    Tile *tiles = malloc(call->rows * sizeof(Tile)), **open = calloc(call->variants, sizeof *open);
    atomic_bool failed = !tiles || !open;
    int count = 0;
    for (int row = 0; row < call->rows && !failed; row++) {
        const int slot = call->slots[row];
        if (!open[slot]) want_what_follows(call, slot);
        if (!open[slot] || open[slot]->count == MOST_ROWS) *(open[slot] = &tiles[count++]) = (Tile){slot};
        open[slot]->rows[open[slot]->count++] = row;
    }
    const int shares = count < 2 * thread_count() ? call->parts : 1;
    for_each_task(count * shares, run_task, &(Work){call, tiles, shares, &failed});
    free(tiles);
    free(open);
    return !failed;
}
