// The innermost loops of a product with quantized weights: a few rows times one panel.
//
// Codes are multiplied as they are, a span of columns at a time, and each span's sum is then scaled
// into fp32. Integer sums are exact, so a zero point comes off once a span, as zero * the sum of the
// row's values. e2m1 codes become integers too. A `Turn` class adds the products of kTurn columns.

// Any codes, by fp32 rows.
template <Type Code>
struct FloatTurn {
  typedef float Row;
  typedef Floats Sum;
  static constexpr int kLineBytes = kPanel * bits_of(Code) / 8, kBytes = kTurn * kLineBytes;

  static INLINE Floats widened(const char* line, int half) {
    const char* own = line + (bits_of(Code) == 8 ? half * kLanes : 0);
    if constexpr (Code == Type::float8) return load(reinterpret_cast<const Byte*>(own));
    Ints codes = load(reinterpret_cast<const uint8_t*>(own));
    if constexpr (bits_of(Code) == 4) codes = half ? codes >> 4 : codes & 15;
    if constexpr (Code == Type::float4) codes = look_up(kFloat4Codes, codes) & 0xff;
    return __builtin_convertvector(codes - default_zero(Code), Floats);
  }

  template <int Rows>
  static INLINE void add(Sum (&low)[Rows], Sum (&high)[Rows], const float* x, const char* codes) {
    _Pragma("GCC unroll 1") for (int line = 0; line < kTurn; ++line, codes += kLineBytes) {
      add_line<kTurn>(low, high, x + line, widened(codes, 0), widened(codes, 1));
    }
  }
};

#if LANES == 16
// e4m3 codes, by bf16 rows.
struct Float8PairTurn {
  typedef BFloat Row;
  typedef Floats Sum;
  static constexpr int kBytes = kTurn * kPanel;

  // A normal value's bits move up under the sign, and get bf16's bias. The eight subnormal
  // magnitudes and NaN come from a table, whose index is the magnitude + 1.
  static INLINE BFloatPairs widened(const char* codes) {
    typedef int16_t Shorts __attribute__((vector_size(64)));
    const Shorts table = {0x7fc0, 0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const Shorts bytes = Shorts(_mm512_cvtepi8_epi16(read<__m256i>(codes))), next = (bytes + 1) & 0x7f;
    const __mmask32 special = _mm512_cmplt_epi16_mask(__m512i(next), _mm512_set1_epi16(9));
    const __m512i normal = __m512i((next << 4) + ((120 << 7) - 16));
    const __m512i size = _mm512_mask_permutexvar_epi16(normal, special, __m512i(next), __m512i(table));
    return {Ints(Shorts(size) | (bytes & -0x8000))};
  }

  template <int Rows>
  static INLINE void add(Sum (&low)[Rows], Sum (&high)[Rows], const float* x, const char* codes) {
    _Pragma("GCC unroll 1") for (int line = 0; line < kTurn / 2; ++line, codes += 2 * kPanel) {
      add_line<kTurn / 2>(low, high, x + line, widened(codes), widened(codes + kPanel));
    }
  }
};
#endif

// Integer or e2m1 codes, by int8 or int16 rows.
template <Type Code, class Operand>
struct IntegerTurn {
  typedef std::conditional_t<std::is_same_v<Operand, ByteQuads>, int8_t, int16_t> Row;
  typedef Ints Sum;
  static constexpr int kLineBytes = 4 * kPanel * bits_of(Code) / 8, kBytes = kTurn / 4 * kLineBytes;

