// The calls that Python's threads are making, and how they keep out of each other's way.
//
// The GIL keeps threads apart until a long call lets go of it. Two things then have to wait for
// that call: a change to the layout of a tensor that it may use, and a fork, whose child would
// inherit any lock that the call holds.
#pragma once

#include <atomic>
#include <span>

#include "python_bridge/state.h"

namespace keyrail::python {

// One call from Python into the runtime. It is made and destroyed under the GIL.
class RunningCall {
 public:
  [[gnu::always_inline]] RunningCall(State& state, const KrOp* op, const KrValue* args,
                                     int num_args)
      : op_(op), args_(args), num_args_(num_args), outer_(innermost) {
    if (claimants != nullptr) [[unlikely]] {
      GiveWay(state);
    }
    innermost = this;
  }
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;

  // The hook for `call_yielding`.
  static void LetGoOfGil(void* call);

  // Comes after every call, and takes the GIL back if it has to.
  [[gnu::always_inline]] void End(State& state) {
    innermost = outer_;
    if (saved_ != nullptr) [[unlikely]] {
      TakeGilBack(state);
    }
  }

  // This thread's, or null.
  static const RunningCall* Innermost() { return innermost; }
  const KrOp* op() const { return op_; }
  std::span<const KrValue> args() const { return {args_, static_cast<size_t>(num_args_)}; }

 private:
  friend class Claimant;
  friend class GilScope;
  friend class Forks;

  enum class Phase : uint8_t { kWorking, kAwaitingGil, kInPython, kDone };

  void GiveWay(State& state) const;
  void TakeGilBack(State& state);
  void MoveTo(Phase phase);

  static inline constinit thread_local RunningCall* innermost
      __attribute__((tls_model("initial-exec"))) = nullptr;
  // Two lists under the GIL, which all interpreters share.
  static inline RunningCall* yielded = nullptr;
  static inline class Claimant* claimants = nullptr;

  const KrOp* const op_;
  const KrValue* const args_;
  const int num_args_;
  RunningCall* const outer_;
  PyThreadState* saved_ = nullptr;
  // These two are set when it lets go of the GIL.
  Phase phase_;
  RunningCall* next_;
};

// Holds the GIL in the middle of a call, whether the thread still had it, let go of it for long
// work, or came through `ctypes`.
class GilScope {
 public:
  GilScope();
  GilScope(const GilScope&) = delete;
  GilScope& operator=(const GilScope&) = delete;
  ~GilScope();

 private:
  RunningCall* paused_ = nullptr;
  PyGILState_STATE previous_;
};

// Waits until no other thread's call that may use the tensor or storage is at work. That stays so
// for as long as the caller keeps the GIL.
void WaitUntilUnused(State& state, const KrValue& target);

// Makes a fork wait for the calls that are at work. The plugins' own preparations come after that
// only if they were loaded before this.
void GuardForks();
// Between the steps of a long call: stays here while another thread forks.
void LetForkPass();

}  // namespace keyrail::python
