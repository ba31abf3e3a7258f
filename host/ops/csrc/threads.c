// Shares tasks among a team of OpenMP threads. Each walks its own run of neighbouring tasks, which
// keeps its reads in one stream, and then takes over what others have left.
//
// The leader waits for tasks, not for threads. Cores are shared with the API process, so a helper
// may be off its core, and the work then goes on without it.
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

enum { SPINS_BEFORE_YIELD = 2000 };

// The next task in the low half and the end in the high half, so that both change at once.
typedef struct {
    _Alignas(64) _Atomic uint64_t tasks;
} Run;

// `task` and `work` may be read by whoever has claimed a task and not yet counted it as done.
typedef struct {
    Run *runs;
    int threads;
    atomic_bool over;
    _Alignas(64) void (*task)(const void *work, int index);
    const void *work;
    atomic_int unfinished;
} Team;

typedef struct {
    int count;
    void (*task)(const void *work, int index);
    const void *work;
} Job;

static _Thread_local Team *led;
static atomic_ulong jobs;
static atomic_int recent_tasks[RECENT_JOBS];

unsigned long jobs_done(void) { return jobs; }

int tasks_of(unsigned long job) { return recent_tasks[job % RECENT_JOBS]; }

int thread_count(void) { return min(omp_get_max_threads(), MAX_THREADS); }

int rows_per_task(int rows, int most) { return max(min(rows / thread_count(), most), 1); }

static bool any_left(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

// The thread that it waits for may need this very core.
static void wait_a_little(int *spins) {
    if (*spins == SPINS_BEFORE_YIELD) sched_yield();
    else ++*spins, relax();
}

static void take_tasks(Team *team, int own) {
    int done = 0;
    for (int i = 0; i < team->threads; i++) {
        Run *run = &team->runs[(own + i) % team->threads];
        for (uint64_t tasks = run->tasks; any_left(tasks); tasks = run->tasks)
            if (atomic_compare_exchange_weak(&run->tasks, &tasks, tasks + 1)) {
                team->task(team->work, (uint32_t)tasks);
                done++;
            }
    }
    team->unfinished -= done;
}

static void help(Team *team, int own) {
    for (int spins = 0; !team->over; wait_a_little(&spins))
        if (any_left(team->runs[own].tasks)) {
            take_tasks(team, own);
            spins = 0;
        }
}

void with_team(void (*lead)(void *argument), void *argument) {
    const int threads = thread_count();
    if (led || threads == 1) return lead(argument);
    Run runs[threads];
    memset(runs, 0, sizeof runs);
    Team team = {runs, threads};
#pragma omp parallel num_threads(threads)
    if (omp_get_thread_num()) help(&team, omp_get_thread_num());
    else {
        led = &team;
        lead(argument);
        led = NULL;
        team.over = true;
    }
}

static void share_out(void *argument) {
    const Job *job = argument;
    Team *team = led;
    team->task = job->task;
    team->work = job->work;
    atomic_store_explicit(&team->unfinished, job->count, memory_order_relaxed);
    for (uint64_t i = 0, count = job->count; i < (uint64_t)team->threads; i++) {
        const uint64_t first = count * i / team->threads, end = count * (i + 1) / team->threads;
        atomic_store_explicit(&team->runs[i].tasks, end << 32 | first, memory_order_release);
    }
    take_tasks(team, 0);
    for (int spins = 0; team->unfinished;) wait_a_little(&spins);
}

void for_each_task(int count, void (*task)(const void *work, int index), const void *work) {
    if (count > 1 && thread_count() > 1) with_team(share_out, &(Job){count, task, work});
    else
        for (int index = 0; index < count; index++) task(work, index);
    const unsigned long job = atomic_fetch_add_explicit(&jobs, 1, memory_order_relaxed);
    atomic_store_explicit(&recent_tasks[job % RECENT_JOBS], count, memory_order_relaxed);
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
