// Matmul against a coded matrix.
//
// One row unpacks each group in registers. Several unpack a chunk of groups into the L1 cache, and
// then all read it. A group's products are summed as integers, which is exact, and both ways scale
// them in the same order. So they give the same bits. Float8 is unpacked to floats instead.
#include "unit.h"

enum { AHEAD_BYTES = 8 << 10, FEW_ROWS = 32 };

// Walks a panel's groups.
typedef struct {
    const char *at;
    int left;  // In this block.
    Factors block;
} Cursor;

INLINE const char *next_group(Cursor *cursor, const Coding *c) {
    if (!cursor->left) {
        cursor->block = read_header(c, cursor->at);
        cursor->at += header_bytes(c);
        cursor->left = c->block_groups;
    }
    cursor->left--;
    cursor->at += group_bytes(c);
    return cursor->at - group_bytes(c);
}

// How wide the sums take bytes to be. Rare widths count as a larger one, so that fewer tiles are built.
INLINE int summed_bits(int bits, bool halves) { return WIDE_SUMS || bits > 5 + halves ? 8 : halves ? 6 : bits; }

// Without 32-bit sums, bytes of 8 bits go a nibble at a time, since AVX2 would saturate their products.
INLINE int passes_for(int bits) { return !WIDE_SUMS && bits == 8 ? 2 : 1; }

// sums[r] += x[r] * group. Sums of 16 bits are widened before they can overflow.
INLINE void add_group(RowSums *sums, int rows, const CodedInputs *x, size_t x_step, const Unpacked *w,
                      int bits, bool halves, bool offsets) {
    const int count = halves ? QUADS / 2 : QUADS, passes = passes_for(bits);
    const int run = WIDE_SUMS || passes == 2 ? count : min(count, QUADS >> (bits - 4));
#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECS; v++)
    UNROLL for (int half = 0; half <= halves; half++) {
        ivec totals[TILE_ROWS][PANEL_VECS];
        EACH totals[r][v] = (ivec){0};
        UNROLL for (int pass = 0; pass < passes; pass++)
            UNROLL for (int first = half * count; first < (half + 1) * count; first += run) {
                uvec whole[TILE_ROWS][PANEL_VECS];
                EACH whole[r][v] = (WIDE_SUMS ? start_of(&x[r * x_step].group, half) : 0) + (uvec){0};
                UNROLL for (int q = first; q < first + run; q++)
                    EACH whole[r][v] = add_products(whole[r][v], w->quads[pass][q][v], x[r * x_step].group.quads[q] + (uvec){0});
                EACH totals[r][v] += widen_sums(whole[r][v]) << 4 * pass;
                if (rows > 1) __asm__ volatile("" : "+r"(x));  // Or the inputs are kept for the next pass, and spilled.
            }
        EACH {
            const vec scale = w->factors.scales[half][v] * x[r * x_step].group.scale;
            const ivec total = totals[r][v] + (WIDE_SUMS ? 0 : (int32_t)start_of(&x[r * x_step].group, half));
            vec sum = fused(__builtin_convertvector(total, vec), scale, sums[r][v]);
            if (offsets) sum = fused(w->factors.offsets[v], splat(x[r * x_step].total), sum);
            sums[r][v] = sum;
        }
    }
#undef EACH
}

INLINE void unpack_group(Unpacked *out, Cursor *cursor, const Coding *c, int bits, bool has_table, bool halves) {
    const char *group = next_group(cursor, c);
    UNROLL for (int q = 0; q < QUADS; q++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            const uvec bytes = read_weights(c, group, q, v, bits, has_table);
            if (passes_for(summed_bits(has_table ? 8 : bits, halves)) == 1) out->quads[0][q][v] = bytes;
            else UNROLL for (int pass = 0; pass < 2; pass++) out->quads[pass][q][v] = bytes >> 4 * pass & NIBBLES;
        }
    const Factors f = read_factors(c, cursor->block, group, halves);
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        out->factors.scales[0][v] = f.scales[0][v];
        if (halves) out->factors.scales[1][v] = f.scales[1][v];
        else out->factors.offsets[v] = f.offsets[v];
    }
}

// Runs `statement` with the constants BITS and TABLE, and then with HALVES too.
#define CODE_CASE(bits, table, statement)                                                          \
    {                                                                                              \
        enum { BITS = bits, TABLE = table };                                                       \
        statement;                                                                                 \
    }
#define WITH_CODE(c, statement)                                                                    \
    if ((c)->has_table) CODE_CASE(4, true, statement)                                              \
    else if ((c)->bits == 4) CODE_CASE(4, false, statement)                                        \
    else if ((c)->bits == 5) CODE_CASE(5, false, statement)                                        \
    else if ((c)->bits == 6) CODE_CASE(6, false, statement)                                        \
    else CODE_CASE(8, false, statement)
#define WITH_CODING(c, statement)                                                                  \
    if ((c)->group_scales == 2) {                                                                  \
        enum { HALVES = true };                                                                    \
        WITH_CODE(c, statement)                                                                    \
    } else {                                                                                       \
        enum { HALVES = false };                                                                   \
        WITH_CODE(c, statement)                                                                    \
    }

