// Latent attention. The key and value projections are absorbed into the queries and the output, so
// all heads attend to the cached latents themselves.

void linear_by_head(const LinearByHead& a) {
  static std::vector<Block> blocks;
  static std::vector<int32_t> sources;
  static std::vector<float> storage;
  const int64_t outputs = a.matrix.outputs;
  blocks.clear();
  sources.clear();
  for (int64_t head = 0; head < a.heads; ++head) {
    add_blocks(blocks, a.matrix, {head, head * a.rows, a.rows});
    for (int64_t row = 0; row < a.rows; ++row) sources.push_back(int32_t(row * a.heads + head));
  }
  float* results = scratch(storage, a.heads * a.rows * outputs);
  multiply({results, a.x, a.heads * a.rows, a.matrix, nullptr, 1.0, false}, blocks, sources.data());
  for_rows(a.rows, [&](int64_t row) {
    for (int64_t head = 0; head < a.heads; ++head) {
      std::copy_n(results + (head * a.rows + row) * outputs, outputs,
                  a.out + (row * a.heads + head) * outputs);
    }
  });
}

void store_latent(const StoreLatent& a) {
  const int64_t dim = a.cache.head_dim, rotary = dim - a.rank;
  with_type_or_fp8(a.cache.type, [&](auto* type) {
    using Element = std::remove_pointer_t<decltype(type)>;
    for_rows(a.batch.rows, [&](int64_t row) {
      const float* rotation = a.rotation + row * rotary;
      for (int64_t head = 0; head < a.heads; ++head) {
        rotate(a.rotary_queries + (row * a.heads + head) * rotary, rotation, rotary / 2);
      }
      float* latent = a.latents + row * dim;
      normalize(latent, latent, a.norm, a.rank, a.eps);
      rotate(latent + a.rank, rotation, rotary / 2);
      const int64_t position = a.batch.positions[row];
      const int64_t page = a.batch.pages[a.batch.tables[row] + position / kPageTokens];
      Element* stored = head_in_page<Element>(a.cache, page, 0) + position % kPageTokens * dim;
      narrow_all(stored, 1, latent, dim);
    });
  });
}

void mla_attention(const MlaAttention& latent) {
  const PagedAttention& a = latent.attend;
  const int64_t dim = a.cache.head_dim, rank = latent.rank, rotary = dim - rank;
  const auto copy_query = [&](float* to, int64_t row, int64_t head) {
    std::copy_n(a.qkv + (row * a.heads + head) * rank, rank, to);
    std::copy_n(latent.rotary_queries + (row * a.heads + head) * rotary, rotary, to + rank);
  };
  // A latent is stored once. Each segment is laid out as ordinary pages for all of a task's queries.
  const auto prepare = [&](auto& segment, int64_t used) {
    using Element = std::decay_t<decltype(*segment.pages[0])>;
    static thread_local std::vector<float> storage;
    const int64_t size = kPageTokens * dim;
    Element* copies = reinterpret_cast<Element*>(scratch(storage, kSegmentPages * 2 * size));
    for (int64_t i = 0; i < used; ++i) {
      Element *values = copies + i * 2 * size, *keys = values + size;
      std::copy_n(segment.pages[i], size, values);
      for (int64_t column = 0; column < dim; ++column) {
        UNROLL for (int token = 0; token < kPageTokens; ++token) {
          keys[column * kPageTokens + token] = values[token * dim + column];
        }
      }
    }
    for (int i = 0; i < kSegmentPages; ++i) {
      segment.pages[i] = copies + std::min<int64_t>(i, used - 1) * 2 * size;
    }
  };
  attend_with(a, rank, copy_query, prepare);
}
