// Handing one call to one device kernel, in the form that the kernel asked for.
#pragma once

#include <memory>
#include <string>

#include "core/error.h"
#include "core/registry.h"

namespace keyrail::core {

// Why the last kernel did not take a call. Costs nothing until it is asked for.
struct Refusal {
  struct Free {
    void operator()(KrError* error) const { FreeError(error); }
  };

  uint64_t missing_dtypes = 0;
  const char* newer_argument = nullptr;
  std::unique_ptr<KrError, Free> declined;

  std::string Text(const KrCall& call) const;
};

bool AcceptsInDetail(const Kernel& kernel, const DispatchTable& table, const KrCall& call,
                     const KrValue* args, const KrValue* results, Refusal& refusal);

// Whether the kernel was registered for these dtypes and arguments.
inline bool Accepts(const Kernel& kernel, const DispatchTable& table, const KrCall& call,
                    const KrValue* args, const KrValue* results, Refusal& refusal) {
  // KR_ALL_ARGS is the largest unsigned number.
  const bool knows_all =
      static_cast<uint32_t>(kernel.num_args) >= static_cast<uint32_t>(call.num_args);
  return (kernel.dtypes == 0 && knows_all) ||
         AcceptsInDetail(kernel, table, call, args, results, refusal);
}

// Allocates the results and runs the kernel. False if it declined.
bool Launch(const Kernel& kernel, const DispatchTable& table, KrCall& call, const KrValue* args,
            KrValue* results, Refusal& refusal);

}  // namespace keyrail::core
