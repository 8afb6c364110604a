// Gives back what the runtime has borrowed from Python.
//
// The runtime lets go of memory on any thread, and such a thread must neither run Python's deleters
// (some touch Python without the GIL) nor wait for the GIL (its holder may be waiting for that very
// thread). So it only pushes onto a lock-free list, which is drained under the GIL.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <mutex>

#include "python_bridge/python.h"

namespace keyrail::python {

class ReleaseQueue;

// Something of Python's that the runtime holds. Its destructor gives it back, under the GIL.
class Loan {
 public:
  explicit Loan(ReleaseQueue& queue) : queue_(queue) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  virtual ~Loan() = default;

  // The release callback for the core; `loan` is a Loan*. Any thread may call it.
  static void Return(void* loan);

 private:
  friend class ReleaseQueue;

  ReleaseQueue& queue_;
  Loan* next_ = nullptr;
};

// One for each interpreter. It is never destroyed, since a loan can outlive its interpreter.
// Every public function needs the GIL.
class ReleaseQueue {
 public:
  ReleaseQueue();

  // Runs `body`, which keeps the GIL and does not throw, and gives back the loans that it ended.
  // That costs far less than waking the queue's thread.
  template <typename Body>
  void DrainAfter(Body&& body) {
    about_to_drain_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
    body();
    about_to_drain_.store(nullptr, std::memory_order_relaxed);
    Drain();
  }

  // Keeps any pending exception.
  void Drain() {
    if (head_.load(std::memory_order_relaxed) != nullptr) [[unlikely]] {
      DrainSlowly();
    }
  }

  // At exit: joins the thread and drains for the last time. Loans that end later are leaked.
  void Close();

  // In a forked child, which has none of its parent's other threads.
  void Restart();

 private:
  friend class Loan;

  void Push(Loan* loan);
  void WakeThread();
  void Serve();
  void DrainSlowly();

  std::atomic<Loan*> head_ = nullptr;
  std::atomic<void*> about_to_drain_ = nullptr;  // The thread inside DrainAfter.
  std::atomic<bool> closed_ = false;
  PyInterpreterState* const interpreter_;

  // The thread that drains when Python does not call us.
  sem_t work_{};
  std::mutex thread_mutex_;  // Never held while waiting for the GIL.
  bool thread_started_ = false;
  pthread_t thread_{};
};

}  // namespace keyrail::python
