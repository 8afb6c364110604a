// Shapes, layouts, and undispatched ways to make tensors.
#pragma once

#include <initializer_list>
#include <span>
#include <string>

#include "keyrail/sdk/dtype.h"
#include "keyrail/sdk/size.h"

namespace keyrail {

// A borrowed shape, or borrowed strides.
class Sizes {
 public:
  Sizes() = default;
  Sizes(const KrSize* data, int size) : data_(reinterpret_cast<const Size*>(data)), size_(size) {}

  int size() const { return size_; }
  Size operator[](int index) const { return data_[index]; }
  const Size* begin() const { return data_; }
  const Size* end() const { return data_ + size_; }
  const KrSize* raw() const { return reinterpret_cast<const KrSize*>(data_); }
  Sizes first(int count) const { return {raw(), count}; }
  Sizes last(int count) const { return {raw() + size_ - count, count}; }

 private:
  const Size* data_ = nullptr;
  int size_ = 0;
};

// As Python writes a tuple.
inline std::string ToString(Sizes sizes) {
  std::string text = "(";
  for (int i = 0; i < sizes.size(); ++i) text += (i > 0 ? ", " : "") + ToString(sizes[i]);
  return text + (sizes.size() == 1 ? ",)" : ")");
}

// A shape, or strides, under construction on the stack.
class SizeVector {
 public:
  SizeVector() {}  // NOLINT(modernize-use-equals-default): `SizeVector{}` must not zero the array.
  SizeVector(std::initializer_list<Size> sizes) {
    for (const Size size : sizes) push_back(size);
  }
  explicit SizeVector(Sizes sizes) { Append(sizes); }
  SizeVector(const SizeVector& other) { Append(other); }
  SizeVector& operator=(const SizeVector& other) {
    if (this != &other) {
      size_ = 0;
      Append(other);
    }
    return *this;
  }
  // From a SymInt[] argument.
  static SizeVector Of(const KrValue& list) {
    SizeVector sizes;
    for (const KrValue& item : ItemsOf(list)) sizes.push_back(Size::Of(item));
    return sizes;
  }
  static SizeVector Filled(int count, Size value) {
    SizeVector sizes;
    for (int i = 0; i < count; ++i) sizes.push_back(value);
    return sizes;
  }

  void push_back(Size size) {
    if (size_ == KR_MAX_RANK) Fail(KR_ERROR_VALUE, "a tensor has at most 64 dimensions");
    data_[size_++] = size;
  }
  void Append(Sizes sizes) {
    for (const Size size : sizes) push_back(size);
  }
  int size() const { return size_; }
  Size& operator[](int index) { return data_[index]; }
  Size operator[](int index) const { return data_[index]; }
  const KrSize* raw() const { return reinterpret_cast<const KrSize*>(data_); }
  operator Sizes() const { return {raw(), size_}; }

 private:
  int size_ = 0;
  Size data_[KR_MAX_RANK];
};

// Sizes as a SymInt[] argument, which borrows from this.
class SizeList {
 public:
  explicit SizeList(Sizes sizes) : count_(sizes.size()) {
    for (int i = 0; i < sizes.size(); ++i) items_[i] = sizes[i].AsValue();
  }
  operator KrValue() const { return kr_list(items_, count_); }

