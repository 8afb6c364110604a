#include "core/execute/launch.h"

#include <bit>
#include <vector>

#include "core/device/device.h"
#include "core/dispatch/arguments.h"
#include "core/execute/rules.h"
#include "core/execute/staging.h"
#include "core/tensor/tensor.h"
#include "keyrail/sdk/element.h"

namespace keyrail::core {
namespace {

bool IsPromoted(const KrCall& call, int index) { return ((call.promoted_args >> index) & 1) != 0; }

std::span<const KrValue> ResultsOf(const KrCall& call, const KrValue* results) {
  return {results, static_cast<size_t>(call.num_results)};
}

void YieldIfLong(const KrCall& call, const KrValue* args, const KrValue* results) {
  uint64_t elements = 0;
  const auto count = [&](const KrTensor* tensor) { elements += tensor->numel; };
  ForEachTensor(ArgsOf(call, args), count);
  ForEachTensor(ResultsOf(call, results), count);
  if (elements >= kLongKernelElements) Yield();
}

[[gnu::always_inline]] inline bool Invoke(const Kernel& kernel, const DispatchTable& table,
                                          HostCall& call, const KrValue* args, KrValue* results,
                                          Refusal& refusal) {
  if (current_thread->yield != nullptr) YieldIfLong(call, args, results);
  call.data = kernel.data;
  KrError* error = nullptr;
  if (kernel.Has(KR_KERNEL_MAKES_RESULTS) || (table.rule == nullptr && call.num_results > 0)) {
    error = Protect([&] { RunAndConform(kernel, table, call, args, results); });
  } else {
    error = kernel.kernel(&call, args, results);
  }
  if (error == nullptr) [[likely]] {
    return true;
  }
  if (error->code != KR_ERROR_DECLINED) ThrowFrom(kernel, error);
  refusal.declined.reset(error);
  return false;
}

// A uint64 index that wrapped would count from the end. This waits for the device.
void CheckIndicesFitInt64(KrTensor* indices) {
  if (indices->numel == 0 || HostDevice() == nullptr) return;
  const Tensor dense = RowMajorCopy(indices);
  const Tensor on_host = MakeTensor(HostDevice(), dense->layout);
  CopyBytes(on_host->storage, 0, dense->storage, 0, dense->numel * dense->itemsize);
  for (const uint64_t index : std::span(DataOf<uint64_t>(on_host.get()), on_host->numel)) {
    if (index > INT64_MAX) Fail(KR_ERROR_INDEX, "index ", index, " is out of range");
  }
}

// Gives a kernel its arguments and results in the form that it asked for.
class Adapter {
 public:
  Adapter(const Kernel& kernel, const Schema& schema, const KrCall& call, const KrValue* args,
          KrValue* results)
      : kernel_(kernel),
        schema_(schema),
        call_(call),
        args_(ArgsOf(call, args)),
        results_(ResultsOf(call, results)) {
    const bool broadcast =
        !kernel.Has(KR_KERNEL_RAW_OPERANDS) && (schema.tags & KR_OP_POINTWISE) != 0;
    if (broadcast && call.num_results > 0) broadcast_to_ = TensorOf(results[0]);
    for (int i = 0; i < call.num_args; ++i) AdaptArgument(i);
    if (!kernel.Has(KR_KERNEL_CONTIGUOUS) || kernel.Has(KR_KERNEL_MAKES_RESULTS)) return;
    for (int i = 0; i < call.num_results; ++i) {
      if (schema.results[i].alias >= 0) continue;
      results_.ReplaceTensors(i, [&](KrTensor* result) -> Tensor {
        if (IsContiguous(result)) return nullptr;
        return Substitute(result,
                          MakeTensor(call.device, MakeLayout(DTypeOf(result), ShapeOf(result))));
      });
    }
  }

  const KrValue* args() const { return args_.data(); }
  KrValue* results() const { return const_cast<KrValue*>(results_.data()); }

  void Finish(KrValue* results) const {
    for (const auto& [original, substitute] : substitutes_) CopyInto(original, Borrow(substitute));
    for (int i = 0; i < call_.num_results && results != results_.data(); ++i) {
      if (results[i].tag == KR_NONE) results[i] = Value::Copy(results_.data()[i]).Release();
    }
  }

 private:
  void AdaptArgument(int index) {
    const KrTensor* given = TensorOf(args_.data()[index]);
    if (given != nullptr && given->device != call_.device && IsHostScalar(schema_, index, given)) {
      args_.Replace(index, LoadElement(DTypeOf(given), kr_tensor_data(given)));
    }
    const bool convert = IsPromoted(call_, index) && !kernel_.Has(KR_KERNEL_RAW_OPERANDS);
    const KrValue& value = args_.data()[index];
    if (convert && value.tag != KR_TENSOR && value.tag != KR_LIST && value.tag != KR_NONE) {
      args_.Replace(index, RowMajorCopy(value, call_.device, call_.promoted_dtype, {}));
    }
    args_.ReplaceTensors(index, [&](KrTensor* tensor) -> Tensor {
      const bool written = ((schema_.mutated_args >> index) & 1) != 0;
      const KrDType dtype = convert ? call_.promoted_dtype : DTypeOf(tensor);
      if (DTypeOf(tensor) == KR_DTYPE_UINT64 && dtype == KR_DTYPE_INT64 && HoldsIndices(index)) {
        CheckIndicesFitInt64(tensor);
      }
      Tensor adapted = AdaptTensor(tensor, dtype);
      return adapted && written ? Substitute(tensor, std::move(adapted)) : adapted;
    });
  }

