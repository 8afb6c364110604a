// What the families of elementwise operators share: their rule, and how they are defined.
#pragma once

#include "keyrail/sdk/element.h"
#include "libs/pointwise/operators.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {

inline constexpr Kinds kNumbers = kAnyKind & ~kBools;
inline constexpr Kinds kBits = kBools | kIntegers;

using pointwise::Map;
using pointwise::Typing;

KrValue BroadcastResult(const KrCall& call, std::span<const KrValue> operands, KrDType dtype);

// The common case, row-major tensors of one shape, needs no broadcasting and no ordering of axes.
template <size_t kCount>
KrValue PointwiseResult(const KrCall& call, std::span<const KrValue, kCount> operands,
                        KrDType dtype) {
  const KrTensor* first = nullptr;
  for (const KrValue& operand : operands) {
    const KrTensor* tensor = TensorOf(operand);
    if (tensor == nullptr) continue;
    if ((tensor->flags & KR_TENSOR_CONTIGUOUS) == 0 ||
        (first != nullptr &&
         !std::ranges::equal(ShapeOf(first), ShapeOf(tensor), {}, &Size::raw, &Size::raw))) {
      return BroadcastResult(call, operands, dtype);
    }
    first = tensor;
  }
  return NewResult(call, dtype, first != nullptr ? ShapeOf(first) : Sizes());
}

// Integers compare exactly, even with a number that their dtype cannot hold.
inline KrDType ComparisonType(KrDType dtype, const KrValue& operand) {
  const bool whole = operand.tag == KR_INT || operand.tag == KR_UINT;
  if (!whole || !IsInteger(dtype) || IntegerFits(operand, dtype)) return dtype;
  return Promote(dtype, DefaultDType(operand));
}

template <int kArity, Kinds kKinds, Typing kTyping>
void PointwiseRule(KrCall& call, const KrValue* args, KrValue* results) {
  const std::span<const KrValue, kArity> operands(args, kArity);
  const bool all_tensors =
      kArity <= 2 && args[0].tag == KR_TENSOR && args[kArity - 1].tag == KR_TENSOR;
  KrDType dtype = all_tensors
                      ? Promote(DTypeOf(args[0].as.tensor), DTypeOf(args[kArity - 1].as.tensor))
                      : ResultType(operands);
  CheckKind(dtype, kKinds);
  if (kTyping == Typing::kInexact) dtype = ToInexact(dtype);
  if (kTyping == Typing::kQuotient && !IsInexact(dtype)) dtype = KR_DTYPE_FLOAT64;
  if (kTyping == Typing::kNumeric && dtype == KR_DTYPE_BOOL) dtype = KR_DTYPE_INT8;
  if (kTyping == Typing::kLogical) dtype = KR_DTYPE_BOOL;
  if (!all_tensors && IsInteger(dtype)) {
    for (const KrValue& operand : operands) {
      if (kTyping == Typing::kPredicate) dtype = ComparisonType(dtype, Hinted(operand));
      CheckNumberFits(operand, dtype);
    }
  }
  MarkPromoted(call, (1U << kArity) - 1, dtype);
  if (kTyping == Typing::kMagnitude) dtype = RealPartOf(dtype);
  results[0] =
      PointwiseResult(call, operands, kTyping == Typing::kPredicate ? KR_DTYPE_BOOL : dtype);
}

// A definition for each row of libs/pointwise/table.h, to which a file here may add.
struct TableDefinitions {
  Definition& operator[](Map op) { return rows[static_cast<int>(op)]; }

  std::vector<Definition> rows;
};

// In piecewise.cc.
void AddPiecewise(TableDefinitions& table);
// In special.cc.
void DefineSpecial(const Registrar& registrar);

// The two operands of a binary operator, which may be numbers, as tensors on one device.
std::pair<Tensor, Tensor> BothAs(KrDType dtype, const KrValue* args);

// A view of a complex tensor as real numbers, with the two parts along a new last axis.
inline Tensor PartsOf(const KrTensor* x) {
  return "view_dtype"_op("unsqueeze"_op(x, -1), kr_dtype(RealPartOf(DTypeOf(x))));
}

// Applies `formula` to a real tensor, or to the parts of a complex one.
template <typename Formula>
Tensor OnParts(const Tensor& x, Formula formula) {
  const KrDType dtype = DTypeOf(x.get());
  if (KindOf(dtype) != Kind::kComplex) return formula(x);
  const Tensor parts = Contiguous(formula(PartsOf(x.get())).get());
  return "slice"_op("view_dtype"_op(parts, kr_dtype(dtype)), Borrow({kr_ellipsis(), kr_int(0)}));
}

// Applies `formula` in a dtype wide enough that the result is rounded once.
template <typename Formula>
Tensor InFloatingPoint(const KrValue& x, Formula formula) {
  const KrDType dtype = ToInexact(DTypeOf(x.as.tensor));
  return CastTo(formula(CastTo(x.as.tensor, Widened(dtype))).get(), dtype);
}

}  // namespace keyrail::ops
