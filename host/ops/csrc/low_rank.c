// Each row's product with the two factors of its own variant.
//
// The rows of one variant are gathered into tiles, wherever they lie, so that a decode step reads
// each variant once. A task is one tile and one part of the layer.
#include <stdatomic.h>
#include <stdlib.h>

#include "tile.h"

enum { AHEAD_BYTES = 1024 };

typedef struct {
    int slot, count;
    int rows[TILE_ROWS];
} Tile;

typedef struct {
    const LowRank *call;
    const Tile *tiles;
    atomic_bool *failed;
} Work;

// out[r] = matrix @ x[r]. Returns where the matrix ends.
INLINE const char *multiply(float *const *out, int rows, Type type, const float *x, const char *matrix, int inputs,
                            int outputs) {
    const size_t step = min(outputs, PANEL) * type_size(type);
    for (int first = 0; first < outputs; first += PANEL, matrix += step * inputs) {
        Sums sums;
        FOR_SUMS(rows, 1) sums[r][p][v] = splat(0);
        accumulate(sums, rows, 1, type, x, inputs, (Operand){matrix, step, 0, matrix + AHEAD_BYTES, step}, inputs);
        FOR_SUMS(rows, 1) store_some(out[r] + first + v * LANES, sums[r][p][v], outputs - first - v * LANES);
    }
    return matrix;
}

static const char *multiply_tile(float *const *out, int rows, Type type, const float *x, const char *matrix, int inputs,
                                 int outputs) {
    if (type == FLOAT16) WITH_ROWS(rows, matrix = multiply(out, ROWS, FLOAT16, x, matrix, inputs, outputs))
    else WITH_ROWS(rows, matrix = multiply(out, ROWS, FLOAT32, x, matrix, inputs, outputs))
    return matrix;
}

static void run_task(const void *argument, int index) {
    const Work *work = argument;
    const LowRank *call = work->call;
    const Tile *tile = &work->tiles[index / call->parts];
    const FactorPair factors = call->table[tile->slot * call->parts + index % call->parts];
    const int inputs = call->inputs, rank = factors.rank, outputs = factors.stop - factors.start;
    float *out[TILE_ROWS], *middle[TILE_ROWS];
    for (int r = 0; r < tile->count; r++) out[r] = row_of(call->out, tile->rows[r]) + factors.start;
    if (!rank) {
        for (int r = 0; r < tile->count; r++)
            for (int i = 0; i < outputs; i++) out[r][i] = -0.0f;  // Adding it changes no bit of any sum.
        return;
    }
    float *x = scratch(TILE_ROWS * sizeof(float) * ((size_t)inputs + rank));
    if (!x) {
        *work->failed = true;
        return;
    }
    for (int r = 0; r < tile->count; r++) {
        const float *row = call->x + (size_t)tile->rows[r] * inputs;
        if (call->norm) rms_norm(x + (size_t)r * inputs, row, call->norm, call->eps, inputs);
        else memcpy(x + (size_t)r * inputs, row, inputs * sizeof(float));
        middle[r] = x + (size_t)TILE_ROWS * inputs + r * rank;
    }
    const char *b = multiply_tile(middle, tile->count, call->type, x, (const char *)factors.address, inputs, rank);
    multiply_tile(out, tile->count, call->type, middle[0], b, rank, outputs);
}

bool low_rank(const LowRank *call) {
    Tile *tiles = malloc(call->rows * sizeof(Tile)), **open = calloc(call->variants, sizeof *open);
    atomic_bool failed = !tiles || !open;
    int count = 0;
    for (int row = 0; row < call->rows && !failed; row++) {
        const int slot = call->slots[row];
        if (!open[slot] || open[slot]->count == TILE_ROWS) *(open[slot] = &tiles[count++]) = (Tile){slot};
        open[slot]->rows[open[slot]->count++] = row;
    }
    for_each_task(count * call->parts, run_task, &(Work){call, tiles, &failed});
    free(tiles);
    free(open);
    return !failed;
}
