#include "libs/threads/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <memory>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "hwy/cache_control.h"
#include "keyrail/sdk/error.h"
#include "libs/strided/nest.h"
#include "libs/threads/cpu_quota.h"

namespace keyrail::threads {
namespace {

using strided::CeilDiv;

constexpr int kMaxThreads = 1024;
// Long enough to bridge the Python between two operators, short enough to leave an idle program
// and other libraries' pools in peace.
constexpr std::chrono::microseconds kSpinTime(200);
// Finer pieces even out threads that run at different speeds.
constexpr int64_t kPiecesPerThread = 32;

// Returns false if `done` is still false after kSpinTime.
template <typename Done>
bool Spin(const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (done()) return true;
      hwy::Pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// When no CPU is idle, as while another library's pool spins, Linux wakes a thread on the CPU of
// its waker and is slow to move it. There a worker could only take turns with the caller.
void Leave(int cpu) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0 || CPU_COUNT(&allowed) < 2) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}

// Runs one job at a time. The caller never waits for a worker that has not joined the job, so a
// sleeping or descheduled worker costs nothing but its help.
class Pool {
 public:
  Pool(int size, bool has_room) : has_room_(has_room), shares_(size) {
    // Signals belong to the program's own threads. New threads inherit the mask.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (int i = 1; i < size; ++i) workers_.emplace_back([this, i] { Serve(i); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others take its share.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  ~Pool() {
    state_.store(kStop);
    state_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  void Run(int64_t count, int64_t min_piece, internal::RangeFunction function,
           const void* context) {
    const int threads = static_cast<int>(std::min<int64_t>(size(), CeilDiv(count, min_piece)));
    job_ = {function, context, std::max(min_piece, count / (threads * kPiecesPerThread)), threads};
    for (int64_t i = 0, begin = 0; i < threads; ++i) {
      shares_[i].next.store(begin, std::memory_order_relaxed);
      begin += count / threads + (i < count % threads ? 1 : 0);
      shares_[i].end = begin;
    }
    caller_cpu_.store(sched_getcpu(), std::memory_order_relaxed);
    state_.fetch_add(kNextJob | kOpen);
    state_.notify_all();
    Work(0);
    state_.fetch_and(~kOpen);
    while (!Spin([&] { return (state_.load() & kJoined) == 0; })) std::this_thread::yield();
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false);
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

 private:
  // The fields of `state_`: the workers inside the job, two flags, and the job's serial number.
  static constexpr uint32_t kJoined = kMaxThreads - 1;
  static constexpr uint32_t kOpen = kMaxThreads;
  static constexpr uint32_t kStop = kOpen * 2;
  static constexpr uint32_t kNextJob = kStop * 2;

  struct Job {
    internal::RangeFunction function;
    const void* context;
    int64_t piece;
    int threads;
  };

  // Each thread starts on the same part of every range, which is likely still in its cache.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void Serve(int self) {
    pthread_setname_np(pthread_self(), "keyrail-pool");
    uint32_t last_job = 0;
    uint32_t state = 0;
    const auto called = [&] {
      state = state_.load();
      return (state & kStop) != 0 || state / kNextJob != last_job;
    };
    while (true) {
      if (!Spin(called)) {
        while (!called()) state_.wait(state);
      }
      if ((state & kStop) != 0) return;
      const int cpu = sched_getcpu();
      if (cpu >= 0 && cpu == caller_cpu_.load(std::memory_order_relaxed) && has_room_) Leave(cpu);
      if ((state & kOpen) != 0) {
        if (!state_.compare_exchange_strong(state, state + 1)) continue;
        if (self < job_.threads) Work(self);
        state_.fetch_sub(1);
      }
      last_job = state / kNextJob;
    }
  }

  void Work(int self) {
    try {
      for (int i = 0; i < job_.threads; ++i) {
        Share& share = shares_[(self + i) % job_.threads];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t begin = share.next.fetch_add(job_.piece, std::memory_order_relaxed);
          if (begin >= share.end) break;
          job_.function(job_.context, begin, std::min(begin + job_.piece, share.end));
        }
      }
    } catch (const std::exception&) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  alignas(64) std::atomic<uint32_t> state_ = 0;
  std::atomic<int> caller_cpu_ = -1;
  const bool has_room_;  // Whether each thread could have a CPU of its own.
  Job job_{};
  std::vector<Share> shares_;
  alignas(64) std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

std::atomic<int> num_threads = 0;  // 0 until it is first asked for.
std::atomic<bool> pool_taken = false;
// Guarded by `pool_taken`. It is not destroyed at exit, when other threads may still be using it.
Pool* pool = nullptr;

// A forked child has none of the workers, so it abandons their pool.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = nullptr;
  pool_taken.store(false);
});

int UsableCpus() {
  cpu_set_t allowed;
  int64_t count = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  count = std::min(count, CpuQuota().value_or(count));
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxThreads));
}

int DefaultThreads() {
  const char* variable = std::getenv("KEYRAIL_NUM_THREADS");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return UsableCpus();
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || end != text.end() || count < 1 || count > kMaxThreads) {
    Fail(KR_ERROR_VALUE, "KEYRAIL_NUM_THREADS must be a whole number from 1 to ", kMaxThreads,
         ", not '", text, "'");
  }
  return count;
}

}  // namespace

int NumThreads() {
  int count = num_threads.load(std::memory_order_relaxed);
  if (count == 0) num_threads.compare_exchange_strong(count, DefaultThreads());
  return num_threads.load(std::memory_order_relaxed);
}

void SetNumThreads(int64_t count) {
  if (count < 1 || count > kMaxThreads) {
    Fail(KR_ERROR_VALUE, "the number of threads must be from 1 to ", kMaxThreads, ", not ", count);
  }
  num_threads.store(static_cast<int>(count), std::memory_order_relaxed);
}

void internal::RunInParallel(int64_t count, int64_t work_each, RangeFunction function,
                             const void* context) {
  const int threads = NumThreads();
  if (threads == 1 || pool_taken.exchange(true, std::memory_order_acquire)) {
    return function(context, 0, count);
  }
  struct Return {
    ~Return() { pool_taken.store(false, std::memory_order_release); }
  } const give_back;
  if (pool == nullptr || pool->size() != threads) {
    delete std::exchange(pool, nullptr);
    pool = new Pool(threads, threads <= UsableCpus());
  }
  pool->Run(count, CeilDiv(kWorkPerThread, std::min(work_each, kWorkPerThread)), function, context);
}

}  // namespace keyrail::threads
