// The kernels' interface. They trust their arguments: the bindings check them.
//
// Every sum has one fixed order, along the inputs in a matmul and by absolute position in
// attention. So a row's result has the same bits whatever its batch, its chunk or the threads.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "simd.h"

enum {
    PANEL = LANES > 8 ? 2 * LANES : 16,  // Outputs that are stored and computed side by side.
    PANEL_GROUP = 64 / PANEL,            // A matrix has a multiple of this many panels.
    BLOCK_TOKENS = 32,                   // Positions in a block of the KV cache.
    MAX_HEAD_DIM = 512,
    MAX_INT8_INPUTS = 1 << 17,           // A row is quantized on the stack.
};

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, INT16, INT32, CODED } Type;

static inline int type_size(Type type) { return type == FLOAT32 || type == INT32 ? 4 : type == INT8 || type == CODED ? 1 : 2; }
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// threads.c: runs task(work, 0) to task(work, count - 1) on the OpenMP pool.
enum { MAX_THREADS = 1024 };
int thread_count(void);
unsigned long jobs_done(void);  // Calls of `for_each_task` so far. Any thread may ask.
enum { RECENT_JOBS = 64 };
int tasks_of(unsigned long job);  // How many one of the last RECENT_JOBS had.
int rows_per_task(int rows, int most);  // Fewer than `most`, if threads would be left without a task.
void for_each_task(int count, void (*task)(const void *work, int index), const void *work);
void with_team(void (*lead)(void *argument), void *argument);  // Keeps the threads at hand meanwhile.
void *scratch(size_t bytes);  // It lasts until this thread's next call. NULL if out of memory.

// Where element `i` of a row of panels is stored. In bfloat16 and int16, elements j and j + 8 of a
// panel share a 32-bit word, so that one shift and one mask widen both.
static inline unsigned slot_of(unsigned i, Type type) {
    if (type != BFLOAT16 && type != INT16) return i;
    return i / PANEL * PANEL + i % (PANEL / 2) * 2 + i % PANEL / (PANEL / 2);
}

// quantize.c: a row in int8 is cut into groups of inputs, with a scale each.
enum { GROUP = 32, QUADS = GROUP / 4 };
typedef struct {
    uint32_t quads[QUADS];  // Four values each.
    uint32_t start;         // What a sum of its products begins with; see bytes.h.
    float scale;
} Group;
void quantize_inputs(Group *groups, const float *row, int inputs);
void quantize_weights(Group *groups, const float *row, int inputs);  // Their scales fit bfloat16.
void restore_weights(float *row, const Group *groups, int inputs);

// words.c: a row in int16 is cut into runs of inputs. A run is stored as words of 32 bits: its
// scale, its term of Winograd's inner product, and an even number of pairs of values.
enum { RUN_INPUTS = 256, RUN_HEADER = 2, RUN_WORDS = RUN_HEADER + RUN_INPUTS / 2 };
static inline int words_of(int inputs) { return RUN_HEADER * ceil_div(inputs, RUN_INPUTS) + 2 * ceil_div(inputs, 4); }
// That product adds a weight to an input. Inputs have the larger outliers, and so most of the range.
enum { LARGEST_WEIGHT = 8191, LARGEST_INPUT = INT16_MAX - LARGEST_WEIGHT };
void round_to_words(uint32_t *words, const float *row, int inputs, int largest);
void restore_words(float *row, const uint32_t *words, size_t step, int inputs);

