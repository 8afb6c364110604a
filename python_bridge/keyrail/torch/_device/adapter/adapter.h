// The adapter makes Keyrail's devices PyTorch's device "keyrail", in the PrivateUse1 slot. It is a
// Keyrail plugin that links libtorch, so building.py compiles it for the user's PyTorch.
//
// A tensor there is an ordinary one of PyTorch's, whose storage holds a storage of Keyrail's. Views
// stay PyTorch's business. Any other call replays a graph that recipes.py has traced for it.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "keyrail/sdk/plugin.h"

namespace keyrail::pytorch {

using Stack = std::vector<c10::IValue>;

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DispatchKey kDeviceKey = c10::DispatchKey::PrivateUse1;

// PyTorch frees tensors until the very end of the process, so no state is ever destroyed.
template <typename T>
T& Immortal() {
  static T* const state = new T();
  return *state;
}

// ---- devices.cc

void AddDevice(const KrDevice* device);
c10::DeviceIndex DeviceCount();
// A negative index means the thread's current device.
const KrDevice* DeviceAt(c10::DeviceIndex index);
c10::Device TorchDevice(const KrDevice* device);
void SetFirstDevice(c10::DeviceIndex index);
void RegisterDevices();
// PyTorch would run a backward pass on a thread of its own, where this thread's modes and
// `no_fallback` do not hold. Devices queue their work, so that thread would gain nothing.
void KeepBackwardOnThisThread();

// ---- generators.cc

const at::Generator& DefaultGenerator(c10::DeviceIndex index);
at::Generator NewGenerator(c10::DeviceIndex index);
// A number of 62 bits, from which one call makes all its draws.
int64_t TakeSeed(const std::optional<at::Generator>& given, const KrDevice* device);

// ---- memory.cc

c10::Allocator* Allocator();
void ResizeStorage(const c10::Storage& storage, size_t nbytes);
KrDType KeyrailDType(c10::ScalarType type);  // KR_DTYPE_NONE if Keyrail lacks it.
// The same memory, for a tensor on the device or the CPU. A dtype that Keyrail lacks comes as bits.
Tensor ToKeyrail(const c10::TensorImpl& tensor);
at::Tensor ToTorch(const KrTensor* tensor);

// ---- pinned.cc

c10::Allocator* PinnedAllocator();
void RegisterPinnedAllocator();
bool IsPinned(const void* data);

// ---- collectives.cc

void RegisterCollectives(torch::Library& library);

// ---- tensors.cc

void RegisterTensorKernels(torch::Library& library, torch::Library& autograd);
// For an operator that touches no element, so that the CPU's kernel serves.
void RunMetadataKernel(const c10::OperatorHandle& op, Stack* stack);

// ---- eager.cc

void Replay(const c10::OperatorHandle& op, Stack* stack);
// The autograd kernel of a composite, which stays whole unless a gradient needs its parts.
void ReplayOrDecompose(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
void KeepRecipe(KrCall& call, const KrValue* args, KrValue* results);
void ForgetRecipes();

// ---- fallback.cc

// `device` is where the call belongs.
void RunOnCpu(const c10::OperatorHandle& op, const KrDevice* device, Stack* stack);

// ---- autocast.cc

torch::CppFunction AutocastKernel(std::string_view policy);

// ---- python.cc

// Calls an operator that slot.py defines, with none of the thread's modes and settings.
void CallPython(const char* name, Stack& stack);
// Has Python raise it, since only there can one error have several classes.
[[noreturn]] void Raise(Error& error);
void RethrowPending(KrCall& call, const KrValue* args, KrValue* results);

// Every way in from PyTorch goes through this.
template <typename Body>
decltype(auto) ForPyTorch(Body&& body) {
  try {
    return body();
  } catch (Error& error) {
    Raise(error);
  }
}

// ---- For every kernel

inline bool IsOnDevice(const at::Tensor& tensor) { return tensor.device().type() == kDeviceType; }

inline bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Calls `visit(const at::Tensor&)` on a tensor, or on each one in a list.
template <typename Visit>
void ForEachTorchTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) ForEachTorchTensor(item, visit);
  }
}

// A copy of the value, in which each tensor is replaced by `replace(const at::Tensor&)`.
template <typename Replace>
c10::IValue MapTorchTensors(const c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) items.push_back(MapTorchTensors(item, replace));
  return items;
}

// The argument that a result of the operator is, or -1 if the result is new.
inline int AliasedArgument(const c10::FunctionSchema& schema, const c10::Argument& result) {
  for (int i = 0; result.alias_info() != nullptr && i < std::ssize(schema.arguments()); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->beforeSets() == result.alias_info()->beforeSets()) return i;
  }
  return -1;
}

// Gives an `out=` argument the value, and its shape.
void FillOut(const at::Tensor& out, const at::Tensor& value);

}  // namespace keyrail::pytorch
