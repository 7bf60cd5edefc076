// A draw that depends on nothing but its temperature. ../../sampler.py makes all others.

constexpr int64_t kPickBlock = 256;  // a running sum is slow, so a draw finds its block first

// The weight in which `share` of the total falls. `share` becomes how far through that weight.
int64_t locate(const float* weights, int64_t count, double& share) {
  double total = 0, before = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < count; ++i) {
    total += weights[i];
    if (weights[i] > 0) last = i;
  }
  int64_t index = 0;
  while (index < last && before + weights[index] <= share * total) before += weights[index++];
  share = (share * total - before) / weights[index];
  return index;
}

int64_t pick_row(const Pick& a, int64_t row) {
  const float* logits = a.logits + row * a.width;
  const auto logits_at = [&](int64_t i) {
    if (i + kLanes <= a.width) return load(logits + i);
    Floats last = splat(-INFINITY);
    std::memcpy(&last, logits + i, 4 * (a.width - i));
    return last;
  };
  Floats peaks = splat(-INFINITY);
  Ints broken{};
  for (int64_t i = 0; i < a.width; i += kLanes) {
    const Floats values = logits_at(i);
    peaks = larger(peaks, values);
    broken |= values != values;
  }
  const float peak = sum(select(broken, splat(NAN), Floats{})) + largest(peaks);
  if (!std::isfinite(peak)) return -1;
  if (!(a.temperatures[row] > 0)) return std::find(logits, logits + a.width, peak) - logits;

  const float sharpness = 1 / a.temperatures[row];
  float weights[kPickBlock];
  const auto weigh_block = [&](int64_t block) {
    const int64_t start = block * kPickBlock;
    Floats total{};
    for (int64_t i = 0; i < std::min(a.width - start, kPickBlock); i += kLanes) {
      const Floats values = exponential((logits_at(start + i) - peak) * sharpness);
      std::memcpy(weights + i, &values, sizeof values);
      total += values;
    }
    return sum(total);
  };
  std::vector<float> totals(divide_up(a.width, kPickBlock));
  for (size_t block = 0; block < totals.size(); ++block) totals[block] = weigh_block(block);
  double share = a.shares[row];
  const int64_t block = locate(totals.data(), totals.size(), share), start = block * kPickBlock;
  weigh_block(block);
  return start + locate(weights, std::min(a.width - start, kPickBlock), share);
}

void pick(const Pick& a) {
  parallel(a.rows, [&](int64_t row, int) { a.tokens[row] = int32_t(pick_row(a, row)); });
}
