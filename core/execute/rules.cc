#include "core/execute/rules.h"

#include <bit>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/dispatch/dispatch.h"
#include "core/tensor/overlap.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {

void ThrowFrom(const Kernel& kernel, KrError* error) {
  BlamePlugin(error, kernel.plugin);
  Throw(error);
}

void PassOnOrThrow(const Kernel& kernel, KrError* error, HostCall& call, const KrValue* args,
                   KrValue* results) {
  if (error->code != KR_ERROR_DECLINED || kernel.role == KR_ROLE_DEVICE) ThrowFrom(kernel, error);
  const Kernel* covered = CoveredKernel(call.op, kernel);
  if (covered == nullptr && kernel.role != KR_ROLE_MODE) {
    error->code = KR_ERROR_NOT_IMPLEMENTED;
    ThrowFrom(kernel, error);
  }
  FreeError(error);
  if (covered != nullptr) return RunKernel(*covered, call, args, results);
  Check(Call(call.op, args, call.num_args, results));
}

namespace {

// `dtypes` are the KR_DTYPE_BITs that the kernel is not to be handed.
[[noreturn]] void RefuseDTypes(const Kernel& kernel, uint64_t dtypes) {
  const char* name = DTypeName(std::countr_zero(dtypes));
  if (kernel.role == KR_ROLE_MODE) {
    Fail(KR_ERROR_TYPE, "the mode '", kernel.target_name, "' was compiled before the dtype ", name,
         " existed; rebuild its plugin, or make this call outside the mode");
  }
  Fail(KR_ERROR_TYPE, "the dtype ", name, " is not supported",
       kernel.is_older ? ", since the operator was compiled before that dtype existed" : "",
       "; convert it first, as in x.astype(float32)");
}

void SkipKernel(const Kernel& kernel, uint64_t dtypes, HostCall& call, const KrValue* args,
                KrValue* results) {
  const Kernel* covered = kernel.role != KR_ROLE_DEVICE ? CoveredKernel(call.op, kernel) : nullptr;
  if (covered != nullptr) return RunKernel(*covered, call, args, results);
  // A mode that misses a call unawares may go on to a wrong answer, as a recording would.
  if (kernel.role != KR_ROLE_MODE || kernel.is_older) RefuseDTypes(kernel, dtypes);
  Check(Call(call.op, args, call.num_args, results));
}

// Has the results of its own calls checked: they may have a dtype that no argument has.
KrError* RunOlderKernel(const Kernel& kernel, HostCall& call, const KrValue* args,
                        KrValue* results) {
  ThreadState& thread = ThisThread();
  const Kernel* outer = std::exchange(thread.older_caller, &kernel);
  const int outer_depth = std::exchange(thread.older_caller_depth, thread.call_depth + 1);
  const absl::Cleanup restore = [&] {
    thread.older_caller = outer;
    thread.older_caller_depth = outer_depth;
  };
  return kernel.kernel(&call, args, results);
}

// The order of the writes would decide the result. Tensors that merely interleave pass.
[[gnu::noinline]] void CheckWrittenOnce(const Schema& schema, const KrValue* args) {
  std::vector<const KrTensor*> written;
  for (uint32_t rest = schema.mutated_args; rest != 0; rest &= rest - 1) {
    const int index = std::countr_zero(rest);
    ForEachTensor(args[index], [&](const KrTensor* tensor) {
      for (const KrTensor* other : written) {
        if (ShareBytes(tensor, other)) {
          Fail(KR_ERROR_VALUE, "'", schema.args[index].name,
               "' overlaps another tensor that is written");
        }
      }
      written.push_back(tensor);
    });
  }
}

}  // namespace

void RunKernelWarily(const Kernel& kernel, HostCall& call, const KrValue* args, KrValue* results) {
  const uint64_t dtypes = IsLater(call.dtypes) ? LaterDTypesIn(ArgsOf(call, args)) : 0;
  if (const uint64_t withheld = dtypes & kernel.withheld_dtypes) {
    return SkipKernel(kernel, withheld, call, args, results);
  }
  call.data = kernel.data;
  KrError* error = kernel.is_older ? RunOlderKernel(kernel, call, args, results)
                                   : kernel.kernel(&call, args, results);
  if (error != nullptr) PassOnOrThrow(kernel, error, call, args, results);
}

void CheckResultsFor(const Kernel& caller, std::span<const KrValue> results) {
  const uint64_t withheld = LaterDTypesIn(results) & caller.withheld_dtypes;
  if (withheld != 0) RefuseDTypes(caller, withheld);
}

void CheckWritable(const Schema& schema, const KrValue* args) {
  if ((schema.tags & KR_OP_IN_PLACE_VIEW) != 0 || schema.mutated_args == 0) return;
  if (!std::has_single_bit(schema.mutated_args) ||
      args[std::countr_zero(schema.mutated_args)].tag == KR_LIST) {
    CheckWrittenOnce(schema, args);
  }
  ForEachWrittenTensor(schema, args, [](const KrTensor* tensor) {
    if ((tensor->flags & KR_TENSOR_READ_ONLY) != 0) {
      Fail(KR_ERROR_VALUE, "cannot write to a read-only tensor of shape ", ShapeOf(tensor));
    }
    if (OverlapsItself(tensor)) {
      Fail(KR_ERROR_VALUE, "cannot write to a view that overlaps itself: shape ", ShapeOf(tensor),
           ", strides ", StridesOf(tensor));
    }
  });
}

void FailWithoutRule() { Fail(KR_ERROR_NOT_IMPLEMENTED, "the operator has no shape rule"); }

KrDType CheckRuleResults(const Schema& schema, const KrValue* results) {
  KrDType dtypes = 0;
  for (int i = 0; i < schema.num_results; ++i) {
    const KrParam& param = schema.results[i];
    if (param.type == KR_TYPE_TENSOR && ((param.tags >> (results[i].tag & 31)) & 1) == 0) {
      Fail(KR_ERROR_TYPE, "the shape rule gave no ", PrintType(param.type, param.flags),
           " for result ", i);
    }
    ForEachTensor(results[i], [&](const KrTensor* tensor) { dtypes |= DTypeOf(tensor); });
  }
  return dtypes;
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
