// Products of fp32 rows with packed weights.
//
// Weights stay in their own type and are widened in registers. They are packed in panels, each two
// vectors of outputs wide and laid out [input][2 * kLanes], so that a product reads memory in one
// straight line. A gated panel holds one vector of gate rows and the matching up rows. bf16 panels
// interleave their two vectors, which then widen with one shift and one mask.

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = LANES == 16 ? 12 : 6;  // two accumulators a row fill the registers
constexpr int kDepth = 16;                       // inputs are padded to a multiple of this
constexpr int64_t kBlockBytes = LANES == 16 ? 512 << 10 : 256 << 10;  // half of a typical L2

int64_t panel_outputs(const Matrix& matrix) { return matrix.gated ? kLanes : kPanel; }
int64_t panels(const Matrix& matrix) { return divide_up(matrix.outputs, panel_outputs(matrix)); }
int64_t depth(const Matrix& matrix) { return round_up(matrix.inputs, kDepth); }

template <class Weight>
constexpr int place_in_panel(int column) {
  return std::is_same_v<Weight, BFloat> ? column % kLanes * 2 + column / kLanes : column;
}

// The target must be zeroed: padding is not written.
void pack(const Pack& a) {
  const Matrix& matrix = a.matrix;
  with_type(matrix.type, [&](auto* type) {
    using Weight = std::remove_pointer_t<decltype(type)>;
    parallel(panels(matrix), [&](int64_t panel, int) {
      Weight* to = reinterpret_cast<Weight*>(matrix.data) + panel * depth(matrix) * kPanel;
      for (int64_t start = 0; start < matrix.inputs; start += 128) {
        const int64_t end = std::min(matrix.inputs, start + 128);
        for (int column = 0; column < kPanel; ++column) {
          const int64_t output = panel * panel_outputs(matrix) + column % panel_outputs(matrix);
          if (output >= matrix.outputs) continue;
          const char* source = matrix.gated && column >= kLanes ? a.up_weights : a.weights;
          const Weight* from = reinterpret_cast<const Weight*>(source) + output * matrix.inputs;
          const int place = place_in_panel<Weight>(column);
          for (int64_t input = start; input < end; ++input) to[input * kPanel + place] = from[input];
        }
      }
    });
  });
}

// Reads rows back out of the packed matrix, so that tied embeddings are stored once.
void embed(const Embed& a) {
  with_type(a.matrix.type, [&](auto* type) {
    using Weight = std::remove_pointer_t<decltype(type)>;
    for_rows(a.rows, [&](int64_t row) {
      const Weight* from = reinterpret_cast<const Weight*>(a.matrix.data) +
                           a.ids[row] / kPanel * depth(a.matrix) * kPanel +
                           place_in_panel<Weight>(a.ids[row] % kPanel);
      float* to = a.out + row * a.matrix.inputs;
      for (int64_t i = 0; i < a.matrix.inputs; ++i) to[i] = widen(from[i * kPanel]) * float(a.scale);
    });
  });
}

// Asks for `step` bytes from `address` on with each input, to hide the wait for memory.
struct Prefetch {
  const char* address;
  int64_t step;
};