  template <int Rows>
  static INLINE void add(Sum (&low)[Rows], Sum (&high)[Rows], const float* x, const char* codes) {
    UNROLL for (int line = 0; line < kTurn / 4; ++line, codes += kLineBytes) {
      Ints first = read<Ints>(codes), second;
      if constexpr (Code == Type::int8) {
        second = read<Ints>(codes + sizeof first);
      } else {
        second = first >> 4 & 0x0f0f0f0f, first &= 0x0f0f0f0f;
      }
      if constexpr (Code == Type::float4) {
        first = look_up(kFloat4Codes, first), second = look_up(kFloat4Codes, second);
      }
      if constexpr (sizeof(Row) == 1) {
        add_line<kTurn / 4>(low, high, x + line, ByteQuads{first}, ByteQuads{second});
      } else {
        UNROLL for (int odd = 0; odd < 2; ++odd) {
          const auto pairs = [&](Ints quads) { return Operand{quads >> 8 * odd & 0x00ff00ff}; };
          add_line<kTurn / 2>(low, high, x + 2 * line + odd, pairs(first), pairs(second));
        }
      }
    }
  }
};

// Rows are gathered as [turn][row][kTurn] values, and then [span][row] `RowSpan`s.
template <class Turn>
struct QuantizedTile {
  typedef typename Turn::Row Row;
  static constexpr bool kIntegers = std::is_integral_v<Row>;
  static constexpr int kTurnFloats = kTurn * sizeof(Row) / 4;

  // Integer sums start from `offset`. fp32 rows need only offset * unit, for zero points, and keep
  // all of it in `unit`.
  struct RowSpan {
    float unit;      // the worth of a 1. An int16 row has the same in all its spans.
    int32_t offset;  // -(the sum of the values), times the default zero point
  };

  static int64_t row_floats(const Geometry& geometry) {
    return round_up(geometry.depth / kTurn * kTurnFloats + 2 * (geometry.depth / geometry.span), 4);
  }

  // `from` has the matrix's columns in order, and their padding.
  static void gather(float* tile, int64_t row, int64_t rows, const float* from, const Matrix& matrix,
                     const Geometry& geometry) {
    const int64_t depth = geometry.depth, span = geometry.span, stride = rows * kTurnFloats;
    float* to = tile + row * kTurnFloats;
    RowSpan* const spans = reinterpret_cast<RowSpan*>(tile + depth / kTurn * stride) + row;
    const int zero = default_zero(matrix.type);
    if constexpr (kIntegers) {
      const auto unit_of = [](const float* values, int64_t count) {
        return std::max(largest_magnitude(values, count) / std::numeric_limits<Row>::max(), 1e-30f);
      };
      // Two passes, since one would be a long chain of dependent operations for each span.
      const float whole = sizeof(Row) == 1 ? 0 : unit_of(from, depth);
      RowSpan* own = spans;
      for (int64_t start = 0; start < depth; start += span, own += rows) {
        own->unit = sizeof(Row) == 1 ? unit_of(from + start, span) : whole;
      }
      own = spans;
      for (const float* end = from + depth; from < end; own += rows) {
        const Floats inverse = splat(1 / own->unit);
        Ints totals{};
        for (int64_t done = 0; done < span; done += kTurn, from += kTurn, to += stride) {
          UNROLL for (int i = 0; i < kTurn; i += kLanes) {
            const Ints values = nearest(load(from + i) * inverse);
            store_narrowed(reinterpret_cast<Row*>(to) + i, values);
            totals += values;
          }
        }
        own->offset = uint32_t(fold(totals, [](auto a, auto b) { return a + b; })) * -zero;
      }
    } else {
      for (int64_t start = 0; matrix.zeros && start < depth; start += span) {
        Floats totals{};
        for (int64_t i = start; i < start + span; i += kLanes) totals += load(from + i);
        spans[start / span * rows] = {sum(totals) * -zero, 1};
      }
      for (const float* end = from + depth; from < end; from += kTurn, to += stride) {
        if constexpr (std::is_same_v<Row, float>) {
          std::memcpy(to, from, 4 * kTurn);
        } else {
#if LANES == 16
          const Ints both = to_bfloats(load(from), Floats{});
          std::memcpy(to, &both, 2 * kTurn);
#endif
        }
      }
    }
  }

