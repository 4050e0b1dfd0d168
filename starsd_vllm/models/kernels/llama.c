// A Llama-like model's forward pass. native.py mirrors these structs and owns all memory.
#include "attention.h"
#include "linear.h"

#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#endif

typedef struct {
  Linear qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm;
  const float *qk_norm;  // [heads + kv_heads][head_dim], or NULL
  int32_t window;        // 0 for none
} Layer;

typedef struct {
  const Layer *layers;
  Linear output;
  const float *final_norm;
  half *cache;  // [layers][2][kv_heads][cells * head_dim]
  int32_t num_layers, hidden_size, num_heads, num_kv_heads, head_dim, num_cells, threads;
  float eps;
} Model;

// Rows are as wide as the padded linear layer that reads or writes them.
typedef struct {
  float *hidden;           // [tokens][...]: embeddings on entry, the output layer's input on exit
  const float *cos, *sin;  // [tokens][head_dim / 2]
  const int32_t *indices, *first_cells, *forks, *shifts;  // [tokens]
  const int32_t *session_starts;                          // [sessions + 1]
  const int32_t *logit_indices;                           // [num_logits], ascending
  float *logits;  // [num_logits][...]
  float *projected, *attended, *scores;  // scratch; `attended` starts as zeros
  Group *groups;                         // scratch
  int32_t num_tokens, num_sessions, num_logits, scores_width;
} Batch;

static void rms_norm(const float *x, const float *weight, int size, float eps, float *out) {
  vec sum = splat(0);
  for (int i = 0; i < size; i += LANES) sum = vfma(load(x + i), load(x + i), sum);
  const vec scale = splat(1 / sqrtf(sum_lanes(sum) / size + eps));
  for (int i = 0; i < size; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
}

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

static half *cache_of(const Model *m, int layer, int is_value, int head) {
  const size_t index = (layer * 2 + is_value) * m->num_kv_heads + head;
  return m->cache + index * m->num_cells * m->head_dim;
}

static void rotate_and_store(const Model *m, const Batch *b, int l) {
  const Layer *layer = &m->layers[l];
  const int dim = m->head_dim, pairs = dim / 2;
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
      const float *key = qkv + (m->num_heads + h) * dim, *value = key + m->num_kv_heads * dim;
      half *keys = cache_of(m, l, 0, h) + cell / BLOCK * BLOCK * dim + cell % BLOCK;
      half *values = cache_of(m, l, 1, h) + cell * dim;
      for (int d = 0; d < dim; d++) {
        keys[d * BLOCK] = to_half(key[d]);
        values[d] = to_half(value[d]);
      }
    }
  }
}

// A session's queries share tiles whatever their spans. A head's tiles follow each other, so all
// but the first find its keys and values in the processor's cache.
static void self_attention(const Model *m, const Batch *b, int l) {
  const Layer *layer = &m->layers[l];
  const int dim = m->head_dim, sharing = m->num_heads / m->num_kv_heads;
  float *scores = b->scores + (size_t)omp_get_thread_num() * QUERIES * b->scores_width;
  for (int s = 0; s < b->num_sessions; s++) {
    const int start = b->session_starts[s];
    const int count = (b->session_starts[s + 1] - start) * sharing;
    const size_t slot = (size_t)b->first_cells[start] * dim;
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int h = 0; h < m->num_kv_heads; h++)
      for (int tile = 0; tile < count; tile += QUERIES) {
        Queries q = {.keys = cache_of(m, l, 0, h) + slot,
                     .values = cache_of(m, l, 1, h) + slot,
                     .head_dim = dim,
                     .count = MIN(QUERIES, count - tile)};
        for (int i = 0; i < q.count; i++) {
          const size_t t = start + (tile + i) / sharing, head = h * sharing + (tile + i) % sharing;
          q.query[i] = b->projected + t * layer->qkv.outputs + head * dim;
          q.output[i] = b->attended + t * layer->out.inputs + head * dim;
          q.sight[i] = sight_of(b->indices[t], b->forks[t], b->shifts[t], layer->window);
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
    memmove(b->hidden + s * width, b->hidden + b->logit_indices[s] * width, width * 4);
}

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

// One linear layer, for a pass that runs in torch. `groups` is scratch space.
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

// The linear layers alone, on whatever the scratch space holds: the floor of a pass's time.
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

// Each row's `k` best ids and their probabilities under softmax(logits * scale).
// The output layer's bias gives the padding beyond the vocabulary a logit that never counts.
void top_k(const Model *m, const Batch *b, const float *scales, int k, int32_t *ids, float *probs) {
  const int width = m->output.outputs;
#pragma omp parallel for num_threads(m->threads) if (b->num_logits > 1)
  for (int r = 0; r < b->num_logits; r++) {
    const float *logits = b->logits + (size_t)r * width;
    int32_t *id = ids + r * k;
    float *best = probs + r * k;
    for (int i = 0; i < k; i++) best[i] = -INFINITY, id[i] = 0;
    for (int at = 0; at < width; at += LANES) {
      if (!any_above(load(logits + at), best[k - 1])) continue;
      for (int t = at; t < at + LANES; t++) {
        if (!(logits[t] > best[k - 1])) continue;
        int i = k - 1;
        for (; i && logits[t] > best[i - 1]; i--) best[i] = best[i - 1], id[i] = id[i - 1];
        best[i] = logits[t], id[i] = t;
      }
    }
    const float peak = best[0];
    vec sum = splat(0);
    for (int at = 0; at < width; at += LANES)
      sum += vexp((load(logits + at) - splat(peak)) * splat(scales[r]));
    for (int i = 0; i < k; i++) best[i] = expf((best[i] - peak) * scales[r]) / sum_lanes(sum);
  }
}
