// torch.autocast on the device. operators.py says which operator has which policy.
#include "adapter.h"

// Their header includes every operator's, which would double the time to compile the adapter.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace keyrail::pytorch {
namespace {

enum class Policy { kLower, kSingle, kWidest };

c10::ScalarType TargetType(Policy policy, std::span<const c10::IValue> args) {
  if (policy == Policy::kSingle) return c10::kFloat;
  const c10::ScalarType lower = at::autocast::get_autocast_dtype(kDeviceType);
  bool are_all_lower = true;
  for (const c10::IValue& value : args) {
    ForEachTorchTensor(value, [&](const at::Tensor& tensor) {
      const c10::ScalarType type = tensor.scalar_type();
      are_all_lower &= type == lower || type == c10::kDouble || !tensor.is_floating_point();
    });
  }
  return policy == Policy::kLower || are_all_lower ? lower : c10::kFloat;
}

template <Policy kPolicy>
void CastAndCall(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto args = std::span(*stack).last(op.schema().arguments().size());
  const c10::ScalarType type = TargetType(kPolicy, args);
  for (c10::IValue& value : args) {
    value = MapTorchTensors(value, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, kDeviceType);
    });
  }
  op.callBoxed(stack);
}

}  // namespace

torch::CppFunction AutocastKernel(std::string_view policy) {
  using torch::CppFunction;
  if (policy == "lower") return CppFunction::makeFromBoxedFunction<CastAndCall<Policy::kLower>>();
  if (policy == "widest") return CppFunction::makeFromBoxedFunction<CastAndCall<Policy::kWidest>>();
  return CppFunction::makeFromBoxedFunction<CastAndCall<Policy::kSingle>>();
}

}  // namespace keyrail::pytorch
