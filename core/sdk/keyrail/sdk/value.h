// Owned values, and readers of borrowed ones.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "keyrail/sdk/object.h"

namespace keyrail {

inline void ReleaseValue(KrValue& value) {
  if (value.tag >= KR_FIRST_OWNING_TAG) api->value_release(&value);
}

// An owned KrValue, with the same layout.
class Value {
 public:
  Value() = default;
  Value(Tensor tensor) : raw_(tensor ? kr_tensor(tensor.Release()) : kr_none()) {}
  Value(Object object) : raw_(object ? kr_object(object.Release()) : kr_none()) {}
  Value(const Value& other) : Value(Copy(other.raw_)) {}
  Value(Value&& other) noexcept : raw_(other.Release()) {}
  Value& operator=(Value other) noexcept {
    std::swap(raw_, other.raw_);
    return *this;
  }
  ~Value() { ReleaseValue(raw_); }

  static Value Adopt(KrValue owned) {
    Value value;
    value.raw_ = owned;
    return value;
  }
  static Value Copy(const KrValue& borrowed) {
    if (borrowed.tag < KR_FIRST_OWNING_TAG) return Adopt(borrowed);
    Value value;
    Check(api->value_copy(&borrowed, &value.raw_));
    return value;
  }
  // A list whose item i is the Value `make(i)`.
  template <typename Make>
  static Value List(size_t count, Make&& make) {
    Value list;
    KrValue* items = nullptr;
    Check(api->list_new(static_cast<uint32_t>(count), &list.raw_, &items));
    for (size_t i = 0; i < count; ++i) items[i] = Value(make(i)).Release();
    return list;
  }

  const KrValue& operator*() const { return raw_; }
  const KrValue* operator->() const { return &raw_; }
  KrValue Release() { return std::exchange(raw_, kr_none()); }
  KrValue* Out() {
    *this = Value();
    return &raw_;
  }
  Tensor TakeTensor() {
    if (raw_.tag != KR_TENSOR) Fail(KR_ERROR_TYPE, "expected a tensor");
    return Tensor::Adopt(Release().as.tensor);
  }

 private:
  KrValue raw_ = kr_none();
};

inline KrValue StringValue(std::string_view text) {
  return kr_string(text.data(), static_cast<uint32_t>(text.size()));
}
inline KrValue ListValue(std::span<const KrValue> items) {
  return kr_list(items.data(), static_cast<uint32_t>(items.size()));
}

inline std::string_view StringOf(const KrValue& value) { return {value.as.chars, value.count}; }
inline bool HasItems(const KrValue& value) { return value.tag == KR_LIST || value.tag == KR_SLICE; }
// Of a list or a slice; empty for none.
inline std::span<const KrValue> ItemsOf(const KrValue& value) {
  return HasItems(value) ? std::span(value.as.items, value.count) : std::span<const KrValue>();
}
inline bool IsSymbolic(const KrValue& value) {
  return value.tag >= KR_SYM_INT && value.tag <= KR_SYM_FLOAT;
}
// Null for anything else.
inline KrTensor* TensorOf(const KrValue& value) {
  return value.tag == KR_TENSOR ? value.as.tensor : nullptr;
}

namespace internal {

template <typename Visit>
[[gnu::noinline]] void ForEachTensorInList(const KrValue& list, Visit& visit) {
  for (const KrValue& item : ItemsOf(list)) {
    if (item.tag == KR_TENSOR) visit(item.as.tensor);
    if (item.tag == KR_LIST) ForEachTensorInList(item, visit);
  }
}

}  // namespace internal

// Calls `visit(KrTensor*)` on a tensor, or on each one in a list.
template <typename Visit>
inline void ForEachTensor(const KrValue& value, Visit&& visit) {
  if (value.tag == KR_TENSOR) {
    visit(value.as.tensor);
  } else if (value.tag == KR_LIST) {
    internal::ForEachTensorInList(value, visit);
  }
}

template <typename Visit>
void ForEachTensor(std::span<const KrValue> values, Visit&& visit) {
  for (const KrValue& value : values) ForEachTensor(value, visit);
}

// An owned copy of `value` in which each tensor is replaced by the Value `replace(KrTensor*)`.
template <typename Replace>
Value MapTensors(const KrValue& value, Replace&& replace) {
  if (value.tag == KR_TENSOR) return replace(value.as.tensor);
  if (value.tag != KR_LIST) return Value::Copy(value);
  return Value::List(value.count, [&](size_t i) { return MapTensors(value.as.items[i], replace); });
}

// Objects compare by identity, and floats by their bits.
inline bool Identical(const KrValue& a, const KrValue& b) {
  if (a.tag != b.tag) return false;
  if (a.tag == KR_NONE || a.tag == KR_ELLIPSIS) return true;
  if (a.tag == KR_STRING) return StringOf(a) == StringOf(b);
  if (a.tag == KR_COMPLEX) {
    return Identical(kr_float(a.as.parts[0]), kr_float(b.as.parts[0])) &&
           Identical(kr_float(a.as.parts[1]), kr_float(b.as.parts[1]));
  }
  if (!HasItems(a)) return a.as.u == b.as.u;
  if (a.count != b.count) return false;
  for (uint32_t i = 0; i < a.count; ++i) {
    if (!Identical(a.as.items[i], b.as.items[i])) return false;
  }
  return true;
}

// Up to N owned values side by side, such as the arguments or results of one call.
template <int N>
class ValueArray {
 public:
  // Starts with `size` nones.
  explicit ValueArray(int size = 0) : size_(size) {
    for (int i = 0; i < size; ++i) values_[i] = kr_none();
  }
  ValueArray(const ValueArray&) = delete;
  ValueArray& operator=(const ValueArray&) = delete;
  ~ValueArray() {
    for (int i = 0; i < size_; ++i) ReleaseValue(values_[i]);
  }

  void Append(Value value) { values_[size_++] = value.Release(); }
  void Set(int index, Value value) {
    ReleaseValue(values_[index]);
    values_[index] = value.Release();
  }
  Value Take(int index) { return Value::Adopt(std::exchange(values_[index], kr_none())); }
  const KrValue& operator[](int index) const { return values_[index]; }
  KrValue* data() { return values_; }
  int size() const { return size_; }
  std::span<const KrValue> span() const { return {values_, static_cast<size_t>(size_)}; }

 private:
  int size_;
  KrValue values_[N];
};

using Arguments = ValueArray<KR_MAX_ARGS>;
using Results = ValueArray<KR_MAX_RESULTS>;

}  // namespace keyrail
