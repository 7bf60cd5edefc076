// Causal attention: divides a batch into tasks, each of one KV head and queries that share it.
//
// A prompt's chunk has many queries, so its tasks each take a few of them through all segments. A
// stream has few, so each of its segments is a task: one long context then keeps all threads busy,
// and a segment that several streams share is read once for all of them.

constexpr int kTaskQueries = 48;
constexpr int kMostSplitRows = 16;
constexpr int64_t kMostPartials = 1 << 16;  // bounds their memory; later sequences are not split

struct AttentionTask {
  int64_t rows;          // where its batch rows start in AttentionTasks::rows
  int64_t first, count;  // its queries, numbered row by row
  int64_t kv_head;
  int64_t segment;  // or -1 for all
};

struct AttentionTasks {
  // A segment of the sequence that has batch rows [row, end).
  struct Piece {
    int32_t segment, row, end;
    const int32_t* pages;  // null unless each of the rows sees all of it
  };

  std::vector<AttentionTask> tasks;
  std::vector<int32_t> rows;
  std::vector<int32_t> split_rows;
  std::vector<int64_t> places;  // by split row: its first partial. They go by head, then segment.
  std::vector<Piece> pieces;
  int64_t partials;

  void divide(const PagedAttention& a) {
    const Batch& batch = a.batch;
    tasks.clear(), rows.clear(), split_rows.clear(), pieces.clear();
    places.resize(batch.rows);
    partials = 0;
    for (int32_t row = 0, end = 0; row < batch.rows; row = end) {
      while (end < batch.rows && batch.tables[end] == batch.tables[row]) ++end;
      const int64_t wanted = partials + (end - row) * a.heads * segments(a, end - 1);
      if (end - row > kMostSplitRows || wanted > kMostPartials) {
        add_tasks(a, add_rows(row, end), -1);
      } else {
        split(a, row, end);
      }
    }
    const auto key = [](const Piece& piece) {
      return std::tuple(piece.segment, piece.pages ? piece.pages[0] : -1, piece.row);
    };
    std::sort(pieces.begin(), pieces.end(), [&](auto& x, auto& y) { return key(x) < key(y); });
    for (size_t index = 0; index < pieces.size();) {
      const Piece& piece = pieces[index];
      const int64_t start = add_rows(piece.row, piece.end);
      while (++index < pieces.size() && shared(piece, pieces[index])) {
        add_rows(pieces[index].row, pieces[index].end);
      }
      add_tasks(a, start, piece.segment);
    }
  }

  static int64_t first_token(const PagedAttention& a, int64_t row) {
    return a.window ? std::max<int64_t>(a.batch.positions[row] + 1 - a.window, 0) : 0;
  }
  static int64_t first_segment(const PagedAttention& a, int64_t row) {
    return first_token(a, row) / kSegment;
  }
  static int64_t last_segment(const PagedAttention& a, int64_t row) {
    return a.batch.positions[row] / kSegment;
  }
  static int64_t segments(const PagedAttention& a, int64_t row) {
    return last_segment(a, row) + 1 - first_segment(a, row);
  }

 private:
  static bool shared(const Piece& x, const Piece& y) {
    return x.segment == y.segment && x.pages && y.pages &&
           std::equal(x.pages, x.pages + kSegmentPages, y.pages);
  }

  void split(const PagedAttention& a, int32_t first, int32_t end) {
    for (int32_t row = first; row < end; ++row) {
      split_rows.push_back(row);
      places[row] = partials;
      partials += a.heads * segments(a, row);
    }
    const int32_t* pages = a.batch.pages + a.batch.tables[first];
    int32_t seeing = first;  // rows [first, seeing) see some of the segment
    for (int32_t segment = first_segment(a, first); segment <= last_segment(a, end - 1); ++segment) {
      while (last_segment(a, first) < segment) ++first;
      while (seeing < end && first_segment(a, seeing) <= segment) ++seeing;
      if (first >= seeing) continue;
      const bool whole = a.batch.positions[first] + 1 >= (segment + 1) * kSegment &&
                         first_token(a, seeing - 1) <= segment * kSegment;
      pieces.push_back({segment, first, seeing, whole ? pages + segment * kSegmentPages : nullptr});
    }
  }

  int64_t add_rows(int32_t first, int32_t end) {
    const int64_t start = rows.size();
    for (int32_t row = first; row < end; ++row) rows.push_back(row);
    return start;
  }

  // For all of `rows` from `start` on.
  void add_tasks(const PagedAttention& a, int64_t start, int64_t segment) {
    const int64_t queries = (rows.size() - start) * (a.heads / a.cache.kv_heads);
    for (int64_t head = 0; head < a.cache.kv_heads; ++head) {
      for (int64_t first = 0; first < queries; first += kTaskQueries) {
        const int64_t count = std::min<int64_t>(kTaskQueries, queries - first);
        tasks.push_back({start, first, count, head, segment});
      }
    }
  }
};

// `copy_query(to, row, head)` copies a query. `prepare(segment, used pages)` may replace its pages.
template <class Products, class CopyQuery, class Prepare>
struct Attention {
  typedef typename Products::Element Element;
  static constexpr int kTile = Products::kTile;

  const PagedAttention& a;
  const AttentionTasks& all;
  int64_t value_dim;
  float* partials;
  CopyQuery copy_query;
  Prepare prepare;

