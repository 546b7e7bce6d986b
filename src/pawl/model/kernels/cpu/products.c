// Matrix products. Weights are read as they lie, [outputs, inputs], in float32 or bfloat16.
#include "kernels.h"

#if defined(BFLOAT16) && defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
#define HAS_BFLOAT16_DOT 1
#else
#define HAS_BFLOAT16_DOT 0
#endif

// Tiles are sized to fill the vector registers, of which AVX2 has 16, and AVX-512 and Arm have 32.
#if LANES == 8
enum { VECTORS = 2, WEIGHT_ROWS = 3 };
#else
enum { VECTORS = 4, WEIGHT_ROWS = 6 };
#endif
enum { ROWS = 6, PANEL = VECTORS * LANES, TOKENS = 4 };

typedef float vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

#define UNROLLED _Pragma("GCC unroll 8")

INLINE float value_at(const void *data, int is_narrow, i64 index) {
  return is_narrow ? widen(((const bfloat16 *)data)[index]) : ((const float *)data)[index];
}

INLINE void transpose_as(const void *from, int is_narrow, i64 from_row, i64 rows, i64 columns, float *to, i64 to_row) {
  i64 whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (i64 i = 0; i < whole_rows; i += 4)
    for (i64 j = 0; j < whole_columns; j += 4) {
      quad x[4], y[4];
      UNROLLED for (int r = 0; r < 4; r++)
        UNROLLED for (int c = 0; c < 4; c++) x[r][c] = value_at(from, is_narrow, (i + r) * from_row + j + c);
      UNROLLED for (int r = 0; r < 4; r += 2) {
        y[r] = (quad){x[r][0], x[r + 1][0], x[r][1], x[r + 1][1]};
        y[r + 1] = (quad){x[r][2], x[r + 1][2], x[r][3], x[r + 1][3]};
      }
      UNROLLED for (int c = 0; c < 2; c++) {
        *(quad *)(to + (j + 2 * c) * to_row + i) = (quad){y[c][0], y[c][1], y[c + 2][0], y[c + 2][1]};
        *(quad *)(to + (j + 2 * c + 1) * to_row + i) = (quad){y[c][2], y[c][3], y[c + 2][2], y[c + 2][3]};
      }
    }
  for (i64 i = 0; i < rows; i++)
    for (i64 j = i < whole_rows ? whole_columns : 0; j < columns; j++)
      to[j * to_row + i] = value_at(from, is_narrow, i * from_row + j);
}

void transpose(const void *from, int is_narrow, i64 from_row, i64 rows, i64 columns, float *to, i64 to_row) {
  if (is_narrow)
    transpose_as(from, 1, from_row, rows, columns, to, to_row);
  else
    transpose_as(from, 0, from_row, rows, columns, to, to_row);
}

INLINE void multiply_tile(int rows, int vectors, i64 k, const float *a, i64 a_row, i64 a_step, const float *b,
                          i64 b_row, float *c, i64 c_row, int accumulate) {
  vector sums[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
    __builtin_prefetch(c + i * c_row, 1);
  }
#pragma GCC unroll 2
  for (i64 p = 0; p < k; p++, a += a_step, b += b_row) {
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i * a_row] * ((const vector *)b)[j];
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) {
      vector *to = (vector *)(c + i * c_row) + j;
      if (accumulate) sums[i][j] += *to;
      *to = sums[i][j];
    }
}

INLINE void multiply_rows(int rows, i64 n, i64 k, const float *a, i64 a_row, i64 a_step, const float *b, i64 b_row,
                          float *c, i64 c_row, int accumulate) {
  i64 j = 0;
  for (; j + PANEL <= n; j += PANEL)
    multiply_tile(rows, VECTORS, k, a, a_row, a_step, b + j, b_row, c + j, c_row, accumulate);
  for (; j + LANES <= n; j += LANES) multiply_tile(rows, 1, k, a, a_row, a_step, b + j, b_row, c + j, c_row, accumulate);
  for (; j < n; j++)
    for (int i = 0; i < rows; i++) {
      float sum = 0;
      for (i64 p = 0; p < k; p++) sum += a[i * a_row + p * a_step] * b[p * b_row + j];
      c[i * c_row + j] = accumulate ? c[i * c_row + j] + sum : sum;
    }
}

void multiply(i64 m, i64 n, i64 k, const float *a, i64 a_row, i64 a_step, const float *b, i64 b_row, float *c,
              i64 c_row, int accumulate) {
#define WITH(rows) \
  case rows: multiply_rows(rows, n, k, a, a_row, a_step, b, b_row, c, c_row, accumulate); break;
  for (; m > 0; m -= ROWS, a += ROWS * a_row, c += ROWS * c_row)
    switch (MIN(m, ROWS)) { WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6) }
#undef WITH
}

// ---- Many rows, in float32. Each thread widens a block of b once, and runs every row of a past it. ----

enum { DEPTH = 384, COLUMNS = 192 };

typedef struct {
  const float *a;
  i64 a_row, a_step;
  const void *b;
  i64 b_row, b_step, is_narrow, k;
} Factors;

typedef struct {
  Factors terms[2];
  const float *bias;
  float *c;
  i64 m, n, accumulate, threads;
} Matmul;

