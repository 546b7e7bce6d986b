// Products with few rows, as in decoding. Each weight is read from memory once, as it lies: [outputs, inputs].
#include "kernels.h"

#if defined(BFLOAT16) && defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
#define HAS_BFLOAT16_DOT 1
#else
#define HAS_BFLOAT16_DOT 0
#endif

// A tile fills the vector registers, of which AVX2 has 16, and AVX-512 and Arm have 32.
enum { WEIGHT_ROWS = LANES == 8 ? 3 : 6, TOKENS = 4 };

typedef struct {
  const element *x, *low;
  const void *weight;
  const element *up, *bias;
  element *y;
  i64 tokens, outputs, inputs, rank, is_narrow;
} Linear;

// A step takes one vector's worth of each weight row. In bfloat16 each lane then holds two weights, which are either
// multiplied in one instruction, or widened by a shift and a mask. The input is laid out to suit: [steps][TOKENS].
enum { FLOATS, SPLIT_PAIRS, WHOLE_PAIRS };
INLINE int inputs_a_step(int format) { return format == FLOATS ? LANES : 2 * LANES; }
INLINE int vectors_a_step(int format) { return format == SPLIT_PAIRS ? 2 : 1; }

INLINE void arrange(int format, const element *x, i64 steps, vector *to) {
  for (i64 step = 0; step < steps; step++, x += inputs_a_step(format), to += TOKENS * vectors_a_step(format)) {
    if (format != SPLIT_PAIRS) {
      *to = *(const vector *)x;
      continue;
    }
    float *restrict even = (float *)to, *restrict odd = (float *)(to + TOKENS);
#pragma omp simd
    for (int i = 0; i < LANES; i++) {
      even[i] = to_float(x[2 * i]);
      odd[i] = to_float(x[2 * i + 1]);
    }
  }
}

INLINE vector vector_at(const element *from) {
#ifdef BFLOAT16
  typedef bfloat16 halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  return (vector)(__builtin_convertvector(*(const halves *)from, words) << 16);
#else
  return *(const vector *)from;
#endif
}

// The sum of each of four vectors' lanes.
INLINE quad lane_sums(const vector *sums) {
  quad q[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    union {
      vector whole;
      quad parts[LANES / 4];
    } lanes = {sums[i]};
    q[i] = lanes.parts[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) q[i] += lanes.parts[part];
  }
  UNROLLED for (int i = 0; i < 4; i += 2)
    q[i] = (quad){q[i][0], q[i + 1][0], q[i][1], q[i + 1][1]} + (quad){q[i][2], q[i + 1][2], q[i][3], q[i + 1][3]};
  return (quad){q[0][0], q[0][1], q[2][0], q[2][1]} + (quad){q[0][2], q[0][3], q[2][2], q[2][3]};
}

