// Vectors. Only this file, bytes.h and the matrix unit know about instruction sets.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// ACCUMULATORS is how many vector registers a tile may fill with sums.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, ACCUMULATORS = 12 };
#elif defined(__AVX2__)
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

// Keeps a vector in a register, and its value from the compiler.
#if defined(__AVX512F__)
#define HIDE(v) __asm__ volatile("" : "+v"(v))
#elif defined(__x86_64__)
#define HIDE(v) __asm__ volatile("" : "+x"(v))
#elif defined(__aarch64__)
#define HIDE(v) __asm__ volatile("" : "+w"(v))
#else
#define HIDE(v) __asm__ volatile("" : "+m"(v))
#endif

// A moment's rest in a loop that waits for another thread.
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// The ends of rows are rare, and inlined they would be most of the code.
#define RARE static __attribute__((noinline, unused))
RARE vec load_few(const float *from, int count, float fill) {
    vec v = splat(fill);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

RARE void store_few(float *to, vec v, int count) {
    for (int i = 0; i < count; i++) to[i] = v[i];
}

// Loads min(count, LANES) floats, and puts `fill` in the other lanes.
INLINE vec load_some(const float *from, int count, float fill) {
    if (count >= LANES) return load(from);
    return load_few(from, count, fill);
}

INLINE void store_some(float *to, vec v, int count) {
    if (count >= LANES) store(to, v);
    else store_few(to, v, count);
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec only(ivec mask, vec v) { return (vec)(mask & (ivec)v); }

// A mask that is set in lane i if bit i is.
INLINE ivec lane_bits(uint32_t bits) {
    uvec each;
    UNROLL for (int i = 0; i < LANES; i++) each[i] = 1u << i;
    return (each & bits) != 0;
}

// The reverse.
INLINE uint32_t bits_of(ivec mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((vec)mask);
#else
    const ivec each = mask & (ivec){1, 2, 4, 8};
    return each[0] | each[1] | each[2] | each[3];
#endif
}

// a * b + c
INLINE vec fused(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// The larger of each pair, and `b` where `a` is NaN.
INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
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
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)half);
#elif defined(__AVX2__)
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
    UNROLL for (int gap = LANES / 2; gap; gap /= 2) {
        ivec across;
        UNROLL for (int i = 0; i < LANES; i++) across[i] = i ^ gap;
        v = larger(v, __builtin_shuffle(v, across));
    }
    return v[0];
}

// e^x for x <= 0, to about 2e-7. It is exactly 0 below -50, so that no product is denormal.
// Several vectors go in step, since each operation waits for the one before it.
enum { MOST_IN_STEP = 8 };
INLINE void exps_negative(vec *x, int count) {
    static const float SERIES[] = {0.00829030201f, 0.0418979339f, 0.166676357f, 0.499991506f, 0.999999702f, 1};
    vec shifted[MOST_IN_STEP], r[MOST_IN_STEP], sum[MOST_IN_STEP];
#define EACH UNROLL for (int i = 0; i < count; i++)
    EACH shifted[i] = fused(x[i], splat(1.44269504f), splat(ROUNDER));
    EACH r[i] = fused(shifted[i] - ROUNDER, splat(-0.693359375f), x[i]);
    EACH r[i] = fused(shifted[i] - ROUNDER, splat(2.12194440e-4f), r[i]);
    EACH sum[i] = splat(SERIES[0]);
    UNROLL for (int term = 1; term < 6; term++) EACH sum[i] = fused(sum[i], r[i], splat(SERIES[term]));
    EACH x[i] = (vec)(((uvec)sum[i] + ((uvec)shifted[i] << 23)) & (uvec)(x[i] > -50.0f));
#undef EACH
}

INLINE vec exp_negative(vec x) {
    exps_negative(&x, 1);
    return x;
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
