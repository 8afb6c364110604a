// Parallel tasks that are too costly to set up for each piece of a range.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {

// Calls `task(workspace, i)` for each i in [0, count). Each thread has one Workspace throughout,
// and takes consecutive tasks until it has to help another, whose last ones it takes.
template <typename Workspace, typename Task>
void ParallelForEach(int64_t count, int64_t work_each, const Task& task) {
  struct alignas(64) Share {
    std::atomic<int64_t> left;  // Whoever lowers this above zero may take a task from either end.
    std::atomic<int64_t> end;
  };
  const int64_t threads = std::min<int64_t>(NumThreads(), count);
  if (threads == 0) return;
  const auto start = [&](int64_t k) {
    return k * (count / threads) + std::min(k, count % threads);
  };
  std::vector<Share> shares(threads);
  for (int64_t k = 0; k < threads; ++k) {
    shares[k].left = start(k + 1) - start(k);
    shares[k].end = start(k + 1);
  }
  const int64_t work = std::min(work_each, kWorkPerThread) * std::min(start(1), kWorkPerThread);
  ParallelFor(threads, work, [&](int64_t begin, int64_t end) {
    Workspace space;
    for (int64_t k = begin; k < end; ++k) {
      for (int64_t i = start(k); shares[k].left-- > 0; ++i) task(space, i);
    }
    for (int64_t k = end; k < begin + threads; ++k) {
      Share& other = shares[k % threads];
      while (other.left-- > 0) task(space, --other.end);
    }
  });
}

}  // namespace keyrail::cpu
