#include "plugins/fake/known_values.h"

#include <algorithm>
#include <vector>

namespace keyrail::fake {
namespace {

// A view can repeat a few known elements more often than the host could visit them.
constexpr int64_t kMaxViewedElements = kMaxKnownElements * kMaxKnownElements;

// Shadows outlive modes, as fakes do, so their attachment has an immortal owner.
struct ShadowSlot {
  static constexpr char kTypeName[] = "known values";
};

KrObject* Slot() {
  static KrObject* const owner = MakeObject<ShadowSlot>().Release();
  return owner;
}

bool IsKnown(KrTensor* tensor) { return GetAttachment(tensor->storage, Slot())->tag != KR_NONE; }

// Computing with a symbol would fix its value.
bool HasSymbols(const KrValue& value) {
  if (value.tag == KR_TENSOR) return (value.as.tensor->flags & KR_TENSOR_SYMBOLIC) != 0;
  return IsSymbolic(value) || std::ranges::any_of(ItemsOf(value), HasSymbols);
}

bool OperandsAreKnown(const KrCall& call, const KrValue* args) {
  if (IsLiteral(call.op, args)) return true;
  // A program's own kernel may have effects, or be slow, and its author expects it not to run.
  if (HasTag(call.op, KR_OP_RANDOM) || call.op->schema->plugin == nullptr) return false;
  bool any = false;
  bool all = true;
  ForEachTensor(ArgsOf(call, args), [&](KrTensor* tensor) {
    any = true;
    all = all && (HasData(tensor) || (IsKnown(tensor) && tensor->numel <= kMaxViewedElements));
  });
  return any && all && std::ranges::none_of(ArgsOf(call, args), HasSymbols);
}

Tensor ShadowOf(KrTensor* tensor) {
  if (HasData(tensor)) return Tensor::Share(tensor);
  const Value shadow = GetAttachment(tensor->storage, Slot());
  Tensor view;
  Check(api->tensor_view(shadow->as.storage, &tensor->layout, 0, view.Out()));
  return view;
}

void RunOnShadows(const KrCall& call, const KrValue* args, KrValue* results) {
  Arguments shadows;
  for (const KrValue& arg : ArgsOf(call, args)) {
    shadows.Append(arg.tag == KR_DEVICE ? Value::Adopt(kr_device(api->device_host()))
                                        : MapTensors(arg, ShadowOf));
  }
  const ExcludeScope no_modes(~uint64_t{0});
  Continue(call, shadows.data(), results);
}

// False if the host has no way to run the operator. Any other error is eager's too.
bool TryRunOnShadows(const KrCall& call, const KrValue* args, KrValue* results) {
  try {
    RunOnShadows(call, args, results);
    return true;
  } catch (const Error& error) {
    const KrErrorCode code = error.code();
    if (code != KR_ERROR_NOT_IMPLEMENTED && code != KR_ERROR_DEVICE && code != KR_ERROR_MEMORY)
      throw;
    return false;
  }
}

}  // namespace

bool IsLiteral(const KrOp* op, const KrValue* args) {
  return HasTag(op, KR_OP_LITERAL) && HasData(args[0].as.tensor);
}

bool ComputeKnownValues(const KrCall& call, const KrValue* args, const KrValue* results) {
  if (!OperandsAreKnown(call, args)) return false;
  const bool dynamic = HasTag(call.op, KR_OP_DYNAMIC_SHAPE);
  bool small = true;
  std::vector<KrTensor*> fakes;
  ForEachTensor(std::span(results, call.num_results), [&](KrTensor* fake) {
    small = small && (dynamic || Known(Size(fake->numel) <= kMaxKnownElements));
    fakes.push_back(fake);
  });
  Results computed(call.num_results);
  if (!small || !TryRunOnShadows(call, args, computed.data())) return false;
  size_t next = 0;
  ForEachTensor(computed.span(), [&](KrTensor* real) {
    KrTensor* fake = fakes.at(next++);
    if ((fake->flags & KR_TENSOR_SYMBOLIC) != 0) {  // Its size turns out to be known.
      const Tensor sized = NewTensor(fake->device, real->layout, KR_STORAGE_NO_DATA);
      Check(api->tensor_set_view(fake, sized->storage, &sized->layout, 0));
      if (real->numel > kMaxKnownElements) return;
    }
    // One rule laid out both, so the bytes lie alike.
    SetAttachment(fake->storage, Slot(), kr_storage(real->storage));
  });
  return true;
}

void ForgetKnownValues(KrStorage* storage) { SetAttachment(storage, Slot(), kr_none()); }

bool ReadKnownValues(const KrCall& call, const KrValue* args, KrValue* results) {
  return OperandsAreKnown(call, args) && TryRunOnShadows(call, args, results);
}

}  // namespace keyrail::fake
