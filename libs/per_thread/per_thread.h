// What a plugin uses in place of `thread_local`. The C library allocates a plugin's thread-local
// variables when a thread first touches them, and aborts the process if it cannot.
#pragma once

#include <pthread.h>

#include <memory>
#include <new>

namespace keyrail {

// This thread's T, which is value-initialised on first use and destroyed when the thread ends.
// There is one for each type, so give each use a type of its own.
template <typename T>
T& PerThread() {
  static const pthread_key_t key = [] {
    pthread_key_t made = 0;
    const auto destroy = [](void* value) { delete static_cast<T*>(value); };
    if (pthread_key_create(&made, destroy) != 0) throw std::bad_alloc();
    return made;
  }();
  if (void* value = pthread_getspecific(key)) [[likely]] {
    return *static_cast<T*>(value);
  }
  auto value = std::make_unique<T>();
  if (pthread_setspecific(key, value.get()) != 0) throw std::bad_alloc();
  return *value.release();
}

}  // namespace keyrail
