// Attention under the tree mask that batch.py shows. It reads the float16 cache in place.
//
// One head's values are [num_cells][head_dim]. Its keys are [num_cells / BLOCK][head_dim][BLOCK],
// so that one vector holds the same dimension of many cells.
//
// A tile is up to QUERIES queries that share one reading of the keys and values. They see some of
// their slot's trunk, and perhaps branches far beyond it. The whole blocks between the two are a
// gap, which is skipped. The cells that remain are numbered without the gap, as the columns of the
// scores.
//
// Where a function takes `count`, that equals the tile's. It is passed as a constant, so that the
// compiler unrolls the loops over the queries and holds their sums in registers.
#pragma once
#include "simd.h"

#define BLOCK 16               // the cells in a block, which is CELL_ALIGNMENT in batch.py
#define QUERIES 6              // the most queries in a tile, of which native.py has a copy
#define VECS (LANES / 4)       // accumulators for each query: as many as the registers hold
#define STRIDE (VECS * LANES)  // the columns, or the dimensions, that those accumulators cover
#define AHEAD 64               // how many columns ahead of its reads a loop prefetches

// A query sees [trunk_start, trunk_end) and [branch_start, branch_end). For a token of a trunk, the
// second range is empty, and lies at the end of the first.
typedef struct {
  int trunk_start, trunk_end, branch_start, branch_end;
} Visible;

// Queries of one session that use the same KV head. They may belong to different spans.
typedef struct {
  const half *keys, *values;  // that head's, from the slot's first cell
  int head_dim, count;
  const float *query[QUERIES];  // each [head_dim], already multiplied by the softmax's scale
  float *output[QUERIES];       // each [head_dim]
  Visible visible[QUERIES];     // in cells, until `close_gap` turns them into columns
  // `close_gap` sets these four. Together, the queries see the columns [first, end).
  int first, end, gap_start, gap_len;
} QueryTile;

// Returns the cells that the token at `index` of a text sees. A sliding window counts the text's
// tokens, and not cells.
static Visible visible_cells(int index, int fork, int shift, int sliding_window) {
  const int oldest = sliding_window ? MAX(0, index + 1 - sliding_window) : 0;
  if (!shift) return (Visible){oldest, index + 1, index + 1, index + 1};
  return (Visible){MIN(oldest, fork), fork, MAX(oldest, fork) + shift, index + 1 + shift};
}

// Finds the tile's gap, and turns each query's cells into columns.
static void close_gap(QueryTile *q) {
  int trunk_end = 0;
  int branch_start = INT32_MAX;
  for (const Visible *s = q->visible; s < q->visible + q->count; s++) {
    trunk_end = MAX(trunk_end, s->trunk_end);
    if (s->branch_start < s->branch_end) branch_start = MIN(branch_start, s->branch_start);
  }
  q->gap_start = (trunk_end + BLOCK - 1) / BLOCK * BLOCK;
  q->gap_len = branch_start == INT32_MAX ? 0 : MAX(0, branch_start / BLOCK * BLOCK - q->gap_start);
  q->first = INT32_MAX;
  q->end = 0;
  for (Visible *s = q->visible; s < q->visible + q->count; s++) {
    if (s->branch_start < s->branch_end) {
      s->branch_start -= q->gap_len;
      s->branch_end -= q->gap_len;
    }
    q->first = MIN(q->first, s->trunk_start);
    q->end = MAX(q->end, s->branch_end);
  }
}

// Returns the block of `cache`, which is the tile's keys or values, that holds a column. Past the
// last column it returns the last block, so that no read overruns the slot.
INLINE const half *block_of(const QueryTile *q, const half *cache, int column) {
  const int start = MIN(column, q->end - 1) / BLOCK * BLOCK;
  return cache + (size_t)(start < q->gap_start ? start : start + q->gap_len) * q->head_dim;
}

