// Hyper-connections: a layer reads a blend of several residual streams, and adds to each of them.
// A task is one row.
#include <math.h>

#include "activate.h"

static const float SMALLEST_MATCH = 1e-6f;

typedef struct {
    Streams streams;
    float *out;
    const float *x;
    Slice gates;
} Work;

static size_t stream_at(Streams s, int row, int stream) { return ((size_t)row * s.count + stream) * s.width; }

static void blend_row(const void *argument, int row) {
    const Work w = *(const Work *)argument;
    const Streams s = w.streams;
    for (int i = 0; i < s.width; i += LANES) {
        vec sum = {0};
        for (int stream = 0; stream < s.count; stream++) {
            const size_t at = stream_at(s, row, stream) + i;
            sum += times_sigmoid(load_some(s.data + at, s.width - i, 0), load_some(w.x + at, s.width - i, 0));
        }
        store_some(w.out + (size_t)row * s.width + i, sum / (float)s.count, s.width - i);
    }
}

static void add_row(const void *argument, int row) {
    const Work *w = argument;
    const Streams s = w->streams;
    for (int stream = 0; stream < s.count; stream++) {
        const float weight = 2 * sigmoid(row_of(w->gates, row)[stream] / s.count);
        const float *update = w->x + (size_t)row * s.width;
        float *to = s.data + stream_at(s, row, stream);
        for (int i = 0; i < s.width; i++) to[i] += weight * update[i];
    }
}

static void match_row(const void *argument, int row) {
    const Work *w = argument;
    const Streams s = w->streams;
    for (int stream = 0; stream < s.count; stream++) {
        const size_t at = stream_at(s, row, stream);
        const float match = dot(s.data + at, w->x + at, s.width) / sqrtf(s.width);
        const int sign = (match > 0) - (match < 0);
        w->out[(size_t)row * s.count + stream] = sigmoid(sign * sqrtf(fmaxf(fabsf(match), SMALLEST_MATCH)));
    }
}

void blend_streams(float *out, Streams s, const float *gates) { for_each_task(s.rows, blend_row, &(Work){s, out, gates}); }

void add_to_streams(Streams s, const float *update, Slice gates) {
    for_each_task(s.rows, add_row, &(Work){s, NULL, update, gates});
}

void match_streams(float *out, Streams s, const float *keys) { for_each_task(s.rows, match_row, &(Work){s, out, keys}); }
