// Normalises and quantizes the rows that a matmul reads.
#include "kernels.h"

enum { TASK_ROWS = 4 };

typedef struct {
    const Inputs *inputs;
    char *out;
    int task_rows;
} Work;

static bool is_plain(Matrix matrix) { return !is_rounded(matrix.type) && matrix.type != CODED; }

static void run_task(const void *argument, int index) {
    const Work *work = argument;
    const Inputs *in = work->inputs;
    const int width = in->matrix.inputs;
    for (int row = index * work->task_rows; row < min((index + 1) * work->task_rows, in->rows); row++) {
        const float *x = in->x + (size_t)row * width;
        void *out = work->out + row * input_bytes(in->matrix);
        if (is_plain(in->matrix)) {
            rms_norm(out, x, in->norm, in->eps, width);
            continue;
        }
        float normed[in->norm ? width : 1];
        if (in->norm) rms_norm(normed, x, in->norm, in->eps, width);
        if (in->matrix.type == CODED) code_inputs(out, in->norm ? normed : x, &in->matrix);
        else if (in->matrix.type == INT16) round_to_words(out, in->norm ? normed : x, width, LARGEST_INPUT);
        else quantize_inputs(out, in->norm ? normed : x, width);
    }
}

const void *prepare_inputs(const Inputs *in) {
    if (!in->norm && is_plain(in->matrix)) return in->x;
    char *out = scratch(in->rows * input_bytes(in->matrix));
    const int task_rows = rows_per_task(in->rows, TASK_ROWS);
    if (out) for_each_task(ceil_div(in->rows, task_rows), run_task, &(Work){in, out, task_rows});
    return out;
}
