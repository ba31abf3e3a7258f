// Chunks of weights that are unpacked into the L1 cache, and the matrix unit that may multiply them.
#pragma once
#include "coded.h"

// UNIT_ROWS is how many rows the unit takes at once.
#if defined(__AVX512VNNI__) && defined(__linux__) && __GNUC__ >= 11
#define AMX
enum { UNIT_ROWS = 16 };
#elif defined(__ARM_FEATURE_DOTPROD) && defined(__linux__) && __GNUC__ >= 10
#define I8MM
enum { UNIT_ROWS = 4 };
#else
enum { UNIT_ROWS = TILE_ROWS };
#endif

enum { CHUNK_BYTES = 20 << 10 };

typedef struct {
    Factors factors;
    uvec quads[WIDE_SUMS ? 1 : 2][QUADS][PANEL_VECS];  // By pass.
} Unpacked;

// Unpacked weights, and the packed memory that a tile prefetches as it goes through them.
typedef struct {
    void *weights;
    int groups;
    const char *ahead;
    int ahead_step;
} WeightChunk;

INLINE void prefetch(const char *at) { __builtin_prefetch(at, 0, 2); }

INLINE void prefetch_share(WeightChunk chunk, int group) {
    for (int at = 0; at < chunk.ahead_step; at += CACHE_LINE) prefetch(chunk.ahead + group * chunk.ahead_step + at);
}

// UNIT_ROWS rows of a band. The last tile overlaps the one before it, so as not to read past the end.
typedef struct {
    RowSums *sums;
    int done;  // Rows that the tile before has had, whose sums must stay.
    const char *x;
    size_t x_step, group_step;
} UnitTile;

INLINE UnitTile unit_tile(Band band, int next_row, int first_group, size_t group_step) {
    const int row = min(next_row, band.rows - UNIT_ROWS);
    return (UnitTile){band.sums + row, next_row - row, band.x + row * band.x_step + first_group * group_step, band.x_step, group_step};
}

INLINE const Group *group_in(UnitTile tile, int row, int group) {
    return (const Group *)(tile.x + row * tile.x_step + group * tile.group_step);
}

// The chunk begins at the rows' group `first`. Without a coding, the matrix is in int8.
void multiply_chunk_in_unit(Band band, int first, WeightChunk chunk, const Coding *coding);