// Rows `first` on of b, as panels of [depth][PANEL].
static void pack_panels(const Factors *f, i64 first, i64 depth, i64 column, i64 columns, float *panels) {
  i64 size = f->is_narrow ? 2 : 4;
  const char *b = (const char *)f->b + (first * f->b_row + column * f->b_step) * size;
  if (f->b_step != 1) {
    for (i64 j = 0; j < columns; j += PANEL)
      transpose(b + j * f->b_step * size, f->is_narrow, f->b_step, MIN(PANEL, columns - j), depth, panels + j * depth,
                PANEL);
    return;
  }
  for (i64 p = 0; p < depth; p++, b += f->b_row * size) {
    for (i64 byte = 0; byte < columns * size; byte += 64) __builtin_prefetch(b + 8 * f->b_row * size + byte);
    for (i64 j = 0; j < columns; j += PANEL) {
      float *restrict to = panels + j * depth + p * PANEL;
      if (j + PANEL > columns)
        for (i64 i = 0; i < columns - j; i++) to[i] = value_at(b, f->is_narrow, j + i);
      else if (f->is_narrow) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) to[i] = value_at(b, 1, j + i);
      } else
        memcpy(to, b + j * size, sizeof(float[PANEL]));
    }
  }
}

static void multiply_block(const Matmul *p, i64 row, i64 rows, i64 column, i64 columns, float *panels) {
  enum { STRIDE = DEPTH + 16 };  // rows a multiple of 4 KB apart, as those of a can be, would evict each other
  float strip[ROWS * STRIDE];
  int accumulate = p->accumulate || p->bias;
  for (i64 i = row; p->bias && i < row + rows; i++) memcpy(p->c + i * p->n + column, p->bias + column, 4 * columns);
  for (const Factors *f = p->terms; f < p->terms + 2 && f->k; f++)
    for (i64 first = 0, step = CEIL_DIV(f->k, 4 * CEIL_DIV(f->k, DEPTH)) * 4; first < f->k; first += step) {
      i64 depth = MIN(step, f->k - first);
      pack_panels(f, first, depth, column, columns, panels);
      for (i64 i = row; i < row + rows; i += ROWS) {
        i64 count = MIN(ROWS, row + rows - i);
        const float *a = f->a + i * f->a_row + first * f->a_step;
        if (f->a_step == 1)
          for (i64 r = 0; r < count; r++) memcpy(strip + r * STRIDE, a + r * f->a_row, 4 * depth);
        else
          transpose(a, 0, f->a_step, depth, count, strip, STRIDE);
        for (i64 j = 0; j < columns; j += PANEL) {
          float *c = p->c + i * p->n + column + j;
          if (f->a_step == 1 && j / PANEL < ROWS)
            for (i64 at = 0; at < depth; at += 16) __builtin_prefetch(a + (ROWS + j / PANEL) * f->a_row + at, 0, 2);
          if (count == ROWS && j + PANEL <= columns)
            multiply_tile(ROWS, VECTORS, depth, strip, STRIDE, 1, panels + j * depth, PANEL, c, p->n, accumulate);
          else
            multiply(count, MIN(PANEL, columns - j), depth, strip, STRIDE, 1, panels + j * depth, PANEL, c, p->n,
                     accumulate);
        }
      }
      accumulate = 1;
    }
}

// c = a @ b summed over the terms, plus a bias or what c holds.
void matmul(const Matmul *p) {
  i64 across = CEIL_DIV(p->n, COLUMNS), down = 1;
  if (across >= p->threads)
    across = CEIL_DIV(across, p->threads) * p->threads;
  else
    down = CEIL_DIV(p->threads, across);
  i64 columns = CEIL_DIV(p->n, across * PANEL) * PANEL, rows = CEIL_DIV(p->m, down * ROWS) * ROWS;
  float *panels = floats(DEPTH * COLUMNS);
#pragma omp for schedule(dynamic)
  for (i64 task = 0; task < across * down; task++) {
    i64 row = task / across * rows, column = task % across * columns;
    if (row < p->m && column < p->n)
      multiply_block(p, row, MIN(rows, p->m - row), column, MIN(columns, p->n - column), panels);
  }
  free(panels);
}

// ---- Few rows, as in decoding. Each weight is read from memory once, and nothing is copied but the input. ----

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
  vector sums[WEIGHT_ROWS][TOKENS], w[WEIGHT_ROWS];
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int t = 0; t < TOKENS; t++) sums[r][t] = (vector){0};
  for (i64 step = 0; step < steps; step++, weight += sizeof(vector), ahead += pace) {
    UNROLLED for (int line = 0; line < rows * 4 * LANES; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    UNROLLED for (int half = 0; half < vectors_a_step(format); half++, x += TOKENS) {
      __asm__ volatile("" ::: "memory");  // loading again is cheaper than the registers that would keep a value
      UNROLLED for (int r = 0; r < rows; r++) {
        words bits = *(const words *)(weight + r * stride);
        if (format == SPLIT_PAIRS && half) bits &= 0xffff0000;
        if (format == SPLIT_PAIRS && !half) bits <<= 16;
        w[r] = (vector)bits;
      }
      UNROLLED for (int t = 0; t < tokens; t++) {
        vector input = x[t];
#if LANES == 8 && defined(__AVX__)
        __asm__("" : "+x"(input));  // or else it is loaded once for each row
#endif
        UNROLLED for (int r = 0; r < rows; r++) {
#if HAS_BFLOAT16_DOT
          sums[r][t] = _mm512_dpbf16_ps(sums[r][t], (__m512bh)w[r], (__m512bh)input);
#else
          sums[r][t] += w[r] * input;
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
  UNROLLED for (int r = 0; r < rows; r++) totals[r] = lane_sums(sums[r]) + (p->bias ? to_float(p->bias[output + r]) : 0);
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
  for (i64 t = 0; t < p->tokens; t++) arrange(format, p->x + t * p->inputs, steps, x + t / TOKENS * per_group + t % TOKENS);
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
