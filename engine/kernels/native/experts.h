// Choosing experts for each row, and their grouped products.

// An insertion sort, best first. Whatever the keys are, it yields `count` valid places.
void best_of(int32_t* best, int64_t count, const float* keys, int64_t size) {
  for (int64_t index = 0; index < size; ++index) {
    int64_t place = std::min(index, count);
    for (; place > 0 && keys[index] > keys[best[place - 1]]; --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = int32_t(index);
  }
}

// Rules out the experts of all but the best groups.
void keep_best_groups(float* keys, const Route& a) {
  static thread_local std::vector<float> scores;
  static thread_local std::vector<int32_t> order;
  scores.resize(a.groups);
  order.resize(a.groups);
  const int64_t size = a.experts / a.groups;
  for (int64_t group = 0; group < a.groups; ++group) {
    const float* own = keys + group * size;
    int32_t best[2];
    best_of(best, a.bias ? 2 : 1, own, size);
    scores[group] = own[best[0]] + (a.bias ? own[best[1]] : 0);
  }
  best_of(order.data(), a.groups, scores.data(), a.groups);
  for (int64_t place = a.top_groups; place < a.groups; ++place) {
    std::fill_n(keys + order[place] * size, size, -INFINITY);
  }
}

void route(const Route& a) {
  for_rows(a.rows, [&](int64_t row) {
    const float* logits = a.logits + row * a.experts;
    int32_t* chosen = a.chosen + row * a.top_k;
    float* weights = a.weights + row * a.top_k;
    const float peak = *std::max_element(logits, logits + a.experts);
    const auto score = [&](int64_t expert) {
      return a.bias ? 1 / (1 + std::exp(-logits[expert])) : std::exp(logits[expert] - peak);
    };
    static thread_local std::vector<float> storage;
    float* keys = scratch(storage, a.experts);
    for (int64_t i = 0; i < a.experts; ++i) keys[i] = a.bias ? score(i) + a.bias[i] : logits[i];
    if (a.top_groups < a.groups) keep_best_groups(keys, a);
    best_of(chosen, a.top_k, keys, a.experts);

    float total = 1e-20f;
    for (int64_t k = 0; k < a.top_k; ++k) total += weights[k] = score(chosen[k]);
    if (!a.renormalize) {
      total = a.bias ? 1 : 0;
      for (int64_t expert = 0; !a.bias && expert < a.experts; ++expert) total += score(expert);
    }
    for (int64_t k = 0; k < a.top_k; ++k) weights[k] = weights[k] / total * float(a.scale);
    for (int64_t k = 0; a.scales && k < a.top_k; ++k) weights[k] *= a.scales[chosen[k]];
  });
}

// The (row, choice) pairs of a batch, sorted by expert into slots.
struct Slots {
  std::vector<int32_t> starts;  // by expert: its first slot, and one entry past the last expert
  std::vector<int32_t> rows;    // by slot
  std::vector<int32_t> places;  // by pair: its slot, or -1 if its expert is not held
  std::vector<Block> blocks;

  void sort(const Experts& a) {
    const int64_t pairs = a.rows * a.top_k;
    starts.assign(a.experts + 1, 0);
    places.resize(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int32_t expert = a.held[a.chosen[pair]];
      places[pair] = expert < 0 ? -1 : starts[expert + 1]++;
    }
    for (int64_t expert = 0; expert < a.experts; ++expert) starts[expert + 1] += starts[expert];
    rows.resize(starts.back());
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (places[pair] < 0) continue;
      places[pair] += starts[a.held[a.chosen[pair]]];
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
  slots.sort(a);
  const int64_t pairs = slots.rows.size(), width = a.down.outputs;
  float* inner = scratch(inner_storage, pairs * a.gate_up.outputs);
  float* results = scratch(result_storage, pairs * width);

  multiply({inner, a.x, pairs, a.gate_up, a.gate_up_bias, 1.0, false}, slots.blocks_for(a.gate_up),
           slots.rows.data());
  multiply({results, inner, pairs, a.down, a.down_bias, 1.0, false}, slots.blocks_for(a.down),
           nullptr);
  for_rows(a.rows, [&](int64_t row) {
    float* __restrict out = a.out + row * width;
    for (int64_t pair = row * a.top_k; pair < (row + 1) * a.top_k; ++pair) {
      if (slots.places[pair] < 0) continue;
      const float* __restrict result = results + slots.places[pair] * width;
      const float weight = a.weights[pair] * float(a.scale);
      for (int64_t i = 0; i < width; ++i) out[i] += weight * result[i];
    }
  });
}
