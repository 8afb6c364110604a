#include "core/dispatch/registry.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "core/base/immortal.h"
#include "core/base/sized_struct.h"
#include "core/device/device.h"
#include "core/dispatch/derived_forms.h"
#include "core/dispatch/reclaim.h"
#include "core/execute/launch.h"
#include "core/watch/watched_kernels.h"
#include "core/watch/watchers.h"
#include "libs/hash_table/hash_table.h"

namespace keyrail::core {
namespace {

using KernelList = std::vector<std::unique_ptr<const Kernel>>;

struct Registry {
  HashMap<std::string_view, OpImpl*> ops;
  KernelList catch_all_handlers;
  uint64_t kernels_registered = 0;
};

Registry& TheRegistry() {
  static absl::NoDestructor<Registry> registry;
  return *registry;
}

std::atomic<const KrOp*> host_copy_op = nullptr;

constexpr std::string_view kBringsKey = "brings_key";

std::atomic<uint64_t> tables_built = 0;

void Invalidate(const KrOp* op) {
  const DispatchTable* table = Impl(op).table.exchange(nullptr);
  if (table != nullptr) Retire(std::unique_ptr<const DispatchTable>(table));
}

// The tables of derived forms depend on the origin's kernels. A null operator stands for all.
void InvalidateFamily(const KrOp* op) {
  if (op == nullptr) {
    InvalidateAllTables();
    return;
  }
  Invalidate(op);
  if (op->schema == nullptr) return;
  for (const KrOp* form : {op->schema->in_place, op->schema->out, op->schema->pure}) {
    if (form != nullptr) Invalidate(form);
  }
}

void SetSchema(const KrOp* op, const Schema* schema) {
  __atomic_store_n(&Impl(op).schema, schema, __ATOMIC_RELEASE);
  Invalidate(op);
}

// Schemas are immortal, so an operator that is defined alike again and again keeps its one.
void Immortalize(const KrOp* op, const std::shared_ptr<Schema>& schema, std::string_view doc) {
  const auto traits = [](const Schema& s) {
    return std::tie(s.printed, s.plugin, s.tags, s.form, s.origin, s.in_place, s.out, s.pure);
  };
  schema->plugin = RegisteringPlugin();
  const Schema*& last = Impl(op).last_schema;
  if (last != nullptr && last->doc == doc && traits(*last) == traits(*schema)) return;
  schema->own_doc = doc;
  schema->doc = schema->own_doc.c_str();
  KeepForever(schema);
  last = schema.get();
}

// Destructors wait for running calls, and for the lock to be dropped.
template <typename T>
void RetireFrom(std::vector<std::unique_ptr<const T>>& list, const T* item) {
  const auto found = std::ranges::find(list, item, &std::unique_ptr<const T>::get);
  Retire(std::move(*found));
  list.erase(found);
}

void Validate(const Kernel& kernel) {
  const char* op = kernel.op != nullptr ? kernel.op : "every operator";
  const auto require = [&](bool holds, const char* what) {
    if (!holds) Fail(KR_ERROR_PLUGIN, "the kernel for ", op, " ", what);
  };
  require(kernel.kernel != nullptr, "has no function");
  require(kernel.role >= KR_ROLE_DEVICE && kernel.role <= KR_ROLE_MODE, "has an unknown role");
  require(kernel.op != nullptr || kernel.role == KR_ROLE_MODE, "has to be a mode's handler");
  require(kernel.target != nullptr || kernel.role != KR_ROLE_MODE, "has to name its key");
  require(kernel.target == nullptr || IsLowerCaseName(kernel.target),
          "has a target that is not the name of a key or of a kind of device");
  require(kernel.num_args != 0 || kernel.role != KR_ROLE_DEVICE,
          "has to set num_args to the number of arguments that it knows");
}

void AddHandlers(const KernelList& kernels, DispatchTable& table) {
  for (const auto& kernel : kernels) {
    if (kernel->role != KR_ROLE_MODE) continue;
    const uint64_t mask = InternKey(kernel->target_name)->mask;
    table.handled_keys |= mask;
    if (mask != 0) table.handlers[std::countr_zero(mask)] = kernel.get();
  }
}

// The key that the attribute of that name asks for. Derived forms follow their origin.
uint64_t BroughtKeys(const KrOp* op) {
  const Value key =
      GetAttribute(op->schema->origin != nullptr ? op->schema->origin : op, kBringsKey);
  return key->tag == KR_STRING && IsLowerCaseName(StringOf(*key)) ? InternKey(StringOf(*key))->mask
                                                                  : 0;
}

void FindDirectKernel(DispatchTable& table) {
  const Schema& schema = *table.schema;
  const KrDevice* host = HostDevice();
  if (host == nullptr || table.expands || table.brought_keys != 0 || schema.device_arg >= 0 ||
      (schema.tags & (KR_OP_MUTATES | KR_OP_DYNAMIC_SHAPE | KR_OP_FACTORY)) != 0) {
    return;
  }
  if ((schema.tags & KR_OP_VIEW) != 0) {
    if (table.rule != nullptr) table.direct_device = host;
    return;
  }
  const std::vector<const Kernel*>& kernels = table.device_kernels[Impl(host).kind->slot];
  if (kernels.empty() ||
      (table.rule != nullptr ? !schema.returns_one_tensor : schema.num_results > 0)) {
    return;
  }
  const Kernel& kernel = *kernels.front();
  const bool takes_operands = table.rule == nullptr || kernel.Has(KR_KERNEL_RAW_OPERANDS);
  if (takes_operands && TakesEveryPlainCall(kernel, host, schema.num_args) &&
      !kernel.Has(KR_KERNEL_CONTIGUOUS | KR_KERNEL_MAKES_RESULTS)) {
    table.direct_device = host;
    table.direct_kernel = &kernel;
  }
}

std::unique_ptr<DispatchTable> BuildTable(const KrOp* op) {
  auto table = std::make_unique<DispatchTable>();
  table->op = op;
  table->schema = static_cast<const Schema*>(op->schema);
  table->key_order = &CurrentKeyOrder();
  std::vector<const Kernel*> kernels = BuiltInKernels(*op->schema);
  for (const auto& kernel : Impl(op).kernels) {
    // One that was written for a newer schema would read past the arguments.
    if (kernel->num_args <= op->schema->num_args) kernels.push_back(kernel.get());
  }

  for (const Kernel* kernel : kernels) {
    if (kernel->role == KR_ROLE_RULE) table->rule = kernel;
    if (kernel->role == KR_ROLE_DECOMPOSITION) table->decomposition = kernel;
    if (kernel->role == KR_ROLE_DEVICE && kernel->target_name.empty())
      table->generic_kernel = kernel;
  }
  for (const DeviceKind* kind : DefinedDeviceKinds()) {
    std::vector<const Kernel*>& found = table->device_kernels.emplace_back();
    for (const std::string_view target : {kind->name, ""}) {
      for (const bool is_last : {false, true}) {
        for (const Kernel* kernel : kernels | std::views::reverse) {
          if (kernel->role == KR_ROLE_DEVICE && kernel->target_name == target &&
              kernel->Has(KR_KERNEL_TRIED_LAST) == is_last) {
            found.push_back(kernel);
          }
        }
      }
    }
  }
  if (HasWatchers()) WatchKernels(*table);
  AddHandlers(TheRegistry().catch_all_handlers, *table);
  AddHandlers(Impl(op).kernels, *table);

  const KrOp* origin = op->schema->origin;
  if (origin != nullptr && TableOf(origin).rule == nullptr) table->rule = nullptr;
  const bool service = (op->schema->tags & KR_OP_SERVICE) != 0;
  if (service) table->handled_keys = 0;
  table->expands = table->decomposition != nullptr && (service || table->rule == nullptr);
  if (!table->expands) table->brought_keys = BroughtKeys(op);
  FindDirectKernel(*table);
  return table;
}

}  // namespace

const DispatchTable& ResolveTable(const KrOp* op) {
  const RegistryLock lock;
  if (op->schema == nullptr)
    Fail(KR_ERROR_NOT_IMPLEMENTED, "no loaded plugin defines this operator");
  if (Impl(op).table.load() == nullptr) {
    Impl(op).table.store(BuildTable(op).release());
    ++tables_built;
  }
  return *Impl(op).table.load();
}

uint64_t DispatchTablesBuilt() { return tables_built; }

void InvalidateAllTables() {
  for (const auto& [name, op] : TheRegistry().ops) Invalidate(op);
}

const KrOp* InternOp(std::string_view name) {
  const RegistryLock lock;
  auto& ops = TheRegistry().ops;
  if (const auto found = ops.find(name); found != ops.end()) return found->second;
  auto op = std::make_unique<OpImpl>();
  op->own_name = name;
  op->name = op->own_name.c_str();
  ops[op->own_name] = op.get();
  return op.release();
}

const KrOp* FindOp(std::string_view name) {
  const RegistryLock lock;
  const auto found = TheRegistry().ops.find(name);
  return found != TheRegistry().ops.end() && found->second->schema != nullptr ? found->second
                                                                              : nullptr;
}

std::vector<const KrOp*> DefinedOps() {
  const RegistryLock lock;
  std::vector<const KrOp*> ops;
  for (const auto& [name, op] : TheRegistry().ops) {
    if (op->schema != nullptr) ops.push_back(op);
  }
  std::ranges::sort(ops, {}, [](const KrOp* op) { return std::string_view(op->name); });
  return ops;
}

const KrOp* HostCopyOp() {
  const KrOp* op = host_copy_op.load(std::memory_order_acquire);
  if (op == nullptr) Fail(KR_ERROR_NOT_IMPLEMENTED, "no loaded plugin defines a strided copy");
  return op;
}

KrRegistration DefineOp(KrPlugin* plugin, const KrOpDef* given) {
  return Register(plugin, [&]() -> Undo {
    const KrOpDef def = CopySized(given, "KrOpDef");
    const std::vector<std::shared_ptr<Schema>> family = DeriveFamily(def);
    std::vector<const KrOp*> ops;
    for (const auto& schema : family) {
      ops.push_back(InternOp(schema->spec.name));
      if (const KrSchema* existing = ops.back()->schema) {
        Fail(KR_ERROR_VALUE, "operator '", ops.back()->name, "' is already defined, by ",
             existing->plugin != nullptr ? existing->plugin : "the program");
      }
    }
    const bool is_host_copy = (def.tags & KR_OP_HOST_COPY) != 0;
    if (is_host_copy && host_copy_op != nullptr) {
      Fail(KR_ERROR_VALUE, "'", HostCopyOp()->name, "' is already tagged KR_OP_HOST_COPY");
    }
    for (size_t i = 0; i < ops.size(); ++i) {
      Immortalize(ops[i], family[i], def.doc != nullptr ? def.doc : "");
    }
    Undo undo = [ops, is_host_copy] {
      if (is_host_copy) host_copy_op = nullptr;
      for (const KrOp* op : ops) SetSchema(op, nullptr);
    };
    for (const KrOp* op : ops) SetSchema(op, Impl(op).last_schema);
    if (is_host_copy) host_copy_op = ops.front();
    return undo;
  });
}

KrRegistration RegisterKernel(KrPlugin* plugin, const KrKernelDef* given) {
  // A refused kernel is destroyed outside the lock, even one that was never copied.
  std::unique_ptr<Kernel> kernel;
  absl::Cleanup not_copied = [given] {
    const bool can_say = given != nullptr && given->size > offsetof(KrKernelDef, destroy);
    if (can_say && given->destroy != nullptr) given->destroy(given->data);
  };
  return Register(plugin, [&]() -> Undo {
    KrKernelDef def = CopySized(given, "KrKernelDef");
    if (def.abi_version == 0) def.abi_version = RegisteringVersion();
    kernel = std::make_unique<Kernel>(def);
    std::move(not_copied).Cancel();
    Validate(*kernel);
    kernel->plugin = RegisteringPlugin();
    kernel->serial = ++TheRegistry().kernels_registered;
    const KrOp* op = kernel->op != nullptr ? InternOp(kernel->op) : nullptr;
    KernelList& list = op != nullptr ? Impl(op).kernels : TheRegistry().catch_all_handlers;
    Undo undo = [op, &list, added = kernel.get()] {
      InvalidateFamily(op);
      RetireFrom<Kernel>(list, added);
    };
    list.emplace_back() = std::move(kernel);
    InvalidateFamily(op);
    return undo;
  });
}

KrRegistration SetAttribute(KrPlugin* plugin, std::string_view op, std::string_view name,
                            const KrValue& value) {
  return Register(plugin, [&]() -> Undo {
    const KrOp* target = InternOp(op);
    const bool is_in_tables = name == kBringsKey;
    auto& list = Impl(target).attributes[std::string(name)];
    auto attribute = std::make_unique<Attribute>();
    attribute->value = Value::Copy(value);
    Undo undo = [&list, added = attribute.get(), target, is_in_tables] {
      RetireFrom(list, added);
      if (is_in_tables) InvalidateFamily(target);
    };
    list.push_back(std::move(attribute));
    if (is_in_tables) InvalidateFamily(target);
    return undo;
  });
}

Value GetAttribute(const KrOp* op, std::string_view name) {
  const RegistryLock lock;
  const auto found = Impl(op).attributes.find(name);
  return found != Impl(op).attributes.end() && !found->second.empty() ? found->second.back()->value
                                                                      : Value();
}

const Kernel* CoveredKernel(const KrOp* op, const Kernel& kernel) {
  const RegistryLock lock;
  // The kernel itself may have been removed since it was called.
  const auto newest = [&](const KernelList& kernels, uint64_t older_than) -> const Kernel* {
    for (const auto& other : kernels | std::views::reverse) {
      if (other->serial < older_than && other->role == kernel.role &&
          (kernel.role != KR_ROLE_MODE || other->target_name == kernel.target_name) &&
          other->num_args <= op->schema->num_args) {
        return other.get();
      }
    }
    return nullptr;
  };
  if (kernel.op == nullptr) return newest(TheRegistry().catch_all_handlers, kernel.serial);
  if (const Kernel* own = newest(Impl(op).kernels, kernel.serial)) return own;
  return newest(TheRegistry().catch_all_handlers, UINT64_MAX);
}

Value DescribeKernels(const KrOp* op) {
  const RegistryLock lock;
  const auto text = [](std::string_view name) {
    return name.empty() ? kr_none() : StringValue(name);
  };
  return Value::List(Impl(op).kernels.size(), [&](size_t i) {
    const Kernel& kernel = *Impl(op).kernels[i];
    const KrValue fields[] = {kr_int(kernel.role), text(kernel.target_name),
                              text(kernel.plugin != nullptr ? kernel.plugin : "")};
    return Value::Copy(ListValue(fields));
  });
}

}  // namespace keyrail::core
