// Linear attention: a short convolution, then the gated delta rule. plain.py states both.
// A CPU keeps a head's state in its cache, so it goes token by token, which takes the least arithmetic.
#include "kernels.h"

// A chunk of a sampling pass, as in PagedBatch.runs.
typedef struct {
  i64 first, count;
  const float *source;
  float *target;
} Run;

enum { CHANNELS = 256 };

typedef struct {
  const element *x;
  i64 stride, tokens, channels;
  const element *weight;
  i64 taps;
  element *y;
} Convolution;

INLINE void add_tap(const Convolution *c, i64 tap, i64 channel, i64 count, const float *x, float *restrict total) {
  const element *weight = c->weight + tap * c->channels + channel;
  for (i64 i = 0; i < count; i++) total[i] += x[i] * to_float(weight[i]);
}

INLINE void write_silu(const Convolution *c, i64 token, i64 channel, i64 count, const float *total) {
  element *restrict y = c->y + token * c->channels + channel;
  for (i64 i = 0; i < count; i++) y[i] = to_element(total[i] * sigmoid(total[i]));
}

typedef struct {
  Convolution c;
  const i64 *parents;
  const element *outer;
  float *to_x;  // zeros
} PackedConvolution;

// Forward, or with `outer` backward.
void convolve(const PackedConvolution *p) {
  const Convolution *c = &p->c;
#pragma omp for schedule(static)
  for (i64 channel = 0; channel < c->channels; channel += CHANNELS)
    for (i64 token = 0, count = MIN(CHANNELS, c->channels - channel); token < c->tokens; token++) {
      float x[CHANNELS], total[CHANNELS] = {0};
      for (i64 tap = c->taps - 1, row = token; tap >= 0 && row >= 0; tap--, row = p->parents[row]) {
        read_row(c->x + row * c->stride + channel, count, x);
        add_tap(c, tap, channel, count, x, total);
      }
      if (!p->outer) {
        write_silu(c, token, channel, count, total);
        continue;
      }
      read_row(p->outer + token * c->channels + channel, count, x);
      for (i64 i = 0; i < count; i++) x[i] *= sigmoid(total[i]) * (1 + total[i] * (1 - sigmoid(total[i])));
      for (i64 tap = c->taps - 1, row = token; tap >= 0 && row >= 0; tap--, row = p->parents[row])
        add_tap(c, tap, channel, count, x, p->to_x + row * c->channels + channel);
    }
}

typedef struct {
  Convolution c;
  const Run *runs;
  i64 run_count, offset;
} PagedConvolution;

void convolve_paged(const PagedConvolution *p) {
  const Convolution *c = &p->c;
  i64 history = c->taps - 1;
#pragma omp for collapse(2) schedule(dynamic, 2)
  for (i64 r = 0; r < p->run_count; r++)
    for (i64 channel = 0; channel < c->channels; channel += CHANNELS) {
      const Run *run = p->runs + r;
      i64 count = MIN(CHANNELS, c->channels - channel), at = p->offset + channel;
      float inputs[c->taps][CHANNELS];
      memset(inputs, 0, sizeof inputs);
      for (i64 tap = 0; run->source && tap < history; tap++)
        memcpy(inputs[tap], run->source + at + tap * c->channels, 4 * count);
      for (i64 token = run->first; token < run->first + run->count; token++) {
        float total[CHANNELS] = {0};
        read_row(c->x + token * c->stride + channel, count, inputs[history]);
        for (i64 tap = 0; tap < c->taps; tap++) add_tap(c, tap, channel, count, inputs[tap], total);
        write_silu(c, token, channel, count, total);
        memmove(inputs[0], inputs[1], history * sizeof inputs[0]);
      }
      for (i64 tap = 0; run->target && tap < history; tap++)
        memcpy(run->target + at + tap * c->channels, inputs[tap], 4 * count);
    }
}

typedef struct {
  Heads q, k, v;
  i64 key_heads, heads, key_width, width;
  element *output;
} Delta;

// One token. `before` may be `after`. `errors` gets v less what the faded state recalls for k.
static void step(const Delta *d, i64 token, i64 head, float decay, float beta, const float *before, float *after,
                 float *errors) {
  i64 key_head = head / (d->heads / d->key_heads), width = d->width;
  float probes[2][d->key_width], recalled[2][width], written[width];
  read_row(head_at(d->k, token, key_head), d->key_width, probes[0]);
  read_row(head_at(d->q, token, key_head), d->key_width, probes[1]);
  read_row(head_at(d->v, token, head), width, errors);
  multiply(2, width, d->key_width, probes[0], d->key_width, 1, before, width, recalled[0], width, 0);
  float overlap = dot(probes[0], probes[1], d->key_width);
  for (i64 j = 0; j < width; j++) {
    errors[j] -= decay * recalled[0][j];
    written[j] = beta * errors[j];
    recalled[1][j] = decay * recalled[1][j] + overlap * written[j];
  }
  if (d->output) write_row(recalled[1], width, 1, d->output + (token * d->heads + head) * width);
  for (i64 i = 0; i < d->key_width; i++, before += width, after += width) {
    float key = probes[0][i];
#pragma omp simd
    for (i64 j = 0; j < width; j++) after[j] = decay * before[j] + key * written[j];
  }
}

typedef struct {
  Delta d;
  const element *decay;
  i64 decay_stride;
  const element *beta;
  i64 beta_stride;
  const float *log_rate, *bias;
  const Run *runs;
  i64 run_count, offset;
} PagedDelta;

