#include "core/execute/execute.h"

#include "absl/container/inlined_vector.h"
#include "core/dispatch/derived_forms.h"
#include "core/execute/fallback.h"
#include "core/execute/launch.h"
#include "core/execute/staging.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {
namespace {

inline std::span<const Kernel* const> KernelsFor(const DispatchTable& table,
                                                 const KrDevice* device) {
  CheckDevice(device);
  const auto slot = static_cast<size_t>(Impl(device).kind->slot);
  // The device may have loaded after this call took its table.
  if (slot >= table.device_kernels.size()) [[unlikely]] {
    return TableOf(table.op).device_kernels.at(slot);
  }
  return table.device_kernels[slot];
}

// Whether the rule's results say that nothing is left to compute.
bool NothingToCompute(const Schema& schema, const KrValue* args, const KrValue* results) {
  if (schema.num_results > 0 && results[0].tag == KR_TENSOR && results[0].as.tensor->numel != 0) {
    return false;
  }
  constexpr uint64_t kAlwaysRuns = KR_OP_DYNAMIC_SHAPE | KR_OP_IN_PLACE_VIEW | KR_OP_CHECKS_DATA;
  bool empty =
      (schema.tags & kAlwaysRuns) == 0 && (schema.num_results > 0 || schema.mutated_args != 0);
  const auto note = [&](const KrTensor* tensor) { empty &= tensor->numel == 0; };
  for (int i = 0; i < schema.num_results; ++i) {
    empty &= schema.results[i].type == KR_TYPE_TENSOR;
    ForEachTensor(results[i], note);
  }
  ForEachWrittenTensor(schema, args, note);
  return empty;
}

// A device's kernel, else the decomposition, else the host.
void TryInTurn(std::span<const Kernel* const> kernels, Refusal& refusal, const DispatchTable& table,
               HostCall& call, const KrValue* args, KrValue* results) {
  for (const Kernel* kernel : kernels) {
    if (Accepts(*kernel, table, call, args, results, refusal) &&
        Launch(*kernel, table, call, args, results, refusal)) {
      return;
    }
  }
  if (table.decomposition != nullptr) {
    RunAndConform(*table.decomposition, table, call, args, results);
  } else {
    FallBack(table, call, args, results, refusal);
  }
}

// Counts one write on each storage that a call changed, however many inner calls it took.
class VersionBump {
 public:
  VersionBump(const Schema& schema, const KrValue* args) {
    ForEachWrittenTensor(schema, args, [&](const KrTensor* tensor) {
      KrStorage* storage = tensor->storage;
      before_.push_back({tensor, storage, __atomic_load_n(&storage->version, __ATOMIC_RELAXED)});
    });
  }

  // Threads may write to separate parts of one storage.
  void Commit() const {
    for (const auto& [tensor, storage, old] : before_) {
      // A kernel may have moved the tensor to another storage, and freed this one.
      if (tensor->storage != storage) continue;
      // If it has moved on meanwhile, it may now come back to a number that it has had.
      if (__atomic_load_n(&storage->version, __ATOMIC_RELAXED) != old) {
        __atomic_fetch_add(&storage->uncounted_writes, 1, __ATOMIC_RELAXED);
      }
      __atomic_store_n(&storage->version, old + 1, __ATOMIC_RELAXED);
    }
  }

 private:
  struct Written {
    const KrTensor* tensor;
    KrStorage* storage;
    uint64_t version;
  };

