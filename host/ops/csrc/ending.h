// What a matmul does with its sums.
#pragma once
#include "activate.h"
#include "tile.h"

// Adds `l->extra` to some rows' parts of a panel, which lie `step` vectors apart.
INLINE void add_extra(const Linear *l, vec *sums, int step, int first_row, int rows, int panel) {
    const Slice extra = l->extra;
    const bool gated = is_gate(l->ending);
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        const int at = gated ? panel * PANEL / 2 + v % (PANEL_VECS / 2) * LANES : panel * PANEL + v * LANES;
        const int count = l->width - at;
        const float *from = row_of(extra, first_row) + at + (gated && v >= PANEL_VECS / 2 ? l->width : 0);
        for (int r = 0; r < rows && count > 0; r++, from += extra.step) {
            __builtin_prefetch(from + PANEL, 0, 2);
            sums[r * step + v] += load_some(from, count, 0);
        }
    }
}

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
