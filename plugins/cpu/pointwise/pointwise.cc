// Kernels of the pointwise operators. A new one needs a line in kKernels, and its loops.
#include "plugins/cpu/pointwise/pointwise.h"

#include <utility>

#include "libs/loops/scalar_map.h"
#include "plugins/cpu/index/order.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"
#include "plugins/cpu/reduce/reduce.h"

namespace keyrail::cpu {
namespace {

// The work for one element, which decides when threads are worth their while.
constexpr int kCheap = 1;
constexpr int kCostly = 6;

MapLoop FindLoop(Map op, KrDType dtype) {
  const MapLoop loop = ActiveLoops().map(op, dtype);
  if (loop == nullptr) Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", DTypeName(dtype));
  return loop;
}

[[gnu::always_inline]] inline Operand Result(const KrValue* results) {
  return {results[0].as.tensor, ComputeDType(DTypeOf(results[0].as.tensor))};
}

[[gnu::always_inline]] inline Operand Input(const KrValue& value, KrDType dtype) {
  return {value, dtype, ComputeDType(dtype)};
}

[[gnu::noinline]] void Record(const KrCall& call, MapLoop loop, int cost,
                              std::span<const Operand> operands) {
  *static_cast<Recipe*>(call.data) = {loop, cost, {operands.begin(), operands.end()}};
}

// Every kernel ends in this or in Assign, so that fusion can follow it.
template <int N>
[[gnu::always_inline]] inline void Compute(const KrCall& call, MapLoop loop, int cost,
                                           const Operands<N>& operands) {
  if (call.data != nullptr) [[unlikely]] {
    return Record(call, loop, cost, operands);
  }
  RunMap<N>(loop, cost, operands);
}

void Assign(const KrCall& call, const KrValue& from, const KrValue* results) {
  const KrTensor* result = results[0].as.tensor;
  const KrDType dtype = DTypeOf(result);
  if (call.data != nullptr) {
    return Record(call, nullptr, kCheap, {{Operand(result, dtype), Operand(from, dtype, dtype)}});
  }
  const bool is_in_place =
      from.tag == KR_TENSOR && DataOf<void>(result) == DataOf<void>(from.as.tensor);
  if (!is_in_place) CopyTensor(result, from);
}

void RunUnary(const KrCall& call, Map op, int cost, const KrValue& x, const KrValue* results) {
  const KrDType dtype = call.promoted_dtype;
  Compute<2>(call, FindLoop(op, ComputeDType(dtype)), cost, {Result(results), Input(x, dtype)});
}

template <Map kOp, int kCost = kCheap>
void Unary(KrCall& call, const KrValue* args, KrValue* results) {
  RunUnary(call, kOp, kCost, args[0], results);
}

void RunBinary(const KrCall& call, Map op, int cost, KrDType dtype, const KrValue& a,
               const KrValue& b, const KrValue* results) {
  // Half types are widened for a loop unless they have one of their own.
  const KrDType wanted = ActiveLoops().map(op, dtype) != nullptr ? dtype : ComputeDType(dtype);
  const KrTensor* result = results[0].as.tensor;
  Compute<3>(call, FindLoop(op, wanted), cost,
             {Operand(result, DTypeOf(result) == dtype ? wanted : DTypeOf(result)),
              Operand(a, dtype, wanted), Operand(b, dtype, wanted)});
}

template <Map kOp, int kCost = kCheap>
void Binary(KrCall& call, const KrValue* args, KrValue* results) {
  RunBinary(call, kOp, kCost, call.promoted_dtype, args[0], args[1], results);
}

void Positive(KrCall& call, const KrValue* args, KrValue* results) {
  Assign(call, args[0], results);
}

// For an operator that changes no number of a kind before kFirst.
template <Map kOp, Kind kFirst>
void UnaryFrom(KrCall& call, const KrValue* args, KrValue* results) {
  if (KindOf(call.promoted_dtype) < kFirst) return Positive(call, args, results);
  Unary<kOp>(call, args, results);
}

// For a test that has the same answer for every integer.
template <Map kOp, bool kOfIntegers>
void Classify(KrCall& call, const KrValue* args, KrValue* results) {
  if (IsInexact(call.promoted_dtype)) return Unary<kOp>(call, args, results);
  Assign(call, kr_bool(kOfIntegers), results);
}

void Square(KrCall& call, const KrValue* args, KrValue* results) {
  RunBinary(call, Map::kMultiply, kCheap, call.promoted_dtype, args[0], args[0], results);
}

void Reciprocal(KrCall& call, const KrValue* args, KrValue* results) {
  RunBinary(call, Map::kDivide, kCheap, call.promoted_dtype, kr_int(1), args[0], results);
}

// The rule promotes only the bounds that can have an effect.
void Clip(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = call.promoted_dtype;
  switch (call.promoted_args) {
    case 0b001:
      return Positive(call, args, results);
    case 0b011:
      return RunBinary(call, Map::kMaximum, kCheap, dtype, args[0], args[1], results);
    case 0b101:
      return RunBinary(call, Map::kMinimum, kCheap, dtype, args[0], args[2], results);
    default:
      Compute<4>(
          call, FindLoop(Map::kClip, ComputeDType(dtype)), kCheap,
          {Result(results), Input(args[0], dtype), Input(args[1], dtype), Input(args[2], dtype)});
  }
}

template <Map kOp, typename A, typename B>
bool CompareMixed(A a, B b) {
  if (kOp == Map::kLess) return std::cmp_less(a, b);
  if (kOp == Map::kLessEqual) return std::cmp_less_equal(a, b);
  return std::cmp_equal(a, b) == (kOp == Map::kEqual);
}

// Integers that no integer dtype holds together promote to float64, which would round them.
template <Map kOp, bool kSwapped = false>
void Compare(KrCall& call, const KrValue* args, KrValue* results) {
  const KrValue& a = args[kSwapped ? 1 : 0];
  const KrValue& b = args[kSwapped ? 0 : 1];
  const KrDType left = IsInexact(call.promoted_dtype) ? ExactDType(a) : KR_DTYPE_NONE;
  const KrDType right = left != KR_DTYPE_NONE ? ExactDType(b) : KR_DTYPE_NONE;
  if (right == KR_DTYPE_NONE)
    return RunBinary(call, kOp, kCheap, call.promoted_dtype, a, b, results);
  if (left == right) return RunBinary(call, kOp, kCheap, left, a, b, results);
  const MapLoop loop = left == KR_DTYPE_INT64 ? kScalarMap<CompareMixed<kOp, int64_t, uint64_t>>
                                              : kScalarMap<CompareMixed<kOp, uint64_t, int64_t>>;
  Compute<3>(call, loop, kCostly, {Result(results), Input(a, left), Input(b, right)});
}

void RefuseNegativeExponent(const KrValue& exponent) {
  int64_t lowest = exponent.tag == KR_INT ? exponent.as.i : 0;
  const KrTensor* tensor = TensorOf(exponent);
  if (tensor != nullptr && KindOf(DTypeOf(tensor)) == Kind::kSigned) lowest = Lowest(tensor);
  if (lowest < 0) {
    Fail(KR_ERROR_VALUE, "integers cannot be raised to a negative power such as ", lowest);
  }
}

void Pow(KrCall& call, const KrValue* args, KrValue* results) {
  if (IsInteger(call.promoted_dtype)) RefuseNegativeExponent(args[1]);
  RunBinary(call, Map::kPow, kCostly, call.promoted_dtype, args[0], args[1], results);
}

void Where(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = call.promoted_dtype;
  Compute<4>(call, FindLoop(Map::kWhere, dtype), kCheap,
             {Operand(results[0].as.tensor, dtype), Input(args[0], KR_DTYPE_BOOL),
              Operand(args[1], dtype, dtype), Operand(args[2], dtype, dtype)});
}

void Gelu(KrCall& call, const KrValue* args, KrValue* results) {
  if (StringOf(args[1]) == "tanh") return Unary<Map::kGeluTanh, kCostly>(call, args, results);
  Unary<Map::kGelu, kCostly>(call, args, results);
}

void StridedCopy(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  CopyTensor(args[0].as.tensor, args[1]);
}

constexpr PointwiseKernel kKernels[] = {
    {"add", 2, kKernel<Binary<Map::kAdd>>},
    {"subtract", 2, kKernel<Binary<Map::kSubtract>>},
    {"multiply", 2, kKernel<Binary<Map::kMultiply>>},
    {"divide", 2, kKernel<Binary<Map::kDivide>>},
    {"pow", 2, kKernel<Pow>},
    {"maximum", 2, kKernel<Binary<Map::kMaximum>>},
    {"minimum", 2, kKernel<Binary<Map::kMinimum>>},
    {"bitwise_and", 2, kKernel<Binary<Map::kAnd>>},
    {"bitwise_or", 2, kKernel<Binary<Map::kOr>>},
    {"bitwise_xor", 2, kKernel<Binary<Map::kXor>>},
    {"equal", 2, kKernel<Compare<Map::kEqual>>},
    {"not_equal", 2, kKernel<Compare<Map::kNotEqual>>},
    {"less", 2, kKernel<Compare<Map::kLess>>},
    {"less_equal", 2, kKernel<Compare<Map::kLessEqual>>},
    {"greater", 2, kKernel<Compare<Map::kLess, /*kSwapped=*/true>>},
    {"greater_equal", 2, kKernel<Compare<Map::kLessEqual, /*kSwapped=*/true>>},
    {"negative", 1, kKernel<Unary<Map::kNegative>>},
    {"abs", 1, kKernel<Unary<Map::kAbs>>},
    {"bitwise_invert", 1, kKernel<Unary<Map::kInvert>>},
    {"isnan", 1, kKernel<Classify<Map::kIsNan, false>>},
    {"relu", 1, kKernel<Unary<Map::kRelu>>},
    {"exp", 1, kKernel<Unary<Map::kExp, kCostly>>},
    {"log", 1, kKernel<Unary<Map::kLog, kCostly>>},
    {"sqrt", 1, kKernel<Unary<Map::kSqrt, kCostly>>},
    {"tanh", 1, kKernel<Unary<Map::kTanh, kCostly>>},
    {"erf", 1, kKernel<Unary<Map::kErf, kCostly>>},
    {"sigmoid", 1, kKernel<Unary<Map::kSigmoid, kCostly>>},
    {"silu", 1, kKernel<Unary<Map::kSilu, kCostly>>},
    {"gelu", 2, kKernel<Gelu>},
    {"where", 3, kKernel<Where>},
    {"floor_divide", 2, kKernel<Binary<Map::kFloorDivide, kCostly>>},
    {"remainder", 2, kKernel<Binary<Map::kRemainder, kCostly>>},
    {"bitwise_left_shift", 2, kKernel<Binary<Map::kShiftLeft>>},
    {"bitwise_right_shift", 2, kKernel<Binary<Map::kShiftRight>>},
    {"logical_and", 2, kKernel<Binary<Map::kAnd>>},
    {"logical_or", 2, kKernel<Binary<Map::kOr>>},
    {"logical_xor", 2, kKernel<Binary<Map::kXor>>},
    {"logical_not", 1, kKernel<Unary<Map::kInvert>>},
    {"positive", 1, kKernel<Positive>},
    {"square", 1, kKernel<Square>},
    {"reciprocal", 1, kKernel<Reciprocal>},
    {"sin", 1, kKernel<Unary<Map::kSin, kCostly>>},
    {"cos", 1, kKernel<Unary<Map::kCos, kCostly>>},
    {"tan", 1, kKernel<Unary<Map::kTan, kCostly>>},
    {"asin", 1, kKernel<Unary<Map::kAsin, kCostly>>},
    {"acos", 1, kKernel<Unary<Map::kAcos, kCostly>>},
    {"atan", 1, kKernel<Unary<Map::kAtan, kCostly>>},
    {"sinh", 1, kKernel<Unary<Map::kSinh, kCostly>>},
    {"cosh", 1, kKernel<Unary<Map::kCosh, kCostly>>},
    {"asinh", 1, kKernel<Unary<Map::kAsinh, kCostly>>},
    {"acosh", 1, kKernel<Unary<Map::kAcosh, kCostly>>},
    {"atanh", 1, kKernel<Unary<Map::kAtanh, kCostly>>},
    {"expm1", 1, kKernel<Unary<Map::kExpm1, kCostly>>},
    {"log1p", 1, kKernel<Unary<Map::kLog1p, kCostly>>},
    {"log2", 1, kKernel<Unary<Map::kLog2, kCostly>>},
    {"log10", 1, kKernel<Unary<Map::kLog10, kCostly>>},
    {"atan2", 2, kKernel<Binary<Map::kAtan2, kCostly>>},
    {"hypot", 2, kKernel<Binary<Map::kHypot, kCostly>>},
    {"logaddexp", 2, kKernel<Binary<Map::kLogAddExp, kCostly>>},
    {"floor", 1, kKernel<UnaryFrom<Map::kFloor, Kind::kFloat>>},
    {"ceil", 1, kKernel<UnaryFrom<Map::kCeil, Kind::kFloat>>},
    {"trunc", 1, kKernel<UnaryFrom<Map::kTrunc, Kind::kFloat>>},
    {"round", 1, kKernel<UnaryFrom<Map::kRound, Kind::kFloat>>},  // Declines `decimals`.
    {"conj", 1, kKernel<UnaryFrom<Map::kConj, Kind::kComplex>>},
    {"sign", 1, kKernel<Unary<Map::kSign>>},
    {"signbit", 1, kKernel<Unary<Map::kSignBit>>},
    {"copysign", 2, kKernel<Binary<Map::kCopySign>>},
    {"isinf", 1, kKernel<Classify<Map::kIsInf, false>>},
    {"isfinite", 1, kKernel<Classify<Map::kIsFinite, true>>},
    {"nextafter", 2, kKernel<Binary<Map::kNextAfter, kCostly>>},
    {"clip", 3, kKernel<Clip>},
};

}  // namespace

std::span<const PointwiseKernel> PointwiseKernels() { return kKernels; }

void RegisterPointwise(const Registrar& registrar) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  for (const auto& [op, num_args, kernel] : kKernels) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, kAnyOperands | KR_KERNEL_IN_PLACE);
  }
  registrar.DeviceKernel("strided_copy", kDevice, 2, kKernel<StridedCopy>, kAnyOperands);
}

}  // namespace keyrail::cpu
