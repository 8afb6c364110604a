#include "python_bridge/callback/callbacks.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "keyrail/sdk/plugin.h"
#include "python_bridge/call/arguments.h"
#include "python_bridge/call/layout_watch.h"
#include "python_bridge/call/running_call.h"

namespace keyrail::python {

// One Python object, in its interpreter's list of those that the runtime holds.
class HeldObject final : public Loan {
 public:
  HeldObject(State& state, PyObject* object, HeldBy by)
      : Loan(state.releases),
        state_(state),
        by_(by),
        object_(PyRef::Share(object)),
        next_(std::exchange(state.held_objects, this)),
        link_(&state.held_objects) {
    if (next_ != nullptr) next_->link_ = &next_;
  }
  ~HeldObject() override { Drop(); }

  PyObject* In(const State& state) const { return &state == &state_ ? object_.get() : nullptr; }

  static bool AnyHeldByObjects(const State& state) {
    const HeldObject* held = state.held_objects;
    while (held != nullptr && held->by_ == HeldBy::kRegistry) held = held->next_;
    return held != nullptr;
  }

  // The object's destructor may end this loan, so it runs last.
  void Drop() {
    if (!object_) return;
    *link_ = next_;
    if (next_ != nullptr) next_->link_ = link_;
    const PyRef dropped = std::move(object_);
  }

 private:
  State& state_;
  const HeldBy by_;
  PyRef object_;
  HeldObject* next_;
  HeldObject** link_;
};

namespace {

constinit const Op kClaim("host::claim");
constinit const Op kEnter("python::enter");

constexpr unsigned long kPython312 = 0x030C0000;
// Enough for the kernels that one more callback may run.
constexpr size_t kStackMargin = size_t{128} << 10;

struct Holder {
  static constexpr char kTypeName[] = "Python object";

  Holder(State& state, PyObject* object, HeldBy by) : held(new HeldObject(state, object, by)) {}
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder() { Loan::Return(static_cast<Loan*>(held)); }

