// Attention of a few queries over one segment of keys, read in place from their pages.
//
// Segments start at fixed positions, each is summed on its own, and the sums are merged in order.
// A result is therefore the same whichever thread takes a segment, and with whichever other queries.

constexpr int kSegmentPages = 16;
constexpr int kSegment = kSegmentPages * kPageTokens;
constexpr int kQueryTile = 6;  // in fp32

// As many vectors of sums for each query as fit the registers.
constexpr int tile_vectors(int queries) { return LANES == 16 || queries <= 3 ? 4 : 2; }

// Fetches the pages that will be read next, which are scattered, so that the processor cannot guess
// them. It takes cache lines from a few pages in turn, as several runs are read faster than one.
class Lookahead {
 public:
  static constexpr int kRuns = 4;

  struct Cursor {
    const char* const* pages;
    uint64_t place, step;  // 8 to a line, which makes the arithmetic below nearly free

    template <int Bytes>
    INLINE void fetch() {
      UNROLL for (int i = 0; i < Bytes; i += 64, place += step) {
        const char* page = read<const char*>(reinterpret_cast<const char*>(pages) + place % (8 * kRuns));
        __builtin_prefetch(page + place * (8 / kRuns), 0, 2);
      }
    }
  };

  const char* pages[kSegmentPages];

  explicit Lookahead(int64_t page_bytes) : lines_(divide_up(page_bytes, 64) * kRuns) {}

  // For a loop that fetches `Bytes` in each of its `rounds`.
  template <int Bytes>
  INLINE Cursor take(int64_t rounds) {
    if (first_ == kSegmentPages) return {pages, 0, 0};
    const Cursor cursor{pages + first_, 8 * line_, 8};
    line_ += rounds * divide_up(Bytes, 64);
    if (line_ >= lines_) line_ = 0, first_ += kRuns;
    return cursor;
  }

 private:
  uint64_t lines_, line_ = 0, first_ = 0;
};

// One KV head in the pages of a segment.
template <class Element>
struct Segment {
  const Element* pages[kSegmentPages];
  int64_t start, dim, value_dim;
  Lookahead next;
};

// Values weighted by exp(score - peak), and the total of those weights.
struct Partial {
  float* data;  // the peak and the total, and from the second vector on the values

  static int64_t size(int64_t value_dim) { return kLanes + round_up(value_dim, kLanes); }
  float& peak() const { return data[0]; }
  float& total() const { return data[1]; }
  float* values() const { return data + kLanes; }

  void merge(const Partial& later, int64_t value_dim) const {
    const float rise = later.peak() - peak(), fade = exponential(splat(-std::fabs(rise)))[0];
    const float own = rise > 0 ? fade : 1, other = rise > 0 ? 1 : fade;
    peak() = std::max(peak(), later.peak());
    total() = total() * own + later.total() * other;
    for (int64_t i = 0; i < value_dim; i += kLanes) {
      store(values() + i, load(values() + i) * own + load(later.values() + i) * other);
    }
  }

  void finish(float* __restrict out, int64_t value_dim, const float* sink) const {
    const float share = 1.0f / (total() + (sink ? std::exp(*sink - peak()) : 0.0f));
    for (int64_t i = 0; i < value_dim; ++i) out[i] = values()[i] * share;
  }
};

// Tokens [start, end) of a segment.
struct Span {
  int64_t start, end;
};

struct Query {
  const float* placed;  // those of a tile are interleaved
  int64_t first, position;  // of the tokens that it sees
  Partial out;
};

// sums[q][v] += scalar(q) * vector(v), where a scalar is any four bytes.
// The shorter side stays in registers.
template <int Queries, int Vectors, class Scalar, class Vector>
INLINE void add_products(Floats (&sums)[Queries][Vectors], Scalar scalar, Vector vector) {
  using Operand = decltype(vector(0));
  if constexpr (Queries < Vectors) {
    Operand held[Queries];
    UNROLL for (int q = 0; q < Queries; ++q) held[q] = broadcast<Operand>(scalar(q));
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Operand next = vector(v);
      UNROLL for (int q = 0; q < Queries; ++q) accumulate(sums[q][v], held[q], next);
    }
  } else {
    Operand held[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) held[v] = vector(v);
    UNROLL for (int q = 0; q < Queries; ++q) {
      const Operand next = broadcast<Operand>(scalar(q));
      UNROLL for (int v = 0; v < Vectors; ++v) accumulate(sums[q][v], next, held[v]);
    }
  }
}

template <int Queries, class Element>
INLINE void score(float (*scores)[kSegment], const float* queries, Segment<Element>& segment,
                  Span keys) {
  constexpr int kVectors = tile_vectors(Queries), kTokens = kVectors * kLanes;
  constexpr int kBytes = kTokens * sizeof(Element);
  const int64_t dim = segment.dim;
  for (int first = keys.start; first < keys.end; first += kTokens) {
    const Element* const* pages = segment.pages + first / kPageTokens;
    auto next = segment.next.template take<kBytes>(dim);
    int64_t offset = dim * kPageTokens + (kTokens < kPageTokens ? first % kPageTokens : 0);
    Floats sums[Queries][kVectors] = {};
    for (int64_t i = 0; i < dim; ++i, offset += kPageTokens) {
      next.template fetch<kBytes>();
      add_products(
          sums, [&](int q) { return queries[i * kQueryTile + q]; },
          [&](int v) {
            return load(pages[v * kLanes / kPageTokens] + offset + v * kLanes % kPageTokens);
          });
    }
    UNROLL for (int q = 0; q < Queries; ++q) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores[q] + first + v * kLanes, sums[q][v]);
    }
  }
}

