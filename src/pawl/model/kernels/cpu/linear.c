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

#if HAS_BFLOAT16_DOT && defined(__AMX_BF16__) && defined(__linux__)
#define HAS_AMX 1
#include <sys/syscall.h>
#include <unistd.h>

// On Intel's matrix units (AMX), one instruction multiplies 16 weight rows, as they lie, by 16 tokens.
enum { SIDE = 16 };
static int may_use_amx;

__attribute__((constructor)) static void request_amx(void) {
  enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
  may_use_amx = syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

// Tile 0 holds the sums. Tiles 1 and 2 take 32 inputs of the weight and of x; 3 and 4 take 16 ranks of `up` and `low`.
static const struct {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} TILE_SHAPES = {1, {0}, {64, 64, 64, 32, 64}, {SIDE, SIDE, SIDE, SIDE, SIDE / 2}};

// As [tokens / SIDE][width / 2][SIDE], where an entry is a pair of neighbouring inputs. The padding is not set:
// it reaches only sums that are dropped.
static float *pairs_by_token(const element *x, i64 tokens, i64 width) {
  i64 pairs = width / 2;
  float *to = floats(CEIL_DIV(tokens, SIDE) * SIDE * pairs);
  for (i64 t = 0; t < tokens; t += SIDE)
    transpose(x + t * width, 0, pairs, MIN(SIDE, tokens - t), pairs, to + t * pairs, SIDE);
  return to;
}

static void linear_on_amx(const Linear *p) {
  float *x = pairs_by_token(p->x, p->tokens, p->inputs), *low = pairs_by_token(p->low, p->tokens, p->rank);
  i64 lines_a_step = CEIL_DIV(SIDE, CEIL_DIV(p->tokens, SIDE));
  float sums[SIDE][SIDE], by_token[SIDE][SIDE];
  _tile_loadconfig(&TILE_SHAPES);
#pragma omp for schedule(guided, 2)
  for (i64 output = 0; output < p->outputs; output += SIDE) {
    const element *weight = (const element *)p->weight + output * p->inputs, *ahead = weight + SIDE * p->inputs;
    for (i64 i = 0; i < SIDE * p->rank; i += 32) __builtin_prefetch(p->up + (output + SIDE) * p->rank + i);
    for (i64 token = 0; token < p->tokens; token += SIDE) {
      _tile_zero(0);
      for (i64 i = 0; i < p->inputs; i += 32) {
        for (i64 line = 0; line < lines_a_step; line++, ahead += 32) __builtin_prefetch(ahead, 0, 2);
        _tile_loadd(1, weight + i, 2 * p->inputs);
        _tile_loadd(2, x + (token * p->inputs + i * SIDE) / 2, 64);
        _tile_dpbf16ps(0, 1, 2);
      }
      for (i64 i = 0; i < p->rank; i += 16) {
        _tile_loadd(3, p->up + output * p->rank + i, 2 * p->rank);
        _tile_loadd(4, low + (token * p->rank + i * SIDE) / 2, 64);
        _tile_dpbf16ps(0, 3, 4);
      }
      _tile_stored(0, sums, 64);
      transpose(sums, 0, SIDE, SIDE, SIDE, *by_token, SIDE);
      for (i64 t = 0; t < MIN(SIDE, p->tokens - token); t++) {
        if (p->bias) *(vector *)by_token[t] += vector_at(p->bias + output);
        write_row(by_token[t], SIDE, 1, p->y + (token + t) * p->outputs + output);
      }
    }
  }
  _tile_release();
  free(x);
  free(low);
}
#endif

// y = x @ weight.T + low @ up.T + bias. The rank is a multiple of 16.
void linear(const Linear *p) {
#ifdef HAS_AMX
  if (may_use_amx && p->outputs % SIDE == 0 && p->inputs % 32 == 0) return linear_on_amx(p);
#endif
  if (IS_NARROW || p->is_narrow)
    linear_as(p, HAS_BFLOAT16_DOT ? WHOLE_PAIRS : SPLIT_PAIRS);
  else
    linear_as(p, FLOATS);
}
