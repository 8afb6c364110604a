// Sorting, searching in what is sorted, and sets.

#include "keyrail/sdk/element.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

template <bool kGivesIndices>
void SortRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  CheckKind(DTypeOf(x), kReals);
  NormalizeAxis(args[1].as.i, RankOf(x));
  results[0] = NewResult(call, kGivesIndices ? KR_DTYPE_INT64 : DTypeOf(x), ShapeOf(x));
}

void TopKRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  CheckKind(DTypeOf(x), kReals);
  const int axis = NormalizeAxis(args[2].as.i, RankOf(x));
  const Size k = Size::Of(args[1]);
  SizeVector shape(ShapeOf(x));
  if (!Require((k >= 0) & (k <= shape[axis]))) {
    Fail(KR_ERROR_VALUE, "cannot take ", k, " elements along axis ", axis, " of shape ",
         ShapeOf(x));
  }
  shape[axis] = k;
  results[0] = NewResult(call, DTypeOf(x), shape);
  results[1] = NewResult(call, KR_DTYPE_INT64, shape);
}

void TopK(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const int axis = NormalizeAxis(args[2].as.i, RankOf(x));
  const KrValue first_k[] = {kr_none(), args[1], kr_none()};
  const auto first_of = [&](const Tensor& order) {
    return IndexAlong(Borrow(order), axis, kr_slice(first_k));
  };
  Tensor indices;
  if (args[3].as.i != 0) {
    // Descending order would put NaNs last. Two reversals put them first, and leave ties in order.
    const KrValue axes = kr_list(&args[2], 1);
    const Tensor order = "flip"_op("argsort"_op("flip"_op(x, axes), axis), axes);
    indices = "subtract"_op((ShapeOf(x)[axis] - 1).AsValue(), first_of(order));
  } else {
    indices = "copy"_op(first_of("argsort"_op(x, axis)));
  }
  results[0] = kr_tensor("take_along_axis"_op(x, indices, axis).Release());
  results[1] = kr_tensor(indices.Release());
}

// The dtype in which the first two arguments are compared. An integer that does not fit the other's
// dtype is no error: it is just beyond every element.
KrDType ComparedType(const KrValue* args) {
  const std::span<const KrValue> operands(args, 2);
  KrDType dtype = ResultType(operands);
  for (const KrValue& operand : operands) {
    const bool integer = operand.tag == KR_INT || operand.tag == KR_UINT;
    if (integer && IsInteger(dtype) && !IntegerFits(operand, dtype)) {
      dtype = Promote(dtype, DefaultDType(operand));
    }
  }
  return dtype;
}

void SearchSortedRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  if (shape.size() != 1) Fail(KR_ERROR_VALUE, "x1 must have one axis, not shape ", shape);
  if (const std::string_view side = StringOf(args[2]); side != "left" && side != "right") {
    Fail(KR_ERROR_VALUE, "side must be 'left' or 'right', not '", side, "'");
  }
  if (const KrTensor* sorter = TensorOf(args[3])) {
    if (!IsInteger(DTypeOf(sorter))) {
      Fail(KR_ERROR_TYPE, "sorter must hold integers, not ", DTypeName(DTypeOf(sorter)));
    }
    if (!Require(Equal(ShapeOf(sorter), shape))) {
      Fail(KR_ERROR_VALUE, "sorter has shape ", ShapeOf(sorter), ", but x1 has shape ", shape);
    }
  }
  const KrDType dtype = ComparedType(args);
  CheckKind(dtype, kReals);
  MarkPromoted(call, 0b11, dtype);
  results[0] = NewResult(call, KR_DTYPE_INT64, ShapeOfOperand(args[1]));
}

void IsInRule(KrCall& call, const KrValue* args, KrValue* results) {
  MarkPromoted(call, 0b11, ComparedType(args));
  results[0] = NewResult(call, KR_DTYPE_BOOL, ShapeOfOperand(args[0]));
}

// The results of unique_all, in order. Its kin give some of them.
enum Part { kValues, kIndices, kInverse, kCounts };

template <Part... kParts>
void UniqueRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const Size most = x->numel;
  KrSize count = 0;
  Check(api->unknown_size(&call, Known(most > 0) ? 1 : 0, most.raw(), &count));
  const SizeVector distinct = {count};
  for (const Part part : {kParts...}) {
    *results++ = NewResult(call, part == kValues ? DTypeOf(x) : KR_DTYPE_INT64,
                           part == kInverse ? ShapeOf(x) : distinct);
  }
}

template <Part... kParts>
void PickFromUniqueAll(KrCall&, const KrValue* args, KrValue* results) {
  Results all(kCounts + 1);
  Check(api->call("unique_all"_op.get(), args, 1, all.data()));
  for (const Part part : {kParts...}) *results++ = all.Take(part).Release();
}

