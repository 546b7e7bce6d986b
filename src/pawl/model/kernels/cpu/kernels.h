// What the kernels share. The library is built for one dtype: float32, or with -DBFLOAT16 that.
//
// A kernel takes a struct of 8-byte fields, in the order that kernels.py passes them. Every thread of a parallel
// region calls it, and it shares its work out with `omp for`. A result never depends on which thread computed it.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef uint16_t bfloat16;

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

INLINE float widen(bfloat16 value) { return from_bits((uint32_t)value << 16); }

typedef float vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

#define UNROLLED _Pragma("GCC unroll 8")

// A product's tile needs nearly every register. Left to choose among x86's forms of this, GCC spills some of the sums,
// which halves the speed.
INLINE vector multiply_add(vector a, vector b, vector sum) {
#if defined(__FMA__) && LANES >= 8
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE float value_at(const void *data, int is_narrow, i64 index) {
  return is_narrow ? widen(((const bfloat16 *)data)[index]) : ((const float *)data)[index];
}

#ifdef BFLOAT16
typedef bfloat16 element;
INLINE float to_float(element value) { return widen(value); }
INLINE element to_element(float value) {
  uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;
INLINE float to_float(element value) { return value; }
INLINE element to_element(float value) { return value; }
#endif

enum { IS_NARROW = sizeof(element) == 2 };

// [tokens, heads, width], with the strides of the first two.
typedef struct {
  const element *data;
  i64 token, head;
} Heads;

INLINE const element *head_at(Heads x, i64 token, i64 head) { return x.data + token * x.token + head * x.head; }

INLINE void read_row(const element *restrict from, i64 count, float *restrict to) {
  for (i64 i = 0; i < count; i++) to[i] = to_float(from[i]);
}

INLINE void write_row(const float *restrict from, i64 count, float scale, element *restrict to) {
  for (i64 i = 0; i < count; i++) to[i] = to_element(from[i] * scale);
}

INLINE float dot(const float *a, const float *b, i64 count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

INLINE float highest(const float *x, i64 count) {
  float top = -INFINITY;
#pragma omp simd reduction(max : top)
  for (i64 i = 0; i < count; i++) top = MAX(top, x[i]);
  return top;
}

// Within two units in the last place. Unlike the C library's, a loop over it is vectorised.
INLINE float exponential(float x) {
  float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  float shifted = bounded * 1.44269504f + 12582912.0f;  // 1.5 * 2^23: the sum's low bits hold the nearest integer
  float n = shifted - 12582912.0f, r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
  float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)));
  return x < -87.0f ? 0 : series * from_bits((bits_of(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Near 0 the quotient would lose digits, so there it is a series.
INLINE float hyperbolic_tangent(float x) {
  float square = x * x, series = x * (1 + square * (-1 / 3.0f + square * (2 / 15.0f - square * (17 / 315.0f))));
  return square < 0.04f ? series : 2 * sigmoid(2 * x) - 1;
}

// x becomes softcap * tanh(scale * x / softcap), or with no cap scale * x.
INLINE void score(float *x, i64 count, float scale, float softcap) {
  if (softcap)
    for (i64 i = 0; i < count; i++) x[i] = softcap * hyperbolic_tangent(x[i] * (scale / softcap));
  else
    for (i64 i = 0; i < count; i++) x[i] *= scale;
}

// x becomes exp(x - top). Returns their sum.
INLINE float exponentials(float *x, i64 count, float top) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < count; i++) sum += x[i] = exponential(x[i] - top);
  return sum;
}

// Scratch memory, for the caller to free.
float *floats(i64 count);

// c = a @ b, or c += a @ b, on one thread, for matrices that fit its caches. a[i][p] is a[i * a_row + p * a_step].
void multiply(i64 m, i64 n, i64 k, const float *a, i64 a_row, i64 a_step, const float *b, i64 b_row, float *c,
              i64 c_row, int accumulate);

// to[j][i] = from[i][j], where `from` holds float32 or, if it `is_narrow`, bfloat16.
void transpose(const void *from, int is_narrow, i64 from_row, i64 rows, i64 columns, float *to, i64 to_row);
