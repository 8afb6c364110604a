#include "libs/threads/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "keyrail/sdk/error.h"

namespace keyrail::threads {
namespace {

bool CoversOnce(int64_t count) {
  std::vector<int> visits(count);
  ParallelFor(count, kWorkPerThread, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return visits == std::vector<int>(count, 1);
}

// Returns only if that many threads are inside the job at once.
void Meet(int threads) {
  std::atomic<int> arrived = 0;
  ParallelFor(threads, kWorkPerThread, [&](int64_t, int64_t) {
    for (++arrived; arrived < threads;) std::this_thread::yield();
  });
}

class ThreadPool : public testing::Test {
 protected:
  void SetUp() override {
    api = keyrail_get_api(KR_ABI_VERSION);
    GTEST_FLAG_SET(death_test_style, "threadsafe");  // Each death test is a fresh process.
  }
};

TEST_F(ThreadPool, CoversEachIndexOnce) {
  for (const int threads : {1, 2, 5, 3}) {
    SetNumThreads(threads);
    for (const int64_t count : {0, 1, 2, 3, 7, 64, 1001}) EXPECT_TRUE(CoversOnce(count)) << count;
  }
}

TEST_F(ThreadPool, WakesWorkersThatSleep) {
  SetNumThreads(3);
  Meet(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  Meet(3);
  EXPECT_TRUE(CoversOnce(100));
}

TEST_F(ThreadPool, TakesNestedAndConcurrentCallsWhileItIsResized) {
  std::atomic<int> failures = 0;
  const auto call = [&] {
    for (int i = 0; i < 200; ++i) {
      if (i % 50 == 0) SetNumThreads(2 + i / 50);
      ParallelFor(4, kWorkPerThread, [&](int64_t, int64_t) { failures += CoversOnce(9) ? 0 : 1; });
    }
  };
  {
    const std::jthread others[] = {std::jthread(call), std::jthread(call)};
    call();
  }
  EXPECT_EQ(failures, 0);
}

TEST_F(ThreadPool, RethrowsAndCarriesOn) {
  SetNumThreads(2);
  const auto fail_at_the_end = [](int64_t, int64_t end) {
    if (end == 100) throw std::bad_alloc();
  };
  EXPECT_THROW(ParallelFor(100, kWorkPerThread, fail_at_the_end), std::bad_alloc);
  EXPECT_TRUE(CoversOnce(100));
}

#ifndef __SANITIZE_THREAD__  // It allows no new threads after a fork, and has one of its own.
TEST_F(ThreadPool, StartsAfreshInAChildForkedDuringAJob) {
  SetNumThreads(2);
  std::atomic<int> stage = 0;
  const std::jthread busy([&] {
    ParallelFor(2, kWorkPerThread, [&](int64_t, int64_t) {
      for (++stage; stage < 3;) std::this_thread::yield();
    });
  });
  while (stage < 2) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    Meet(2);
    _exit(0);
  }
  ++stage;
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(ThreadPool, StartsNoThreadForSmallWork) {
  const auto count_threads = [] {
    SetNumThreads(4);
    ParallelFor(1000, 1, [](int64_t, int64_t) {});
    _exit(std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task")));
  };
  EXPECT_EXIT(count_threads(), testing::ExitedWithCode(1), "");
}
#endif

TEST_F(ThreadPool, LetsTheProcessExitDuringAJob) {
  const auto exit_while_busy = [] {
    SetNumThreads(2);
    static std::atomic<bool> started = false;
    std::thread([] {
      while (true) ParallelFor(2, kWorkPerThread, [](int64_t, int64_t) { started = true; });
    }).detach();
    while (!started) std::this_thread::yield();
    std::exit(7);
  };
  EXPECT_EXIT(exit_while_busy(), testing::ExitedWithCode(7), "");
}

[[noreturn]] void ExitWithCountFor(const char* variable) {
  setenv("KEYRAIL_NUM_THREADS", variable, 1);
  try {
    _exit(NumThreads());
  } catch (const Error& error) {
    std::cerr << error.what();
    _exit(0);
  }
}

TEST_F(ThreadPool, ReadsTheEnvironment) {
  EXPECT_EXIT(ExitWithCountFor("5"), testing::ExitedWithCode(5), "");
  for (const char* bad : {"0", "-1", "two", "2x", "1025", "99999999999"}) {
    EXPECT_EXIT(ExitWithCountFor(bad), testing::ExitedWithCode(0),
                Concat("KEYRAIL_NUM_THREADS .* not '", bad, "'"));
  }
}

TEST_F(ThreadPool, DefaultsToTheCpusThatItMayUse) {
  const auto on_one_cpu = [] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof(one), &one);
    ExitWithCountFor("");
  };
  EXPECT_EXIT(on_one_cpu(), testing::ExitedWithCode(1), "");
}

TEST_F(ThreadPool, RefusesABadCount) {
  SetNumThreads(3);
  EXPECT_THROW(SetNumThreads(0), Error);
  EXPECT_THROW(SetNumThreads((int64_t{1} << 32) + 2), Error);
  EXPECT_EQ(NumThreads(), 3);
}

}  // namespace
}  // namespace keyrail::threads
