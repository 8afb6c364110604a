// However often the sample program runs, it holds no more memory than after its first runs.
#include <gtest/gtest.h>

#include <chrono>
#include <thread>

#include "tests/hardening/heap.h"
#include "tests/hardening/workloads.h"

namespace keyrail::test {
namespace {

class FlatMemoryTest : public testing::TestWithParam<Workload> {
 protected:
  static HeapUsage After(int rounds) {
    for (int i = 0; i < rounds; ++i) GetParam().run(0);
    Check(api->memory_empty_cache(GetDevice("mtia")));
    Check(api->memory_empty_cache(api->device_host()));
    return LiveHeap();
  }
};

TEST_P(FlatMemoryTest, HoldsNoMoreAfterManyRounds) {
  // The slack is for free lists and the allocator's rounding. A word a round would exceed it.
  constexpr int kRounds = 1000;
  const int64_t limit = After(50).bytes + kRounds * 4;
  After(kRounds);
  // The thread of a stream takes a moment to end.
  for (int waits = 0; LiveHeap().bytes > limit && waits < 5000; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_LE(LiveHeap().bytes, limit);
}

INSTANTIATE_TEST_SUITE_P(, FlatMemoryTest,
                         testing::ValuesIn(Workloads().begin(), Workloads().end()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace keyrail::test
