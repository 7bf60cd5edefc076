// The arguments of each kernel. ../cpu.py writes them field by field, eight bytes each.
// Activations are contiguous fp32 rows.
#pragma once

// Every standard header that the kernels use is included here, before a file turns on an
// instruction set: otherwise the linker could keep, say, an AVX-512 copy of std::vector for all.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "thread_pool.h"

namespace warmturn {

constexpr int kPageTokens = 16;

enum class Type : int64_t { float32, float16, bfloat16 };

// `outputs` by `inputs` weights, packed in panels as matmul.h describes.
struct Matrix {
  char* data;
  Type type;
  int64_t outputs, inputs;
  int64_t gated;  // an output is silu(gate) * up, from two rows of weights
  int64_t bytes;  // the distance to the next expert's matrix
};

// One layer of the page pool. A page holds, for each KV head, values [token][dim] and then keys
// [dim][token].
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

struct Pack {
  Matrix matrix;
  const char *weights, *up_weights;  // row-major; the second only if gated
};

struct Embed {
  float* out;
  const int32_t* ids;
  int64_t rows;
  Matrix matrix;
  double scale;
};

struct Norm {
  float* out;
  const float *x, *weight;
  int64_t rows, width;
  double eps;
};

struct Linear {
  float* out;
  const float* x;
  int64_t rows;
  Matrix matrix;
  const float* bias;
  double scale;
  int64_t accumulate;
};

struct RotateAndStore {
  float* qkv;
  int64_t heads;
  const float *rotation, *query_norm, *key_norm;
  double eps;
  Cache cache;
  Batch batch;
};

struct Attend {
  float* out;
  const float* qkv;
  int64_t heads;
  double scale;
  Cache cache;
  Batch batch;
};

struct Route {
  int32_t* chosen;
  float* weights;
  const float* logits;
  int64_t rows, experts, top_k, renormalize;
};

struct Experts {
  float* out;
  const float* x;
  const int32_t* chosen;
  const float* weights;
  int64_t rows, experts, top_k;
  Matrix gate_up, down;
  double scale;
};

struct Operation {
  const char* name;
  size_t argument_bytes;
  void (*run)(const void* arguments);
};

constexpr int kOperations = 8;

struct InstructionSet {
  const char* name;
  int lanes;
  Operation operations[kOperations];
};

namespace avx512 { extern const InstructionSet kernels; }
namespace avx2 { extern const InstructionSet kernels; }
namespace portable { extern const InstructionSet kernels; }

}  // namespace warmturn
