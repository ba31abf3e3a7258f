// Bindings of the kernels that treat each row by itself.
#include "binding.h"

static PyObject *py_normalize(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = out, weight = {1, F32}, scale = {1, F32 | NONE};
    int width, add;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&O&ifpO&", ARG(out), ARG(x), ARG(weight), &width, &eps, &add, ARG(scale)))
        return NULL;
    REQUIRE(is_shaped(out, x.shape[0], x.shape[1]) && x.shape[1] % weight.shape[0] == 0);
    REQUIRE(width >= 1 && weight.shape[0] % width == 0 && x.shape[0] <= INT32_MAX / (x.shape[1] / width));
    const int runs = x.shape[0] * (x.shape[1] / width);
    const Norm work = {out.data, x.data, weight.data, eps, weight.shape[0] / width, width, runs, add, scale.data};
    WITHOUT_GIL(rms_norm_rows(&work));
    Py_RETURN_NONE;
}

static PyObject *py_layer_norm(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = out, weight = {1, F32}, bias = weight;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&O&O&f", ARG(out), ARG(x), ARG(weight), ARG(bias), &eps)) return NULL;
    const int rows = x.shape[0], width = x.shape[1];
    REQUIRE(is_shaped(out, rows, width) && weight.shape[0] == width && bias.shape[0] == width);
    const LayerNorm work = {out.data, x.data, weight.data, bias.data, eps, width, rows};
    WITHOUT_GIL(layer_norm_rows(&work));
    Py_RETURN_NONE;
}

static PyObject *py_activate(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = {2, F32 | SLICE}, times = {2, F32 | SLICE | NONE};
    int activation;
    float scale;
    if (!PyArg_ParseTuple(args, "O&O&ifO&", ARG(out), ARG(x), &activation, &scale, ARG(times))) return NULL;
    const int rows = x.shape[0], width = x.shape[1];
    REQUIRE(activation >= 0 && activation < ACTIVATIONS);
    REQUIRE(is_shaped(out, rows, width) && (!times.data || is_shaped(times, rows, width)));
    const Activate work = {out.data, as_slice(x), as_slice(times), scale, activation, rows, width};
    WITHOUT_GIL(activate_rows(&work));
    Py_RETURN_NONE;
}

static bool routes_fit(Tensor ids, Tensor weights, int rows, int experts) {
    const int top_k = ids.shape[1];
    return ids.shape[0] == rows && is_shaped(weights, rows, top_k) && top_k <= experts &&
           experts <= MAX_EXPERTS && rows <= INT32_MAX / top_k;
}

static Routes as_routes(Tensor ids, Tensor weights, int experts) {
    return (Routes){ids.data, weights.data, ids.shape[0], ids.shape[1], experts};
}

static PyObject *py_route(PyObject *self, PyObject *args) {
    Tensor ids = {2, I32}, weights = {2, F32}, logits = {2, F32 | SLICE};
    int renormalize;
    if (!PyArg_ParseTuple(args, "O&O&O&p", ARG(ids), ARG(weights), ARG(logits), &renormalize)) return NULL;
    REQUIRE(routes_fit(ids, weights, logits.shape[0], logits.shape[1]));
    WITHOUT_GIL(route(as_routes(ids, weights, logits.shape[1]), as_slice(logits), renormalize));
    Py_RETURN_NONE;
}

