// The plugin's lock.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

namespace keyrail::autograd {

// A recursive mutex for short holds. Each call takes it several times, and the C library's would
// then be a twentieth of the cost. A thread that forks with it still holds it in the child.
class GraphMutex {
 public:
  void lock() {
    void* const self = __builtin_thread_pointer();
    if (holder_.load(std::memory_order_relaxed) != self) {
      for (void* free = nullptr;
           !holder_.compare_exchange_weak(free, self, std::memory_order_acquire); free = nullptr) {
        std::this_thread::yield();
      }
    }
    ++depth_;
  }
  void unlock() {
    if (--depth_ == 0) holder_.store(nullptr, std::memory_order_release);
  }

 private:
  std::atomic<void*> holder_ = nullptr;
  int depth_ = 0;
};

// Guards every field, of any object of this plugin, that changes after the object is shared. Nobody
// who holds it calls an operator or a hook, or uses an attachment.
inline constinit GraphMutex graph_mutex;

using Lock = std::unique_lock<GraphMutex>;
inline Lock LockGraph() { return Lock(graph_mutex); }

}  // namespace keyrail::autograd