  // Values that are to be written are Operands, and may wrap.
  bool HoldsIndices(int index) const {
    return (schema_.tags & KR_OP_CHECKS_DATA) != 0 && schema_.args[index].type == KR_TYPE_TENSOR;
  }

  // Null if the tensor will do as it is.
  Tensor AdaptTensor(KrTensor* tensor, KrDType dtype) const {
    const Sizes shape = ShapeOf(broadcast_to_ != nullptr ? broadcast_to_ : tensor);
    const bool expand = broadcast_to_ != nullptr && !Known(Equal(shape, ShapeOf(tensor)));
    if (kernel_.Has(KR_KERNEL_CONTIGUOUS) && (expand || !IsContiguous(tensor))) {
      return RowMajorCopy(kr_tensor(tensor), tensor->device, dtype, shape);
    }
    Tensor converted;
    if (dtype != DTypeOf(tensor)) {
      converted = RowMajorCopy(kr_tensor(tensor), tensor->device, dtype, ShapeOf(tensor));
      tensor = converted.get();
    }
    if (!expand) return converted;
    return MakeView(tensor->storage, MakeLayout(dtype, shape, BroadcastStrides(tensor, shape),
                                                tensor->layout.offset));
  }

  Tensor Substitute(KrTensor* original, Tensor substitute) {
    return substitutes_.emplace_back(original, std::move(substitute)).second;
  }

