// The innermost loops of a product: a few rows times one panel.
//
// Float weights are widened in registers and summed in fp32. With int8 weights the rows are 16-bit
// integers, which multiply at twice the rate, and each group's exact sum is scaled into fp32.

constexpr int kTileRows = LANES == 16 ? 12 : 6;  // two accumulators a row fill the registers

// Asks for `step` bytes of each plane from `address` on with each turn, to hide the wait for memory.
struct Prefetch {
  const char* address;
  int64_t step;
};

template <class Weight>
INLINE void load_line(Floats& first, Floats& second, const Weight* line) {
  if constexpr (std::is_same_v<Weight, BFloat>) {
    const Words pairs = read<Words>(line);
    first = Floats(pairs << 16), second = Floats(pairs & 0xffff0000);
  } else {
    first = load(line), second = load(line + kLanes);
  }
}

INLINE void load_line(Ints& first, Ints& second, const Pair* line) {
  first = load(line), second = load(line + kLanes);
}

// Adds `lines` lines times x, which is laid out [lines / kDepth][Rows][kDepth], and moves on.
template <int Rows, class Sum, class Weight>
INLINE void add_lines(Sum (&low)[Rows], Sum (&high)[Rows], const float*& x, const Weight*& weights,
                      int64_t plane, int64_t lines, Prefetch& ahead) {
  constexpr int kTurnBytes = kDealt * kPanel * sizeof(Weight);
  for (int64_t done = 0; done < lines; done += kDepth) {
    UNROLL for (int turn = 0; turn < kPlanes; ++turn, x += kDealt) {
      UNROLL for (int i = 0; i < kTurnBytes; i += 64) {
        __builtin_prefetch(ahead.address + turn * plane * sizeof(Weight) + i, 0, 2);
      }
      UNROLL for (int line = 0; line < kDealt; ++line) {
        Sum first, second;
        load_line(first, second, weights + turn * plane + line * kPanel);
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Sum value = Sum(splat(x[row * kDepth + line]));
          accumulate(low[row], value, first), accumulate(high[row], value, second);
        }
      }
    }
    x += (Rows - 1) * kDepth, weights += kDealt * kPanel, ahead.address += ahead.step;
  }
}

// sums[row] = the panel times row `row` of x.
template <int Rows, class Weight>
__attribute__((noinline)) void multiply_tile(Floats (*sums)[2], const float* x,
                                             const Panel<Weight>& panel, Prefetch ahead) {
  const Weight* weights = panel.start;
  if constexpr (std::is_same_v<Weight, Pair>) {
    UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = Floats{};
    for (int64_t group = 0; group < panel.lines / kGroupLines; ++group) {
      Ints low[Rows] = {}, high[Rows] = {};
      add_lines(low, high, x, weights, panel.plane, kGroupLines, ahead);
      Floats first, second;
      load_line(first, second, panel.scales + group * kPanel);
      UNROLL for (int row = 0; row < Rows; ++row) {
        sums[row][0] = multiply_add(__builtin_convertvector(low[row], Floats), first, sums[row][0]);
        sums[row][1] = multiply_add(__builtin_convertvector(high[row], Floats), second, sums[row][1]);
      }
    }
  } else {
    Floats low[Rows] = {}, high[Rows] = {};
    add_lines(low, high, x, weights, panel.plane, panel.lines, ahead);
    UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = low[row], sums[row][1] = high[row];
  }
}

// Copies a row to its place in a tile of `rows` rows.
void gather_row(float* to, int64_t rows, const float* from, int64_t inputs) {
  for (int64_t input = 0; input < inputs; input += kDepth, to += rows * kDepth) {
    UNROLL for (int i = 0; i < kDepth; i += kLanes) {
      store(to + i, load_up_to(from + input + i, inputs - input - i));
    }
  }
}

// The same as 16-bit integers, two in the place of each float. Returns the worth of a 1.
float quantize_row(float* to, int64_t rows, const float* from, int64_t inputs) {
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
  const float unit = std::max(largest_magnitude(from, inputs) / 32767, 1e-30f), inverse = 1 / unit;
  for (int64_t input = 0; input < round_up(inputs, kGroup); input += 2 * kDepth, to += rows * kDepth) {
    UNROLL for (int i = 0; i < 2 * kDepth; i += kLanes) {
      const Ints whole = nearest(load_up_to(from + input + i, inputs - input - i) * inverse);
      const Shorts narrowed = __builtin_convertvector(whole, Shorts);
      std::memcpy(to + i / 2, &narrowed, sizeof narrowed);
    }
  }
  return unit;
}
