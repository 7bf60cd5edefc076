// Causal attention that reads pages in place, with a running softmax over spans of keys.
//
// A task is one KV head and a few adjacent tokens of one sequence. Its queries are all the heads
// that share that KV head, so each span is fetched once for all of them.

constexpr int kSpanPages = 4;
constexpr int kSpan = kSpanPages * kPageTokens;
constexpr int kQueryTile = 6;
constexpr int kTileVectors = LANES == 16 ? 4 : 2;
constexpr int kTaskQueries = 48;

// One KV head in the pages of a span, and in the pages that will be read next. Pages are scattered,
// so the processor cannot guess those.
template <class Element>
struct Span {
  const Element *pages[kSpanPages], *next[kSpanPages];
};

// A query's progress. `query` and `values` each have head_dim floats, padded to whole vectors.
struct Softmax {
  Floats total;
  float *query, *values;
  float peak;
  int64_t position;
};

template <int Queries, class Element>
INLINE void score(float (*scores)[kSpan], const Softmax* state, const Span<Element>& span,
                  int64_t dim, int64_t keys) {
  for (int first = 0; first < keys; first += kTileVectors * kLanes) {
    Floats sums[Queries][kTileVectors] = {};
    for (int64_t i = 0; i < dim; ++i) {
      Floats key[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int token = first + v * kLanes;
        const int64_t offset = (dim + i) * kPageTokens + token % kPageTokens;
        key[v] = load(span.pages[token / kPageTokens] + offset);
        __builtin_prefetch(span.next[token / kPageTokens] + offset, 0, 2);
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        const Floats query = splat(state[q].query[i]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          sums[q][v] = multiply_add(query, key[v], sums[q][v]);
        }
      }
    }
    UNROLL for (int q = 0; q < Queries; ++q) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) store(scores[q] + first + v * kLanes, sums[q][v]);
    }
  }
}

// Turns a query's scores into weights, and returns the factor for what it has summed so far.
INLINE float weigh(float* scores, Softmax& state, int64_t span_start) {
  // Slots past the query hold later tokens or stale bytes.
  const int64_t visible = std::max<int64_t>(state.position + 1 - span_start, 0);
  if (visible < kSpan) std::fill(scores + visible, scores + kSpan, -INFINITY);
  Floats peaks = splat(state.peak);
  UNROLL for (int i = 0; i < kSpan; i += kLanes) peaks = larger(peaks, load(scores + i));
  const float peak = largest(peaks);
  const Floats fade = exponential(splat(state.peak - peak));
  state.peak = peak;
  state.total *= fade;
  UNROLL for (int i = 0; i < kSpan; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - peak);
    state.total += weights;
    store(scores + i, weights);
  }
  return fade[0];
}

// If head_dim is not whole vectors, the last one reads on into the page; those lanes are dropped.
template <int Queries, int Vectors, class Element>
INLINE void add_values(const float (*weights)[kSpan], const float* fades, Softmax* state,
                       const Span<Element>& span, int64_t dim, int64_t keys, int64_t column) {
  Floats sums[Queries][Vectors];
  UNROLL for (int q = 0; q < Queries; ++q) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[q][v] = load(state[q].values + column + v * kLanes) * fades[q];
    }
  }
  for (int64_t first = 0; first < keys; first += kPageTokens) {
    const Element* line = span.pages[first / kPageTokens] + column;
    const Element* next = span.next[first / kPageTokens] + column;
    const int64_t end = std::min(keys, first + kPageTokens);
    for (int64_t token = first; token < end; ++token, line += dim, next += dim) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        value[v] = load(line + v * kLanes);
        if (v * kLanes * sizeof(Element) % 64 == 0) __builtin_prefetch(next + v * kLanes, 0, 2);
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        const Floats weight = splat(weights[q][token]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
        }
      }
    }
  }
  UNROLL for (int q = 0; q < Queries; ++q) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(state[q].values + column + v * kLanes, sums[q][v]);
  }
}

template <int Queries, class Element>
__attribute__((noinline)) void attend_span(Softmax* state, const Span<Element>& span, int64_t dim,
                                           int64_t value_dim, int64_t span_start) {
  const int64_t keys = std::min<int64_t>(kSpan, state[Queries - 1].position + 1 - span_start);
  if (keys <= 0) return;
  alignas(64) float scores[Queries][kSpan];
  float fades[Queries];
  score<Queries>(scores, state, span, dim, keys);
  for (int q = 0; q < Queries; ++q) fades[q] = weigh(scores[q], state[q], span_start);
  int64_t column = 0;
  for (; column + kTileVectors * kLanes <= value_dim; column += kTileVectors * kLanes) {
    add_values<Queries, kTileVectors>(scores, fades, state, span, dim, keys, column);
  }
  for (; column < value_dim; column += kLanes) {
    add_values<Queries, 1>(scores, fades, state, span, dim, keys, column);
  }
}

