// A Llama-like model's forward pass, with int8 linear layers and a float16 KV cache.
//
// Python calls `forward`, `top_k`, `project` and `linear_layers`. native.py mirrors the structs, so
// a change to one must be made there too. Python also owns all memory: nothing here allocates.
//
// A pass is one OpenMP parallel region. Every thread calls every step, and each step's loop divides
// its work among the threads and ends in a barrier.
#include "attention.h"
#include "linear.h"

#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#endif

typedef struct {
  Linear qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm;  // [hidden_size]
  const float *qk_norm;                    // [num_heads + num_kv_heads][head_dim], or NULL
  int32_t sliding_window;                  // 0 for none
} Layer;

typedef struct {
  const Layer *layers;  // [num_layers]
  Linear output;
  const float *final_norm;  // [hidden_size]
  // [num_layers][2][num_kv_heads][num_cells * head_dim], with the keys before the values.
  // attention.h has the layout within a head.
  half *cache;
  int32_t num_layers, hidden_size, num_heads, num_kv_heads, head_dim, num_cells, threads;
  float eps;
} Model;

// A pass's inputs, outputs and scratch space. A row is as wide as the padded linear layer that
// reads or writes it.
typedef struct {
  // [num_tokens][output.inputs]: the residual stream, which on entry has the embeddings. On exit,
  // its first num_logits rows have the output layer's input.
  float *hidden;
  const float *cos, *sin;  // [num_tokens][head_dim / 2]
  // These are as in batch.py, except that the first four all have an entry for each token.
  const int32_t *indices, *first_cells, *forks, *shifts;  // [num_tokens]
  const int32_t *session_starts;                          // [num_sessions + 1]
  const int32_t *logit_indices;                           // [num_logits], ascending
  float *logits;                                          // [num_logits][output.outputs]
  // The next four are scratch space.
  float *projected;  // [num_tokens][qkv.outputs or gate_up.outputs]
  float *attended;   // [num_tokens][out.inputs]. Its padding is never written, and must be zeros.
  float *scores;     // [threads][QUERIES][scores_width]
  Group *groups;     // [num_tokens][inputs / GROUP]: the next linear layer's quantized input
  int32_t num_tokens, num_sessions, num_logits, scores_width;
} Batch;

