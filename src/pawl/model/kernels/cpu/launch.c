// Running a list of kernel calls in one parallel region. A single call is a list of one, and a graph a longer one.
#include "kernels.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

typedef struct {
  void (*kernel)(const void *);
  i64 arguments[31];
} Call;

void launch(const Call *calls, i64 count, int threads) {
#pragma omp parallel num_threads(threads)
  {
#ifdef __SSE__
    // Small probabilities and faded states reach the subnormal range, where x86 is a hundred times slower.
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
#endif
    for (i64 i = 0; i < count; i++) calls[i].kernel(calls[i].arguments);
#ifdef __SSE__
    _mm_setcsr(mode);
#endif
  }
}

float *floats(i64 count) {
  float *memory = aligned_alloc(64, (count / 16 + 1) * 64);
  if (!memory) abort();
  return memory;
}
