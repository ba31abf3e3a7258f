// The Python binding. It checks every shape and index, then runs a kernel without the GIL.
#include <omp.h>
#include <stdlib.h>

#include "tensor.h"

#define REQUIRE(condition)                                                                         \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "kernel arguments need %s", #condition)
#define ARG(tensor) to_tensor, &tensor
#define WITHOUT_GIL(...) Py_BEGIN_ALLOW_THREADS __VA_ARGS__; Py_END_ALLOW_THREADS

static bool all_below(Tensor indices, int limit) {
    const int32_t *values = indices.data;
    for (int i = 0; i < indices.shape[0]; i++)
        if (values[i] < 0 || values[i] >= limit) return false;
    return true;
}

static bool is_packed(Tensor t) { return t.shape[0] % PANEL_GROUP == 0 && t.shape[2] == PANEL; }
static Matrix as_matrix(Tensor t) { return (Matrix){t.data, t.type, t.shape[0], t.shape[1]}; }

static PyObject *move_rows(PyObject *args, bool packing) {
    Tensor matrix = {3, FLOATS}, rows = {2, packing ? FLOATS : F32}, outputs = {1, I32};
    if (!PyArg_ParseTuple(args, "O&O&O&", ARG(matrix), ARG(rows), ARG(outputs))) return NULL;
    REQUIRE(is_packed(matrix) && all_below(outputs, matrix.shape[0] * PANEL));
    REQUIRE(rows.shape[0] == outputs.shape[0] && rows.shape[1] == matrix.shape[1]);
    REQUIRE(!packing || rows.type == matrix.type);
    WITHOUT_GIL(if (packing) pack_rows(as_matrix(matrix), rows.data, outputs.data, rows.shape[0]);
                else unpack_rows(as_matrix(matrix), rows.data, outputs.data, rows.shape[0]));
    Py_RETURN_NONE;
}

static PyObject *py_pack(PyObject *self, PyObject *args) { return move_rows(args, true); }
static PyObject *py_unpack(PyObject *self, PyObject *args) { return move_rows(args, false); }

static PyObject *py_linear(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = {2, F32}, matrix = {3, FLOATS};
    Tensor bias = {1, F32 | NONE}, norm = {1, F32 | NONE};
    float eps;
    int ending;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&fi", ARG(out), ARG(x), ARG(matrix), ARG(bias), ARG(norm), &eps,
                          &ending))
        return NULL;
    const int rows = x.shape[0], inputs = x.shape[1], outputs = matrix.shape[0] * PANEL;
    REQUIRE(ending == STORE || ending == ADD || ending == GATE);
    REQUIRE(is_packed(matrix) && matrix.shape[1] == inputs);
    REQUIRE(out.shape[0] == rows && out.shape[1] <= (ending == GATE ? outputs / 2 : outputs));
    REQUIRE(!bias.data || bias.shape[0] == outputs);
    REQUIRE(!norm.data || norm.shape[0] == inputs);

    float *normed = norm.data ? malloc(sizeof(float) * rows * inputs) : NULL;
    if (norm.data && !normed) return PyErr_NoMemory();
    const Linear work = {as_matrix(matrix), normed ? normed : x.data, bias.data, out.data, rows, out.shape[1], ending};
    WITHOUT_GIL(if (normed) rms_norm_rows(normed, x.data, norm.data, eps, inputs, rows); linear(&work));
    free(normed);
    Py_RETURN_NONE;
}

// Whether the chunks cover the rows in order, and stay within the block tables and the RoPE table.
static bool chunks_fit(const Attention *a, int num_block_ids, int positions) {
    int64_t row = 0;
    for (const Chunk *c = a->chunks; c < a->chunks + a->num_chunks; row += c++->rows)
        if (c->first_row != row || c->rows < 1 || c->start < 0 || c->start > positions - c->rows ||
            c->first_block < 0 || c->first_block > num_block_ids - ceil_div(c->start + c->rows, BLOCK_TOKENS))
            return false;
    return row == a->rows;
}

