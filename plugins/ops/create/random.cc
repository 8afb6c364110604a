// Random numbers. Each draw is a pure function of a generator's state: see docs/random.md.

#include <atomic>
#include <cmath>
#include <mutex>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/nn/layers.h"

namespace keyrail::ops {
namespace {

void CheckState(const KrValue& state) {
  const KrTensor* tensor = state.as.tensor;
  if (DTypeOf(tensor) != KR_DTYPE_INT64 || !Require(Equal(ShapeOf(tensor), SizeVector{2}))) {
    Fail(KR_ERROR_VALUE, "a generator's state must be int64[2], not ", FormatValue(state));
  }
}

void TakeDrawsRule(KrCall& call, const KrValue* args, KrValue* results) {
  CheckState(args[0]);
  if (args[1].as.i < 0) Fail(KR_ERROR_VALUE, "the count cannot be negative, and is ", args[1].as.i);
  if (args[2].tag == KR_TENSOR) CheckState(args[2]);
  results[0] = NewResult(call, KR_DTYPE_INT64, SizeVector{2});
}

void TakeDrawsOnHost(const KrTensor* state, uint64_t count, const KrTensor* undo,
                     KrTensor* before) {
  const auto draws_in = [](const KrTensor* x) { return DataOf<uint64_t>(x) + x->dl.strides[0]; };
  std::atomic_ref draws(*draws_in(state));
  uint64_t found = undo != nullptr ? *draws_in(undo) + count : draws.fetch_add(count);
  if (undo != nullptr) draws.compare_exchange_strong(found, *draws_in(undo));
  *DataOf<uint64_t>(before) = *DataOf<uint64_t>(state);
  *draws_in(before) = found;
}

// A device takes several kernels for that, so threads and streams take turns with each state.
struct Turns {
  static constexpr char kTypeName[] = "turns to draw";

  static Object Of(KrStorage* storage) {
    static constinit std::mutex mutex;
    const std::lock_guard lock(mutex);
    const Value known = GetAttachment(storage, AsObject(storage));
    if (known->tag == KR_OBJECT) return Object::Share(known->as.object);
    Object made = MakeObject<Turns>();
    SetAttachment(storage, AsObject(storage), Borrow(made));
    return made;
  }

  std::recursive_mutex mutex;
  Ref<KrEvent> last;
};

void TakeDrawsOnDevice(const KrValue* args, KrTensor* before) {
  const Object object = Turns::Of(args[0].as.tensor->storage);
  Turns& turns = Unwrap<Turns>(object.get());
  std::unique_lock lock(turns.mutex, std::try_to_lock);
  if (!lock) {
    api->yield();  // The holder may be waiting for an interpreter's lock.
    lock.lock();
  }
  Ref<KrStream> stream;
  Check(api->stream_current(before->device, stream.Out()));
  if (turns.last) Check(api->stream_wait(stream.get(), turns.last.get()));
  Assign(before, args[0]);
  const Value draws = IndexAlong(args[0], 0, kr_int(1));
  if (args[2].tag == KR_NONE) {
    "copy_"_op(draws, "add"_op(draws, args[1]));
  } else {
    const Value earlier = IndexAlong(args[2], 0, kr_int(1));
    "copy_"_op(draws, "where"_op("equal"_op(draws, "add"_op(earlier, args[1])), earlier, draws));
  }
  Check(api->event_record(stream.get(), turns.last.Out()));
}

void TakeDraws(KrCall& call, const KrValue* args, KrValue* results) {
  if (!IsHost(call.device)) return TakeDrawsOnDevice(args, results[0].as.tensor);
  TakeDrawsOnHost(args[0].as.tensor, args[1].as.u, TensorOf(args[2]), results[0].as.tensor);
}

// The arguments are a state, a shape, two parameters and a dtype.
KrValue NewDraw(const KrCall& call, const KrValue* args, KrDType dtype, Kinds kinds) {
  CheckState(args[0]);
  CheckKind(dtype, kinds);
  return NewResult(call, dtype, SizeVector::Of(args[1]));
}

void UniformRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = DTypeOr(args[4], KR_DTYPE_FLOAT64);
  results[0] = NewDraw(call, args, dtype, kFloats);
  const double low = args[2].as.f;
  const double high = args[3].as.f;
  const auto fits = [&](double number, KrDType in) {
    double element = 0;
    StoreElement(kr_float(number), in, &element);
    return std::isfinite(LoadElement(in, &element)->as.f);
  };
  if (!fits(low, dtype) || !fits(high, dtype) || !fits(high - low, Widened(dtype))) {
    Fail(KR_ERROR_OVERFLOW, "the range from ", FormatFloat(low), " to ", FormatFloat(high),
         " is not finite in ", DTypeName(dtype));
  }
  if (low > high) {
    Fail(KR_ERROR_VALUE, "low is ", FormatFloat(low), ", which is above high, ", FormatFloat(high));
  }
}

void NormalRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (args[3].as.f < 0) {
    Fail(KR_ERROR_VALUE, "the scale cannot be negative, and is ", FormatValue(args[3]));
  }
  results[0] = NewDraw(call, args, DTypeOr(args[4], KR_DTYPE_FLOAT64), kFloats);
}

