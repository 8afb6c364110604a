#include "python_bridge/callback/kernels.h"

#include "keyrail/sdk/format.h"
#include "python_bridge/call/arguments.h"
#include "python_bridge/call/layout_watch.h"
#include "python_bridge/call/running_call.h"

namespace keyrail::python {
namespace {

PyRef PositionalArguments(State& state, const KrSchema& schema, const KrValue* args) {
  return NewTuple(NumPositional(schema), [&](Py_ssize_t i) { return ToPython(state, args[i]); });
}

PyRef KeywordArguments(State& state, const KrSchema& schema, const KrValue* args) {
  PyRef keywords = PyRef::Adopt(PyDict_New());
  for (int i = NumPositional(schema); i < schema.num_args; ++i) {
    Checked(
        PyDict_SetItemString(keywords.get(), schema.args[i].name, ToPython(state, args[i]).get()));
  }
  return keywords;
}

// An argument may be a list or a NumPy array in place of a tensor. As a result, that is a mistake.
bool HoldsTensors(const State& state, PyObject* object, const KrParam& param) {
  if (object == Py_None) return (param.flags & KR_PARAM_OPTIONAL) != 0;
  if ((param.flags & KR_PARAM_LIST) == 0) return IsTensor(state, object);
  if (!IsListOrTuple(object)) return false;
  for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i) {
    if (!IsTensor(state, ItemAt(object, i))) return false;
  }
  return true;
}

Value ConvertResult(State& state, PyObject* object, KrParam param, int index) {
  if (param.type == KR_TYPE_TENSOR) {
    if (!HoldsTensors(state, object, param)) {
      Fail(KR_ERROR_TYPE, "the Python kernel gave ", Quote(object), " for result ", index,
           ", which must be ",
           (param.flags & KR_PARAM_LIST) != 0 ? "a list of tensors" : "a tensor");
    }
    if (IsTensor(state, object)) return Tensor::Share(TensorIn(object));
  }
  const std::string name = Concat("result ", index);
  param.name = name.c_str();
  Converter converter(state);
  const KrValue value = converter.Convert(object, param);
  converter.CheckHugeIntegers({});
  return Value::Copy(value);
}

bool TakeResults(State& state, PyRef returned, const KrCall& call, const KrValue* args,
                 KrValue* results, Required required) {
  if (returned.get() == Py_NotImplemented) return false;
  const int count = call.num_results;
  if (count > 1 && PyList_Check(returned.get())) {
    returned = PyRef::Adopt(PyList_AsTuple(returned.get()));
  }
  PyObject* object = returned.get();
  if (count == 0 && object != Py_None) {
    Fail(KR_ERROR_TYPE, "the Python kernel gave ", Quote(object),
         ", but the operator has no result, so it must return None");
  }
  if (count > 1 && (!PyTuple_Check(object) || Py_SIZE(object) != count)) {
    Fail(KR_ERROR_TYPE, "the Python kernel must give a tuple of ", count, " results, not ",
         PyTuple_Check(object) ? Concat(Py_SIZE(object)) : Quote(object));
  }
  for (int i = 0; i < count; ++i) {
    const KrParam& param = call.op->schema->results[i];
    PyObject* item = count > 1 ? PyTuple_GetItem(object, i) : object;
    if (item == Py_None && required == Required::kTensors && param.type != KR_TYPE_TENSOR) continue;
    Value result = ConvertResult(state, item, param, i);
    results[i] = (IsWritten(param) ? Value::Copy(args[param.alias]) : std::move(result)).Release();
  }
  return true;
}

void CheckLike(const KrValue& made, const KrValue& planned, Devices devices, bool read_by_host) {
  const auto reject = [&] {
    Fail(KR_ERROR_VALUE, "the Python kernel gave ", FormatValue(made),
         " where the shape rule says ", FormatValue(planned));
  };
  if (made.tag != planned.tag || ItemsOf(made).size() != ItemsOf(planned).size()) reject();
  for (size_t i = 0; i < ItemsOf(made).size(); ++i) {
    CheckLike(made.as.items[i], planned.as.items[i], devices, read_by_host);
  }
  const KrTensor* tensor = TensorOf(made);
  if (tensor == nullptr) return;
  const Condition same = Equal(ShapeOf(tensor), ShapeOf(planned.as.tensor));
  if (!Known(same) && !Require(same)) reject();
  if (read_by_host && DTypeOf(tensor) != DTypeOf(planned.as.tensor)) reject();
  if (devices == Devices::kAsInRule && !read_by_host) {
    CheckDevice(tensor, planned.as.tensor->device);
  }
}

// The caller is about to walk over its memory.
void CheckReadable(const KrTensor* tensor) {
  if (!HasData(tensor) || !IsHost(tensor->device) || !IsContiguous(tensor)) {
    Fail(KR_ERROR_VALUE, "the Python kernel gave ", FormatValue(Borrow(tensor)),
         ", but a read must give a real, row-major tensor on the host");
  }
}

}  // namespace

