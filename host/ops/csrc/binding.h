// What the Python bindings share. Each checks every shape and index, then runs a kernel without
// the GIL.
#pragma once
#include "tensor.h"

#include <omp.h>

#define REQUIRE(condition)                                                                         \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "kernel arguments need %s", #condition)
#define ARG(tensor) to_tensor, &tensor
#define WITHOUT_GIL(...)                                                                           \
    if (recording) return PyErr_Format(PyExc_NotImplementedError, "it cannot be recorded");        \
    Py_BEGIN_ALLOW_THREADS                                                                         \
    kernel_seconds -= omp_get_wtime();                                                             \
    __VA_ARGS__;                                                                                   \
    kernel_seconds += omp_get_wtime();                                                             \
    Py_END_ALLOW_THREADS

extern _Thread_local double kernel_seconds;  // For benchmarks, which compare it with a step's time.
extern _Thread_local PyObject *recording;
extern PyMethodDef coded_methods[], row_methods[], state_methods[], tape_methods[];

// tape.c: a call that may be recorded. It checks its own indices, which change between replays.
typedef enum { DONE, OUT_OF_MEMORY, OUT_OF_BOUNDS } Outcome;
typedef Outcome (*Kernel)(const void *work);
enum { MOST_WORK_BYTES = 384 };
PyObject *launch(Kernel kernel, const void *work, size_t size);
#define RETURN_LAUNCH(kernel, work)                                                                \
    _Static_assert(sizeof work <= MOST_WORK_BYTES, "a tape has no room for it");                   \
    return launch(kernel, &work, sizeof work)

static inline Slice as_slice(Tensor t) { return (Slice){t.data, t.step}; }
static inline bool is_shaped(Tensor t, int64_t rows, int64_t width) {
    return t.shape[0] == rows && t.shape[1] == width;
}
static inline bool is_none_or(Tensor t, int length) { return !t.data || t.shape[0] == length; }

// bind_coded.c. A matrix is a tensor whose last two dimensions are [panels][a panel's elements], or
// a tuple of such a tensor and its coding. `to_matrix` is a converter for "O&".
typedef struct {
    Tensor tensor;  // The caller sets its `dims`, and NONE among its `types` if it may be None.
    Coding coding;
} MatrixArgument;
int to_matrix(PyObject *object, void *argument);
bool is_matrix(const MatrixArgument *m, int inputs, int64_t outputs);
Matrix as_matrix(const MatrixArgument *m, int inputs);

static inline bool all_below(const int32_t *indices, size_t count, int limit) {
    uint32_t highest = 0;
    for (size_t i = 0; i < count; i++) highest = (uint32_t)indices[i] > highest ? (uint32_t)indices[i] : highest;
    return highest < (uint32_t)limit;
}