  int64_t group() const { return a.heads / a.cache.kv_heads; }
  int64_t row_of(const AttentionTask& task, int64_t q) const {
    return all.rows[task.rows + (task.first + q) / group()];
  }
  int64_t head_of(const AttentionTask& task, int64_t q) const {
    return task.kv_head * group() + (task.first + q) % group();
  }
  Partial partial(int64_t row, int64_t head, int64_t segment) const {
    const int64_t place =
        all.places[row] + head * all.segments(a, row) + segment - all.first_segment(a, row);
    return {partials + place * Partial::size(value_dim)};
  }
  void finish(const Partial& all_segments, int64_t row, int64_t head) const {
    float* out = a.out + (row * a.heads + head) * value_dim;
    all_segments.finish(out, value_dim, a.sinks ? a.sinks + head : nullptr);
  }
  int64_t first_segment(const AttentionTask& task) const {
    return task.segment < 0 ? all.first_segment(a, row_of(task, 0)) : task.segment;
  }

  // Returns how many pages are used. The nearest that a query sees stands in for the others.
  template <class Page>
  int64_t find_pages(const Page** pages, const AttentionTask& task, int64_t segment) const {
    const int64_t row = row_of(task, task.count - 1), first = segment * kSegmentPages;
    const int32_t* table = a.batch.pages + a.batch.tables[row];
    const int64_t last = a.batch.positions[row] / kPageTokens;
    const int64_t least = std::min(all.first_token(a, row_of(task, 0)) / kPageTokens, last);
    for (int i = 0; i < kSegmentPages; ++i) {
      const int32_t page = table[std::clamp(first + i, least, last)];
      pages[i] = reinterpret_cast<const Page*>(head_in_page<Element>(a.cache, page, task.kv_head));
    }
    return std::min<int64_t>(last + 1 - first, kSegmentPages);
  }

  void run(int64_t index) const {
    const AttentionTask& task = all.tasks[index];
    const AttentionTask& next = all.tasks[std::min<int64_t>(index + 1, all.tasks.size() - 1)];
    const int64_t dim = a.cache.head_dim, size = Partial::size(value_dim);
    static thread_local std::vector<float> storage;
    float* own = scratch(storage, kTaskQueries * (2 * size + dim) + dim);
    float *merged = own + kTaskQueries * size, *tiles = merged + kTaskQueries * size;
    float* plain = tiles + kTaskQueries * dim;
    Query queries[kTaskQueries];
    for (int64_t q = 0; q < task.count; ++q) {
      const int64_t row = row_of(task, q), head = head_of(task, q);
      float* placed = tiles + q / kTile * kTile * dim + q % kTile;
      copy_query(plain, row, head);
      Products::place(placed, plain, dim, a.scale);
      const Partial to = task.segment < 0 ? Partial{} : partial(row, head, task.segment);
      queries[q] = {placed, all.first_token(a, row), a.batch.positions[row], to};
    }
    if (task.segment >= 0) return attend(task, task.segment, queries, next, first_segment(next));

    const int64_t last = queries[task.count - 1].position / kSegment;
    for (int64_t segment = first_segment(task); segment <= last; ++segment) {
      for (int64_t q = 0; q < task.count; ++q) {
        queries[q].out = {(segment == queries[q].first / kSegment ? merged : own) + q * size};
      }
      attend(task, segment, queries, segment < last ? task : next,
             segment < last ? segment + 1 : first_segment(next));
      for (int64_t q = 0; q < task.count; ++q) {
        if (queries[q].first < segment * kSegment && segment * kSegment <= queries[q].position) {
          Partial{merged + q * size}.merge(queries[q].out, value_dim);
        }
      }
    }
    for (int64_t q = 0; q < task.count; ++q) {
      finish({merged + q * size}, row_of(task, q), head_of(task, q));
    }
  }

  void attend(const AttentionTask& task, int64_t index, const Query* queries,
              const AttentionTask& next, int64_t next_index) const {
    const int64_t dim = a.cache.head_dim, bytes = 2 * kPageTokens * dim * sizeof(Element);
    Segment<Element> segment{{}, index * kSegment, dim, value_dim, Lookahead(bytes)};
    find_pages(segment.next.pages, next, next_index);
    prepare(segment, find_pages(segment.pages, task, index));
    for (int64_t q = 0; q < task.count; q += kTile) {
      with_constant<kTile>(std::min<int64_t>(kTile, task.count - q), [&](auto count) {
        Products::template attend<count()>(queries + q, segment, a.scale);
      });
    }
  }

  void merge(int64_t row) const {
    for (int64_t head = 0; head < a.heads; ++head) {
      int64_t segment = all.first_segment(a, row);
      const Partial first = partial(row, head, segment);
      while (++segment <= all.last_segment(a, row)) {
        first.merge(partial(row, head, segment), value_dim);
      }
      finish(first, row, head);
    }
  }
};

template <class CopyQuery, class Prepare>
void attend_with(const PagedAttention& a, int64_t value_dim, CopyQuery copy_query, Prepare prepare) {
  static AttentionTasks all;
  static std::vector<float> storage;
  all.divide(a);
  float* partials = scratch(storage, all.partials * Partial::size(value_dim));
  const auto run = [&](auto products) {
    const Attention<decltype(products), CopyQuery, Prepare> attention{
        a, all, value_dim, partials, copy_query, prepare};
    parallel(all.tasks.size(), [&](int64_t task, int) { attention.run(task); });
    parallel(all.split_rows.size(), [&](int64_t i, int) { attention.merge(all.split_rows[i]); });
  };
#if LANES == 16
  if (a.row_type == Type::bfloat16) return run(BFloatAttention{});
#endif
  with_type_or_fp8(a.cache.type, [&](auto* type) {
    run(FloatAttention<std::remove_pointer_t<decltype(type)>>{});
  });
}

void paged_attention(const PagedAttention& a) {
  const int64_t dim = a.cache.head_dim, width = a.width;
  const auto copy_query = [&](float* to, int64_t row, int64_t head) {
    std::copy_n(a.qkv + row * width + head * dim, dim, to);
  };
  attend_with(a, dim, copy_query, [](auto&, int64_t) {});
}