__int128_t Bound(const KrValue& value) {
  if (value.tag == KR_FLOAT || value.tag == KR_COMPLEX) {
    Fail(KR_ERROR_TYPE, "the bounds must be integers, not ", FormatValue(value));
  }
  return value.tag == KR_UINT ? __int128_t{value.as.u} : value.as.i;
}

void IntegersRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = DTypeOr(args[4], KR_DTYPE_INT64);
  results[0] = NewDraw(call, args, dtype, kBools | kIntegers);
  // The result does not depend on the bounds, and a replay checks them again.
  const KrValue bounds[] = {Hinted(args[2]), Hinted(args[3])};
  if (IsSymbolic(bounds[0]) || IsSymbolic(bounds[1])) return;
  const bool endpoint = args[5].as.i != 0;
  const __int128_t low = Bound(bounds[0]);
  const __int128_t last = Bound(bounds[1]) - (endpoint ? 0 : 1);
  const int bits = dtype == KR_DTYPE_BOOL ? 1 : 8 * ItemSize(dtype);
  const __int128_t least = KindOf(dtype) == Kind::kSigned ? -(__int128_t{1} << (bits - 1)) : 0;
  if (low > last || low < least || last >= least + (__int128_t{1} << bits)) {
    Fail(KR_ERROR_VALUE, "the range [", FormatValue(Specialized(args[2])), ", ",
         FormatValue(Specialized(args[3])), endpoint ? "]" : ")",
         low > last ? " is empty" : Concat(" exceeds ", DTypeName(dtype)));
  }
}

// The arguments are a state and one parameter for each element.
template <bool kCounts>
void ParameterizedDrawRule(KrCall& call, const KrValue* args, KrValue* results) {
  CheckState(args[0]);
  const KrTensor* parameters = args[1].as.tensor;
  CheckKind(DTypeOf(parameters), kFloats);
  results[0] = NewResult(call, kCounts ? KR_DTYPE_INT64 : DTypeOf(parameters), ShapeOf(parameters));
}

void BinomialRule(KrCall& call, const KrValue* args, KrValue* results) {
  CheckState(args[0]);
  const Sizes shape = ShapeOf(args[1].as.tensor);
  CheckKind(DTypeOf(args[1].as.tensor), kIntegers);
  CheckKind(DTypeOf(args[2].as.tensor), kFloats);
  if (!Require(Equal(ShapeOf(args[2].as.tensor), shape))) {
    Fail(KR_ERROR_VALUE, "the count has shape ", shape, ", but the probability has shape ",
         ShapeOf(args[2].as.tensor));
  }
  results[0] = NewResult(call, KR_DTYPE_INT64, shape);
}

void DropoutRule(KrCall& call, const KrValue* args, KrValue* results) {
  CheckState(args[1]);
  const double p = args[2].as.f;
  if (std::isnan(p) || p < 0 || p > 1) {
    Fail(KR_ERROR_VALUE, "p must be from 0 to 1, not ", FormatFloat(p));
  }
  MarkPromoted(call, 0b1, LayerType(args, 1));
  results[0] = NewResult(call, call.promoted_dtype, ShapeOf(args[0].as.tensor));
}

