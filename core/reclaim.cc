#include "core/reclaim.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"

namespace keyrail::core {
namespace {

struct Retired {
  uint64_t epoch;
  std::shared_ptr<const void> garbage;
};

struct Reclaimer {
  std::mutex mutex;
  std::vector<ThreadState*> readers;
  std::list<Retired> retired;  // Oldest first.
};

Reclaimer& State() {
  static absl::NoDestructor<Reclaimer> state;
  return *state;
}

}  // namespace

void AddReader(ThreadState* thread) {
  const std::lock_guard lock(State().mutex);
  State().readers.push_back(thread);
}

void ForgetReader(ThreadState* thread) {
  const std::lock_guard lock(State().mutex);
  std::erase(State().readers, thread);
}

void Retire(std::shared_ptr<const void> garbage) {
  const std::lock_guard lock(State().mutex);
  State().retired.push_back({current_epoch.fetch_add(1), std::move(garbage)});
  anything_retired.store(true);
}

void Reclaim() {
  Reclaimer& state = State();
  std::list<Retired> unreachable;  // Destroyed after the lock is dropped.
  const std::lock_guard lock(state.mutex);
  uint64_t oldest = UINT64_MAX;
  for (const ThreadState* reader : state.readers) {
    if (const uint64_t epoch = reader->epoch.load(); epoch != 0) oldest = std::min(oldest, epoch);
  }
  const auto in_use =
      std::ranges::find_if(state.retired, [&](const Retired& r) { return r.epoch >= oldest; });
  unreachable.splice(unreachable.end(), state.retired, state.retired.begin(), in_use);
  anything_retired.store(!state.retired.empty());
}

void LockReclaimForFork() { State().mutex.lock(); }

void UnlockReclaimAfterFork(bool in_child) {
  if (in_child) {
    for (ThreadState* reader : State().readers) {
      if (reader != current_thread) reader->epoch.store(0);
    }
  }
  State().mutex.unlock();
}

}  // namespace keyrail::core
