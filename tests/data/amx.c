/* Stands in for AMX on a CPU without it. It aborts where the CPU would raise a fault. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#pragma GCC visibility push(hidden)

typedef union { uint8_t bytes[64]; uint16_t halves[32]; int32_t sums[16]; float floats[16]; } row;
static _Thread_local struct { int rows, bytes; row data[16]; } tiles[8];

static void require(int condition) { if (!condition) abort(); }

int arch_prctl(int code, unsigned long feature) { return code == 0x1023 && feature == 18 ? 0 : -1; }

void emulated_release(void) { memset(tiles, 0, sizeof tiles); }

void emulated_configure(const uint8_t *record) {
    emulated_release();
    for (int at = 0; at < 64; at++) {
        if (at >= 16 && at < 32 && at % 2 == 0) tiles[(at - 16) / 2].bytes = record[at];
        else if (at >= 48 && at < 56) tiles[at - 48].rows = record[at];
        else require(record[at] == (at == 0));
    }
    for (int t = 0; t < 8; t++)
        require(tiles[t].rows <= 16 && tiles[t].bytes <= 64 && !tiles[t].rows == !tiles[t].bytes);
}

void emulated_clear(uint8_t t) {
    require(tiles[t].rows);
    memset(tiles[t].data, 0, sizeof tiles[t].data);
}

void emulated_load(uint8_t t, const char *memory, int64_t pitch) {
    emulated_clear(t);
    for (int r = 0; r < tiles[t].rows; r++)
        memcpy(tiles[t].data + r, memory + r * pitch, tiles[t].bytes);
}

void emulated_stream(uint8_t t, const char *memory, int64_t pitch) { emulated_load(t, memory, pitch); }

void emulated_store(uint8_t t, char *memory, int64_t pitch) {
    require(tiles[t].rows);
    for (int r = 0; r < tiles[t].rows; r++)
        memcpy(memory + r * pitch, tiles[t].data + r, tiles[t].bytes);
}

static float widened(uint16_t half) {
    union { uint32_t word; float number; } both = {half & 0x7F80 ? (uint32_t)half << 16 : 0};
    return both.number;
}

static void multiply(int sum, int left, int right, int pack, int signed_left) {
    require(tiles[sum].rows && sum != left && sum != right && left != right);
    require(tiles[sum].rows == tiles[left].rows && tiles[sum].bytes == tiles[right].bytes);
    require(tiles[left].bytes == 4 * tiles[right].rows);
    for (int r = 0; r < tiles[sum].rows; r++)
        for (int k = 0; k < tiles[right].rows * pack; k++)
            for (int c = 0; c < tiles[sum].bytes / 4; c++) {
                row *total = tiles[sum].data + r, *a = tiles[left].data + r;
                row *b = tiles[right].data + k / pack;
                int at = c * pack + k % pack;
                if (pack == 2) total->floats[c] += widened(a->halves[k]) * widened(b->halves[at]);
                else if (signed_left) total->sums[c] += (int8_t)a->bytes[k] * b->bytes[at];
                else total->sums[c] += (uint32_t)(a->bytes[k] * (int8_t)b->bytes[at]);
            }
}

void emulated_amx_bf16(uint8_t sum, uint8_t left, uint8_t right) { multiply(sum, left, right, 2, 0); }

void emulated_amx_int8(uint8_t sum, uint8_t left, uint8_t right) { multiply(sum, left, right, 4, 0); }

void emulated_amx_int8_signed(uint8_t sum, uint8_t left, uint8_t right) {
    multiply(sum, left, right, 4, 1);
}
