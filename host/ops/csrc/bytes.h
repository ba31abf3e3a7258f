// Sums of products of bytes. A lane holds four bytes, and its sum is that of their four products.
//
// Without a dot-product instruction, a lane keeps two sums of 16 bits: one for its first two bytes
// and one for its last two. quantize.c chooses scales so that a group overflows neither.
#pragma once
#include <stdbool.h>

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
#elif defined(__AVX512BW__)
    sums = (uvec)((usvec)sums + (usvec)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
    HIDE(sums);
    return sums;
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

// The same for lanes of two 16-bit values, whose sum always has 32 bits.
INLINE uvec add_pair_products(uvec sums, uvec weights, uvec inputs) {
#if defined(__AVX512VNNI__)
    return (uvec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX512BW__)
    sums += (uvec)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
    // From intrinsics, the compiler would copy most sums to other registers in each round.
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)weights, (__m256i)inputs)));
    return sums;
#else
    sums += (uvec)(((ivec)(weights << 16) >> 16) * ((ivec)(inputs << 16) >> 16));
    sums += (uvec)(((ivec)weights >> 16) * ((ivec)inputs >> 16));
#endif
    HIDE(sums);
    return sums;
}

// Whether `add_pair_products` is two instructions, of which the multiply has the fewer units.
#if defined(__AVX2__) && !defined(__AVX512F__)
enum { FEW_MULTIPLIERS = true };
#else
enum { FEW_MULTIPLIERS = false };
#endif

// In each lane, a's low 16 bits and then b's.
INLINE uvec low_halves(uvec a, uvec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (uvec)_mm256_blend_epi16((__m256i)a, (__m256i)(b << 16), 0xaa);
#else
    return (a & 0xffff) | b << 16;
#endif
}

INLINE uvec high_halves(uvec a, uvec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (uvec)_mm256_blend_epi16((__m256i)(a >> 16), (__m256i)b, 0xaa);
#else
    return a >> 16 | (b & 0xffff0000);
#endif
}

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
enum { WIDE_SUMS = true };
#else
enum { WIDE_SUMS = false };
#endif

// A lane's sum in 32 bits.
INLINE ivec widen_sums(uvec sums) {
    if (WIDE_SUMS) return (ivec)sums;
#if defined(__AVX512BW__)
    return (ivec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#else
    return ((ivec)(sums << 16) >> 16) + ((ivec)sums >> 16);
#endif
}

INLINE vec total_of(uvec sums) { return __builtin_convertvector(widen_sums(sums), vec); }

// table[i] for each byte i, which is below 16.
INLINE uvec look_up(const uint8_t table[16], uvec bytes) {
#if defined(__AVX512BW__)
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)bytes);
#elif defined(__AVX2__)
    return (uvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), (__m256i)bytes);
#else
    return (uvec)__builtin_shuffle((bvec)load(table), (bvec)bytes);
#endif
}

// LANES bytes, one to a lane.
INLINE ivec load_bytes(const void *from, bool is_signed) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm_loadu_si128(from);
    return (ivec)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
    const __m128i bytes = _mm_loadl_epi64(from);
    return (ivec)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
    uint32_t word;
    memcpy(&word, from, sizeof word);
    const uvec top = (word + (uvec){0}) << (uvec){24, 16, 8, 0};
    return is_signed ? (ivec)top >> 24 : (ivec)(top >> 24);
#endif
}

// The reverse, for values from -128 to 127.
INLINE void store_bytes(void *to, ivec values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
#else
    typedef int8_t few __attribute__((vector_size(LANES)));
    const few bytes = __builtin_convertvector(values, few);
    memcpy(to, &bytes, sizeof(few));
#endif
}
