// RMSNorm and LayerNorm.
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

static void layer_norm(const LayerNorm *n, float *out, const float *x) {
    const int width = n->width;
    vec sums = {0};
    for (int i = 0; i < width; i += LANES) sums += load_some(x + i, width - i, 0);
    const float mean = lane_sum(sums) / width;
    for (int i = 0; i < width; i++) out[i] = x[i] - mean;
    const float inverse = inverse_rms(out, n->eps, width);
    for (int i = 0; i < width; i++) out[i] = out[i] * inverse * n->weight[i] + n->bias[i];
}

static void layer_norm_task(const void *argument, int index) {
    const LayerNorm *n = argument;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, n->rows); row++)
        layer_norm(n, n->out + (size_t)row * n->width, n->x + (size_t)row * n->width);
}

void layer_norm_rows(const LayerNorm *n) { for_each_task(ceil_div(n->rows, TASK_ROWS), layer_norm_task, n); }