// `ahead` is prefetched at `pace` bytes a step, so that memory is busy all the while that a tile is reused.
INLINE void linear_tile(const Linear *p, int format, int rows, int tokens, i64 output, i64 token, const vector *x,
                        const char *ahead, i64 pace) {
  i64 steps = p->inputs / inputs_a_step(format), stride = p->inputs * (format == FLOATS ? 4 : 2);
  const char *weight = (const char *)p->weight + output * stride;
  volatile words upper_halves = (words){0} + 0xffff0000;  // a constant would take a register from the sums
  vector sums[WEIGHT_ROWS][TOKENS], w[WEIGHT_ROWS];
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int t = 0; t < TOKENS; t++) sums[r][t] = (vector){0};
  for (i64 step = 0; step < steps; step++, weight += sizeof(vector), ahead += pace) {
    UNROLLED for (int line = 0; line < rows * 4 * LANES; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    UNROLLED for (int half = 0; half < vectors_a_step(format); half++, x += TOKENS) {
      __asm__ volatile("" ::: "memory");  // loading again is cheaper than the registers that would keep a value
      words mask = half ? upper_halves : (words){0};
      UNROLLED for (int r = 0; r < rows; r++) {
        words bits = *(const words *)(weight + r * stride);
        if (format == SPLIT_PAIRS && half) bits &= mask;
        if (format == SPLIT_PAIRS && !half) bits <<= 16;
        w[r] = (vector)bits;
      }
      UNROLLED for (int t = 0; t < tokens; t++) {
        vector input = x[t];
        UNROLLED for (int r = 0; r < rows; r++) {
#if HAS_BFLOAT16_DOT
          sums[r][t] = _mm512_dpbf16_ps(sums[r][t], (__m512bh)w[r], (__m512bh)input);
#else
          sums[r][t] = multiply_add(w[r], input, sums[r][t]);
#endif
        }
      }
    }
  }
  for (i64 i = 0; i < p->rank; i += LANES) {
    UNROLLED for (int r = 0; r < rows; r++) w[r] = vector_at(p->up + (output + r) * p->rank + i);
    UNROLLED for (int t = 0; t < tokens; t++)
      UNROLLED for (int r = 0; r < rows; r++) sums[r][t] += w[r] * vector_at(p->low + (token + t) * p->rank + i);
  }
  quad totals[WEIGHT_ROWS];
  UNROLLED for (int r = 0; r < rows; r++)
    totals[r] = lane_sums(sums[r]) + (p->bias ? to_float(p->bias[output + r]) : 0);
  for (i64 i = steps * inputs_a_step(format); i < p->inputs; i++)
    for (int r = 0; r < rows; r++)
      for (int t = 0; t < tokens; t++)
        totals[r][t] += value_at(p->weight, format != FLOATS, (output + r) * p->inputs + i) *
                        to_float(p->x[(token + t) * p->inputs + i]);
  UNROLLED for (int t = 0; t < tokens; t++)
    UNROLLED for (int r = 0; r < rows; r++) p->y[(token + t) * p->outputs + output + r] = to_element(totals[r][t]);
}

INLINE void linear_as(const Linear *p, int format) {
  enum { BLOCK = 2 * WEIGHT_ROWS };
  i64 steps = p->inputs / inputs_a_step(format), per_group = steps * TOKENS * vectors_a_step(format);
  i64 groups = CEIL_DIV(p->tokens, TOKENS), stride = p->inputs * (format == FLOATS ? 4 : 2);
  i64 pace = CEIL_DIV(WEIGHT_ROWS * (i64)sizeof(vector), groups);
  vector *x = (vector *)floats(groups * per_group * LANES);
  for (i64 t = 0; t < p->tokens; t++)
    arrange(format, p->x + t * p->inputs, steps, x + t / TOKENS * per_group + t % TOKENS);
#pragma omp for schedule(guided, 4)
  for (i64 first = 0; first < p->outputs; first += BLOCK) {
    const char *ahead = (const char *)p->weight + (first + BLOCK) * stride;
    for (i64 i = 0; i < BLOCK * p->rank; i += 16) __builtin_prefetch(p->up + (first + BLOCK) * p->rank + i);
    for (i64 token = 0; token < p->tokens; token += TOKENS) {
      const vector *group = x + token / TOKENS * per_group;
      i64 output = first, end = MIN(first + BLOCK, p->outputs), tokens = MIN(TOKENS, p->tokens - token);
#define WITH(count) \
  case count: linear_tile(p, format, WEIGHT_ROWS, count, output, token, group, ahead, pace); break;
      for (; output + WEIGHT_ROWS <= end; output += WEIGHT_ROWS, ahead += pace * steps)
        switch (tokens) { WITH(1) WITH(2) WITH(3) WITH(4) }
#undef WITH
      for (; output < end; output++)
        for (i64 t = 0; t < tokens; t++) linear_tile(p, format, 1, 1, output, token + t, group + t, ahead, 0);
    }
  }
  free(x);
}

// y = x @ weight.T + low @ up.T + bias. The rank is a multiple of 16.
void linear(const Linear *p) {
  if (IS_NARROW || p->is_narrow)
    linear_as(p, HAS_BFLOAT16_DOT ? WHOLE_PAIRS : SPLIT_PAIRS);
  else
    linear_as(p, FLOATS);
}
