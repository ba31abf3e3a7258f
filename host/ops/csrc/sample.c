// Logprobs and token choice, one row of logits to a task. Nothing sorts the vocabulary.
#include <math.h>

#include "kernels.h"
#include "simd.h"

// Sums take a stretch at a time in floats, and the stretches in doubles.
enum { STRETCH = 256, DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

typedef struct {
    const float *logits;
    float *out;
    int vocab;
    const Sampling *settings;
    int32_t *tokens;
} Work;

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
    for (int i = 0; i < vocab; i += LANES) {
        const vec odds = exp_negative((load_some(logits + i, vocab - i, top) - top) * scale);
        store_some(weights + i, choose(odds >= least, odds, splat(0)), vocab - i);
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

// Zeroes all but the likeliest tokens that add up to `need`, in weight or in number. Ties all stay.
// A token's gap to the top is not negative, so its bits order it: select on them digit by digit.
static void keep_best(float *weights, const float *logits, int vocab, float top, double need, bool by_weight) {
    uint32_t widest = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double found[DIGITS] = {0};
        for (int i = 0; i < vocab; i++) {
            const union { float value; uint32_t bits; } gap = {fabsf(top - logits[i])};
            const uint32_t digit = (gap.bits >> shift) - (widest << DIGIT_BITS);
            if (digit < DIGITS) found[digit] += by_weight ? weights[i] : 1;
        }
        int digit = 0;
        while (digit < DIGITS - 1 && (found[digit] == 0 || found[digit] < need)) need -= found[digit++];
        widest = widest << DIGIT_BITS | digit;
    }
    for (int i = 0; i < vocab; i += LANES) {
        const uvec gaps = (uvec)magnitude(top - load_some(logits + i, vocab - i, top));
        const vec kept = choose(gaps <= widest, load_some(weights + i, vocab - i, 0), splat(0));
        store_some(weights + i, kept, vocab - i);
    }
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

static int choose_token(const float *logits, float *weights, int vocab, Sampling s) {
    const float top = largest(logits, vocab);
    if (s.temperature == 0) {
        int token = 0;
        while (token < vocab - 1 && logits[token] != top) token++;
        return token;
    }
    weigh(weights, logits, vocab, top, 1 / s.temperature, s.min_p);
    if (s.top_k > 0 && s.top_k < vocab) keep_best(weights, logits, vocab, top, s.top_k, false);
    if (s.top_p < 1) keep_best(weights, logits, vocab, top, s.top_p * sum(weights, vocab), true);
    return pick(weights, vocab, s.draw);
}

static void sample_task(const void *argument, int row) {
    const Work *work = argument;
    const size_t at = (size_t)row * work->vocab;
    work->tokens[row] = choose_token(work->logits + at, work->out + at, work->vocab, work->settings[row]);
}

void log_softmax(float *out, const float *logits, int rows, int vocab) {
    for_each_task(rows, log_softmax_task, &(Work){logits, out, vocab, NULL, NULL});
}

void sample(int32_t *tokens, const float *logits, const Sampling *settings, float *scratch, int rows,
            int vocab) {
    for_each_task(rows, sample_task, &(Work){logits, scratch, vocab, settings, tokens});
}
