// Norms, rotary embeddings, gates and the head's softmax. `outer` is the gradient of a forward kernel's result.
#include "kernels.h"

typedef struct {
  const element *x, *other;
  double scale;
  element *y;
  i64 count;
} Add;

void add(const Add *p) {
  const element *restrict x = p->x, *restrict other = p->other;
  element *restrict y = p->y;
  float scale = p->scale;
#pragma omp for simd schedule(static)
  for (i64 i = 0; i < p->count; i++) y[i] = to_element(to_float(x[i]) + scale * to_float(other[i]));
}

typedef struct {
  Heads x;
  i64 tokens, heads, width;
  const element *weight;
  double epsilon, offset;
  const element *bias, *cos, *sin;
  i64 half;
  const element *outer;
  element *y;
} Norm;

INLINE void centre(float *x, i64 width) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < width; i++) sum += x[i];
  for (i64 i = 0; i < width; i++) x[i] -= sum / width;
}

// Reads a head, centred for LayerNorm. Returns the factor that normalises it.
INLINE float read_head(const Norm *p, i64 row, float *x) {
  read_row(head_at(p->x, row / p->heads, row % p->heads), p->width, x);
  if (p->bias) centre(x, p->width);
  return p->weight ? 1 / sqrtf(dot(x, x, p->width) / p->width + (float)p->epsilon) : 1;
}

INLINE void weigh(const Norm *p, float factor, float *restrict x) {
  float offset = p->offset;
  for (i64 i = 0; i < p->width; i++) x[i] *= factor * (offset + to_float(p->weight[i]));
}

INLINE void turn(const Norm *p, i64 row, float direction, float *x) {
  i64 half = p->half, at = row / p->heads * half;
#pragma omp simd
  for (i64 i = 0; i < half; i++) {
    float cos = to_float(p->cos[at + i]), sin = direction * to_float(p->sin[at + i]), a = x[i], b = x[half + i];
    x[i] = a * cos - b * sin;
    x[half + i] = b * cos + a * sin;
  }
}

void norm(const Norm *p) {
  float x[p->width];
#pragma omp for schedule(static)
  for (i64 row = 0; row < p->tokens * p->heads; row++) {
    float factor = read_head(p, row, x);
    if (p->weight) weigh(p, factor, x);
    if (p->bias)
      for (i64 i = 0; i < p->width; i++) x[i] += to_float(p->bias[i]);
    turn(p, row, 1, x);
    write_row(x, p->width, 1, p->y + row * p->width);
  }
}

void norm_backward(const Norm *p) {
  float x[p->width], gradient[p->width];
#pragma omp for schedule(static)
  for (i64 row = 0; row < p->tokens * p->heads; row++) {
    read_row(p->outer + row * p->width, p->width, gradient);
    turn(p, row, -1, gradient);
    if (p->weight) {
      float factor = read_head(p, row, x);
      weigh(p, factor, gradient);
      float along = dot(gradient, x, p->width) * factor * factor / p->width;
      for (i64 i = 0; i < p->width; i++) gradient[i] -= along * x[i];
      if (p->bias) centre(gradient, p->width);
    }
    write_row(gradient, p->width, 1, p->y + row * p->width);
  }
}

typedef struct {
  Heads gates, x;
  i64 tokens, heads, width, activation;
  const element *outer;
  element *y;
} Gate;

enum { SILU, GELU, SIGMOID };  // as in COMPILED_ACTIVATIONS

// The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x²)).
static const float GELU_LINEAR = 1.5957691216f, GELU_CUBIC = 1.5957691216f * 0.044715f;

INLINE float activate(int kind, float x) {
  float share = sigmoid(kind == GELU ? x * (GELU_LINEAR + GELU_CUBIC * x * x) : x);
  return kind == SIGMOID ? share : x * share;
}

INLINE float slope(int kind, float x) {
  float share = sigmoid(kind == GELU ? x * (GELU_LINEAR + GELU_CUBIC * x * x) : x), change = share * (1 - share);
  return kind == SIGMOID ? change : share + x * change * (kind == GELU ? GELU_LINEAR + 3 * GELU_CUBIC * x * x : 1);
}

INLINE void gate_as(const Gate *p, int kind) {
  i64 width = p->width, per_token = p->heads * width;
#pragma omp for schedule(static)
  for (i64 row = 0; row < p->tokens * p->heads; row++) {
    i64 token = row / p->heads, head = row % p->heads;
    const element *restrict gates = head_at(p->gates, token, head), *restrict x = head_at(p->x, token, head);
    const element *restrict outer = p->outer + row * width;
    element *restrict y = p->y + row * width + (p->outer && p->x.data ? token * per_token : 0);
    if (!p->outer && p->x.data)
      for (i64 i = 0; i < width; i++) y[i] = to_element(activate(kind, to_float(gates[i])) * to_float(x[i]));
    else if (!p->outer)
      for (i64 i = 0; i < width; i++) y[i] = to_element(activate(kind, to_float(gates[i])));
    else if (p->x.data) {
#pragma omp simd
      for (i64 i = 0; i < width; i++) {
        float gate = to_float(gates[i]), gradient = to_float(outer[i]);
        y[i] = to_element(gradient * to_float(x[i]) * slope(kind, gate));
        y[per_token + i] = to_element(gradient * activate(kind, gate));
      }
    } else
      for (i64 i = 0; i < width; i++) y[i] = to_element(to_float(outer[i]) * slope(kind, to_float(gates[i])));
  }
}

// Forward, or with `outer` backward.
void gate(const Gate *p) {
  switch (p->activation) {
    case SILU: gate_as(p, SILU); break;
    case GELU: gate_as(p, GELU); break;
    default: gate_as(p, SIGMOID);
  }
}

typedef struct {
  element *logits;
  i64 rows, vocabulary;
  double scale, softcap, temperature;
  float *normalisers, *tops;
  i64 *likeliest;
} Softmax;

void softmax(const Softmax *p) {
  enum { PART = 1024 };  // one long float32 sum would drop the small probabilities
  i64 count = p->vocabulary;
  float *restrict scores = floats(count), *restrict shares = floats(count);
  float coldness = 1 / p->temperature, softcap = p->softcap;
#pragma omp for schedule(static)
  for (i64 row = 0; row < p->rows; row++) {
    read_row(p->logits + row * count, count, scores);
    score(scores, count, p->scale, softcap);
    float top = -INFINITY;
    i64 likeliest = 0;
    for (i64 first = 0; first < count; first += PART) {
      float best = highest(scores + first, MIN(PART, count - first));
      if (best > top) top = best, likeliest = first;
    }
    while (likeliest < count - 1 && scores[likeliest] != top) likeliest++;
    for (i64 i = 0; i < count; i++) shares[i] = (scores[i] - top) * coldness;
    shares[likeliest] = -INFINITY;
    double others = 0;
    for (i64 first = 0; first < count; first += PART)
      others += exponentials(shares + first, MIN(PART, count - first), 0);
    shares[likeliest] = -others;
    if (softcap)
      for (i64 i = 0; i < count; i++) shares[i] *= 1 - scores[i] * scores[i] / (softcap * softcap);
    write_row(shares, count, 1 / (1 + others), p->logits + row * count);
    p->normalisers[row] = top * coldness + log1p(others);
    p->tops[row] = top;
    p->likeliest[row] = likeliest;
  }
  free(scores);
  free(shares);
}
