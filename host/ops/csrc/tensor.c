#include "tensor.h"

// The layouts below are fixed by DLPack's major version.
enum { DLPACK_MAJOR = 1, DEVICE_CPU = 1, CODE_INT = 0, CODE_FLOAT = 2, CODE_BFLOAT = 4 };

typedef struct {
    char *data;
    int32_t device_type, device_id, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*view)(void *object, View *out);
} Exchange;

static const Exchange *exchange_of(PyTypeObject *type) {
    static PyTypeObject *known_type;
    static const Exchange *known;
    if (type == known_type) return known;
    PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
    const Exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (!exchange || exchange->major != DLPACK_MAJOR || !exchange->view) {
        PyErr_SetString(PyExc_TypeError, "expected a torch tensor");
        return NULL;
    }
    Py_INCREF((PyObject *)type);
    known_type = type;
    return known = exchange;
}

static int refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return 0;
}

int to_tensor(PyObject *object, void *out) {
    Tensor *tensor = out;
    if (object == Py_None && tensor->types & NONE) return 1;
    const Exchange *exchange = exchange_of(Py_TYPE(object));
    View view;
    if (!exchange || exchange->view(object, &view)) return 0;
    if (view.device_type != DEVICE_CPU) return refuse("a tensor is not on the CPU");
    if (view.dims != tensor->dims) return refuse("a tensor has the wrong number of dimensions");

    if (view.code == CODE_FLOAT) tensor->type = view.bits == 32 ? FLOAT32 : FLOAT16;
    else if (view.code == CODE_BFLOAT) tensor->type = BFLOAT16;
    else tensor->type = view.bits == 32 ? INT32 : view.bits == 16 ? INT16 : INT8;
    const bool known = view.code == CODE_FLOAT || view.code == CODE_BFLOAT || view.code == CODE_INT;
    if (!known || view.bits != 8 * type_size(tensor->type) || !(tensor->types & 1 << tensor->type))
        return refuse("a tensor has the wrong type");

    int64_t elements = 1;
    for (int i = view.dims - 1; i >= 0; i--) {
        if (view.shape[i] < 1 || view.shape[i] > INT32_MAX) return refuse("a tensor is empty or too large");
        const int64_t step = view.strides && view.shape[i] > 1 ? view.strides[i] : elements;
        if (i == 0 && tensor->types & SLICE ? step < elements : step != elements)
            return refuse("a tensor is not contiguous; call .contiguous() on it");
        tensor->step = step;
        elements *= tensor->shape[i] = view.shape[i];
    }
    tensor->data = view.data + view.byte_offset;
    return 1;
}
