// Products of fp32 rows with packed weights: a task is a block of rows times one panel.

constexpr int64_t kBlockBytes = LANES == 16 ? 512 << 10 : 256 << 10;  // half of a typical L2
// Threads that share a block each gather it. With smaller ones, a prompt's blocks go round.
constexpr int64_t kMostBlockRows = 256;
constexpr int64_t kAheadBytes = 2048;  // in each plane; with 512, one stream was a sixth slower on Zen 4

// Rows [first, first + rows) of a product, which share one expert's weights and fit in L2.
struct Block {
  int64_t expert, first, rows;

  int64_t tiles() const { return divide_up(rows, kTileRows); }
  int64_t tile_start(int64_t tile) const { return rows * tile / tiles(); }
};

template <Type Code, class Function>
void with_quantized_tile(const Matrix& matrix, Function function) {
  if (matrix.row_type == Type::float32) return function(QuantizedTile<FloatTurn<Code>>{});
  if constexpr (Code != Type::float8) {
#if LANES > 4
    using Vnni = std::conditional_t<Code == Type::int8, VnniShortPairs, ByteQuads>;
    if (matrix.vnni) return function(QuantizedTile<IntegerTurn<Code, Vnni>>{});
#endif
    function(QuantizedTile<IntegerTurn<Code, ShortPairs>>{});
  }
}

// Calls function with an object of the class that multiplies this matrix's tiles.
template <class Function>
void with_tile(const Matrix& matrix, Function function) {
#if LANES == 16
  if (matrix.row_type == Type::bfloat16) {
    return matrix.scales ? function(QuantizedTile<Float8PairTurn>{}) : function(PlainTile<BFloatPair>{});
  }
#endif
  if (matrix.type == Type::int8) with_quantized_tile<Type::int8>(matrix, function);
  if (matrix.type == Type::int4) with_quantized_tile<Type::int4>(matrix, function);
  if (matrix.type == Type::float8) with_quantized_tile<Type::float8>(matrix, function);
  if (matrix.type == Type::float4) with_quantized_tile<Type::float4>(matrix, function);
  with_type(matrix.type, [&](auto* type) { function(PlainTile<std::remove_pointer_t<decltype(type)>>{}); });
}

void add_blocks(std::vector<Block>& blocks, const Matrix& matrix, Block all) {
  const int64_t fit = kBlockBytes / (matrix.columns * bits_of(matrix.row_type) / 8);
  const int64_t count = divide_up(all.rows, std::clamp<int64_t>(fit, 8 * kTileRows, kMostBlockRows));
  for (int64_t index = 0; index < count; ++index) {
    const int64_t start = all.rows * index / count, end = all.rows * (index + 1) / count;
    blocks.push_back({all.expert, all.first + start, end - start});
  }
}

// Returns a quantized matrix's row of inputs in the order of its columns, padded with zeros.
const float* by_column(const float* from, const Matrix& matrix, int64_t depth, int64_t expert) {
  if (!matrix.order && matrix.inputs == depth) return from;
  static thread_local std::vector<float> storage;
  float* to = scratch(storage, depth);
  if (matrix.order) {
    const int32_t* order = matrix.order + expert * matrix.columns;
    for (int64_t i = 0; i < matrix.columns; ++i) to[i] = order[i] < 0 ? 0 : from[order[i]];
  } else {
    std::copy_n(from, matrix.columns, to);
  }
  std::fill(to + matrix.columns, to + depth, 0);
  return to;
}

// Copies a block's rows, a tile after another, into the type and layout that `Tile` reads.
template <class Tile>
void gather_block(float* to, const Linear& a, const Geometry& geometry, const Block& block,
                  const int32_t* sources) {
  for (int64_t tile = 0; tile < block.tiles(); ++tile) {
    const int64_t start = block.tile_start(tile), rows = block.tile_start(tile + 1) - start;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = block.first + start + row;
      const float* from = a.x + (sources ? sources[index] : index) * a.matrix.inputs;
      if (a.matrix.scales) from = by_column(from, a.matrix, geometry.depth, block.expert);
      Tile::gather(to + start * Tile::row_floats(geometry), row, rows, from, a.matrix, geometry);
    }
  }
}

INLINE Floats activate(Gate kind, Floats gate, Floats up) {
  if (kind == Gate::silu) return times_sigmoid(gate, gate) * up;
  if (kind == Gate::gelu_tanh) {  // (1 + tanh(y)) / 2 is sigmoid(2y)
    return times_sigmoid(gate, gate * (1.5957691216f + 0.0713548163f * gate * gate)) * up;
  }
  const Floats limit = splat(7.0f);
  gate = select(gate > limit, limit, gate);
  up = select(up > limit, limit, select(up < -limit, -limit, up));
  return times_sigmoid(gate, gate * 1.702f) * (up + 1.0f);
}

