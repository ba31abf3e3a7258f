// Matmul against a packed matrix, with its bias and ending.
//
// A task is one band of rows times one group of panels. The band stays in the L2 cache while the
// weights stream past it, and each tile prefetches its share of the panels that come next.
#include "activate.h"
#include "tile.h"

enum { BAND_BYTES = 192 << 10, MIN_BAND_ROWS = 8 * TILE_ROWS };

typedef struct {
    const Linear *linears;
    const int *first_tasks;  // Each one's.
    int count;
} Work;

static int bands_of(const Linear *l) {
    return ceil_div(l->rows, max(BAND_BYTES / (int)sizeof(float) / l->matrix.inputs, MIN_BAND_ROWS));
}

INLINE void finish(const Linear *l, vec sums[PANEL_VECS], int row, int panel) {
    float *out = l->out + (size_t)row * l->width;
    if (is_gate(l->ending)) {
        UNROLL for (int v = 0; v < PANEL_VECS / 2; v++) {
            const int at = panel * PANEL / 2 + v * LANES;
            const vec gate = activate(sums[v], l->ending == GELU_GATE ? GELU : SILU);
            store_some(out + at, gate * sums[v + PANEL_VECS / 2], l->width - at);
        }
        return;
    }
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        const int at = panel * PANEL + v * LANES, count = l->width - at;
        store_some(out + at, l->ending == ADD ? load_some(out + at, count, 0) + sums[v] : sums[v], count);
    }
}

// Rows from `row` on, times panels from `panel` on. It is tile `index` of `tiles` for those panels.
INLINE void tile(const Linear *l, int rows, int panels, Type type, int row, int panel, int index,
                 int tiles) {
    const int depth = l->matrix.inputs;
    const size_t step = PANEL * type_size(type), panel_step = depth * step;
    const char *at = (char *)l->matrix.data + panel * panel_step;
    const size_t share = ceil_div(panels * step, tiles);
    const Operand w = {at, step, panel_step, at + panels * panel_step + index * share * depth, share};

    Sums sums;
    FOR_SUMS(rows, panels)
        sums[r][p][v] = l->bias ? load(l->bias + (panel + p) * PANEL + v * LANES) : splat(0);
    accumulate(sums, rows, panels, type, l->x + (size_t)row * depth, depth, w, depth);

    vec done[TILE_ROWS][PANEL_GROUP][PANEL_VECS];  // A copy, so that `sums` never needs an address.
    FOR_SUMS(rows, panels) done[r][p][v] = sums[r][p][v];
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < panels; p++) finish(l, done[r][p], row + r, panel + p);
}

INLINE void run_task(const Work *work, int index, Type type) {
    int which = 0;
    for (int end = work->count; end - which > 1;) {
        const int middle = (which + end) / 2;
        if (work->first_tasks[middle] <= index) which = middle;
        else end = middle;
    }
    index -= work->first_tasks[which];
    const Linear *l = &work->linears[which];
    const int bands = bands_of(l), groups = l->matrix.panels / PANEL_GROUP;
    const int all_tiles = ceil_div(l->rows, TILE_ROWS), band = index / groups;
    const int first_row = tile_start(all_tiles, bands, band) * TILE_ROWS;
    const int rows = min(tile_start(all_tiles, bands, band + 1) * TILE_ROWS, l->rows) - first_row;
    const int first = index % groups * PANEL_GROUP, tiles = ceil_div(rows, TILE_ROWS);

    if (tiles == 1) {
        WITH_ROWS(rows, for (int panel = first; panel < first + PANEL_GROUP; panel += panels_for(ROWS))
                            tile(l, ROWS, panels_for(ROWS), type, first_row, panel, 0, 1));
        return;
    }
    for (int panel = first; panel < first + PANEL_GROUP; panel++)
        for (int t = 0; t < tiles; t++) {
            const int row = tile_start(rows, tiles, t);
            WITH_ROWS(tile_start(rows, tiles, t + 1) - row,
                      tile(l, ROWS, 1, type, first_row + row, panel, t, tiles));
        }
}

static void float32_task(const void *work, int index) { run_task(work, index, FLOAT32); }
static void float16_task(const void *work, int index) { run_task(work, index, FLOAT16); }
static void bfloat16_task(const void *work, int index) { run_task(work, index, BFLOAT16); }

void linear(const Linear *linears, int count) {
    const Type type = linears->matrix.type;
    int first_tasks[count], tasks = 0;
    for (int i = 0; i < count; i++) {
        first_tasks[i] = tasks;
        tasks += bands_of(&linears[i]) * (linears[i].matrix.panels / PANEL_GROUP);
    }
    for_each_task(tasks, type == FLOAT32 ? float32_task : type == FLOAT16 ? float16_task : bfloat16_task,
                  &(Work){linears, first_tasks, count});
}
