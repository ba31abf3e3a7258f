// Moves rows into and out of the layout of coded.h.
#include "coded.h"

INLINE void put(const char *field, int column, const uint8_t *from, int size) {
    memcpy((char *)field + column * size, from, size);
}

INLINE void pack_group(const char *group, int column, const uint8_t *codes, int bits) {
    uint32_t quads[QUADS], words[QUADS] = {0};
    memcpy(quads, codes, sizeof quads);
    UNROLL for (int q = 0; q < QUADS; q++) {
        const int at = q * (bits - 4);
        if (bits == 8) words[q] = quads[q];
        else words[q / 2] |= (quads[q] & NIBBLES) << q % 2 * 4;
        if (bits == 5 || bits == 6) words[4 + at / 8] |= (quads[q] >> 4 & NIBBLES) << at % 8;
    }
    UNROLL for (int i = 0; i < bits; i++) put(group + i * WORD_BYTES, column, (uint8_t *)&words[i], 4);
}

static void pack_header(const CodedRows *work, const char *header, int column, size_t block) {
    const Coding *c = &work->matrix.coding;
    const int size = type_size(c->scale_type);
    put(header, column, work->scales + block * size, size);
    if (c->offsets) put(header + PANEL * size, column, work->offsets + block * size, size);
    if (c->zeros) put(header + PANEL * size, column, work->zeros + block, 1);
}

INLINE void pack_row(const CodedRows *work, const char *at, int row, int bits) {
    const Coding c = work->matrix.coding;
    const int column = row % PANEL;
    size_t block = (size_t)row * ceil_div(c.groups, c.block_groups), group = (size_t)row * c.groups;
    for (int first = 0; first < c.groups; first += c.block_groups) {
        pack_header(work, at, column, block++);
        at += header_bytes(&c);
        for (int g = first; g < min(first + c.block_groups, c.groups); g++, group++, at += group_bytes(&c)) {
            const char *small = at + bits * WORD_BYTES;
            pack_group(at, column, work->codes + group * GROUP, bits);
            for (int i = 0; i < c.group_scales; i++)
                put(small + i * PANEL, column, work->group_scales + group * c.group_scales + i, 1);
            if (c.group_offsets) put(small + c.group_scales * PANEL, column, work->group_offsets + group, 1);
        }
    }
}

static void pack_task(const void *argument, int panel) {
    const CodedRows *work = argument;
    const char *at = panel_at(work->matrix, panel);
    for (int row = panel * PANEL; row < min((panel + 1) * PANEL, work->rows); row++)
        switch (work->matrix.coding.bits) {
        case 4: pack_row(work, at, row, 4); break;
        case 5: pack_row(work, at, row, 5); break;
        case 6: pack_row(work, at, row, 6); break;
        default: pack_row(work, at, row, 8);
        }
}

void pack_coded(const CodedRows *work) { for_each_task(ceil_div(work->rows, PANEL), pack_task, work); }

void unpack_coded_row(const Matrix *matrix, int output, float *row) {
    const Coding *c = &matrix->coding;
    const char *panel = panel_at(*matrix, output / PANEL);
    const int v = output % PANEL / LANES, lane = output % LANES, halves = c->group_scales == 2;
    for (int g = 0; g < c->groups; g++) {
        const char *header = header_at(c, panel, g), *group = group_at(c, panel, g);
        const Factors f = read_factors(c, read_header(c, header), group, halves);
        const int zero = c->zeros ? (uint8_t)header[PANEL * type_size(c->scale_type) + output % PANEL] : c->zero;
        const float offset = c->offsets ? f.offsets[v][lane] : 0;
        for (int i = 0; i < GROUP; i++) {
            const uint32_t input = c->order ? c->order[g * GROUP + i] : g * GROUP + i;
            const uvec quad = read_quad(group, i / 4, v, c->bits);
            const int code = quad[lane] >> i % 4 * 8 & 0xff;
            const float value = c->fp8 ? float8_of(quad, i % 4)[lane] : (c->has_table ? c->table[code] : code) - zero;
            if (input < (uint32_t)matrix->inputs)
                row[input] = value * f.scales[halves && i >= GROUP / 2][v][lane] + offset;
        }
    }
}
