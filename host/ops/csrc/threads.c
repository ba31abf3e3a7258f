// Shares tasks among threads. Each walks its own run of neighbouring tasks, which keeps its reads
// in one stream, and then takes over what others have left: cores are shared with the API process.
#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    _Alignas(64) atomic_int next;
    int end;
} Run;

int thread_count(void) { return min(omp_get_max_threads(), MAX_THREADS); }

void for_each_task(int count, void (*task)(const void *work, int index), const void *work) {
    const int threads = thread_count();
    if (count <= 1 || threads == 1) {
        for (int index = 0; index < count; index++) task(work, index);
        return;
    }
    Run runs[threads];
    for (int i = 0; i < threads; i++) {
        atomic_init(&runs[i].next, (int64_t)count * i / threads);
        runs[i].end = (int64_t)count * (i + 1) / threads;
    }
#pragma omp parallel num_threads(threads)
    for (int i = 0; i < threads; i++) {
        Run *run = &runs[(omp_get_thread_num() + i) % threads];
        while (atomic_load_explicit(&run->next, memory_order_relaxed) < run->end) {
            const int index = atomic_fetch_add_explicit(&run->next, 1, memory_order_relaxed);
            if (index < run->end) task(work, index);
        }
    }
}

// Kept from call to call: fresh memory would cost a page fault every few rows.
void *scratch(size_t bytes) {
    static _Thread_local void *memory;
    static _Thread_local size_t size;
    if (bytes > size) {
        free(memory);
        memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
        size = memory ? bytes : 0;
    }
    return memory;
}