static PyObject *py_attention(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, qkv = {2, F32}, cache = {4, F32 | I16}, rope = {2, F32};
    Tensor chunks = {2, I32}, block_ids = {1, I32};
    Tensor q_norm = {1, F32 | NONE}, k_norm = {1, F32 | NONE};
    int layer, window;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&O&iO&O&O&iO&O&f", ARG(out), ARG(qkv), ARG(cache), &layer, ARG(chunks),
                          ARG(block_ids), ARG(rope), &window, ARG(q_norm), ARG(k_norm), &eps))
        return NULL;
    const int dim = rope.shape[1], kv_heads = cache.shape[2], heads = out.shape[1] / dim;
    REQUIRE(dim % 2 == 0 && dim <= MAX_HEAD_DIM && window >= 1);
    REQUIRE(out.shape[1] == heads * dim && heads % kv_heads == 0);
    REQUIRE(qkv.shape[0] == out.shape[0] && qkv.shape[1] == (heads + 2 * kv_heads) * dim);
    REQUIRE(cache.shape[3] == head_bytes(dim, cache.type) / type_size(cache.type));
    REQUIRE(layer >= 0 && layer < cache.shape[1]);
    REQUIRE((!q_norm.data || q_norm.shape[0] == dim) && (!k_norm.data || k_norm.shape[0] == dim));
    REQUIRE(chunks.shape[1] * sizeof(int32_t) == sizeof(Chunk) && all_below(block_ids, cache.shape[0]));

    const size_t layer_bytes = (size_t)kv_heads * cache.shape[3] * type_size(cache.type);
    const Attention work = {
        .qkv = qkv.data, .out = out.data, .cache = (char *)cache.data + layer * layer_bytes,
        .cache_type = cache.type, .block_bytes = cache.shape[1] * layer_bytes, .chunks = chunks.data,
        .block_ids = block_ids.data, .rope = rope.data, .q_norm = q_norm.data, .k_norm = k_norm.data,
        .eps = eps, .rows = out.shape[0], .num_chunks = chunks.shape[0], .heads = heads,
        .kv_heads = kv_heads, .head_dim = dim, .window = window,
    };
    REQUIRE(chunks_fit(&work, block_ids.shape[0], rope.shape[0]));
    bool done;
    WITHOUT_GIL(rotate_and_cache(&work); done = attend(&work));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_head_bytes(PyObject *self, PyObject *args) {
    int dim, exact;
    if (!PyArg_ParseTuple(args, "ip", &dim, &exact)) return NULL;
    REQUIRE(dim >= 1 && dim <= MAX_HEAD_DIM);
    return PyLong_FromLong(head_bytes(dim, exact ? FLOAT32 : INT16));
}

static PyObject *py_log_softmax(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, logits = {2, F32};
    if (!PyArg_ParseTuple(args, "O&O&", ARG(out), ARG(logits))) return NULL;
    REQUIRE(out.shape[0] == logits.shape[0] && out.shape[1] == logits.shape[1] && out.data != logits.data);
    WITHOUT_GIL(log_softmax(out.data, logits.data, logits.shape[0], logits.shape[1]));
    Py_RETURN_NONE;
}

static PyObject *py_sample(PyObject *self, PyObject *args) {
    Tensor tokens = {1, I32}, logits = {2, F32}, settings = {2, F32};
    if (!PyArg_ParseTuple(args, "O&O&O&", ARG(tokens), ARG(logits), ARG(settings))) return NULL;
    const int rows = logits.shape[0], vocab = logits.shape[1];
    REQUIRE(tokens.shape[0] == rows && settings.shape[0] == rows);
    REQUIRE(settings.shape[1] * sizeof(float) == sizeof(Sampling));
    float *scratch = malloc(sizeof(float) * rows * vocab);
    if (!scratch) return PyErr_NoMemory();
    WITHOUT_GIL(sample(tokens.data, logits.data, settings.data, scratch, rows, vocab));
    free(scratch);
    Py_RETURN_NONE;
}

static PyObject *py_set_threads(PyObject *self, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    REQUIRE(threads >= 1 && threads <= MAX_THREADS);
    omp_set_num_threads(threads);
    Py_RETURN_NONE;
}

static PyObject *py_has_avx2(PyObject *self, PyObject *unused) {
#if defined(__x86_64__)
    // Every processor with these two has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) Py_RETURN_TRUE;
#endif
    Py_RETURN_FALSE;
}

static PyMethodDef methods[] = {
    {"pack", py_pack, METH_VARARGS, "pack(matrix, rows, outputs)"},
    {"unpack", py_unpack, METH_VARARGS, "unpack(matrix, rows, outputs)"},
    {"linear", py_linear, METH_VARARGS, "linear(out, x, matrix, bias, norm, eps, ending)"},
    {"attention", py_attention, METH_VARARGS,
     "attention(out, qkv, cache, layer, chunks, block_ids, rope, window, q_norm, k_norm, eps)"},
    {"head_bytes", py_head_bytes, METH_VARARGS, "head_bytes(head_dim, float32): a head's part of a block"},
    {"log_softmax", py_log_softmax, METH_VARARGS, "log_softmax(out, logits)"},
    {"sample", py_sample, METH_VARARGS, "sample(tokens, logits, settings)"},
    {"set_threads", py_set_threads, METH_VARARGS, "set_threads(count), for calls from this thread"},
    {"has_avx2", py_has_avx2, METH_NOARGS, "has_avx2(): whether this processor runs the AVX2 build"},
    {NULL},
};

// setup.py builds these sources once for each instruction set, and MODULE names the build.
#define JOIN(a, b) a##b
#define INIT_FUNCTION(name) JOIN(PyInit_, name)
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", NULL, -1, methods};

PyMODINIT_FUNC INIT_FUNCTION(MODULE)(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, PANEL_GROUP) ||
                   PyModule_AddIntMacro(module, MAX_HEAD_DIM) || PyModule_AddIntMacro(module, STORE) ||
                   PyModule_AddIntMacro(module, ADD) || PyModule_AddIntMacro(module, GATE)))
        Py_CLEAR(module);
    return module;
}