Tensor Dropout(const KrValue* args) {
  const KrDType dtype = LayerType(args, 1);
  const double p = args[2].as.f;
  const SizeList shape(ShapeOf(args[0].as.tensor));
  const Tensor chances = "random_uniform"_op(args[1], static_cast<KrValue>(shape), 0.0, 1.0,
                                             kr_dtype(KR_DTYPE_FLOAT32));
  const Tensor scaled =
      "multiply"_op(CastTo(args[0].as.tensor, Widened(dtype)), p < 1 ? 1 / (1 - p) : 0.0);
  return CastTo("where"_op("less"_op(chances, p), 0.0, scaled).get(), dtype);
}

}  // namespace

void DefineRandom(const Registrar& registrar) {
  const auto draw = [&](const char* schema, const char* doc, KrKernel rule) {
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .tags = KR_OP_RANDOM,
                       .derive = KR_DERIVE_OUT,
                       .rule = rule,
                       .cost = 1.0});
  };
  draw(
      "random_uniform(Tensor state, SymInt[] shape, float low=0.0, float high=1.0, *, "
      "DType? dtype=None) -> Tensor",
      "Floats drawn evenly from `low` up to `high`, float64 by default. `state` is a generator's "
      "seed and its count of draws, as int64[2]. It is only read, so the same state gives the same "
      "numbers. docs/random.md defines each element's bits.",
      kKernel<UniformRule>);
  draw(
      "random_normal(Tensor state, SymInt[] shape, float loc=0.0, float scale=1.0, *, "
      "DType? dtype=None) -> Tensor",
      "Normally distributed floats with mean `loc` and standard deviation `scale`, float64 by "
      "default. `state` is as in `random_uniform`.",
      kKernel<NormalRule>);
  draw(
      "random_integers(Tensor state, SymInt[] shape, Scalar low, Scalar high, *, "
      "DType? dtype=None, bool endpoint=False) -> Tensor",
      "Integers drawn evenly from `low` up to `high`, which is included only with `endpoint`. They "
      "are int64 by default. `state` is as in `random_uniform`.",
      kKernel<IntegersRule>);
  const auto draw_each = [&](const char* schema, const char* doc, KrKernel rule) {
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .tags = KR_OP_RANDOM,
                       .rule = rule,
                       .cost = 1.0,
                       .attributes = {MayRaise()}});
  };
  draw_each("random_gamma(Tensor state, Tensor concentration) -> Tensor",
            "For each `concentration`, a float from the gamma distribution with that shape "
            "parameter and a scale of 1. `state` is as in `random_uniform`.",
            kKernel<ParameterizedDrawRule<false>>);
  draw_each("random_poisson(Tensor state, Tensor rate) -> Tensor",
            "For each `rate`, an int64 from the Poisson distribution with that mean. `state` is as "
            "in `random_uniform`.",
            kKernel<ParameterizedDrawRule<true>>);
  draw_each("random_binomial(Tensor state, Tensor count, Tensor probability) -> Tensor",
            "For each integer `count`, how many of so many trials succeed, as int64. `probability` "
            "has the same shape. `state` is as in `random_uniform`.",
            kKernel<BinomialRule>);
  Define(registrar, {.schema = "dropout(Tensor x, Tensor state, float p=0.5) -> Tensor",
                     .doc = "Zero where a float32 `random_uniform(state, x.shape)` is below `p`, "
                            "and `x / (1 - p)` elsewhere. PyTorch's `dropout` in training.",
                     .tags = KR_OP_RANDOM,
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<DropoutRule>,
                     .decomposition = kReturns<Dropout>,
                     .attributes = {KeepsGradient()}});
  Define(registrar,
         {.schema = "take_draws_(Tensor(a!) state, int count=1, Tensor? undo=None) -> Tensor",
          .doc = "Moves a generator's `state` on by `count` draws and gives the state as it was, "
                 "in one step. With `undo`, the result of such a call, it gives those draws back "
                 "instead, unless later ones have been taken.",
          .rule = kKernel<TakeDrawsRule>,
          .generic = kKernel<TakeDraws>});
}

}  // namespace keyrail::ops
