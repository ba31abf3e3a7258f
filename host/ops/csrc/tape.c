// Runs a binding's call at once, or records it. A tape is the bytes of its calls, and holds no
// references: whoever replays it must have kept the tensors.
#include "binding.h"

typedef struct {
    Kernel kernel;
    _Alignas(max_align_t) char work[MOST_WORK_BYTES];
} Call;

typedef struct {
    const char *calls;
    size_t count;
    Outcome outcome;
} Replay;

_Thread_local PyObject *recording;
_Thread_local double kernel_seconds;

static PyObject *result_of(Outcome outcome) {
    if (outcome == OUT_OF_BOUNDS) return PyErr_Format(PyExc_ValueError, "a kernel's indices are out of bounds");
    return outcome == OUT_OF_MEMORY ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

PyObject *launch(Kernel kernel, const void *work, size_t size) {
    if (!recording) {
        Outcome outcome;
        WITHOUT_GIL(outcome = kernel(work));
        return result_of(outcome);
    }
    Call call = {kernel};
    memcpy(call.work, work, size);
    return PyObject_CallMethod(recording, "extend", "N", PyBytes_FromStringAndSize((char *)&call, sizeof call));
}

static PyObject *py_record(PyObject *self, PyObject *step) {
    REQUIRE(!recording);
    PyObject *tape = recording = PyByteArray_FromStringAndSize(NULL, 0);
    PyObject *result = tape ? PyObject_CallNoArgs(step) : NULL;
    recording = NULL;
    PyObject *both = result ? Py_BuildValue("NN", PyBytes_FromObject(tape), result) : NULL;
    Py_XDECREF(tape);
    return both;
}

static void run_calls(void *argument) {
    Replay *replay = argument;
    for (size_t i = 0; i < replay->count && replay->outcome == DONE; i++) {
        Call call;
        memcpy(&call, replay->calls + i * sizeof call, sizeof call);
        replay->outcome = call.kernel(call.work);
    }
}

static PyObject *py_replay(PyObject *self, PyObject *tape) {
    REQUIRE(PyBytes_Check(tape) && PyBytes_Size(tape) % sizeof(Call) == 0);
    Replay replay = {PyBytes_AsString(tape), PyBytes_Size(tape) / sizeof(Call), DONE};
    WITHOUT_GIL(with_team(run_calls, &replay));
    return result_of(replay.outcome);
}

static PyObject *py_seconds(PyObject *self, PyObject *unused) { return PyFloat_FromDouble(kernel_seconds); }

PyMethodDef tape_methods[] = {
    {"record", py_record, METH_O, "record(step): its tape and its result. Nothing is computed"},
    {"replay", py_replay, METH_O, "replay(tape)"},
    {"seconds", py_seconds, METH_NOARGS, "seconds(): how long this thread's calls have been in kernels"},
    {NULL},
};
