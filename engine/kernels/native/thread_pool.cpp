#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace warmturn {
namespace {

// Tasks [begin, end) in one word, so that the owner and a thief can both use compare-and-swap.
struct alignas(128) Run {
  std::atomic<uint64_t> word{0};
};

uint64_t run_of(uint64_t begin, uint64_t end) { return begin << 32 | end; }

struct Pool {
  std::vector<std::thread> helpers;
  int threads = 1;
  TaskFunction function = nullptr;
  const void* context = nullptr;
  Run runs[kMaxThreads];
  alignas(128) std::atomic<uint64_t> job{0};  // odd while a job is open
  alignas(128) std::atomic<int> inside{0};    // helpers that may be working on the open job
  alignas(128) std::atomic<bool> awake{false};
  bool stopping = false;
  std::mutex mutex;
  std::condition_variable wake;
};

// Never destroyed: helpers may still be asleep on it when the process exits.
Pool& pool = *new Pool;

// Waits briefly; after a few microseconds of that, offers the core to other processes.
void relax(int& spins) {
  if (++spins > 200) {
    std::this_thread::yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool steal(int thread) {
  for (int offset = 1; offset < pool.threads; ++offset) {
    auto& victim = pool.runs[(thread + offset) % pool.threads].word;
    uint64_t word = victim.load();
    while ((word >> 32) < uint32_t(word)) {
      const uint64_t begin = word >> 32, end = uint32_t(word), middle = (begin + end) / 2;
      if (victim.compare_exchange_weak(word, run_of(begin, middle))) {
        pool.runs[thread].word.store(run_of(middle, end));
        return true;
      }
    }
  }
  return false;
}

void work(int thread) {
  auto& own = pool.runs[thread].word;
  do {
    for (uint64_t word = own.load(); (word >> 32) < uint32_t(word); word = own.load()) {
      if (own.compare_exchange_weak(word, word + run_of(1, 0))) {
        pool.function(pool.context, int64_t(word >> 32), thread);
      }
    }
  } while (steal(thread));
}

void help(int thread) {
  uint64_t last_job = 0;
  for (;;) {
    {
      std::unique_lock<std::mutex> lock(pool.mutex);
      pool.wake.wait(lock, [] { return pool.awake.load() || pool.stopping; });
      if (pool.stopping) return;
    }
    for (int spins = 0; pool.awake.load(std::memory_order_relaxed);) {
      const uint64_t job = pool.job.load();
      if (job % 2 == 0 || job == last_job) {
        relax(spins);
        continue;
      }
      pool.inside.fetch_add(1);
      if (pool.job.load() == job) work(thread);
      pool.inside.fetch_sub(1);
      last_job = job;
      spins = 0;
    }
  }
}

}  // namespace

void set_threads(int count) {
  {
    std::lock_guard<std::mutex> lock(pool.mutex);
    pool.stopping = true;
  }
  pool.wake.notify_all();
  for (auto& helper : pool.helpers) helper.join();
  pool.helpers.clear();
  pool.stopping = false;
  pool.threads = std::clamp(count, 1, kMaxThreads);
  for (int thread = 1; thread < pool.threads; ++thread) pool.helpers.emplace_back(help, thread);
}

Awake::Awake() {
  {
    std::lock_guard<std::mutex> lock(pool.mutex);
    pool.awake.store(true);
  }
  pool.wake.notify_all();
}

Awake::~Awake() { pool.awake.store(false); }

void run_tasks(int64_t tasks, TaskFunction function, const void* context) {
  if (tasks <= 1 || pool.threads == 1) {
    for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  pool.function = function;
  pool.context = context;
  for (int thread = 0; thread < pool.threads; ++thread) {
    const uint64_t run = run_of(tasks * thread / pool.threads, tasks * (thread + 1) / pool.threads);
    pool.runs[thread].word.store(run, std::memory_order_relaxed);
  }
  pool.job.fetch_add(1);
  work(0);
  pool.job.fetch_add(1);
  for (int spins = 0; pool.inside.load() != 0;) relax(spins);
}

}  // namespace warmturn
