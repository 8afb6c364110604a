// Changing where a tensor looks, or moving a storage's memory, while an interpreter runs threads.
//
// The interpreter's lock keeps its threads apart, except for calls that have yielded it. While
// there is such a call, the core asks the embedder's service `host::claim` for the tensor first.
#pragma once

#include "core/dispatch/thread_state.h"
#include "keyrail/sdk/value.h"

namespace keyrail::core {

// While it lasts, no other thread of the interpreter uses the tensor or storage.
class Claim {
 public:
  explicit Claim(const KrValue& target);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { thread_.yield = yield_; }

 private:
  ThreadState& thread_ = ThisThread();
  Value held_;
  void (*yield_)(void*);  // Put aside, so that the thread keeps the interpreter's lock.
};

}  // namespace keyrail::core
