// The arguments of each kernel. ../cpu.py writes them field by field, eight bytes each.
// Activations are contiguous fp32 rows.
#pragma once

// Every standard header that the kernels use is included here, before a file turns on an
// instruction set: otherwise the linker could keep, say, an AVX-512 copy of std::vector for all.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <tuple>
#include <type_traits>
#include <vector>

#include "thread_pool.h"

namespace warmturn {

constexpr int kPageTokens = 16;

enum class Type : int64_t { float32, float16, bfloat16, float8, int16, int8, int4, float4 };

// The activations that ../../spec/sublayers.py describes.
enum class Gate : int64_t { none, silu, gelu_tanh, clamped_swiglu, relu2 };

enum class Factor : int64_t { plain, sigmoid, silu, gelu_tanh };

// `outputs` by `inputs` weights, packed as ../panels.py describes.
struct Matrix {
  const char* data;
  Type type;
  Type row_type;  // what a product rounds its rows to: see ../arithmetic.py
  int64_t vnni;   // with it, the rows of 8-bit integers are int16 and those of 4-bit codes int8
  int64_t outputs, inputs;
  Gate gate;  // if `gated`, an output comes from two rows of weights
  // Of quantized weights: see `QuantizedWeight` in ../../quantization/weight.py.
  int64_t columns, group;
  const char* scales;
  Type scale_type;
  const uint8_t* zeros;
  const float* row_scales;
  const int32_t* order;

  bool gated() const { return gate != Gate::none && gate != Gate::relu2; }
};

// One layer of the page pool. A page holds, for each KV head, values [token][dim] and then keys
// [dim][token]. For latent attention it holds one head's [token][dim], which serves as both.
struct Cache {
  char* data;
  Type type;
  int64_t page_bytes, kv_heads, head_dim;
};

// Row r is token positions[r] of the sequence whose page table starts at pages[tables[r]].
// The rows of a sequence are adjacent and in order.
struct Batch {
  int64_t rows;
  const int32_t *positions, *tables, *pages;
};

// One recurrent layer of the state blocks: see `StateLayout` in ../../cache_groups.py, and
// `StateTables` in ../interface.py.
struct States {
  char* data;
  int64_t page_bytes, page_floats;
  int64_t state, keys, updates, decays, inputs;  // where each starts in a block
  int64_t block_pages;
  const int32_t *pages, *own, *previous;
};

struct Embed {
  float* out;
  const int32_t* ids;
  int64_t rows;
  Matrix matrix;
  double scale;
};

struct RmsNorm {
  float* out;
  const float *x, *weight;
  int64_t rows, width;
  double eps;
  int64_t accumulate;
};

struct MultiplyRows {
  float* x;
  const float* factors;
  int64_t rows, width, row_stride, column_stride;
  Factor kind;
};

struct SoftCap {
  float* x;
  int64_t count;
  double cap;
};

struct QkMeanSquares {
  float* out;
  const float* qkv;
  int64_t rows, width, queries, keys;
  double share;
};

struct QkNorm {
  float* qkv;
  const float *mean_squares, *weight;
  int64_t rows, width, queries, keys;
  double eps;
};

struct ScaleQueries {
  float* qkv;
  const int32_t* positions;
  int64_t rows, width, queries, period;
  double beta;
};

struct Linear {
  float* out;
  const float* x;
  int64_t rows;
  Matrix matrix;
  const float* bias;  // a row for each expert
  double scale;
  int64_t accumulate;
};

struct RopeAndCache {
  float* qkv;
  int64_t heads, kv_heads, rotary_dim;  // with no KV heads, nothing is stored
  const float *rotation, *query_norm, *key_norm, *value_norm;
  double eps;
  Cache cache;
  Batch batch;
};

struct PagedAttention {
  float* out;
  const float* qkv;
  int64_t width, heads;
  double scale;
  int64_t window;  // 0 is none
  const float* sinks;
  Type row_type;  // bfloat16 needs AVX-512 BF16, an fp16 cache and an even head_dim
  Cache cache;
  Batch batch;
};

struct LinearByHead {
  float* out;
  const float* x;
  int64_t rows, heads;
  Matrix matrix;
};

// A latent is `rank` compressed values, and then the rotary key that all heads share.
struct StoreLatent {
  float *latents, *rotary_queries;
  int64_t heads, rank;
  const float *rotation, *norm;
  double eps;
  Cache cache;
  Batch batch;
};

struct MlaAttention {
  PagedAttention attend;  // its `qkv` has `rank` values for each head, as has its `out`
  const float* rotary_queries;
  int64_t rank;
};

struct CausalConv {
  float* out;
  const float *x, *weights;
  int64_t width, size;
  States states;
  Batch batch;
};

struct Scan {
  float* out;
  const float *qkv, *gates, *by_head;
  int64_t is_delta, key_heads, heads, key_dim, value_dim;
  States states;
  Batch batch;
};

struct Route {
  int32_t* chosen;
  float* weights;
  const float *logits, *bias, *scales;  // with a bias, scores are sigmoids
  int64_t rows, experts, top_k, renormalize, groups, top_groups;
  double scale;
};

struct Experts {
  float* out;
  const float* x;
  const int32_t* chosen;
  const float* weights;
  const int32_t* held;  // by expert: its place among the matrices, or -1
  int64_t rows, experts, top_k;
  Matrix gate_up, down;
  const float *gate_up_bias, *down_bias;
  double scale;
};

struct SamplingParams {
  float temperature, top_k, top_p, min_p;
};

struct Sample {
  int32_t* tokens;
  const float* logits;
  const SamplingParams* params;
  const double* shares;
  int64_t rows, width;
};

struct ReadMemory {
  float* out;  // by task
  const char* data;
  int64_t tasks, task_bytes, streams, ahead;
};

constexpr int kPeakChains = 12;

struct MultiplyAdds {
  float* out;  // by task
  int64_t tasks, rounds;
};

struct Operation {
  const char* name;
  size_t argument_bytes;
  void (*run)(const void* arguments);
};

constexpr int kOperations = 20;

struct InstructionSet {
  const char* name;
  int lanes;
  Operation operations[kOperations];
};

namespace avx512 { extern const InstructionSet kernels; }
namespace avx2 { extern const InstructionSet kernels; }
namespace portable { extern const InstructionSet kernels; }

}  // namespace warmturn
