// The simulator's memory and queues, with no kernel.
#include <future>
#include <numeric>
#include <thread>

#include "core/testing/host.h"
#include "plugins/mtia/queue.h"

namespace keyrail::mtia {
namespace {

using ::testing::HasSubstr;

struct Call {
  std::function<void()>* function;

  void Run(Chip& /*chip*/) const { (*function)(); }
};

// Waits for the work when it goes, since that refers to the test's variables.
class OpenQueue {
 public:
  OpenQueue() : queue_(Queue::Open("mtia:0", model_)) {}
  OpenQueue(const OpenQueue&) = delete;
  OpenQueue& operator=(const OpenQueue&) = delete;
  ~OpenQueue() {
    queue_->WaitUntil(queue_->end());
    queue_->Close();
  }

  Queue* operator->() const { return queue_.get(); }
  const std::shared_ptr<Queue>& shared() const { return queue_; }
  void Synchronize() const {
    queue_->WaitUntil(queue_->end());
    queue_->failures().Report(queue_->end());
  }

 private:
  CostModel model_;
  std::shared_ptr<Queue> queue_;
};

TEST(Memory, HandlesAreAlignedAndNotAddresses) {
  Memory memory(1000);
  const uint64_t handle = memory.Allocate(33);
  EXPECT_EQ(handle % 32, 0);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(FindBlock({handle, 0}, 33).bytes) % 32, 0);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  EXPECT_DEATH(static_cast<void>(*reinterpret_cast<volatile char*>(handle) + 0), "");
  memory.Free(handle);
}

TEST(Memory, RefusesRangesOutsideALiveBlock) {
  Memory memory(1000);
  const uint64_t handle = memory.Allocate(64);
  EXPECT_THROW(FindBlock({handle, 1}, 64), Error);
  EXPECT_THROW(FindBlock({handle, -1}, 1), Error);
  memory.Free(handle);
  const uint64_t successor = memory.Allocate(64);
  EXPECT_THROW(FindBlock({handle, 0}, 1), Error);
  memory.Free(successor);
}

TEST(Memory, ThreadsNeverTakeMoreThanTheCapacity) {
  Memory memory(64 * 100);
  const auto fill = [&] {
    std::vector<uint64_t> handles;
    api->error_free(Protect([&] {
      while (true) handles.push_back(memory.Allocate(64));
    }));
    return handles;
  };
  auto other = std::async(std::launch::async, fill);
  std::vector<uint64_t> handles = fill();
  for (const uint64_t handle : other.get()) handles.push_back(handle);
  EXPECT_EQ(handles.size(), 100);
  for (const uint64_t handle : handles) memory.Free(handle);
  EXPECT_EQ(memory.used(), 0);
}

TEST(Queue, APushDoesNotWaitForItsCommand) {
  std::promise<void> gate;
  std::function<void()> stall = [&] { gate.get_future().wait(); };
  const OpenQueue queue;
  const uint64_t position = queue->Push("stall", Call{&stall});
  EXPECT_FALSE(queue->HasPassed(position));
  gate.set_value();
  queue->WaitUntil(position);
  EXPECT_TRUE(queue->HasPassed(position));
}

TEST(Queue, KeepsEachThreadsOrderWhileItsRingWrapsAndFills) {
  struct Append {
    std::vector<int>* seen;
    int64_t count;

    void Run(Chip& /*chip*/) const { seen->push_back(ArrayAfter<int>(this)[count - 1]); }
  };
  constexpr int kEach = 2000;
  std::vector<int> seen[3];
  const OpenQueue queue;
  std::vector<std::jthread> threads;
  for (std::vector<int>& own : seen) {
    threads.emplace_back([&] {
      for (int i = 0; i < kEach; ++i) {
        const std::vector<int> array(1 + i * 37 % 2000, i);
        queue->Push("append", Append{&own, std::ssize(array)}, std::span(array));
      }
    });
  }
  threads.clear();
  queue.Synchronize();
  std::vector<int> expected(kEach);
  std::iota(expected.begin(), expected.end(), 0);
  for (const std::vector<int>& own : seen) EXPECT_EQ(own, expected);
}

TEST(Queue, AWaitOrdersTwoQueues) {
  int64_t count = 0;
  std::function<void()> add = [&] { count += 1; };
  std::function<void()> twice = [&] { count *= 2; };
  const OpenQueue first, second;
  for (int i = 0; i < 40; ++i) {
    second->PushWait(first.shared(), first->Push("add", Call{&add}));
    first->PushWait(second.shared(), second->Push("twice", Call{&twice}));
  }
  first.Synchronize();
  EXPECT_EQ(count, (int64_t{1} << 41) - 2);
}

TEST(Queue, AFailureReachesAQueueThatWaitedAndIsReportedOnce) {
  std::function<void()> fail = [] { Fail(KR_ERROR_INDEX, "index 7"); };
  const OpenQueue first, second;
  second->PushWait(first.shared(), first->Push("gather", Call{&fail}));
  EXPECT_THAT(test::ErrorOf(KR_ERROR_INDEX, [&] { second.Synchronize(); }),
              HasSubstr("an earlier gather on mtia:0 failed: index 7"));
  EXPECT_NO_THROW(first.Synchronize());
}

}  // namespace
}  // namespace keyrail::mtia
