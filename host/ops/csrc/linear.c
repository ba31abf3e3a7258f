// Matmul against a packed matrix, with its bias and ending.
//
// A task is one band of rows times a few panels. The band stays in the L2 cache while the weights
// stream past it, and each tile prefetches its share of the next panel. A band of one tile waits
// for memory alone, and does best by fetching only a little ahead of itself.
#include "ending.h"
#include "unit.h"

enum { BAND_BYTES = 192 << 10, MIN_BAND_ROWS = 8 * TILE_ROWS };
enum { TASK_PANELS = PANEL_GROUP / 2, AHEAD_BYTES = 1280 };
enum { INT16_AHEAD_BYTES = 640 };  // Its loop is quicker, and from further ahead it ran 15% slower.

typedef struct {
    const Linear *linears;
    const int *first_tasks;  // Each one's.
    int count;
    const Spans *spans;
} Work;

_Thread_local Spans wanted_soon;

INLINE int tile_rows(Type type) { return type == INT16 ? INT16_TILE_ROWS : TILE_ROWS; }

// A band's rows are a multiple of this, but for the last band's.
static int band_step(const Linear *l) { return suits_unit(l) ? UNIT_ROWS : TILE_ROWS; }

static int bands_of(const Linear *l) {
    const int rows = max(BAND_BYTES / input_bytes(l->matrix), MIN_BAND_ROWS);
    if (l->matrix.type != CODED && !suits_unit(l)) return ceil_div(l->rows, rows);
    return ceil_div(l->rows, min(2 * rows, MOST_BAND_ROWS) / band_step(l) * band_step(l));
}

// Where weights are unpacked first, all of a band's rows go through each part of the panel together.
static void whole_band(const Linear *l, int first_row, int rows, int panel) {
    RowSums sums[MOST_BAND_ROWS];
    for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = l->bias ? load(l->bias + panel * PANEL + v * LANES) : splat(0);
    const size_t x_step = input_bytes(l->matrix);
    const Band band = {sums, rows, (const char *)l->x + first_row * x_step, x_step, suits_unit(l)};
    if (band.in_unit) multiply_in_unit(band, &l->matrix, panel_at(l->matrix, panel));
    else multiply_coded(band, &l->matrix.coding, panel_at(l->matrix, panel));
    if (l->extra.data) add_extra(l, (vec *)sums, PANEL_VECS, first_row, rows, panel);
    for (int r = 0; r < rows; r++) finish_row(l, sums[r], first_row + r, panel);
}

static void finish(const Linear *l, Sums sums, int row, int rows, int panel) {
    if (l->extra.data) add_extra(l, (vec *)sums, PANEL_GROUP * PANEL_VECS, row, rows, panel);
    for (int r = 0; r < rows; r++) finish_row(l, sums[r][0], row + r, panel);
}

// Rows from `row` on, times a panel. It is tile `index` of `tiles` that share the next panel's
// prefetching. A further tile prefetches this panel's share of the `spans`.
INLINE void tile(const Linear *l, int rows, Type type, int row, int panel, int index, int tiles, const Spans *spans) {
    const int inputs = l->matrix.inputs;
    const int depth = type == INT8 ? ceil_div(inputs, GROUP) : type == INT16 ? words_of(inputs) : inputs;
    const size_t step = type == INT16 ? PANEL * sizeof(uint32_t) : panel_bytes(1, type), share = ceil_div(step, tiles);
    const char *at = (char *)l->matrix.data + panel * step * depth;
    const size_t near = type == INT16 ? INT16_AHEAD_BYTES : AHEAD_BYTES;
    Operand w = {at, step, 0, at + (tiles == 1 && !spans ? near : (step + index * share) * depth), share};
    if (index == tiles) {
        const int span = panel % spans->count, pieces = ceil_div(l->matrix.panels - span, spans->count);
        w.ahead_step = ceil_div(spans->bytes[span], pieces * depth);
        w.ahead = spans->at[span] + panel / spans->count * w.ahead_step * depth;
    }

    Sums sums;
    FOR_SUMS(rows, 1) sums[r][p][v] = l->bias ? load(l->bias + panel * PANEL + v * LANES) : splat(0);
    if (type == INT8) accumulate_groups(sums, rows, (const Group *)l->x + (size_t)row * depth, w, depth);
    else if (type == INT16) accumulate_words(sums, rows, (const uint32_t *)l->x + (size_t)row * depth, w, depth);
    else accumulate(sums, rows, 1, type, (const float *)l->x + (size_t)row * depth, depth, w, depth);

    Sums done;  // A copy, so that `sums` never needs an address.
    FOR_SUMS(rows, 1) done[r][p][v] = sums[r][p][v];
    finish(l, done, row, rows, panel);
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
    const int bands = bands_of(l), groups = l->matrix.panels / TASK_PANELS;
    const int step = band_step(l), steps = ceil_div(l->rows, step), band = index / groups;
    const int first_row = tile_start(steps, bands, band) * step;
    const int rows = min(tile_start(steps, bands, band + 1) * step, l->rows) - first_row;
    const int first = index % groups * TASK_PANELS, tiles = ceil_div(rows, tile_rows(type));
    const Spans *spans = work->spans->count && tiles > 1 && band == 0 ? work->spans : NULL;

    for (int panel = first; panel < first + TASK_PANELS; panel++) {
        if (type == CODED || suits_unit(l)) whole_band(l, first_row, rows, panel);
        else for (int t = 0; t < tiles; t++) {
            const int row = tile_start(rows, tiles, t);
            WITH_ROWS(tile_start(rows, tiles, t + 1) - row,
                      if (ROWS <= tile_rows(type)) tile(l, ROWS, type, first_row + row, panel, t, tiles - !!spans, spans));
        }
    }
}

static void float32_task(const void *work, int index) { run_task(work, index, FLOAT32); }
static void float16_task(const void *work, int index) { run_task(work, index, FLOAT16); }
static void bfloat16_task(const void *work, int index) { run_task(work, index, BFLOAT16); }
static void int8_task(const void *work, int index) { run_task(work, index, INT8); }
static void int16_task(const void *work, int index) { run_task(work, index, INT16); }
static void coded_task(const void *work, int index) { run_task(work, index, CODED); }

void linear(const Linear *linears, int count) {
    static void (*const TASKS[])(const void *, int) = {
        [FLOAT32] = float32_task, [FLOAT16] = float16_task, [BFLOAT16] = bfloat16_task, [INT8] = int8_task,
        [INT16] = int16_task, [CODED] = coded_task};
    int first_tasks[count], tasks = 0;
    for (int i = 0; i < count; i++) {
        first_tasks[i] = tasks;
        tasks += bands_of(&linears[i]) * (linears[i].matrix.panels / TASK_PANELS);
    }
    for_each_task(tasks, TASKS[linears->matrix.type], &(Work){linears, first_tasks, count, &wanted_soon});
    wanted_soon.count = 0;
}