// coded.h has the layout of a matrix that stays as its checkpoint has quantized it.
typedef struct {
    int bits;    // 4, 5, 6 or 8
    int groups;  // Of a row, and
    int block_groups;  // of a block.
    int zero;
    Type scale_type;
    int group_scales;  // How many a group has: 0, 1, or one for each half.
    bool fp8, has_table, zeros, offsets, group_offsets;
    uint8_t table[16];     // What each code stands for, before `zero` is taken off.
    const int32_t *order;  // [groups * GROUP]: the input that each column multiplies, or NULL.
} Coding;
typedef struct {
    Group group;
    uint32_t second_start;  // If each half has a scale, the group's start is only the first half's.
    float total;
} CodedInputs;
static inline uint32_t start_of(const Group *group, int half) {
    return half ? ((const CodedInputs *)group)->second_start : group->start;
}
static inline int header_bytes(const Coding *c) {
    return PANEL * (type_size(c->scale_type) * (1 + c->offsets) + c->zeros);
}
static inline int group_bytes(const Coding *c) { return PANEL * (4 * c->bits + c->group_scales + c->group_offsets); }
static inline size_t coded_panel_bytes(const Coding *c) {
    return (size_t)ceil_div(c->groups, c->block_groups) * header_bytes(c) + (size_t)c->groups * group_bytes(c);
}

// pack.c: a matrix of floats is stored as [panels][inputs][PANEL], one in int8 as [panels][groups],
// and one in int16 as [panels][words][PANEL].
typedef struct {
    uint32_t quads[QUADS][PANEL];
    uint16_t scales[PANEL];  // bfloat16
} GroupPanel;
typedef struct {
    void *data;
    Type type;
    int panels, inputs;
    Coding coding;  // If its type is CODED.
} Matrix;
static inline bool is_rounded(Type type) { return type == INT8 || type == INT16; }
static inline size_t panel_bytes(int inputs, Type type) {
    if (type == INT16) return (size_t)words_of(inputs) * PANEL * sizeof(uint32_t);
    return type == INT8 ? ceil_div(inputs, GROUP) * sizeof(GroupPanel) : (size_t)inputs * PANEL * type_size(type);
}
static inline char *panel_at(Matrix matrix, int panel) {
    const size_t bytes = matrix.type == CODED ? coded_panel_bytes(&matrix.coding) : panel_bytes(matrix.inputs, matrix.type);
    return (char *)matrix.data + panel * bytes;
}
// `rows` are of the matrix's type, but float32 for one that `is_rounded`.
void pack_rows(Matrix matrix, const void *rows, const int32_t *outputs, int count);
void unpack_rows(Matrix matrix, float *rows, const int32_t *outputs, int count);

// coded_pack.c: the tensors of hookspecs' QuantizedMatrix. Those that the coding lacks are NULL.
typedef struct {
    Matrix matrix;
    const uint8_t *codes, *scales, *offsets, *zeros, *group_scales, *group_offsets;
    int rows;
} CodedRows;
void pack_coded(const CodedRows *work);
void unpack_coded_row(const Matrix *matrix, int output, float *row);

// Rows that may be some columns of a wider matrix.
typedef struct {
    float *data;
    size_t step;
} Slice;
static inline float *row_of(Slice slice, int row) { return slice.data + row * slice.step; }

// norm.c
typedef struct {
    float *out;
    const float *x;
    const float *weight;  // [weights][width], which the rows take in turn.
    float eps;
    int weights, width, rows;
    bool add;            // Whether the result is added to `out`,
    const float *scale;  // and then what that sum is multiplied by, or NULL.
} Norm;
void rms_norm(float *out, const float *x, const float *weight, float eps, int width);
void rms_norm_rows(const Norm *work);
typedef struct {
    float *out;
    const float *x, *weight, *bias;
    float eps;
    int width, rows;
} LayerNorm;
void layer_norm_rows(const LayerNorm *work);

// activate.c: out = activation(x * scale) * times.
typedef enum { SILU, GELU, SIGMOID, TANH, GELU_ERF, ACTIVATIONS } Activation;
typedef struct {
    float *out;
    Slice x, times;  // `times.data` may be NULL.
    float scale;
    Activation activation;
    int rows, width;
} Activate;
void activate_rows(const Activate *work);

