// Linux's read leases. While a process holds one, the kernel holds back whoever opens the file for
// writing or truncates it, and tells the process, which then has 45 seconds to stop relying on the
// file. One thread, which starts with the first lease, waits for that news.
#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <functional>
#include <mutex>

namespace keyrail::graph {

// Guards every lease, and whatever its `let_go` touches. Its holder waits for no other lock.
std::mutex& LeaseMutex();

// Only `IsWanted` may be called without the mutex. A lease has to end before it is destroyed.
class Lease {
 public:
  Lease() = default;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // False if no lease can protect this file, which has to be open only for reading. `let_go` has to
  // call End, and must not throw. It runs on any thread, with the mutex held, when a writer is
  // waiting. It also runs before a fork, since the child would not be told of a writer.
  bool Take(int descriptor, std::function<void()> let_go);
  // False if the kernel had stopped waiting, and the file has changed.
  bool End();

  bool is_held() const { return descriptor_ >= 0; }
  // Whether a writer is waiting, or has been let through.
  bool IsWanted() const;
  void LetGo() const { let_go_(); }

 private:
  std::atomic<int> descriptor_ = -1;
  timespec changed_ = {};
  int64_t size_ = 0;
  std::function<void()> let_go_;
};

}  // namespace keyrail::graph
