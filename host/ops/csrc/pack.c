// Moves rows of a weight matrix into and out of the packed layout of kernels.h.
#include "bytes.h"
#include "tile.h"

enum { TASK_ROWS = 64 };

typedef struct {
    Matrix matrix;
    void *rows;
    const int32_t *outputs;
    int count;
} Rows;

INLINE void scatter(char *to, const char *from, int count, int size) {
    for (int k = 0; k < count; k++) memcpy(to + (size_t)k * PANEL * size, from + k * size, size);
}

static void pack_floats(Matrix matrix, char *panel, int column, const char *row) {
    char *to = panel + slot_of(column, matrix.type) * type_size(matrix.type);
    if (matrix.type == FLOAT32) scatter(to, row, matrix.inputs, 4);
    else scatter(to, row, matrix.inputs, 2);
}

static void unpack_floats(Matrix matrix, const char *panel, int column, float *row) {
    const size_t step = PANEL * type_size(matrix.type);
    for (int k = 0; k < matrix.inputs; k++)
        row[k] = load_panel(panel + k * step, column / LANES, matrix.type)[column % LANES];
}

static void pack_int8(GroupPanel *panel, int column, const float *row, int inputs) {
    Group groups[ceil_div(inputs, GROUP)];
    quantize_weights(groups, row, inputs);
    for (int g = 0; g < ceil_div(inputs, GROUP); g++) {
        for (int q = 0; q < QUADS; q++) panel[g].quads[q][column] = groups[g].quads[q] ^ WEIGHT_FLIP;
        panel[g].scales[slot_of(column, BFLOAT16)] = ((uvec)splat(groups[g].scale))[0] >> 16;
    }
}

static void unpack_int8(const GroupPanel *panel, int column, float *row, int inputs) {
    Group groups[ceil_div(inputs, GROUP)];
    for (int g = 0; g < ceil_div(inputs, GROUP); g++) {
        for (int q = 0; q < QUADS; q++) groups[g].quads[q] = panel[g].quads[q][column] ^ WEIGHT_FLIP;
        groups[g].scale = load_panel((const char *)panel[g].scales, column / LANES, BFLOAT16)[column % LANES];
    }
    restore_weights(row, groups, inputs);
}

static void pack_int16(uint32_t *column, const float *row, int inputs) {
    uint32_t words[words_of(inputs)];
    round_to_words(words, row, inputs, LARGEST_WEIGHT);
    scatter((char *)column, (const char *)words, words_of(inputs), sizeof *words);
}

static void pack_task(const void *argument, int index) {
    const Rows *work = argument;
    const Matrix matrix = work->matrix;
    for (int i = index * TASK_ROWS; i < min((index + 1) * TASK_ROWS, work->count); i++) {
        char *panel = panel_at(matrix, work->outputs[i] / PANEL);
        const int column = work->outputs[i] % PANEL;
        const size_t at = (size_t)i * matrix.inputs;
        if (matrix.type == INT8) pack_int8((GroupPanel *)panel, column, (float *)work->rows + at, matrix.inputs);
        else if (matrix.type == INT16) pack_int16((uint32_t *)panel + column, (float *)work->rows + at, matrix.inputs);
        else pack_floats(matrix, panel, column, (char *)work->rows + at * type_size(matrix.type));
    }
}

static void unpack_task(const void *argument, int index) {
    const Rows *work = argument;
    const Matrix matrix = work->matrix;
    for (int i = index * TASK_ROWS; i < min((index + 1) * TASK_ROWS, work->count); i++) {
        const char *panel = panel_at(matrix, work->outputs[i] / PANEL);
        const int column = work->outputs[i] % PANEL;
        float *row = (float *)work->rows + (size_t)i * matrix.inputs;
        if (matrix.type == CODED) unpack_coded_row(&matrix, work->outputs[i], row);
        else if (matrix.type == INT8) unpack_int8((const GroupPanel *)panel, column, row, matrix.inputs);
        else if (matrix.type == INT16) restore_words(row, (const uint32_t *)panel + column, PANEL, matrix.inputs);
        else unpack_floats(matrix, panel, column, row);
    }
}

void pack_rows(Matrix matrix, const void *rows, const int32_t *outputs, int count) {
    const Rows work = {matrix, (void *)rows, outputs, count};
    for_each_task(ceil_div(count, TASK_ROWS), pack_task, &work);
}

void unpack_rows(Matrix matrix, float *rows, const int32_t *outputs, int count) {
    const Rows work = {matrix, rows, outputs, count};
    for_each_task(ceil_div(count, TASK_ROWS), unpack_task, &work);
}
