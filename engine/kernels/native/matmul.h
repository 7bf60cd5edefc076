// Products of fp32 rows with packed weights: a task is a block of rows times one panel.

constexpr int64_t kBlockBytes = LANES == 16 ? 512 << 10 : 256 << 10;  // half of a typical L2

// Rows [first, first + rows) of a product, which share one expert's weights and fit in L2.
struct Block {
  int64_t expert, first, rows;

  int64_t tiles() const { return divide_up(rows, kTileRows); }
  int64_t tile_start(int64_t tile) const { return rows * tile / tiles(); }
};

void add_blocks(std::vector<Block>& blocks, const Matrix& matrix, Block all) {
  const int64_t fit = kBlockBytes / (4 * depth(matrix)) / kTileRows * kTileRows;
  const int64_t count = divide_up(all.rows, std::max<int64_t>(fit, 8 * kTileRows));
  for (int64_t index = 0; index < count; ++index) {
    const int64_t start = all.rows * index / count, end = all.rows * (index + 1) / count;
    blocks.push_back({all.expert, all.first + start, end - start});
  }
}

// Copies a block's rows into the layout that multiply_tile reads. For int8, their units follow.
void gather_block(float* to, const Linear& a, const Block& block, const int32_t* sources) {
  const int64_t inputs = a.matrix.inputs, lines = depth(a.matrix);
  for (int64_t tile = 0; tile < block.tiles(); ++tile) {
    const int64_t start = block.tile_start(tile), rows = block.tile_start(tile + 1) - start;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = block.first + start + row;
      const float* from = a.x + (sources ? sources[index] : index) * inputs;
      float* place = to + start * lines + row * kDepth;
      if (a.matrix.type == Type::int8) {
        to[block.rows * lines + start + row] = quantize_row(place, rows, from, inputs);
      } else {
        gather_row(place, rows, from, inputs);
      }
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
void finish_tile(const Linear& a, Floats (*sums)[2], int64_t expert, int64_t first, int64_t rows,
                 int64_t panel) {
  const int64_t outputs = a.matrix.outputs;
  const float* biases = a.bias ? a.bias + expert * outputs * (1 + a.matrix.gated()) : nullptr;
  for (int half = 0; half < (a.matrix.gated() ? 1 : 2); ++half) {
    const int64_t column = panel * panel_outputs(a.matrix) + half * kLanes, left = outputs - column;
    const Floats bias = biases ? load_up_to(biases + column, left) : Floats{};
    const Floats up_bias =
        biases && a.matrix.gated() ? load_up_to(biases + outputs + column, left) : Floats{};
    for (int64_t row = 0; row < rows; ++row) {
      float* out = a.out + (first + row) * outputs + column;
      Floats value = sums[row][half] + bias;
      if (a.matrix.gated()) value = activate(a.matrix.gate, value, sums[row][1] + up_bias);
      if (a.matrix.gate == Gate::relu2) value = select(value < 0.0f, Floats{}, value * value);
      value *= float(a.scale);
      store_up_to(out, a.accumulate ? value + load_up_to(out, left) : value, left);
    }
  }
}

template <class Weight>
void multiply_panel(const Linear& a, const float* x, const Block& block, int64_t index) {
  const Panel<Weight> panel(a.matrix, block.expert, index);
  const char* weights = reinterpret_cast<const char*>(panel.start);
  const int64_t turn = kDealt * kPanel * sizeof(Weight), bytes = panel.lines / kDepth * turn;
  const int64_t tiles = block.tiles();
  for (int64_t tile = 0, start = 0; tile < tiles; ++tile) {
    const int64_t rows = block.tile_start(tile + 1) - start;
    // One tile streams its weights. Several read them from cache, and each fetches a share of the
    // next panel meanwhile.
    const Prefetch ahead = tiles == 1 ? Prefetch{weights + 512, turn}
                                      : Prefetch{weights + bytes + bytes * tile / tiles,
                                                 divide_up(turn, tiles)};
    Floats sums[kTileRows][2];
    with_constant<kTileRows>(rows, [&](auto count) {
      multiply_tile<count()>(sums, x + start * panel.lines, panel, ahead);
    });
    if constexpr (std::is_same_v<Weight, Pair>) {
      const float* units = x + block.rows * panel.lines + start;
      for (int64_t row = 0; row < rows; ++row) sums[row][0] *= units[row], sums[row][1] *= units[row];
    }
    finish_tile(a, sums, block.expert, block.first + start, rows, index);
    start += rows;
  }
}

// Output row r reads row sources[r] of x, or row r if there are no sources.
void multiply(const Linear& a, const std::vector<Block>& blocks, const int32_t* sources) {
  const int64_t panel_count = panels(a.matrix);
  struct Gathered {
    const Block* block;
    float* rows;
  } gathered[kMaxThreads] = {};
  // A thread's tasks are adjacent, so it gathers a block once for many panels.
  parallel(blocks.size() * panel_count, [&](int64_t task, int thread) {
    const Block& block = blocks[task / panel_count];
    Gathered& own = gathered[thread];
    if (own.block != &block) {
      static thread_local std::vector<float> storage;
      own = {&block, scratch(storage, block.rows * (depth(a.matrix) + 1))};
      gather_block(own.rows, a, block, sources);
    }
    with_weight_type(a.matrix, [&](auto* type) {
      multiply_panel<std::remove_pointer_t<decltype(type)>>(a, own.rows, block, task % panel_count);
    });
  });
}

void linear(const Linear& a) {
  static std::vector<Block> blocks;
  blocks.clear();
  add_blocks(blocks, a.matrix, {0, 0, a.rows});
  multiply(a, blocks, nullptr);
}
