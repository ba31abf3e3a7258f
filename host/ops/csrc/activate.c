// Applies an activation to every element. A task is a piece of one long row, or several short rows.
#include "activate.h"

enum { TASK_FLOATS = 8192 };

static int pieces_of(const Activate *a) { return ceil_div(a->width, TASK_FLOATS); }
static int task_rows(const Activate *a) { return ceil_div(TASK_FLOATS, a->width); }

static void run_task(const void *argument, int index) {
    const Activate a = *(const Activate *)argument;
    const int first = index / pieces_of(&a) * task_rows(&a);
    const int begin = index % pieces_of(&a) * TASK_FLOATS, end = min(begin + TASK_FLOATS, a.width);
    for (int row = first; row < min(first + task_rows(&a), a.rows); row++)
        for (int i = begin; i < end; i += LANES) {
            vec v = activate(load_some(row_of(a.x, row) + i, end - i, 0) * a.scale, a.activation);
            if (a.times.data) v *= load_some(row_of(a.times, row) + i, end - i, 0);
            store_some(a.out + (size_t)row * a.width + i, v, end - i);
        }
}

void activate_rows(const Activate *a) { for_each_task(ceil_div(a->rows, task_rows(a)) * pieces_of(a), run_task, a); }
