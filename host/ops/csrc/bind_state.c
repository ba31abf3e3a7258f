// Bindings of the kernels that read and write requests' state.
#include "binding.h"

// The arguments that say where each row's state is.
typedef struct {
    Tensor chunks, block_ids;
} Batch;
#define NEW_BATCH {{2, I32}, {1, I32}}
#define BATCH_ARGS(batch) ARG(batch.chunks), ARG(batch.block_ids)

// Whether the chunks cover the rows in order, and stay within `positions`, the block tables and
// the cache. A table has a block for every `block_tokens` positions.
static bool batch_fits(Batch batch, int rows, int positions, int blocks, int block_tokens) {
    if (batch.chunks.shape[1] * sizeof(int32_t) != sizeof(Chunk)) return false;
    const Chunk *chunks = batch.chunks.data;
    int64_t row = 0;
    for (const Chunk *c = chunks; c < chunks + batch.chunks.shape[0]; row += c++->rows) {
        if (c->first_row != row || c->rows < 1 || c->start < 0 || c->start > positions - c->rows) return false;
        const int used = (c->start + c->rows - 1) / block_tokens + 1;
        if (c->first_block < 0 || c->first_block > batch.block_ids.shape[0] - used ||
            !all_below((const int32_t *)batch.block_ids.data + c->first_block, used, blocks))
            return false;
    }
    return row == rows;
}

// The positions that a RoPE table and a mask of `visible` positions both cover. Either may be None.
static int covered(Tensor rope, Tensor visible) {
    const int masked = visible.data ? min(visible.shape[1], INT32_MAX / BLOCK_TOKENS) * BLOCK_TOKENS : INT32_MAX;
    return rope.data ? min(rope.shape[0], masked) : masked;
}

static Rope as_rope(Tensor t) { return (Rope){t.data, t.shape[1]}; }

typedef struct {
    Attention attention;
    Batch batch;
    int positions, blocks;
} CheckedAttention;

static Outcome run_attention(const void *argument) {
    const CheckedAttention *work = argument;
    if (!batch_fits(work->batch, work->attention.rows, work->positions, work->blocks, BLOCK_TOKENS))
        return OUT_OF_BOUNDS;
    rotate_and_cache(&work->attention);
    return attend(&work->attention) ? DONE : OUT_OF_MEMORY;
}

static PyObject *py_attention(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, qkv = {2, F32 | SLICE}, cache = {4, F32 | I16 | BYTES}, rope = {2, F32 | NONE};
    Tensor q_norm = {1, F32 | NONE}, k_norm = q_norm, v_norm = q_norm, sinks = q_norm, visible = {2, I32 | NONE};
    Tensor ahead = {1, I32 | NONE};
    Batch batch = NEW_BATCH;
    int layer, dim, window, shared, by_row = false, in_pairs = false;
    float scale, eps;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&iiO&ifpO&O&O&O&f|O&O&pp", ARG(out), ARG(qkv), ARG(cache), BATCH_ARGS(batch),
                          &layer, &dim, ARG(rope), &window, &scale, &shared, ARG(visible), ARG(q_norm),
                          ARG(k_norm), ARG(v_norm), &eps, ARG(sinks), ARG(ahead), &by_row, &in_pairs))
        return NULL;
    REQUIRE(dim >= 1 && dim <= MAX_HEAD_DIM && window >= 1);
    REQUIRE(rope.shape[1] % 2 == 0 && rope.shape[1] <= dim);
    const int rows = out.shape[0], kv_heads = cache.shape[2], heads = out.shape[1] / dim;
    REQUIRE(out.shape[1] == heads * dim && heads % kv_heads == 0);
    REQUIRE(is_shaped(qkv, rows, (heads + (shared ? 0 : 2L * kv_heads)) * dim));
    REQUIRE(cache.shape[3] == head_bytes(dim, cache.type) / type_size(cache.type));
    REQUIRE(layer >= 0 && layer < cache.shape[1]);
    REQUIRE(is_none_or(q_norm, dim) && is_none_or(k_norm, dim) && is_none_or(v_norm, dim));
    REQUIRE(is_none_or(visible, rows) && is_none_or(sinks, heads) && is_none_or(ahead, rows));
    REQUIRE(!by_row || is_none_or(rope, rows));

    const size_t layer_bytes = (size_t)kv_heads * cache.shape[3] * type_size(cache.type);
    const Attention attention = {
        .qkv = as_slice(qkv), .out = out.data, .cache = (char *)cache.data + layer * layer_bytes,
        .cache_type = cache.type, .block_bytes = cache.shape[1] * layer_bytes, .chunks = batch.chunks.data,
        .block_ids = batch.block_ids.data, .rope = as_rope(rope), .q_norm = q_norm.data, .k_norm = k_norm.data,
        .v_norm = v_norm.data, .eps = eps, .scale = scale, .shared = shared, .visible = visible.data,
        .words = visible.shape[1], .rows = rows, .num_chunks = batch.chunks.shape[0], .heads = heads,
        .kv_heads = kv_heads, .head_dim = dim, .window = window, .sinks = sinks.data,
        .ahead = ahead.data, .rope_by_row = by_row, .in_pairs = in_pairs && cache.type != FLOAT32 && dim % 2 == 0,
    };
    const CheckedAttention work = {attention, batch, covered(by_row ? (Tensor){0} : rope, visible), cache.shape[0]};
    RETURN_LAUNCH(run_attention, work);
}

