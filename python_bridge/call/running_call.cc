#include "python_bridge/call/running_call.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace keyrail::python {
namespace {

using namespace std::chrono_literals;

// A call that has worked this long with no break is in a kernel's arithmetic, and holds no lock.
constexpr auto kLongestWaitToFork = 500ms;

std::atomic<int> num_working = 0;
std::atomic<bool> is_forking = false;

// Takes the item out of a list. A forked child's lists start empty, so it may be missing.
template <typename T>
void Unlink(T*& head, T* item, T* T::* next) {
  T** link = &head;
  while (*link != nullptr && *link != item) link = &((*link)->*next);
  if (*link != nullptr) *link = item->*next;
}

// Lets other threads and signal handlers run for as long as `is_blocked()`.
template <typename Condition>
void WaitWhile(State& state, const Condition& is_blocked) {
  for (auto pause = 20us; is_blocked(); pause = std::min(2 * pause, 1000us)) {
    PyThreadState* saved = PyEval_SaveThread();
    std::this_thread::sleep_for(pause);
    Resume(state, saved);
    Checked(ParkIfEnded(PyErr_CheckSignals));
  }
}

// From then on, no other thread ever gets the GIL.
bool IsExiting() { return Py_IsInitialized() == 0; }

}  // namespace

// A thread that waits to change a tensor or a storage.
class Claimant {
 public:
  explicit Claimant(const KrValue& target)
      : tensor_(TensorOf(target)),
        storage_(tensor_ == nullptr ? target.as.storage : nullptr),
        is_shared_(IsShared()),
        next_(std::exchange(RunningCall::claimants, this)) {}
  Claimant(const Claimant&) = delete;
  Claimant& operator=(const Claimant&) = delete;
  ~Claimant() { Unlink(RunningCall::claimants, this, &Claimant::next_); }

  bool IsBlocked() const {
    using enum RunningCall::Phase;
    for (RunningCall* call = RunningCall::yielded; call != nullptr; call = call->next_) {
      const RunningCall::Phase phase = std::atomic_ref(call->phase_).load();
      if ((phase == kWorking || (phase == kAwaitingGil && !IsExiting())) && Concerns(*call)) {
        return true;
      }
    }
    return false;
  }

  static bool AnyOtherAwaits(const RunningCall& call) {
    for (const Claimant* each = RunningCall::claimants; each != nullptr; each = each->next_) {
      if (each->thread_ != std::this_thread::get_id() && each->Concerns(call)) return true;
    }
    return false;
  }

 private:
  // Whether something else in the runtime holds it, such as a graph, through which any call may
  // come to use it. A tensor with no data belongs to one thread's mode.
  bool IsShared() const {
    // The rule of an in-place view has made its argument the result.
    const RunningCall* call = RunningCall::innermost;
    const KrTensor* relaid = call != nullptr && HasTag(call->op_, KR_OP_IN_PLACE_VIEW)
                                 ? TensorOf(call->args_[0])
                                 : nullptr;
    const auto has_others = [&](const KrTensor* tensor) {
      return kr_use_count(&tensor->object) > (tensor == relaid ? 2U : 1U);
    };
    if (tensor_ != nullptr) return HasData(tensor_) && has_others(tensor_);
    return (storage_->flags & KR_STORAGE_NO_DATA) == 0 &&
           (relaid == nullptr || relaid->storage != storage_ || has_others(relaid) ||
            kr_use_count(&storage_->object) > 2);  // The host has a reference of its own.
  }

  bool Concerns(const RunningCall& call) const {
    bool found = false;
    ForEachTensor(call.args(), [&](const KrTensor* tensor) {
      found |= is_shared_ || tensor == tensor_ || tensor->storage == storage_;
    });
    return found || (is_shared_ && (HasTag(call.op_, KR_OP_SERVICE) || call.saved_ != nullptr));
  }

  const KrTensor* const tensor_;
  const KrStorage* const storage_;
  const bool is_shared_;
  const std::thread::id thread_ = std::this_thread::get_id();
  Claimant* next_;
};

// The forking thread keeps the GIL, so a call that stops working cannot start again.
class Forks {
 public:
  static void Prepare() {
    is_forking = true;
    const auto deadline = std::chrono::steady_clock::now() + kLongestWaitToFork;
    while (num_working > OwnWork() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(50us);
    }
  }

  static void ResumeParent() { is_forking = false; }

  static void ResumeChild() {
    is_forking = false;
    num_working = OwnWork();
    RunningCall::yielded = nullptr;
    RunningCall::claimants = nullptr;
  }

  static int OwnWork() {
    const RunningCall* call = RunningCall::innermost;
    return call != nullptr && call->saved_ != nullptr &&
           call->phase_ == RunningCall::Phase::kWorking;
  }
};

void RunningCall::MoveTo(Phase phase) {
  const Phase earlier = std::atomic_ref(phase_).exchange(phase);
  num_working += int{phase == Phase::kWorking} - int{earlier == Phase::kWorking};
}

void RunningCall::LetGoOfGil(void* call) {
  auto& self = *static_cast<RunningCall*>(call);
  self.next_ = std::exchange(yielded, &self);
  self.phase_ = Phase::kWorking;
  ++num_working;
  self.saved_ = PyThreadState_Get();
  PyEval_SaveThread();
}

void RunningCall::TakeGilBack(State& state) {
  MoveTo(Phase::kDone);
  ParkIfEnded([&] { PyEval_RestoreThread(saved_); });
  Unlink(yielded, this, &RunningCall::next_);
  state.releases.Drain();
}

// Calls that overlap would otherwise keep a claimant waiting for ever. One from inside another goes
// ahead, since its thread may hold a lock that an awaited call needs.
void RunningCall::GiveWay(State& state) const {
  if (outer_ != nullptr || op_->schema == nullptr) return;
  // A plain setting, such as no_grad's, has to change with no signal handler in between.
  const auto is_plain = [](const KrValue& arg) { return arg.tag <= KR_FLOAT; };
  if (std::ranges::all_of(args(), is_plain)) return;
  WaitWhile(state, [&] { return !IsExiting() && Claimant::AnyOtherAwaits(*this); });
}

GilScope::GilScope() {
  if (Forks::OwnWork() != 0) {
    paused_ = RunningCall::innermost;
    paused_->MoveTo(RunningCall::Phase::kAwaitingGil);
  }
  previous_ = ParkIfEnded(PyGILState_Ensure);
  if (paused_ != nullptr) paused_->MoveTo(RunningCall::Phase::kInPython);
}

GilScope::~GilScope() {
  if (paused_ != nullptr) paused_->MoveTo(RunningCall::Phase::kWorking);
  PyGILState_Release(previous_);
}

void WaitUntilUnused(State& state, const KrValue& target) {
  const Claimant claimant(target);
  WaitWhile(state, [&] { return claimant.IsBlocked(); });
}

void GuardForks() {
  [[maybe_unused]] static const int once =
      pthread_atfork(Forks::Prepare, Forks::ResumeParent, Forks::ResumeChild);
}

void LetForkPass() {
  if (is_forking.load(std::memory_order_relaxed) && Forks::OwnWork() != 0) {
    const GilScope gil;
  }
}

}  // namespace keyrail::python
