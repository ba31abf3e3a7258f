// Activation functions. An element's result does not depend on its lane, as it can in torch.
#pragma once
#include "kernels.h"

// x * sigmoid(gate)
INLINE vec times_sigmoid(vec x, vec gate) {
    const vec e = exp_negative(-magnitude(gate));
    return choose(gate < 0, x * e, x) / (e + 1);
}

INLINE float sigmoid(float x) { return times_sigmoid(splat(1), splat(x))[0]; }

// x * P(a normal variable < x). The tail is formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
INLINE vec gelu_erf(vec x) {
    static const float SERIES[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const vec t = 1 / fused(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
    vec sum = splat(SERIES[0] / 2);
    UNROLL for (int term = 1; term < 5; term++) sum = fused(sum, t, splat(SERIES[term] / 2));
    const vec tail = sum * t * exp_negative(x * x * -0.5f);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vec activate(vec x, Activation activation) {
    const float GELU_SLOPE = 1.5957691216f, GELU_CUBIC = 0.044715f;  // The slope is sqrt(8 / pi).
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return times_sigmoid(x, GELU_SLOPE * x * (1 + GELU_CUBIC * x * x));
    case GELU_ERF: return gelu_erf(x);
    case SIGMOID: return times_sigmoid(splat(1), x);
    default: return times_sigmoid(splat(2), x + x) - 1;  // tanh
    }
}
