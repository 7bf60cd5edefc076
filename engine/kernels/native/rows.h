// Kernels that work on one row at a time: norms, and rope fused with the write to the page pool.

float mean_square(const float* x, int64_t width) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats value = load_up_to(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  return sum(squares) / float(width);
}

void normalize(float* out, const float* x, const float* weight, int64_t width, double eps) {
  const float scale = 1.0f / std::sqrt(mean_square(x, width) + float(eps));
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    store_up_to(out + i, load_up_to(x + i, left) * scale * load_up_to(weight + i, left), left);
  }
}

void rms_norm(const RmsNorm& a) {
  for_rows(a.rows, [&](int64_t row) {
    float* out = a.out + row * a.width;
    const float* x = a.x + row * a.width;
    if (!a.accumulate) return normalize(out, x, a.weight, a.width, a.eps);
    const float scale = 1.0f / std::sqrt(mean_square(x, a.width) + float(a.eps));
    for (int64_t i = 0; i < a.width; ++i) out[i] += x[i] * scale * a.weight[i];
  });
}

void multiply_rows(const MultiplyRows& a) {
  for_rows(a.rows, [&](int64_t row) {
    float* x = a.x + row * a.width;
    const float* factors = a.factors + row * a.row_stride;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      const Floats factor = a.column_stride ? load_up_to(factors + i, left) : splat(*factors);
      Floats value = load_up_to(x + i, left);
      if (a.kind == Factor::plain) value *= factor;
      if (a.kind == Factor::sigmoid) value = times_sigmoid(value, factor);
      if (a.kind == Factor::silu) value = activate(Gate::silu, factor, value);
      if (a.kind == Factor::gelu_tanh) value = activate(Gate::gelu_tanh, factor, value);
      store_up_to(x + i, value, left);
    }
  });
}

void soft_cap(const SoftCap& a) {
  constexpr int64_t kTaskValues = 16384;
  const float cap = a.cap;
  parallel(divide_up(a.count, kTaskValues), [&](int64_t task, int) {
    const int64_t end = std::min(a.count, (task + 1) * kTaskValues);
    for (int64_t i = task * kTaskValues; i < end; i += kLanes) {
      const Floats x = load_up_to(a.x + i, end - i);  // tanh(y) is 2 sigmoid(2y) - 1
      store_up_to(a.x + i, times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap + x * 0.0f, end - i);
    }
  });
}

void qk_mean_squares(const QkMeanSquares& a) {
  for_rows(a.rows, [&](int64_t row) {
    const float* x = a.qkv + row * a.width;
    a.out[2 * row] = mean_square(x, a.queries) * float(a.share);
    a.out[2 * row + 1] = mean_square(x + a.queries, a.keys) * float(a.share);
  });
}

void qk_norm(const QkNorm& a) {
  for_rows(a.rows, [&](int64_t row) {
    float* x = a.qkv + row * a.width;
    const int64_t ends[] = {0, a.queries, a.queries + a.keys};
    for (int part = 0; part < 2; ++part) {
      const float scale = 1.0f / std::sqrt(a.mean_squares[2 * row + part] + float(a.eps));
      for (int64_t i = ends[part]; i < ends[part + 1]; ++i) x[i] *= scale * a.weight[i];
    }
  });
}

void scale_queries(const ScaleQueries& a) {
  for_rows(a.rows, [&](int64_t row) {
    const float scale = 1 + float(a.beta) * std::log1p(float(a.positions[row] / a.period));
    for (int64_t i = 0; i < a.queries; ++i) a.qkv[row * a.width + i] *= scale;
  });
}

// rotation holds half cosines, then half sines.
void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0, left = half; left > 0; i += kLanes, left -= kLanes) {
    const Floats first = load_up_to(head + i, left), second = load_up_to(head + half + i, left);
    const Floats cosine = load_up_to(rotation + i, left), sine = load_up_to(rotation + half + i, left);
    store_up_to(head + i, first * cosine - second * sine, left);
    store_up_to(head + half + i, second * cosine + first * sine, left);
  }
}

// The values of one KV head in one page. Its keys follow them.
template <class Element>
INLINE Element* head_in_page(const Cache& cache, int64_t page, int64_t head) {
  Element* start = reinterpret_cast<Element*>(cache.data + page * cache.page_bytes);
  return start + head * 2 * kPageTokens * cache.head_dim;
}

void rope_and_cache(const RopeAndCache& a) {
  const int64_t dim = a.cache.head_dim, kv_heads = a.kv_heads;
  with_type_or_fp8(a.cache.type, [&](auto* type) {
    using Element = std::remove_pointer_t<decltype(type)>;
    for_rows(a.batch.rows, [&](int64_t row) {
      float* heads = a.qkv + row * (a.heads + 2 * kv_heads) * dim;
      for (int64_t index = 0; index < a.heads + kv_heads; ++index) {
        float* head = heads + index * dim;
        const float* weight = index < a.heads ? a.query_norm : a.key_norm;
        if (weight) normalize(head, head, weight, dim, a.eps);
        rotate(head, a.rotation + row * a.rotary_dim, a.rotary_dim / 2);
      }
      const int64_t position = a.batch.positions[row], slot = position % kPageTokens;
      const int64_t page = a.batch.pages[a.batch.tables[row] + position / kPageTokens];
      for (int64_t head = 0; head < kv_heads; ++head) {
        float *key = heads + (a.heads + head) * dim, *value = key + kv_heads * dim;
        if (a.value_norm) normalize(value, value, a.value_norm, dim, a.eps);
        Element* values = head_in_page<Element>(a.cache, page, head);
        Element* keys = values + kPageTokens * dim;
        narrow_all(values + slot * dim, 1, value, dim);
        narrow_all(keys + slot, kPageTokens, key, dim);
      }
    });
  });
}