// Writes each query's product with the keys of the columns [from, to) to scores[count][width]. It
// works in whole STRIDEs, so it may write beyond `to`.
INLINE void score(const QueryTile *q, const int count, int from, int to, float *scores, int width) {
  for (int t = from; t < to; t += STRIDE) {
    const half *keys[VECS], *ahead[VECS];
    vec sum[QUERIES][VECS];
    UNROLL for (int v = 0; v < VECS; v++) {
      const int column = t + v * LANES;
      keys[v] = block_of(q, q->keys, column) + column % BLOCK;
      // Prefetch later keys, or near their end the first values, which are read next.
      ahead[v] = column + AHEAD < to ? block_of(q, q->keys, column + AHEAD)
                                     : block_of(q, q->values, from + (column - from) % AHEAD);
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

// Sets one query's scores to `value` in those of the columns [from, to) that it does not see.
INLINE void fill_masked(float *scores, int from, int to, Visible visible, float value) {
  for (int t = from; t < visible.trunk_start; t++) scores[t] = value;
  for (int t = visible.trunk_end; t < visible.branch_start; t++) scores[t] = value;
  for (int t = visible.branch_end; t < to; t++) scores[t] = value;
}

// Turns one query's scores in the columns [from, to) into the softmax's weights, without
// normalizing them. Returns their sum.
static float softmax_weights(float *scores, int from, int to, Visible visible) {
  fill_masked(scores, from, to, visible, -INFINITY);
  vec peak = splat(-INFINITY), sum = splat(0);
  for (int t = from; t < to; t += LANES) peak = vmax(peak, load(scores + t));
  peak = splat(max_lanes(peak));
  for (int t = from; t < to; t += LANES) {
    const vec weight = vexp(load(scores + t) - peak);
    store(scores + t, weight);
    sum += weight;
  }
  // `vexp` never returns zero, so the masked weights are cleared here. The sum needs no correction:
  // it is at least 1, and those weights are too small to change it.
  fill_masked(scores, from, to, visible, 0);
  return sum_lanes(sum);
}

// Writes `vecs` vectors of each query's output, from dimension `d` on. An output is the sum of the
// values under weights[count][width], divided by the query's entry in totals[count].
INLINE void sum_values(const QueryTile *q, const int count, const int vecs, int d,
                       const float *weights, int width, const float *totals) {
  vec sum[QUERIES][VECS];
  UNROLL for (int i = 0; i < count; i++)
    UNROLL for (int v = 0; v < vecs; v++) sum[i][v] = splat(0);
  for (int t = q->first; t < q->end;) {
    const int block_end = MIN(q->end, (t / BLOCK + 1) * BLOCK);
    const int offset = t % BLOCK * q->head_dim + d;
    const half *value = block_of(q, q->values, t) + offset;
    const half *ahead = block_of(q, q->values, t + AHEAD) + offset;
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

INLINE void attend_tile(const QueryTile *q, const int count, float *scores, int width) {
  const int from = q->first / STRIDE * STRIDE;
  const int to = (q->end + LANES - 1) / LANES * LANES;
  float totals[QUERIES];
  score(q, count, from, to, scores, width);
  for (int i = 0; i < count; i++)
    totals[i] = softmax_weights(scores + i * width, from, to, q->visible[i]);
  int d = 0;
  for (; d + STRIDE <= q->head_dim; d += STRIDE)
    sum_values(q, count, VECS, d, scores, width, totals);
  for (; d < q->head_dim; d += LANES) sum_values(q, count, 1, d, scores, width, totals);
}

// Computes the outputs of a tile's queries. `scores` is scratch space of [QUERIES][width], where
// `width` is a multiple of STRIDE that reaches beyond every cell that the queries see.
static void attend(QueryTile *q, float *scores, int width) {
  close_gap(q);
#define TILE(n) case n: attend_tile(q, n, scores, width); break;
  switch (q->count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
#undef TILE
}
