// The part of a draw that reads every logit. ../../sampler.py does the rest.

void weigh_row(const Weigh& a, int64_t row) {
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
  const float peak = a.peaks[row] = sum(select(broken, splat(NAN), Floats{})) + largest(peaks);
  if (!(a.temperatures[row] > 0)) return;

  const float sharpness = 1 / a.temperatures[row];
  float* totals = a.totals + row * divide_up(a.width, a.block);
  for (int64_t start = 0; start < a.width; start += a.block) {
    Floats total{};
    for (int64_t i = start; i < std::min(a.width, start + a.block); i += kLanes) {
      total += exponential((logits_at(i) - peak) * sharpness);
    }
    *totals++ = sum(total);
  }
}

void weigh_logits(const Weigh& a) {
  parallel(a.rows, [&](int64_t row, int) { weigh_row(a, row); });
}
