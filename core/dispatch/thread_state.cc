#include "core/dispatch/thread_state.h"

#include <pthread.h>

#include <memory>

#include "core/dispatch/reclaim.h"

namespace keyrail::core {

constinit thread_local ThreadState* current_thread __attribute__((tls_model("initial-exec"))) =
    nullptr;
constinit thread_local Switches early_switches __attribute__((tls_model("initial-exec")));

namespace {

void EndThread(void* pointer) {
  auto* thread = static_cast<ThreadState*>(pointer);
  // Destructors of mode instances still need the state.
  thread->context = Context();
  ForgetReader(thread);
  current_thread = nullptr;
  delete thread;
}

}  // namespace

ThreadState& StartThread() {
  // A pthread key, unlike a thread_local's destructor, runs again if a later destructor calls us.
  static const pthread_key_t key = [] {
    pthread_key_t made = 0;
    if (pthread_key_create(&made, EndThread) != 0) throw std::bad_alloc();
    return made;
  }();
  auto thread = std::make_unique<ThreadState>();
  AddReader(thread.get());
  if (pthread_setspecific(key, thread.get()) != 0) {
    ForgetReader(thread.get());
    throw std::bad_alloc();
  }
  static_cast<Switches&>(thread->context) = std::exchange(early_switches, {});
  current_thread = thread.release();
  return *current_thread;
}

}  // namespace keyrail::core
