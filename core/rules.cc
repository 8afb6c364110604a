#include "core/rules.h"

#include <bit>

#include "core/overlap.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::core {

void ThrowFrom(const Kernel& kernel, KrError* error) {
  BlamePlugin(error, kernel.plugin);
  Throw(error);
}

void CheckWritable(const Schema& schema, const KrValue* args) {
  if ((schema.tags & KR_OP_IN_PLACE_VIEW) != 0) return;
  for (uint32_t rest = schema.mutated_args; rest != 0; rest &= rest - 1) {
    const int index = std::countr_zero(rest);
    ForEachTensor(args[index], [&](const KrTensor* tensor) {
      if ((tensor->flags & KR_TENSOR_READ_ONLY) != 0) {
        Fail(KR_ERROR_VALUE, "cannot write to a read-only tensor of shape ", ShapeOf(tensor));
      }
      if (OverlapsItself(tensor)) {
        Fail(KR_ERROR_VALUE, "cannot write to a view that overlaps itself: shape ", ShapeOf(tensor),
             ", strides ", StridesOf(tensor));
      }
    });
  }
}

void FailWithoutRule() { Fail(KR_ERROR_NOT_IMPLEMENTED, "the operator has no shape rule"); }

void CheckRuleResults(const Schema& schema, const KrValue* results) {
  for (int i = 0; i < schema.num_results; ++i) {
    const KrParam& param = schema.results[i];
    if (param.type == KR_TYPE_TENSOR && ((param.tags >> (results[i].tag & 31)) & 1) == 0) {
      Fail(KR_ERROR_TYPE, "the shape rule gave no ", PrintType(param.type, param.flags),
           " for result ", i);
    }
  }
}

KrSize UnknownSize(const KrCall& call, KrSize min, KrSize max) {
  const auto& [inferring, source] = static_cast<const HostCall&>(call).symbols;
  if ((call.op->schema->tags & KR_OP_DYNAMIC_SHAPE) == 0) {
    Fail(KR_ERROR_PLUGIN, "its rule left a size unknown, but it lacks the tag KR_OP_DYNAMIC_SHAPE");
  }
  if (!inferring || min == max) return min;
  if (source == nullptr) Fail(KR_ERROR_DATA_DEPENDENT, "the size of the result depends on data");
  KrSize size = 0;
  Check(source->table->fresh(source->owner, min, max, &size));
  return size;
}

}  // namespace keyrail::core
