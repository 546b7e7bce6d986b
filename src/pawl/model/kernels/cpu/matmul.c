// Matrix products in float32, as in training. The second factor may be stored in bfloat16.
#include "kernels.h"

// Tiles are sized to fill the vector registers, of which AVX2 has 16, and AVX-512 and Arm have 32.
#if LANES == 8
enum { VECTORS = 2 };
#else
enum { VECTORS = 4 };
#endif
enum { ROWS = 6, PANEL = VECTORS * LANES };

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
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = multiply_add(a[i * a_row] - (vector){0}, ((const vector *)b)[j], sums[i][j]);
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
  for (; j + LANES <= n; j += LANES)
    multiply_tile(rows, 1, k, a, a_row, a_step, b + j, b_row, c + j, c_row, accumulate);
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
