#include "core/tensor.h"

#include <algorithm>
#include <memory>

#include "core/object.h"
#include "core/thread_state.h"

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
    if (Known(size < 0)) Fail(KR_ERROR_VALUE, "shape ", shape, " has a negative size");
  }
  const std::string strides =
      layout.strides != nullptr ? Concat(" with strides ", Sizes(layout.strides, layout.ndim)) : "";
  Fail(KR_ERROR_VALUE, "a ", DTypeName(layout.dtype), " tensor of shape ", shape, strides,
       " is too large: its size in bytes overflows");
}

bool HasSymbols(const KrLayout& layout) {
  const auto any = [&](const KrSize* sizes) {
    return sizes != nullptr && std::any_of(sizes, sizes + layout.ndim, kr_size_is_symbolic);
  };
  return any(layout.shape) || any(layout.strides) || kr_size_is_symbolic(layout.offset);
}

[[gnu::noinline]] Extent MeasureSymbolic(const KrLayout& layout, KrSize* shape, KrSize* strides) {
  if (!HasSymbols(layout)) FailTooLarge(layout);
  Size numel = 1;
  Size dense = 1;
  Size lowest = 0;
  Size highest = 0;
  for (int i = layout.ndim - 1; i >= 0; --i) {
    const Size size = shape[i] = layout.shape[i];
    if (!Require(size >= 0)) FailTooLarge(layout);
    const Size stride = strides[i] = layout.strides != nullptr ? layout.strides[i] : dense.raw();
    (Known(stride < 0) ? lowest : highest) += (size - 1) * stride;
    numel *= size;
    dense *= Max(size, 1);
  }
  if (layout.strides == nullptr) highest = numel - 1;
  return {numel.raw(), lowest.raw(), highest.raw(), KR_TENSOR_SYMBOLIC};
}

// Validates a layout, and copies its shape and strides. Every byte count that can be derived from
// a layout that passes fits in 62 bits, so the rest of the runtime needs no overflow checks.
[[gnu::always_inline]] inline Extent Measure(const KrLayout& layout, KrSize* shape,
                                             KrSize* strides) {
  // Item sizes are powers of two.
  const int64_t limit = -(KR_SIZE_MIN + 1) >> __builtin_ctz(ItemSize(layout.dtype));
  int64_t dense = 1;
  int64_t reach[2] = {0, 0};  // Forwards and backwards.
  bool empty = false;
  bool contiguous = true;
  bool unusual = layout.offset < -limit || layout.offset > limit;
  for (int i = layout.ndim - 1; i >= 0 && !unusual; --i) {
    const int64_t size = shape[i] = layout.shape[i];
    const int64_t stride = strides[i] = layout.strides != nullptr ? layout.strides[i] : dense;
    unusual = size < 0 || stride < -limit || stride > limit;
    empty |= size == 0;
    if (size <= 1) continue;
    contiguous &= stride == dense;
    int64_t step = 0;
    int64_t& total = reach[stride < 0 ? 1 : 0];
    unusual |= __builtin_mul_overflow(dense, size, &dense) ||
               __builtin_mul_overflow(size - 1, stride, &step) ||
               __builtin_add_overflow(total, step, &total);
  }
  if (unusual || dense > limit || reach[0] >= limit || reach[1] <= reach[0] - limit) [[unlikely]] {
    return MeasureSymbolic(layout, shape, strides);
  }
  if (empty) return {0, 0, -1, KR_TENSOR_CONTIGUOUS};
  return {dense, reach[1], reach[0], contiguous ? uint32_t{KR_TENSOR_CONTIGUOUS} : 0};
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

// A tensor with its layout set and no storage yet.
[[gnu::always_inline]] inline Tensor StartTensor(const KrLayout& layout, Extent& extent) {
  const int ndim = layout.ndim;
  if (ndim < 0 || ndim > KR_MAX_RANK) [[unlikely]] {
    Fail(KR_ERROR_VALUE, "a tensor has 0 to 64 dimensions, not ", ndim);
  }
  if (!IsDType(layout.dtype)) [[unlikely]] {
    Fail(KR_ERROR_TYPE, "there is no dtype number ", layout.dtype);
  }
  auto* impl = new (ThisThread().tensors.Take(sizeof(TensorImpl))) TensorImpl;
  impl->object = ObjectHead(&kTensorType);
  impl->layout = {ndim, layout.dtype, impl->inline_sizes, nullptr, layout.offset};
  impl->storage = nullptr;
  impl->keys = 0;
  impl->flags = 0;
  impl->itemsize = ItemSize(layout.dtype);
  impl->binding = nullptr;
  Tensor tensor = Tensor::Adopt(impl);

  KrSize* shape =
      ndim <= TensorImpl::kInlineRank ? impl->inline_sizes : new KrSize[size_t{2} * ndim];
  impl->layout.shape = shape;
  impl->layout.strides = shape + ndim;
  extent = Measure(layout, shape, shape + ndim);
  impl->numel = extent.numel;
  impl->flags = extent.flags;
  impl->dl.ndim = ndim;
  impl->dl.dtype = ToDLDataType(layout.dtype);
  if ((extent.flags & KR_TENSOR_SYMBOLIC) != 0) [[unlikely]] {
    ForEachSize(*impl, RetainSize);
    impl->dl.shape = impl->dl.strides = nullptr;
    impl->dl.byte_offset = 0;
  } else {
    impl->dl.shape = shape;
    impl->dl.strides = shape + ndim;
    impl->dl.byte_offset = layout.offset * impl->itemsize;
  }
  return tensor;
}

void Bind(KrTensor& tensor, KrStorage* owned) {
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

Tensor MakeTensor(const KrDevice* device, const KrLayout& layout, uint32_t storage_flags) {
  if (device == nullptr) [[unlikely]] {
    Fail(KR_ERROR_DEVICE, "no device is loaded");
  }
  Extent extent;
  Tensor tensor = StartTensor(layout, extent);
  const Size nbytes = (Size(layout.offset) + extent.highest + 1) * tensor->itemsize;
  Bind(*tensor.get(), NewDatalessStorage(device, nbytes.raw()).Release());
  if (Known(Size(layout.offset) + extent.lowest < 0)) FailOutside(tensor.get(), *tensor->storage);
  if ((storage_flags & KR_STORAGE_NO_DATA) == 0) AllocateResult(tensor.get());
  return tensor;
}

Tensor MakeView(KrStorage* storage, const KrLayout& layout, uint32_t flags) {
  Extent extent;
  Tensor view = StartTensor(layout, extent);
  if ((view->flags & KR_TENSOR_SYMBOLIC) != 0 || kr_size_is_symbolic(storage->nbytes))
      [[unlikely]] {
    // The rules of views keep symbolic layouts in bounds; proving it again would only add guards.
    if ((storage->flags & KR_STORAGE_NO_DATA) == 0) {
      Fail(KR_ERROR_DATA_DEPENDENT, "a tensor with data cannot have symbolic sizes");
    }
  } else if (layout.offset + extent.lowest < 0 ||
             (extent.numel > 0 && (layout.offset + extent.highest + 1) * view->itemsize >
                                      storage->nbytes)) [[unlikely]] {
    FailOutside(view.get(), *storage);
  }
  view->flags |= flags & KR_TENSOR_READ_ONLY;
  Bind(*view.get(), Storage::Share(storage).Release());
  return view;
}

void SetView(KrTensor* tensor, KrStorage* storage, const KrLayout& layout, uint32_t flags) {
  // Trades places with a new view, which then takes the old layout and storage to its grave.
  const Tensor fresh = MakeView(storage, layout, flags);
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