  absl::InlinedVector<Written, 2> before_;
};

bool MustCopy(KrOverlap overlap, const Kernel* kernel) {
  return overlap == KR_OVERLAP_PARTIAL ||
         (overlap == KR_OVERLAP_SAME && (kernel == nullptr || !kernel->Has(KR_KERNEL_IN_PLACE)));
}

// Lets the origin's kernel write straight to the destination, if that is safe.
bool LaunchInto(KrTensor* destination, const DispatchTable& origin, HostCall& call,
                const KrValue* args, const KrValue& planned) {
  const KrTensor* result = planned.as.tensor;
  if (DTypeOf(destination) != DTypeOf(result) ||
      !Known(Equal(ShapeOf(destination), ShapeOf(result)))) {
    return false;
  }
  Refusal refusal;
  for (const Kernel* kernel : KernelsFor(origin, call.device)) {
    if (!Accepts(*kernel, origin, call, args, &planned, refusal)) continue;
    bool safe = !kernel->Has(KR_KERNEL_MAKES_RESULTS) &&
                (kernel->Has(KR_KERNEL_STRIDED_RESULTS) || SameStrides(destination, result));
    ForEachTensor(ArgsOf(call, args), [&](const KrTensor* input) {
      safe = safe && !MustCopy(Overlap(destination, input), kernel);
    });
    KrValue borrowed = kr_tensor(destination);
    return safe && Launch(*kernel, origin, call, args, &borrowed, refusal);
  }
  return false;
}

// An in-place or out= form.
void ExecuteWritingForm(const Schema& schema, const HostCall& outer, const KrValue* args,
                        KrValue* results) {
  KrTensor* destination = args[0].as.tensor;
  const DispatchTable& origin = TableOf(schema.origin);
  const KrValue* origin_args = OriginArgs(schema, args);
  HostCall call(origin, outer.device, outer.dtypes);
  Results result(1);
  if (origin.rule == nullptr) {
    Compute(origin, call, origin_args, result.data());
  } else {
    RunRule(origin, call, origin_args, result.data());
  }
  CheckDestination(schema, destination, result[0].as.tensor);
  if ((destination->numel != 0 || (schema.tags & KR_OP_CHECKS_DATA) != 0) &&
      (origin.rule == nullptr || !LaunchInto(destination, origin, call, origin_args, result[0]))) {
    if (origin.rule != nullptr) Compute(origin, call, origin_args, result.data());
    CopyInto(destination, result[0]);
  }
  results[0] = kr_tensor(Tensor::Share(destination).Release());
}

// Any other write. Inputs that overlap what is written are copied first.
[[gnu::always_inline]] inline void ExecuteWrite(const DispatchTable& table, HostCall& call,
                                                const KrValue* args, KrValue* results) {
  const Schema& schema = *table.schema;
  if (table.rule != nullptr) RunRule(table, call, args, results);
  // One kernel that copes with overlap is not enough: it may decline.
  const auto kernels = KernelsFor(table, call.device);
  const Kernel* only = kernels.size() == 1 && table.decomposition == nullptr ? kernels[0] : nullptr;
  const auto is_hazard = [&](const KrTensor* input) {
    bool hazard = false;
    ForEachWrittenTensor(schema, args, [&](const KrTensor* written) {
      hazard |= MustCopy(Overlap(written, input), only);
    });
    return hazard;
  };
  StagedArguments staged(ArgsOf(call, args));
  for (int i = 0; i < schema.num_args; ++i) {
    if (((schema.mutated_args >> i) & 1) != 0) continue;
    staged.ReplaceTensors(
        i, [&](KrTensor* input) { return is_hazard(input) ? RowMajorCopy(input) : nullptr; });
  }
  Compute(table, call, staged.data(), results);
}

[[gnu::noinline]] void ExecuteMutating(const DispatchTable& table, HostCall& call,
                                       const KrValue* args, KrValue* results) {
  const Schema& schema = *table.schema;
  if ((schema.tags & KR_OP_IN_PLACE_VIEW) != 0) {
    // It touches no data, so it needs no driver, and its kernel is one for every device.
    if (table.rule != nullptr) RunRule(table, call, args, results);
    if (table.generic_kernel == nullptr)
      Fail(KR_ERROR_NOT_IMPLEMENTED, "the operator has no kernel");
    RunKernel(*table.generic_kernel, call, args, results);
    return;
  }
  CheckWritable(schema, args);
  const VersionBump bump(schema, args);
  if (schema.form != KR_FORM_PLAIN && KernelsFor(table, call.device).empty()) {
    ExecuteWritingForm(schema, call, args, results);
  } else {
    ExecuteWrite(table, call, args, results);
  }
  bump.Commit();
}

Value Specialized(const KrValue& value) {
  if (IsSymbolic(value)) {
    Value number;
    Check(value.as.sym->table->specialize(value.as.sym, number.Out()));
    return number;
  }
  if (!HasItems(value)) return Value::Copy(value);
  KrValue copy =
      Value::List(value.count, [&](size_t i) { return Specialized(value.as.items[i]); }).Release();
  copy.tag = value.tag;
  return Value::Adopt(copy);
}

}  // namespace

void Compute(const DispatchTable& table, HostCall& call, const KrValue* args, KrValue* results) {
  const std::span<const Kernel* const> kernels = KernelsFor(table, call.device);
  if (table.rule != nullptr && NothingToCompute(*table.schema, args, results)) [[unlikely]] {
    ForEachTensor({results, static_cast<size_t>(call.num_results)}, AllocateResult);
    return;
  }
  Refusal refusal;
  TryInTurn(kernels, refusal, table, call, args, results);
}

void ExecuteOn(const DispatchTable& table, HostCall& call, const KrValue* args, KrValue* results) {
  const uint64_t tags = table.schema->tags;
  if ((tags & KR_OP_MUTATES) != 0) {
    ExecuteMutating(table, call, args, results);
    return;
  }
  if (table.rule != nullptr || (tags & KR_OP_VIEW) != 0) {
    RunRule(table, call, args, results);
    if ((tags & KR_OP_VIEW) != 0) return;
  }
  Compute(table, call, args, results);
}

void RecoverFromDirect(KrError* error, const DispatchTable& table, HostCall& call,
                       const KrValue* args, KrValue* results) {
  if (error->code != KR_ERROR_DECLINED) ThrowFrom(*table.direct_kernel, error);
  Refusal refusal;
  refusal.declined.reset(error);
  TryInTurn(KernelsFor(table, call.device).subspan(1), refusal, table, call, args, results);
}

void ExecuteUnusual(const DispatchTable& table, HostCall& call, const KrValue* args,
                    KrValue* results) {
  const Schema& schema = *table.schema;
  const bool needs_data = (schema.tags & (KR_OP_VIEW | KR_OP_IN_PLACE_VIEW)) == 0;
  // A view of a tensor with no data may have symbolic sizes.
  const KrTensor* viewed = needs_data || schema.num_args == 0 ? nullptr : TensorOf(args[0]);
  if (viewed != nullptr && !HasData(viewed)) return ExecuteOn(table, call, args, results);
  Arguments numbers;
  for (int i = 0; i < schema.num_args; ++i) {
    ForEachTensor(args[i], [&](KrTensor* tensor) {
      if (needs_data && !HasData(tensor)) {
        Fail((schema.tags & KR_OP_SHARES_DATA) != 0 ? KR_ERROR_BUFFER : KR_ERROR_DATA_DEPENDENT,
             "argument '", schema.args[i].name, "' of shape ", ShapeOf(tensor), " has no data");
      }
      __atomic_store_n(&tensor->dl.data, tensor->storage->data, __ATOMIC_RELAXED);
    });
    numbers.Append(Specialized(args[i]));
  }
  ExecuteOn(table, call, numbers.data(), results);
}

}  // namespace keyrail::core
