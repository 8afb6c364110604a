// Eager execution, below every key: run the rule, allocate, and find something to compute with.
#pragma once

#include "core/arguments.h"
#include "core/device.h"
#include "core/rules.h"
#include "core/storage.h"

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

[[gnu::always_inline]] inline void Execute(ThreadState& thread, const DispatchTable& table,
                                           const ArgumentSummary& summary, const KrValue* args,
                                           KrValue* results) {
  const KrDevice* device = DeviceOfCall(*table.schema, args, summary);
  const BelowAllKeys below(thread.context);
  if (summary.has_symbols || (summary.storage_flags & (KR_STORAGE_NO_DATA | kStorageMoved)) != 0)
      [[unlikely]] {
    ExecuteUnusual(device, table, args, results);
  } else {
    ExecuteOn(device, table, args, results);
  }
}

}  // namespace keyrail::core
