// The Python module, and its bindings of the matmul and of sampling.
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "binding.h"

typedef struct {
    Matrix matrix;
    void *rows;
    const int32_t *outputs;
    int count;
    bool packing;
} Move;

typedef struct {
    Inputs inputs;
    Linear linear;
} Product;

static Outcome run_move(const void *work) {
    const Move *m = work;
    if (!all_below(m->outputs, m->count, m->matrix.panels * PANEL)) return OUT_OF_BOUNDS;
    if (m->packing) pack_rows(m->matrix, m->rows, m->outputs, m->count);
    else unpack_rows(m->matrix, m->rows, m->outputs, m->count);
    return DONE;
}

static Outcome run_product(const void *work) {
    Product p = *(const Product *)work;
    if (!(p.linear.x = prepare_inputs(&p.inputs))) return OUT_OF_MEMORY;
    linear(&p.linear, 1);
    return DONE;
}

static PyObject *move_rows(PyObject *args, bool packing) {
    MatrixArgument packed = {{2}};
    Tensor rows = {2, FLOATS}, outputs = {1, I32};
    if (!PyArg_ParseTuple(args, "O&O&O&", to_matrix, &packed, ARG(rows), ARG(outputs))) return NULL;
    REQUIRE(is_matrix(&packed, rows.shape[1], 0) && rows.shape[0] == outputs.shape[0]);
    REQUIRE(rows.type == (packing && !is_rounded(packed.tensor.type) ? packed.tensor.type : FLOAT32));
    const Move work = {as_matrix(&packed, rows.shape[1]), rows.data, outputs.data, rows.shape[0], packing};
    RETURN_LAUNCH(run_move, work);
}

static PyObject *py_pack(PyObject *self, PyObject *args) { return move_rows(args, true); }
static PyObject *py_unpack(PyObject *self, PyObject *args) { return move_rows(args, false); }

static PyObject *py_linear(PyObject *self, PyObject *args) {
    MatrixArgument matrix = {{2}};
    Tensor out = {2, F32}, x = {2, F32}, extra = {2, F32 | NONE};
    Tensor bias = {1, F32 | NONE}, norm = {1, F32 | NONE};
    float eps;
    int ending, start = 0, stop = INT32_MAX, column = 0;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&fi|iiO&i", ARG(out), ARG(x), to_matrix, &matrix, ARG(bias), ARG(norm), &eps,
                          &ending, &start, &stop, ARG(extra), &column))
        return NULL;
    REQUIRE(ending >= 0 && ending < ENDINGS && start >= 0 && start < min(stop, out.shape[1]));
    const int rows = x.shape[0], inputs = x.shape[1], width = min(stop, out.shape[1]) - start;
    REQUIRE(out.shape[0] == rows && is_matrix(&matrix, inputs, is_gate(ending) ? 2L * width : width));
    REQUIRE(is_none_or(bias, matrix.tensor.shape[0] * PANEL) && is_none_or(norm, inputs));
    REQUIRE(!extra.data || (extra.shape[0] == rows && column >= 0 && column + (1L + is_gate(ending)) * width <= extra.shape[1]));

    const Matrix weights = as_matrix(&matrix, inputs);
    const Product work = {{weights, x.data, norm.data, eps, rows},
                          {weights, NULL, bias.data, {(float *)out.data + start, out.step}, rows, width, ending,
                           {extra.data ? (float *)extra.data + column : NULL, extra.step}}};
    RETURN_LAUNCH(run_product, work);
}

static Outcome run_low_rank(const void *work) {
    const LowRank *call = work;
    if (!all_below(call->slots, call->rows, call->variants)) return OUT_OF_BOUNDS;
    return low_rank(call) ? DONE : OUT_OF_MEMORY;
}

// Like a tape, the table holds addresses: whoever made it must have kept the factors.
static PyObject *py_low_rank(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = out, norm = {1, F32 | NONE}, slots = {1, I32}, table = {3, I32};
    float eps;
    int half;
    if (!PyArg_ParseTuple(args, "O&O&O&fO&O&p", ARG(out), ARG(x), ARG(norm), &eps, ARG(slots), ARG(table), &half))
        return NULL;
    const int rows = x.shape[0], inputs = x.shape[1], parts = table.shape[1];
    REQUIRE(out.shape[0] == rows && slots.shape[0] == rows && is_none_or(norm, inputs) && rows <= INT32_MAX / parts);
    REQUIRE(table.shape[2] * sizeof(int32_t) == sizeof(FactorPair));
    for (const FactorPair *pair = table.data, *end = pair + (size_t)table.shape[0] * parts; pair < end; pair++)
        REQUIRE(pair->rank >= 0 && pair->start >= 0 && pair->start <= pair->stop && pair->stop <= out.shape[1]);
    const LowRank work = {as_slice(out), x.data, norm.data, eps, slots.data, table.data, half ? FLOAT16 : FLOAT32,
                          rows, inputs, table.shape[0], parts};
    RETURN_LAUNCH(run_low_rank, work);
}

