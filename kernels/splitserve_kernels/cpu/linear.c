// A projection of a few tokens, with the norm before it and the gate or residual after it.

// A tile's sums, of TILE_ROWS by TILE_TOKENS, must fit the vector registers.
#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 4 };
#else
enum { LANES = 8, TILE_ROWS = 2 };
#endif
enum { TILE_TOKENS = 4, LONE_TOKEN_ROWS = 4, BLOCK_ROWS = 16 };

#include "vectors.h"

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
    const float *inputs, const bfloat16 *weights, const bfloat16 *bias, long num_inputs, int num_tokens, int num_rows,
    float *results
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
    for (int token = 0; token < num_tokens; token++) {
        float *sums = results + token * BLOCK_ROWS;
        for (long i = num_inputs / SPAN * SPAN; i < num_inputs; i++)
            for (int row = 0; row < num_rows; row++)
                sums[row] += inputs[token * num_inputs + i] * widen(weights[row * num_inputs + i]);
        for (int row = 0; bias && row < num_rows; row++) sums[row] += widen(bias[row]);
    }
}

// `widened` has room for the inputs. With `gated`, there are two rows of weights for each output.
void linear(
    const bfloat16 *inputs, const bfloat16 *weights, const bfloat16 *bias, const bfloat16 *gains, float *widened,
    bfloat16 *outputs, float eps, int num_tokens, int num_inputs, int num_outputs, int gated, int adds
) {
    for (long token = 0; token < num_tokens; token++) {
        widen_normed(inputs + token * num_inputs, gains, eps, num_inputs, widened + token * num_inputs);
        evens_before_odds(widened + token * num_inputs, num_inputs);
    }
    #pragma omp parallel for schedule(static)
    for (long first = 0; first < num_outputs; first += BLOCK_ROWS) {
        int num_rows = num_outputs - first < BLOCK_ROWS ? num_outputs - first : BLOCK_ROWS;
        float sums[2][num_tokens][BLOCK_ROWS];
        for (long half = 0; half <= gated; half++) {
            long row = half * num_outputs + first;
            const bfloat16 *block = weights + row * num_inputs;
            multiply_block(widened, block, bias ? bias + row : 0, num_inputs, num_tokens, num_rows, *sums[half]);
        }
        for (long token = 0; token < num_tokens; token++) {
            bfloat16 *own = outputs + token * num_outputs + first;
            float *sum = sums[0][token];
            if (gated)
                for (int row = 0; row < num_rows; row++) sum[row] *= sums[1][token][row] / (1 + exponential(-sum[row]));
            if (adds)
                for (int row = 0; row < num_rows; row++) sum[row] += widen(own[row]);
            for (int row = 0; row < num_rows; row++) own[row] = narrow(sum[row]);
        }
    }
}