void delta_rule_paged(const PagedDelta *p) {
  i64 size = p->d.key_width * p->d.width;
  float errors[p->d.width];
#pragma omp for collapse(2) schedule(dynamic, 2)
  for (i64 r = 0; r < p->run_count; r++)
    for (i64 head = 0; head < p->d.heads; head++) {
      const Run *run = p->runs + r;
      if (!run->count) continue;
      float *state = run->target + p->offset + head * size;
      const float *before = run->source ? run->source + p->offset + head * size : memset(state, 0, 4 * size);
      for (i64 i = 0; i < size; i += 16) __builtin_prefetch(before + i);
      for (i64 token = run->first; token < run->first + run->count; token++, before = state) {
        float x = to_float(p->decay[token * p->decay_stride + head]) + p->bias[head];
        float decay = expf(-expf(p->log_rate[head]) * (x > 20 ? x : log1pf(expf(x))));
        float beta = sigmoid(to_float(p->beta[token * p->beta_stride + head]));
        step(&p->d, token, head, decay, beta, before, state, errors);
      }
    }
}

// As in PackedBatch.segments.
typedef struct {
  i64 first, count, before;
} Segment;

typedef struct {
  Delta d;
  const float *log_decay, *beta;
  const Segment *segments;
  i64 segment_count, longest;
  const element *outer;
  float *to_q, *to_k;  // for each value head, for the caller to sum over those that share a key
  element *to_v;
  float *to_log_decay, *to_beta;
} PackedDelta;

// `states` gets zeros, and then the last state of each segment.
static void run_segments(const PackedDelta *p, i64 head, float *states) {
  i64 size = p->d.key_width * p->d.width;
  float errors[p->d.width];
  memset(states, 0, 4 * size);
  for (i64 s = 0; s < p->segment_count; s++) {
    const Segment *segment = p->segments + s;
    float *before = states + (segment->before + 1) * size, *state = states + (s + 1) * size;
    for (i64 token = segment->first; token < segment->first + segment->count; token++, before = state) {
      i64 at = token * p->d.heads + head;
      step(&p->d, token, head, expf(p->log_decay[at]), p->beta[at], before, state, errors);
    }
  }
}

void delta_rule(const PackedDelta *p) {
  float *states = floats((p->segment_count + 1) * p->d.key_width * p->d.width);
#pragma omp for schedule(dynamic)
  for (i64 head = 0; head < p->d.heads; head++) run_segments(p, head, states);
  free(states);
}

// `gradient` comes in as that of the state after the token, and leaves as that of the state `before` it.
static void step_backward(const PackedDelta *p, i64 token, i64 head, const float *before, const float *errors,
                          float *gradient) {
  const Delta *d = &p->d;
  i64 key_head = head / (d->heads / d->key_heads), width = d->width, at = token * d->heads + head;
  float decay = expf(p->log_decay[at]), beta = p->beta[at], to_log_decay = 0;
  float q[d->key_width], k[d->key_width], outer[width], to_written[width];
  float *to_q = p->to_q + at * d->key_width, *to_k = p->to_k + at * d->key_width;
  read_row(head_at(d->q, token, key_head), d->key_width, q);
  read_row(head_at(d->k, token, key_head), d->key_width, k);
  read_row(p->outer + at * width, width, outer);

  multiply(1, width, d->key_width, k, 0, 1, gradient, width, to_written, width, 0);
  float overlap = dot(q, k, d->key_width), through_written = beta * dot(errors, outer, width);
  for (i64 j = 0; j < width; j++) to_written[j] += overlap * outer[j];
  write_row(to_written, width, beta, p->to_v + at * width);
  p->to_beta[at] = dot(to_written, errors, width);
  for (i64 i = 0; i < d->key_width; i++, before += width, gradient += width) {
    float query = q[i], key = k[i] * beta, to_query = 0, to_key = 0, to_decay = 0;
#pragma omp simd reduction(+ : to_query, to_key, to_decay)
    for (i64 j = 0; j < width; j++) {
      float faded = decay * before[j], to_state = gradient[j] + query * outer[j];
      float to_faded = to_state - key * to_written[j];
      to_query += faded * outer[j];
      to_key += to_state * errors[j] - faded * to_written[j];
      to_decay += to_faded * faded;
      gradient[j] = decay * to_faded;
    }
    to_q[i] = to_query + k[i] * through_written;
    to_k[i] = beta * to_key;
    to_log_decay += to_decay;
  }
  p->to_log_decay[at] = to_log_decay;
}

// Only each segment's last state is kept. Its others are computed again on the way back, so segments should be short.
void delta_rule_backward(const PackedDelta *p) {
  i64 width = p->d.width, size = p->d.key_width * width, all = (p->segment_count + 1) * size;
  float *states = floats(all), *gradients = floats(all), *inner = floats((p->longest + 1) * size);
  float errors[p->longest][width];
#pragma omp for schedule(dynamic)
  for (i64 head = 0; head < p->d.heads; head++) {
    run_segments(p, head, states);
    memset(gradients, 0, 4 * all);
    for (i64 s = p->segment_count - 1; s >= 0; s--) {
      const Segment *segment = p->segments + s;
      float *gradient = gradients + (s + 1) * size, *to_fork = gradients + (segment->before + 1) * size;
      memcpy(inner, states + (segment->before + 1) * size, 4 * size);
      for (i64 i = 0; i < segment->count; i++) {
        i64 token = segment->first + i, at = token * p->d.heads + head;
        float *before = inner + i * size;
        step(&p->d, token, head, expf(p->log_decay[at]), p->beta[at], before, before + size, errors[i]);
      }
      for (i64 i = segment->count - 1; i >= 0; i--)
        step_backward(p, segment->first + i, head, inner + i * size, errors[i], gradient);
      for (i64 i = 0; i < size; i++) to_fork[i] += gradient[i];
    }
  }
  free(states);
  free(gradients);
  free(inner);
}
