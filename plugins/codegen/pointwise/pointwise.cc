#include "plugins/codegen/pointwise/pointwise.h"

#include "plugins/codegen/pointwise/map.h"

namespace keyrail::codegen {
namespace {

constexpr int kMostInputs = 3;

Failure NegativePower(int64_t exponent) {
  return {KR_ERROR_VALUE,
          Concat("integers cannot be raised to a negative power such as ", exponent)};
}

// `code` is the kernel's `kFormula`.
void RunFormula(const Queue& queue, const Formula& formula, int code, const KrValue* args,
                const KrTensor* result) {
  Map<1 + kMostInputs> map;
  int64_t settings[kResultSetting + 1 + kMostInputs] = {static_cast<int>(formula.map),
                                                        formula.is_of_truths, 0, DTypeOf(result)};
  int64_t numbers[kMostInputs][2] = {};
  const KrTensor* inputs[kMostInputs] = {};
  map.AddOperand(result, result->itemsize);
  for (int k = 0; k < kMostInputs; ++k) {
    const KrValue operand = k < formula.arity ? args[formula.arguments[k]] : kr_none();
    inputs[k] = TensorOf(operand);
    map.AddOperand(inputs[k], inputs[k] != nullptr ? inputs[k]->itemsize : 0);
    if (operand.tag == KR_NONE) continue;
    settings[kResultSetting + 1 + k] =
        inputs[k] != nullptr ? DTypeOf(inputs[k]) : formula.number_dtypes[k];
    if (inputs[k] != nullptr) continue;
    settings[kNumbersSetting] |= 1 << k;
    StoreElement(operand, formula.number_dtypes[k], numbers[k]);
  }
  for (int64_t& dtype : std::span(settings).subspan(kResultSetting)) {
    // Dtypes of one size share the kernel that moves bits.
    if (code == kBitsFormula) dtype = KR_DTYPE_NONE;
    queue.Require(static_cast<KrDType>(dtype));
  }
  for (int i = 0; i < RankOf(result); ++i) {
    strided::Axis<1 + kMostInputs> axis = {result->dl.shape[i], {strided::ByteStride(result, i)}};
    for (int k = 0; k < kMostInputs; ++k) {
      if (inputs[k] == nullptr) continue;
      axis.strides[k + 1] = strided::BroadcastStride(inputs[k], i, RankOf(result));
    }
    map.AddAxis(axis);
  }
  const bool checks = formula.map == pointwise::Map::kPow && inputs[1] != nullptr &&
                      KindOf(formula.type.dtype) == Kind::kSigned;
  map.Run(queue, /*results=*/1,
          {formula.type, code, settings, std::span(&numbers[0][0], sizeof(numbers) / 8),
           checks ? Describe(NegativePower) : nullptr},
          result->numel);
}

int CodeOf(const Queue& queue, const Formula& formula, const KrTensor* result) {
  const bool is_shared =
      !queue.Specializes(result->numel) && pointwise::RowOf(formula.map).cost == pointwise::kCheap;
  return is_shared ? kAnyCheapFormula : static_cast<int>(formula.map);
}

void Pointwise(KrCall& call, const KrValue* args, KrValue* results) {
  const auto& row = *static_cast<const pointwise::Row*>(call.data);
  KrDType dtypes[kMostInputs] = {};
  for (int i = 0; i < row.arity; ++i) {
    if (const KrTensor* tensor = TensorOf(args[i])) dtypes[i] = DTypeOf(tensor);
  }
  const Queue queue(call);
  const Formula formula = FormulaOf(row, call, args, dtypes);
  const KrTensor* result = results[0].as.tensor;
  RunFormula(queue, formula, CodeOf(queue, formula, result), args, result);
}

void StridedCopy(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  Copy(Queue(call), args[0].as.tensor, args[1]);
}

// Integers that no integer dtype holds together promote to float64, which would round them.
void CompareExactly(Formula& formula, const KrValue* args, const KrDType* dtypes) {
  for (int i = 0; i < 2; ++i) {
    const bool is_tensor = dtypes[i] != KR_DTYPE_NONE;
    if (is_tensor ? IsInexact(dtypes[i]) : args[i].tag == KR_FLOAT || args[i].tag == KR_COMPLEX) {
      return;
    }
  }
  if (!IsInexact(formula.type.dtype)) return;
  formula.type = {KR_DTYPE_INT64};
  for (int k = 0; k < 2; ++k) {
    formula.number_dtypes[k] =
        args[formula.arguments[k]].tag == KR_UINT ? KR_DTYPE_UINT64 : KR_DTYPE_INT64;
  }
}

}  // namespace

Formula FormulaOf(const pointwise::Row& row, const KrCall& call, const KrValue* args,
                  const KrDType* dtypes) {
  using enum pointwise::Map;
  const KrDType dtype = call.promoted_dtype;
  Formula formula = {row.map,   ComputeType(dtype), dtype == KR_DTYPE_BOOL,
                     row.arity, {0, 1, 2},          {dtype, dtype, dtype}};
  const auto become = [&](pointwise::Map map) {
    formula.map = map;
    formula.arity = pointwise::RowOf(map).arity;
  };
  switch (row.map) {
    case kGreater:
    case kGreaterEqual:
      become(row.map == kGreater ? kLess : kLessEqual);
      std::swap(formula.arguments[0], formula.arguments[1]);
      [[fallthrough]];
    case kEqual:
    case kNotEqual:
    case kLess:
    case kLessEqual:
      CompareExactly(formula, args, dtypes);
      break;
    case kPow:
      if (IsInteger(dtype) && args[1].tag == KR_INT && args[1].as.i < 0) {
        Fail(KR_ERROR_VALUE, NegativePower(args[1].as.i).message);
      }
      if ((args[1].tag == KR_INT && args[1].as.i == 2) ||
          (args[1].tag == KR_FLOAT && args[1].as.f == 2)) {
        become(kSquare);
      }
      break;
    case kClip:
      // The rule promotes only the bounds that can have an effect.
      if (call.promoted_args == 0b001) become(kPositive);
      if (call.promoted_args == 0b011) become(kMaximum);
      if (call.promoted_args == 0b101) become(kMinimum), formula.arguments[1] = 2;
      break;
    case kGelu:
      if (StringOf(args[1]) == "tanh") become(kGeluTanh);
      break;
    default:
      break;
  }
  return formula;
}

void Copy(const Queue& queue, const KrTensor* to, const KrValue& source) {
  const KrTensor* from = TensorOf(source);
  const bool converts = from != nullptr && DTypeOf(from) != DTypeOf(to);
  const Formula formula = {.map = pointwise::Map::kPositive,
                           .type = ComputeType(converts ? DTypeOf(from) : KrDType{KR_DTYPE_UINT32}),
                           .arity = 1,
                           .number_dtypes = {DTypeOf(to)}};
  RunFormula(queue, formula, converts ? CodeOf(queue, formula, to) : kBitsFormula, &source, to);
}

void AddPointwise(const Operators& operators) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  for (const pointwise::Row& row : pointwise::kRows) {
    if (!row.IsOperator()) continue;
    operators.Add(row.name, row.NumArgs(), kKernel<Pointwise>, kAnyOperands | KR_KERNEL_IN_PLACE,
                  &row, /*takes_float8=*/true);
  }
  operators.Add("strided_copy", 2, kKernel<StridedCopy>, kAnyOperands, nullptr,
                /*takes_float8=*/true);
}

}  // namespace keyrail::codegen
