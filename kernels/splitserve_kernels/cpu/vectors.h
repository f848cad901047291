// Arithmetic on LANES floats at once. Whoever includes this defines that number first.

#include <string.h>

#include "bfloat16.h"

enum { SPAN = 2 * LANES };  // the values of bfloat16 in one vector

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef float Quad __attribute__((vector_size(16)));

static inline Floats evens_of(Pairs pairs) { return (Floats)(pairs << 16); }

static inline Floats odds_of(Pairs pairs) { return (Floats)(pairs & 0xFFFF0000); }

// Puts floats in the order in which those two widen each span. What follows the last whole span stays.
static inline void evens_before_odds(float *values, int count) {
    for (float *span = values; span + SPAN <= values + count; span += SPAN) {
        float sorted[SPAN];
        for (int i = 0; i < LANES; i++) sorted[i] = span[2 * i], sorted[LANES + i] = span[2 * i + 1];
        memcpy(span, sorted, sizeof sorted);
    }
}

static inline float sum_lanes(Floats lanes) {
    union { Floats whole; Quad quads[LANES / 4]; } parts = {lanes};
    Quad sum = parts.quads[0];
    for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Unlike expf, it lets a loop be vectorized. It is a power of two, times the series of what is left.
static inline float exponential(float x) {
    const float log2_e = 1.44269504f, ln_2 = 0.69314718f, rounder = 0x1.8p23f;  // whose last bit is worth 1
    Float power = {.value = x * log2_e + rounder};
    float r = x - (power.value - rounder) * ln_2;
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return x < -87 ? 0 : x > 88 ? INFINITY : series * (Float){.bits = (power.bits + 127) << 23}.value;
}
