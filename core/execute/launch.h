// Handing one call to one device kernel, in the form that the kernel asked for.
#pragma once

#include <memory>
#include <string>

#include "core/base/error.h"
#include "core/device/device.h"
#include "core/dispatch/registry.h"
#include "core/execute/rules.h"

namespace keyrail::core {

// From this many elements, in arguments and results together, a kernel counts as long.
inline constexpr uint64_t kLongKernelElements = 1 << 16;

// Why the last kernel did not take a call. Costs nothing until it is asked for.
struct Refusal {
  struct Free {
    void operator()(KrError* error) const { FreeError(error); }
  };

  uint64_t missing_dtypes = 0;
  const char* newer_argument = nullptr;
  std::unique_ptr<KrError, Free> declined;

  std::string Text(const KrCall& call, const KrValue* args, const KrValue* results) const;
};

// The KR_DTYPE_BITs that a kernel takes on a device, unless they are withheld from it.
inline uint64_t DTypesOf(const Kernel& kernel, const KrDevice* device) {
  const uint64_t usual = kernel.target_name.empty() ? kEveryDType : Impl(device).kind->def.dtypes;
  return kernel.dtypes != 0 ? kernel.dtypes : usual;
}

// Whether the kernel takes every call that has no later dtype, of an operator with so many
// arguments.
inline bool TakesEveryPlainCall(const Kernel& kernel, const KrDevice* device, int32_t num_args) {
  return (kEveryDType & ~kLaterDTypes & ~DTypesOf(kernel, device)) == 0 &&
         (kernel.num_args == KR_ALL_ARGS || kernel.num_args >= num_args);
}

bool AcceptsInDetail(const Kernel& kernel, const DispatchTable& table, const HostCall& call,
                     const KrValue* args, const KrValue* results, Refusal& refusal);

// Whether the kernel was registered for these dtypes and arguments.
inline bool Accepts(const Kernel& kernel, const DispatchTable& table, const HostCall& call,
                    const KrValue* args, const KrValue* results, Refusal& refusal) {
  return (!IsLater(call.dtypes) && TakesEveryPlainCall(kernel, call.device, call.num_args)) ||
         AcceptsInDetail(kernel, table, call, args, results, refusal);
}

// Allocates the results and runs the kernel. False if it declined.
bool Launch(const Kernel& kernel, const DispatchTable& table, HostCall& call, const KrValue* args,
            KrValue* results, Refusal& refusal);

}  // namespace keyrail::core