 private:
  uint32_t count_;
  KrValue items_[KR_MAX_RANK];
};

inline int RankOf(const KrTensor* tensor) { return tensor->layout.ndim; }
// An axis that a rule has checked, counted from the front.
inline int AxisOf(const KrValue& axis, int rank) {
  return static_cast<int>(axis.as.i < 0 ? axis.as.i + rank : axis.as.i);
}
inline int AxisOf(const KrValue& axis, const KrTensor* tensor) {
  return AxisOf(axis, RankOf(tensor));
}
inline KrDType DTypeOf(const KrTensor* tensor) { return tensor->layout.dtype; }
inline Sizes ShapeOf(const KrTensor* tensor) { return {tensor->layout.shape, RankOf(tensor)}; }
inline Sizes StridesOf(const KrTensor* tensor) { return {tensor->layout.strides, RankOf(tensor)}; }
inline bool HasData(const KrTensor* tensor) {
  return (tensor->storage->flags & KR_STORAGE_NO_DATA) == 0;
}
inline bool IsHost(const KrDevice* device) { return (device->flags & KR_DEVICE_HOST) != 0; }

template <typename T>
T* DataOf(const KrTensor* tensor) {
  return static_cast<T*>(kr_tensor_data(tensor));
}

inline Size Product(Sizes sizes) {
  Size product = 1;
  for (const Size size : sizes) product *= size;
  return product;
}

inline Condition Equal(Sizes a, Sizes b) {
  Condition equal = a.size() == b.size();
  for (int i = 0; i < a.size() && i < b.size(); ++i) equal = equal & (a[i] == b[i]);
  return equal;
}

// Whether `from` broadcasts to exactly `to`. Symbolic sizes have to agree in the way that they do
// now; one that depends on data is taken to equal the other, if it can.
inline bool BroadcastsTo(Sizes from, Sizes to) {
  if (from.size() > to.size()) return false;
  const Sizes tail = to.last(from.size());
  for (int i = 0; i < from.size(); ++i) {
    const Condition same = from[i] == tail[i];
    if (Known(same)) continue;
    const Condition single = from[i] == 1;
    if (!Known(single) && !GuardIfTrue(same) && !GuardIfTrue(single) && !Require(same) &&
        !Require(single)) {
      return false;
    }
  }
  return true;
}

// The strides with which a tensor reads as `shape`, to which it broadcasts.
inline SizeVector BroadcastStrides(const KrTensor* tensor, Sizes shape) {
  const int added = shape.size() - RankOf(tensor);
  SizeVector strides = SizeVector::Filled(added, 0);
  for (int i = 0; i < RankOf(tensor); ++i) {
    const Condition same = ShapeOf(tensor)[i] == shape[added + i];
    const bool kept = Known(same) || (!Known(ShapeOf(tensor)[i] == 1) && Guard(same));
    strides.push_back(kept ? StridesOf(tensor)[i] : Size(0));
  }
  return strides;
}

namespace internal {

[[gnu::noinline]] inline Condition SymbolicContiguity(const KrTensor* tensor) {
  Condition in_order = true;
  Size count = 1;
  Size row_major = 1;  // The same as the count, unless the tensor is empty.
  for (int i = RankOf(tensor) - 1; i >= 0; --i) {
    const Size size = ShapeOf(tensor)[i];
    const Size stride = StridesOf(tensor)[i];
    if (!Known(stride == row_major)) in_order = in_order & ((stride == count) | (size == 1));
    if (i == 0) break;
    count *= size;
    row_major *= Max(size, 1);
  }
  return Known(in_order) ? in_order : in_order | (Size(tensor->numel) == 0);
}

}  // namespace internal

// That it is row-major with no gaps, or empty.
inline Condition Contiguity(const KrTensor* tensor) {
  if ((tensor->flags & KR_TENSOR_SYMBOLIC) != 0) return internal::SymbolicContiguity(tensor);
  return (tensor->flags & KR_TENSOR_CONTIGUOUS) != 0;
}

// Guards on symbolic sizes.
inline bool IsContiguous(const KrTensor* tensor) { return Guard(Contiguity(tensor)); }
// Whether a copy of one's bytes is a copy of its elements to the other.
inline bool AreRowMajorAlike(const KrTensor* a, const KrTensor* b) {
  return DTypeOf(a) == DTypeOf(b) && a->numel == b->numel && IsContiguous(a) && IsContiguous(b);
}

// Borrows its arguments. With no strides it is row-major.
inline KrLayout MakeLayout(KrDType dtype, Sizes shape, Sizes strides = {}, Size offset = 0) {
  return {shape.size(), dtype, shape.raw(), strides.size() > 0 ? strides.raw() : nullptr,
          offset.raw()};
}

inline Tensor NewTensor(const KrDevice* device, const KrLayout& layout, uint32_t flags = 0) {
  KrTensor* tensor = nullptr;
  Check(api->tensor_new(device, &layout, flags, &tensor));
  return Tensor::Adopt(tensor);
}

// A view of `base`'s storage, read-only if `base` is.
inline Tensor NewView(const KrTensor* base, const KrLayout& layout, uint32_t flags = 0) {
  KrTensor* view = nullptr;
  Check(
      api->tensor_view(base->storage, &layout, flags | (base->flags & KR_TENSOR_READ_ONLY), &view));
  return Tensor::Adopt(view);
}

// For rules: a result with no data on the call's device.
inline KrValue NewResult(const KrCall& call, KrDType dtype, Sizes shape, Sizes strides = {}) {
  return kr_tensor(
      NewTensor(call.device, MakeLayout(dtype, shape, strides), KR_STORAGE_NO_DATA).Release());
}

inline const KrDevice* GetDevice(const char* label) {
  const KrDevice* device = nullptr;
  Check(api->device_get(label, &device));
  return device;
}

template <typename Target>
Value GetAttachment(Target* target, const KrObject* owner) {
  Value value;
  Check(api->attachment_get(AsObject(target), owner, value.Out()));
  return value;
}

template <typename Target>
void SetAttachment(Target* target, KrObject* owner, const KrValue& value) {
  Check(api->attachment_set(AsObject(target), owner, &value));
}

}  // namespace keyrail
