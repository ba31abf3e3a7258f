// RMS normalisation.
#include <math.h>

#include "kernels.h"

enum { TASK_ROWS = 16 };

static float inverse_rms(const float *x, float eps, int width) { return 1 / sqrtf(dot(x, x, width) / width + eps); }

void rms_norm(float *out, const float *x, const float *weight, float eps, int width) {
    const float inverse = inverse_rms(x, eps, width);
    for (int i = 0; i < width; i++) out[i] = x[i] * inverse * weight[i];
}

static void add_norm(const Norm *n, float *out, const float *x, const float *weight) {
    const float inverse = inverse_rms(x, n->eps, n->width), scale = n->scale ? *n->scale : 1;
    for (int i = 0; i < n->width; i++) out[i] = (out[i] + x[i] * inverse * weight[i]) * scale;
}

static void norm_task(const void *argument, int index) {
    const Norm *n = argument;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, n->rows); row++) {
        const size_t at = (size_t)row * n->width;
        const float *weight = n->weight + row % n->weights * n->width;
        if (n->add) add_norm(n, n->out + at, n->x + at, weight);
        else rms_norm(n->out + at, n->x + at, weight, n->eps, n->width);
    }
}

void rms_norm_rows(const Norm *n) { for_each_task(ceil_div(n->rows, TASK_ROWS), norm_task, n); }