// Whether the chunks cover the rows in order, and each is a whole sequence of at most `longest`.
static bool sequences_fit(Tensor chunks, int rows, int longest) {
    if (chunks.shape[1] * sizeof(int32_t) != sizeof(Chunk)) return false;
    int64_t row = 0;
    for (const Chunk *c = chunks.data, *end = c + chunks.shape[0]; c < end; row += c++->rows)
        if (c->first_row != row || c->rows < 1 || c->rows > longest || c->start) return false;
    return row == rows;
}

static PyObject *py_encoder_attention(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, qkv = {2, F32 | SLICE}, chunks = {2, I32}, bias = {2, F32 | NONE};
    int heads;
    float scale;
    if (!PyArg_ParseTuple(args, "O&O&O&ifO&", ARG(out), ARG(qkv), ARG(chunks), &heads, &scale, ARG(bias))) return NULL;
    const int rows = out.shape[0], width = out.shape[1];
    REQUIRE(heads >= 1 && width % heads == 0 && is_shaped(qkv, rows, 3L * width) && rows <= INT32_MAX / PANEL / heads);
    REQUIRE(!bias.data || (bias.shape[0] == heads && bias.shape[1] % 2));
    REQUIRE(sequences_fit(chunks, rows, bias.data ? bias.shape[1] / 2 + 1 : rows));
    const EncoderAttention work = {as_slice(qkv), out.data, chunks.data, as_slice(bias), scale, chunks.shape[0], heads, width / heads};
    bool done;
    WITHOUT_GIL(done = attend_both_ways(&work));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_head_bytes(PyObject *self, PyObject *args) {
    int dim, size;
    if (!PyArg_ParseTuple(args, "ii", &dim, &size)) return NULL;
    REQUIRE(dim >= 1 && dim <= MAX_HEAD_DIM && (size == 1 || size == 2 || size == 4));
    return PyLong_FromLong(head_bytes(dim, size == 4 ? FLOAT32 : size == 2 ? INT16 : INT8));
}

static PyObject *py_pick_positions(PyObject *self, PyObject *args) {
    Tensor visible = {2, I32}, qk = {2, F32 | SLICE}, cache = {4, F32}, rope = {2, F32};
    Tensor q_norm = {1, F32}, k_norm = q_norm;
    Batch batch = NEW_BATCH;
    int layer, group, budget;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&iO&iiO&O&f", ARG(visible), ARG(qk), ARG(cache), BATCH_ARGS(batch),
                          &layer, ARG(rope), &group, &budget, ARG(q_norm), ARG(k_norm), &eps))
        return NULL;
    const int rows = qk.shape[0], dim = cache.shape[3], heads = qk.shape[1] / dim - 1;
    REQUIRE(heads >= 1 && qk.shape[1] % dim == 0 && group >= 1 && budget >= 1);
    REQUIRE(rope.shape[1] % 2 == 0 && rope.shape[1] <= dim && q_norm.shape[0] == dim && k_norm.shape[0] == dim);
    REQUIRE(cache.shape[2] == BLOCK_TOKENS && layer >= 0 && layer < cache.shape[1]);
    REQUIRE(visible.shape[0] == rows && batch_fits(batch, rows, covered(rope, visible), cache.shape[0], BLOCK_TOKENS));

    const Indexer work = {
        .qk = as_slice(qk), .visible = visible.data,
        .cache = {(float *)cache.data + (size_t)layer * BLOCK_TOKENS * dim, cache.step},
        .chunks = batch.chunks.data, .block_ids = batch.block_ids.data, .rope = as_rope(rope),
        .q_norm = q_norm.data, .k_norm = k_norm.data, .eps = eps, .rows = rows,
        .num_chunks = batch.chunks.shape[0], .words = visible.shape[1], .heads = heads, .dim = dim,
        .group = group, .budget = budget,
    };
    bool done;
    WITHOUT_GIL(done = pick_positions(&work));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

// Whether the batch fits, and `size` floats from `offset` on lie within a recurrent block.
static bool state_fits(Batch batch, int rows, Tensor cache, int offset, double size) {
    return offset >= 0 && offset + size <= cache.shape[1] &&
           batch_fits(batch, rows, INT32_MAX, cache.shape[0], INT32_MAX);
}

// Whether `saves` is None, or has a block of the cache or -1 for each row.
static bool saves_fit(Tensor saves, int rows, Tensor cache) {
    const int32_t *blocks = saves.data;
    for (int i = 0; blocks && i < saves.shape[0]; i++)
        if (blocks[i] < -1 || blocks[i] >= cache.shape[0]) return false;
    return is_none_or(saves, rows);
}

