// Divides a machine's cores among the processes that are computing at this moment.
//
// They share a table with a slot for each. A claim lapses by itself, so a process that is idle,
// stopped or dead lends its cores without being asked, and nobody ever waits for another.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace warmturn {

class Cores {
 public:
  static constexpr int kSlots = 63;

  struct Table {
    struct alignas(64) Slot {
      std::atomic<int64_t> until, threads;
    };
    std::atomic<int64_t> used;  // no later slot has ever been taken
    Slot slots[kSlots];
  };

  void join(Table* table, int slot, int cores) {
    table_ = table, slot_ = slot, cores_ = cores, renewed_ = 0;
    for (int64_t used = table->used; used <= slot;) table->used.compare_exchange_weak(used, slot + 1);
  }

  // Claims cores for `threads` threads, and returns how many may run. Call it often.
  int claim(int threads) {
    if (!table_) return threads;
    const int64_t time = now();
    if (time - renewed_ < kRenewal) return std::min(granted_, threads);
    renewed_ = time;
    table_->slots[slot_].threads.store(threads, std::memory_order_relaxed);
    table_->slots[slot_].until.store(time + kClaim, std::memory_order_relaxed);
    return granted_ = share(threads, time);
  }

  // The claim outlasts the usual pause between two steps, so that cores do not change hands in it.
  void pause() {
    if (!table_) return;
    table_->slots[slot_].until.store(now() + kPause, std::memory_order_relaxed);
    renewed_ = 0;
  }

 private:
  static constexpr int64_t kRenewal = 100'000, kPause = 2'000'000, kClaim = 50'000'000;  // ns

  static int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // Equal shares, with what a small process leaves going to the rest, and at least one each.
  int share(int threads, int64_t time) const {
    int64_t wants[kSlots];  // threads * kSlots + slot, which orders them the same for everyone
    int count = 0;
    for (int slot = 0; slot < std::min<int64_t>(table_->used, kSlots); ++slot) {
      const int64_t left = table_->slots[slot].until.load(std::memory_order_relaxed) - time;
      // A claim that is too far off was made by another clock.
      if (slot != slot_ && left > 0 && left < 2 * kClaim) {
        wants[count++] = table_->slots[slot].threads.load(std::memory_order_relaxed) * kSlots + slot;
      }
    }
    if (count == 0) return threads;
    wants[count++] = int64_t(threads) * kSlots + slot_;
    std::sort(wants, wants + count);
    for (int64_t index = 0, left = cores_;; ++index) {
      const int64_t given = std::max<int64_t>(std::min(wants[index] / kSlots, left / (count - index)), 1);
      if (wants[index] % kSlots == slot_) return int(given);
      left -= given;
    }
  }

  Table* table_ = nullptr;
  int slot_ = 0, cores_ = 0, granted_ = 1;
  int64_t renewed_ = 0;
};

}  // namespace warmturn