// linear.c: x @ matrix + bias is stored in `out`, added to it, or gated: the first half of each
// panel then goes through an activation and multiplies the second. Where a gate is a matrix of its
// own, it is stored first, and then `out` goes through the activation and is multiplied.
typedef enum { STORE, ADD, SILU_GATE, GELU_GATE, SILU_TIMES, GELU_TIMES, ENDINGS } Ending;
static inline bool is_gate(Ending ending) { return ending == SILU_GATE || ending == GELU_GATE; }
typedef struct {
    Matrix matrix;
    const void *x;      // [rows][inputs] floats, or their groups or words for a matrix of integers.
    const float *bias;  // [panels][PANEL], or NULL
    Slice out;          // [rows][width]
    int rows, width;
    Ending ending;
    Slice extra;  // Added before the ending, unless its data is NULL. With a gate, it has both halves.
} Linear;
void linear(const Linear *works, int count);  // Their matrices are of one type.
// A matmul of a few tiles leaves memory half idle. This thread's next one also prefetches these.
enum { MOST_SPANS = 32 };
typedef struct {
    const char *at[MOST_SPANS];
    size_t bytes[MOST_SPANS];
    int count;
} Spans;
extern _Thread_local Spans wanted_soon;

// coded_linear.c: adds the products of some rows and one panel to their sums.
enum { MOST_BAND_ROWS = 132 };
typedef vec RowSums[PANEL / LANES];
typedef struct {
    RowSums *sums;
    int rows;
    const char *x;
    size_t x_step;
    bool in_unit;  // Whether the matrix unit multiplies.
} Band;
void multiply_coded(Band band, const Coding *coding, const char *panel);

// unit.c: the same on a matrix unit, which is AMX or i8mm. A sum of integers is exact, and is then
// scaled as without the unit. So both give the same bits, and a row may take either way.
const char *use_matrix_unit(bool wanted);  // Its name, or NULL if none is in use now.
bool suits_unit(const Linear *work);
void multiply_in_unit(Band band, const Matrix *matrix, const char *panel);

// inputs.c: makes a `Linear`'s x from rows of floats, which are normalised if there is a `norm`.
typedef struct {
    Matrix matrix;
    const float *x, *norm;
    float eps;
    int rows;
} Inputs;
static inline size_t input_bytes(Matrix m) {
    if (m.type == CODED) return m.coding.groups * (m.coding.fp8 ? GROUP * sizeof(float) : sizeof(CodedInputs));
    if (m.type == INT16) return words_of(m.inputs) * sizeof(uint32_t);
    return m.type == INT8 ? ceil_div(m.inputs, GROUP) * sizeof(Group) : m.inputs * sizeof(float);
}
const void *prepare_inputs(const Inputs *work);  // It may be `scratch`.
void code_inputs(void *out, const float *row, const Matrix *matrix);  // coded_inputs.c

// low_rank.c: out[row] = B @ A @ x[row], with the factors in that row's slot of a table. A is
// [rank][inputs], and B is [outputs][rank] and follows it. Both are in panels, which are narrower
// than PANEL if the whole factor is. PANEL more values may be read after B.
typedef struct {
    int64_t address, rank;  // The rank is 0 if the variant leaves these outputs as they are.
    int64_t start, stop;    // Of the columns of `out`.
} FactorPair;
typedef struct {
    Slice out;
    const float *x, *norm;  // The rows are normalised if there is a `norm`.
    float eps;
    const int32_t *slots;     // [rows]
    const FactorPair *table;  // [variants][parts]
    Type type;                // Of the factors: FLOAT16 or FLOAT32.
    int rows, inputs, variants, parts;
} LowRank;
bool low_rank(const LowRank *work);  // False if out of memory.