// Comparisons count as FLOPs.
Cost SortCost(const KrValue* args, const KrValue* /*results*/) {
  return {.flops = ElementsIn(args[0]) * Log2(SizeAlong(args[0], args[1].as.i))};
}

Cost TopKCost(const KrValue* args, const KrValue* /*results*/) {
  return {.flops = ElementsIn(args[0])};
}

template <int kAmong, int kSought>
Cost SearchCost(const KrValue* args, const KrValue* /*results*/) {
  return {.flops = ElementsIn(args[kSought]) * Log2(ElementsIn(args[kAmong]))};
}

template <Part... kParts>
void DefineUnique(const Registrar& registrar, const char* schema, const char* doc,
                  const char* python = nullptr) {
  constexpr bool kPrimitive = sizeof...(kParts) == kCounts + 1;
  Define(registrar, {.schema = schema,
                     .doc = doc,
                     .tags = KR_OP_DYNAMIC_SHAPE,
                     .rule = kKernel<UniqueRule<kParts...>>,
                     .decomposition = kPrimitive ? nullptr : kKernel<PickFromUniqueAll<kParts...>>,
                     .cost = SearchCost<0, 0>,
                     .python = python});
}

}  // namespace

void DefineSorting(const Registrar& registrar) {
  Define(registrar,
         {.schema =
              "sort(Tensor x, int axis=-1, *, bool descending=False, bool stable=True) -> Tensor",
          .doc = "The elements in ascending or `descending` order along the axis, with NaNs last "
                 "in either direction. NumPy's `sort`.",
          .derive = KR_DERIVE_OUT | KR_DERIVE_IN_PLACE,
          .rule = kKernel<SortRule<false>>,
          .cost = SortCost});
  Define(registrar, {.schema = "argsort(Tensor x, int axis=-1, *, bool descending=False, "
                               "bool stable=True) -> Tensor",
                     .doc = "The int64 indices along the axis that put `x` in the order of `sort`. "
                            "If `stable`, equal elements keep their order, also when `descending`.",
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<SortRule<true>>,
                     .cost = SortCost});
  Define(registrar, {.schema = "topk(Tensor x, SymInt k, int axis=-1, *, bool largest=True) -> "
                               "(Tensor values, Tensor indices)",
                     .doc = "The `k` largest elements along the axis, the largest first, or else "
                            "the `k` smallest, the smallest first; and their int64 indices. A NaN "
                            "is larger than any number, and of equal elements the earlier comes "
                            "first. PyTorch's `topk`.",
                     .rule = kKernel<TopKRule>,
                     .decomposition = kKernel<TopK>,
                     .cost = TopKCost});
  Define(registrar, {.schema = "searchsorted(Tensor x1, Operand x2, str side=\"left\", "
                               "Tensor? sorter=None) -> Tensor",
                     .doc = "For each element of `x2`, the int64 index at which it would go in the "
                            "vector `x1`: before any equal elements if `side` is 'left', and after "
                            "them if it is 'right'. `x1` is in ascending order with NaNs last, or "
                            "else the indices in `sorter` put it so. NumPy's `searchsorted`.",
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<SearchSortedRule>,
                     .cost = SearchCost<0, 1>,
                     .attributes = {MayRaiseForIntegers("sorter")},
                     .python = "kr Tensor side=left|right"});
  Define(registrar, {.schema = "isin(Operand x1, Operand x2, *, bool invert=False) -> Tensor",
                     .doc = "Whether each element of `x1` equals some element of `x2`; or none, "
                            "with `invert`. NaN equals nothing. NumPy's `isin`.",
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<IsInRule>,
                     .cost = SearchCost<1, 0>,
                     .python = "kr"});
  DefineUnique<kValues, kIndices, kInverse, kCounts>(
      registrar, "unique_all(Tensor x) -> (Tensor, Tensor, Tensor, Tensor)",
      "Four results: the distinct values, as `unique_values` gives them; the row-major index at "
      "which each first occurs; for each element of `x`, the index of its value; and how often "
      "each occurs. The last three are int64. NumPy's `unique_all`.");
  DefineUnique<kValues, kCounts>(
      registrar, "unique_counts(Tensor x) -> (Tensor, Tensor)",
      "The first and last results of `unique_all`: the distinct values and their counts.");
  DefineUnique<kValues, kInverse>(registrar, "unique_inverse(Tensor x) -> (Tensor, Tensor)",
                                  "The first and third results of `unique_all`: the distinct "
                                  "values, and the indices into them that rebuild `x`.");
  DefineUnique<kValues>(registrar, "unique_values(Tensor x) -> Tensor",
                        "The distinct values, as a vector in ascending order. Each NaN is "
                        "distinct, and -0 is the same as 0.",
                        "kr");
}

}  // namespace keyrail::ops
