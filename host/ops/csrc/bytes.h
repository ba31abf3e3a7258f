// Sums of products of bytes. A lane holds four bytes, and its sum is that of their four products.
//
// Without a dot-product instruction, a lane keeps two sums of 16 bits: one for its first two bytes
// and one for its last two. quantize.c chooses scales so that a group overflows neither.
#pragma once
#include "simd.h"

typedef uint8_t bvec __attribute__((vector_size(LANES * 4)));
typedef int16_t svec __attribute__((vector_size(LANES * 4)));
typedef uint16_t usvec __attribute__((vector_size(LANES * 4)));

// x86 multiplies unsigned bytes by signed ones, so weights are stored with 128 added, which flips
// their top bit. A sum then starts at -128 times the inputs, and may wrap round on its way.
#if defined(__AVX2__)
static const uint32_t WEIGHT_FLIP = 0x80808080;
#else
static const uint32_t WEIGHT_FLIP = 0;
#endif

INLINE uvec add_products(uvec sums, uvec weights, uvec inputs) {
#if defined(__AVX512VNNI__)
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
    sums = (uvec)((usvec)sums + (usvec)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    HIDE(sums);  // Or the compiler multiplies everything first, and spills it.
    return sums;
#elif defined(__ARM_FEATURE_DOTPROD)
    return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
    const svec even = ((svec)((usvec)weights << 8) >> 8) * ((svec)((usvec)inputs << 8) >> 8);
    return (uvec)((usvec)sums + (usvec)even + (usvec)(((svec)weights >> 8) * ((svec)inputs >> 8)));
#endif
}

INLINE vec total_of(uvec sums) {
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
    const ivec total = (ivec)sums;
#elif defined(__AVX2__)
    const ivec total = (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#else
    const ivec total = ((ivec)(sums << 16) >> 16) + ((ivec)sums >> 16);
#endif
    return __builtin_convertvector(total, vec);
}
