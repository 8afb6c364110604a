#include "python_bridge/callback/library.h"

#include <algorithm>
#include <cctype>
#include <memory>
#include <vector>

#include "keyrail/sdk/plugin.h"
#include "python_bridge/call/call.h"
#include "python_bridge/call/layout_watch.h"
#include "python_bridge/call/operators.h"
#include "python_bridge/callback/kernels.h"
#include "python_bridge/callback/shape_rules.h"

namespace keyrail::python {
namespace {

// ---- Kernels

struct PythonKernel {
  Object function;
  KrRole role;
  const KrKey* key;  // For a mode's kernel.
};

// A mode's kernel stands in for the operator, so what it calls goes through that mode again, which
// keeps the mode's state right. If it calls the operator itself, the mode's own handler takes that.
class ModeKernelScope {
 public:
  ModeKernelScope(const PythonKernel& kernel, KrObject* instance)
      : kernel_(kernel), instance_(instance) {
    if (instance != nullptr) {
      Check(api->mode_push(kernel.key, instance));
    } else {
      lifted_ = api->keys_exclude(0, kernel.key->mask) & kernel.key->mask;
    }
    outer_ = std::exchange(innermost, this);
  }
  ModeKernelScope(const ModeKernelScope&) = delete;
  ModeKernelScope& operator=(const ModeKernelScope&) = delete;
  ~ModeKernelScope() {
    innermost = outer_;
    if (instance_ != nullptr) api->error_free(api->mode_pop(kernel_.key, instance_));
    api->keys_exclude(lifted_, 0);
  }

  static bool IsInside(const PythonKernel& kernel, const KrObject* instance) {
    for (const ModeKernelScope* scope = innermost; scope != nullptr; scope = scope->outer_) {
      if (&scope->kernel_ == &kernel && scope->instance_ == instance) return true;
    }
    return false;
  }

 private:
  static inline thread_local const ModeKernelScope* innermost = nullptr;

  const PythonKernel& kernel_;
  KrObject* const instance_;
  uint64_t lifted_ = 0;
  const ModeKernelScope* outer_ = nullptr;
};

// A kernel runs below every key. If autograd is watching for captured weights, its key comes back.
class CapturesScope {
 public:
  CapturesScope() {
    const KrKey* key = keys::kAutogradCaptures.get();
    if (api->mode_top(key) != nullptr) lifted_ = api->keys_exclude(0, key->mask) & key->mask;
  }
  CapturesScope(const CapturesScope&) = delete;
  CapturesScope& operator=(const CapturesScope&) = delete;
  ~CapturesScope() { api->keys_exclude(lifted_, 0); }

