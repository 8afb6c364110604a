// Running kernels and shape rules, and the checks that every mode shares with eager execution.
#pragma once

#include "core/base/error.h"
#include "core/dispatch/registry.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {

// Every KrCall that the host hands out is one of these.
struct HostCall : KrCall {
  explicit HostCall(const DispatchTable& table, const KrDevice* where = nullptr)
      : KrCall{table.op, nullptr, table.schema->num_args, table.schema->num_results, where, nullptr,
               nullptr,  0,       KR_DTYPE_NONE} {}

  // What `unknown_size` does: in eager execution it gives the lower bound, until the kernel knows.
  struct Symbols {
    bool inferring = false;
    const KrSym* source = nullptr;
  } symbols;
};

[[noreturn]] void ThrowFrom(const Kernel& kernel, KrError* error);
// If a rule, a decomposition or a handler declined, runs the one that it covers. Otherwise throws.
[[gnu::cold]] void PassOnOrThrow(const Kernel& kernel, KrError* error, KrCall& call,
                                 const KrValue* args, KrValue* results);

// The same for one that is not to be handed the `dtypes` of this call.
[[gnu::cold]] void SkipKernel(const Kernel& kernel, uint64_t dtypes, KrCall& call,
                              const KrValue* args, KrValue* results);

// A caller that has seen no later dtype among the arguments may say that they are plain.
template <bool kArePlain = false>
inline void RunKernel(const Kernel& kernel, KrCall& call, const KrValue* args, KrValue* results) {
  if (!kArePlain && kernel.withheld_dtypes != 0) {
    const uint64_t dtypes = LaterDTypesIn(ArgsOf(call, args)) & kernel.withheld_dtypes;
    if (dtypes != 0) [[unlikely]] {
      return SkipKernel(kernel, dtypes, call, args, results);
    }
  }
  call.data = kernel.data;
  if (KrError* error = kernel.kernel(&call, args, results)) [[unlikely]] {
    PassOnOrThrow(kernel, error, call, args, results);
  }
}

// Fails if the operator writes to a tensor that is read-only or overlaps itself.
void CheckWritable(const Schema& schema, const KrValue* args);

[[noreturn]] void FailWithoutRule();
void CheckRuleResults(const Schema& schema, const KrValue* results);

// Leaves every result that the schema calls a tensor set.
template <bool kArePlain = false>
inline void RunRule(const DispatchTable& table, HostCall& call, const KrValue* args,
                    KrValue* results) {
  if (table.rule == nullptr) FailWithoutRule();
  RunKernel<kArePlain>(*table.rule, call, args, results);
  if (!table.schema->returns_one_tensor || results[0].tag != KR_TENSOR) {
    CheckRuleResults(*table.schema, results);
  }
}

KrSize UnknownSize(const KrCall& call, KrSize min, KrSize max);

}  // namespace keyrail::core
