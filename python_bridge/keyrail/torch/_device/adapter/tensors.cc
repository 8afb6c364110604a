// The few kernels that need no lowering: making, resizing, copying and reading tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/DeviceGuard.h>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

c10::Device DeviceForNewTensor(std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                               std::optional<bool> is_pinned) {
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(c10::kStrided) == c10::kStrided,
                              "Keyrail has only strided tensors");
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(c10::Device(kDeviceType));
}

at::Tensor Empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> is_pinned, std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(DeviceForNewTensor(layout, device, is_pinned));
  return at::detail::empty_generic(shape, Allocator(), c10::DispatchKeySet(kDeviceKey),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                        std::optional<c10::Device> device, std::optional<bool> is_pinned) {
  const c10::DeviceGuard guard(DeviceForNewTensor(layout, device, is_pinned));
  return at::detail::empty_strided_generic(
      shape, strides, Allocator(), c10::DispatchKeySet(kDeviceKey), c10::dtype_or_default(dtype));
}

// The CPU's kernels would grow the storage as if it were host memory, so that is done first.
void MakeRoom(const c10::Storage& storage, c10::IntArrayRef shape, c10::IntArrayRef strides,
              size_t itemsize, int64_t offset) {
  const auto is_positive = [](int64_t size) { return size > 0; };
  if (!std::ranges::all_of(shape, is_positive) || offset < 0) return;
  const auto start = static_cast<size_t>(offset);
  const size_t nbytes = strides.empty()
                            ? at::detail::computeStorageNbytesContiguous(shape, itemsize, start)
                            : at::detail::computeStorageNbytes(shape, strides, itemsize, start);
  if (nbytes > storage.nbytes()) ResizeStorage(storage, nbytes);
}

void Resize(const c10::OperatorHandle& op, Stack* stack) {
  const auto args = torch::jit::last(*stack, 3);  // self, size, memory_format
  const at::Tensor& self = args[0].toTensor();
  const at::DimVector shape = args[1].toDimVector();
  if (self.sizes() != c10::IntArrayRef(shape)) {
    MakeRoom(self.storage(), shape, {}, self.itemsize(), self.storage_offset());
  }
  RunMetadataKernel(op, stack);
}

void SetStorage(const c10::OperatorHandle& op, Stack* stack) {
  const auto args = torch::jit::last(*stack, 5);  // self, source, storage_offset, size, stride
  const at::Tensor& self = args[0].toTensor();
  const c10::Storage storage = args[1].toStorage();
  if (storage.device() == self.device()) {  // Otherwise it is refused.
    MakeRoom(storage, args[3].toDimVector(), args[4].toDimVector(), self.itemsize(),
             args[2].toInt());
  }
  RunMetadataKernel(op, stack);
}

at::Tensor& SetEmpty(at::Tensor& self) { return self.set_(self.new_empty({0})); }

bool HaveSameSigns(const at::Tensor& a, const at::Tensor& b) {
  return a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// The tensor's memory, read without the signs that PyTorch keeps beside it.
at::Tensor WithoutSigns(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.is_conj() ? tensor._conj() : tensor;
  return plain.is_neg() ? plain._neg_view() : plain;
}

void CopyBits(const at::Tensor& to, const at::Tensor& from) {
  ForPyTorch([&] {
    "copy_"_op.Invoke(ToKeyrail(*to.unsafeGetTensorImpl()), ToKeyrail(*from.unsafeGetTensorImpl()));
  });
}

// Keyrail would write to an aligned copy of misaligned memory, and PyTorch's may be copy-on-write.
bool CanBeFilled(const at::Tensor& tensor) {
  return !tensor.is_cpu() ||
         reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr()) % tensor.itemsize() == 0;
}

at::Tensor& Copy(at::Tensor& to, const at::Tensor& source, bool /*non_blocking*/) {
  for (const at::Tensor& tensor : {to, source}) {
    TORCH_CHECK_NOT_IMPLEMENTED(IsOnDevice(tensor) || tensor.is_cpu(), "cannot copy between ",
                                to.device(), " and ", source.device(), "; go through the CPU");
  }
  TORCH_CHECK(!to._is_zerotensor(), "ZeroTensors are immutable");
  if (source._is_zerotensor()) return to.zero_();
  if (to.is_same(source)) return to;
  if (source.sizes() != to.sizes()) source.expand(to.sizes());  // It raises PyTorch's error.
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, source);
  if (to.numel() == 0) return to;

  if (to.dtype() == source.dtype() && HaveSameSigns(to, source) && CanBeFilled(to)) {
    CopyBits(to, source);
  } else if (source.is_cpu()) {  // PyTorch converts on the side that it has.
    at::Tensor converted = source.new_empty(source.sizes(), to.scalar_type());
    converted._set_conj(to.is_conj());
    converted._set_neg(to.is_neg());
    CopyBits(to, converted.copy_(source));
  } else if (to.device() != source.device()) {
    const at::Tensor moved = to.new_empty(source.sizes(), source.scalar_type());
    moved._set_conj(source.is_conj());
    moved._set_neg(source.is_neg());
    CopyBits(moved, source);
    to.copy_(moved);
  } else if (to.is_conj() || to.is_neg() || source.is_conj() || source.is_neg()) {
    at::Tensor value = WithoutSigns(source);
    if (to.is_conj() != source.is_conj()) value = value.conj_physical();
    if (to.is_neg() != source.is_neg()) value = value.neg();
    WithoutSigns(to).copy_(value);
  } else {
    static const auto cast = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    Stack stack = {to, source, false};
    Replay(cast, &stack);
  }
  return to;
}

