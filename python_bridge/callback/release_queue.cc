#include "python_bridge/callback/release_queue.h"

#include <csignal>
#include <memory>

namespace keyrail::python {

void Loan::Return(void* loan) {
  auto* self = static_cast<Loan*>(loan);
  self->queue_.Push(self);
}

ReleaseQueue::ReleaseQueue() : interpreter_(PyInterpreterState_Get()) { sem_init(&work_, 0, 0); }

void ReleaseQueue::Push(Loan* loan) {
  loan->next_ = head_.load(std::memory_order_relaxed);
  while (!head_.compare_exchange_weak(loan->next_, loan, std::memory_order_release,
                                      std::memory_order_relaxed)) {
  }
  if (about_to_drain_.load(std::memory_order_relaxed) != __builtin_thread_pointer()) WakeThread();
}

void ReleaseQueue::WakeThread() {
  const std::lock_guard lock(thread_mutex_);
  if (closed_) return;
  if (!thread_started_) {
    // Signals are for the program's own threads. If no thread can start, the loan waits for
    // Python's next call, and the next push tries again.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const auto serve = [](void* queue) -> void* {
      static_cast<ReleaseQueue*>(queue)->Serve();
      return nullptr;
    };
    thread_started_ = pthread_create(&thread_, nullptr, serve, this) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (thread_started_) pthread_setname_np(thread_, "keyrail-release");
  }
  sem_post(&work_);
}

void ReleaseQueue::Serve() {
  PyThreadState* thread = PyThreadState_New(interpreter_);
  if (thread == nullptr) return;
  while (!closed_) {
    sem_wait(&work_);
    if (head_.load() == nullptr) continue;
    PyEval_RestoreThread(thread);
    Drain();
    PyEval_SaveThread();
  }
  PyEval_RestoreThread(thread);
  PyThreadState_Clear(thread);
  PyEval_SaveThread();
  PyThreadState_Delete(thread);
}

void ReleaseQueue::DrainSlowly() {
  // Giving one loan back can end another. The outermost call takes that one too, so a long chain of
  // arrays and tensors uses no stack.
  thread_local const ReleaseQueue* draining = nullptr;
  if (draining == this || closed_) return;
  const ReleaseQueue* outer = std::exchange(draining, this);

  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  if (PyErr_Occurred() != nullptr) PyErr_Fetch(&type, &value, &traceback);
  while (!closed_ && head_.load(std::memory_order_relaxed) != nullptr) {
    Loan* loan = head_.exchange(nullptr, std::memory_order_acquire);
    while (loan != nullptr) delete std::exchange(loan, loan->next_);
  }
  if (type != nullptr) PyErr_Restore(type, value, traceback);
  draining = outer;
}

void ReleaseQueue::Close() {
  bool must_join = false;
  {
    const std::lock_guard lock(thread_mutex_);
    closed_ = true;
    must_join = std::exchange(thread_started_, false);
  }
  if (must_join) {
    sem_post(&work_);
    PyThreadState* saved = PyEval_SaveThread();
    pthread_join(thread_, nullptr);
    PyEval_RestoreThread(saved);
  }
  // One batch only: other threads may go on pushing for ever.
  Loan* loan = head_.exchange(nullptr, std::memory_order_acquire);
  while (loan != nullptr) delete std::exchange(loan, loan->next_);
}

void ReleaseQueue::Restart() {
  std::construct_at(&thread_mutex_);  // Another thread may have held it at the fork.
  sem_init(&work_, 0, 0);
  thread_started_ = false;
  Drain();
}

}  // namespace keyrail::python
