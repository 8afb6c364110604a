#include "plugins/autograd/decomposed.h"

#include "libs/op_cache/op_cache.h"
#include "libs/overrides/overrides.h"
#include "plugins/autograd/rule.h"
#include "plugins/autograd/tensors.h"

namespace keyrail::autograd {
namespace {

bool AsksForParts(const KrOp* op) {
  Value asks;
  Check(api->attribute_get(op, "recorded_in_parts", asks.Out()));
  return Identical(*asks, kr_bool(true));
}

// The rule promises a new tensor with its own strides.
Tensor AsPlanned(Tensor made, const KrTensor* planned, std::span<const KrValue> args) {
  bool fits = made->layout.offset == 0;
  ForEachTensor(args, [&](const KrTensor* x) { fits = fits && x->storage != made->storage; });
  for (int i = 0; i < RankOf(planned); ++i) {
    fits = fits && (Known(StridesOf(made.get())[i] == StridesOf(planned)[i]) ||
                    Known(ShapeOf(planned)[i] == 1));
  }
  return fits ? made : "restride"_op(made, SizeList(StridesOf(planned)));
}

}  // namespace

bool IsRecordedInParts(const KrOp* op) { return CachedFor<AsksForParts>(op); }

bool RecordParts(const KrCall& call, const KrValue* args, KrValue* results) {
  if (!IsRecordedInParts(call.op) || RuleFor(call.op, args).kind != Rule::kDecomposition) {
    return false;
  }
  Results planned(call.num_results);
  Check(api->infer(call.op, args, nullptr, planned.data()));
  const KrTensor* first = TensorOf(planned[0]);
  if (first == nullptr || HasKernel(call.op, KR_ROLE_DEVICE, first->device->type)) return false;
  const RecordingScope on(true);
  Results made(call.num_results);
  Check(api->decompose(call.op, args, made.data()));
  for (int i = 0; i < call.num_results; ++i) {
    const KrTensor* plan = TensorOf(planned[i]);
    Value result = made.Take(i);
    if (plan != nullptr) result = AsPlanned(result.TakeTensor(), plan, ArgsOf(call, args));
    results[i] = result.Release();
  }
  return true;
}

}  // namespace keyrail::autograd