INLINE void one_row(RowSums *out, const CodedInputs *x, const Coding *coding, const char *panel, int bits,
                    bool has_table, bool halves) {
    const Coding c = *coding;
    Cursor cursor = {panel};
    const char *ahead = panel + AHEAD_BYTES - group_bytes(&c);
    RowSums sums;
    UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[v] = (*out)[v];
    for (int g = 0; g < c.groups; g++) {
        Unpacked w;
        for (; ahead < cursor.at + AHEAD_BYTES; ahead += CACHE_LINE) prefetch(ahead);
        unpack_group(&w, &cursor, &c, bits, has_table, halves);
        add_group(&sums, 1, x + g, 0, &w, summed_bits(has_table ? 8 : bits, halves), halves, !halves && has_offsets(&c));
    }
    UNROLL for (int v = 0; v < PANEL_VECS; v++) (*out)[v] = sums[v];
}

INLINE void tile(RowSums *out, int rows, const CodedInputs *x, size_t x_step, WeightChunk chunk, int bits, bool halves,
                 bool offsets) {
    RowSums sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = out[r][v];
    for (int g = 0; g < chunk.groups; g++) {
        prefetch_share(chunk, g);
        add_group(sums, rows, x + g, x_step, (const Unpacked *)chunk.weights + g, bits, halves, offsets);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECS; v++) out[r][v] = sums[r][v];
}

static void integer_tile(RowSums *out, int rows, const CodedInputs *x, WeightChunk chunk, const Coding *c) {
    const int bits = summed_bits(byte_bits(c), c->group_scales == 2), step = c->groups;
#define TILE(...) WITH_ROWS(rows, tile(out, ROWS, x, step, chunk, __VA_ARGS__))
    if (c->group_scales == 2) {
        if (bits == 6) TILE(6, true, false) else TILE(8, true, false)
    } else if (has_offsets(c)) {
        if (bits == 4) TILE(4, false, true) else if (bits == 5) TILE(5, false, true) else TILE(8, false, true)
    } else {
        if (bits == 4) TILE(4, false, false) else if (bits == 5) TILE(5, false, false) else TILE(8, false, false)
    }
#undef TILE
}

INLINE void unpack_float8(vec (*out)[PANEL_VECS], Cursor *cursor, const Coding *c) {
    const char *group = next_group(cursor, c);
    UNROLL for (int v = 0; v < PANEL_VECS; v++)
        for (int q = 0; q < QUADS; q++) {
            const uvec quad = read_quad(group, q, v, 8);
            UNROLL for (int i = 0; i < 4; i++) out[4 * q + i][v] = float8_of(quad, i) * cursor->block.scales[0][v];
        }
}

INLINE void float_tile(RowSums *out, int rows, const float *x, size_t x_step, WeightChunk chunk) {
    const Operand w = {chunk.weights, sizeof(RowSums), 0, chunk.ahead, ceil_div(chunk.ahead_step, GROUP)};
    Sums sums;
    FOR_SUMS(rows, 1) sums[r][p][v] = out[r][v];
    accumulate(sums, rows, 1, FLOAT32, x, x_step, w, chunk.groups * GROUP);
    FOR_SUMS(rows, 1) out[r][v] = sums[r][p][v];
}

static void in_chunks(Band band, const Coding *coding, const char *panel) {
    const Coding c = *coding;
    union {
        Unpacked groups[CHUNK_BYTES / sizeof(Unpacked)];
        RowSums floats[CHUNK_BYTES / sizeof(RowSums)];
    } room;
    // Memory is idle while a chunk is unpacked, which costs more when few rows follow.
    const int rows = band.rows, bytes = rows < FEW_ROWS ? CHUNK_BYTES / 2 : CHUNK_BYTES;
    const int most = bytes / (c.fp8 ? GROUP * sizeof(RowSums) : sizeof(Unpacked));
    const int tiles = ceil_div(rows, band.in_unit ? UNIT_ROWS : TILE_ROWS);
    const int share = ceil_div(coded_panel_bytes(&c), c.groups * tiles);
    Cursor cursor = {panel};
    for (int first = 0; first < c.groups; first += most) {
        const int count = min(most, c.groups - first);
        if (c.fp8) for (int g = 0; g < count; g++) unpack_float8(room.floats + g * GROUP, &cursor, &c);
        else WITH_CODING(&c, for (int g = 0; g < count; g++) unpack_group(room.groups + g, &cursor, &c, BITS, TABLE, HALVES))
        WeightChunk chunk = {&room, count, cursor.at + AHEAD_BYTES / 4, share};
        if (band.in_unit) multiply_chunk_in_unit(band, first, chunk, &c);
        else for (int t = 0; t < tiles; t++, chunk.ahead += count * share) {
            const int row = tile_start(rows, tiles, t), height = tile_start(rows, tiles, t + 1) - row;
            const void *own = band.x + row * band.x_step;
            if (!c.fp8) integer_tile(band.sums + row, height, (const CodedInputs *)own + first, chunk, &c);
            else WITH_ROWS(height, float_tile(band.sums + row, ROWS, (const float *)own + first * GROUP, c.groups * GROUP, chunk))
        }
    }
}

void multiply_coded(Band band, const Coding *c, const char *panel) {
    if (band.rows > 1 || c->fp8) in_chunks(band, c, panel);
    else WITH_CODING(c, one_row(band.sums, (const CodedInputs *)band.x, c, panel, BITS, TABLE, HALVES))
}
