// A service that one plugin provides and others call, with its name, types and meaning stated once.
// Both sides use the same object, so a mismatch between them does not compile.
//
//   inline constinit const Contract<bool(const KrTensor*)> kIsBig("demo::is_big", {"x"}, "...");
//
//   kIsBig.Provide<IsBig>(registrar);  // Defines "demo::is_big(Tensor x) -> bool".
//   if (kIsBig(x)) ...                 // In any other plugin.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "keyrail/sdk/plugin.h"

namespace keyrail::contracts {

// A borrowed `Tensor[]`.
struct TensorList {
  std::span<const KrValue> items;
};

// How a C++ type crosses the ABI. Arguments are borrowed, and results are owned.
template <typename T>
struct Crossing;

#define KEYRAIL_CROSSING(Type, schema_name, to_value, from_value) \
  template <>                                                     \
  struct Crossing<Type> {                                         \
    static std::string Name() { return schema_name; }             \
    static KrValue Pack(Type const& x) { return to_value; }       \
    static Type Unpack(const KrValue& x) { return from_value; }   \
  }
KEYRAIL_CROSSING(bool, "bool", kr_bool(x), x.as.i != 0);
KEYRAIL_CROSSING(int64_t, "int", kr_int(x), x.as.i);
KEYRAIL_CROSSING(KrDType, "DType", kr_dtype(x), static_cast<KrDType>(x.as.i));
KEYRAIL_CROSSING(std::string_view, "str", StringValue(x), StringOf(x));
KEYRAIL_CROSSING(const KrOp*, "Op", kr_op(x), x.as.op);
KEYRAIL_CROSSING(KrObject*, "Object", kr_object(x), x.as.object);
KEYRAIL_CROSSING(KrTensor*, "Tensor", kr_tensor(x), x.as.tensor);
KEYRAIL_CROSSING(const KrTensor*, "Tensor", Borrow(x), x.as.tensor);
KEYRAIL_CROSSING(TensorList, "Tensor[]", ListValue(x.items), {ItemsOf(x)});
KEYRAIL_CROSSING(KrValue, "Any", x, x);
KEYRAIL_CROSSING(Object, "Object", Borrow(x), Object::Share(x.as.object));
KEYRAIL_CROSSING(Tensor, "Tensor", Borrow(x), Tensor::Share(x.as.tensor));
KEYRAIL_CROSSING(Value, "Any", *x, Value::Copy(x));
#undef KEYRAIL_CROSSING

template <typename T>
struct Crossing<std::optional<T>> {
  static std::string Name() { return Crossing<T>::Name() + "?"; }
  static KrValue Pack(const std::optional<T>& x) { return x ? Crossing<T>::Pack(*x) : kr_none(); }
  static std::optional<T> Unpack(const KrValue& x) {
    return x.tag != KR_NONE ? std::optional(Crossing<T>::Unpack(x)) : std::nullopt;
  }
};

template <typename Signature>
class Contract;

template <typename Result, typename... Params>
class Contract<Result(Params...)> {
 public:
  using Function = Result(Params...);
  static constexpr int kNumArgs = sizeof...(Params);

  // A parameter's name may be followed by its default, as in "start=0".
  constexpr Contract(const char* name, std::array<const char*, kNumArgs> params, const char* doc)
      : op_(name), params_(params), doc_(doc) {}

  const KrOp* op() const { return op_.get(); }
  // Whether the plugin that provides it is loaded.
  bool IsProvided() const { return op()->schema != nullptr; }

  // For a caller that has to dispatch the call itself.
  static std::array<KrValue, kNumArgs> Pack(Params... args) {
    return {Crossing<Params>::Pack(args)...};
  }

  Result operator()(Params... args) const {
    Value result;
    Check(api->call(op(), Pack(args...).data(), kNumArgs, result.Out()));
    if constexpr (std::same_as<Result, Value>) {
      return result;
    } else if constexpr (std::same_as<Result, Tensor>) {
      return result.TakeTensor();
    } else if constexpr (!std::is_void_v<Result>) {
      return Crossing<Result>::Unpack(*result);
    }
  }

  template <Function* kFunction>
  void Provide(const Registrar& registrar) const {
    const std::array<std::string, kNumArgs> types = {Crossing<Params>::Name()...};
    std::string schema = Concat(op()->name, "(");
    for (int i = 0; i < kNumArgs; ++i)
      schema += Concat(i > 0 ? ", " : "", types[i], " ", params_[i]);
    if constexpr (std::is_void_v<Result>) {
      schema += ") -> ()";
    } else {
      schema += ") -> " + Crossing<Result>::Name();
    }
    registrar.Service(schema.c_str(), kKernel<Serve<kFunction>>, doc_);
  }

 private:
  template <Function* kFunction>
  static void Serve(KrCall& /*call*/, const KrValue* args, [[maybe_unused]] KrValue* results) {
    const auto run = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return kFunction(Crossing<Params>::Unpack(args[kIndex])...);
    };
    constexpr auto kAll = std::index_sequence_for<Params...>();
    if constexpr (std::is_void_v<Result>) {
      run(kAll);
    } else if constexpr (std::is_convertible_v<Result, Value>) {
      results[0] = Value(run(kAll)).Release();
    } else {
      results[0] = Value::Copy(Crossing<Result>::Pack(run(kAll))).Release();
    }
  }

  Op op_;
  std::array<const char*, kNumArgs> params_;
  const char* doc_;
};

}  // namespace keyrail::contracts