  // sums[row] = the panel times row `row` of x.
  template <int Rows>
  __attribute__((noinline)) static void multiply(Floats (*__restrict sums)[2], const float* x,
                                                 const Panel& panel, Prefetch ahead) {
    const Geometry& geometry = panel.geometry;
    const uint64_t turns = geometry.depth / kTurn, span_turns = geometry.span / kTurn;
    const int64_t group_turns = panel.matrix.group / kTurn, plane = geometry.plane_bytes;
    const Type scale_type = panel.matrix.scale_type;
    const RowSpan* spans = reinterpret_cast<const RowSpan*>(x + turns * Rows * kTurnFloats);
    const int64_t scale_bytes = kPanel * bits_of(scale_type) / 8;
    const char *const codes = panel.start, *scales = panel.scales;
    const uint8_t* zeros = panel.zeros;
    UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = Floats{};
    for (uint64_t turn = 0, group_end = group_turns; turn < turns; spans += Rows) {
      Floats first, second;
      __builtin_prefetch(scales + 1024, 0, 2);
      load_scales(first, second, scales, scale_type);
      if (zeros) add_zeros(sums, Rows, spans, zeros, first, second, panel.matrix);

      // With a branch while these are live, the compiler would spill them.
      typename Turn::Sum low[Rows], high[Rows];
      UNROLL for (int row = 0; row < Rows; ++row) {
        typename Turn::Sum start{};
        if constexpr (kIntegers) start += spans[row].offset;
        low[row] = own_copy(start), high[row] = own_copy(start);
      }
      const uint64_t end = turn + span_turns;
      do {
        const int64_t place = turn % kPlanes * plane, round = turn / kPlanes;
        ahead.fetch<Turn::kBytes>(place + round * ahead.step);
        Turn::add(low, high, x, codes + place + round * Turn::kBytes);
        x += Rows * kTurnFloats;
      } while (++turn < end);
      UNROLL for (int row = 0; row < Rows; ++row) {
        Floats own[] = {__builtin_convertvector(low[row], Floats),
                        __builtin_convertvector(high[row], Floats)};
        if constexpr (sizeof(Row) == 1) own[0] *= spans[row].unit, own[1] *= spans[row].unit;
        sums[row][0] = multiply_add(own[0], first, sums[row][0]);
        sums[row][1] = multiply_add(own[1], second, sums[row][1]);
      }
      if (turn == group_end) {
        group_end += group_turns, scales += scale_bytes;
        if (zeros) zeros += kPanel;
      }
    }
    if (std::is_same_v<Row, int16_t> || panel.row_scales) scale_sums(sums, Rows, spans - Rows, panel);
  }

 private:
  // The sums start from the default zero point. This adds a span's difference from that.
  static void add_zeros(Floats (*__restrict sums)[2], int rows, const RowSpan* spans,
                        const uint8_t* zeros, Floats first, Floats second, const Matrix& matrix) {
    const float per_default = matrix.type == Type::int8 ? 1.0f / 128 : 1.0f / 8;
    __builtin_prefetch(zeros + 512, 0, 2);
    first *= __builtin_convertvector(load(zeros), Floats) * per_default - 1.0f;
    second *= __builtin_convertvector(load(zeros + kLanes), Floats) * per_default - 1.0f;
    for (int row = 0; row < rows; ++row) {
      const Floats offset = splat(spans[row].offset * (sizeof(Row) == 2 ? 1 : spans[row].unit));
      sums[row][0] = multiply_add(offset, first, sums[row][0]);
      sums[row][1] = multiply_add(offset, second, sums[row][1]);
    }
  }

  __attribute__((noinline)) static void scale_sums(Floats (*sums)[2], int rows, const RowSpan* spans,
                                                   const Panel& panel) {
    for (int row = 0; row < rows; ++row) {
      for (int half = 0; half < 2; ++half) {
        if constexpr (std::is_same_v<Row, int16_t>) sums[row][half] *= spans[row].unit;
        if (panel.row_scales) sums[row][half] *= load(panel.row_scales + half * kLanes);
      }
    }
  }

  static INLINE void load_scales(Floats& first, Floats& second, const char* scales, Type type) {
    const auto both = [&](auto* each) { first = load(each), second = load(each + kLanes); };
    if (type == Type::bfloat16) return both(reinterpret_cast<const BFloat*>(scales));
    if (type == Type::float16) return both(reinterpret_cast<const Half*>(scales));
    if (type == Type::float8) return both(reinterpret_cast<const Byte*>(scales));
    both(reinterpret_cast<const float*>(scales));
  }
};