// experts.c: a mixture of gated MLPs, whose matrices lie end to end.
enum { MAX_EXPERTS = 4096 };
typedef struct {
    int32_t *ids;    // [rows][top_k], the likeliest first.
    float *weights;  // [rows][top_k]
    int rows, top_k, experts;
} Routes;
typedef struct {
    Routes routes;
    Matrix gate_up, up, down;  // The first expert's. If `up` has data, `gate_up` is only the gate.
    Ending gate;
    const float *x;  // [rows][gate_up.inputs], as is `out`.
    float *out;
} Experts;
void route(Routes routes, Slice logits, bool renormalize);
bool run_experts(const Experts *work);  // False if out of memory.
// One of their matmuls alone. `x` has a row for each of the routes' rows, and `out` for each choice.
bool multiply_routed(Slice out, int width, const float *x, Matrix matrix, Routes routes);

// streams.c: the residual of hyper-connections is [rows][count][width].
typedef struct {
    float *data;
    int rows, count, width;
} Streams;
// out[r] = the mean over s of sigmoid(gates[r][s]) * streams[r][s]. `gates` is shaped as they are.
void blend_streams(float *out, Streams streams, const float *gates);
// streams[r][s] += 2 * sigmoid(gates[r][s] / count) * update[r]
void add_to_streams(Streams streams, const float *update, Slice gates);
// out[r][s] = sigmoid of the signed root of (streams[r][s] . keys[r][s] / sqrt(width))
void match_streams(float *out, Streams streams, const float *keys);

// rope.c and attention.c: a head's part of a block holds its keys as [head_dim][BLOCK_TOKENS],
// then its values as [BLOCK_TOKENS][head_dim rounded up to whole panels], then a float for each
// key and for each value, by which it is multiplied. Elements are float32, int16 or int8. With
// its own scale, an int16 vector makes a seventh of float16's error in logprobs, and cannot overflow.
typedef struct {
    int32_t first_row, rows;  // Its place in the batch.
    int32_t start;            // The position of its first row.
    int32_t first_block;      // Where its table begins in `block_ids`.
} Chunk;
typedef struct {
    const float *table;  // [position][cosines, then sines]
    int width;           // How many of a head's first elements turn. It may be 0.
} Rope;
void rotate(float *head, Rope rope, int position);

typedef struct {
    Slice qkv;   // [rows][heads + 2 * kv_heads][head_dim], or only the queries if `shared`.
    float *out;  // [rows][heads][head_dim]
    char *cache;
    Type cache_type;
    size_t block_bytes;
    const Chunk *chunks;
    const int32_t *block_ids;
    Rope rope;
    const float *q_norm, *k_norm, *v_norm;  // [head_dim], or NULL
    const float *sinks;                     // [heads]: a score that has no value, or NULL.
    float eps, scale;
    bool shared;              // Whether another layer has written the keys and values.
    const uint32_t *visible;  // [rows][words]: a bit for each position that a row may see, or NULL.
    const int32_t *ahead;     // [rows]: how many of its chunk's later rows a row sees, or NULL.
    bool rope_by_row;         // Whether the table has an entry for each row, and not each position.
    bool in_pairs;            // Whether the products are in int16; see pairs.h.
    int words;
    int rows, num_chunks, heads, kv_heads, head_dim;
    int window;  // Positions that a token sees, itself included.
} Attention;

static inline int value_width(int head_dim) { return ceil_div(head_dim, PANEL) * PANEL; }
static inline int head_bytes(int head_dim, Type type) {
    return BLOCK_TOKENS * ((head_dim + value_width(head_dim)) * type_size(type) + 2 * sizeof(float));
}

typedef struct {
    char *keys, *values;
    float *key_scales, *value_scales;
} Block;

// One head's part of the block that holds `position`.
static inline Block block_at(const Attention *a, const Chunk *chunk, int head, int position) {
    const int32_t id = a->block_ids[chunk->first_block + position / BLOCK_TOKENS];
    const int bytes = head_bytes(a->head_dim, a->cache_type);
    char *keys = a->cache + id * a->block_bytes + (size_t)head * bytes;
    float *scales = (float *)(keys + bytes) - 2 * BLOCK_TOKENS;
    return (Block){keys, keys + BLOCK_TOKENS * a->head_dim * type_size(a->cache_type), scales,
                   scales + BLOCK_TOKENS};
}