 private:
  uint64_t lifted_ = 0;
};

// The host sees to this only if there is a rule: new results are on the device, and alias nothing.
void HoldToSchema(const KrCall& call, const KrValue* args, KrValue* results) {
  const auto is_shared = [&](const KrTensor* made) {
    bool shared = false;
    ForEachTensor(ArgsOf(call, args),
                  [&](const KrTensor* arg) { shared |= arg->storage == made->storage; });
    return shared;
  };
  for (int i = 0; i < call.num_results; ++i) {
    if (call.op->schema->results[i].alias >= 0) continue;
    const Value given = Value::Adopt(std::exchange(results[i], kr_none()));
    results[i] = MapTensors(*given, [&](KrTensor* made) {
                   CheckDevice(made, call.device);
                   return is_shared(made) ? "copy"_op(made) : Tensor::Share(made);
                 }).Release();
  }
}

bool RunInRole(State& state, const PythonKernel& kernel, PyObject* function, KrCall& call,
               const KrValue* args, KrValue* results) {
  if (kernel.role == KR_ROLE_RULE) return CallShapeRule(state, function, call, args, results);
  if (kernel.role == KR_ROLE_MODE) {
    if (ModeKernelScope::IsInside(kernel, call.instance)) return false;
    const ModeKernelScope scope(kernel, call.instance);
    if (!CallKernel(state, function, call, args, results)) return false;
    CheckAgainstRule(call, args, results, Devices::kAsInRule);
    return true;
  }
  const CapturesScope captures;
  if (!CallKernel(state, function, call, args, results)) return false;
  if (kernel.role == KR_ROLE_DEVICE) HoldToSchema(call, args, results);
  return true;
}

KrError* RunKernel(KrCall* call, const KrValue* args, KrValue* results) {
  const auto& kernel = *static_cast<const PythonKernel*>(call->data);
  const char* refusal = "its Python kernel belongs to another interpreter";
  KrError* error = Protect([&] {
    RunInPython([&](State& state) {
      PyObject* held = HeldIn(state, kernel.function.get());
      if (held == nullptr) return;
      const LayoutWatch watch(call->op, ArgsOf(*call, args));
      const bool ran = RunInRole(state, kernel, PyRef::Share(held).get(), *call, args, results);
      // After a rule or a refusal, another kernel gets the arguments that the rule has seen.
      ran&& kernel.role != KR_ROLE_RULE ? watch.CheckUnwritten() : watch.CheckAll();
      refusal = ran ? nullptr : "its Python kernel returned NotImplemented";
    });
  });
  if (error != nullptr || refusal == nullptr) return error;
  return api->error_new(KR_ERROR_DECLINED, refusal, nullptr);
}

// A mode that another interpreter entered on this thread is passed over.
void RunMode(KrCall& call, const KrValue* args, KrValue* results) {
  bool handled = false;
  RunInPython([&](State& state) {
    PyObject* held = HeldIn(state, call.instance);
    if (held == nullptr) return;
    const PyRef mode = PyRef::Share(held);
    handled = CallDispatcher(state, mode.get(), state.dispatch_name, call, args, results);
  });
  if (!handled) Continue(call, args, results);
}

// ---- Definitions

// Calls that are running read the schema, so a definition lasts for the process. It holds nothing
// of Python's, and every interpreter may make the same one.
struct OpDefinition {
  std::string schema;  // With no spaces.
  uint64_t tags;
  uint32_t derive;
  const KrOp* op;
  std::vector<const State*> made_by;
};

std::vector<OpDefinition>& Definitions() {
  static auto* const definitions = new std::vector<OpDefinition>();
  return *definitions;
}

const KrOp* ToOp(PyObject* object) {
  const KrValue* value = ValueInHandle(object);
  if (value == nullptr || value->tag != KR_OP) {
    Fail(KR_ERROR_TYPE, "expected an operator, not ", Quote(object));
  }
  return value->as.op;
}

uint64_t ToUnsigned(PyObject* object) {
  const uint64_t number = PyLong_AsUnsignedLongLong(object);
  if (PyErr_Occurred() != nullptr) ThrowPythonError();
  return number;
}

// A Python composite may capture a weight. Like the operator's definition, this lasts for the
// process.
void WatchForCaptures(const KrOp* op) {
  if (SchemaOf(op).plugin != nullptr || HasTag(op, KR_OP_SERVICE)) return;
  Value present;
  Check(api->attribute_get(op, "brings_key", present.Out()));
  if (present->tag != KR_NONE) return;
  const KrValue key = StringValue("autograd_captures");
  KrRegistration unused = 0;
  Check(api->attribute_set(nullptr, op->name, "brings_key", &key, &unused));
}

PyRef Remember(State& state, KrRegistration registration) {
  state.registrations.push_back(registration);
  return NewInt(static_cast<int64_t>(registration));
}

}  // namespace

void AddPythonModes(State& state) {
  state.dispatch_name = PyRef::Adopt(PyUnicode_InternFromString("dispatch")).Release();
  if (GetKey("python_modes")->mask != 0) return;
  Registrar().Mode("python_modes", "python_subclasses decompose functional proxy estimate fake",
                   "fake_twins autocast autograd", kKernel<RunMode>);
}

PyRef DefineOp(State& state, PyObject* schema, PyObject* doc, PyObject* tags, PyObject* derive) {
  OpDefinition wanted = {ToName(schema), 0, static_cast<uint32_t>(ToUnsigned(derive)), nullptr, {}};
  std::erase_if(wanted.schema, [](unsigned char c) { return std::isspace(c) != 0; });
  const PyRef names = PyRef::Adopt(PySequence_Tuple(tags));
  for (Py_ssize_t i = 0; i < Py_SIZE(names.get()); ++i) {
    wanted.tags |= TagNamed(ToName(PyTuple_GetItem(names.get(), i)));
  }
  auto found = std::ranges::find_if(Definitions(), [&](const OpDefinition& other) {
    return other.schema == wanted.schema && other.tags == wanted.tags &&
           other.derive == wanted.derive && std::ranges::count(other.made_by, &state) == 0;
  });
  if (found == Definitions().end()) {
    Registrar().Define(ToName(schema), ToName(doc), wanted.tags, wanted.derive);
    wanted.op = api->op_find(Registrar::NameIn(wanted.schema).c_str());
    found = Definitions().insert(found, std::move(wanted));
  }
  found->made_by.push_back(&state);
  return ToPython(state, kr_op(found->op));
}

PyRef DescribeOp(State& state, PyObject* op) {
  const KrSchema& schema = SchemaOf(ToOp(op));
  const PyRef origin = schema.origin != nullptr ? ToPython(state, kr_op(schema.origin)) : None();
  const PyRef written = NewTuple(schema.num_results, [&](Py_ssize_t i) {
    return IsWritten(schema.results[i]) ? NewString(schema.args[schema.results[i].alias].name)
                                        : None();
  });
  return PyRef::Adopt(Py_BuildValue("OiO", origin.get(), NumPositional(schema), written.get()));
}

PyRef RegisterKernel(State& state, PyObject* op, PyObject* role, PyObject* target,
                     PyObject* function) {
  KrKernelDef def = {.op = ToOp(op)->name,
                     .target = target != Py_None ? ToName(target) : nullptr,
                     .role = RoleNamed(ToName(role)),
                     .flags = KR_KERNEL_MAKES_RESULTS | KR_KERNEL_RAW_OPERANDS,
                     .num_args = KR_ALL_ARGS,
                     .kernel = RunKernel,
                     .destroy = [](void* data) { delete static_cast<PythonKernel*>(data); }};
  // Python knows every dtype, so only a device that lacks some can keep them from its kernel.
  const bool is_for_device = def.role == KR_ROLE_DEVICE && def.target != nullptr;
  const KrDeviceDef* device = is_for_device ? api->device_def(def.target) : nullptr;
  if (device != nullptr && device->dtypes == kArithmeticDTypes) def.dtypes = kEveryDType;
  const KrKey* key = def.role == KR_ROLE_MODE ? GetKey(ToName(target)) : nullptr;
  if (def.role == KR_ROLE_DECOMPOSITION) WatchForCaptures(ToOp(op));
  def.data = new PythonKernel{Hold(state, function, HeldBy::kRegistry), def.role, key};
  return Remember(state, Registrar().Register(def));
}

PyRef RegisterAttribute(State& state, PyObject* op, PyObject* name, PyObject* value) {
  Converter converter(state);
  const KrValue converted = converter.Convert(value, kAnyValue);
  KrRegistration registration = 0;
  Check(api->attribute_set(nullptr, ToOp(op)->name, ToName(name), &converted, &registration));
  return Remember(state, registration);
}

void Unregister(State& state, PyObject* registration) {
  const KrRegistration number = ToUnsigned(registration);
  if (std::erase(state.registrations, number) == 0) return;
  state.releases.DrainAfter([&] { api->unregister(number); });
}

}  // namespace keyrail::python