// Applies bias, gate, scale and residual to a tile's sums and writes them out.
void finish_tile(const Linear& a, Floats (*__restrict sums)[2], int64_t expert, int64_t first,
                 int64_t rows, int64_t panel) {
  const bool gated = a.matrix.gated(), accumulate = a.accumulate;
  const int64_t outputs = a.matrix.outputs, start = panel * (gated ? kLanes : kPanel);
  for (int half = 0; a.bias && half < 2; ++half) {
    const int64_t column = start + (gated ? 0 : half * kLanes);
    const float* biases = a.bias + (gated ? 2 * expert + half : expert) * outputs;
    const Floats bias = load_up_to(biases + column, outputs - column);
    for (int64_t row = 0; row < rows; ++row) sums[row][half] += bias;
  }
  const Gate gate = a.matrix.gate;
  for (int64_t row = 0; gated && row < rows; ++row) {
    sums[row][0] = activate(gate, sums[row][0], sums[row][1]);
  }
  const Floats scale = splat(a.scale);
  for (int half = 0; half < 2 - gated; ++half) {
    const int64_t column = start + half * kLanes, left = outputs - column;
    float* out = a.out + first * outputs + column;
    for (int64_t row = 0; row < rows; ++row, out += outputs) {
      Floats value = sums[row][half];
      if (gate == Gate::relu2) value = select(value < 0.0f, Floats{}, value * value);
      value *= scale;
      store_up_to(out, accumulate ? value + load_up_to(out, left) : value, left);
    }
  }
}

template <class Tile>
void multiply_panel(const Linear& a, const Geometry& geometry, const float* x, const Block& block,
                    int64_t index) {
  const Panel panel(a.matrix, geometry, block.expert, index);
  const int64_t turn = geometry.turn_bytes, bytes = geometry.panel_bytes();
  const int64_t tiles = block.tiles(), row_floats = Tile::row_floats(geometry);
  for (int64_t tile = 0, start = 0; tile < tiles; ++tile) {
    const int64_t rows = block.tile_start(tile + 1) - start;
    // One tile streams its weights. Several read them from cache, and each fetches a share of the
    // next panel meanwhile.
    const Prefetch ahead = tiles == 1 ? Prefetch{panel.start + kAheadBytes, turn}
                                      : Prefetch{panel.start + bytes + bytes * tile / tiles,
                                                 divide_up(turn, tiles)};
    // The results go to a line or two of each row, which the processor cannot foresee.
    const float* out = a.out + (block.first + start) * a.matrix.outputs + index * geometry.panel_outputs;
    for (int64_t row = 0; row < rows; ++row, out += a.matrix.outputs) {
      __builtin_prefetch(out, 0, 2), __builtin_prefetch(out + geometry.panel_outputs - 1, 0, 2);
    }
    Floats sums[kTileRows][2];
    with_constant<kTileRows>(rows, [&](auto count) {
      Tile::template multiply<count()>(sums, x + start * row_floats, panel, ahead);
    });
    finish_tile(a, sums, block.expert, block.first + start, rows, index);
    start += rows;
  }
}

// Output row r reads row sources[r] of x, or row r if there are no sources.
void multiply(const Linear& a, const std::vector<Block>& blocks, const int32_t* sources) {
  const Geometry geometry(a.matrix);
  struct Gathered {
    const Block* block;
    float* rows;
  } gathered[kMaxThreads] = {};
  with_tile(a.matrix, [&](auto tile) {
    using Tile = decltype(tile);
    // A thread's tasks are adjacent, so it gathers a block once for many panels.
    parallel(blocks.size() * geometry.panels, [&](int64_t task, int thread) {
      const Block& block = blocks[task / geometry.panels];
      Gathered& own = gathered[thread];
      if (own.block != &block) {
        static thread_local std::vector<float> storage;
        own = {&block, scratch(storage, block.rows * Tile::row_floats(geometry))};
        gather_block<Tile>(own.rows, a, geometry, block, sources);
      }
      multiply_panel<Tile>(a, geometry, own.rows, block, task % geometry.panels);
    });
  });
}

void linear(const Linear& a) {
  static std::vector<Block> blocks;
  blocks.clear();
  add_blocks(blocks, a.matrix, {0, 0, a.rows});
  multiply(a, blocks, nullptr);
}
