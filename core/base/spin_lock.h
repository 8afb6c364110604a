#pragma once

#include <atomic>
#include <thread>

namespace keyrail::core {

// Guards a few instructions on a hot path: one atomic exchange to lock, a plain store to unlock.
class SpinLock {
 public:
  void lock() {
    while (locked_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> locked_ = false;
};

}  // namespace keyrail::core
