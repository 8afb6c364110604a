// Kernels of the pointwise operators. Each row of their table has one.
#include "plugins/cpu/pointwise/pointwise.h"

#include <utility>

#include "libs/loops/scalar_map.h"
#include "plugins/cpu/index/order.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"
#include "plugins/cpu/reduce/reduce.h"

namespace keyrail::cpu {
namespace {

using pointwise::kCheap;
using pointwise::kCostly;
using pointwise::RowOf;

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

void RunBinary(const KrCall& call, Map op, int cost, KrDType dtype, const KrValue& a,
               const KrValue& b, const KrValue* results) {
  // Half types are widened for a loop unless they have one of their own.
  const KrDType wanted = ActiveLoops().map(op, dtype) != nullptr ? dtype : ComputeDType(dtype);
  const KrTensor* result = results[0].as.tensor;
  Compute<3>(call, FindLoop(op, wanted), cost,
             {Operand(result, DTypeOf(result) == dtype ? wanted : DTypeOf(result)),
              Operand(a, dtype, wanted), Operand(b, dtype, wanted)});
}

// The kernel of an operator that only runs its loop.
template <Map kOp>
void Plain(KrCall& call, const KrValue* args, KrValue* results) {
  constexpr int kCost = RowOf(kOp).cost;
  const KrDType dtype = call.promoted_dtype;
  if constexpr (RowOf(kOp).arity == 1) {
    RunUnary(call, kOp, kCost, args[0], results);
  } else if constexpr (RowOf(kOp).arity == 2) {
    RunBinary(call, kOp, kCost, dtype, args[0], args[1], results);
  } else {
    Compute<4>(
        call, FindLoop(kOp, ComputeDType(dtype)), kCost,
        {Result(results), Input(args[0], dtype), Input(args[1], dtype), Input(args[2], dtype)});
  }
}

void Positive(KrCall& call, const KrValue* args, KrValue* results) {
  Assign(call, args[0], results);
}

// For an operator that changes no number of a kind before kFirst.
template <Map kOp, Kind kFirst>
void UnaryFrom(KrCall& call, const KrValue* args, KrValue* results) {
  if (KindOf(call.promoted_dtype) < kFirst) return Positive(call, args, results);
  Plain<kOp>(call, args, results);
}

// For a test that has the same answer for every integer.
template <Map kOp, bool kOfIntegers>
void Classify(KrCall& call, const KrValue* args, KrValue* results) {
  if (IsInexact(call.promoted_dtype)) return Plain<kOp>(call, args, results);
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
      Plain<Map::kClip>(call, args, results);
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
  Plain<Map::kPow>(call, args, results);
}

void Where(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = call.promoted_dtype;
  Compute<4>(call, FindLoop(Map::kWhere, dtype), kCheap,
             {Operand(results[0].as.tensor, dtype), Input(args[0], KR_DTYPE_BOOL),
              Operand(args[1], dtype, dtype), Operand(args[2], dtype, dtype)});
}

void Gelu(KrCall& call, const KrValue* args, KrValue* results) {
  if (StringOf(args[1]) == "tanh") return Plain<Map::kGeluTanh>(call, args, results);
  Plain<Map::kGelu>(call, args, results);
}

void StridedCopy(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  CopyTensor(args[0].as.tensor, args[1]);
}

// clang-format off
constexpr KrKernel KernelOr(KrKernel plain, Map op) {
  using enum Map;
  switch (op) {
    case kEqual: return kKernel<Compare<kEqual>>;
    case kNotEqual: return kKernel<Compare<kNotEqual>>;
    case kLess: return kKernel<Compare<kLess>>;
    case kLessEqual: return kKernel<Compare<kLessEqual>>;
    case kGreater: return kKernel<Compare<kLess, /*kSwapped=*/true>>;
    case kGreaterEqual: return kKernel<Compare<kLessEqual, /*kSwapped=*/true>>;
    case kIsNan: return kKernel<Classify<kIsNan, false>>;
    case kIsInf: return kKernel<Classify<kIsInf, false>>;
    case kIsFinite: return kKernel<Classify<kIsFinite, true>>;
    case kFloor: return kKernel<UnaryFrom<kFloor, Kind::kFloat>>;
    case kCeil: return kKernel<UnaryFrom<kCeil, Kind::kFloat>>;
    case kTrunc: return kKernel<UnaryFrom<kTrunc, Kind::kFloat>>;
    case kRound: return kKernel<UnaryFrom<kRound, Kind::kFloat>>;
    case kConj: return kKernel<UnaryFrom<kConj, Kind::kComplex>>;
    case kPositive: return kKernel<Positive>;
    case kSquare: return kKernel<Square>;
    case kReciprocal: return kKernel<Reciprocal>;
    case kPow: return kKernel<Pow>;
    case kClip: return kKernel<Clip>;
    case kWhere: return kKernel<Where>;
    case kGelu: return kKernel<Gelu>;
    default: return plain;
  }
}
// clang-format on

constexpr PointwiseKernel kKernels[] = {
#define KEYRAIL_ROW(Name, ...) \
  {RowOf(Map::k##Name), KernelOr(kKernel<Plain<Map::k##Name>>, Map::k##Name)},
#include "libs/pointwise/table.h"
};

}  // namespace

std::span<const PointwiseKernel> PointwiseKernels() { return kKernels; }

void RegisterPointwise(const Registrar& registrar) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  // The few operators whose rules take float8 see it widened, as they see a half type.
  for (const auto& [row, kernel] : kKernels) {
    if (!row.IsOperator()) continue;
    registrar.DeviceKernel(row.name, kDevice, row.NumArgs(), kernel,
                           kAnyOperands | KR_KERNEL_IN_PLACE, kEveryDType);
  }
  registrar.DeviceKernel("strided_copy", kDevice, 2, kKernel<StridedCopy>, kAnyOperands,
                         kEveryDType);
  RegisterSpecial(registrar);
}

}  // namespace keyrail::cpu
