// The Python module, and its bindings of the matmul and of sampling.
#include <omp.h>
#include <stdlib.h>

#include "binding.h"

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
    REQUIRE(ending == STORE || ending == ADD || is_gate(ending));
    REQUIRE(is_packed(matrix) && matrix.shape[1] == inputs);
    REQUIRE(out.shape[0] == rows && out.shape[1] <= (is_gate(ending) ? outputs / 2 : outputs));
    REQUIRE(!bias.data || bias.shape[0] == outputs);
    REQUIRE(!norm.data || norm.shape[0] == inputs);

    float *normed = norm.data ? malloc(sizeof(float) * rows * inputs) : NULL;
    if (norm.data && !normed) return PyErr_NoMemory();
    const Norm before = {normed, x.data, norm.data, eps, 1, inputs, rows};
    const Linear work = {as_matrix(matrix), normed ? normed : x.data, bias.data, out.data, rows, out.shape[1], ending};
    WITHOUT_GIL(if (normed) rms_norm_rows(&before); linear(&work, 1));
    free(normed);
    Py_RETURN_NONE;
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
    {"log_softmax", py_log_softmax, METH_VARARGS, "log_softmax(out, logits)"},
    {"sample", py_sample, METH_VARARGS, "sample(tokens, logits, settings)"},
    {"set_threads", py_set_threads, METH_VARARGS, "set_threads(count), for calls from this thread"},
    {"has_avx2", py_has_avx2, METH_NOARGS, "has_avx2(): whether this processor runs the AVX2 build"},
    {NULL},
};

// setup.py builds these sources once for each instruction set, and MODULE names the build.
#define JOIN(a, b) a##b
#define INIT_FUNCTION(name) JOIN(PyInit_, name)
#define EXPORT(constant) PyModule_AddIntConstant(module, #constant, constant)
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", NULL, -1, methods};

PyMODINIT_FUNC INIT_FUNCTION(MODULE)(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, row_methods) || PyModule_AddFunctions(module, state_methods) ||
                   EXPORT(PANEL) || EXPORT(PANEL_GROUP) || EXPORT(MAX_HEAD_DIM) || EXPORT(MAX_EXPERTS) ||
                   EXPORT(STORE) || EXPORT(ADD) || EXPORT(SILU_GATE) || EXPORT(GELU_GATE) ||
                   EXPORT(SILU) || EXPORT(GELU) || EXPORT(SIGMOID) || EXPORT(TANH)))
        Py_CLEAR(module);
    return module;
}
