// Operators, their kernels and attributes, and the dispatch tables resolved from them.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dispatch/keys.h"
#include "core/dispatch/known_dtypes.h"
#include "core/dispatch/reclaim.h"
#include "core/dispatch/registration.h"
#include "core/dispatch/schema.h"

namespace keyrail::core {

struct Kernel : KrKernelDef, Retirable {
  explicit Kernel(const KrKernelDef& def)
      : KrKernelDef(def),
        target_name(def.target != nullptr ? def.target : ""),
        withheld_dtypes(kLaterDTypes & ~(DTypesOfVersion(def.abi_version) &
                                         (def.dtypes != 0 ? def.dtypes : kEveryDType))),
        is_older(DTypesOfVersion(def.abi_version) != kEveryDType) {}
  ~Kernel() override {
    if (destroy != nullptr) destroy(data);
  }

  bool Has(uint32_t flag) const { return (flags & flag) != 0; }

  const std::string target_name;
  const uint64_t withheld_dtypes;  // The later dtypes that it is never handed, whatever its role.
  const bool is_older;             // Whether it was compiled before some dtype existed.
  const char* plugin = nullptr;
  uint64_t serial = 0;  // Higher for a newer one.
};

// All that a call needs. Immutable, and valid, with its kernels, while a ReadScope lasts.
struct DispatchTable : Retirable {
  const KrOp* op = nullptr;
  const Schema* schema = nullptr;
  bool expands = false;  // Its decomposition runs before any key sees the call.
  uint64_t handled_keys = 0;
  uint64_t brought_keys = 0;  // Every call has these, whatever its tensors have.
  const Kernel* rule = nullptr;
  const Kernel* decomposition = nullptr;
  const Kernel* generic_kernel = nullptr;  // The newest for every device.
  // By device slot: its own kernels, then those for every device, each newest first.
  std::vector<std::vector<const Kernel*>> device_kernels;
  // The host device, if calls there can take the short way: the rule, one allocation, and then
  // `direct_kernel`, with nothing to adapt and nothing to choose. A view has no kernel.
  const KrDevice* direct_device = nullptr;
  const Kernel* direct_kernel = nullptr;
  const KeyOrder* key_order = nullptr;
  const Kernel* handlers[kMaxKeys] = {};
  std::vector<std::unique_ptr<const Kernel>> stand_ins;  // See core/watch/watched_kernels.h.
};

struct Attribute : Retirable {
  Value value;
};

struct OpImpl : KrOp {
  std::atomic<const DispatchTable*> table = nullptr;
  std::string own_name;
  // Oldest first, under the registry's lock.
  std::vector<std::unique_ptr<const Kernel>> kernels;
  std::map<std::string, std::vector<std::unique_ptr<const Attribute>>, std::less<>> attributes;
  const Schema* last_schema = nullptr;  // It stays when the definition is undone.
};

inline OpImpl& Impl(const KrOp* op) { return *static_cast<OpImpl*>(const_cast<KrOp*>(op)); }

const DispatchTable& ResolveTable(const KrOp* op);
uint64_t DispatchTablesBuilt();

// Needs a ReadScope.
inline const DispatchTable& TableOf(const KrOp* op) {
  const DispatchTable* table = Impl(op).table.load();
  return table != nullptr ? *table : ResolveTable(op);
}

const KrOp* InternOp(std::string_view name);
const KrOp* FindOp(std::string_view name);
std::vector<const KrOp*> DefinedOps();
// The operator tagged KR_OP_HOST_COPY.
const KrOp* HostCopyOp();

KrRegistration DefineOp(KrPlugin* plugin, const KrOpDef* def);
KrRegistration RegisterKernel(KrPlugin* plugin, const KrKernelDef* def);
KrRegistration SetAttribute(KrPlugin* plugin, std::string_view op, std::string_view name,
                            const KrValue& value);
Value GetAttribute(const KrOp* op, std::string_view name);
Value DescribeKernels(const KrOp* op);
// The rule, decomposition or handler that would be in force without this one, or null. Valid while
// a ReadScope lasts.
const Kernel* CoveredKernel(const KrOp* op, const Kernel& kernel);

// Needs the registry's lock.
void InvalidateAllTables();

}  // namespace keyrail::core
