// Running kernels and shape rules, and the checks that every mode shares with eager execution.
#pragma once

#include "core/base/error.h"
#include "core/dispatch/registry.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {

// Every KrCall that the host hands out is one of these.
struct HostCall : KrCall {
  HostCall(const DispatchTable& table, const KrDevice* where, KrDType dtypes_of_args)
      : KrCall{table.op, nullptr, table.schema->num_args, table.schema->num_results, where, nullptr,
               nullptr,  0,       KR_DTYPE_NONE},
        dtypes(dtypes_of_args) {}

  // For `IsLater`: the bitwise or of the arguments' dtypes, and after the rule of all the call's.
  KrDType dtypes;

  // What `unknown_size` does: in eager execution it gives the lower bound, until the kernel knows.
  struct Symbols {
    bool inferring = false;
    const KrSym* source = nullptr;
  } symbols;
};

[[noreturn]] void ThrowFrom(const Kernel& kernel, KrError* error);
// If a rule, a decomposition or a handler declined, runs the one that it covers. Otherwise throws.
[[gnu::cold]] void PassOnOrThrow(const Kernel& kernel, KrError* error, HostCall& call,
                                 const KrValue* args, KrValue* results);

// `RunKernel` for a kernel that may have to be kept from a dtype.
void RunKernelWarily(const Kernel& kernel, HostCall& call, const KrValue* args, KrValue* results);

// Fails if a call that the kernel has made would hand it a dtype that it does not know.
void CheckResultsFor(const Kernel& caller, std::span<const KrValue> results);

inline void RunKernel(const Kernel& kernel, HostCall& call, const KrValue* args, KrValue* results) {
  if (IsLater(call.dtypes) || kernel.is_older) [[unlikely]] {
    return RunKernelWarily(kernel, call, args, results);
  }
  call.data = kernel.data;
  if (KrError* error = kernel.kernel(&call, args, results)) [[unlikely]] {
    PassOnOrThrow(kernel, error, call, args, results);
  }
}

// Fails if the operator writes to a tensor that is read-only or overlaps itself.
void CheckWritable(const Schema& schema, const KrValue* args);

[[noreturn]] void FailWithoutRule();
// Returns the bitwise or of their dtypes.
KrDType CheckRuleResults(const Schema& schema, const KrValue* results);

// Leaves every result that the schema calls a tensor set.
inline void RunRule(const DispatchTable& table, HostCall& call, const KrValue* args,
                    KrValue* results) {
  if (table.rule == nullptr) FailWithoutRule();
  RunKernel(*table.rule, call, args, results);
  const bool is_one_tensor = table.schema->returns_one_tensor && results[0].tag == KR_TENSOR;
  call.dtypes |= call.promoted_dtype | (is_one_tensor ? DTypeOf(results[0].as.tensor)
                                                      : CheckRuleResults(*table.schema, results));
}

KrSize UnknownSize(const KrCall& call, KrSize min, KrSize max);

}  // namespace keyrail::core
