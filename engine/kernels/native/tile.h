// The innermost loops of a product with unquantized weights: a few rows times one panel.
//
// Weights are widened in registers, or multiplied as pairs of bf16. Sums are fp32.

constexpr int kTileRows = LANES == 16 ? 12 : 6;  // two accumulators a row fill the registers

// Asks for `step` bytes of each plane from `address` on with each round, to hide the wait for memory.
struct Prefetch {
  const char* address;
  int64_t step;

  template <int Bytes>
  INLINE void fetch(int64_t offset) const {
    UNROLL for (int i = 0; i < Bytes; i += 64) __builtin_prefetch(address + offset + i, 0, 2);
  }
};

// What a line of weights has for a vector of outputs.
template <class Weight>
using Line = std::conditional_t<std::is_same_v<Weight, BFloatPair>, BFloatPairs, Floats>;

template <class Weight>
INLINE void load_line(Line<Weight>& first, Line<Weight>& second, const Weight* line) {
  if constexpr (std::is_same_v<Weight, BFloatPair>) {
    first = {read<Ints>(line)}, second = {read<Ints>(line + kLanes)};
  } else if constexpr (std::is_same_v<Weight, BFloat>) {
    const Words pairs = read<Words>(line);
    first = Floats(pairs << 16), second = Floats(pairs & 0xffff0000);
  } else {
    first = load(line), second = load(line + kLanes);
  }
}

// Adds a line times each row's four bytes, which are `Stride` floats apart.
template <int Stride, int Rows, class Sum, class Vector>
INLINE void add_line(Sum (&low)[Rows], Sum (&high)[Rows], const float* x, Vector first, Vector second) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    const Vector value = broadcast<Vector>(x[row * Stride]);
    accumulate(low[row], value, first), accumulate(high[row], value, second);
  }
}

// Rows are gathered as [round][row][kDepth], where a bf16 pair takes the place of a float.
template <class Weight>
struct PlainTile {
  static constexpr int kLineInputs = std::is_same_v<Weight, BFloatPair> ? 2 : 1;

  static int64_t row_floats(const Geometry& geometry) { return geometry.depth / kLineInputs; }

  static void gather(float* tile, int64_t row, int64_t rows, const float* from, const Matrix& matrix,
                     const Geometry& geometry) {
    float* to = tile + row * kDepth;
    for (int64_t input = 0; input < geometry.depth; input += kDepth * kLineInputs, to += rows * kDepth) {
      const auto part = [&](int i) { return load_up_to(from + input + i, matrix.inputs - input - i); };
      if constexpr (kLineInputs == 1) {
        UNROLL for (int i = 0; i < kDepth; i += kLanes) store(to + i, part(i));
      } else {
#if LANES == 16
        store(to, Floats(to_bfloats(part(0), part(kLanes))));
#endif
      }
    }
  }

  // sums[row] = the panel times row `row` of x.
  template <int Rows>
  __attribute__((noinline)) static void multiply(Floats (*sums)[2], const float* x,
                                                 const Panel& panel, Prefetch ahead) {
    constexpr int kTurnBytes = kDealt * kPanel * sizeof(Weight);
    const int64_t plane = panel.geometry.plane_bytes;
    const char *weights = panel.start, *end = weights + panel.geometry.panel_bytes();
    Floats low[Rows] = {}, high[Rows] = {};
    for (; weights < end; weights += kTurnBytes, x += Rows * kDepth, ahead.address += ahead.step) {
      UNROLL for (int turn = 0; turn < kPlanes; ++turn) {
        ahead.fetch<kTurnBytes>(turn * plane);
        UNROLL for (int line = 0; line < kDealt; ++line) {
          Line<Weight> first, second;
          load_line(first, second, reinterpret_cast<const Weight*>(weights + turn * plane) + line * kPanel);
          add_line<kDepth>(low, high, x + turn * kDealt + line, first, second);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
  }
};
