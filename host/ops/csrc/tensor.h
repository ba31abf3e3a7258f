// Reads torch tensors without linking torch, through the C exchange table of DLPack 1.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

enum { MAX_DIMS = 4 };

// Sets of types that an argument may have. NONE admits None, which leaves `data` NULL.
// SLICE admits some neighbouring columns of a wider matrix.
enum { F32 = 1 << FLOAT32, I16 = 1 << INT16, I32 = 1 << INT32, NONE = 2 * I32, SLICE = 4 * I32 };
enum { FLOATS = F32 | 1 << FLOAT16 | 1 << BFLOAT16, BYTES = 1 << INT8, WEIGHTS = FLOATS | BYTES | I16 };

typedef struct {
    int dims, types;  // The caller sets these two, to say what it expects.
    void *data;
    Type type;
    int shape[MAX_DIMS];
    size_t step;  // Elements from one row to the next.
} Tensor;

// A converter for PyArg_ParseTuple's "O&". It accepts only contiguous tensors in main memory.
int to_tensor(PyObject *object, void *tensor);
