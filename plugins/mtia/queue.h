// A stream: a bounded ring of commands, and the thread that runs them in order.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "plugins/mtia/chip.h"
#include "plugins/mtia/failures.h"

namespace keyrail::mtia {

// A command is a struct with `void Run(Chip&) const`, which may throw. It holds addresses and
// numbers, never tensors, so the stream's thread releases nothing of the program's. An array of any
// length can follow it in the ring.
template <typename T, typename Command>
const T* ArrayAfter(const Command* command) {
  static_assert(sizeof(Command) % alignof(T) == 0);
  return reinterpret_cast<const T*>(command + 1);
}

// A position counts the bytes of the commands that have been queued.
class Queue {
 public:
  static constexpr uint64_t kMaxArrayBytes = 32 << 10;

  // Its thread shares the queue until it has been closed and has run dry.
  static std::shared_ptr<Queue> Open(const char* label, CostModel& model);

  // Any thread may push. It makes a system call only if the worker has gone to sleep or the ring is
  // full. Returns the position after the command. `name` is immortal, and is for errors.
  template <typename Command, typename T = std::byte>
  uint64_t Push(const char* name, Command command, std::span<const T> array = {}) {
    static_assert(alignof(Command) <= alignof(Header) && sizeof(Command) <= kMaxCommandBytes);
    const uint64_t size = (sizeof(Header) + sizeof(Command) + array.size_bytes() + 63) / 64 * 64;
    auto* header = new (Reserve(size)) Header{Execute<Command>, name, size};
    auto* queued = new (header + 1) Command(std::move(command));
    if (!array.empty())
      std::memcpy(static_cast<void*>(queued + 1), array.data(), array.size_bytes());
    return Publish(size);
  }

  // Later commands wait until `other` has passed `position`, and share its failures up to there.
  void PushWait(std::shared_ptr<Queue> other, uint64_t position);

  uint64_t end() const { return published_.load(std::memory_order_acquire); }
  bool HasPassed(uint64_t position) const { return done_.load() >= position; }
  void WaitUntil(uint64_t position);
  // For the program's own waits. Throws if `interrupt_check` objects.
  void WaitOrBeInterrupted(uint64_t position);
  Failures& failures() { return failures_; }

  // Does not wait: the thread ends when it has run what is queued. No push may follow.
  void Close();

 private:
  struct Header {
    void (*execute)(void* command, Chip& chip);
    const char* name;
    uint64_t size;
  };
  struct Wait;

  Queue(const char* label, CostModel& model) : label_(label), chip_(model) {}

  static constexpr uint64_t kRingBytes = 256 << 10;
  static constexpr uint64_t kMaxCommandBytes = 960;

  template <typename Command>
  static void Execute(void* place, Chip& chip) {
    const auto destroy = [](Command* command) { std::destroy_at(command); };
    const std::unique_ptr<Command, decltype(destroy)> command(static_cast<Command*>(place));
    command->Run(chip);
  }

  // The pushers' lock is held from the one to the other.
  void* Reserve(uint64_t size) {
    Lock();
    if (next_ + size > limit_) [[unlikely]] {
      MakeRoom(size);
    }
    return ring_ + next_ % kRingBytes;
  }
  uint64_t Publish(uint64_t size) {
    const uint64_t end = next_ += size;
    published_.store(end, std::memory_order_release);
    const bool wake = std::exchange(asleep_, false);
    Unlock();
    if (wake) [[unlikely]] {
      Wake();
    }
    return end;
  }
  void Lock() {
    while (locked_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void Unlock() { locked_.store(false, std::memory_order_release); }

  bool WaitAWhile(uint64_t position);
  void MakeRoom(uint64_t size);
  void Wake();
  void Serve();
  uint64_t AwaitWork(uint64_t position);
  void RunCommand(Header& header);

  // The three groups have a cache line each, so that pushers and the worker seldom share one.
  alignas(64) std::atomic<bool> locked_ = false;
  bool asleep_ = false;
  uint64_t next_ = 0;
  uint64_t limit_ = kRingBytes;  // There is room up to here, if not further.

  alignas(64) std::atomic<uint64_t> published_ = 0;

  alignas(64) std::atomic<uint64_t> done_ = 0;
  std::atomic<uint64_t> wanted_ = UINT64_MAX;  // The first position that a sleeper waits for.
  uint64_t running_ = 0;                       // The position after the command that is running.

  std::mutex mutex_;
  std::condition_variable work_came_;
  std::condition_variable work_done_;
  bool closing_ = false;

  // Where each side last ran. They seldom change, and so have a line apart from the counters.
  alignas(64) std::atomic<int> callers_core_ = -1;
  std::atomic<int> workers_core_ = -1;

  const char* label_;
  Failures failures_;
  Chip chip_;
  // A command that starts near the end runs on into the spare bytes instead of wrapping.
  alignas(64) std::byte ring_[kRingBytes + 64 + kMaxCommandBytes + kMaxArrayBytes];
};

}  // namespace keyrail::mtia
