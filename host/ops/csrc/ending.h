// What a matmul does with its sums.
#pragma once
#include "activate.h"
#include "tile.h"

// `sum` is one row's part of a panel.
INLINE void finish_row(const Linear *l, const vec *sum, int row, int panel) {
    const int width = l->width;
    const Ending ending = l->ending;
    const Activation activation = ending == GELU_GATE || ending == GELU_TIMES ? GELU : SILU;
    float *out = row_of(l->out, row);
    if (is_gate(ending))
        UNROLL for (int v = 0; v < PANEL_VECS / 2; v++) {
            const int at = panel * PANEL / 2 + v * LANES;
            const vec gate = activate(sum[v], activation);
            if (at < width) store_some(out + at, gate * sum[v + PANEL_VECS / 2], width - at);
        }
    else
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            const int at = panel * PANEL + v * LANES, count = width - at;
            if (at >= width) break;
            vec result = sum[v];
            if (ending == ADD) result = load_some(out + at, count, 0) + result;
            else if (ending != STORE) result = activate(load_some(out + at, count, 0), activation) * result;
            store_some(out + at, result, count);
        }
}
