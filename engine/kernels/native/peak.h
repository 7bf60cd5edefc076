// The most that this machine reads and multiplies, as a yardstick for the other kernels.

// Each task reads `Streams` runs side by side, and prefetches if `ahead` is not 0.
template <int Streams>
Words read_runs(const char* data, int64_t bytes, int64_t ahead) {
  Words seen{};
  for (const char* end = data + bytes / Streams; data < end; data += 64) {
    UNROLL for (int stream = 0; stream < Streams; ++stream) {
      const char* line = data + stream * (bytes / Streams);
      if (ahead) __builtin_prefetch(line + ahead, 0, 2);
      UNROLL for (int i = 0; i < 64; i += sizeof seen) seen |= read<Words>(line + i);
    }
  }
  return seen;
}

void read_memory(const ReadMemory& a) {
  parallel(a.tasks, [&](int64_t task, int) {
    with_constant<4>(a.streams, [&](auto streams) {
      const Words seen = read_runs<streams()>(a.data + task * a.task_bytes, a.task_bytes, a.ahead);
      a.out[task] = sum(Floats(seen));
    });
  });
}

// Each round is kPeakChains independent multiply-adds of one vector.
void multiply_adds(const MultiplyAdds& a) {
  parallel(a.tasks, [&](int64_t task, int) {
    const Floats half = splat(a.out[task] * 0 + 0.5f);
    Floats sums[kPeakChains];
    UNROLL for (int i = 0; i < kPeakChains; ++i) sums[i] = splat(i);
    for (int64_t round = 0; round < a.rounds; ++round) {
      UNROLL for (int i = 0; i < kPeakChains; ++i) sums[i] = multiply_add(sums[i], half, half);
    }
    UNROLL for (int i = 1; i < kPeakChains; ++i) sums[0] += sums[i];
    a.out[task] = sum(sums[0]);
  });
}
