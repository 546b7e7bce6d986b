// Attention over a packed trie (see packed.py) and over the paged cache (see paged.py).
#include "kernels.h"

typedef struct {
  Heads q, k, v;
  i64 tokens, query_heads, key_heads, width;
  double scale, softcap;
  i64 window;
  element *output;
} Attention;

// ---- Training. A thread takes a head, and goes through it in square tiles. ----

enum { TILE = LANES == 16 ? 64 : 48 };

typedef struct {
  Attention a;
  const i64 *ends, *positions;
  float *normalisers;  // [query heads, tokens]
  const element *outer;
  element *to_q;
  float *to_kv;  // [2, query heads, tokens, width], for the caller to sum over the heads that share a key
} Packed;

static void read_rows(Heads x, i64 head, i64 first, i64 count, i64 width, float *rows) {
  for (i64 i = 0; i < count; i++) read_row(head_at(x, first + i, head), width, rows + i * width);
}

// As [tiles][width][TILE], padded with zeros.
static void read_columns(Heads x, i64 head, i64 tokens, i64 width, float *tiles) {
  memset(tiles + (tokens - 1) / TILE * TILE * width, 0, 4 * TILE * width);
  for (i64 first = 0; first < tokens; first += TILE)
    transpose(head_at(x, first, head), IS_NARROW, x.token, MIN(TILE, tokens - first), width, tiles + first * width,
              TILE);
}

// The first token of each tile of keys that some query sees. Returns their count.
static i64 visible_tiles(const Packed *p, i64 query, i64 queries, i64 *tiles) {
  i64 count = 0, lowest = p->positions[query];
  for (i64 i = query; i < query + queries; i++) lowest = MIN(lowest, p->positions[i]);
  i64 horizon = p->a.window ? lowest - p->a.window : -1;
  for (i64 key = 0; key <= query; key += TILE) {
    int is_seen = 0;
    for (i64 j = key; j < MIN(key + TILE, p->a.tokens); j++)
      is_seen |= (p->ends[j] > query) & (p->positions[j] > horizon);
    if (is_seen) tiles[count++] = key;
  }
  return count;
}

// One tile's scores, with -inf where the key is hidden.
static void score_tile(const Packed *p, const float *q, const float *columns, i64 query, i64 queries, i64 key,
                       float *scores, i64 stride) {
  multiply(queries, TILE, p->a.width, q, p->a.width, 1, columns + key * p->a.width, TILE, scores, stride, 0);
  int32_t ends[TILE] = {0}, positions[TILE] = {0};
  for (i64 j = 0; j < MIN(TILE, p->a.tokens - key); j++)
    ends[j] = p->ends[key + j], positions[j] = p->positions[key + j];
  for (i64 i = 0; i < queries; i++, scores += stride) {
    int32_t token = query + i, last = token - key, horizon = p->a.window ? p->positions[token] - p->a.window : -1;
    score(scores, TILE, p->a.scale, p->a.softcap);
#pragma omp simd
    for (int j = 0; j < TILE; j++)
      scores[j] = (j <= last) & (token < ends[j]) & (positions[j] > horizon) ? scores[j] : -INFINITY;
  }
}

void attend(const Packed *p) {
  const Attention *a = &p->a;
  i64 width = a->width, padded = CEIL_DIV(a->tokens, TILE) * TILE, tiles[padded / TILE], loaded = -1;
  float *keys = floats(padded * width), *values = floats(padded * width), *scores = floats(TILE * padded);
  float q[TILE * width], output[TILE * width], sums[TILE];
#pragma omp for collapse(2) schedule(dynamic, 4)
  for (i64 head = 0; head < a->query_heads; head++)
    for (i64 query = 0; query < a->tokens; query += TILE) {
      i64 key_head = head / (a->query_heads / a->key_heads), queries = MIN(TILE, a->tokens - query);
      if (key_head != loaded) {
        read_columns(a->k, key_head, a->tokens, width, keys);
        read_rows(a->v, key_head, 0, a->tokens, width, values);
        loaded = key_head;
      }
      read_rows(a->q, head, query, queries, width, q);
      i64 count = visible_tiles(p, query, queries, tiles), stride = count * TILE;
      for (i64 t = 0; t < count; t++) score_tile(p, q, keys, query, queries, tiles[t], scores + t * TILE, stride);
      for (i64 i = 0; i < queries; i++) {
        float top = highest(scores + i * stride, stride);
        sums[i] = exponentials(scores + i * stride, stride, top);
        p->normalisers[head * a->tokens + query + i] = top + logf(sums[i]);
      }
      for (i64 t = 0; t < count; t++)
        multiply(queries, width, MIN(TILE, a->tokens - tiles[t]), scores + t * TILE, stride, 1,
                 values + tiles[t] * width, width, output, width, t > 0);
      for (i64 i = 0; i < queries; i++)
        write_row(output + i * width, width, 1 / sums[i], a->output + ((query + i) * a->query_heads + head) * width);
    }
  free(keys);
  free(values);
  free(scores);
}

