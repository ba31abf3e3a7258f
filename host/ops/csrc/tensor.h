// Reads torch tensors without linking torch, through the C exchange table of DLPack 1.
#pragma once
#include <Python.h>

#include "kernels.h"

enum { MAX_DIMS = 4 };

typedef struct {
    int dims;      // Set these two to say what is expected:
    bool integer;  // int32, or else float32,
    bool any_float, optional;  // unless 16-bit floats, or None, will do too.
    void *data;
    Type type;
    int shape[MAX_DIMS];
} Tensor;

// A converter for PyArg_ParseTuple's "O&". It accepts only contiguous tensors in main memory.
int to_tensor(PyObject *object, void *tensor);
