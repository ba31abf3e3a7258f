// The kernels' interface. They trust their arguments: module.c checks them.
//
// Every sum has one fixed order, along the inputs in a matmul and by absolute position in
// attention. So a row's result has the same bits whatever its batch, its chunk or the threads.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,          // Outputs that are stored and computed side by side.
    PANEL_GROUP = 4,     // A matrix has a multiple of this many panels.
    BLOCK_TOKENS = 32,   // Positions in a block of the KV cache.
    MAX_HEAD_DIM = 512,
};

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT16, INT32 } Type;

static inline int type_size(Type type) { return type == FLOAT32 || type == INT32 ? 4 : 2; }
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// threads.c: runs task(work, 0) to task(work, count - 1) on the OpenMP pool.
enum { MAX_THREADS = 1024 };
int thread_count(void);
void for_each_task(int count, void (*task)(const void *work, int index), const void *work);

// Where element `i` of a row of panels is stored. In bfloat16 and int16, elements j and j + 8 of a
// panel share a 32-bit word, so that one shift and one mask widen both.
static inline unsigned slot_of(unsigned i, Type type) {
    if (type != BFLOAT16 && type != INT16) return i;
    return i / PANEL * PANEL + i % (PANEL / 2) * 2 + i % PANEL / (PANEL / 2);
}

// pack.c: a weight matrix is stored as [panels][inputs][PANEL].
typedef struct {
    void *data;
    Type type;
    int panels, inputs;
} Matrix;
void pack_rows(Matrix matrix, const void *rows, const int32_t *outputs, int count);
void unpack_rows(Matrix matrix, float *rows, const int32_t *outputs, int count);

// norm.c
void rms_norm(float *out, const float *x, const float *weight, float eps, int width);
void rms_norm_rows(float *out, const float *x, const float *weight, float eps, int width, int rows);

// linear.c: x @ matrix + bias is stored in `out`, added to it, or gated: the first half of each
// panel then goes through SiLU and multiplies the second.
typedef enum { STORE, ADD, GATE } Ending;
typedef struct {
    Matrix matrix;
    const float *x;     // [rows][inputs]
    const float *bias;  // [panels][PANEL], or NULL
    float *out;         // [rows][width]
    int rows, width;
    Ending ending;
} Linear;
void linear(const Linear *work);

// rope.c and attention.c: a head's part of a block holds its keys as [head_dim][BLOCK_TOKENS],
// then its values as [BLOCK_TOKENS][head_dim rounded up to whole panels], then a float for each
// key and for each value, by which it is multiplied. Elements are float32 or int16. With its own
// scale, an int16 vector makes a seventh of float16's error in logprobs, and cannot overflow.
typedef struct {
    int32_t first_row, rows;  // Its place in the batch.
    int32_t start;            // The position of its first row.
    int32_t first_block;      // Where its table begins in `block_ids`.
} Chunk;
typedef struct {
    float *qkv;  // [rows][heads + 2 * kv_heads][head_dim]
    float *out;  // [rows][heads][head_dim]
    char *cache;
    Type cache_type;
    size_t block_bytes;
    const Chunk *chunks;
    const int32_t *block_ids;
    const float *rope;             // [position][cosines, then sines]
    const float *q_norm, *k_norm;  // [head_dim], or NULL
    float eps;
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

// sample.c
typedef struct {
    float temperature, min_p, top_k, top_p;
    float draw;  // In [0, 1).
} Sampling;
void log_softmax(float *out, const float *logits, int rows, int vocab);
void sample(int32_t *tokens, const float *logits, const Sampling *settings, float *scratch,
            int rows, int vocab);  // `scratch` is as large as `logits`.
