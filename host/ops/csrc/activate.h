// Activation functions. An element's result does not depend on its lane, as it can in torch.
#pragma once
#include "kernels.h"

// x * sigmoid(gate)
INLINE vec times_sigmoid(vec x, vec gate) {
    const vec e = exp_negative(-magnitude(gate));
    return choose(gate < 0, x * e, x) / (e + 1);
}

INLINE float sigmoid(float x) { return times_sigmoid(splat(1), splat(x))[0]; }

INLINE vec activate(vec x, Activation activation) {
    const float GELU_SLOPE = 1.5957691216f, GELU_CUBIC = 0.044715f;  // The slope is sqrt(8 / pi).
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return times_sigmoid(x, GELU_SLOPE * x * (1 + GELU_CUBIC * x * x));
    case SIGMOID: return times_sigmoid(splat(1), x);
    default: return times_sigmoid(splat(2), x + x) - 1;  // tanh
    }
}
