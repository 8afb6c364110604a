// How the work on one matrix is shared among threads. The pieces depend only on shapes, so results
// do not depend on the number of threads. Nothing here throws, since LAPACK may be the caller.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "hwy/cache_control.h"
#include "plugins/cpu/common/staging.h"
#include "plugins/cpu/linalg/routines.h"

namespace keyrail::cpu {

// Calls `task(i)`, which does not throw and is worth a thread, for each i below `count`.
template <typename Task>
void ShareTasks(int64_t count, const Task& task) {
  const auto range = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  };
  try {
    ParallelFor(count, kWorkPerThread, range);
  } catch (const std::bad_alloc&) {  // The pool could not start.
    range(0, count);
  }
}

// Uninitialised memory, which is null if there is none to be had.
template <typename T>
class Spare {
 public:
  explicit Spare(int64_t count)
      : bytes_(new (std::nothrow) std::byte[count * sizeof(T) + kCacheLine]) {}

  explicit operator bool() const { return bytes_ != nullptr; }
  T* get() const {
    const uintptr_t gap = -reinterpret_cast<uintptr_t>(bytes_.get()) % kCacheLine;
    return reinterpret_cast<T*>(bytes_.get() + gap);
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
};

// Cuts a matrix into slabs of columns. The first ones, which hold its diagonal, are the panels.
class Slabs {
 public:
  Slabs(int64_t rows, int64_t cols, int64_t width)
      : diagonal_(std::min(rows, cols)), cols_(cols), width_(width) {}

  int64_t width() const { return width_; }
  int64_t panels() const { return CeilDiv(diagonal_, width_); }
  int64_t count() const { return panels() + CeilDiv(cols_ - diagonal_, width_); }
  int64_t Start(int64_t i) const {
    return i < panels() ? i * width_ : std::min(diagonal_ + (i - panels()) * width_, cols_);
  }
  template <typename T>
  Submatrix<T> Of(Submatrix<T> a, int64_t i) const {
    return a.Cols(Start(i), Start(i + 1) - Start(i));
  }
  // From the diagonal down.
  template <typename T>
  Submatrix<T> Panel(Submatrix<T> a, int64_t i) const {
    return Of(a, i).Below(Start(i));
  }

  // Calls `update(slab, panel)` for each panel before a slab in turn, and then `factor(slab)` if it
  // is a panel itself. A thread takes a slab through all of that, while it stays in its cache. So
  // threads wait only for single panels, and one works on a panel while the others update.
  template <typename Update, typename Factor>
  void Sweep(const Update& update, const Factor& factor) const {
    std::atomic<int> next = 0;
    std::atomic<int> factored = 0;
    ShareTasks(std::min<int64_t>(NumThreads(), count()), [&](int64_t) {
      for (int slab = next++; slab < count(); slab = next++) {
        for (int panel = 0; panel < std::min<int64_t>(slab, panels()); ++panel) {
          AwaitMore(factored, panel);
          update(slab, panel);
        }
        if (slab >= panels()) continue;
        factor(slab);
        ++factored;
        factored.notify_all();
      }
    });
  }

 private:
  static void AwaitMore(const std::atomic<int>& counter, int than) {
    constexpr int kSpins = 1 << 14;
    for (int i = 0; i < kSpins && counter <= than; ++i) hwy::Pause();
    for (int seen = counter; seen <= than; seen = counter) counter.wait(seen);
  }

  int64_t diagonal_;
  int64_t cols_;
  int64_t width_;
};

// Wide slabs make faster products, and narrow ones leave less for one thread to do alone.
inline int64_t SlabWidth(int64_t order) {
  return order < 400 ? 32 : order < 1800 ? 64 : order < 5000 ? 128 : 256;
}

}  // namespace keyrail::cpu