// x, weight and out are [size], which is a multiple of LANES. `out` may be `x`.
static void rms_norm(const float *x, const float *weight, int size, float eps, float *out) {
  vec sum = splat(0);
  for (int i = 0; i < size; i += LANES) sum = vfma(load(x + i), load(x + i), sum);
  const vec scale = splat(1 / sqrtf(sum_lanes(sum) / size + eps));
  for (int i = 0; i < size; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
}

// Norms the first `rows` rows of `hidden`, and quantizes them into `groups`. The final norm's
// result also replaces those rows, for a caller that wants the output layer's input.
static void norm_and_quantize(const Model *m, const Batch *b, const float *weight, int rows) {
  const int width = m->output.inputs;
#pragma omp for
  for (int r = 0; r < rows; r++) {
    float x[width];
    memset(x, 0, sizeof x);
    rms_norm(b->hidden + (size_t)r * width, weight, m->hidden_size, m->eps, x);
    quantize(x, width, b->groups + r * (width / GROUP));
    if (weight == m->final_norm) memcpy(b->hidden + (size_t)r * width, x, sizeof x);
  }
}

// Returns one KV head's keys, or its values, for all cells.
static half *cache_of(const Model *m, int layer, int is_value, int head) {
  const size_t index = (layer * 2 + is_value) * m->num_kv_heads + head;
  return m->cache + index * m->num_cells * m->head_dim;
}

// Norms and rotates layer l's queries and keys in `projected`, and stores each token's keys and
// values in its cell. It also multiplies the queries by the softmax's scale.
static void rotate_and_store(const Model *m, const Batch *b, int l) {
  const Layer *layer = &m->layers[l];
  const int dim = m->head_dim;
  const int pairs = dim / 2;
#pragma omp for
  for (int t = 0; t < b->num_tokens; t++) {
    float *qkv = b->projected + (size_t)t * layer->qkv.outputs;
    const float *cos = b->cos + t * pairs, *sin = b->sin + t * pairs;
    for (int h = 0; h < m->num_heads + m->num_kv_heads; h++) {
      float *x = qkv + h * dim;
      if (layer->qk_norm) rms_norm(x, layer->qk_norm + h * dim, dim, m->eps, x);
      const float scale = h < m->num_heads ? 1 / sqrtf(dim) : 1;
      for (int i = 0; i < pairs; i++) {
        const float re = x[i] * scale, im = x[pairs + i] * scale;
        x[i] = re * cos[i] - im * sin[i];
        x[pairs + i] = im * cos[i] + re * sin[i];
      }
    }
    const size_t cell = (size_t)b->first_cells[t] + b->indices[t] + b->shifts[t];
    for (int h = 0; h < m->num_kv_heads; h++) {
      const float *key = qkv + (m->num_heads + h) * dim;
      const float *value = key + m->num_kv_heads * dim;
      half *keys = cache_of(m, l, 0, h) + cell / BLOCK * BLOCK * dim + cell % BLOCK;
      half *values = cache_of(m, l, 1, h) + cell * dim;
      for (int d = 0; d < dim; d++) {
        keys[d * BLOCK] = to_half(key[d]);
        values[d] = to_half(value[d]);
      }
    }
  }
}

// Attends from the queries in `projected` into `attended`, and quantizes that into `groups`.
//
// For each KV head, a session's queries are divided into tiles, whatever their spans. One KV head's
// tiles follow each other, so all but the first find its keys and values in the processor's cache.
static void self_attention(const Model *m, const Batch *b, int l) {
  const Layer *layer = &m->layers[l];
  const int dim = m->head_dim;
  const int heads_per_kv_head = m->num_heads / m->num_kv_heads;
  float *scores = b->scores + (size_t)omp_get_thread_num() * QUERIES * b->scores_width;
  for (int s = 0; s < b->num_sessions; s++) {
    const int start = b->session_starts[s];
    const int count = (b->session_starts[s + 1] - start) * heads_per_kv_head;  // per KV head
    const size_t slot_offset = (size_t)b->first_cells[start] * dim;
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int h = 0; h < m->num_kv_heads; h++)
      for (int tile = 0; tile < count; tile += QUERIES) {
        QueryTile q = {.keys = cache_of(m, l, 0, h) + slot_offset,
                       .values = cache_of(m, l, 1, h) + slot_offset,
                       .head_dim = dim,
                       .count = MIN(QUERIES, count - tile)};
        for (int i = 0; i < q.count; i++) {
          const size_t t = start + (tile + i) / heads_per_kv_head;
          const size_t head = h * heads_per_kv_head + (tile + i) % heads_per_kv_head;
          q.query[i] = b->projected + t * layer->qkv.outputs + head * dim;
          q.output[i] = b->attended + t * layer->out.inputs + head * dim;
          q.visible[i] =
              visible_cells(b->indices[t], b->forks[t], b->shifts[t], layer->sliding_window);
        }
        attend(&q, scores, b->scores_width);
      }
  }
#pragma omp barrier
  const int width = layer->out.inputs;
#pragma omp for
  for (int t = 0; t < b->num_tokens; t++)
    quantize(b->attended + (size_t)t * width, width, b->groups + t * (width / GROUP));
}

// Quantizes silu(gate) * up into `groups`. Each row of `projected` is gate[width], then up[width].
static void swiglu_and_quantize(const Batch *b, int width, int rows) {
#pragma omp for
  for (int r = 0; r < rows; r++) {
    float *gate = b->projected + (size_t)r * 2 * width;
    for (int i = 0; i < width; i += LANES) {
      const vec x = load(gate + i);
      store(gate + i, x * load(gate + width + i) / (splat(1) + vexp(-x)));
    }
    quantize(gate, width, b->groups + r * (width / GROUP));
  }
}

// Moves the rows that want logits to the front of `hidden`.
static void keep_logit_rows(const Model *m, const Batch *b) {
  const size_t width = m->output.inputs;
#pragma omp single
  for (int s = 0; s < b->num_logits; s++)
    memmove(b->hidden + s * width, b->hidden + b->logit_indices[s] * width,
            width * sizeof(float));
}

