// Loops that do nothing but read, or nothing but multiply, to find what the machine can do.
#include "bytes.h"
#include "kernels.h"

enum { STREAMS = 4, CHAINS = ACCUMULATORS };

typedef struct {
    const char *memory;
    size_t each;  // Bytes for a thread.
} Reading;

static void read_task(const void *argument, int index) {
    const Reading *work = argument;
    const char *own = work->memory + index * work->each;
    const size_t stream = work->each / STREAMS;
    uvec seen = {0};
    for (size_t at = 0; at + sizeof(vec) <= stream; at += sizeof(vec))
        UNROLL for (int s = 0; s < STREAMS; s++) seen ^= (uvec)load(own + s * stream + at);
    HIDE(seen);
}

double probe_reads(const void *memory, size_t bytes) {
    for_each_task(thread_count(), read_task, &(Reading){memory, bytes / thread_count()});
    return bytes;
}

static void float_task(const void *steps, int index) {
    vec sums[CHAINS] = {0}, a = splat(0.5f);
    for (int left = *(const int *)steps; left; left--)
        UNROLL for (int i = 0; i < CHAINS; i++) {
            HIDE(a);
            sums[i] = fused(a, a, sums[i]);
        }
    UNROLL for (int i = 0; i < CHAINS; i++) HIDE(sums[i]);
}

static void int8_task(const void *steps, int index) {
    uvec sums[CHAINS] = {0}, a = {0};
    for (int left = *(const int *)steps; left; left--)
        UNROLL for (int i = 0; i < CHAINS; i++) {
            HIDE(a);
            sums[i] = add_products(sums[i], a, a);
        }
    UNROLL for (int i = 0; i < CHAINS; i++) HIDE(sums[i]);
}

double probe_products(int steps, bool int8) {
    for_each_task(thread_count(), int8 ? int8_task : float_task, &steps);
    return 2.0 * thread_count() * steps * CHAINS * LANES * (int8 ? 4 : 1);
}
