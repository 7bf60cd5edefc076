// The same attention as segment.h's with AVX-512 BF16, which multiplies at twice the rate.
//
// The cache stays fp16, and is rounded to bf16 in registers. Shifting an fp16's bits gives a bf16
// that is kShift times too small, so queries and weights are made that much larger. Magnitudes below
// 2^-14 count as zero, and stale bytes are finite, so that a weight of zero cancels them.
#if LANES == 16

struct BFloatAttention {
  typedef Half Element;
  static constexpr int kTile = 12;
  static constexpr float kShift = 0x1p112f;

  static void place(float* to, const float* query, int64_t dim, float) {
    for (int64_t i = 0; i < dim; i += 2 * kLanes) {
      const auto part = [&](int64_t at) { return load_up_to(query + at, dim - at) * kShift; };
      const Floats pairs = Floats(to_bfloats(part(i), part(i + kLanes)));
      for (int64_t pair = 0; pair < std::min<int64_t>(kLanes, (dim - i) / 2); ++pair) {
        to[(i / 2 + pair) * kTile] = pairs[pair];
      }
    }
  }

  template <int Queries>
  __attribute__((noinline)) static void attend(const Query* queries, Segment<Half>& segment, float scale) {
    Span visible[Queries];
    const Span keys = find_visible(visible, queries, segment.start);
    if (keys.start >= keys.end) return;
    constexpr int kVectors = Queries <= kTile / 2 ? 4 : 2;
    alignas(64) float scores[Queries][kSegment], weights[Queries][kSegment / 2];
    const Span scored{keys.start / (4 * kLanes) * (4 * kLanes), keys.end};
    score<Queries, kVectors>(scores, queries[0].placed, segment, scored);
    float peaks[Queries];
    for (int q = 0; q < Queries; ++q) peaks[q] = mask(scores[q], visible[q], scored);
    for (int q = 0; q < Queries; ++q) {
      weigh(weights[q], scores[q], queries[q].out, peaks[q], scale, scored);
    }
    int64_t column = 0;
    for (; column + kVectors * kLanes <= segment.value_dim; column += kVectors * kLanes) {
      add_values<Queries, kVectors>(weights, queries, segment, keys, column);
    }
    for (; column < segment.value_dim; column += 2 * kLanes) {
      add_values<Queries, 2>(weights, queries, segment, keys, column);
    }
  }

 private:
  typedef int16_t Shorts __attribute__((vector_size(64)));

  static INLINE __m512i shifted(const Half* halves) {
    const __m512i rounded = _mm512_add_epi16(read<__m512i>(halves), _mm512_set1_epi16(4));
    return __m512i(Shorts(rounded) >> 3 & ~0x7000);
  }

  template <int Queries, int Vectors>
  static INLINE void score(float (*scores)[kSegment], const float* queries, Segment<Half>& segment,
                           Span keys) {
    const Shorts pairing = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                            8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const int64_t dim = segment.dim;
    for (int first = keys.start; first < keys.end; first += Vectors * kPageTokens) {
      const Half* const* pages = segment.pages + first / kPageTokens;
      auto next = segment.next.take<64 * Vectors>(dim / 2);
      Floats sums[Queries][Vectors] = {};
      for (int64_t i = 0; i < dim; i += 2) {
        next.template fetch<64 * Vectors>();
        add_products(
            sums, [&](int q) { return queries[i / 2 * kTile + q]; },
            [&](int v) {
              const __m512i two_dims = shifted(pages[v] + (dim + i) * kPageTokens);
              return BFloatPairs{Ints(_mm512_permutexvar_epi16(__m512i(pairing), two_dims))};
            });
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        UNROLL for (int v = 0; v < Vectors; ++v) store(scores[q] + first + v * kLanes, sums[q][v]);
      }
    }
  }

  // Writes bf16 weights. 2^x is a cubic in x's fraction, within 1e-4, times 2^floor(x).
  static INLINE void weigh(float* weights, const float* scores, const Partial& out, float peak,
                           float scale, Span keys) {
    const Floats rate = splat(scale * 1.44269504f), start = -peak * rate;
    Floats totals[2] = {};
    for (int64_t i = keys.start; i < keys.end; i += 2 * kLanes) {
      Floats each[2];
      UNROLL for (int v = 0; v < 2; ++v) {
        const Floats x = larger(splat(-400.0f), multiply_add(load(scores + i + v * kLanes), rate, start));
        const Floats fraction = x - Floats(_mm512_roundscale_ps(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC));
        Floats series = splat(0.07706704f * kShift);
        UNROLL for (float term : {0.22764499f, 0.69511679f, 1.0f}) {
          series = multiply_add(series, fraction, splat(term * kShift));
        }
        totals[v] += each[v] = _mm512_scalef_ps(series, x);
      }
      store(weights + i / 2, Floats(to_bfloats(each[0], each[1])));
    }
    out.peak() = peak * scale;
    out.total() = _mm512_reduce_add_ps(totals[0] + totals[1]) * (1 / kShift);
  }

  // A lane has one column of two tokens. Pairing them leaves each two vectors' columns in turns of
  // four. Past `value_dim` they read on into the page, and are dropped.
  template <int Queries, int Vectors>
  static INLINE void add_values(const float (*weights)[kSegment / 2], const Query* queries,
                                Segment<Half>& segment, Span keys, int64_t column) {
    const int64_t dim = segment.dim;
    Floats sums[Queries][Vectors] = {};
    for (int64_t first = keys.start / 2 * 2, end; first < keys.end; first = end) {
      const Half* line = segment.pages[first / kPageTokens] + first % kPageTokens * dim + column;
      auto next = segment.next.take<64 * Vectors>(kPageTokens / 2);
      end = std::min(keys.end, (first / kPageTokens + 1) * kPageTokens);
      for (int64_t pair = first / 2; 2 * pair < end; ++pair, line += 2 * dim) {
        next.template fetch<64 * Vectors>();
        add_products(
            sums, [&](int q) { return weights[q][pair]; },
            [&](int v) {
              const Half* own = line + v / 2 * 2 * kLanes;
              const __m512i even = shifted(own), odd = shifted(own + dim);
              return BFloatPairs{
                  Ints(v % 2 ? _mm512_unpackhi_epi16(even, odd) : _mm512_unpacklo_epi16(even, odd))};
            });
      }
    }
    const Ints order = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if (column + v * kLanes >= segment.value_dim) break;
      UNROLL for (int q = 0; q < Queries; ++q) {
        const Floats *two = &sums[q][v / 2 * 2];
        store(queries[q].out.values() + column + v * kLanes,
              _mm512_permutex2var_ps(two[0], __m512i(order + v % 2 * 8), two[1]));
      }
    }
  }
};

#endif
