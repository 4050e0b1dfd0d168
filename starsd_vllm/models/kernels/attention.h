// Attention under a tree mask, which reads the float16 cache in place.
// Keys lie in blocks of [head_dim][BLOCK], so that a vector holds one dimension of many cells.
// Values are [cells][head_dim].
//
// Queries that share a reading see some of a slot's trunk, and perhaps branches far beyond it. The
// whole blocks between the two are a gap, which is skipped. The cells that remain are numbered
// without it, as columns of the scores.
#pragma once
#include "simd.h"

#define BLOCK 16           // CELL_ALIGNMENT in batch.py
#define QUERIES 6          // that share one reading of the keys and values
#define VECS (LANES / 4)   // accumulators for each query: as many as the registers hold
#define STRIDE (VECS * LANES)

// A query sees first:fork and resume:end. For a token of a trunk, the second range is empty.
typedef struct {
  int first, fork, resume, end;
} Sight;

// Queries of one session that use one KV head. They may belong to different spans.
typedef struct {
  const half *keys, *values;  // from the slot's first cell
  int head_dim, count;
  const float *query[QUERIES];
  float *output[QUERIES];
  Sight sight[QUERIES];                // in cells, until `close_gap` makes them columns
  int first, end, gap_start, gap_len;  // of all the queries' columns, as `close_gap` finds them
} Queries;

// What the token at `index` of a text sees. A sliding window counts tokens of the text, not cells.
static Sight sight_of(int index, int fork, int shift, int window) {
  const int oldest = window ? MAX(0, index + 1 - window) : 0;
  if (!shift) return (Sight){oldest, index + 1, index + 1, index + 1};
  return (Sight){MIN(oldest, fork), fork, MAX(oldest, fork) + shift, index + 1 + shift};
}

static void close_gap(Queries *q) {
  int trunk_end = 0;
  int branch_start = INT32_MAX;
  for (const Sight *s = q->sight; s < q->sight + q->count; s++) {
    trunk_end = MAX(trunk_end, s->fork);
    if (s->resume < s->end) branch_start = MIN(branch_start, s->resume);
  }
  q->gap_start = (trunk_end + BLOCK - 1) / BLOCK * BLOCK;
  q->gap_len = branch_start == INT32_MAX ? 0 : MAX(0, branch_start / BLOCK * BLOCK - q->gap_start);
  q->first = INT32_MAX;
  q->end = 0;
  for (Sight *s = q->sight; s < q->sight + q->count; s++) {
    if (s->resume < s->end) {
      s->resume -= q->gap_len;
      s->end -= q->gap_len;
    }
    q->first = MIN(q->first, s->first);
    q->end = MAX(q->end, s->end);
  }
}

// The block that holds a column. Past the last column it is the last block, so no read overruns.
INLINE const half *block_of(const Queries *q, const half *cache, int column) {
  const int start = MIN(column, q->end - 1) / BLOCK * BLOCK;
  return cache + (size_t)(start < q->gap_start ? start : start + q->gap_len) * q->head_dim;
}

INLINE void score(const Queries *q, const int count, int from, int to, float *scores, int width) {
  for (int t = from; t < to; t += STRIDE) {
    const half *keys[VECS], *ahead[VECS];
    vec sum[QUERIES][VECS];
    UNROLL for (int v = 0; v < VECS; v++) {
      const int column = t + v * LANES;
      keys[v] = block_of(q, q->keys, column) + column % BLOCK;
      ahead[v] = column + 64 < to ? block_of(q, q->keys, column + 64)
                                  : block_of(q, q->values, from + (column - from) % 64);
      UNROLL for (int i = 0; i < count; i++) sum[i][v] = splat(0);
    }
    for (int d = 0; d < q->head_dim; d++)
      UNROLL for (int v = 0; v < VECS; v++) {
        __builtin_prefetch(ahead[v] + d * BLOCK, 0, 2);
        const vec key = load_half(keys[v] + d * BLOCK);
        UNROLL for (int i = 0; i < count; i++)
          sum[i][v] = vfma(key, splat(q->query[i][d]), sum[i][v]);
      }
    UNROLL for (int i = 0; i < count; i++)
      UNROLL for (int v = 0; v < VECS; v++) store(scores + i * width + t + v * LANES, sum[i][v]);
  }
}

INLINE void fill_unseen(float *scores, int from, int to, Sight sight, float value) {
  for (int t = from; t < sight.first; t++) scores[t] = value;
  for (int t = sight.fork; t < sight.resume; t++) scores[t] = value;
  for (int t = sight.end; t < to; t++) scores[t] = value;
}

// Turns scores[from:to] into weights, and returns their sum.
static float soften(float *scores, int from, int to, Sight sight) {
  fill_unseen(scores, from, to, sight, -INFINITY);
  vec peak = splat(-INFINITY), sum = splat(0);
  for (int t = from; t < to; t += LANES) peak = vmax(peak, load(scores + t));
  peak = splat(max_lanes(peak));
  for (int t = from; t < to; t += LANES) {
    const vec weight = vexp(load(scores + t) - peak);
    store(scores + t, weight);
    sum += weight;
  }
  // `vexp` never reaches zero. Its least result is lost in the sum, which is at least 1.
  fill_unseen(scores, from, to, sight, 0);
  return sum_lanes(sum);
}

INLINE void mix(const Queries *q, const int count, const int vecs, int d, const float *weights,
                int width, const float *totals) {
  vec sum[QUERIES][VECS];
  UNROLL for (int i = 0; i < count; i++)
    UNROLL for (int v = 0; v < vecs; v++) sum[i][v] = splat(0);
  for (int t = q->first; t < q->end;) {
    const int block_end = MIN(q->end, (t / BLOCK + 1) * BLOCK);
    const int at = t % BLOCK * q->head_dim + d;
    const half *value = block_of(q, q->values, t) + at;
    const half *ahead = block_of(q, q->values, t + 64) + at;
    for (; t < block_end; t++, value += q->head_dim, ahead += q->head_dim)
      UNROLL for (int v = 0; v < vecs; v++) {
        if (v % 2 == 0) __builtin_prefetch(ahead + v * LANES, 0, 2);
        const vec x = load_half(value + v * LANES);
        UNROLL for (int i = 0; i < count; i++)
          sum[i][v] = vfma(x, splat(weights[i * width + t]), sum[i][v]);
      }
  }
  UNROLL for (int i = 0; i < count; i++)
    UNROLL for (int v = 0; v < vecs; v++)
      store(q->output[i] + d + v * LANES, sum[i][v] * splat(1 / totals[i]));
}

INLINE void attend_tile(const Queries *q, const int count, float *scores, int width) {
  const int from = q->first / STRIDE * STRIDE;
  const int to = (q->end + LANES - 1) / LANES * LANES;
  float totals[QUERIES];
  score(q, count, from, to, scores, width);
  for (int i = 0; i < count; i++) totals[i] = soften(scores + i * width, from, to, q->sight[i]);
  int d = 0;
  for (; d + STRIDE <= q->head_dim; d += STRIDE) mix(q, count, VECS, d, scores, width, totals);
  for (; d < q->head_dim; d += LANES) mix(q, count, 1, d, scores, width, totals);
}

// `scores` is scratch space of [QUERIES][width], where width covers the cells in whole STRIDEs.
static void attend(Queries *q, float *scores, int width) {
  close_gap(q);
#define TILE(n) case n: attend_tile(q, n, scores, width); break;
  switch (q->count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
#undef TILE
}
