// Eager execution, below every key: run the rule, allocate, and find something to compute with.
#pragma once

#include "core/device/device.h"
#include "core/dispatch/arguments.h"
#include "core/execute/launch.h"
#include "core/execute/rules.h"
#include "core/tensor/tensor.h"

namespace keyrail::core {

// Whatever a kernel or a decomposition calls stays below every key too.
class BelowAllKeys {
 public:
  explicit BelowAllKeys(Context& context)
      : context_(context), excluded_(std::exchange(context.excluded, ~uint64_t{0})) {}
  BelowAllKeys(const BelowAllKeys&) = delete;
  BelowAllKeys& operator=(const BelowAllKeys&) = delete;
  ~BelowAllKeys() { context_.excluded = excluded_; }

 private:
  Context& context_;
  const uint64_t excluded_;
};

// The arguments hold real data and no symbols.
void ExecuteOn(const DispatchTable& table, HostCall& call, const KrValue* args, KrValue* results);
// For arguments with symbols, with no data, or on storages that have moved.
void ExecuteUnusual(const DispatchTable& table, HostCall& call, const KrValue* args,
                    KrValue* results);

// Finds something to compute with. Follows the rule, if there is one.
void Compute(const DispatchTable& table, HostCall& call, const KrValue* args, KrValue* results);

// Goes on after the direct kernel failed or declined.
void RecoverFromDirect(KrError* error, const DispatchTable& table, HostCall& call,
                       const KrValue* args, KrValue* results);

// The elements of all the tensors, or 0 unless the arguments are valid, on `device`, real,
// keyless, and of no later dtype. No tensor is on a null device.
[[gnu::always_inline]] inline uint64_t PlainElements(const KrDevice* device, const KrParam* param,
                                                     const KrValue* args, int num_args) {
  uint64_t elements = 0;
  for (const KrValue *arg = args, *end = args + num_args; arg != end; ++arg, ++param) {
    if (arg->tag == KR_TENSOR && (param->tags & (1U << KR_TENSOR)) != 0) [[likely]] {
      const KrTensor& tensor = *arg->as.tensor;
      if (tensor.device != device || (tensor.keys | tensor.storage->keys) != 0 ||
          IsLater(DTypeOf(&tensor)) ||
          (tensor.storage->flags & (KR_STORAGE_NO_DATA | kStorageMoved)) != 0) [[unlikely]] {
        return 0;
      }
      elements += tensor.numel;
    } else if (!IsPlainValue(*arg, param->tags, param->item_tags)) {
      return 0;
    }
  }
  return elements;
}

// The short way, on a thread with no active key. Returns false, having done nothing, unless the
// table has a `direct_device` and the arguments are plain.
[[gnu::always_inline]] inline bool TryExecuteDirect(const DispatchTable& table, const KrValue* args,
                                                    int num_args, KrValue* results) {
  const KrDevice* device = table.direct_device;
  uint64_t elements = PlainElements(device, table.schema->args, args, num_args);
  if (elements == 0) return false;  // With no tensor, the default device decides.

  HostCall call(table, device, KR_DTYPE_NONE);
  const Kernel* kernel = table.direct_kernel;
  if (table.rule != nullptr) {
    RunRule(table, call, args, results);
    if (kernel == nullptr) return true;
    KrTensor* result = results[0].as.tensor;
    if (IsLater(call.dtypes)) [[unlikely]] {
      Compute(table, call, args, results);
      return true;
    }
    AllocateResult(result);
    if (result->numel == 0 && (table.schema->tags & KR_OP_CHECKS_DATA) == 0) return true;
    elements += result->numel;
  }
  if (elements >= kLongKernelElements) Yield();
  call.data = kernel->data;
  if (KrError* error = kernel->kernel(&call, args, results)) [[unlikely]] {
    RecoverFromDirect(error, table, call, args, results);
  }
  return true;
}

inline void Execute(ThreadState& thread, const DispatchTable& table, const ArgumentSummary& summary,
                    const KrValue* args, KrValue* results) {
  const BelowAllKeys below(thread.context);
  const bool usual =
      !summary.has_symbols && (summary.storage_flags & (KR_STORAGE_NO_DATA | kStorageMoved)) == 0;
  HostCall call(table, DeviceOfCall(*table.schema, args, summary), summary.dtypes);
  (usual ? ExecuteOn : ExecuteUnusual)(table, call, args, results);
}

}  // namespace keyrail::core
