// A call that cannot be traced runs in PyTorch on the CPU. If its arguments are what is wrong, that
// raises PyTorch's own error.
#include <ATen/CPUGeneratorImpl.h>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

// Batch norm writes to its statistics, although its schema does not say so.
bool MayBeWritten(const c10::Argument& argument) {
  return IsWritten(argument) || argument.name() == "running_mean" ||
         argument.name() == "running_var";
}

c10::IValue OnCpu(const c10::IValue& value, const KrDevice* device) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) {
    return at::detail::createCPUGenerator(TakeSeed(value.toGenerator(), device));
  }
  return MapTorchTensors(value, [](const at::Tensor& tensor) { return tensor.cpu(); });
}

void WriteBack(const c10::IValue& original, const c10::IValue& on_cpu) {
  if (original.isTensor() && original.toTensor().defined()) {
    FillOut(original.toTensor(), on_cpu.toTensor());
  } else if (original.isList()) {
    for (size_t i = 0; i < original.toListRef().size(); ++i) {
      WriteBack(original.toListRef()[i], on_cpu.toListRef()[i]);
    }
  }
}

bool IsGenerator(const c10::Argument& argument) {
  return *argument.type() == *c10::OptionalType::create(c10::GeneratorType::get());
}

}  // namespace

void RunOnCpu(const c10::OperatorHandle& op, const KrDevice* device, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard dtypes_are_settled(c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  const Stack args = torch::jit::pop(*stack, schema.arguments().size());
  Stack on_cpu;
  for (size_t i = 0; i < args.size(); ++i) {
    const bool draws = args[i].isNone() && IsGenerator(schema.arguments()[i]);
    on_cpu.push_back(
        OnCpu(draws ? DefaultGenerator(TorchDevice(device).index()) : args[i], device));
  }
  Stack results = on_cpu;
  op.callBoxed(results);

  const KrOp* name = nullptr;
  Check(api->op_get(c10::toString(op.operator_name()).c_str(), &name));
  Check(api->fallback_announce(device, name));
  for (size_t i = 0; i < args.size(); ++i) {
    if (MayBeWritten(schema.arguments()[i])) WriteBack(args[i], on_cpu[i]);
  }
  const auto upload = [&](const at::Tensor& tensor) { return tensor.to(TorchDevice(device)); };
  for (size_t i = 0; i < results.size(); ++i) {
    const int aliased = AliasedArgument(schema, schema.returns()[i]);
    TORCH_CHECK_NOT_IMPLEMENTED(aliased < 0 || IsWritten(schema.returns()[i]),
                                "Keyrail cannot make the view ", op.operator_name());
    stack->push_back(aliased >= 0 ? args[aliased] : MapTorchTensors(results[i], upload));
  }
}

}  // namespace keyrail::pytorch
