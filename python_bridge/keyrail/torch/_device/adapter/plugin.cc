// What the Python half calls: Keyrail's services `torch_adapter::*`. They take PyTorch's tensors
// and generators as the addresses in their `_cdata`, so that the adapter needs no Python headers.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include <map>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

using torch::CppFunction;

// A registration lasts as long as its library.
torch::Library& LibraryFor(const std::string& name_space, c10::DispatchKey key) {
  auto& libraries = Immortal<std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>>();
  return libraries
      .try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, "keyrail", 0)
      .first->second;
}

// Another operator may be defined at the address of one that is gone.
class ForgetRemovedOperators final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override { ForgetRecipes(); }
};

// PyTorch's choice for the CPU. Elsewhere it refuses a mask whose last axis is broadcast, as those
// of Transformers are, though our attention takes any strides.
int64_t ChooseAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                        std::optional<double> scale, bool enable_gqa) {
  const auto suits = [&](int64_t axis) {
    const c10::SymInt size = axis < 3 ? query.sym_size(axis) : key.sym_size(2);
    return mask->sym_size(axis) == size || mask->sym_size(axis) == 1;
  };
  const bool is_harmless = mask && mask->dim() == 4 && query.dim() == 4 && key.dim() == 4 &&
                           !mask->requires_grad() && mask->sym_stride(3) != 1 && suits(0) &&
                           suits(1) && suits(2) && suits(3);
  return at::native::_fused_sdp_choice_cpp(query, key, value, is_harmless ? std::nullopt : mask,
                                           dropout, is_causal, scale, enable_gqa);
}

void TakeSlot(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {
  RegisterDevices();
  RegisterTensorKernels(LibraryFor("aten", kDeviceKey),
                        LibraryFor("aten", c10::DispatchKey::AutogradPrivateUse1));
  RegisterCollectives(LibraryFor("c10d", kDeviceKey));
  LibraryFor("_", kDeviceKey).fallback(CppFunction::makeFromBoxedFunction<Replay>());
  LibraryFor("_", c10::DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
  // The lowerings know the fused attention that PyTorch picks on the CPU.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(ChooseAttention);
  std::ignore =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().addRegistrationListener(
          std::make_unique<ForgetRemovedOperators>()));
}

void Serve(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  const std::string name(StringOf(args[0]));
  const std::string_view way = StringOf(args[1]);
  const auto serve = [&](c10::DispatchKey key, CppFunction kernel) {
    LibraryFor(name.substr(0, name.find(':')), key).impl(name.c_str(), std::move(kernel));
  };
  if (way == "metadata") {
    serve(kDeviceKey, CppFunction::makeFromBoxedFunction<RunMetadataKernel>());
  } else if (way == "replay" || way == "whole") {
    serve(kDeviceKey, CppFunction::makeFromBoxedFunction<Replay>());
  } else {
    serve(c10::DispatchKey::AutocastPrivateUse1, AutocastKernel(way));
  }
  if (way == "whole") {
    serve(c10::DispatchKey::AutogradPrivateUse1,
          CppFunction::makeFromBoxedFunction<ReplayOrDecompose>());
  }
}

template <typename T>
T& At(const KrValue& address) {
  return *reinterpret_cast<T*>(address.as.i);
}

c10::DeviceIndex IndexIn(const KrValue& value) { return static_cast<c10::DeviceIndex>(value.as.i); }

void ViewOf(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor(ToKeyrail(At<c10::TensorImpl>(args[0])).Release());
}

void ViewsOf(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const auto view = [&](size_t i) -> Value {
    return ToKeyrail(At<c10::TensorImpl>(args[0].as.items[i]));
  };
  const auto is_plain = [](const KrValue& address) {
    const c10::TensorImpl& tensor = At<c10::TensorImpl>(address);
    return tensor.device().type() == kDeviceType && !tensor.is_conj() && !tensor.is_neg();
  };
  if (std::ranges::all_of(ItemsOf(args[0]), is_plain))
    results[0] = Value::List(args[0].count, view).Release();
}

void Assign(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  At<c10::TensorImpl>(args[0]).shallow_copy_from(ToTorch(args[1].as.tensor).getIntrusivePtr());
}

void GetRandomState(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  at::Generator generator = DefaultGenerator(IndexIn(args[0]));
  const std::lock_guard lock(generator.mutex());
  results[0] = kr_uint(generator.current_seed());
  results[1] = kr_uint(generator.get_offset());
}

void SetRandomState(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  at::Generator generator = DefaultGenerator(IndexIn(args[0]));
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(args[1].as.u);
  generator.set_offset(args[2].as.u);
}

void Add(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  AddDevice(args[0].as.device);
}

void SetFirst(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  SetFirstDevice(IndexIn(args[0]));
}

void DrawSeed(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_int(TakeSeed(std::nullopt, args[0].as.device));
}

void Forget(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) { ForgetRecipes(); }

}  // namespace
}  // namespace keyrail::pytorch

KEYRAIL_PLUGIN("torch_adapter", registrar) {
  using namespace keyrail;
  using namespace keyrail::pytorch;
  const auto service = [&](const char* schema, KrKernel kernel, const char* doc) {
    registrar.Service(Concat("torch_adapter::", schema).c_str(), kernel, doc);
  };
  service("take_slot() -> ()", kKernel<TakeSlot>, "Makes PrivateUse1 Keyrail's, for good.");
  service("serve(str op, str way) -> ()", kKernel<Serve>,
          "Registers a kernel: metadata, replay, whole, or a policy of autocast.");
  service("add_device(Device device) -> ()", kKernel<Add>, "Gives it the next index.");
  service("set_first_device(int index) -> ()", kKernel<SetFirst>,
          "Makes it current on each thread that has chosen none.");
  service("view(int tensor) -> Tensor", kKernel<ViewOf>, "The same memory, as Keyrail's tensor.");
  service("views(int[] tensors) -> Any", kKernel<ViewsOf>,
          "A view of each. None if one is elsewhere, or has a sign that is not resolved.");
  service("assign(int tensor, Tensor x) -> ()", kKernel<Assign>,
          "Gives a new tensor of the device the memory, dtype and layout of x.");
  service("random_state(int index) -> (Scalar, Scalar)", kKernel<GetRandomState>,
          "The seed of a device's generator, and how many calls have drawn from it.");
  service("set_random_state(int index, Scalar seed, Scalar calls) -> ()", kKernel<SetRandomState>,
          "Puts those back.");
  service("draw_seed(Device device) -> int", kKernel<DrawSeed>,
          "Advances the device's generator, and gives a number for one call's draws.");
  service(
      "keep_recipe(Object graph, int[] variables, bool draws, bool is_symbolic, int[] counts, "
      "int[] outs) -> ()",
      kKernel<KeepRecipe>, "Answers the trace that this thread has been asked for.");
  service("forget_recipes() -> ()", kKernel<Forget>, "Has every call traced anew.");
  service("rethrow() -> ()", kKernel<RethrowPending>, "Fails with this thread's pending error.");
}
