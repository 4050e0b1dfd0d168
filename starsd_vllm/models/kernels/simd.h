// Vectors of floats, as wide as the instruction set allows: AVX-512 with VNNI, or AVX2.
// A `vec` has LANES floats, and an `ivec` has LANES 32-bit integers. V(op) names the intrinsic of
// that width. Arithmetic operators work on a `vec`, as an extension of GCC and Clang.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef uint16_t half;  // the bits of a float16

#ifdef __AVX512VNNI__
#define LANES 16
#define V(op) _mm512_##op
typedef __m512 vec;
typedef __m512i ivec;
INLINE vec load_half(const half *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((void *)p)); }
INLINE float sum_lanes(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vec v) { return _mm512_reduce_max_ps(v); }
INLINE int any_above(vec v, float x) { return _mm512_cmp_ps_mask(v, V(set1_ps)(x), _CMP_GT_OQ); }
INLINE void store_int8(int8_t *p, ivec v) { _mm_storeu_si128((void *)p, _mm512_cvtsepi32_epi8(v)); }
#else
#define LANES 8
#define V(op) _mm256_##op
typedef __m256 vec;
typedef __m256i ivec;
INLINE vec load_half(const half *p) { return _mm256_cvtph_ps(_mm_loadu_si128((void *)p)); }
INLINE float sum_lanes(vec v) {
  __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  x += _mm_movehl_ps(x, x);
  return x[0] + x[1];
}
INLINE float max_lanes(vec v) {
  __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_max_ps(x, _mm_movehl_ps(x, x));
  return MAX(x[0], x[1]);
}
INLINE int any_above(vec v, float x) {
  return _mm256_movemask_ps(_mm256_cmp_ps(v, V(set1_ps)(x), _CMP_GT_OQ));
}
INLINE void store_int8(int8_t *p, ivec v) {
  __m128i x = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  _mm_storel_epi64((void *)p, _mm_packs_epi16(x, x));
}
#endif

#define load V(loadu_ps)
#define store V(storeu_ps)
#define splat V(set1_ps)  // the same value in every lane
#define vfma V(fmadd_ps)  // a * b + c
#define vmax V(max_ps)

// Converts to float16. It saturates at the largest finite value, so that no infinity enters the KV
// cache.
INLINE half to_half(float x) { return _cvtss_sh(MAX(MIN(x, 65504.0f), -65504.0f), 0); }

// Computes e^x as 2^n * e^r, with a Taylor series for the small remainder r. The relative error is
// below 1e-5. x is first clamped to [-60, 60], so the result is never zero or infinite.
INLINE vec vexp(vec x) {
  x = V(min_ps)(vmax(x, splat(-60)), splat(60));
  ivec n = V(cvtps_epi32)(x * splat(1.44269504f));  // x / ln(2), rounded
  vec r = vfma(V(cvtepi32_ps)(n), splat(-0.69314718f), x);  // x - n * ln(2)
  vec p = vfma(r, splat(1.0f / 120), splat(1.0f / 24));
  p = vfma(p, r, splat(1.0f / 6));
  p = vfma(p, r, splat(0.5f));
  p = vfma(p, r, splat(1));
  p = vfma(p, r, splat(1));
  // Adding n to a float's exponent, which begins at bit 23, multiplies the float by 2^n.
  return (vec)V(add_epi32)((ivec)p, V(slli_epi32)(n, 23));
}
