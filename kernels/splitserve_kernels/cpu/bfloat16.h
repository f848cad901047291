#include <math.h>
#include <stdint.h>

typedef uint16_t bfloat16;
typedef union { float value; uint32_t bits; } Float;

static inline float widen(bfloat16 value) { return (Float){.bits = (uint32_t)value << 16}.value; }

// To the nearest, and ties to even.
static inline bfloat16 narrow(float value) {
    uint32_t bits = (Float){.value = value}.bits;
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// An RMS norm, or only the widening if there are no gains.
static inline void widen_normed(const bfloat16 *values, const bfloat16 *gains, float eps, int count, float *wide) {
    float squares = 0;
    #pragma omp simd reduction(+ : squares)
    for (int i = 0; i < count; i++) {
        wide[i] = widen(values[i]);
        squares += wide[i] * wide[i];
    }
    if (!gains) return;
    float scale = 1 / sqrtf(squares / count + eps);
    for (int i = 0; i < count; i++) wide[i] *= scale * widen(gains[i]);
}
