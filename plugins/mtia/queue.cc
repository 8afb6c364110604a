#include "plugins/mtia/queue.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <csignal>
#include <system_error>

#include "hwy/cache_control.h"

namespace keyrail::mtia {
namespace {

// Looks only now and then, since each look takes a cache line from the thread that writes it. It
// gives up soon, to leave the core to the CPU's kernels. If the thread that it waits for was last
// on this core, spinning would only hold that thread up.
template <typename Ready>
bool SpinUntil(std::atomic<int>& own_core, const std::atomic<int>& other_core, const Ready& ready) {
  const int core = sched_getcpu();
  if (own_core != core) own_core = core;
  if (other_core == core) return ready();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  do {
    for (int i = 0; i < 48; ++i) hwy::Pause();
    if (ready()) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A thread inherits the mask, and so leaves signals to the program's own threads.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace

struct Queue::Wait {
  Queue* self;
  std::shared_ptr<Queue> other;
  uint64_t position;

  void Run(Chip& /*chip*/) const {
    other->WaitUntil(position);
    self->failures_.Inherit(self->running_, other->failures_, position);
  }
};

std::shared_ptr<Queue> Queue::Open(const char* label, CostModel& model) {
  std::shared_ptr<Queue> queue(new Queue(label, model));
  const SignalsBlocked blocked;
  try {
    std::thread([queue] { queue->Serve(); }).detach();
  } catch (const std::system_error& error) {
    Fail(KR_ERROR_MEMORY, "the host has no room for another stream's thread: ", error.what());
  }
  return queue;
}

void Queue::PushWait(std::shared_ptr<Queue> other, uint64_t position) {
  if (other.get() != this) Push("wait", Wait{this, std::move(other), position});
}

bool Queue::WaitAWhile(uint64_t position) {
  const auto has_passed = [&] { return HasPassed(position); };
  if (has_passed() || SpinUntil(callers_core_, workers_core_, has_passed)) return true;
  std::unique_lock lock(mutex_);
  return work_done_.wait_for(lock, std::chrono::milliseconds(50), [&] {
    wanted_ = std::min(wanted_.load(), position);
    return HasPassed(position);
  });
}

void Queue::WaitUntil(uint64_t position) {
  while (!WaitAWhile(position)) {
  }
}

void Queue::WaitOrBeInterrupted(uint64_t position) {
  while (!WaitAWhile(position)) Check(api->interrupt_check());
}

void Queue::Close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_came_.notify_one();
}

void Queue::MakeRoom(uint64_t size) {
  while (next_ + size > (limit_ = done_.load() + kRingBytes)) {
    // Waiting for half of the ring makes one wait last for many commands.
    const uint64_t half_empty = next_ - kRingBytes / 2;
    Unlock();
    api->yield();
    WaitUntil(half_empty);
    Lock();
  }
}

void Queue::Wake() {
  callers_core_ = sched_getcpu();
  // Once the mutex is free, the worker has either yet to look for work or begun to wait.
  mutex_.lock();
  mutex_.unlock();
  work_came_.notify_one();
}

void Queue::Serve() {
  pthread_setname_np(pthread_self(), "keyrail-mtia");
  for (uint64_t end = AwaitWork(0); end != running_; end = AwaitWork(running_)) {
    while (running_ != end) {
      auto& header = *reinterpret_cast<Header*>(ring_ + running_ % kRingBytes);
      running_ += header.size;
      RunCommand(header);
      done_ = running_;
      if (running_ < wanted_) continue;
      {
        const std::lock_guard lock(mutex_);
        wanted_ = UINT64_MAX;
      }
      work_done_.notify_all();
    }
  }
}

// Gives the end of the queue, which is `position` only once it is closed.
uint64_t Queue::AwaitWork(uint64_t position) {
  if (SpinUntil(workers_core_, callers_core_, [&] { return end() != position; })) return end();
  // A push comes either before this, and is seen below, or after it, and wakes the thread.
  Lock();
  asleep_ = end() == position;
  Unlock();
  std::unique_lock lock(mutex_);
  work_came_.wait(lock, [&] { return end() != position || closing_; });
  return end();
}

void Queue::RunCommand(Header& header) {
  if (KrError* error = Protect([&] { header.execute(&header + 1, chip_); })) {
    const Error failure(error);
    KrError* no_memory = Protect([&] {
      failures_.Add(
          running_, failure.code(),
          Concat("an earlier ", header.name, " on ", label_, " failed: ", failure.what()));
    });
    if (no_memory != nullptr) failures_.AddUndescribed(running_);
    api->error_free(no_memory);
  }
  chip_.Finish();
}

}  // namespace keyrail::mtia
