// Kernels of the pointwise operators. A new one needs a line in kKernels, and its loops.
#include <utility>

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/loops/scalar_map.h"
#include "plugins/cpu/map.h"
#include "plugins/cpu/reduce.h"

namespace keyrail::cpu {
namespace {

// The work for one element, which decides when threads are worth their while.
constexpr int kCheap = 1;
constexpr int kCostly = 6;

MapLoop FindLoop(Map op, KrDType dtype) {
  const MapLoop loop = ActiveLoops().map(op, ComputeDType(dtype));
  if (loop == nullptr) Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", DTypeName(dtype));
  return loop;
}

[[gnu::always_inline]] inline Operand Result(const KrValue* results) {
  return {results[0].as.tensor, ComputeDType(DTypeOf(results[0].as.tensor))};
}

[[gnu::always_inline]] inline Operand Input(const KrValue& value, KrDType dtype) {
  return {value, dtype, ComputeDType(dtype)};
}

template <Map kOp, int kCost = kCheap>
void Unary(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = call.promoted_args != 0 ? call.promoted_dtype : DTypeOf(args[0].as.tensor);
  RunMap<2>(FindLoop(kOp, dtype), kCost, {Result(results), Input(args[0], dtype)});
}

void RunBinary(Map op, int cost, KrDType dtype, const KrValue& a, const KrValue& b,
               const KrValue* results) {
  RunMap<3>(FindLoop(op, dtype), cost, {Result(results), Input(a, dtype), Input(b, dtype)});
}

template <Map kOp>
void Binary(KrCall& call, const KrValue* args, KrValue* results) {
  RunBinary(kOp, kCheap, call.promoted_dtype, args[0], args[1], results);
}

// The 64-bit dtype that holds an integer operand exactly, or none for any other operand.
KrDType ExactDType(const KrValue& operand) {
  if (operand.tag == KR_FLOAT || operand.tag == KR_COMPLEX) return KR_DTYPE_NONE;
  if (operand.tag != KR_TENSOR) return operand.tag == KR_UINT ? KR_DTYPE_UINT64 : KR_DTYPE_INT64;
  const KrDType dtype = DTypeOf(operand.as.tensor);
  if (IsInexact(dtype)) return KR_DTYPE_NONE;
  return dtype == KR_DTYPE_UINT64 ? dtype : KR_DTYPE_INT64;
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
  if (right == KR_DTYPE_NONE) return RunBinary(kOp, kCheap, call.promoted_dtype, a, b, results);
  if (left == right) return RunBinary(kOp, kCheap, left, a, b, results);
  const MapLoop loop = left == KR_DTYPE_INT64 ? kScalarMap<CompareMixed<kOp, int64_t, uint64_t>>
                                              : kScalarMap<CompareMixed<kOp, uint64_t, int64_t>>;
  MapInTiles<3>(loop, kCostly, {Result(results), Input(a, left), Input(b, right)});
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
  RunBinary(Map::kPow, kCostly, call.promoted_dtype, args[0], args[1], results);
}

void Where(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = call.promoted_dtype;
  RunMap<4>(FindLoop(Map::kWhere, dtype), kCheap,
            {Result(results), Input(args[0], KR_DTYPE_BOOL), Input(args[1], dtype),
             Input(args[2], dtype)});
}

void Gelu(KrCall& call, const KrValue* args, KrValue* results) {
  if (StringOf(args[1]) == "tanh") return Unary<Map::kGeluTanh, kCostly>(call, args, results);
  Unary<Map::kGelu, kCostly>(call, args, results);
}

void StridedCopy(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  CopyTensor(args[0].as.tensor, args[1]);
}

constexpr struct {
  const char* op;
  int num_args;
  KrKernel kernel;
} kKernels[] = {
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
    {"isnan", 1, kKernel<Unary<Map::kIsNan>>},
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
};

}  // namespace

void RegisterPointwise(const Registrar& registrar) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  for (const auto& [op, num_args, kernel] : kKernels) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, kAnyOperands | KR_KERNEL_IN_PLACE);
  }
  registrar.DeviceKernel("strided_copy", kDevice, 2, kKernel<StridedCopy>, kAnyOperands);
}

}  // namespace keyrail::cpu
