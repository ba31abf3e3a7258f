// A short causal convolution along each channel, and perhaps SiLU.
//
// A task is a band of channels of one chunk. Inputs from before the chunk come from the state's
// tail, oldest first, and the task then moves the chunk's last inputs into it. A checkpoint gets the
// inputs up to its row.
#include "activate.h"

enum { BAND = 1024 };

// The input at `row` of the chunk, which is negative for those in the tail.
static float *input_at(const Convolution *c, const Chunk *chunk, int row) {
    if (row >= 0) return row_of(c->x, chunk->first_row + row);
    return state_of(c->state, chunk) + (size_t)((c->taps - 1) * c->dilation + row) * c->channels;
}

// Writes channels `begin` to `end` - 1 of the state that follows the chunk's first `rows` rows.
static void store_tail(const Convolution *c, const Chunk *chunk, int rows, float *state, int begin, int end) {
    const int tail = (c->taps - 1) * c->dilation;
    for (int i = 0; i < tail; i++)
        memmove(state + (size_t)i * c->channels + begin, input_at(c, chunk, rows - tail + i) + begin,
                (end - begin) * sizeof(float));
}

static void run_task(const void *argument, int index) {
    const Convolution *c = argument;
    const int taps = c->taps, channels = c->channels, bands = ceil_div(channels, BAND);
    const Chunk *chunk = &c->state.chunks[index / bands];
    const int begin = index % bands * BAND, end = min(begin + BAND, channels);
    const int tail = (taps - 1) * c->dilation;
    const size_t bytes = (end - begin) * sizeof(float);
    const float *weight = c->weight;

    if (chunk->start == 0)
        for (int row = -tail; row < 0; row++) memset(input_at(c, chunk, row) + begin, 0, bytes);
    for (int row = 0; row < chunk->rows; row++) {
        const float *inputs[taps];
        for (int tap = 0; tap < taps; tap++) inputs[tap] = input_at(c, chunk, row - tail + tap * c->dilation);
        float *out = c->out + (size_t)(chunk->first_row + row) * channels;
        for (int i = begin; i < end; i += LANES) {
            vec sum = {0};
            for (int tap = 0; tap < taps; tap++)
                sum = fused(load_some(inputs[tap] + i, end - i, 0),
                            load_some(weight + (size_t)tap * channels + i, end - i, 0), sum);
            store_some(out + i, c->silu ? activate(sum, SILU) : sum, end - i);
        }
        float *checkpoint = checkpoint_after(c->state, chunk->first_row + row);
        if (checkpoint) store_tail(c, chunk, row + 1, checkpoint, begin, end);
    }
    store_tail(c, chunk, chunk->rows, state_of(c->state, chunk), begin, end);
}

void convolve(const Convolution *c) { for_each_task(c->state.num_chunks * ceil_div(c->channels, BAND), run_task, c); }
