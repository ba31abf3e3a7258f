// Attention over the paged cache, for prefill and decode alike: causal, unless rows see `ahead`.
//
// A query is one head of one token. A task takes a run of a chunk's queries that share a KV head,
// and walks the context in spans that begin at fixed positions, with a running softmax. Positions
// that a query cannot see get a weight of exactly zero, so its neighbours do not change its bits.
#include <math.h>
#include <stdlib.h>

#include "pairs.h"

enum { SPAN_BLOCKS = 4, SPAN = SPAN_BLOCKS * BLOCK_TOKENS, TASK_QUERIES = 16 * TILE_ROWS };
enum { WIDEN_FROM_TILES = 3 };  // Fewer tiles are quicker to widen integers each for itself.
enum { ROW = MAX_HEAD_DIM + PANEL };  // Padded, or a tile's rows would share their cache sets.

enum { BLOCK_VECS = BLOCK_TOKENS / LANES };
#define FOR_BLOCK UNROLL for (int v = 0; v < BLOCK_VECS; v++)

typedef struct {
    const Chunk *chunk;
    int head;          // The KV head.
    int first, count;  // Its queries, numbered token by token within the chunk.
} Task;

typedef struct {
    const Attention *attention;
    const Task *tasks;
} Work;

typedef struct {
    _Alignas(CACHE_LINE) float q[TASK_QUERIES][ROW];
    float out[TASK_QUERIES][ROW];
    vec total[TASK_QUERIES];  // The sum of weights so far, lane by lane.
    float top[TASK_QUERIES];  // The largest score.
    float q_scale[TASK_QUERIES];  // Only in pairs.
    int position[TASK_QUERIES], last_seen[TASK_QUERIES];
    const uint32_t *visible[TASK_QUERIES];  // Only in sparse attention.
} Queries;

// One tile of queries in one span. Between them, they see the positions from `begin` to `end` - 1.
// Positions count from the span's start.
typedef struct {
    const Attention *a;
    const Block *blocks;  // The span's, then those of the next span, to prefetch.
    Queries *queries;
    int first, span, begin, end;
    float (*scores)[SPAN];
} Tile;

static int first_seen(const Attention *a, int position) { return max(position + 1 - a->window, 0); }

// Whether sparse attention hides the block that holds `at` from all of the tile's queries.
static bool is_hidden(const Tile *t, int rows, int at) {
    if (!t->a->visible) return false;
    for (int r = 0; r < rows; r++)
        if (t->queries->visible[t->first + r][(t->span + at) / BLOCK_TOKENS]) return false;
    return true;
}

// The scales of an int16 cache are for what `load_panel` gives.
static float pair_unit(const Attention *a) { return a->cache_type == INT16 ? 65536 : 1; }

// Rounds a query, and returns its scale.
static float round_query(const Attention *a, float *q) {
    const int width = value_width(a->head_dim);
    memset(q + a->head_dim, 0, (width - a->head_dim) * sizeof *q);
    vec totals = {0};
    for (int i = 0; i < width; i += LANES) totals += magnitude(load(q + i));
    return round_to_pairs(q, 0, width, totals) * pair_unit(a);
}

INLINE void score(const Tile *t, int rows, Type type, bool in_pairs) {
    const int panels = min(panels_for(rows), BLOCK_TOKENS / PANEL), size = type_size(type);
    const int width = panels * PANEL, step = BLOCK_TOKENS * size;
    for (int at = t->begin / width * width; at < t->end; at += width) {
        if (is_hidden(t, rows, at)) continue;
        const Block *block = &t->blocks[at / BLOCK_TOKENS];
        const int slot = at % BLOCK_TOKENS;
        const Operand w = {block->keys + slot * size, step, PANEL * size, block->values + slot * size, step};
        __builtin_prefetch(block->key_scales + slot);
        __builtin_prefetch(block->value_scales + slot);
        const float *q = t->queries->q[t->first];
        Sums sums;
        if (in_pairs) {
            Wholes whole;
            FOR_SUMS(rows, panels) whole[r][p][v] = (uvec){0};
            accumulate_pairs(whole, rows, panels, type, (const char *)q, ROW * sizeof *q, w, t->a->head_dim / 2);
            FOR_SUMS(rows, panels)
                sums[r][p][v] = __builtin_convertvector((ivec)whole[r][p][v], vec) * t->queries->q_scale[t->first + r];
        } else {
            FOR_SUMS(rows, panels) sums[r][p][v] = splat(0);
            accumulate(sums, rows, panels, type, q, ROW, w, t->a->head_dim);
        }
        FOR_SUMS(rows, panels) {
            const int i = p * PANEL + v * LANES;
            store(&t->scores[r][at + i], sums[r][p][v] * load(block->key_scales + slot + i));
        }
    }
}

