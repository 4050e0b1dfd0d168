// Linear layers in int8.
//
// Weights have a scale for each output. Activations have a scale for each group of 64 inputs, so
// that an outlier costs precision only in its own group.
//
// The CPU's instructions multiply unsigned bytes by signed ones. So each weight is stored with 128
// added, and each group of activations has a correction that takes the effect of that out again.
#pragma once
#include "simd.h"

// native.py has copies of GROUP and PANEL.
#define GROUP 64  // the activations that share a scale
#define PANEL 32  // the outputs whose weights are stored together
#define PANEL_VECS (PANEL / LANES)

typedef struct {
  // [outputs / PANEL][inputs / 4][PANEL][4], which is the order in which the weights are read.
  // Each is an int8 value plus 128.
  const uint8_t *weight;
  const float *scale, *bias;  // [outputs]
  int32_t inputs, outputs;    // both padded to multiples of GROUP
} Linear;

// GROUP consecutive activations of one row, quantized.
typedef struct {
  int8_t values[GROUP];
  float scale;
  int32_t correction;  // -128 * sum(values), which cancels the 128 that was added to each weight
} Group;

// Quantizes x[size] to out[size / GROUP].
INLINE void quantize(const float *x, int size, Group *out) {
  for (; size; size -= GROUP, x += GROUP, out++) {
    vec peak = splat(1e-20f), sum = splat(0);
    for (int i = 0; i < GROUP; i += LANES) peak = vmax(peak, vmax(load(x + i), -load(x + i)));
    out->scale = max_lanes(peak) / 63;  // 7 bits, so that AVX2's 16-bit sums cannot saturate
    for (int i = 0; i < GROUP; i += LANES) {
      ivec rounded = V(cvtps_epi32)(load(x + i) * splat(1 / out->scale));
      store_int8(out->values + i, rounded);
      sum += V(cvtepi32_ps)(rounded);
    }
    out->correction = (int32_t)(-128 * sum_lanes(sum));
  }
}

// `dot4` adds to each lane of `sum` the dot product of four weights and four activations. Both
// instruction sets give the same integers. TILE_ROWS is how many rows share a reading of a panel.
// The sum is written in assembly because GCC otherwise copies every accumulator on every use.
#ifdef __AVX512VNNI__
#define TILE_ROWS 8
INLINE ivec dot4(ivec sum, const uint8_t *w, ivec x) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(_mm512_load_si512(w)), "v"(x));
  return sum;
}
#else
#define TILE_ROWS 2
INLINE ivec dot4(ivec sum, const uint8_t *w, ivec x) {
  const ivec pairs = _mm256_maddubs_epi16(_mm256_load_si256((void *)w), x);
  const ivec fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(fours));
  return sum;
}
#endif

// Multiplies a tile of up to TILE_ROWS rows by the panel that begins at output `column`.
//   x: [rows][inputs / GROUP]
//   y: [rows][outputs]. The panel's columns are overwritten, or with `accumulate` added to.
// It prefetches from `ahead`, which advances by `pace` bytes per 128 bytes of weights read.
INLINE void linear_tile(const Linear *layer, int column, const Group *x, const int rows, float *y,
                        int accumulate, const uint8_t *ahead, int pace) {
  const int groups = layer->inputs / GROUP;
  const uint8_t *w = layer->weight + (size_t)column * layer->inputs;
  // Each group is summed in integers, in `sum`, and then scaled and added to `total`.
  vec total[TILE_ROWS][PANEL_VECS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < PANEL_VECS; v++) total[r][v] = splat(0);
  for (int g = 0; g < groups; g++) {
    ivec sum[TILE_ROWS][PANEL_VECS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < PANEL_VECS; v++)
        sum[r][v] = V(set1_epi32)(x[r * groups + g].correction);
    _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i += 4, w += 4 * PANEL, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      __builtin_prefetch(ahead + 64, 0, 2);
      UNROLL for (int r = 0; r < rows; r++) {
        int32_t four_inputs;
        memcpy(&four_inputs, x[r * groups + g].values + i, 4);
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
          sum[r][v] = dot4(sum[r][v], w + v * 4 * LANES, V(set1_epi32)(four_inputs));
      }
    }
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < PANEL_VECS; v++)
        total[r][v] = vfma(V(cvtepi32_ps)(sum[r][v]), splat(x[r * groups + g].scale), total[r][v]);
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
      const int at = column + v * LANES;
      float *out = y + (size_t)r * layer->outputs + at;
      vec result = vfma(total[r][v], load(layer->scale + at), load(layer->bias + at));
      if (accumulate) result += load(out);
      store(out, result);
    }
}

// Multiplies x[rows][inputs / GROUP] by the layer, and writes the result to y[rows][outputs], or
// with `accumulate` adds it. The threads of the enclosing OpenMP team divide the panels among them.
static void linear(const Linear *layer, const Group *x, int rows, float *y, int accumulate) {
  const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, bytes = PANEL * layer->inputs;
#pragma omp for schedule(static)
  for (int column = 0; column < layer->outputs; column += PANEL) {
    // To keep memory busy throughout, each of a panel's tiles prefetches an equal part of the next
    // panel. A single tile prefetches 4096 bytes ahead of its own reads instead.
    const uint8_t *ahead = layer->weight + (size_t)column * layer->inputs;
    ahead += tiles == 1 ? 4096 : bytes;
    for (int r = 0; r < rows; r += TILE_ROWS, ahead += bytes / tiles) {
#define TILE(n)                                                            \
  case n:                                                                  \
    linear_tile(layer, column, x + r * (layer->inputs / GROUP), n,         \
                y + (size_t)r * layer->outputs, accumulate, ahead,         \
                (4 * PANEL + tiles - 1) / tiles);                          \
    break;
      switch (MIN(rows - r, TILE_ROWS)) {
        TILE(1) TILE(2)
#if TILE_ROWS > 2
        TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)
#endif
      }
#undef TILE
    }
  }
}
