// Eager execution, below every key: run the rule, allocate, and find something to compute with.
#pragma once

#include "core/arguments.h"
#include "core/device.h"
#include "core/launch.h"
#include "core/rules.h"
#include "core/tensor.h"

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
void ExecuteOn(const KrDevice* device, const DispatchTable& table, const KrValue* args,
               KrValue* results);
// For arguments with symbols, with no data, or on storages that have moved.
void ExecuteUnusual(const KrDevice* device, const DispatchTable& table, const KrValue* args,
                    KrValue* results);

// Goes on after the direct kernel failed or declined.
void RecoverFromDirect(KrError* error, const DispatchTable& table, HostCall& call,
                       const KrValue* args, KrValue* results);

[[gnu::always_inline]] inline void ExecuteDirect(const DispatchTable& table, uint64_t elements,
                                                 const KrValue* args, KrValue* results) {
  HostCall call(table, table.direct_device);
  const Kernel* kernel = table.direct_kernel;
  if (table.rule != nullptr) {
    RunRule(table, call, args, results);
    if (kernel == nullptr) return;
    KrTensor* result = results[0].as.tensor;
    AllocateResult(result);
    if (result->numel == 0) return;
    elements += result->numel;
  }
  if (elements >= kLongKernelElements) Yield();
  call.data = kernel->data;
  if (KrError* error = kernel->kernel(&call, args, results)) [[unlikely]] {
    RecoverFromDirect(error, table, call, args, results);
  }
}

[[gnu::always_inline]] inline void Execute(ThreadState& thread, const DispatchTable& table,
                                           const ArgumentSummary& summary, const KrValue* args,
                                           KrValue* results) {
  const BelowAllKeys below(thread.context);
  const bool usual = (summary.flags & (KR_STORAGE_NO_DATA | kStorageMoved | kHasSymbols)) == 0;
  if (usual && summary.any_device == summary.every_device &&
      summary.any_device == reinterpret_cast<uintptr_t>(table.direct_device)) [[likely]] {
    ExecuteDirect(table, summary.elements, args, results);
  } else {
    (usual ? ExecuteOn : ExecuteUnusual)(DeviceOfCall(*table.schema, args, summary), table, args,
                                         results);
  }
}

}  // namespace keyrail::core