// Turns a query's scores into weights, and rescales what it has summed so far to match. In pairs,
// it rounds the weights and returns their scale.
INLINE float weigh(const Tile *t, int r, bool in_pairs) {
    Queries *queries = t->queries;
    const int query = t->first + r, position = queries->position[query];
    const int from = t->begin / BLOCK_TOKENS * BLOCK_TOKENS, to = ceil_div(t->end, BLOCK_TOKENS) * BLOCK_TOKENS;
    float *scores = t->scores[r];
    for (int i = from; i < min(first_seen(t->a, position) - t->span, to); i++) scores[i] = -INFINITY;
    for (int i = max(queries->last_seen[query] + 1 - t->span, from); i < to; i++) scores[i] = -INFINITY;
    if (t->a->visible) {
        const uint32_t *words = queries->visible[query] + t->span / BLOCK_TOKENS;
        for (int i = from; i < to; i += LANES) {
            const ivec seen = lane_bits(words[i / BLOCK_TOKENS] >> i % BLOCK_TOKENS);
            store(scores + i, choose(seen, load(scores + i), splat(-INFINITY)));
        }
    }

    vec tops[BLOCK_VECS];
    FOR_BLOCK tops[v] = splat(-INFINITY);
    for (int i = from; i < to; i += BLOCK_TOKENS) FOR_BLOCK tops[v] = larger(load(scores + i + v * LANES), tops[v]);
    FOR_BLOCK tops[0] = larger(tops[v], tops[0]);
    const float top = lane_max(tops[0]);
    if (top > queries->top[query]) {
        const float shrink = exp_negative(splat(queries->top[query] - top))[0];
        for (int i = 0; i < value_width(t->a->head_dim); i++) queries->out[query][i] *= shrink;
        queries->total[query] *= shrink;
        queries->top[query] = top;
    }
    const vec offset = splat(queries->top[query]);
    vec total = queries->total[query], scaled_total = {0};
    for (int i = from; i < to; i += BLOCK_TOKENS) {
        const float *scales = t->blocks[i / BLOCK_TOKENS].value_scales;
        vec weights[BLOCK_VECS];
        FOR_BLOCK weights[v] = load(scores + i + v * LANES) - offset;
        exps_negative(weights, BLOCK_VECS);
        FOR_BLOCK {
            vec scaled = weights[v] * load(scales + v * LANES);
            if (in_pairs) scaled_total += scaled = larger(scaled, splat(0));  // A free slot's scale may be NaN.
            store(scores + i + v * LANES, scaled);
            total += weights[v];
        }
    }
    queries->total[query] = total;
    return in_pairs ? round_to_pairs(scores, from, to, scaled_total) * pair_unit(t->a) : 1;
}

// Each is built once, and not for every shape of tile.
static float weigh_floats(const Tile *t, int r) { return weigh(t, r, false); }
static float weigh_pairs(const Tile *t, int r) { return weigh(t, r, true); }

// Adds the weighted values to `panels` panels of the output, from `column` on.
INLINE void mix(const Tile *t, int rows, int panels, Type type, int column) {
    const int size = type_size(type), step = value_width(t->a->head_dim) * size;
    float(*out)[ROW] = t->queries->out + t->first;
    Sums sums;
    FOR_SUMS(rows, panels) sums[r][p][v] = load(&out[r][column + p * PANEL + v * LANES]);
    for (int at = t->begin, end; at < t->end; at = end) {
        end = min((at / BLOCK_TOKENS + 1) * BLOCK_TOKENS, t->end);
        if (is_hidden(t, rows, at)) continue;
        const Block *block = &t->blocks[at / BLOCK_TOKENS];
        const Operand w = {block->values + at % BLOCK_TOKENS * step + column * size, step, PANEL * size,
                           block[SPAN_BLOCKS].keys + column * size, step};
        accumulate(sums, rows, panels, type, &t->scores[0][at], SPAN, w, end - at);
    }
    FOR_SUMS(rows, panels) store(&out[r][column + p * PANEL + v * LANES], sums[r][p][v]);
}

// `mix`, for rounded weights. It takes whole blocks.
INLINE void mix_pairs(const Tile *t, int rows, int panels, Type type, int column, const float *scales) {
    const int size = type_size(type), step = value_width(t->a->head_dim) * size;
    Wholes whole;
    FOR_SUMS(rows, panels) whole[r][p][v] = (uvec){0};
    for (int at = t->begin / BLOCK_TOKENS * BLOCK_TOKENS; at < t->end; at += BLOCK_TOKENS) {
        if (is_hidden(t, rows, at)) continue;
        const Block *block = &t->blocks[at / BLOCK_TOKENS];
        const Operand w = {block->values + column * size, step, PANEL * size, block[SPAN_BLOCKS].keys + column * size, step};
        const char *weights = (const char *)t->scores + at * sizeof(int16_t);
        accumulate_pairs(whole, rows, panels, type, weights, sizeof *t->scores, w, BLOCK_TOKENS / 2);
    }
    FOR_SUMS(rows, panels) {
        float *out = &t->queries->out[t->first + r][column + p * PANEL + v * LANES];
        store(out, fused(__builtin_convertvector((ivec)whole[r][p][v], vec), splat(scales[r]), load(out)));
    }
}

