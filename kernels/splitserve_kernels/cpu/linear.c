// A projection of a few tokens, with the norm before it and the gate or residual after it.

// A tile's sums, of TILE_ROWS by TILE_TOKENS, must fit the vector registers.
#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 4 };
#else
enum { LANES = 8, TILE_ROWS = 2 };
#endif
enum { TILE_TOKENS = 4, LONE_TOKEN_ROWS = 4, BLOCK_ROWS = 16 };

#include "vectors.h"
#include "amx.h"

_Static_assert(+AMX_ROWS == BLOCK_ROWS, "both kinds of product fill the same blocks");

// Inlined, so that its sizes are constants. Every size adds in the same order, so a batch changes no token's result.
static inline __attribute__((always_inline)) void multiply_tile(
    const float *inputs, const bfloat16 *weights, long num_inputs, int num_tokens, int num_rows, float *results
) {
    Floats sums[TILE_TOKENS][LONE_TOKEN_ROWS] = {};
    // Short rows side by side defeat the CPU's own prefetcher. So this tile of the next block is fetched, in order.
    const bfloat16 *ahead = weights + BLOCK_ROWS * num_inputs;
    for (long i = 0; i + SPAN <= num_inputs; i += SPAN)
        for (int row = 0; row < num_rows; row++, ahead += SPAN) {
            __builtin_prefetch(ahead, 0, 2);
            Pairs pairs = *(const Pairs *)(weights + row * num_inputs + i);
            for (int token = 0; token < num_tokens; token++) {
                const Floats *span = (const Floats *)(inputs + token * num_inputs + i);
                sums[token][row] += evens_of(pairs) * span[0];
                sums[token][row] += odds_of(pairs) * span[1];
            }
        }
    for (int token = 0; token < num_tokens; token++)
        for (int row = 0; row < num_rows; row++) results[token * BLOCK_ROWS + row] = sum_lanes(sums[token][row]);
}

// `results` is [token, BLOCK_ROWS].
static void multiply_block(
    const float *inputs, const bfloat16 *weights, long num_inputs, int num_tokens, int num_rows, float *results
) {
    for (int token = 0; token < num_tokens;) {
        int is_tile = num_rows == BLOCK_ROWS && token + TILE_TOKENS <= num_tokens;
        const float *own = inputs + token * num_inputs;
        float *sums = results + token * BLOCK_ROWS;
        if (is_tile)
            for (int row = 0; row < BLOCK_ROWS; row += TILE_ROWS)
                multiply_tile(own, weights + row * num_inputs, num_inputs, TILE_TOKENS, TILE_ROWS, sums + row);
        else if (num_rows == BLOCK_ROWS)
            for (int row = 0; row < BLOCK_ROWS; row += LONE_TOKEN_ROWS)
                multiply_tile(own, weights + row * num_inputs, num_inputs, 1, LONE_TOKEN_ROWS, sums + row);
        else
            for (int row = 0; row < num_rows; row++)
                multiply_tile(own, weights + row * num_inputs, num_inputs, 1, 1, sums + row);
        token += is_tile ? TILE_TOKENS : 1;
    }
    for (long token = 0; token < num_tokens; token++)
        for (long i = num_inputs / SPAN * SPAN; i < num_inputs; i++)
            for (int row = 0; row < num_rows; row++)
                results[token * BLOCK_ROWS + row] += inputs[token * num_inputs + i] * widen(weights[row * num_inputs + i]);
}

// With `ups`, the sums are their gates.
static inline void finish(float *sums, const float *ups, int adds, int num_rows, bfloat16 *outputs) {
    if (ups)
        for (int row = 0; row < num_rows; row++) sums[row] *= ups[row] / (1 + exponential(-sums[row]));
    if (adds)
        for (int row = 0; row < num_rows; row++) sums[row] += widen(outputs[row]);
    for (int row = 0; row < num_rows; row++) outputs[row] = narrow(sums[row]);
}

// `scratch` has room for the inputs as floats, and for AMX_TOKENS more. With `gated`, an output has two rows of weights.
void linear(
    const bfloat16 *inputs, const bfloat16 *weights, const bfloat16 *bias, const bfloat16 *gains, float *scratch,
    bfloat16 *outputs, float eps, int num_tokens, int num_inputs, int num_outputs, int gated, int adds, int has_amx
) {
    int uses_amx = has_amx && fits_amx(num_inputs, num_outputs);
    bfloat16 *packed = (bfloat16 *)(scratch + num_inputs);
    for (long token = 0; token < num_tokens; token++) {
        float *widened = uses_amx ? scratch : scratch + token * num_inputs;
        widen_normed(inputs + token * num_inputs, gains, eps, num_inputs, widened);
        uses_amx ? pack_token(widened, token, num_inputs, packed) : evens_before_odds(widened, num_inputs);
    }
    #pragma omp parallel
    {
        if (uses_amx) take_tiles();
        #pragma omp for schedule(static) nowait
        for (long first = 0; first < num_outputs; first += BLOCK_ROWS) {
            int num_rows = num_outputs - first < BLOCK_ROWS ? num_outputs - first : BLOCK_ROWS;
            float sums[2][num_tokens][BLOCK_ROWS];
            for (long half = 0; half <= gated; half++) {
                long first_row = half * num_outputs + first;
                const bfloat16 *block = weights + first_row * num_inputs;
                if (uses_amx) multiply_packed(packed, block, num_inputs, num_tokens, *sums[half]);
                else multiply_block(scratch, block, num_inputs, num_tokens, num_rows, *sums[half]);
                for (int token = 0; bias && token < num_tokens; token++)
                    for (int row = 0; row < num_rows; row++) sums[half][token][row] += widen(bias[first_row + row]);
            }
            for (long token = 0; token < num_tokens; token++)
                finish(sums[0][token], gated ? sums[1][token] : 0, adds, num_rows, outputs + token * num_outputs + first);
        }
        if (uses_amx) release_tiles();
    }
}
