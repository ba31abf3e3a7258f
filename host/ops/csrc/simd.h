// Vectors of floats. This is the only file that knows about instruction sets.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// ACCUMULATORS is how many vector registers a tile may fill with sums.
#if defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, ACCUMULATORS = 12 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, ACCUMULATORS = 24 };
#else
enum { LANES = 4, ACCUMULATORS = 12 };
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));

// Adding this rounds a float to a whole number, and leaves that number in the sum's lowest bits.
#define ROUNDER 0x1.8p23f

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// Loads min(count, LANES) floats, and puts `fill` in the other lanes.
INLINE vec load_some(const float *from, int count, float fill) {
    if (count >= LANES) return load(from);
    vec v = splat(fill);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float *to, vec v, int count) {
    if (count >= LANES) store(to, v);
    else
        for (int i = 0; i < count; i++) to[i] = v[i];
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// A mask that is set in lane i if bit i is.
INLINE ivec lane_bits(uint32_t bits) {
    uvec each;
    UNROLL for (int i = 0; i < LANES; i++) each[i] = 1u << i;
    return (each & bits) != 0;
}

// a * b + c
INLINE vec fused(vec a, vec b, vec c) {
#if defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// The larger of each pair, and `b` where `a` is NaN.
INLINE vec larger(vec a, vec b) {
#if defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec magnitude(vec v) { return (vec)((uvec)v & 0x7fffffff); }

// Float16 values must be finite.
INLINE vec load_half(const void *from) {
    hvec half;
    memcpy(&half, from, sizeof half);
#if defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)half);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)half);
#else
    const uvec bits = __builtin_convertvector(half, uvec), unsigned_bits = (bits & 0x7fff) << 13;
    const vec normal = (vec)(unsigned_bits + (112 << 23));  // The exponents' biases are 15 and 127.
    const vec tiny = (vec)(unsigned_bits + (113 << 23)) - 0x1p-14f;
    return (vec)((uvec)choose((bits & 0x7c00) == 0, tiny, normal) | (bits & 0x8000) << 16);
#endif
}

INLINE float lane_sum(vec v) {
    float sum = v[0];
    UNROLL for (int i = 1; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float lane_max(vec v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
    return top;
}

// e^x for x <= 0, to about 2e-7. It is exactly 0 below -50, so that no product is denormal.
INLINE vec exp_negative(vec x) {
    const vec shifted = fused(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    const vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    vec series = fused(splat(1.0f / 720), r, splat(1.0f / 120));
    series = fused(series, r, splat(1.0f / 24));
    series = fused(series, r, splat(1.0f / 6));
    series = fused(series, r, splat(0.5f));
    series = fused(series, r, splat(1.0f));
    series = fused(series, r, splat(1.0f));
    return (vec)(((uvec)series + ((uvec)shifted << 23)) & (uvec)(x > -50.0f));
}

// The sum of a[i] * b[i].
INLINE float dot(const float *a, const float *b, int count) {
    vec sums = {0};
    for (int i = 0; i < count; i += LANES)
        sums = fused(load_some(a + i, count - i, 0), load_some(b + i, count - i, 0), sums);
    return lane_sum(sums);
}

// The largest of `count` floats, ignoring NaNs.
INLINE float largest(const float *x, int count) {
    vec even = splat(-__builtin_inff()), odd = even;
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = larger(load(x + i), even);
        odd = larger(load(x + i + LANES), odd);
    }
    for (; i < count; i += LANES) even = larger(load_some(x + i, count - i, -__builtin_inff()), even);
    return lane_max(larger(even, odd));
}
