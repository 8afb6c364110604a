// Strong and weak references, and C++ classes as opaque objects.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

#include "keyrail/sdk/error.h"

namespace keyrail {

// T is KrObject, or a struct that starts with one.
template <typename T>
KrObject* AsObject(const T* pointer) {
  return reinterpret_cast<KrObject*>(const_cast<T*>(pointer));
}

template <typename T>
class Ref {
 public:
  Ref() = default;
  Ref(std::nullptr_t) {}
  Ref(const Ref& other) : Ref(Share(other.pointer_)) {}
  Ref(Ref&& other) noexcept : pointer_(other.Release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  ~Ref() {
    if (pointer_ != nullptr) api->release(AsObject(pointer_));
  }

  static Ref Adopt(T* owned) {
    Ref ref;
    ref.pointer_ = owned;
    return ref;
  }
  static Ref Share(T* borrowed) {
    if (borrowed != nullptr) kr_retain(AsObject(borrowed));
    return Adopt(borrowed);
  }

  T* get() const { return pointer_; }
  T* operator->() const { return pointer_; }
  explicit operator bool() const { return pointer_ != nullptr; }
  T* Release() { return std::exchange(pointer_, nullptr); }
  // For a function that returns an owned pointer through an argument.
  T** Out() {
    *this = nullptr;
    return &pointer_;
  }

 private:
  T* pointer_ = nullptr;
};

template <typename T>
class WeakRef {
 public:
  WeakRef() = default;
  explicit WeakRef(T* pointer) : pointer_(pointer) {
    if (pointer_ != nullptr) api->weak_retain(AsObject(pointer_));
  }
  WeakRef(const WeakRef& other) : WeakRef(other.pointer_) {}
  WeakRef(WeakRef&& other) noexcept : pointer_(std::exchange(other.pointer_, nullptr)) {}
  WeakRef& operator=(WeakRef other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  ~WeakRef() {
    if (pointer_ != nullptr) api->weak_release(AsObject(pointer_));
  }

  Ref<T> Lock() const {
    const bool alive = pointer_ != nullptr && api->weak_lock(AsObject(pointer_)) != 0;
    return Ref<T>::Adopt(alive ? pointer_ : nullptr);
  }
  bool expired() const { return pointer_ == nullptr || kr_use_count(AsObject(pointer_)) == 0; }
  // For comparing and hashing only.
  const T* address() const { return pointer_; }

 private:
  T* pointer_ = nullptr;
};

using Object = Ref<KrObject>;
using Storage = Ref<KrStorage>;
using Tensor = Ref<KrTensor>;

namespace internal {

template <typename T>
struct Boxed {
  alignas(T) std::byte bytes[sizeof(T)];
  bool constructed;  // False if the constructor threw.

  static Boxed* Of(KrObject* object) { return static_cast<Boxed*>(kr_payload(object)); }
  T* get() { return std::launder(reinterpret_cast<T*>(bytes)); }
};

}  // namespace internal

// T has `static constexpr char kTypeName[]`, and may have `void Visit(KrVisitor, void*)`.
template <typename T>
const KrObjectType* ObjectTypeOf() {
  static const KrObjectType* const type = [] {
    KrObjectType def{};
    def.size = sizeof(def);
    def.name = T::kTypeName;
    def.destroy = [](KrObject* self) {
      auto* box = internal::Boxed<T>::Of(self);
      if (box->constructed) box->get()->~T();
    };
    if constexpr (requires { &T::Visit; }) {
      def.visit = [](KrObject* self, KrVisitor visitor, void* context) {
        internal::Boxed<T>::Of(self)->get()->Visit(visitor, context);
      };
    }
    const KrObjectType* result = nullptr;
    Check(api->object_type_new(&def, &result));
    return result;
  }();
  return type;
}

template <typename T, typename... Args>
Object MakeObject(Args&&... args) {
  static_assert(alignof(T) <= 16);
  Object object;
  Check(api->object_new(ObjectTypeOf<T>(), sizeof(internal::Boxed<T>), object.Out()));
  auto* box = internal::Boxed<T>::Of(object.get());
  new (box->bytes) T(std::forward<Args>(args)...);
  box->constructed = true;
  return object;
}

// Null unless the object came from MakeObject<T> in this library.
template <typename T>
T* TryUnwrap(KrObject* object) {
  if (object == nullptr || object->type != ObjectTypeOf<T>()) return nullptr;
  return internal::Boxed<T>::Of(object)->get();
}

template <typename T>
T& Unwrap(KrObject* object) {
  T* payload = TryUnwrap<T>(object);
  if (payload == nullptr) {
    Fail(KR_ERROR_TYPE, "expected a ", T::kTypeName, ", got ",
         object != nullptr ? object->type->name : "none");
  }
  return *payload;
}

// The object whose payload this is.
template <typename T>
KrObject* ObjectOf(T* payload) {
  return reinterpret_cast<KrObject*>(payload) - 1;
}

}  // namespace keyrail