// Queries [first, first + count) of a KV head, numbered token by token from batch row `row`.
struct AttentionTask {
  int64_t row, kv_head, first, count;
};

// `query(to, row, head)` copies a query, and `fetch(span, table, first_page, last_page)` fills a span.
template <class Element, class Query, class Fetch>
void attend_task(const Attend& a, const AttentionTask& task, int64_t value_dim, Query query,
                 Fetch fetch) {
  const int64_t dim = a.cache.head_dim, padded = round_up(dim, kLanes);
  const int64_t group = a.heads / a.cache.kv_heads;
  const auto row_of = [&](int64_t q) { return task.row + (task.first + q) / group; };
  const auto head_of = [&](int64_t q) { return task.kv_head * group + (task.first + q) % group; };

  static thread_local std::vector<float> storage;
  float* buffer = scratch(storage, 2 * kTaskQueries * padded);
  Softmax states[kTaskQueries];
  for (int64_t q = 0; q < task.count; ++q, buffer += 2 * padded) {
    states[q] = {Floats{}, buffer, buffer + padded, -INFINITY, a.batch.positions[row_of(q)]};
    query(buffer, row_of(q), head_of(q));
    for (int64_t i = 0; i < dim; ++i) buffer[i] *= float(a.scale);
    std::fill_n(buffer + padded, padded, 0.0f);
  }

  const int32_t* table = a.batch.pages + a.batch.tables[task.row];
  const int64_t last_page = states[task.count - 1].position / kPageTokens;
  for (int64_t first_page = 0; first_page <= last_page; first_page += kSpanPages) {
    Span<Element> span;
    fetch(span, table, first_page, last_page);
    for (int64_t q = 0; q < task.count; q += kQueryTile) {
      with_constant<kQueryTile>(std::min<int64_t>(kQueryTile, task.count - q), [&](auto count) {
        attend_span<count()>(states + q, span, dim, value_dim, first_page * kPageTokens);
      });
    }
  }

  for (int64_t q = 0; q < task.count; ++q) {
    float* out = a.out + (row_of(q) * a.heads + head_of(q)) * value_dim;
    const float share = 1.0f / sum(states[q].total);
    for (int64_t i = 0; i < value_dim; ++i) out[i] = states[q].values[i] * share;
  }
}

// Calls `run(element type, task)` for every task.
template <class Run>
void for_attention_tasks(const Attend& a, Run run) {
  static std::vector<AttentionTask> tasks;
  tasks.clear();
  for (int64_t row = 0, end = 0; row < a.batch.rows; row = end) {
    while (end < a.batch.rows && a.batch.tables[end] == a.batch.tables[row]) ++end;
    const int64_t queries = (end - row) * (a.heads / a.cache.kv_heads);
    for (int64_t head = 0; head < a.cache.kv_heads; ++head) {
      for (int64_t first = 0; first < queries; first += kTaskQueries) {
        tasks.push_back({row, head, first, std::min<int64_t>(kTaskQueries, queries - first)});
      }
    }
  }
  with_cache_type(a.cache, [&](auto* type) {
    parallel(tasks.size(), [&](int64_t task, int) { run(type, tasks[task]); });
  });
}

void attend(const Attend& a) {
  const int64_t dim = a.cache.head_dim, width = (a.heads + 2 * a.cache.kv_heads) * dim;
  const auto query = [&](float* to, int64_t row, int64_t head) {
    std::copy_n(a.qkv + row * width + head * dim, dim, to);
  };
  for_attention_tasks(a, [&](auto* type, const AttentionTask& task) {
    using Element = std::remove_pointer_t<decltype(type)>;
    const auto fetch = [&](Span<Element>& span, const int32_t* table, int64_t first, int64_t last) {
      const auto page = [&](int64_t index, int64_t head) {
        return head_in_page<Element>(a.cache, table[std::min(index, last)], head);
      };
      // After its last span a decoding sequence goes on to the first span of its next head.
      const bool ends = first + kSpanPages > last;
      for (int i = 0; i < kSpanPages; ++i) {
        span.pages[i] = page(first + i, task.kv_head);
        span.next[i] = ends ? page(i, task.kv_head + 1) : page(first + kSpanPages + i, task.kv_head);
      }
    };
    attend_task<Element>(a, task, dim, query, fetch);
  });
}