void attend_backward(const Packed *p) {
  const Attention *a = &p->a;
  i64 width = a->width, padded = CEIL_DIV(a->tokens, TILE) * TILE, tiles[padded / TILE];
  float *keys = floats(padded * width), *key_columns = floats(padded * width), *value_columns = floats(padded * width);
  float q[TILE * width], outer[TILE * width], to_q[TILE * width], shares[TILE * TILE], to_scores[TILE * TILE];
  float expected[TILE], scale = a->scale, flattening = a->softcap ? 1 / (a->softcap * a->softcap) : 0;
  Heads outers = {p->outer, a->query_heads * width, width}, outputs = {a->output, a->query_heads * width, width};
#pragma omp for schedule(dynamic)
  for (i64 head = 0; head < a->query_heads; head++) {
    i64 key_head = head / (a->query_heads / a->key_heads), size = a->tokens * width;
    float *to_k = memset(p->to_kv + head * size, 0, 4 * size);
    float *to_v = memset(p->to_kv + (a->query_heads + head) * size, 0, 4 * size);
    read_rows(a->k, key_head, 0, a->tokens, width, keys);
    read_columns(a->k, key_head, a->tokens, width, key_columns);
    read_columns(a->v, key_head, a->tokens, width, value_columns);
    for (i64 query = 0; query < a->tokens; query += TILE) {
      i64 queries = MIN(TILE, a->tokens - query), count = visible_tiles(p, query, queries, tiles);
      read_rows(outers, head, query, queries, width, outer);
      read_rows(outputs, head, query, queries, width, q);
      for (i64 i = 0; i < queries; i++) expected[i] = dot(outer + i * width, q + i * width, width);
      read_rows(a->q, head, query, queries, width, q);
      for (i64 t = 0; t < count; t++) {
        i64 at = tiles[t] * width, key_count = MIN(TILE, a->tokens - tiles[t]);
        score_tile(p, q, key_columns, query, queries, tiles[t], shares, TILE);
        multiply(queries, TILE, width, outer, width, 1, value_columns + at, TILE, to_scores, TILE, 0);
        for (i64 i = 0; i < queries; i++) {
          float normaliser = p->normalisers[head * a->tokens + query + i];
#pragma omp simd
          for (i64 j = i * TILE; j < (i + 1) * TILE; j++) {
            float slope = shares[j] == -INFINITY ? 0 : scale * (1 - flattening * shares[j] * shares[j]);
            shares[j] = exponential(shares[j] - normaliser);
            to_scores[j] = shares[j] * (to_scores[j] - expected[i]) * slope;
          }
        }
        multiply(queries, width, key_count, to_scores, TILE, 1, keys + at, width, to_q, width, t > 0);
        multiply(key_count, width, queries, to_scores, 1, TILE, q, width, to_k + at, width, 1);
        multiply(key_count, width, queries, shares, 1, TILE, outer, width, to_v + at, width, 1);
      }
      for (i64 i = 0; i < queries; i++)
        write_row(to_q + i * width, width, 1, p->to_q + ((query + i) * a->query_heads + head) * width);
    }
  }
  free(keys);
  free(key_columns);
  free(value_columns);
}

// ---- Sampling. A block holds its keys as [width][BLOCK], so that one vector spans several of them. ----

enum { BLOCK = 16, QUERIES = 24 };

typedef struct {
  const element *block;
  i64 position, count;
} Entry;

typedef struct {
  i64 first, count, position;
  const Entry *table;
  i64 entries;
} Tile;

typedef struct {
  element *block;
  i64 offset;
} Write;

typedef struct {
  Attention a;
  const Write *writes;
  const Tile *tiles;
  i64 tile_count, layer;
} Paged;

