// RMS normalisation.
#include <math.h>

#include "kernels.h"
#include "simd.h"

enum { TASK_ROWS = 16 };

typedef struct {
    float *out;
    const float *x, *weight;
    float eps;
    int weights, width, rows;
} Norm;

void rms_norm(float *out, const float *x, const float *weight, float eps, int width) {
    const float scale = 1 / sqrtf(dot(x, x, width) / width + eps);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

static void norm_task(const void *argument, int index) {
    const Norm *n = argument;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, n->rows); row++) {
        const size_t at = (size_t)row * n->width;
        rms_norm(n->out + at, n->x + at, n->weight + row % n->weights * n->width, n->eps, n->width);
    }
}

void rms_norm_rows(float *out, const float *x, const float *weight, int weights, float eps, int width,
                   int rows) {
    const Norm work = {out, x, weight, eps, weights, width, rows};
    for_each_task(ceil_div(rows, TASK_ROWS), norm_task, &work);
}
