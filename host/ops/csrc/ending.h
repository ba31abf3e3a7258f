// What a matmul does with its sums.
#pragma once
#include "activate.h"
#include "tile.h"

INLINE void add_extra(vec *out, const Linear *l, const vec *sum, int row, int panel) {
    const bool gated = is_gate(l->ending);
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        const int at = gated ? panel * PANEL / 2 + v % (PANEL_VECS / 2) * LANES : panel * PANEL + v * LANES;
        const float *half = row_of(l->extra, row) + (gated && v >= PANEL_VECS / 2 ? l->width : 0);
        out[v] = at < l->width ? sum[v] + load_some(half + at, l->width - at, 0) : sum[v];
    }
}

// `sum` is one row's part of a panel.
INLINE void finish_row(const Linear *l, const vec *sum, int row, int panel) {
    vec with_extra[PANEL_VECS];
    if (l->extra.data) {
        add_extra(with_extra, l, sum, row, panel);
        sum = with_extra;
    }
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