void rotate_and_cache(const Attention *work);
bool attend(const Attention *work);  // False if out of memory.

// encoder_attention.c: each chunk is a whole sequence.
typedef struct {
    Slice qkv;   // [rows][3][heads][head_dim]
    float *out;  // [rows][heads][head_dim]
    const Chunk *chunks;
    Slice bias;  // [heads][an odd number], by a key's position less its query's. `data` may be NULL.
    float scale;
    int num_chunks, heads, head_dim;
} EncoderAttention;
bool attend_both_ways(const EncoderAttention *work);  // False if out of memory.

// indexer.c: picks the groups of positions that sparse attention reads. A layer's part of a block
// is [BLOCK_TOKENS][dim]: each position's raw key, but in a group's last position the group's key.
typedef struct {
    Slice qk;           // [rows][heads + 1][dim]
    uint32_t *visible;  // [rows][words]
    Slice cache;        // A row for each block.
    const Chunk *chunks;
    const int32_t *block_ids;
    Rope rope;
    const float *q_norm, *k_norm;
    float eps;
    int rows, num_chunks, words, heads, dim;
    int group, budget;  // Positions in a group, and groups that a token may pick.
} Indexer;
bool pick_positions(const Indexer *work);  // False if out of memory.

// A layer's part of the recurrent cache. A chunk that starts at position 0 clears its block's.
typedef struct {
    Slice cache;  // A row for each block.
    const Chunk *chunks;
    const int32_t *block_ids;
    const int32_t *saves;  // For each row, a block that also gets the state after it, or -1. May be NULL.
    int num_chunks;
} Recurrent;
static inline float *state_of(Recurrent r, const Chunk *chunk) {
    return row_of(r.cache, r.block_ids[chunk->first_block]);
}
static inline float *checkpoint_after(Recurrent r, int row) {
    return r.saves && r.saves[row] >= 0 ? row_of(r.cache, r.saves[row]) : NULL;
}

// convolve.c: a causal convolution of each channel, and perhaps SiLU. The state is the last
// [(taps - 1) * dilation][channels] inputs.
typedef struct {
    Recurrent state;
    float *out;
    Slice x;
    const float *weight;  // [taps][channels], the oldest input's first.
    int channels, taps, dilation;
    bool silu;
} Convolution;
void convolve(const Convolution *work);

// delta.c: the gated delta rule, then a gated norm of each head. The state is a matrix for each
// value head, whose rows are padded to a multiple of DELTA_COLUMNS.
enum { DELTA_COLUMNS = 32 };
static inline size_t matrix_floats(int key_dim, int value_dim) {
    return (size_t)key_dim * ceil_div(value_dim, DELTA_COLUMNS) * DELTA_COLUMNS;
}
typedef struct {
    Recurrent state;
    float *out;   // [rows][heads][value_dim]
    Slice qkv;    // [rows]: [key_heads][key_dim] twice, then [heads][value_dim]
    Slice gates;  // [rows]: the output's [heads][value_dim], then [heads] of strengths, and of steps
    const float *log_rate, *step_bias;  // [heads]
    const float *norm;                  // [value_dim]
    float eps;
    Activation activation;
    int heads, key_heads, key_dim, value_dim;
} Delta;
void delta_rule(const Delta *work);

// probe.c: they return how many bytes they read, or how many operations they did.
double probe_reads(const void *memory, size_t bytes);
double probe_products(int steps, bool int8);

// sample.c
typedef struct {
    float temperature, min_p, top_k, top_p;
    float draw;  // In [0, 1).
} Sampling;
void log_softmax(float *out, const float *logits, int rows, int vocab);
// A token is -1 if memory ran out.
void sample(int32_t *tokens, const float *logits, const Sampling *settings, int rows, int vocab);