  const Kernel& kernel_;
  const Schema& schema_;
  const KrCall& call_;
  const KrTensor* broadcast_to_ = nullptr;
  StagedArguments args_;
  StagedArguments results_;
  std::vector<std::pair<KrTensor*, Tensor>> substitutes_;
};

// The arguments suit the kernel.
bool InvokeOnStream(const Kernel& kernel, const DispatchTable& table, HostCall& call,
                    const KrValue* args, KrValue* results, Refusal& refusal) {
  if (Impl(call.device).kind->is_async()) {
    KrStream* stream = CurrentStream(call.device);
    const auto record = [device = call.device, queue = QueueOf(stream)](const KrTensor* tensor) {
      if (tensor->device == device) RecordUse(tensor->storage, queue);
    };
    ForEachTensor(ArgsOf(call, args), record);
    ForEachTensor(ResultsOf(call, results), record);
    call.stream = stream->handle;
  }
  return Invoke(kernel, table, call, args, results, refusal);
}

[[gnu::noinline]] bool LaunchAdapted(const Kernel& kernel, const DispatchTable& table,
                                     HostCall& call, const KrValue* args, KrValue* results,
                                     Refusal& refusal) {
  const Adapter adapter(kernel, *table.schema, call, args, results);
  const bool ran = InvokeOnStream(kernel, table, call, adapter.args(), adapter.results(), refusal);
  if (ran) adapter.Finish(results);
  return ran;
}

// Whether an Adapter would plainly change nothing. It leaves lists of tensors to one.
bool SuitsKernel(const Kernel& kernel, const Schema& schema, const KrCall& call,
                 const KrValue* args, const KrValue* results) {
  const uint32_t layout = kernel.Has(KR_KERNEL_CONTIGUOUS) ? KR_TENSOR_CONTIGUOUS : 0;
  for (const KrValue& result : ResultsOf(call, results)) {
    if (result.tag == KR_LIST) return false;
    if (result.tag == KR_TENSOR && (result.as.tensor->flags & layout) != layout) return false;
  }
  const bool raw = kernel.Has(KR_KERNEL_RAW_OPERANDS);
  const bool broadcast = !raw && (schema.tags & KR_OP_POINTWISE) != 0 && call.num_results > 0;
  const KrTensor* model = broadcast ? TensorOf(results[0]) : nullptr;
  for (int i = 0; i < call.num_args; ++i) {
    const bool convert = !raw && IsPromoted(call, i);
    const KrTensor* tensor = TensorOf(args[i]);
    if (tensor == nullptr) {
      const bool may_hold_tensors =
          args[i].tag == KR_LIST && (schema.args[i].item_tags & (1U << KR_TENSOR)) != 0;
      if (may_hold_tensors || (convert && args[i].tag != KR_NONE)) return false;
      continue;
    }
    // A tensor that broadcasts to the model, with its rank and as many elements, has its shape.
    if (tensor->device != call.device || (tensor->flags & layout) != layout ||
        (convert && DTypeOf(tensor) != call.promoted_dtype) ||
        (model != nullptr &&
         (RankOf(tensor) != RankOf(model) || tensor->numel != model->numel || model->numel == 0))) {
      return false;
    }
  }
  return true;
}

// The same for the common cases on the host, which are quicker to tell.
bool SuitsHostKernel(const Kernel& kernel, const Schema& schema, const KrCall& call,
                     const KrValue* args) {
  if (!IsHost(call.device) || kernel.Has(KR_KERNEL_CONTIGUOUS)) return false;
  if (kernel.Has(KR_KERNEL_RAW_OPERANDS)) return true;
  for (uint32_t rest = call.promoted_args; rest != 0; rest &= rest - 1) {
    const KrValue& arg = args[std::countr_zero(rest)];
    if (arg.tag != KR_NONE &&
        (arg.tag != KR_TENSOR || DTypeOf(arg.as.tensor) != call.promoted_dtype)) {
      return false;
    }
  }
  return (schema.tags & KR_OP_POINTWISE) == 0;
}

// The KR_DTYPE_BITs of what a kernel would be handed on its device.
uint64_t DTypesIn(const KrCall& call, const KrValue* args, const KrValue* results, bool raw) {
  uint64_t used = call.promoted_args != 0 ? KR_DTYPE_BIT(call.promoted_dtype) : 0;
  const auto note = [&](const KrTensor* tensor) {
    if (tensor->device == call.device) used |= KR_DTYPE_BIT(DTypeOf(tensor));
  };
  for (int i = 0; i < call.num_args; ++i) {
    if (raw || !IsPromoted(call, i)) ForEachTensor(args[i], note);
  }
  ForEachTensor(ResultsOf(call, results), note);
  return used;
}

// Suggests the widest dtype of the same kind that the device does have.
std::string LackOf(KrDType dtype, const KrDeviceDef& def) {
  std::string lack = Concat(def.name, " has no ", DTypeName(dtype));
  for (KrDType other = KR_DTYPE_COMPLEX128; other > 0; --other) {
    if (KindOf(other) == KindOf(dtype) && (def.dtypes & KR_DTYPE_BIT(other)) != 0) {
      return Concat(lack, "; use ", DTypeName(other));
    }
  }
  return lack;
}

}  // namespace

std::string Refusal::Text(const KrCall& call, const KrValue* args, const KrValue* results) const {
  const KrDeviceDef& def = Impl(call.device).kind->def;
  const char* device = def.name;
  // Most devices only store float8, so it is for each kernel to take it or not.
  const uint64_t lacking = DTypesIn(call, args, results, true) & ~def.dtypes & ~kFloat8DTypes;
  if (lacking != 0) return LackOf(static_cast<KrDType>(std::bit_width(lacking)) - 1, def);
  if (declined != nullptr) return declined->message;
  if (missing_dtypes != 0) {
    return Concat(device, " has no kernel for ", DTypeName(std::countr_zero(missing_dtypes)));
  }
  if (newer_argument != nullptr) {
    return Concat(device, "'s kernel is older than the argument '", newer_argument, "'");
  }
  return Concat(device, " has no kernel for this operator");
}

bool AcceptsInDetail(const Kernel& kernel, const DispatchTable& table, const HostCall& call,
                     const KrValue* args, const KrValue* results, Refusal& refusal) {
  for (int i = kernel.num_args; i > 0 && i < call.num_args; ++i) {
    const KrParam& param = table.schema->args[i];
    if ((param.flags & KR_PARAM_DEFAULT) == 0 || !Identical(args[i], param.default_value)) {
      refusal.newer_argument = param.name;
      return false;
    }
  }
  const uint64_t dtypes = DTypesOf(kernel, call.device) & ~kernel.withheld_dtypes;
  uint64_t used = 0;
  if (IsLater(call.dtypes)) {
    used |= LaterDTypesIn(ArgsOf(call, args)) | LaterDTypesIn(ResultsOf(call, results)) |
            (call.promoted_args != 0 ? KR_DTYPE_BIT(call.promoted_dtype) : 0);
  }
  if ((kEveryDType & ~kLaterDTypes & ~dtypes) != 0) {
    used |= DTypesIn(call, args, results, kernel.Has(KR_KERNEL_RAW_OPERANDS));
  }
  refusal.missing_dtypes = used & ~dtypes;
  return refusal.missing_dtypes == 0;
}

bool Launch(const Kernel& kernel, const DispatchTable& table, HostCall& call, const KrValue* args,
            KrValue* results, Refusal& refusal) {
  const Schema& schema = *table.schema;
  if (!kernel.Has(KR_KERNEL_MAKES_RESULTS) && (schema.tags & KR_OP_DYNAMIC_SHAPE) == 0) {
    ForEachTensor(ResultsOf(call, results), AllocateResult);
  }
  if (SuitsHostKernel(kernel, schema, call, args)) {
    return Invoke(kernel, table, call, args, results, refusal);
  }
  return SuitsKernel(kernel, schema, call, args, results)
             ? InvokeOnStream(kernel, table, call, args, results, refusal)
             : LaunchAdapted(kernel, table, call, args, results, refusal);
}

}  // namespace keyrail::core
