// The instructions that amx.h uses, in plain C and for whole tiles only, so that any CPU can test it.

static _Thread_local union { unsigned char bytes[16][64]; bfloat16 pairs[16][16][2]; float sums[16][16]; } tiles[8];

static void _tile_loadconfig(const void *config) {}

static void _tile_release(void) { memset(tiles, 0xFF, sizeof tiles); }

static void _tile_zero(int tile) { memset(tiles + tile, 0, sizeof *tiles); }

static void _tile_loadd(int tile, const void *base, long stride) {
    for (int row = 0; row < 16; row++) memcpy(tiles[tile].bytes[row], (const char *)base + row * stride, 64);
}

static void _tile_stored(int tile, void *base, long stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)base + row * stride, tiles[tile].bytes[row], 64);
}

static void _tile_dpbf16ps(int sums, int left, int right) {
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 32; k++)
            for (int n = 0; n < 16; n++)
                tiles[sums].sums[m][n] +=
                    widen(tiles[left].pairs[m][k / 2][k % 2]) * widen(tiles[right].pairs[k / 2][n][k % 2]);
}
