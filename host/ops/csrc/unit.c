// Integer matmuls on the processor's matrix unit. amx.h and i8mm.h each supply the same functions.
#include "unit.h"

#if defined(AMX) || defined(I8MM)
#if defined(AMX)
#include "amx.h"
#else
#include "i8mm.h"
#endif

enum { FEWEST_ROWS = 16 };
static bool in_use;

const char *use_matrix_unit(bool wanted) {
    in_use = wanted && claim_unit();
    return in_use ? UNIT_NAME : NULL;
}

bool suits_unit(const Linear *l) {
    if (!in_use || l->rows < FEWEST_ROWS) return false;
#if defined(AMX)
    if (l->matrix.type == INT16) return l->matrix.inputs % STEP_INPUTS == 0;
#endif
    return l->matrix.type == INT8 || (l->matrix.type == CODED && !l->matrix.coding.fp8);
}

UNIT_TARGET void multiply_chunk_in_unit(Band band, int first, WeightChunk chunk, const Coding *c) {
    const bool halves = c && c->group_scales == 2;
    begin_chunk(chunk, halves);
    for (int row = 0; row < band.rows; row += UNIT_ROWS, chunk.ahead += chunk.groups * chunk.ahead_step) {
        const UnitTile tile = unit_tile(band, row, first, c ? sizeof(CodedInputs) : sizeof(Group));
        if (halves) multiply_tile(tile, chunk, true, false);
        else if (c && has_offsets(c)) multiply_tile(tile, chunk, false, true);
        else multiply_tile(tile, chunk, false, false);
    }
}

static void multiply_int8(Band band, const GroupPanel *panel, int groups) {
    enum { MOST = CHUNK_BYTES / sizeof(Unpacked) };
    Unpacked room[MOST];
    const int share = ceil_div(sizeof *panel, ceil_div(band.rows, UNIT_ROWS));
    for (int first = 0; first < groups; first += MOST) {
        const int count = min(MOST, groups - first);
        for (int g = 0; g < count; g++, panel++) {
            memcpy(room[g].quads, panel->quads, sizeof panel->quads);
            UNROLL for (int v = 0; v < PANEL_VECS; v++)
                room[g].factors.scales[0][v] = load_panel((const char *)panel->scales, v, BFLOAT16);
        }
        multiply_chunk_in_unit(band, first, (WeightChunk){room, count, (const char *)panel, share}, NULL);
    }
}

void multiply_in_unit(Band band, const Matrix *matrix, const char *panel) {
    if (matrix->type == CODED) multiply_coded(band, &matrix->coding, panel);
    if (matrix->type == INT8) multiply_int8(band, (const GroupPanel *)panel, ceil_div(matrix->inputs, GROUP));
#if defined(AMX)
    if (matrix->type == INT16) multiply_int16(band, (const WordRow *)panel, words_of(matrix->inputs));
    release_tiles();
#endif
}
#else
const char *use_matrix_unit(bool wanted) { return NULL; }
bool suits_unit(const Linear *l) { return false; }
void multiply_chunk_in_unit(Band band, int first, WeightChunk chunk, const Coding *c) { __builtin_trap(); }
void multiply_in_unit(Band band, const Matrix *matrix, const char *panel) { __builtin_trap(); }
#endif