// Masks the scores outside `visible`, of unseen tokens or of stale bytes. Returns the largest left.
INLINE float mask(float* scores, Span visible, Span keys) {
  const int64_t end = round_up(keys.end, 4 * kLanes);
  std::fill(scores + keys.start, scores + std::clamp(visible.start, keys.start, end), -INFINITY);
  std::fill(scores + std::clamp(visible.end, keys.start, end), scores + end, -INFINITY);
  Floats even = splat(-INFINITY), odd = even;
  for (int64_t i = keys.start; i < end; i += 2 * kLanes) {
    even = larger(even, load(scores + i)), odd = larger(odd, load(scores + i + kLanes));
  }
  return largest(larger(even, odd));
}

// Turns scores into weights.
INLINE void weigh(float* scores, const Partial& out, Span visible, Span keys) {
  const float peak = out.peak() = mask(scores, visible, keys);
  Floats total{};
  for (int64_t i = keys.start; i < keys.end; i += 4 * kLanes) {
    Floats weights[4];
    UNROLL for (int v = 0; v < 4; ++v) weights[v] = load(scores + i + v * kLanes) - peak;
    exponentiate(weights);
    UNROLL for (int v = 0; v < 4; ++v) store(scores + i + v * kLanes, weights[v]), total += weights[v];
  }
  out.total() = sum(total);
}

// If value_dim is not whole vectors, the last one reads on into the page; those lanes are dropped.
template <int Queries, int Vectors, class Element>
INLINE void add_values(const float (*weights)[kSegment], const Query* queries,
                       Segment<Element>& segment, Span keys, int64_t column) {
  constexpr int kBytes = Vectors * kLanes * sizeof(Element);
  const int64_t dim = segment.dim;
  Floats sums[Queries][Vectors] = {};
  for (int64_t first = keys.start, end; first < keys.end; first = end) {
    const Element* line = segment.pages[first / kPageTokens] + first % kPageTokens * dim + column;
    auto next = segment.next.template take<kBytes>(kPageTokens);
    end = std::min(keys.end, (first / kPageTokens + 1) * kPageTokens);
    for (int64_t token = first; token < end; ++token, line += dim) {
      next.template fetch<kBytes>();
      add_products(
          sums, [&](int q) { return weights[q][token]; },
          [&](int v) { return load(line + v * kLanes); });
    }
  }
  UNROLL for (int q = 0; q < Queries; ++q) {
    float* values = queries[q].out.values() + column;
    UNROLL for (int v = 0; v < Vectors; ++v) store(values + v * kLanes, sums[q][v]);
  }
}

// Sets what each query sees of a segment, and returns what any does.
template <int Queries>
INLINE Span find_visible(Span (&visible)[Queries], const Query* queries, int64_t start) {
  Span keys{kSegment, 0};
  for (int q = 0; q < Queries; ++q) {
    visible[q] = {std::clamp<int64_t>(queries[q].first - start, 0, kSegment),
                  std::clamp<int64_t>(queries[q].position + 1 - start, 0, kSegment)};
    keys = {std::min(keys.start, visible[q].start), std::max(keys.end, visible[q].end)};
  }
  return keys;
}

// Attention with fp32 products, over a cache of any type.
template <class CacheElement>
struct FloatAttention {
  typedef CacheElement Element;
  static constexpr int kTile = kQueryTile;

  // Copies a query to its place in a tile.
  static void place(float* to, const float* query, int64_t dim, float scale) {
    for (int64_t i = 0; i < dim; ++i) to[i * kTile] = query[i] * scale;
  }

  // Writes each query's `out`. That of a query which sees nothing of the segment means nothing.
  template <int Queries>
  __attribute__((noinline)) static void attend(const Query* queries, Segment<Element>& segment, float) {
    Span visible[Queries];
    const Span keys = find_visible(visible, queries, segment.start);
    if (keys.start >= keys.end) return;
    alignas(64) float scores[Queries][kSegment];
    const Span scored{keys.start / (4 * kLanes) * (4 * kLanes), keys.end};
    score<Queries>(scores, queries[0].placed, segment, scored);
    for (int q = 0; q < Queries; ++q) weigh(scores[q], queries[q].out, visible[q], scored);
    constexpr int kVectors = tile_vectors(Queries);
    int64_t column = 0;
    for (; column + kVectors * kLanes <= segment.value_dim; column += kVectors * kLanes) {
      add_values<Queries, kVectors>(scores, queries, segment, keys, column);
    }
    for (; column < segment.value_dim; column += kLanes) {
      add_values<Queries, 1>(scores, queries, segment, keys, column);
    }
  }
};