// The keys or values of one block, in float32. Blocks are scattered, so the next one is asked for meanwhile.
INLINE const float *read_block(const Entry *entry, const Entry *end, i64 offset, i64 size, float *scratch) {
  if (entry + 1 < end)
    for (i64 i = 0; i < size; i += 64 / sizeof(element)) __builtin_prefetch(entry[1].block + offset + i, 0, 2);
  if (!IS_NARROW) return (const float *)(entry->block + offset);
  read_row(entry->block + offset, size, scratch);
  return scratch;
}

// Queries `first` on, of those that a tile has for one key head. They are counted by token, then by head.
static void attend_queries(const Paged *p, const Tile *tile, i64 key_head, i64 first, i64 queries, float *scores) {
  const Attention *a = &p->a;
  i64 width = a->width, group = a->query_heads / a->key_heads, size = BLOCK * width;
  i64 keys = (2 * p->layer * a->key_heads + key_head) * size, values = keys + a->key_heads * size;
  i64 earliest = tile->position + first / group, latest = tile->position + (first + queries - 1) / group;
  const Entry *begin = tile->table, *end = begin + tile->entries;
  while (end[-1].position > latest) end--;
  while (a->window && begin->position + begin->count <= earliest - a->window + 1) begin++;

  float q[QUERIES * width], output[QUERIES * width], block[size], sums[QUERIES];
  i64 stride = (end - begin) * BLOCK;
  for (i64 i = first; i < first + queries; i++)
    read_row(head_at(a->q, tile->first + i / group, key_head * group + i % group), width, q + (i - first) * width);
  for (const Entry *entry = begin; entry < end; entry++)
    multiply(queries, BLOCK, width, q, width, 1, read_block(entry, end, keys, size, block), BLOCK,
             scores + (entry - begin) * BLOCK, stride, 0);
  for (i64 i = 0; i < queries; i++) {
    float *row = scores + i * stride;
    i64 position = tile->position + (first + i) / group, horizon = a->window ? position - a->window : -1;
    score(row, stride, a->scale, a->softcap);
    for (const Entry *entry = begin; entry < end; entry++) {
      i64 from = horizon + 1 - entry->position, to = MIN(entry->count, position + 1 - entry->position);
      if (from > 0 || to < BLOCK)
        for (i64 j = 0; j < BLOCK; j++)
          if (j < from || j >= to) row[(entry - begin) * BLOCK + j] = -INFINITY;
    }
    sums[i] = exponentials(row, stride, highest(row, stride));
  }
  for (const Entry *entry = begin; entry < end; entry++)
    multiply(queries, width, MIN(entry->count, latest + 1 - entry->position), scores + (entry - begin) * BLOCK, stride,
             1, read_block(entry, end, values, size, block), width, output, width, entry > begin);
  for (i64 i = first; i < first + queries; i++) {
    i64 head = (tile->first + i / group) * a->query_heads + key_head * group + i % group;
    write_row(output + (i - first) * width, width, 1 / sums[i - first], a->output + head * width);
  }
}

void attend_paged(const Paged *p) {
  const Attention *a = &p->a;
  i64 width = a->width, size = BLOCK * width, group = a->query_heads / a->key_heads, entries = 0;
#pragma omp for collapse(2) schedule(static)
  for (i64 head = 0; head < a->key_heads; head++)
    for (i64 token = 0; token < a->tokens; token++) {
      Write write = p->writes[token];
      if (!write.block) continue;
      element *keys = write.block + (2 * p->layer * a->key_heads + head) * size, *values = keys + a->key_heads * size;
      const element *key = head_at(a->k, token, head);
      for (i64 i = 0; i < width; i++) keys[i * BLOCK + write.offset] = key[i];
      memcpy(values + write.offset * width, head_at(a->v, token, head), width * sizeof(element));
    }
  for (i64 t = 0; t < p->tile_count; t++) entries = MAX(entries, p->tiles[t].entries);
  float *scores = floats(QUERIES * entries * BLOCK);
#pragma omp for collapse(2) schedule(dynamic)
  for (i64 head = 0; head < a->key_heads; head++)
    for (i64 t = 0; t < p->tile_count; t++) {
      i64 queries = p->tiles[t].count * group;
      for (i64 first = 0; first < queries; first += QUERIES)
        attend_queries(p, p->tiles + t, head, first, MIN(QUERIES, queries - first), scores);
    }
  free(scores);
}
