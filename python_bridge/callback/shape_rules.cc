#include "python_bridge/callback/shape_rules.h"

#include <algorithm>

#include "libs/contracts/fake.h"
#include "python_bridge/call/arguments.h"
#include "python_bridge/callback/kernels.h"

namespace keyrail::python {
namespace {

bool HasSymbols(const KrValue& value) {
  if (value.tag == KR_TENSOR) return (value.as.tensor->flags & KR_TENSOR_SYMBOLIC) != 0;
  return IsSymbolic(value) || std::ranges::any_of(ItemsOf(value), HasSymbols);
}

// While a rule runs, a fake mode of its own is the only mode, so that whatever it calls computes
// nothing, and no trace sees it.
class RunningRule {
 public:
  RunningRule(KrCall& call, const KrValue* args)
      : call_(call),
        symbolic_(std::ranges::any_of(ArgsOf(call, args), HasSymbols)),
        outer_(std::exchange(current, this)) {}
  RunningRule(const RunningRule&) = delete;
  RunningRule& operator=(const RunningRule&) = delete;
  ~RunningRule() { current = outer_; }

  static inline thread_local RunningRule* current = nullptr;

  // A fake that the rule may do anything to.
  static Tensor StandIn(const KrTensor* tensor) {
    Storage storage;
    Check(api->storage_twin(tensor->storage, storage.Out()));
    Tensor fake;
    Check(api->tensor_view(storage.get(), &tensor->layout, tensor->flags & KR_TENSOR_READ_ONLY,
                           fake.Out()));
    fake->keys = keys::kFakeTwins.mask() | keys::kFake.mask();
    return fake;
  }

  Size Unknown(Size min, Size max) {
    KrSize size = 0;
    Check(api->unknown_size(&call_, min.raw(), max.raw(), &size));
    symbolic_ |= kr_size_is_symbolic(size) != 0;
    return size;
  }

  void CheckKnown(const KrValue& result) const {
    if (!symbolic_ && HasSymbols(result)) {
      Fail(KR_ERROR_DATA_DEPENDENT, "the shape rule gave a size that depends on data; tag the ",
           "operator 'dynamic_shape', and use kr.library.unknown_size");
    }
  }

 private:
  const Object mode_ = contracts::kNewFakeMode(false);
  const ExcludeScope no_other_modes_{~uint64_t{0}};
  const ModeScope twins_{keys::kFakeTwins.get(), mode_.get()};
  const ModeScope fake_{keys::kFake.get(), mode_.get()};
  KrCall& call_;
  bool symbolic_;
  RunningRule* const outer_;
};

// The view of an argument that corresponds to a view of its stand-in.
Tensor ViewOfOriginal(const KrTensor* view, const KrValue& stand_in, const KrValue& original,
                      const char* name) {
  if (stand_in.tag != KR_TENSOR || view->storage != stand_in.as.tensor->storage) {
    Fail(KR_ERROR_VALUE, "the shape rule must give a view of the tensor '", name, "'");
  }
  return NewView(original.as.tensor, view->layout, view->flags & KR_TENSOR_READ_ONLY);
}

}  // namespace

bool CallShapeRule(State& state, PyObject* function, KrCall& call, const KrValue* args,
                   KrValue* results) {
  const RunningRule rule(call, args);
  Arguments fakes;
  for (const KrValue& arg : ArgsOf(call, args)) {
    fakes.Append(MapTensors(arg, RunningRule::StandIn));
  }
  Results given(call.num_results);
  if (!CallKernel(state, function, call, fakes.data(), given.data(), Required::kTensors))
    return false;

  const KrSchema& schema = *call.op->schema;
  for (int i = 0; i < call.num_results; ++i) {
    const KrParam& param = schema.results[i];
    if (IsWritten(param)) {
      results[i] = Value::Copy(args[param.alias]).Release();
      continue;
    }
    rule.CheckKnown(given[i]);
    if (given[i].tag == KR_INT || given[i].tag == KR_SYM_INT) results[i] = given.Take(i).Release();
    if (param.type != KR_TYPE_TENSOR) continue;
    const auto plan = [&](const KrTensor* fake) -> Value {
      if (param.alias >= 0) {
        return ViewOfOriginal(fake, fakes[param.alias], args[param.alias],
                              schema.args[param.alias].name);
      }
      CheckDevice(fake, call.device);
      return Value::Adopt(NewResult(call, DTypeOf(fake), ShapeOf(fake)));
    };
    results[i] = MapTensors(given[i], plan).Release();
  }
  return true;
}

PyRef UnknownSize(State& state, PyObject* min, PyObject* max) {
  if (RunningRule::current == nullptr) Fail(KR_ERROR_RUNTIME, "only a shape rule can call it");
  Converter converter(state);
  const auto bound = [&](const char* name, PyObject* object) {
    return Size::Of(converter.Convert(object, {.name = name, .type = KR_TYPE_SYM_INT}));
  };
  const Size least = bound("min", min);
  const Size most = bound("max", max);
  if (!Require((least >= 0) & (least <= most))) {
    Fail(KR_ERROR_VALUE, "no size lies between ", least, " and ", most);
  }
  return ToPython(state, RunningRule::current->Unknown(least, most).AsValue());
}

}  // namespace keyrail::python
