// Reads the matrices that bindings take, and packs coded ones.
#include "binding.h"

static int refuse_coding(void) {
    PyErr_SetString(PyExc_ValueError, "the kernels have no such coding");
    return 0;
}

// (bits, groups, block_groups, zero, scale_type, group_scales, fp8, zeros, offsets, group_offsets, table, order)
static int to_coding(PyObject *object, void *coding) {
    Coding *c = coding;
    Tensor order = {1, I32 | NONE};
    int type, fp8, zeros, offsets, group_offsets;
    const char *table;
    Py_ssize_t entries;
    if (!PyArg_ParseTuple(object, "iiiiiippppy#O&", &c->bits, &c->groups, &c->block_groups, &c->zero, &type,
                          &c->group_scales, &fp8, &zeros, &offsets, &group_offsets, &table, &entries, ARG(order)))
        return 0;
    if (c->bits < 4 || c->bits == 7 || c->bits > 8 || c->groups < 1 || c->groups > 2 * MAX_INT8_INPUTS ||
        c->block_groups < 1 || c->block_groups > c->groups || (uint8_t)c->zero != c->zero ||
        (unsigned)type > BFLOAT16 || (unsigned)c->group_scales > 2 || (fp8 && c->bits != 8) || (zeros && offsets) ||
        (entries && (entries != sizeof c->table || c->bits != 4)) || !is_none_or(order, c->groups * GROUP))
        return refuse_coding();
    c->scale_type = type, c->fp8 = fp8, c->zeros = zeros, c->offsets = offsets, c->group_offsets = group_offsets;
    c->has_table = entries, c->order = order.data;
    memcpy(c->table, table, entries);
    return 1;
}

int to_matrix(PyObject *object, void *argument) {
    MatrixArgument *m = argument;
    m->tensor.types |= PyTuple_Check(object) ? BYTES : WEIGHTS;
    if (!PyTuple_Check(object)) return to_tensor(object, &m->tensor);
    if (!PyArg_ParseTuple(object, "O&O&", ARG(m->tensor), to_coding, &m->coding)) return 0;
    m->tensor.type = CODED;
    return 1;
}

bool is_matrix(const MatrixArgument *m, int inputs, int64_t outputs) {
    const Tensor t = m->tensor;
    const int panels = t.shape[t.dims - 2];
    const size_t bytes = t.type == CODED ? coded_panel_bytes(&m->coding) : panel_bytes(inputs, t.type);
    return panels % PANEL_GROUP == 0 && panels <= INT32_MAX / PANEL && outputs <= panels * PANEL &&
           ((t.type != CODED && !is_rounded(t.type)) || inputs <= MAX_INT8_INPUTS) &&
           (t.type != CODED || inputs <= m->coding.groups * GROUP) &&
           (size_t)t.shape[t.dims - 1] * type_size(t.type) == bytes;
}

Matrix as_matrix(const MatrixArgument *m, int inputs) {
    return (Matrix){m->tensor.data, m->tensor.type, m->tensor.shape[m->tensor.dims - 2], inputs, m->coding};
}

static bool is_shaped_if(bool present, Tensor t, int rows, int width) { return present ? t.data && is_shaped(t, rows, width) : !t.data; }

static PyObject *py_pack_coded(PyObject *self, PyObject *args) {
    MatrixArgument matrix = {{2}};
    Tensor codes = {2, BYTES}, scales = {2, FLOATS}, offsets = {2, FLOATS | NONE};
    Tensor zeros = {2, BYTES | NONE}, group_scales = zeros, group_offsets = zeros;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&", to_matrix, &matrix, ARG(codes), ARG(scales), ARG(offsets), ARG(zeros),
                          ARG(group_scales), ARG(group_offsets)))
        return NULL;
    REQUIRE(matrix.tensor.type == CODED);
    const Coding c = matrix.coding;
    const int rows = codes.shape[0], blocks = ceil_div(c.groups, c.block_groups);
    REQUIRE(is_matrix(&matrix, 1, rows) && is_shaped(codes, rows, c.groups * GROUP));
    REQUIRE(is_shaped(scales, rows, blocks) && scales.type == c.scale_type);
    REQUIRE(is_shaped_if(c.offsets, offsets, rows, blocks) && (!c.offsets || offsets.type == c.scale_type));
    REQUIRE(is_shaped_if(c.zeros, zeros, rows, blocks) && is_shaped_if(c.group_offsets, group_offsets, rows, c.groups));
    REQUIRE(is_shaped_if(c.group_scales, group_scales, rows, c.groups * c.group_scales));
    const CodedRows work = {as_matrix(&matrix, 1), codes.data, scales.data, offsets.data, zeros.data,
                            group_scales.data, group_offsets.data, rows};
    WITHOUT_GIL(pack_coded(&work));
    Py_RETURN_NONE;
}

static PyObject *py_coded_panel_bytes(PyObject *self, PyObject *args) {
    Coding coding;
    return PyArg_ParseTuple(args, "O&", to_coding, &coding) ? PyLong_FromSize_t(coded_panel_bytes(&coding)) : NULL;
}

PyMethodDef coded_methods[] = {
    {"pack_coded", py_pack_coded, METH_VARARGS,
     "pack_coded(matrix, codes, scales, offsets, zeros, group_scales, group_offsets), with bytes as int8"},
    {"coded_panel_bytes", py_coded_panel_bytes, METH_VARARGS, "coded_panel_bytes(coding)"},
    {NULL},
};
