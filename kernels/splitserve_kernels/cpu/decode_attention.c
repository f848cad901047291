// RoPE, the write of KV and attention, for one new token of each entry.

enum { LANES = 8 };  // so that the usual sizes of heads are whole spans

#include "vectors.h"

enum { LINE_VALUES = 32 };  // in a line of the CPU's cache

// One step's entries, and the sizes of their cache: [page, keys or values, KV head, token, channel].
typedef struct {
    const int32_t *page_table, *lengths;  // [entry, page index], [entry]
    int num_entries, table_width, page_size, num_kv_heads;
} Plan;

static void rotate(
    const bfloat16 *head, const bfloat16 *gains, float eps, const float *cos_sin, int head_dim, float *to
) {
    widen_normed(head, gains, eps, head_dim, to);
    for (int i = 0, half = head_dim / 2; i < half; i++) {
        float first = to[i], second = to[half + i];
        to[i] = first * cos_sin[i] - second * cos_sin[half + i];
        to[half + i] = second * cos_sin[i] + first * cos_sin[half + i];
    }
}

// Of a key, counted in heads. Its value lies `num_kv_heads * page_size` further on.
static long key_offset(const Plan *plan, long entry, int kv_head, int position) {
    long page = plan->page_table[entry * plan->table_width + position / plan->page_size];
    return (page * 2 * plan->num_kv_heads + kv_head) * plan->page_size + position % plan->page_size;
}

// `query` has its evens before its odds.
static inline float dot(const float *query, const bfloat16 *key, int head_dim) {
    Floats evens = {}, odds = {};
    int i = 0;
    for (; i + SPAN <= head_dim; i += SPAN) {
        Pairs pairs = *(const Pairs *)(key + i);
        evens += evens_of(pairs) * *(const Floats *)(query + i);
        odds += odds_of(pairs) * *(const Floats *)(query + i + LANES);
    }
    float sum = sum_lanes(evens + odds);
    for (; i < head_dim; i++) sum += query[i] * widen(key[i]);
    return sum;
}

// `sums` has its evens before its odds too. They fade before the values are added.
static inline void add_values(
    float *sums, float fading, const float *weights, const bfloat16 *values, int count, int head_dim
) {
    int i = 0;
    for (; i + SPAN <= head_dim; i += SPAN) {
        Floats *own = (Floats *)(sums + i), evens = own[0] * fading, odds = own[1] * fading;
        for (int token = 0; token < count; token++) {
            Pairs pairs = *(const Pairs *)(values + token * head_dim + i);
            evens += weights[token] * evens_of(pairs);
            odds += weights[token] * odds_of(pairs);
        }
        own[0] = evens, own[1] = odds;
    }
    for (; i < head_dim; i++) {
        sums[i] *= fading;
        for (int token = 0; token < count; token++) sums[i] += weights[token] * widen(values[token * head_dim + i]);
    }
}

// Page by page, with the sums kept relative to the highest score so far.
static void attend(
    const Plan *plan, long entry, int kv_head, float *query, const bfloat16 *cache, int head_dim, bfloat16 *output
) {
    float highest = -INFINITY, total = 0, scale = 1 / sqrtf(head_dim), sums[head_dim], scores[plan->page_size];
    memset(sums, 0, sizeof sums);
    evens_before_odds(query, head_dim);
    for (int first = 0, length = plan->lengths[entry]; first < length; first += plan->page_size) {
        int count = length - first < plan->page_size ? length - first : plan->page_size;
        const bfloat16 *keys = cache + key_offset(plan, entry, kv_head, first) * head_dim;
        const bfloat16 *values = keys + (long)plan->num_kv_heads * plan->page_size * head_dim;
        // Pages lie anywhere, so the CPU's own prefetcher cannot tell what comes next.
        int next = first + count < length ? first + count : first;
        const bfloat16 *next_keys = cache + key_offset(plan, entry, kv_head, next) * head_dim;
        float earlier = highest;
        for (int token = 0; token < count; token++) {
            for (int i = token * head_dim; i < (token + 1) * head_dim; i += LINE_VALUES)
                __builtin_prefetch(values + i), __builtin_prefetch(next_keys + i);
            scores[token] = dot(query, keys + token * head_dim, head_dim) * scale;
            highest = scores[token] > highest ? scores[token] : highest;
        }
        float fading = exponential(earlier - highest), added = 0;
        #pragma omp simd reduction(+ : added)
        for (int token = 0; token < count; token++) added += scores[token] = exponential(scores[token] - highest);
        total = total * fading + added;
        add_values(sums, fading, scores, values, count, head_dim);
    }
    int i = 0;
    for (; i + SPAN <= head_dim; i += SPAN)
        for (int lane = 0; lane < LANES; lane++) {
            output[i + 2 * lane] = narrow(sums[i + lane] / total);
            output[i + 2 * lane + 1] = narrow(sums[i + LANES + lane] / total);
        }
    for (; i < head_dim; i++) output[i] = narrow(sums[i] / total);
}

// `qkv` is [entry, head, channel], with the query heads first, then the key heads, then the value heads.
void decode_attention(
    const Plan *plan, const bfloat16 *qkv, const float *cos_sin, const bfloat16 *query_gains, const bfloat16 *key_gains,
    bfloat16 *cache, bfloat16 *outputs, float eps, int num_heads, int head_dim
) {
    long num_kv_heads = plan->num_kv_heads, entry_width = (num_heads + 2 * num_kv_heads) * head_dim;
    for (long entry = 0; entry < plan->num_entries; entry++)
        for (int kv_head = 0; kv_head < num_kv_heads; kv_head++) {
            long position = plan->lengths[entry] - 1;
            const bfloat16 *key = qkv + entry * entry_width + (num_heads + kv_head) * head_dim;
            bfloat16 *slot = cache + key_offset(plan, entry, kv_head, position) * head_dim;
            float rotated[head_dim];
            rotate(key, key_gains, eps, cos_sin + position * head_dim, head_dim, rotated);
            for (int i = 0; i < head_dim; i++) slot[i] = narrow(rotated[i]);
            const bfloat16 *value = key + num_kv_heads * head_dim;
            memcpy(slot + num_kv_heads * plan->page_size * head_dim, value, head_dim * sizeof *value);
        }
    #pragma omp parallel for collapse(2) schedule(dynamic)
    for (long entry = 0; entry < plan->num_entries; entry++)
        for (int head = 0; head < num_heads; head++) {
            const float *angles = cos_sin + (plan->lengths[entry] - 1L) * head_dim;
            float query[head_dim];
            rotate(qkv + entry * entry_width + head * head_dim, query_gains, eps, angles, head_dim, query);
            bfloat16 *output = outputs + (entry * num_heads + head) * head_dim;
            attend(plan, entry, head / (num_heads / num_kv_heads), query, cache, head_dim, output);
        }
}
