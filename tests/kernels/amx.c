// Carries out the AMX instructions that the kernels use, as Intel's manual defines them. Where a
// processor would fault, it aborts. The emulated processor of avx512.c has no AMX of its own.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) || (fputs("AMX needs " #condition "\n", stderr), abort(), 0))

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes;
static uint8_t tiles[TILES][ROWS][ROW_BYTES];
static bool granted;

// The kernels are built to call this for `syscall`.
long grant_amx(long number, ...) {
    syscall(number, 0x1023, 18);  // In case this processor has AMX.
    granted = true;
    return 0;
}

static void configure(const void *from) {
    memcpy(&shapes, from, sizeof shapes);
    memset(tiles, 0, sizeof tiles);
    REQUIRE(shapes.palette == 1 && !memcmp(shapes.reserved, (char[15]){0}, 15));
    for (int i = 0; i < 16; i++) {
        REQUIRE(shapes.rows[i] <= (i < TILES ? ROWS : 0) && shapes.row_bytes[i] <= ROW_BYTES);
        REQUIRE(!shapes.rows[i] == !shapes.row_bytes[i]);
    }
}

static int usable(int tile) {
    REQUIRE(granted && shapes.palette && tile < TILES && shapes.rows[tile] && shapes.row_bytes[tile] % 4 == 0);
    return tile;
}

static void move(int tile, char *memory, int64_t step, bool loading) {
    for (int r = 0; r < shapes.rows[tile]; r++, memory += step)
        if (loading) memcpy(tiles[tile][r], memory, shapes.row_bytes[tile]);
        else memcpy(memory, tiles[tile][r], shapes.row_bytes[tile]);
}

static void add_products(int c, int a, int b, bool a_signed, bool b_signed) {
    REQUIRE(c != a && c != b && a != b && shapes.rows[c] == shapes.rows[a]);
    REQUIRE(shapes.row_bytes[a] == 4 * shapes.rows[b] && shapes.row_bytes[c] == shapes.row_bytes[b]);
    for (int m = 0; m < shapes.rows[c]; m++)
        for (int n = 0; n < shapes.row_bytes[c]; n += 4) {
            uint32_t sum;
            memcpy(&sum, &tiles[c][m][n], sizeof sum);
            for (int k = 0; k < shapes.row_bytes[a]; k++) {
                const uint8_t x = tiles[a][m][k], w = tiles[b][k / 4][n + k % 4];
                sum += (a_signed ? (int8_t)x : x) * (b_signed ? (int8_t)w : w);
            }
            memcpy(&tiles[c][m][n], &sum, sizeof sum);
        }
}

// Returns the instruction's length, or 0 if it is not one of AMX. Each has a VEX prefix of 3 bytes.
int run_amx(const uint8_t *code, const uint64_t registers[16]) {
    if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[3] != 0x49 && code[3] != 0x4b && code[3] != 0x5e)) return 0;
    const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, mode = code[4] >> 6;
    const int reg = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), has_index = mode != 3 && (code[4] & 7) == 4;
    const int base = (code[4 + has_index] & 7) | (~code[1] >> 2 & 8);
    const int index = has_index ? (code[5] >> 3 & 7) | (~code[1] >> 3 & 8) : 4;
    REQUIRE(mode != 2 && (mode || base % 8 != 5));  // The kernels write no long displacement.
    char *memory = (char *)registers[base] + (mode == 1 ? (int8_t)code[5 + has_index] : 0);

    if (code[3] == 0x5e) add_products(usable(reg), usable(base), usable(third), prefix >= PREFIX_F3, prefix % 2);
    else if (code[3] == 0x4b) move(usable(reg), memory, index == 4 ? 0 : registers[index] << (code[5] >> 6), prefix != PREFIX_F3);
    else if (prefix == PREFIX_F2) memset(tiles[usable(reg)], 0, sizeof *tiles);
    else if (mode == 3) memset(&shapes, 0, sizeof shapes);
    else configure(memory);
    return 5 + has_index + (mode == 1);
}
