#include "core/dispatch/reclaim.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"

namespace keyrail::core {
namespace {

struct Reclaimer {
  std::mutex mutex;
  std::vector<ThreadState*> readers;
  const Retirable* oldest = nullptr;
  const Retirable* newest = nullptr;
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

void Retire(std::unique_ptr<const Retirable> garbage) {
  Reclaimer& state = State();
  const std::lock_guard lock(state.mutex);
  garbage->retired_at = current_epoch.fetch_add(1);
  (state.oldest != nullptr ? state.newest->next_retired : state.oldest) = garbage.get();
  state.newest = garbage.release();
  anything_retired.store(true);
}

void Reclaim() {
  Reclaimer& state = State();
  std::unique_lock lock(state.mutex);
  uint64_t oldest_call = UINT64_MAX;
  for (const ThreadState* reader : state.readers) {
    const uint64_t epoch = reader->epoch.load();
    if (epoch != 0) oldest_call = std::min(oldest_call, epoch);
  }
  const Retirable* unreachable = state.oldest;
  size_t count = 0;
  for (; state.oldest != nullptr && state.oldest->retired_at < oldest_call; ++count) {
    state.oldest = state.oldest->next_retired;
  }
  anything_retired.store(state.oldest != nullptr);
  lock.unlock();
  for (; count > 0; --count) delete std::exchange(unreachable, unreachable->next_retired);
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