// A cast is one replay. PyTorch's own kernel makes an empty tensor, and copies to that.
void ToCopy(const c10::OperatorHandle& op, Stack* stack) {
  // self, dtype, layout, device, pin_memory, non_blocking, memory_format
  const auto args = torch::jit::last(*stack, 7);
  const at::Tensor& self = args[0].toTensor();
  const bool stays = IsOnDevice(self) && (args[3].isNone() || args[3].toDevice() == self.device());
  if (stays && !args[1].isNone()) return Replay(op, stack);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

// It may fill a tensor whose elements overlap, which no other write may.
void Fill(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& argument = (*stack)[stack->size() - op.schema().arguments().size()];
  const at::Tensor self = argument.toTensor();
  for (int64_t axis = 0; axis < self.dim(); ++axis) {
    if (self.stride(axis) == 0 && self.size(axis) > 1) {
      argument = argument.toTensor().narrow(axis, 0, 1);
    }
  }
  Replay(op, stack);
  stack->back() = self;
}

c10::Scalar ReadElement(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "cannot read an element of an empty tensor");
  const at::Tensor element = at::detail::empty_cpu({}, self.scalar_type());
  CopyBits(element, self.dim() == 0 ? self : self.as_strided({}, {}));
  return at::native::_local_scalar_dense_cpu(element);
}

bool Equal(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.device() == b.device(),
              "Cannot compare two tensors on different devices. Got: ", a.device(), " and ",
              b.device());
  return a.sizes() == b.sizes() && a.eq(b).all().item().toBool();
}

// Lets `x.data = y` move `x`. Otherwise `Module.to` makes new parameters, which unties shared
// weights and leaves an optimizer with the old ones.
bool CanTakeDataOf(const at::Tensor& self, const at::Tensor& source) {
  const auto is_ordinary = [](c10::DispatchKeySet keys) {
    return keys.has(c10::DispatchKey::CPU) || keys.has(kDeviceKey);
  };
  return (is_ordinary(self.key_set()) && is_ordinary(source.key_set())) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(source.key_set());
}

// `nn.TransformerEncoder` asks before it packs its input into a nested tensor, which we lack.
bool SuitsNestedTensor(const at::Tensor& /*x*/, const at::Tensor& /*mask*/) { return false; }

void RecordStream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}  // Keyrail notes every use.

}  // namespace

void RunMetadataKernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void FillOut(const at::Tensor& out, const at::Tensor& value) {
  if (out.sizes() != value.sizes()) out.resize_(value.sizes(), value.suggest_memory_format());
  out.copy_(value);
}

void RegisterTensorKernels(torch::Library& library, torch::Library& autograd) {
  using torch::CppFunction;
  for (torch::Library* each : {&library, &autograd}) {  // Above subclasses too, as PyTorch's is.
    each->impl("_has_compatible_shallow_copy_type", TORCH_FN(CanTakeDataOf));
  }
  library.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(SuitsNestedTensor));
  library.impl("empty.memory_format", TORCH_FN(Empty));
  library.impl("empty_strided", TORCH_FN(EmptyStrided));
  library.impl("resize_", CppFunction::makeFromBoxedFunction<Resize>());
  library.impl("set_.source_Storage_storage_offset",
               CppFunction::makeFromBoxedFunction<SetStorage>());
  library.impl("set_", TORCH_FN(SetEmpty));
  library.impl("copy_", TORCH_FN(Copy));
  library.impl("_to_copy", CppFunction::makeFromBoxedFunction<ToCopy>());
  for (const char* name : {"fill_.Scalar", "fill_.Tensor", "zero_"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<Fill>());
  }
  library.impl("_local_scalar_dense", TORCH_FN(ReadElement));
  library.impl("equal", TORCH_FN(Equal));
  library.impl("record_stream", TORCH_FN(RecordStream));
}

}  // namespace keyrail::pytorch