// Runs a pass: it stores every token's keys and values, and computes the wanted logits.
void forward(const Model *m, const Batch *b) {
#pragma omp parallel num_threads(m->threads)
  {
    int rows = b->num_tokens;
    for (int l = 0; l < m->num_layers; l++) {
      const Layer *layer = &m->layers[l];
      norm_and_quantize(m, b, layer->attention_norm, rows);
      linear(&layer->qkv, b->groups, rows, b->projected, 0);
      rotate_and_store(m, b, l);
      self_attention(m, b, l);
      linear(&layer->out, b->groups, rows, b->hidden, 1);
      // After the last attention, only the rows that want logits matter.
      if (l == m->num_layers - 1) {
        keep_logit_rows(m, b);
        rows = b->num_logits;
        if (!rows) break;
      }
      norm_and_quantize(m, b, layer->mlp_norm, rows);
      linear(&layer->gate_up, b->groups, rows, b->projected, 0);
      swiglu_and_quantize(b, layer->down.inputs, rows);
      linear(&layer->down, b->groups, rows, b->hidden, 1);
    }
    if (rows) {
      norm_and_quantize(m, b, m->final_norm, rows);
      linear(&m->output, b->groups, rows, b->logits, 0);
    }
  }
}

// Runs one linear layer, for a pass in torch.
//   x: [rows][inputs]
//   groups: [rows][inputs / GROUP], scratch space
//   y: [rows][outputs]
void project(const Linear *layer, const float *x, int rows, Group *groups, float *y, int threads) {
  const size_t width = layer->inputs;
  if (!rows) return;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int r = 0; r < rows; r++) quantize(x + r * width, width, groups + r * (width / GROUP));
    linear(layer, groups, rows, y, 0);
  }
}

// Runs only the linear layers, on whatever the scratch space holds. Benchmarks use this as the
// lower bound of a pass's time.
void linear_layers(const Model *m, const Batch *b) {
#pragma omp parallel num_threads(m->threads)
  {
    for (const Layer *layer = m->layers; layer < m->layers + m->num_layers; layer++) {
      const Linear *all[] = {&layer->qkv, &layer->out, &layer->gate_up, &layer->down};
      for (int i = 0; i < 4; i++) linear(all[i], b->groups, b->num_tokens, b->projected, 0);
    }
    linear(&m->output, b->groups, b->num_logits, b->logits, 0);
  }
}

// After `forward`, finds each row's `k` best ids, and their probabilities under
// softmax(logits * scale). It also reads the padding beyond the vocabulary, but the output layer's
// bias makes those logits too low to count.
//   scales: [num_logits]
//   ids, probs: [num_logits][k], best first
void top_k(const Model *m, const Batch *b, const float *scales, int k, int32_t *ids, float *probs) {
  const int width = m->output.outputs;
#pragma omp parallel for num_threads(m->threads) if (b->num_logits > 1)
  for (int r = 0; r < b->num_logits; r++) {
    const float *logits = b->logits + (size_t)r * width;
    int32_t *id = ids + r * k;
    float *best = probs + r * k;  // This holds the best logits until the last loop.
    for (int i = 0; i < k; i++) {
      best[i] = -INFINITY;
      id[i] = 0;
    }
    // An insertion sort, which skips each vector that has nothing above the kth best so far.
    for (int at = 0; at < width; at += LANES) {
      if (!any_above(load(logits + at), best[k - 1])) continue;
      for (int t = at; t < at + LANES; t++) {
        if (!(logits[t] > best[k - 1])) continue;
        int i = k - 1;
        for (; i && logits[t] > best[i - 1]; i--) {
          best[i] = best[i - 1];
          id[i] = id[i - 1];
        }
        best[i] = logits[t];
        id[i] = t;
      }
    }
    const float peak = best[0];
    vec sum = splat(0);
    for (int at = 0; at < width; at += LANES)
      sum += vexp((load(logits + at) - splat(peak)) * splat(scales[r]));
    for (int i = 0; i < k; i++) best[i] = expf((best[i] - peak) * scales[r]) / sum_lanes(sum);
  }
}
