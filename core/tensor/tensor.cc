#include "core/tensor/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/base/object.h"
#include "core/dispatch/thread_state.h"
#include "core/tensor/claim.h"

namespace keyrail::core {
namespace {

// What follows from a layout.
struct Extent {
  KrSize numel;
  KrSize lowest;  // In elements from the first; 0 if it is empty.
  KrSize highest;
  uint32_t flags;
};

[[noreturn, gnu::cold]] void FailTooLarge(const KrLayout& layout) {
  const Sizes shape(layout.shape, layout.ndim);
  for (const Size size : shape) {
    if (size.Hint().value_or(0) < 0 || Known(size < 0))
      Fail(KR_ERROR_VALUE, "shape ", shape, " has a negative size");
  }
  const std::string strides =
      layout.strides != nullptr ? Concat(" with strides ", Sizes(layout.strides, layout.ndim)) : "";
  Fail(KR_ERROR_VALUE, "a ", DTypeName(layout.dtype), " tensor of shape ", shape, strides,
       " is too large: its size in bytes overflows");
}

// Every byte count that can be derived from a valid layout fits in 62 bits, so the rest of the
// runtime needs no overflow checks.
constexpr int64_t kMaxBytes = -(KR_SIZE_MIN + 1);

// Validates any layout of numbers, an empty one too, and copies its shape and strides.
Extent MeasureNumbers(const KrLayout& layout, KrSize* shape, KrSize* strides) {
  const int64_t limit = kMaxBytes / ItemSize(layout.dtype);
  const auto checked = [&](Size size) {
    if (std::abs(size.raw()) > limit) FailTooLarge(layout);
    return size;
  };
  checked(layout.offset);
  Size numel = 1;
  Size dense = 1;
  Size lowest = 0;
  Size highest = 0;
  bool contiguous = true;
  for (int i = layout.ndim - 1; i >= 0; --i) {
    const Size size = checked(shape[i] = layout.shape[i]);
    const Size stride =
        checked(strides[i] = layout.strides != nullptr ? layout.strides[i] : dense.raw());
    if (size.raw() < 0) FailTooLarge(layout);
    contiguous &= size.raw() == 1 || stride.raw() == dense.raw();
    (stride.raw() < 0 ? lowest : highest) += Max(size - 1, 0) * stride;
    numel *= size;
    dense = checked(dense * Max(size, 1));
  }
  checked(highest - lowest + 1);
  if (numel.raw() == 0) return {0, 0, -1, KR_TENSOR_CONTIGUOUS};
  return {numel.raw(), lowest.raw(), highest.raw(),
          contiguous ? uint32_t{KR_TENSOR_CONTIGUOUS} : 0};
}

// Its reach is left out: few callers need it, and `ReachOf` gives it.
Extent MeasureSymbols(const KrLayout& layout, KrSize* shape, KrSize* strides) {
  Size numel = 1;
  Size dense = 1;
  for (int i = layout.ndim - 1; i >= 0; --i) {
    const Size size = shape[i] = layout.shape[i];
    if (!Require(size >= 0)) FailTooLarge(layout);
    strides[i] = layout.strides != nullptr ? layout.strides[i] : dense.raw();
    numel *= size;
    if (layout.strides == nullptr && i > 0) dense *= Max(size, 1);
  }
  return {numel.raw(), 0, 0, KR_TENSOR_SYMBOLIC};
}

Extent Measure(const KrLayout& layout, KrSize* shape, KrSize* strides) try {
  const auto has_symbols = [&](const KrSize* sizes) {
    return sizes != nullptr && std::any_of(sizes, sizes + layout.ndim, kr_size_is_symbolic);
  };
  const bool symbolic = kr_size_is_symbolic(layout.offset) || has_symbols(layout.shape) ||
                        has_symbols(layout.strides);
  return (symbolic ? MeasureSymbols : MeasureNumbers)(layout, shape, strides);
} catch (const Error& error) {
  if (error.code() == KR_ERROR_VALUE || error.code() == KR_ERROR_OVERFLOW) FailTooLarge(layout);
  throw;
}

// The same for the everyday layout, which has elements, no symbols, and numbers so far from the
// limits that little needs checking. False for any other.
[[gnu::always_inline]] inline bool MeasureEveryday(const KrLayout& layout, KrSize* shape,
                                                   KrSize* strides, Extent& extent) {
  constexpr int kBits = 48;
  int64_t dense = 1;
  int64_t lowest = 0;
  int64_t highest = 0;
  int64_t gaps = 0;
  for (int64_t i = layout.ndim - 1; i >= 0; --i) {
    const int64_t size = shape[i] = layout.shape[i];
    const int64_t stride = strides[i] = layout.strides != nullptr ? layout.strides[i] : dense;
    int64_t reach = 0;
    if (size <= 0 || __builtin_mul_overflow(size, stride, &reach) ||
        static_cast<uint64_t>(reach >> kBits) + 1 > 1) {
      return false;
    }
    if (size == 1) continue;
    (stride < 0 ? lowest : highest) += reach - stride;
    gaps |= stride ^ dense;
    if (__builtin_mul_overflow(dense, size, &dense)) return false;
  }
  extent = {dense, lowest, highest, gaps == 0 ? uint32_t{KR_TENSOR_CONTIGUOUS} : 0};
  return (dense | layout.offset) >> kBits == 0;
}

template <typename Visit>
[[gnu::noinline]] void ForEachSize(const KrTensor& tensor, Visit visit) {
  std::for_each_n(tensor.layout.shape, 2 * tensor.layout.ndim, visit);
  visit(tensor.layout.offset);
  visit(tensor.numel);
}

void DestroyTensor(KrObject* self) {
  TensorImpl& tensor = Impl(reinterpret_cast<KrTensor*>(self));
  std::destroy_at(&tensor.attachments);
  if ((tensor.flags & KR_TENSOR_SYMBOLIC) != 0) ForEachSize(tensor, ReleaseSize);
  if (tensor.layout.shape != tensor.inline_sizes) delete[] tensor.layout.shape;
  Release(AsObject(tensor.storage));
}

void VisitTensor(KrObject* self, KrVisitor visitor, void* context) {
  visitor(&reinterpret_cast<KrTensor*>(self)->storage->object, context);
  Attachments::Of(self).Visit(visitor, context);
}

[[gnu::always_inline]] inline TensorImpl* NewBlankTensor() {
  auto* tensor = new (ThisThread().tensors.Take(sizeof(TensorImpl))) TensorImpl;
  tensor->object = ObjectHead(&kTensorType);
  tensor->layout.shape = tensor->inline_sizes;
  tensor->storage = nullptr;
  tensor->keys = 0;
  tensor->flags = 0;
  tensor->binding = nullptr;
  return tensor;
}

// `sizes` holds the shape, then the strides.
[[gnu::always_inline]] inline void SetLayout(KrTensor& tensor, const KrLayout& layout,
                                             KrSize* sizes, const Extent& extent) {
  const int ndim = layout.ndim;
  const KrDType dtype = layout.dtype;
  const KrSize offset = layout.offset;
  const DTypeInfo& info = kDTypes[dtype];
  tensor.layout = {ndim, dtype, sizes, sizes + ndim, offset};
  tensor.numel = extent.numel;
  tensor.flags = extent.flags;
  tensor.itemsize = info.itemsize;
  tensor.dl.ndim = ndim;
  tensor.dl.dtype = ToDLDataType(dtype);
  tensor.dl.shape = sizes;
  tensor.dl.strides = sizes + ndim;
  tensor.dl.byte_offset = static_cast<uint64_t>(offset) * info.itemsize;
}

// Gives a blank tensor the layout if it is an everyday one.
[[gnu::always_inline]] inline bool SetEverydayLayout(TensorImpl& tensor, const KrLayout& layout,
                                                     Extent& extent) {
  KrSize* sizes = tensor.inline_sizes;
  if (static_cast<uint32_t>(layout.ndim) > TensorImpl::kInlineRank || !IsDType(layout.dtype) ||
      !MeasureEveryday(layout, sizes, sizes + layout.ndim, extent)) [[unlikely]] {
    return false;
  }
  SetLayout(tensor, layout, sizes, extent);
  return true;
}

Extent SetAnyLayout(TensorImpl& tensor, const KrLayout& layout) {
  const int ndim = layout.ndim;
  if (ndim < 0 || ndim > KR_MAX_RANK)
    Fail(KR_ERROR_VALUE, "a tensor has 0 to 64 dimensions, not ", ndim);
  if (!IsDType(layout.dtype)) Fail(KR_ERROR_TYPE, "there is no dtype number ", layout.dtype);
  KrSize* sizes =
      ndim <= TensorImpl::kInlineRank ? tensor.inline_sizes : new KrSize[size_t{2} * ndim];
  tensor.layout.shape = sizes;
  const Extent extent = Measure(layout, sizes, sizes + ndim);
  SetLayout(tensor, layout, sizes, extent);
  if ((extent.flags & KR_TENSOR_SYMBOLIC) != 0) {
    ForEachSize(tensor, RetainSize);
    tensor.dl.shape = tensor.dl.strides = nullptr;
    tensor.dl.byte_offset = 0;
  }
  return extent;
}

inline void Bind(KrTensor& tensor, KrStorage* owned) {
  tensor.storage = owned;
  tensor.device = owned->device;
  tensor.dl.data = owned->data;
  tensor.dl.device = owned->device->dl;
}

[[noreturn, gnu::cold]] void FailOutside(const KrTensor* view, const KrStorage& storage) {
  Fail(KR_ERROR_VALUE, "a view of shape ", ShapeOf(view), ", strides ", StridesOf(view),
       " and offset ", Size(view->layout.offset), " reaches outside its storage of ",
       Size(storage.nbytes) / view->itemsize, " elements");
}

// Returns the size of a storage that just holds it.
[[gnu::noinline]] KrSize SetAnyLayoutOfNew(TensorImpl& tensor, const KrLayout& layout) {
  const Extent extent = SetAnyLayout(tensor, layout);
  Reach reach = {extent.lowest, extent.highest};
  if ((tensor.flags & KR_TENSOR_SYMBOLIC) != 0) {
    if (layout.strides == nullptr)
      return ((Size(layout.offset) + tensor.numel) * tensor.itemsize).raw();
    const Size has_elements = Min(Size(tensor.numel), 1);
    reach = ReachOf(tensor);
    reach = {reach.lowest * has_elements, (reach.highest + 1) * has_elements - 1};
  }
  if (!Require(reach.lowest + layout.offset >= 0)) {
    Fail(KR_ERROR_VALUE, "strides ", StridesOf(&tensor), " reach back before offset ",
         Size(layout.offset));
  }
  return ((reach.highest + layout.offset + 1) * tensor.itemsize).raw();
}

inline bool IsInside(const KrTensor& view, const Extent& extent, const KrStorage& storage) {
  const int64_t offset = view.layout.offset;
  return offset + extent.lowest >= 0 &&
         (extent.numel == 0 || (offset + extent.highest + 1) * view.itemsize <= storage.nbytes);
}

[[gnu::noinline]] void SetAnyLayoutOfView(TensorImpl& view, const KrLayout& layout,
                                          const KrStorage& storage) {
  const Extent extent = SetAnyLayout(view, layout);
  if ((view.flags & KR_TENSOR_SYMBOLIC) == 0 && !kr_size_is_symbolic(storage.nbytes)) {
    if (!IsInside(view, extent, storage)) FailOutside(&view, storage);
  } else if ((storage.flags & KR_STORAGE_NO_DATA) == 0) {
    Fail(KR_ERROR_DATA_DEPENDENT, "a tensor with data cannot have symbolic sizes");
  }
  // The rules of views keep symbolic layouts in bounds; proving it again would only add guards.
}

}  // namespace

const KrObjectType kTensorType = {sizeof(KrObjectType), "tensor", DestroyTensor, VisitTensor};

ByteSpan SpanOf(const KrTensor& tensor) {
  const KrLayout& layout = tensor.layout;
  ByteSpan span = {layout.offset, layout.offset + 1};
  for (int i = 0; i < layout.ndim; ++i) {
    (layout.strides[i] < 0 ? span.begin : span.end) += (layout.shape[i] - 1) * layout.strides[i];
  }
  return {span.begin * tensor.itemsize, span.end * tensor.itemsize};
}

Reach ReachOf(const KrTensor& tensor) {
  Reach reach = {0, 0};
  for (int i = 0; i < RankOf(&tensor); ++i) {
    const Size stride = StridesOf(&tensor)[i];
    const Size steps = ShapeOf(&tensor)[i] - 1;
    reach = {reach.lowest + steps * Min(stride, 0), reach.highest + steps * Max(stride, 0)};
  }
  return reach;
}

Tensor MakeTensor(const KrDevice* device, const KrLayout& layout, uint32_t storage_flags) {
  if (device == nullptr) [[unlikely]] {
    Fail(KR_ERROR_DEVICE, "no device is loaded");
  }
  Tensor tensor = Tensor::Adopt(NewBlankTensor());
  TensorImpl& impl = Impl(tensor.get());
  Extent extent;
  const KrSize nbytes = SetEverydayLayout(impl, layout, extent) && extent.lowest == 0
                            ? (impl.layout.offset + extent.highest + 1) * impl.itemsize
                            : SetAnyLayoutOfNew(impl, layout);
  Bind(impl, NewDatalessStorage(device, nbytes).Release());
  if ((storage_flags & KR_STORAGE_NO_DATA) == 0) AllocateResult(&impl);
  return tensor;
}

Tensor MakeView(KrStorage* storage, const KrLayout& layout, uint32_t flags) {
  Tensor view = Tensor::Adopt(NewBlankTensor());
  TensorImpl& impl = Impl(view.get());
  Extent extent;
  if (!SetEverydayLayout(impl, layout, extent) || !IsInside(impl, extent, *storage)) [[unlikely]] {
    SetAnyLayoutOfView(impl, layout, *storage);
  }
  impl.flags |= flags & KR_TENSOR_READ_ONLY;
  kr_retain(&storage->object);
  Bind(impl, storage);
  return view;
}

void SetView(KrTensor* tensor, KrStorage* storage, const KrLayout& layout, uint32_t flags) {
  // Trades places with a new view, which then takes the old layout and storage to its grave.
  const Tensor fresh = MakeView(storage, layout, flags);
  const Claim claim(kr_tensor(tensor));
  TensorImpl& a = Impl(tensor);
  TensorImpl& b = Impl(fresh.get());
  std::swap(a.dl, b.dl);
  std::swap(a.layout, b.layout);
  std::swap(a.numel, b.numel);
  std::swap(a.storage, b.storage);
  std::swap(a.device, b.device);
  std::swap(a.flags, b.flags);
  std::swap(a.itemsize, b.itemsize);
  std::swap(a.inline_sizes, b.inline_sizes);
  for (TensorImpl* impl : {&a, &b}) {
    if (impl->layout.ndim > TensorImpl::kInlineRank) continue;
    KrSize* shape = impl->inline_sizes;
    impl->layout.shape = shape;
    impl->layout.strides = shape + impl->layout.ndim;
    if ((impl->flags & KR_TENSOR_SYMBOLIC) != 0) continue;
    impl->dl.shape = shape;
    impl->dl.strides = shape + impl->layout.ndim;
  }
}

void AllocateResultAs(KrTensor* tensor, const int64_t* shape) {
  const Tensor sized =
      MakeTensor(tensor->device, {tensor->layout.ndim, tensor->layout.dtype, shape, nullptr, 0});
  SetView(tensor, sized->storage, sized->layout, 0);
}

}  // namespace keyrail::core
