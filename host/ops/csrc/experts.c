// A mixture of experts.
//
// A choice is one row's use of one expert. Choices are sorted by expert, so that each expert's
// weights are read once for the whole batch, and all experts' matmuls are one set of tasks. A row
// then adds up its results in the order of its own choices.
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

enum { TASK_ROWS = 16 };

typedef struct {
    Routes routes;
    Slice logits;
    bool renormalize;
} Router;

typedef struct {
    Routes routes;
    const float *x;  // [rows][width], as is `out`.
    float *out;
    size_t width;
    const int *places;  // Of each choice among the sorted ones.
    float *sorted;      // [choices][width]: their inputs, and later their results.
} Work;

// Of equal logits, the lowest expert wins.
static void route_row(const Router *router, int row) {
    const int top_k = router->routes.top_k, experts = router->routes.experts;
    const float *logits = row_of(router->logits, row);
    int32_t *ids = router->routes.ids + (size_t)row * top_k;
    float *weights = router->routes.weights + (size_t)row * top_k;
    for (int expert = 0; expert < experts; expert++) {
        int at = min(expert, top_k);
        for (; at > 0 && logits[expert] > logits[ids[at - 1]]; at--)
            if (at < top_k) ids[at] = ids[at - 1];
        if (at < top_k) ids[at] = expert;
    }
    const float top = logits[ids[0]];
    float total = 0;
    for (int i = 0; i < top_k; i++) total += weights[i] = expf(logits[ids[i]] - top);
    if (!router->renormalize) {
        vec totals = {0};
        for (int i = 0; i < experts; i += LANES)
            totals += exp_negative(load_some(logits + i, experts - i, -INFINITY) - top);
        total = lane_sum(totals);
    }
    for (int i = 0; i < top_k; i++) weights[i] /= total;
}

static void route_task(const void *argument, int index) {
    const Router *router = argument;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, router->routes.rows); row++)
        route_row(router, row);
}

void route(Routes routes, Slice logits, bool renormalize) {
    for_each_task(ceil_div(routes.rows, TASK_ROWS), route_task, &(Router){routes, logits, renormalize});
}

static void spread_task(const void *argument, int index) {
    const Work *work = argument;
    const Routes routes = work->routes;
    const size_t width = work->width;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, routes.rows); row++)
        for (int choice = row * routes.top_k; choice < (row + 1) * routes.top_k; choice++)
            memcpy(work->sorted + work->places[choice] * width, work->x + row * width, width * sizeof(float));
}

static void collect_task(const void *argument, int index) {
    const Work *work = argument;
    const Routes routes = work->routes;
    const size_t width = work->width;
    for (int row = index * TASK_ROWS; row < min((index + 1) * TASK_ROWS, routes.rows); row++) {
        float *out = memset(work->out + row * width, 0, width * sizeof(float));
        for (int choice = row * routes.top_k; choice < (row + 1) * routes.top_k; choice++) {
            const float *result = work->sorted + work->places[choice] * width, weight = routes.weights[choice];
            for (size_t i = 0; i < width; i++) out[i] += weight * result[i];
        }
    }
}

// Multiplies each expert's rows of `x` by its own matrix. Its rows end where `ends` says.
static bool multiply(float *out, int width, const float *x, Matrix matrix, Ending ending, const int *ends,
                     int experts) {
    const char *inputs = prepare_inputs(&(Inputs){.matrix = matrix, .x = x, .rows = ends[experts - 1]});
    if (!inputs) return false;
    Linear linears[experts];
    int count = 0;
    for (int expert = 0, first = 0; expert < experts; first = ends[expert++]) {
        if (ends[expert] > first)
            linears[count++] = (Linear){matrix, inputs + first * input_bytes(matrix), NULL,
                                        {out + (size_t)first * width, width}, ends[expert] - first, width, ending};
        matrix.data = panel_at(matrix, matrix.panels);
    }
    linear(linears, count);
    return true;
}

// `ends` has room for one more than the experts.
static void sort_choices(Routes routes, int *places, int *ends) {
    const int choices = routes.rows * routes.top_k;
    memset(ends, 0, (routes.experts + 1) * sizeof(int));  // First each one's beginning, which its choices move on.
    for (int choice = 0; choice < choices; choice++) ends[routes.ids[choice] + 1]++;
    for (int expert = 0; expert < routes.experts; expert++) ends[expert + 1] += ends[expert];
    for (int choice = 0; choice < choices; choice++) places[choice] = ends[routes.ids[choice]]++;
}

bool multiply_routed(Slice out, int width, const float *x, Matrix matrix, Routes routes) {
    const int choices = routes.rows * routes.top_k;
    float *sorted = malloc(choices * (sizeof(float) * ((size_t)matrix.inputs + width) + sizeof(int)));
    if (!sorted) return false;
    float *results = sorted + (size_t)choices * matrix.inputs;
    int *places = (int *)(results + (size_t)choices * width), ends[routes.experts + 1];
    sort_choices(routes, places, ends);

    for_each_task(ceil_div(routes.rows, TASK_ROWS), spread_task, &(Work){routes, x, NULL, matrix.inputs, places, sorted});
    const bool done = multiply(results, width, sorted, matrix, STORE, ends, routes.experts);
    for (int choice = 0; done && choice < choices; choice++)
        memcpy(row_of(out, choice), results + (size_t)places[choice] * width, width * sizeof(float));
    free(sorted);
    return done;
}

bool run_experts(const Experts *e) {
    const Routes routes = e->routes;
    const int choices = routes.rows * routes.top_k, width = e->gate_up.inputs, inner = e->down.inputs;
    float *sorted = malloc(choices * (sizeof(float) * ((size_t)width + inner) + sizeof(int)));
    if (!sorted) return false;
    float *gated = sorted + (size_t)choices * width;
    int *places = (int *)(gated + (size_t)choices * inner), ends[routes.experts + 1];
    sort_choices(routes, places, ends);

    const Work work = {routes, e->x, e->out, width, places, sorted};
    for_each_task(ceil_div(routes.rows, TASK_ROWS), spread_task, &work);
    const bool done = multiply(gated, inner, sorted, e->gate_up, e->up.data ? STORE : e->gate, ends, routes.experts) &&
                      (!e->up.data || multiply(gated, inner, sorted, e->up, e->gate, ends, routes.experts)) &&
                      multiply(sorted, width, gated, e->down, STORE, ends, routes.experts);
    if (done) for_each_task(ceil_div(routes.rows, TASK_ROWS), collect_task, &work);
    free(sorted);
    return done;
}
