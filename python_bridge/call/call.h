// Calling operators from Python.
#pragma once

#include "python_bridge/call/arguments.h"
#include "python_bridge/call/running_call.h"

namespace keyrail::python {

// The operators that the bridge itself calls from more than one file.

// None, the one result, or a tuple. It releases them.
PyRef ResultsToPython(State& state, KrValue* results, int count);

// Lets go of the GIL if the call turns out to be long.
[[gnu::always_inline]] inline PyRef Dispatch(State& state, const KrOp* op, const KrValue* args,
                                             int num_args) {
  KrValue results[KR_MAX_RESULTS];
  RunningCall call(state, op, args, num_args);
  KrError* error = api->call_yielding(op, args, num_args, results, RunningCall::LetGoOfGil, &call);
  call.End(state);
  Check(error);
  const int count = op->schema->num_results;
  if (count == 1 && results[0].tag == KR_TENSOR) [[likely]] {
    return Wrap(state, Tensor::Adopt(results[0].as.tensor));
  }
  return ResultsToPython(state, results, count);
}

// With C++ values as arguments.
template <typename... Args>
[[gnu::always_inline]] inline PyRef Call(State& state, const Op& op, const Args&... args) {
  const KrValue values[] = {Borrow(args)...};
  return Dispatch(state, op.get(), values, sizeof...(args));
}

// With arguments as Python passed them, after `self` unless that is null. `out=` picks the
// operator's out form.
PyRef CallAsWritten(State& state, const KrOp* op, PyObject* self, const CallArguments& call,
                    Positions positions);

// The same, with a short cut for the usual call: no keywords, and only tensors, plain numbers and
// one list of integers.
[[gnu::always_inline]] inline PyRef CallQuickly(State& state, const KrOp* op, PyObject* self,
                                                const CallArguments& call, Positions positions) {
  QuickArguments args;
  if (call.keywords == nullptr && op->schema != nullptr &&
      args.Convert(state, *op->schema, self, call, positions)) [[likely]] {
    return Dispatch(state, op, args.values(), op->schema->num_args);
  }
  return CallAsWritten(state, op, self, call, positions);
}

inline PyRef CallInOrder(State& state, const KrOp* op, std::span<PyObject* const> objects) {
  return CallAsWritten(state, op, nullptr, {objects.data(), std::ssize(objects), nullptr},
                       Positions::kAll);
}

const KrSchema& SchemaOf(const KrOp* op);  // Fails if the operator is not defined.

}  // namespace keyrail::python
