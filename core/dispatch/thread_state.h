// Everything that the core keeps for one thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <vector>

#include "keyrail/sdk/object.h"

namespace keyrail::core {

inline constexpr int kMaxKeys = 64;

// The settings that the ABI reads and changes with no way to fail.
struct Switches {
  uint64_t pushed = 0;  // The keys whose stack is not empty.
  uint64_t included = 0;
  uint64_t excluded = 0;
  bool fallback_allowed = true;
};

// The part of a thread's state that can be captured, and restored on another.
struct Context : Switches {
  static constexpr char kTypeName[] = "context";

  std::vector<Ref<KrStream>> streams;  // At most one for each device.
  Object stacks[kMaxKeys];             // The top ModeFrame of each key.
};

// Recycles blocks of one size. They come from malloc, so any thread may take any block.
class FreeList {
 public:
  FreeList() = default;
  FreeList(const FreeList&) = delete;
  FreeList& operator=(const FreeList&) = delete;
  ~FreeList() {
    while (head_ != nullptr) std::free(std::exchange(head_, head_->next));
  }

  void* Take(size_t size) {
    if (head_ == nullptr) [[unlikely]] {
      void* block = std::malloc(size);
      if (block == nullptr) throw std::bad_alloc();
      return block;
    }
    --count_;
    return std::exchange(head_, head_->next);
  }

  void Give(void* block) {
    if (count_ == kCapacity) [[unlikely]] {
      std::free(block);
      return;
    }
    ++count_;
    head_ = new (block) Node{head_};
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kCapacity = 0;  // Recycling would hide a use after free.
#else
  static constexpr int kCapacity = 256;
#endif
  struct Node {
    Node* next;
  };
  Node* head_ = nullptr;
  int count_ = 0;
};

struct Kernel;

struct ThreadState {
  int call_depth = 0;
  // The innermost running kernel that is older than some dtype, and the depth of its own calls.
  int older_caller_depth = 0;
  const Kernel* older_caller = nullptr;
  std::atomic<uint64_t> epoch = 0;  // When its outermost call began; 0 outside calls.
  void (*yield)(void*) = nullptr;
  void* yield_context = nullptr;
  FreeList tensors;
  FreeList storages;
  Context context;
};

// Initial-exec, so that a lookup is one load even when the core was opened with dlopen.
extern constinit thread_local ThreadState* current_thread
    __attribute__((tls_model("initial-exec")));

// What stands in for its context's switches until a thread has a state.
extern constinit thread_local Switches early_switches __attribute__((tls_model("initial-exec")));

ThreadState& StartThread();

// It allocates on a thread's first use, so what cannot fail must do without it.
inline ThreadState& ThisThread() {
  return current_thread != nullptr ? *current_thread : StartThread();
}

inline Switches& ThisThreadsSwitches() {
  return current_thread != nullptr ? current_thread->context : early_switches;
}

// The calls in progress, on all threads, that have called their `yield` hook.
inline std::atomic<int> yielded_calls = 0;

// Tells the embedder, once a call, that long work follows.
inline void Yield() {
  ThreadState* thread = current_thread;
  if (thread == nullptr || thread->yield == nullptr) return;
  ++yielded_calls;
  std::exchange(thread->yield, nullptr)(thread->yield_context);
}

}  // namespace keyrail::core