// sums[row] = the panel times row `row` of x, which is laid out [depth / kDepth][Rows][kDepth].
template <int Rows, class Weight>
__attribute__((noinline)) void multiply_tile(Floats (*sums)[2], const float* x, const Weight* panel,
                                             int64_t depth, Prefetch ahead) {
  Floats low[Rows], high[Rows];
  UNROLL for (int row = 0; row < Rows; ++row) low[row] = high[row] = Floats{};
  for (int64_t done = 0; done < depth; done += kDepth, x += Rows * kDepth) {
    _Pragma("GCC unroll 2") for (int input = 0; input < kDepth; ++input, panel += kPanel) {
      __builtin_prefetch(ahead.address, 0, 2);
      ahead.address += ahead.step;
      Floats first, second;
      if constexpr (std::is_same_v<Weight, BFloat>) {
        const Words pairs = read<Words>(panel);
        first = Floats(pairs << 16), second = Floats(pairs & 0xffff0000);
      } else {
        first = load(panel), second = load(panel + kLanes);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats value = splat(x[row * kDepth + input]);
        low[row] = multiply_add(value, first, low[row]);
        high[row] = multiply_add(value, second, high[row]);
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
}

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

// Copies a block's rows into the layout that multiply_tile reads.
void gather_block(float* to, const Linear& a, const Block& block, const int32_t* sources) {
  const int64_t inputs = a.matrix.inputs, whole = inputs / kDepth * kDepth;
  for (int64_t tile = 0; tile < block.tiles(); ++tile) {
    const int64_t start = block.tile_start(tile), rows = block.tile_start(tile + 1) - start;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = block.first + start + row;
      const float* from = a.x + (sources ? sources[index] : index) * inputs;
      float* line = to + start * depth(a.matrix) + row * kDepth;
      for (int64_t input = 0; input < whole; input += kDepth, line += rows * kDepth) {
        UNROLL for (int i = 0; i < kDepth; i += kLanes) store(line + i, load(from + input + i));
      }
      if (whole < inputs) std::fill(std::copy(from + whole, from + inputs, line), line + kDepth, 0);
    }
  }
}

INLINE Floats load_up_to(const float* address, int64_t count) {
  if (count >= kLanes) return load(address);
  Floats value{};
  if (count > 0) std::memcpy(&value, address, 4 * count);
  return value;
}

INLINE void store_up_to(float* address, Floats value, int64_t count) {
  if (count >= kLanes) return store(address, value);
  if (count > 0) std::memcpy(address, &value, 4 * count);
}

// Applies bias, gate, scale and residual to a tile's sums and writes them out.
void finish_tile(const Linear& a, Floats (*sums)[2], int64_t first, int64_t rows, int64_t panel) {
  const int64_t outputs = a.matrix.outputs;
  for (int half = 0; half < (a.matrix.gated ? 1 : 2); ++half) {
    const int64_t column = panel * panel_outputs(a.matrix) + half * kLanes, left = outputs - column;
    const Floats bias = a.bias ? load_up_to(a.bias + column, left) : Floats{};
    const Floats up_bias =
        a.bias && a.matrix.gated ? load_up_to(a.bias + outputs + column, left) : Floats{};
    for (int64_t row = 0; row < rows; ++row) {
      float* out = a.out + (first + row) * outputs + column;
      Floats value = sums[row][half] + bias;
      if (a.matrix.gated) value = silu(value) * (sums[row][1] + up_bias);
      value *= float(a.scale);
      store_up_to(out, a.accumulate ? value + load_up_to(out, left) : value, left);
    }
  }
}

template <class Weight>
void multiply_panel(const Linear& a, const float* x, const Block& block, int64_t panel) {
  const int64_t inputs = depth(a.matrix), line = kPanel * sizeof(Weight), bytes = inputs * line;
  const char* weights = a.matrix.data + block.expert * a.matrix.bytes + panel * bytes;
  const int64_t tiles = block.tiles();
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t start = block.tile_start(tile), rows = block.tile_start(tile + 1) - start;
    // One tile streams its weights. Several read them from cache, and each fetches a share of the
    // next panel meanwhile.
    const Prefetch ahead = tiles == 1 ? Prefetch{weights + 4096, line}
                                      : Prefetch{weights + bytes + bytes * tile / tiles,
                                                 divide_up(line, tiles)};
    Floats sums[kTileRows][2];
    with_constant<kTileRows>(rows, [&](auto count) {
      const Weight* packed = reinterpret_cast<const Weight*>(weights);
      multiply_tile<count()>(sums, x + start * inputs, packed, inputs, ahead);
    });
    finish_tile(a, sums, block.first + start, rows, panel);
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
      own = {&block, scratch(storage, block.rows * depth(a.matrix))};
      gather_block(own.rows, a, block, sources);
    }
    with_type(a.matrix.type, [&](auto* type) {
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
