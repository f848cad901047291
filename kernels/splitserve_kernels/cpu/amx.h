// Products on Intel's matrix unit. A tile is 16 rows of 64 bytes: weights as they lie in memory, or packed tokens.

enum { AMX_ROWS = 16, AMX_TOKENS = 16, AMX_INPUTS = 32, AMX_ROW_BYTES = 64 };

#ifdef __AMX_BF16__
#include <immintrin.h>

static int fits_amx(int num_inputs, int num_outputs) { return num_inputs % AMX_INPUTS == 0 && num_outputs % AMX_ROWS == 0; }

// Tile 0 has the sums, 1 the weights and 2 the tokens. Each thread has tiles of its own.
static void take_tiles(void) {
    static const struct { uint8_t palette, unused[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } config = {
        .palette = 1, .row_bytes = {[0 ... 2] = AMX_ROW_BYTES}, .rows = {[0 ... 2] = AMX_ROWS},
    };
    _tile_loadconfig(&config);
}

static void release_tiles(void) { _tile_release(); }

// `packed` is [block of tokens, pair of inputs, token, 2]. Where a block has no token, the sums are never read.
static void pack_token(const float *values, long token, long num_inputs, bfloat16 *packed) {
    packed += token / AMX_TOKENS * AMX_TOKENS * num_inputs + token % AMX_TOKENS * 2;
    for (long i = 0; i < num_inputs; i += 2)
        packed[i * AMX_TOKENS] = narrow(values[i]), packed[i * AMX_TOKENS + 1] = narrow(values[i + 1]);
}

// `results` is [token, AMX_ROWS].
static void multiply_packed(
    const bfloat16 *packed, const bfloat16 *weights, long num_inputs, int num_tokens, float *results
) {
    for (int first = 0; first < num_tokens; first += AMX_TOKENS) {
        const bfloat16 *ahead = weights + AMX_ROWS * num_inputs;
        _tile_zero(0);
        for (long i = 0; i < num_inputs; i += AMX_INPUTS) {
            for (int row = 0; row < AMX_ROWS; row++, ahead += AMX_INPUTS) __builtin_prefetch(ahead, 0, 2);
            _tile_loadd(1, weights + i, num_inputs * sizeof *weights);
            _tile_loadd(2, packed + first * num_inputs + i * AMX_TOKENS, AMX_ROW_BYTES);
            _tile_dpbf16ps(0, 1, 2);
        }
        float sums[AMX_ROWS][AMX_TOKENS];
        _tile_stored(0, sums, AMX_ROW_BYTES);
        for (int token = first; token < num_tokens && token < first + AMX_TOKENS; token++)
            for (int row = 0; row < AMX_ROWS; row++) results[token * AMX_ROWS + row] = sums[row][token - first];
    }
}
#else
#define fits_amx(...) 0
#define take_tiles() (void)0
#define release_tiles() (void)0
#define pack_token(...) (void)0
#define multiply_packed(...) (void)0
#endif
