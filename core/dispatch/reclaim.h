// Epoch-based reclamation: calls read dispatch tables with no lock, and a table or kernel that was
// replaced is destroyed once every call that could have seen it has returned.
#pragma once

#include <atomic>
#include <memory>

#include "core/dispatch/thread_state.h"

namespace keyrail::core {

inline std::atomic<uint64_t> current_epoch = 1;
inline std::atomic<bool> anything_retired = false;

void AddReader(ThreadState* thread);
void ForgetReader(ThreadState* thread);

// It holds its own place in the list of garbage, so that undoing a registration needs no memory.
struct Retirable {
  Retirable() = default;
  Retirable(const Retirable&) = delete;
  Retirable& operator=(const Retirable&) = delete;
  virtual ~Retirable() = default;

  mutable uint64_t retired_at = 0;
  mutable const Retirable* next_retired = nullptr;
};

// New calls can no longer reach `garbage`.
void Retire(std::unique_ptr<const Retirable> garbage);
// Runs destructors, so no lock may be held.
void Reclaim();

void LockReclaimForFork();
void UnlockReclaimAfterFork(bool in_child);

// Keeps every table that this thread reads alive, and bounds the nesting of calls.
class ReadScope {
 public:
  explicit ReadScope(ThreadState& thread) : thread_(thread) {
    const int depth = thread.call_depth;
    if (depth == 0) {
      thread.epoch.store(current_epoch.load());
    } else if (depth == kMaxDepth) [[unlikely]] {
      Fail(KR_ERROR_RECURSION, "operator calls are nested more than ", kMaxDepth, " deep");
    }
    thread.call_depth = depth + 1;
  }
  ReadScope(const ReadScope&) = delete;
  ReadScope& operator=(const ReadScope&) = delete;
  ~ReadScope() {
    if (--thread_.call_depth != 0) return;
    thread_.epoch.store(0, std::memory_order_release);
    if (anything_retired.load(std::memory_order_relaxed)) [[unlikely]] {
      Reclaim();
    }
  }

 private:
  static constexpr int kMaxDepth = 200;
  ThreadState& thread_;
};

}  // namespace keyrail::core
