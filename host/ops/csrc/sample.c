// Logprobs and token choice, one row of logits to a task. Nothing sorts the vocabulary.
#include <float.h>
#include <math.h>

#include "kernels.h"

enum { STRETCH = 512 };  // Sums take a stretch at a time in floats, and the stretches in doubles.
enum { IN_STEP = 4 };    // Vectors whose exponentials are taken together.
enum { NARROWING = 32 };  // A search copies its candidates out once they are this much fewer.
static const float WIDEST_GAP = 50;  // Further below the top, a token's odds are exactly 0.

typedef struct {
    const float *logits;
    float *out;
    int vocab;
    const Sampling *settings;
    int32_t *tokens;
} Work;

typedef struct {
    const float *logits, *weights;
    int count;
} Tokens;

typedef struct {
    int count;
    double weight;
} Tally;

static float stretch_sum(const float *x, int first, int count) {
    vec sum = {0};
    for (int i = first; i < min(first + STRETCH, count); i += LANES) sum += load_some(x + i, count - i, 0);
    return lane_sum(sum);
}

static double sum(const float *x, int count) {
    double total = 0;
    for (int i = 0; i < count; i += STRETCH) total += stretch_sum(x, i, count);
    return total;
}

// Each token's odds against the likeliest, or zero if they are below `least`.
static void weigh(float *weights, const float *logits, int vocab, float top, float scale, float least) {
    int i = 0;
    for (; i + IN_STEP * LANES <= vocab; i += IN_STEP * LANES) {
        vec odds[IN_STEP];
        UNROLL for (int v = 0; v < IN_STEP; v++) odds[v] = (load(logits + i + v * LANES) - top) * scale;
        exps_negative(odds, IN_STEP);
        UNROLL for (int v = 0; v < IN_STEP; v++) store(weights + i + v * LANES, only(odds[v] >= least, odds[v]));
    }
    for (; i < vocab; i += LANES) {
        const vec odds = exp_negative((load_some(logits + i, vocab - i, top) - top) * scale);
        store_some(weights + i, only(odds >= least, odds), vocab - i);
    }
}

static void log_softmax_task(const void *argument, int row) {
    const Work *work = argument;
    const float *logits = work->logits + (size_t)row * work->vocab, top = largest(logits, work->vocab);
    float *out = work->out + (size_t)row * work->vocab;
    weigh(out, logits, work->vocab, top, 1, 0);
    const float log_total = log(sum(out, work->vocab));
    for (int i = 0; i < work->vocab; i++) out[i] = logits[i] - top - log_total;
}

// A mask of the tokens from `i` on whose logits are at least `low`.
INLINE ivec at_least(Tokens t, int i, float low) { return load_some(t.logits + i, t.count - i, NAN) >= low; }

static Tally tally(Tokens t, float low) {
    Tally total = {0};
    ivec counts = {0};
    for (int first = 0; first < t.count; first += STRETCH) {
        vec weights = {0};
        for (int i = first; i < min(first + STRETCH, t.count); i += LANES) {
            const ivec passes = at_least(t, i, low);
            counts -= passes;
            weights += only(passes, load_some(t.weights + i, t.count - i, 0));
        }
        total.weight += lane_sum(weights);
    }
    for (int lane = 0; lane < LANES; lane++) total.count += counts[lane];
    return total;
}

// Copies the tokens from `low` up to just below `high`. `logits` and `weights` may be their own.
static Tokens between(Tokens t, float low, float high, float *logits, float *weights) {
    int count = 0;
    for (int i = 0; i < t.count; i += LANES)
        for (uint32_t set = bits_of(at_least(t, i, low) & ~at_least(t, i, high)); set; set &= set - 1) {
            logits[count] = t.logits[i + __builtin_ctz(set)];
            weights[count++] = t.weights[i + __builtin_ctz(set)];
        }
    return (Tokens){logits, weights, count};
}

// Raises `low` by bisection, until the tokens at or above it are the fewest that number `amount`,
// or hold that share of their weight. Ties all stay.
static float raise_edge(Tokens t, float low, float top, float amount, bool by_weight, float *spare) {
    float high = nextafterf(top, INFINITY), *spare_weights = spare + t.count / NARROWING;
    Tally from_low = tally(t, low), from_high = {0};
    double need = by_weight ? amount * from_low.weight : amount;
    for (int inside; (inside = from_low.count - from_high.count) > 1;) {
        if (inside <= t.count / NARROWING) {
            t = between(t, low, high, spare, spare_weights);
            need -= by_weight ? from_high.weight : from_high.count;
            from_low.count = inside;
            from_high = (Tally){0};
        }
        const float middle = low / 2 + high / 2;
        if (!(low < middle && middle < high)) break;
        const Tally found = tally(t, middle);
        if ((by_weight ? found.weight : found.count) >= need) low = middle, from_low = found;
        else high = middle, from_high = found;
    }
    return low;
}

// The first token at which the running sum of weights passes `draw` of their total.
static int pick(const float *weights, int vocab, float draw) {
    const double target = draw * sum(weights, vocab);
    double seen = 0;
    int first = 0;
    for (; first + STRETCH < vocab; first += STRETCH) {
        const double after = seen + stretch_sum(weights, first, vocab);
        if (after > target) break;
        seen = after;
    }
    int token = first;
    for (int i = first; i < min(first + STRETCH, vocab) && seen <= target; i++)
        if (weights[i] > 0) {
            seen += weights[i];
            token = i;
        }
    return token;
}

static int first_at_least(Tokens t, float low) {
    for (int i = 0; i < t.count; i += LANES) {
        const uint32_t set = bits_of(at_least(t, i, low));
        if (set) return i + __builtin_ctz(set);
    }
    return 0;
}

// -1 if out of memory.
static int choose_token(const float *logits, int vocab, Sampling s) {
    const float top = largest(logits, vocab);
    if (s.temperature == 0 || !isfinite(top)) return first_at_least((Tokens){logits, NULL, vocab}, top);
    float *weights = scratch(sizeof(float) * ((size_t)vocab + vocab / NARROWING * 2));
    if (!weights) return -1;
    weigh(weights, logits, vocab, top, 1 / s.temperature, s.min_p);

    const Tokens all = {logits, weights, vocab};
    const float lowest = fmaxf(top - WIDEST_GAP * s.temperature, -FLT_MAX);
    float edge = lowest;
    if (s.top_k > 0 && s.top_k < vocab) edge = raise_edge(all, edge, top, s.top_k, false, weights + vocab);
    if (s.top_p < 1) edge = raise_edge(all, edge, top, s.top_p, true, weights + vocab);
    for (int i = 0; edge > lowest && i < vocab; i += LANES)
        store_some(weights + i, only(at_least(all, i, edge), load_some(weights + i, vocab - i, 0)), vocab - i);
    return pick(weights, vocab, s.draw);
}

static void sample_task(const void *argument, int row) {
    const Work *work = argument;
    work->tokens[row] = choose_token(work->logits + (size_t)row * work->vocab, work->vocab, work->settings[row]);
}

void log_softmax(float *out, const float *logits, int rows, int vocab) {
    for_each_task(rows, log_softmax_task, &(Work){logits, out, vocab, NULL, NULL});
}

void sample(int32_t *tokens, const float *logits, const Sampling *settings, int rows, int vocab) {
    for_each_task(rows, sample_task, &(Work){logits, NULL, vocab, settings, tokens});
}
