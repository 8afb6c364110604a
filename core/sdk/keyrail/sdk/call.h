// Calling operators, and entering modes.
#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <initializer_list>
#include <span>
#include <string_view>

#include "keyrail/sdk/tensor.h"

namespace keyrail {

// Borrowed values from C++ ones. A dtype is an integer to C++, so write kr_dtype(dtype).
inline KrValue Borrow(const KrValue& value) { return value; }
inline KrValue Borrow(const Value& value) { return *value; }
inline KrValue Borrow(const KrTensor* tensor) {
  return tensor != nullptr ? kr_tensor(const_cast<KrTensor*>(tensor)) : kr_none();
}
inline KrValue Borrow(const Tensor& tensor) { return Borrow(tensor.get()); }
inline KrValue Borrow(const Object& object) { return kr_object(object.get()); }
inline KrValue Borrow(const KrDevice* device) { return kr_device(device); }
inline KrValue Borrow(const char* text) { return StringValue(text); }
inline KrValue Borrow(double number) { return kr_float(number); }
inline KrValue Borrow(Size size) { return size.AsValue(); }
// Lasts until the end of the full expression that holds the braces.
inline KrValue Borrow(std::initializer_list<KrValue> items) { return ListValue(items); }
template <std::integral T>
KrValue Borrow(T number) {
  if constexpr (std::same_as<T, bool>) return kr_bool(number);
  return kr_int(static_cast<int64_t>(number));
}

// An operator by name, looked up on first use. Write it as a literal: `"add"_op(x, 1)`.
class Op {
 public:
  constexpr explicit Op(const char* name) : name_(name) {}

  const KrOp* get() const {
    const KrOp* op = op_.load(std::memory_order_acquire);
    if (op == nullptr) [[unlikely]] {
      Check(api->op_get(name_, &op));
      op_.store(op, std::memory_order_release);
    }
    return op;
  }

  // Dispatches, and gives the first result, or none if there is none.
  template <typename... Args>
  Value Invoke(const Args&... args) const {
    const KrValue values[] = {Borrow(args)..., kr_none()};
    KrValue results[KR_MAX_RESULTS];
    results[0] = kr_none();
    const KrOp* op = get();
    Check(api->call(op, values, sizeof...(args), results));
    for (int i = 1; i < op->schema->num_results; ++i) ReleaseValue(results[i]);
    return Value::Adopt(results[0]);
  }

  template <typename... Args>
  Tensor operator()(const Args&... args) const {
    return Invoke(args...).TakeTensor();
  }

 private:
  const char* name_;
  mutable std::atomic<const KrOp*> op_ = nullptr;
};

template <size_t kSize>
struct OpName {
  consteval OpName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize];
};

template <OpName kName>
inline constinit const Op kOpNamed(kName.text);

// All uses of one name in a library share one lookup.
template <OpName kName>
constexpr const Op& operator""_op() {
  return kOpNamed<kName>;
}

inline std::span<const KrValue> ArgsOf(const KrCall& call, const KrValue* args) {
  return {args, static_cast<size_t>(call.num_args)};
}

inline bool HasTag(const KrOp* op, uint64_t tags) { return (op->schema->tags & tags) != 0; }

inline bool IsWritten(const KrParam& param) { return (param.flags & KR_PARAM_MUTATED) != 0; }

// Calls `visit(KrTensor*)` on each tensor among the arguments that the schema marks as written.
template <typename Visit>
void ForEachWrittenTensor(const KrSchema& schema, const KrValue* args, Visit&& visit) {
  if ((schema.tags & KR_OP_MUTATES) == 0) return;
  for (int i = 0; i < schema.num_args; ++i) {
    if (IsWritten(schema.args[i])) ForEachTensor(args[i], visit);
  }
}

// From a mode's handler: hands the call to whatever lies below.
inline void Continue(const KrCall& call, const KrValue* args, KrValue* results) {
  Check(api->call(call.op, args, call.num_args, results));
}

inline const KrKey* GetKey(const char* name) {
  const KrKey* key = nullptr;
  Check(api->key_get(name, &key));
  return key;
}

// Keeps a mode's instance pushed for a scope.
class ModeScope {
 public:
  ModeScope(const KrKey* key, KrObject* instance) : key_(key), instance_(instance) {
    Check(api->mode_push(key, instance));
  }
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;
  ~ModeScope() { api->error_free(api->mode_pop(key_, instance_)); }

 private:
  const KrKey* key_;
  KrObject* instance_;
};

// Keeps keys excluded for a scope.
class ExcludeScope {
 public:
  explicit ExcludeScope(uint64_t keys) : added_(keys & ~api->keys_exclude(keys, 0)) {}
  ExcludeScope(const ExcludeScope&) = delete;
  ExcludeScope& operator=(const ExcludeScope&) = delete;
  ~ExcludeScope() { api->keys_exclude(0, added_); }

 private:
  uint64_t added_;
};

}  // namespace keyrail
