// The layout of a matrix that keeps its checkpoint's codes and scales.
//
// A panel is a run of blocks, and a block is a header and then its groups. Each field has one entry
// for each of the panel's outputs, so that a lane is an output.
//
//   header: scales; offsets or zeros, if any
//   group:  `bits` words of codes; group scales and group offsets, if any
//
// A quad is the codes of four inputs, one in each byte. With 8 bits, a word is a quad. With fewer,
// word i has the low nibbles of quads 2i and 2i + 1. The words after those have the high bits: quad
// q's begin at bit q * (bits - 4) of each byte, and run on into the next word.
#pragma once
#include "tile.h"

enum { WORD_BYTES = 4 * PANEL, NIBBLES = 0x0f0f0f0f, EVERY_BYTE = 0x01010101 };

// The bits of the bytes that are multiplied, which a table widens.
static inline int byte_bits(const Coding *c) { return c->has_table ? 8 : c->bits; }

// Arm's dot product takes signed bytes, so there those of 8 bits have 128 taken off.
static inline bool is_flipped(int bits) { return WIDE_SUMS && !WEIGHT_FLIP && bits == 8; }

static inline const char *header_at(const Coding *c, const char *panel, int group) {
    return panel + group / c->block_groups * (header_bytes(c) + (size_t)c->block_groups * group_bytes(c));
}

static inline const char *group_at(const Coding *c, const char *panel, int group) {
    return header_at(c, panel, group) + header_bytes(c) + (size_t)(group % c->block_groups) * group_bytes(c);
}

// Quad `q` of vector `v` of a group.
INLINE uvec read_quad(const char *group, int q, int v, int bits) {
    const char *words = group + v * sizeof(vec);
    if (bits == 8) return (uvec)load(words + q * WORD_BYTES);
    const uvec low = (uvec)load(words + q / 2 * WORD_BYTES) >> q % 2 * 4 & NIBBLES;
    if (bits == 4) return low;
    const int at = q * (bits - 4), shift = at % 8 - 4;
    const uvec high = (uvec)load(words + (4 + at / 8) * WORD_BYTES);
    return low | ((shift < 0 ? high << -shift : high >> shift) & ((1u << bits) - 16) * EVERY_BYTE);
}

// The same, as `add_products` takes it.
INLINE uvec read_weights(const Coding *c, const char *group, int q, int v, int bits, bool has_table) {
    const uvec codes = read_quad(group, q, v, bits), bytes = has_table ? look_up(c->table, codes) : codes;
    return is_flipped(has_table ? 8 : bits) ? bytes ^ 0x80808080 : bytes;
}

// Byte `i` of a quad, as a float8 with 4 bits of exponent and 3 of mantissa.
INLINE vec float8_of(uvec quad, int i) { return (vec)((ivec)(quad << (24 - 8 * i)) >> 4 & (int)0x87f00000) * 0x1p120f; }

INLINE vec read_floats(const char *at, int v, Type type) {
    if (type == FLOAT32) return load(at + v * sizeof(vec));
    if (type == FLOAT16) return load_half(at + v * sizeof(hvec));
    hvec half;
    memcpy(&half, at + v * sizeof half, sizeof half);
    return (vec)(__builtin_convertvector(half, uvec) << 16);
}

INLINE vec read_bytes(const char *at, int v, bool is_signed) {
    return __builtin_convertvector(load_bytes(at + v * LANES, is_signed), vec);
}

// A weight is (code - the coding's zero) * scale + offset. A half's scale is its group's, unless
// the coding has one for each.
typedef struct {
    vec scales[2][PANEL_VECS], offsets[PANEL_VECS];
} Factors;

static inline bool has_offsets(const Coding *c) { return c->offsets || c->zeros; }

// A block's, which are also those of its groups if they have none of their own.
INLINE Factors read_header(const Coding *c, const char *header) {
    const char *more = header + PANEL * type_size(c->scale_type);
    Factors f;
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        f.scales[0][v] = f.scales[1][v] = read_floats(header, v, c->scale_type);
        f.offsets[v] = c->offsets ? read_floats(more, v, c->scale_type) : c->zeros ? -read_bytes(more, v, false) * f.scales[0][v] : splat(0);
    }
    return f;
}

INLINE Factors read_factors(const Coding *c, Factors block, const char *group, bool halves) {
    const char *at = group + c->bits * WORD_BYTES;
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        if (c->group_scales) {
            block.scales[0][v] *= read_bytes(at, v, true);
            if (halves) block.scales[1][v] *= read_bytes(at + PANEL, v, true);
            if (!halves && c->zeros) block.offsets[v] *= read_bytes(at, v, true);
        }
        if (!halves && c->group_offsets) block.offsets[v] *= read_bytes(at + c->group_scales * PANEL, v, true);
    }
    return block;
}