static PyObject *py_experts(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, x = out, ids = {2, I32}, weights = out;
    MatrixArgument gate_up = {{3}}, down = gate_up, up = {{3, NONE}};
    int inner, gate;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&ii|O&", ARG(out), ARG(x), ARG(ids), ARG(weights), to_matrix, &gate_up,
                          to_matrix, &down, &inner, &gate, to_matrix, &up))
        return NULL;
    const int rows = x.shape[0], width = x.shape[1], experts = gate_up.tensor.shape[0];
    const bool apart = up.tensor.data;
    REQUIRE((apart ? gate == SILU_TIMES || gate == GELU_TIMES : is_gate(gate)) && is_shaped(out, rows, width) && inner >= 1);
    REQUIRE(is_matrix(&gate_up, width, (apart ? 1L : 2L) * inner) && is_matrix(&down, inner, width));
    REQUIRE(down.tensor.shape[0] == experts && (!apart || (is_matrix(&up, width, inner) && up.tensor.shape[0] == experts)));
    REQUIRE(routes_fit(ids, weights, rows, experts) && all_below(ids.data, rows * ids.step, experts));
    const Experts work = {as_routes(ids, weights, experts), as_matrix(&gate_up, width), as_matrix(&up, width),
                          as_matrix(&down, inner), gate, x.data, out.data};
    bool done;
    WITHOUT_GIL(done = run_experts(&work));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_multiply_routed(PyObject *self, PyObject *args) {
    Tensor out = {2, F32 | SLICE}, x = {2, F32}, ids = {2, I32};
    MatrixArgument matrix = {{3}};
    if (!PyArg_ParseTuple(args, "O&O&O&O&", ARG(out), ARG(x), ARG(ids), to_matrix, &matrix)) return NULL;
    const int rows = x.shape[0], inputs = x.shape[1], experts = matrix.tensor.shape[0];
    REQUIRE(ids.shape[0] == rows && out.shape[0] == (int64_t)rows * ids.shape[1] && is_matrix(&matrix, inputs, out.shape[1]));
    REQUIRE(experts <= MAX_EXPERTS && all_below(ids.data, out.shape[0], experts));
    const Routes routes = {ids.data, NULL, rows, ids.shape[1], experts};
    bool done;
    WITHOUT_GIL(done = multiply_routed(as_slice(out), out.shape[1], x.data, as_matrix(&matrix, inputs), routes));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

// `streams` as rows of `count` streams each.
static Streams as_streams(Tensor t, int count) { return (Streams){t.data, t.shape[0], count, t.shape[1] / count}; }

static PyObject *py_blend_streams(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, streams = out, gates = out;
    if (!PyArg_ParseTuple(args, "O&O&O&", ARG(out), ARG(streams), ARG(gates))) return NULL;
    REQUIRE(out.shape[0] == streams.shape[0] && streams.shape[1] % out.shape[1] == 0);
    REQUIRE(is_shaped(gates, streams.shape[0], streams.shape[1]));
    WITHOUT_GIL(blend_streams(out.data, as_streams(streams, streams.shape[1] / out.shape[1]), gates.data));
    Py_RETURN_NONE;
}

static PyObject *py_add_to_streams(PyObject *self, PyObject *args) {
    Tensor streams = {2, F32}, update = streams, gates = {2, F32 | SLICE};
    if (!PyArg_ParseTuple(args, "O&O&O&", ARG(streams), ARG(update), ARG(gates))) return NULL;
    REQUIRE(is_shaped(streams, update.shape[0], (int64_t)gates.shape[1] * update.shape[1]));
    REQUIRE(gates.shape[0] == streams.shape[0]);
    WITHOUT_GIL(add_to_streams(as_streams(streams, gates.shape[1]), update.data, as_slice(gates)));
    Py_RETURN_NONE;
}

static PyObject *py_match_streams(PyObject *self, PyObject *args) {
    Tensor out = {2, F32}, streams = out, keys = out;
    if (!PyArg_ParseTuple(args, "O&O&O&", ARG(out), ARG(streams), ARG(keys))) return NULL;
    REQUIRE(out.shape[0] == streams.shape[0] && streams.shape[1] % out.shape[1] == 0);
    REQUIRE(is_shaped(keys, streams.shape[0], streams.shape[1]));
    WITHOUT_GIL(match_streams(out.data, as_streams(streams, out.shape[1]), keys.data));
    Py_RETURN_NONE;
}

PyMethodDef row_methods[] = {
    {"normalize", py_normalize, METH_VARARGS, "normalize(out, x, weight, width, eps, add, scale)"},
    {"layer_norm", py_layer_norm, METH_VARARGS, "layer_norm(out, x, weight, bias, eps)"},
    {"activate", py_activate, METH_VARARGS, "activate(out, x, activation, scale, times)"},
    {"route", py_route, METH_VARARGS, "route(ids, weights, logits, renormalize)"},
    {"experts", py_experts, METH_VARARGS, "experts(out, x, ids, weights, gate_up, down, inner, gate[, up])"},
    {"multiply_routed", py_multiply_routed, METH_VARARGS, "multiply_routed(out, x, ids, matrix)"},
    {"blend_streams", py_blend_streams, METH_VARARGS, "blend_streams(out, streams, gates)"},
    {"add_to_streams", py_add_to_streams, METH_VARARGS, "add_to_streams(streams, update, gates)"},
    {"match_streams", py_match_streams, METH_VARARGS, "match_streams(out, streams, keys)"},
    {NULL},
};