static PyObject *py_rounded_panel_bytes(PyObject *self, PyObject *args) {
    int inputs, size;
    if (!PyArg_ParseTuple(args, "ii", &inputs, &size)) return NULL;
    REQUIRE(inputs >= 1 && inputs <= MAX_INT8_INPUTS && (size == 1 || size == 2));
    return PyLong_FromSize_t(panel_bytes(inputs, size == 1 ? INT8 : INT16));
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
    WITHOUT_GIL(sample(tokens.data, logits.data, settings.data, rows, vocab));
    return all_below(tokens.data, rows, vocab) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_set_threads(PyObject *self, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    REQUIRE(threads >= 1 && threads <= MAX_THREADS);
    omp_set_num_threads(threads);
    Py_RETURN_NONE;
}

static PyObject *py_use_matrix_unit(PyObject *self, PyObject *args) {
    int wanted;
    if (!PyArg_ParseTuple(args, "p", &wanted)) return NULL;
    return Py_BuildValue("z", use_matrix_unit(wanted));
}

static PyObject *py_probe_reads(PyObject *self, PyObject *args) {
    Tensor memory = {1, F32};
    double bytes;
    if (!PyArg_ParseTuple(args, "O&", ARG(memory))) return NULL;
    WITHOUT_GIL(bytes = probe_reads(memory.data, memory.shape[0] * sizeof(float)));
    return PyFloat_FromDouble(bytes);
}

static PyObject *py_probe_products(PyObject *self, PyObject *args) {
    int steps, int8;
    double operations;
    if (!PyArg_ParseTuple(args, "ip", &steps, &int8)) return NULL;
    WITHOUT_GIL(operations = probe_products(steps, int8));
    return PyFloat_FromDouble(operations);
}

static PyObject *py_jobs_done(PyObject *self, PyObject *unused) { return PyLong_FromUnsignedLong(jobs_done()); }

static PyObject *py_tasks_of(PyObject *self, PyObject *args) {
    unsigned long job;
    if (!PyArg_ParseTuple(args, "k", &job)) return NULL;
    REQUIRE(job < jobs_done() && jobs_done() - job <= RECENT_JOBS);
    return PyLong_FromLong(tasks_of(job));
}

static PyObject *py_variants(PyObject *self, PyObject *unused) {
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni"))
        return Py_BuildValue("[ssss]", "avx512", "avx512bw", "avx2", "portable");
    if (avx512) return Py_BuildValue("[sss]", "avx512bw", "avx2", "portable");
    if (avx2) return Py_BuildValue("[ss]", "avx2", "portable");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return Py_BuildValue("[ss]", "dotprod", "portable");
#endif
    return Py_BuildValue("[s]", "portable");
}

static PyMethodDef methods[] = {
    {"pack", py_pack, METH_VARARGS, "pack(matrix, rows, outputs)"},
    {"unpack", py_unpack, METH_VARARGS, "unpack(matrix, rows, outputs)"},
    {"linear", py_linear, METH_VARARGS, "linear(out, x, matrix, bias, norm, eps, ending[, start, stop, extra, column]), into out[:, start:stop] and adding extra[:, column:]"},
    {"low_rank", py_low_rank, METH_VARARGS, "low_rank(out, x, norm, eps, slots, table, half)"},
    {"rounded_panel_bytes", py_rounded_panel_bytes, METH_VARARGS, "rounded_panel_bytes(inputs, element_bytes)"},
    {"log_softmax", py_log_softmax, METH_VARARGS, "log_softmax(out, logits)"},
    {"sample", py_sample, METH_VARARGS, "sample(tokens, logits, settings)"},
    {"set_threads", py_set_threads, METH_VARARGS, "set_threads(count), for calls from this thread"},
    {"use_matrix_unit", py_use_matrix_unit, METH_VARARGS, "use_matrix_unit(wanted): the name of the one now in use, or None"},
    {"probe_reads", py_probe_reads, METH_VARARGS, "probe_reads(memory): the bytes read"},
    {"probe_products", py_probe_products, METH_VARARGS, "probe_products(steps, int8): the operations done"},
    {"jobs_done", py_jobs_done, METH_NOARGS, "jobs_done(): a count that rises while kernels run"},
    {"tasks_of", py_tasks_of, METH_VARARGS, "tasks_of(job): into how many tasks a recent job was cut"},
    {"variants", py_variants, METH_NOARGS, "variants(): the builds that this processor runs, best first"},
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
                   PyModule_AddFunctions(module, coded_methods) || PyModule_AddFunctions(module, tape_methods) ||
                   EXPORT(SILU_TIMES) || EXPORT(GELU_TIMES) || EXPORT(MAX_INT8_INPUTS) ||
                   EXPORT(PANEL) || EXPORT(PANEL_GROUP) || EXPORT(MAX_HEAD_DIM) || EXPORT(MAX_EXPERTS) ||
                   EXPORT(STORE) || EXPORT(ADD) || EXPORT(SILU_GATE) || EXPORT(GELU_GATE) ||
                   EXPORT(SILU) || EXPORT(GELU) || EXPORT(SIGMOID) || EXPORT(TANH) || EXPORT(GELU_ERF)))
        Py_CLEAR(module);
    return module;
}
