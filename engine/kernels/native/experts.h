// Choosing experts for each row, and their grouped products.

void route(const Route& a) {
  for_rows(a.rows, [&](int64_t row) {
    const float* logits = a.logits + row * a.experts;
    int32_t* chosen = a.chosen + row * a.top_k;
    float* weights = a.weights + row * a.top_k;
    // An insertion sort, best first. Whatever the logits are, it yields top_k valid experts.
    for (int64_t expert = 0; expert < a.experts; ++expert) {
      int64_t place = std::min(expert, a.top_k);
      for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
        if (place < a.top_k) chosen[place] = chosen[place - 1];
      }
      if (place < a.top_k) chosen[place] = int32_t(expert);
    }
    const float best = logits[chosen[0]];
    float total = 0;
    for (int64_t k = 0; k < a.top_k; ++k) total += weights[k] = std::exp(logits[chosen[k]] - best);
    if (!a.renormalize) {
      total = 0;
      for (int64_t expert = 0; expert < a.experts; ++expert) total += std::exp(logits[expert] - best);
    }
    for (int64_t k = 0; k < a.top_k; ++k) weights[k] /= total;
  });
}

// The (row, choice) pairs of a batch, sorted by expert into slots.
struct Slots {
  std::vector<int32_t> starts;  // by expert: its first slot, and one entry past the last expert
  std::vector<int32_t> rows;    // by slot
  std::vector<int32_t> places;  // by pair: its slot
  std::vector<Block> blocks;

  void sort(const Experts& a) {
    const int64_t pairs = a.rows * a.top_k;
    starts.assign(a.experts + 1, 0);
    rows.resize(pairs);
    places.resize(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) places[pair] = starts[a.chosen[pair] + 1]++;
    for (int64_t expert = 0; expert < a.experts; ++expert) starts[expert + 1] += starts[expert];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      places[pair] += starts[a.chosen[pair]];
      rows[places[pair]] = int32_t(pair / a.top_k);
    }
  }

  const std::vector<Block>& blocks_for(const Matrix& matrix) {
    blocks.clear();
    for (size_t expert = 0; expert + 1 < starts.size(); ++expert) {
      const int64_t first = starts[expert];
      add_blocks(blocks, matrix, {int64_t(expert), first, starts[expert + 1] - first});
    }
    return blocks;
  }
};

void experts(const Experts& a) {
  static Slots slots;
  static std::vector<float> inner_storage, result_storage;
  const int64_t pairs = a.rows * a.top_k, width = a.down.outputs;
  float* inner = scratch(inner_storage, pairs * a.gate_up.outputs);
  float* results = scratch(result_storage, pairs * width);

  slots.sort(a);
  multiply({inner, a.x, pairs, a.gate_up, nullptr, 1.0, false}, slots.blocks_for(a.gate_up),
           slots.rows.data());
  multiply({results, inner, pairs, a.down, nullptr, 1.0, false}, slots.blocks_for(a.down), nullptr);
  for_rows(a.rows, [&](int64_t row) {
    float* __restrict out = a.out + row * width;
    for (int64_t pair = row * a.top_k; pair < (row + 1) * a.top_k; ++pair) {
      const float* __restrict result = results + slots.places[pair] * width;
      const float weight = a.weights[pair] * float(a.scale);
      for (int64_t i = 0; i < width; ++i) out[i] += weight * result[i];
    }
  });
}
