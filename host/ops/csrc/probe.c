// Loops that do nothing but read, or nothing but multiply, to find what the machine can do.
#include "bytes.h"
#include "kernels.h"

enum { STREAMS = 4, CHAINS = ACCUMULATORS };

typedef struct {
    const char *memory;
    size_t each;  // Bytes for a thread.
} Reading;

static volatile float sink;

static void read_task(const void *argument, int index) {
    const Reading *work = argument;
    const char *own = work->memory + index * work->each;
    const size_t stream = work->each / STREAMS;
    uvec seen = {0};
    for (size_t at = 0; at + sizeof(vec) <= stream; at += sizeof(vec))
        UNROLL for (int s = 0; s < STREAMS; s++) seen ^= (uvec)load(own + s * stream + at);
    sink = lane_sum((vec)seen);
}

double probe_reads(const void *memory, size_t bytes) {
    for_each_task(thread_count(), read_task, &(Reading){memory, bytes / thread_count()});
    return bytes;
}

INLINE void multiply(int steps, bool whole) {
    vec sums[CHAINS], a = splat(0.5f), b = a;
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (int step = 0; step < steps; step++)
        UNROLL for (int i = 0; i < CHAINS; i++) {
            HIDE(a);
            sums[i] = whole ? (vec)add_products((uvec)sums[i], (uvec)a, (uvec)b) : fused(a, b, sums[i]);
        }
    UNROLL for (int i = 0; i < CHAINS; i++) sink = lane_sum(sums[i]);
}

static void float_task(const void *steps, int index) { multiply(*(const int *)steps, false); }
static void int8_task(const void *steps, int index) { multiply(*(const int *)steps, true); }

double probe_products(int steps, bool int8) {
    for_each_task(thread_count(), int8 ? int8_task : float_task, &steps);
    return 2.0 * thread_count() * steps * CHAINS * LANES * (int8 ? 4 : 1);
}