  HeldObject* const held;
};

// ---- Interpreters

// Under the GIL, which they all share.
std::vector<State*>& OpenStates() {
  static auto* const states = new std::vector<State*>();
  return *states;
}
std::atomic<size_t> num_open_states = 0;

int64_t CurrentInterpreter() { return PyInterpreterState_GetID(PyInterpreterState_Get()); }

State* CallersState() {
  const int64_t interpreter = CurrentInterpreter();
  for (State* state : OpenStates()) {
    if (state->interpreter == interpreter) return state;
  }
  return nullptr;
}

// It runs when the module's dictionary is cleared: after every `atexit` function, which may still
// want the kernels, and in time for what they refer to, such as an open file, to be finalized.
void CloseInterpreter(PyObject* capsule) {
  State& state = *static_cast<State*>(PyCapsule_GetPointer(capsule, nullptr));
  for (const KrRegistration registration : std::exchange(state.registrations, {})) {
    api->unregister(registration);
  }
  while (state.held_objects != nullptr) state.held_objects->Drop();
  std::erase(OpenStates(), &state);
  num_open_states = OpenStates().size();
}

// ---- Entering Python

// A thread may have been given too little stack for the host's limit on nested calls.
void CheckStack() {
  struct Limit {
    uintptr_t end = 0;
    size_t margin = 0;
  };
  thread_local const Limit limit = [] {
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return Limit();
    void* end = nullptr;
    size_t size = 0;
    pthread_attr_getstack(&attributes, &end, &size);
    pthread_attr_destroy(&attributes);
    return Limit{reinterpret_cast<uintptr_t>(end), std::min(kStackMargin, size / 2)};
  }();
  if (reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - limit.end < limit.margin) {
    Fail(KR_ERROR_RECURSION, "calls into Python are nested too deep for this thread's stack");
  }
}

// Never one of the codes that tell the host to try another way, which would swallow the exception.
KrErrorCode CodeOf(const State& state, PyObject* type) {
  if (PyErr_GivenExceptionMatches(type, PyExc_KeyboardInterrupt)) return KR_ERROR_INTERRUPTED;
  for (KrErrorCode code = KR_ERROR_IO; code > KR_ERROR_RUNTIME; --code) {
    if (code != KR_ERROR_NOT_IMPLEMENTED && PyErr_GivenExceptionMatches(type, state.errors[code])) {
      return code;
    }
  }
  return KR_ERROR_RUNTIME;
}

// Takes Python's pending exception.
KrError* CaptureException(State& state) {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  const KrErrorCode code = CodeOf(state, type);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  const PyRef exception = PyRef::Adopt(value);

  std::string message = "a Python exception";  // For a caller in C.
  try {
    message = TypeName(value);
    message += Concat(": ", TextOf(AdoptFromPython([&] { return PyObject_Str(value); }).get()));
  } catch (const PythonError&) {
    PyErr_Clear();
  }
  return api->error_new(code, message.c_str(), Hold(state, value).get());
}

// Of the call that this thread made from Python, if any.
LayoutWatch WatchRunningCall() {
  const RunningCall* call = RunningCall::Innermost();
  return call != nullptr ? LayoutWatch(call->op(), call->args()) : LayoutWatch(nullptr, {});
}

struct Errand {
  void (*body)(State&, void*);
  void* context;
};
thread_local const Errand* next_errand = nullptr;

void Enter(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  const Errand* errand = std::exchange(next_errand, nullptr);
  if (errand == nullptr) Fail(KR_ERROR_RUNTIME, "only the bridge itself calls this service");
  const GilScope gil;
  State* caller = CallersState();
  results[0] = kr_bool(caller != nullptr);
  const LayoutWatch watch = WatchRunningCall();
  try {
    if (caller != nullptr) errand->body(*caller, errand->context);
  } catch (const PythonError&) {
    Throw(CaptureException(*caller));
  }
  watch.CheckUnwritten();
}

struct Claim {
  static constexpr char kTypeName[] = "claim";
  GilScope gil;
};

void ClaimTarget(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (args[0].tag != KR_TENSOR && args[0].tag != KR_STORAGE) {
    Fail(KR_ERROR_TYPE, "only a tensor or a storage can be claimed");
  }
  // A thread that Python does not know answers for its own races. The claim has to end on this
  // thread, so Python itself gets none.
  const RunningCall* call = RunningCall::Innermost();
  if (PyGILState_GetThisThreadState() == nullptr || (call != nullptr && call->op() == kClaim.get()))
    return;
  Object claim = MakeObject<Claim>();
  RunInPython([&](State& state) { WaitUntilUnused(state, args[0]); });
  results[0] = kr_object(claim.Release());
}

void CallFunction(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  Unwrap<Holder>(args[0].as.object);
  bool called = false;
  RunInPython([&](State& state) {
    PyObject* held = HeldIn(state, args[0].as.object);
    called = held != nullptr;
    if (!called) return;
    const PyRef function = PyRef::Share(held);
    const PyRef arguments =
        NewTuple(args[1].count, [&](Py_ssize_t i) { return ToPython(state, args[1].as.items[i]); });
    const PyRef result =
        AdoptFromPython([&] { return PyObject_Call(function.get(), arguments.get(), nullptr); });
    Converter converter(state);
    const KrValue value = converter.Convert(result.get(), kAnyValue);
    converter.CheckHugeIntegers({});
    results[0] = Value::Copy(value).Release();
  });
  if (!called) {
    Fail(KR_ERROR_RUNTIME, "the Python function belongs to another interpreter, or is gone");
  }
}

// ---- Signals

// Only this thread can run Python's signal handlers. Python names it by running a pending call.
std::atomic<pthread_t> main_thread;

void NoteMainThread() { main_thread.store(pthread_self(), std::memory_order_relaxed); }

// Good to a few milliseconds, and several times as quick to read as the precise clock.
std::chrono::nanoseconds CoarseTime() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

// The interrupt hook: runs the handlers of pending signals, and stops the call if one raises.
KrError* RunSignalHandlers() {
  using namespace std::chrono_literals;
  LetForkPass();
  if (main_thread.load(std::memory_order_relaxed) != pthread_self()) return nullptr;
  static std::chrono::nanoseconds next_look;
  const std::chrono::nanoseconds start = CoarseTime();
  if (start < next_look || Py_IsInitialized() == 0) return nullptr;
  next_look = start + 20ms;
  bool has_run = false;
  KrError* error = Protect([&] {
    RunInPython([&](State& /*caller*/) {
      const LayoutWatch watch = WatchRunningCall();
      has_run = true;
      Checked(ParkIfEnded(PyErr_CheckSignals));
      watch.CheckAll();
    });
  });
  if (error == nullptr) {
    // Getting the GIL from a busy thread is slow, so that may take only a twentieth of the time.
    next_look += std::min<std::chrono::nanoseconds>(20 * (CoarseTime() - start), 500ms);
  } else if (error->payload != nullptr) {
    error->code = KR_ERROR_INTERRUPTED;
  } else if (!has_run) {
    api->error_free(std::exchange(error, nullptr));  // No handler ran, so the signal still waits.
  }
  return error;
}

void WatchSignals() {
  const auto note = [](void* /*unused*/) {
    NoteMainThread();
    return 0;
  };
  if (Py_AddPendingCall(note, nullptr) != 0) NoteMainThread();
  pthread_atfork(nullptr, nullptr, NoteMainThread);
  api->interrupt_set_hook(RunSignalHandlers);
}

void DefineServices() {
  const Registrar registrar;
  registrar.Service("python::enter() -> bool", kKernel<Enter>,
                    "The bridge's own way back into Python.");
  registrar.Service("host::claim(Any target) -> Object?", kKernel<ClaimTarget>,
                    "For the host: keeps Python's other threads from a tensor or a storage, until "
                    "the result is released.");
  registrar.Service("python::call(Object function, Any[] args) -> Any", kKernel<CallFunction>,
                    "Calls a Python function that the runtime holds, on this thread.");
}

}  // namespace

Object Hold(State& state, PyObject* object, HeldBy by) {
  return MakeObject<Holder>(state, object, by);
}

bool MayHoldCycles(const State& state) { return HeldObject::AnyHeldByObjects(state); }

PyObject* HeldIn(const State& state, KrObject* holder) {
  const Holder* found = TryUnwrap<Holder>(holder);
  return found != nullptr ? found->held->In(state) : nullptr;
}

void DropHeld(State& state, KrObject* holder) {
  if (HeldIn(state, holder) != nullptr) Unwrap<Holder>(holder).held->Drop();
}

bool RaisePayload(State& state, const KrError& error) {
  PyObject* exception = HeldIn(state, error.payload);
  if (exception == nullptr || !PyExceptionInstance_Check(exception)) return false;
  // Unlike PyErr_SetObject, this leaves its `__context__` alone.
  PyErr_Restore(Py_NewRef(PyExceptionInstance_Class(exception)), Py_NewRef(exception),
                PyException_GetTraceback(exception));
  return true;
}

void OpenInterpreter(State& state, PyObject* module) {
  state.interpreter = CurrentInterpreter();
  if (state.interpreter != 0 && Py_Version < kPython312) {
    PyErr_SetString(PyExc_ImportError,
                    "keyrail needs Python 3.12 to run in a subinterpreter: before that, a call "
                    "back into Python cannot tell which interpreter its thread was running");
    ThrowPythonError();
  }
  if (api->op_find("python::enter") == nullptr) {
    DefineServices();
    WatchSignals();
  }
  const PyRef closer = PyRef::Adopt(PyCapsule_New(&state, nullptr, CloseInterpreter));
  Checked(PyModule_AddObjectRef(module, "_closer", closer.get()));
  // If the module is imported afresh, the newest one serves.
  OpenStates().insert(OpenStates().begin(), &state);
  num_open_states = OpenStates().size();
}

bool RunInPython(void (*body)(State&, void*), void* context) {
  if (num_open_states == 0) return false;
  CheckStack();
  // The outer call's hook would let go of the GIL in the middle of the callback, or a second time.
  // A call that has no hook suspends it.
  const KrOp* enter = kEnter.get();
  const Errand errand = {body, context};
  next_errand = &errand;
  KrValue entered;
  KrError* error = api->call_yielding(enter, nullptr, 0, &entered, nullptr, nullptr);
  next_errand = nullptr;
  Check(error);
  return entered.as.i != 0;
}

}  // namespace keyrail::python
