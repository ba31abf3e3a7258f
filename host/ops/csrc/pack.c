// Moves rows of a weight matrix into and out of the packed layout of kernels.h.
#include "tile.h"

enum { TASK_ROWS = 64 };

typedef struct {
    Matrix matrix;
    void *rows;
    const int32_t *outputs;
    int count;
} Rows;

static char *panel_of(Matrix matrix, int output) {
    const size_t panel_bytes = (size_t)matrix.inputs * PANEL * type_size(matrix.type);
    return (char *)matrix.data + output / PANEL * panel_bytes;
}

INLINE void scatter(char *to, const char *from, int count, int size) {
    for (int k = 0; k < count; k++) memcpy(to + k * PANEL * size, from + k * size, size);
}

static void pack_task(const void *argument, int index) {
    const Rows *work = argument;
    const Matrix matrix = work->matrix;
    const int size = type_size(matrix.type);
    for (int i = index * TASK_ROWS; i < min((index + 1) * TASK_ROWS, work->count); i++) {
        const int slot = slot_of(work->outputs[i] % PANEL, matrix.type);
        char *to = panel_of(matrix, work->outputs[i]) + slot * size;
        const char *from = (char *)work->rows + (size_t)i * matrix.inputs * size;
        if (size == 2) scatter(to, from, matrix.inputs, 2);
        else scatter(to, from, matrix.inputs, 4);
    }
}

static void unpack_task(const void *argument, int index) {
    const Rows *work = argument;
    const Matrix matrix = work->matrix;
    for (int i = index * TASK_ROWS; i < min((index + 1) * TASK_ROWS, work->count); i++) {
        const int slot = work->outputs[i] % PANEL, step = PANEL * type_size(matrix.type);
        const char *from = panel_of(matrix, work->outputs[i]);
        float *to = (float *)work->rows + (size_t)i * matrix.inputs;
        for (int k = 0; k < matrix.inputs; k++)
            to[k] = load_panel(from + k * step, slot / LANES, matrix.type)[slot % LANES];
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