int NumPositional(const KrSchema& schema) {
  int count = schema.num_args;
  while (count > 0 && (schema.args[count - 1].flags & KR_PARAM_KEYWORD) != 0) --count;
  return count;
}

bool CallKernel(State& state, PyObject* function, const KrCall& call, const KrValue* args,
                KrValue* results, Required required) {
  const KrSchema& schema = *call.op->schema;
  const PyRef positional = PositionalArguments(state, schema, args);
  const PyRef keywords =
      NumPositional(schema) < schema.num_args ? KeywordArguments(state, schema, args) : PyRef();
  PyRef returned =
      AdoptFromPython([&] { return PyObject_Call(function, positional.get(), keywords.get()); });
  return TakeResults(state, std::move(returned), call, args, results, required);
}

bool CallDispatcher(State& state, PyObject* self, PyObject* method_name, const KrCall& call,
                    const KrValue* args, KrValue* results) {
  // RunInPython watches those of the call that Python made.
  const RunningCall* running = RunningCall::Innermost();
  const bool is_watched = running != nullptr && running->args().data() == args;
  const LayoutWatch watch(call.op, ArgsOf(call, args).first(is_watched ? 0 : call.num_args));
  const PyRef op = ToPython(state, kr_op(call.op));
  const PyRef positional = PositionalArguments(state, *call.op->schema, args);
  const PyRef keywords = KeywordArguments(state, *call.op->schema, args);
  PyRef returned = AdoptFromPython([&] {
    return PyObject_CallMethodObjArgs(self, method_name, op.get(), positional.get(), keywords.get(),
                                      nullptr);
  });
  watch.CheckUnwritten();
  if (!TakeResults(state, std::move(returned), call, args, results, Required::kAll)) return false;
  CheckAgainstRule(call, args, results, Devices::kAny);
  return true;
}

bool TryRule(const KrCall& call, const KrValue* args, Results& planned) {
  KrError* error = api->infer(call.op, args, nullptr, planned.data());
  if (error == nullptr) return true;
  const KrErrorCode code = error->code;
  if (code == KR_ERROR_MEMORY || code == KR_ERROR_RECURSION || code == KR_ERROR_INTERRUPTED) {
    Throw(error);
  }
  api->error_free(error);
  return false;
}

void CheckAgainstRule(const KrCall& call, const KrValue* args, const KrValue* results,
                      Devices devices) {
  const KrSchema& schema = *call.op->schema;
  const auto is_checked = [&](int i) {
    return schema.results[i].type == KR_TYPE_TENSOR && !IsWritten(schema.results[i]);
  };
  const bool read_by_host = HasTag(call.op, KR_OP_READS_DATA);
  if (read_by_host) ForEachTensor(std::span(results, call.num_results), CheckReadable);
  bool any = false;
  for (int i = 0; i < call.num_results; ++i) any |= is_checked(i);
  if (!any || HasTag(call.op, KR_OP_DYNAMIC_SHAPE)) return;

  Results planned(call.num_results);
  if (!TryRule(call, args, planned)) return;
  for (int i = 0; i < call.num_results; ++i) {
    if (is_checked(i)) CheckLike(results[i], planned[i], devices, read_by_host);
  }
}

void CheckDevice(const KrTensor* result, const KrDevice* expected) {
  if (result->device != expected) {
    Fail(KR_ERROR_VALUE, "the Python kernel gave a tensor on ", result->device->label,
         " for a call on ", expected->label);
  }
}

}  // namespace keyrail::python