INLINE void run_tile(const Tile *t, int rows, Type type, bool in_pairs) {
    score(t, rows, type, in_pairs);
    float scales[TILE_ROWS];
    for (int r = 0; r < rows; r++) scales[r] = (in_pairs ? weigh_pairs : weigh_floats)(t, r);
    const int panels = panels_for(rows), width = value_width(t->a->head_dim);
#define MIX(panels) in_pairs ? mix_pairs(t, rows, panels, type, column, scales) : mix(t, rows, panels, type, column)
    int column = 0;
    for (; column + panels * PANEL <= width; column += panels * PANEL) MIX(panels);
    if (panels > 1)
        for (; column < width; column += PANEL) MIX(1);
#undef MIX
}

static void float32_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, FLOAT32, false)); }
static void int16_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, INT16, false)); }
static void int8_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, INT8, false)); }
static void paired_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, INT32, true)); }
static void int16_pairs_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, INT16, true)); }
static void int8_pairs_tile(const Tile *t, int rows) { WITH_ROWS(rows, run_tile(t, ROWS, INT8, true)); }

// By whether the products are in pairs, and by the type that the blocks have.
static void (*const TILES[2][INT32 + 1])(const Tile *, int) = {
    {[FLOAT32] = float32_tile, [INT16] = int16_tile, [INT8] = int8_tile},
    {[INT32] = paired_tile, [INT16] = int16_pairs_tile, [INT8] = int8_pairs_tile}};

// Points a block at a float32 copy of its keys and values, which gives the same bits.
INLINE void widen(const Attention *a, Block *block, float *to, const char *next, Type type) {
    const int keys = BLOCK_TOKENS * a->head_dim, all = keys + BLOCK_TOKENS * value_width(a->head_dim);
    for (int i = 0; i < all; i += PANEL) {
        __builtin_prefetch(next + i * type_size(type), 0, 2);
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
            store(to + i + v * LANES, load_panel(block->keys + i * type_size(type), v, type));
    }
    block->keys = (char *)to;
    block->values = (char *)(to + keys);
}

// Copies `count` rows of keys or values, each two as one row of pairs. Returns where the copy ends.
INLINE float *pair_rows(float *to, const char *from, const char *next, int count, int width, Type type) {
    const int size = type_size(type);
    for (int row = 0; row < count; row += 2)
        for (int i = row * width; i < (row + 1) * width; i += PANEL, to += PANEL) {
            __builtin_prefetch(next + i * size, 0, 2);
            __builtin_prefetch(next + (i + width) * size, 0, 2);
            UNROLL for (int v = 0; v < PANEL_VECS; v++) store(to + v * LANES, (vec)load_pairs(from + i * size, width * size, v, type));
        }
    return to;
}

// Points a block at a copy that several tiles read faster.
INLINE void copy_block(const Attention *a, Block *block, float *to, const Block *next, Type type) {
    if (!a->in_pairs) return widen(a, block, to, next->keys, type);
    float *values = pair_rows(to, block->keys, next->keys, a->head_dim, BLOCK_TOKENS, type);
    pair_rows(values, block->values, next->values, BLOCK_TOKENS, value_width(a->head_dim), type);
    block->keys = (char *)to;
    block->values = (char *)values;
}

static int position_of(const Attention *a, const Task *task, int query) {
    return task->chunk->start + (task->first + query) / (a->heads / a->kv_heads);
}

static size_t batch_row(const Attention *a, const Task *task, int query) {
    return task->chunk->first_row + position_of(a, task, query) - task->chunk->start;
}

static int last_seen(const Attention *a, const Task *task, int query) {
    const int position = position_of(a, task, query), later = task->chunk->start + task->chunk->rows - 1 - position;
    return a->ahead ? position + min(max(a->ahead[batch_row(a, task, query)], 0), later) : position;
}

static int head_of(const Attention *a, const Task *task, int query) {
    const int group = a->heads / a->kv_heads;
    return task->head * group + (task->first + query) % group;
}

// Where a task's query stands in an array with `step` floats to a row.
static size_t query_offset(const Attention *a, const Task *task, int query, size_t step) {
    return batch_row(a, task, query) * step + head_of(a, task, query) * a->head_dim;
}