static Recurrent as_recurrent(Batch batch, Tensor saves, Tensor cache, int offset) {
    return (Recurrent){{(float *)cache.data + offset, cache.step}, batch.chunks.data, batch.block_ids.data,
                       saves.data, batch.chunks.shape[0]};
}

static PyObject *py_convolve(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = {2, F32 | SLICE}, cache = {2, F32}, saves = {1, I32 | NONE}, weight = {2, F32};
    Batch batch = NEW_BATCH;
    int offset, dilation, silu = true;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&iO&i|p", ARG(out), ARG(x), ARG(cache), BATCH_ARGS(batch), ARG(saves),
                          &offset, ARG(weight), &dilation, &silu))
        return NULL;
    const int rows = x.shape[0], channels = x.shape[1], taps = weight.shape[0];
    REQUIRE(is_shaped(out, rows, channels) && out.data != x.data && weight.shape[1] == channels && dilation >= 1);
    REQUIRE(state_fits(batch, rows, cache, offset, (taps - 1.0) * dilation * channels));
    REQUIRE(saves_fit(saves, rows, cache));
    const Convolution work = {as_recurrent(batch, saves, cache, offset), out.data, as_slice(x), weight.data,
                              channels, taps, dilation, silu};
    WITHOUT_GIL(convolve(&work));
    Py_RETURN_NONE;
}

static PyObject *py_delta_rule(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, qkv = {2, F32 | SLICE}, gates = qkv, cache = {2, F32}, saves = {1, I32 | NONE};
    Tensor log_rate = {1, F32}, step_bias = log_rate, norm = log_rate;
    Batch batch = NEW_BATCH;
    int offset, key_heads, key_dim, activation;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&iiiO&O&O&fi", ARG(out), ARG(qkv), ARG(gates), ARG(cache),
                          BATCH_ARGS(batch), ARG(saves), &offset, &key_heads, &key_dim, ARG(log_rate),
                          ARG(step_bias), ARG(norm), &eps, &activation))
        return NULL;
    const int rows = out.shape[0], heads = log_rate.shape[0], value_dim = norm.shape[0];
    const int64_t values = (int64_t)heads * value_dim;
    REQUIRE(key_heads >= 1 && heads % key_heads == 0 && key_dim >= 1 && step_bias.shape[0] == heads);
    REQUIRE(activation >= 0 && activation < ACTIVATIONS && out.shape[1] == values);
    REQUIRE(is_shaped(qkv, rows, 2L * key_heads * key_dim + values) && is_shaped(gates, rows, values + 2L * heads));
    REQUIRE(state_fits(batch, rows, cache, offset, (double)heads * matrix_floats(key_dim, value_dim)));
    REQUIRE(saves_fit(saves, rows, cache));
    const Delta work = {as_recurrent(batch, saves, cache, offset), out.data, as_slice(qkv), as_slice(gates),
                        log_rate.data, step_bias.data, norm.data, eps, activation,
                        heads, key_heads, key_dim, value_dim};
    WITHOUT_GIL(delta_rule(&work));
    Py_RETURN_NONE;
}

static PyObject *py_matrix_floats(PyObject *self, PyObject *args) {
    int key_dim, value_dim;
    if (!PyArg_ParseTuple(args, "ii", &key_dim, &value_dim)) return NULL;
    REQUIRE(key_dim >= 1 && value_dim >= 1);
    return PyLong_FromSize_t(matrix_floats(key_dim, value_dim));
}

PyMethodDef state_methods[] = {
    {"attention", py_attention, METH_VARARGS,
     "attention(out, qkv, cache, chunks, block_ids, layer, head_dim, rope, window, scale, shared, visible, "
     "q_norm, k_norm, v_norm, eps[, sinks, ahead, rope_by_row, in_pairs])"},
    {"encoder_attention", py_encoder_attention, METH_VARARGS, "encoder_attention(out, qkv, chunks, heads, scale, bias)"},
    {"head_bytes", py_head_bytes, METH_VARARGS, "head_bytes(head_dim, element_bytes): a head's part of a block"},
    {"pick_positions", py_pick_positions, METH_VARARGS,
     "pick_positions(visible, qk, cache, chunks, block_ids, layer, rope, group, budget, q_norm, k_norm, eps)"},
    {"convolve", py_convolve, METH_VARARGS,
     "convolve(out, x, cache, chunks, block_ids, saves, offset, weight, dilation[, silu])"},
    {"delta_rule", py_delta_rule, METH_VARARGS,
     "delta_rule(out, qkv, gates, cache, chunks, block_ids, saves, offset, key_heads, key_dim, log_rate, "
     "step_bias, norm, eps, activation)"},
    {"matrix_floats", py_matrix_floats, METH_VARARGS, "matrix_floats(key_dim, value_dim): a head's state"},
    {NULL},
};