static void run_task(const void *argument, int index) {
    const Work *work = argument;
    const Attention *a = work->attention;
    const Task *task = &work->tasks[index];
    const int dim = a->head_dim, count = task->count, tiles = ceil_div(count, TILE_ROWS);
    Queries queries;
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][SPAN];

    for (int i = 0; i < count; i++) {
        memcpy(queries.q[i], a->qkv.data + query_offset(a, task, i, a->qkv.step), dim * sizeof(float));
        if (a->in_pairs) queries.q_scale[i] = round_query(a, queries.q[i]);
        memset(queries.out[i], 0, value_width(dim) * sizeof(float));
        queries.top[i] = -INFINITY;
        queries.total[i] = splat(0);
        queries.position[i] = position_of(a, task, i);
        queries.last_seen[i] = max(last_seen(a, task, i), i ? queries.last_seen[i - 1] : 0);
        if (a->visible) queries.visible[i] = a->visible + batch_row(a, task, i) * a->words;
    }
    const size_t block_floats = BLOCK_TOKENS * (dim + value_width(dim));
    const bool worth_widening = a->cache_type != FLOAT32 && tiles >= WIDEN_FROM_TILES && !a->visible;
    float *wide = worth_widening ? scratch(SPAN_BLOCKS * block_floats * sizeof(float)) : NULL;
    const Type type = !wide ? a->cache_type : a->in_pairs ? INT32 : FLOAT32;
    const int *position = queries.position, last = queries.last_seen[count - 1];
    for (int span = first_seen(a, position_of(a, task, 0)) / SPAN * SPAN; span <= last; span += SPAN) {
        Block blocks[2 * SPAN_BLOCKS];
        for (int i = 0; i < 2 * SPAN_BLOCKS; i++)
            blocks[i] = block_at(a, task->chunk, task->head, min(span + i * BLOCK_TOKENS, last));
        for (int i = 0; wide && i < SPAN_BLOCKS && span + i * BLOCK_TOKENS <= last; i++) {
            Block *next = &blocks[SPAN_BLOCKS + i];
            if (a->cache_type == INT8) copy_block(a, &blocks[i], wide + i * block_floats, next, INT8);
            else copy_block(a, &blocks[i], wide + i * block_floats, next, INT16);
            *next = blocks[i];
        }
        for (int i = 0; i < tiles; i++) {
            const int first = tile_start(count, tiles, i), rows = tile_start(count, tiles, i + 1) - first;
            const int begin = max(first_seen(a, position[first]) - span, 0);
            const int end = min(queries.last_seen[first + rows - 1] + 1 - span, SPAN);
            const Tile tile = {a, blocks, &queries, first, span, begin, end, scores};
            if (begin < end) TILES[a->in_pairs][type](&tile, rows);
        }
    }
    for (int i = 0; i < count; i++) {
        float *out = a->out + query_offset(a, task, i, a->heads * dim);
        const float sink = a->sinks ? expf(a->sinks[head_of(a, task, i)] - queries.top[i]) : 0;
        const float scale = 1 / (lane_sum(queries.total[i]) + sink);
        for (int d = 0; d < dim; d++) out[d] = queries.out[i][d] * scale;
    }
}

// Queries in each of a chunk's tasks. A small chunk is cut finer, or threads would wait for one.
// Tiles are broken up only if the whole batch has fewer of them than there are threads.
static int task_queries(const Attention *a, const Chunk *chunk) {
    const int group = a->heads / a->kv_heads, threads = thread_count();
    const int tiles = a->kv_heads * max(a->num_chunks, a->rows * group / TILE_ROWS);
    if (tiles < threads) return min(ceil_div(a->rows * a->heads, threads), TILE_ROWS);
    const int pieces = ceil_div(2 * threads, a->kv_heads);
    return min(ceil_div(chunk->rows * group, pieces * TILE_ROWS) * TILE_ROWS, TASK_QUERIES);
}

bool attend(const Attention *a) {
    const int group = a->heads / a->kv_heads;
    size_t most = 0;
    for (int i = 0; i < a->num_chunks; i++) most += ceil_div(a->chunks[i].rows * group, task_queries(a, &a->chunks[i]));
    Task *tasks = malloc(sizeof(Task) * a->kv_heads * most);
    if (!tasks) return false;
    int count = 0;
    for (int head = 0; head < a->kv_heads; head++)
        for (int i = a->num_chunks - 1; i >= 0; i--) {  // Prefills stand last, and take longest.
            const Chunk *chunk = &a->chunks[i];
            const int queries = chunk->rows * group, size = task_queries(a, chunk);
            for (int first = 0; first < queries; first += size)
                tasks[count++] = (Task){chunk, head, first, min(size, queries - first)};
        }
    for_each_task(count, run_task, &(Work){a, tasks});
    free(tasks);
    return true;
}
