// Picking parts of a tensor, and the pure forms of writing to such parts.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

// A slice's bound as Python reads it: counted from the end if negative, then clamped. Past one end
// the slice is empty anyway, so there a symbol is spared the clamp, which would burden every size
// and offset that follows from it.
Size ClampBound(const KrValue& bound, Size size, Size lowest, bool is_lower, Size if_absent) {
  if (bound.tag == KR_NONE) return if_absent;
  const Size given = Size::Of(bound);
  if (!given.is_symbolic() && !size.is_symbolic()) [[likely]] {
    return given.raw() < 0 ? Max(given + size, lowest) : Min(given, size + lowest);
  }
  if (!given.Hint() && !Known(given >= 0) && !Known(given < 0)) {  // Data decides its sign.
    const Size negative = -Max(Min(given, 0), -1);
    return Min(Max(given + negative * size, lowest), size + lowest);
  }
  const bool modest = std::abs(given.Hint().value_or(0)) <= INT32_MAX;
  if (Guard(given < 0)) return modest && !is_lower ? given + size : Max(given + size, lowest);
  return modest && is_lower ? given : Min(given, size + lowest);
}

void ApplySlice(const KrValue* parts, Size size, Size stride, Region& region) {
  const Size step = parts[2].tag == KR_NONE ? Size(1) : Size::Of(parts[2]);
  if (!Require(step != 0)) Fail(KR_ERROR_VALUE, "a slice's step cannot be zero");
  const bool up = Guard(step > 0);
  const Size lowest = up ? 0 : -1;
  const Size start = ClampBound(parts[0], size, lowest, up, up ? 0 : size - 1);
  const Size stop = ClampBound(parts[1], size, lowest, !up, up ? size : lowest);
  const Size distance = Max(up ? stop - start : start - stop, 0);
  const Size length = Known(step == 1) ? distance : (distance - 1) / (up ? step : -step) + 1;
  const bool empty = Known(length == 0);
  region.AddAxis(length, empty ? stride : SteppedStride(stride, step, length));
  if (!empty) region.offset += start * stride;
}

Tensor Slice(const KrTensor* x, const KrValue& index) {
  const int rank = RankOf(x);
  int indexed = 0;
  int ellipses = 0;
  for (const KrValue& item : ItemsOf(index)) {
    ellipses += item.tag == KR_ELLIPSIS ? 1 : 0;
    indexed += item.tag != KR_ELLIPSIS && item.tag != KR_NONE ? 1 : 0;
  }
  if (ellipses > 1)
    Fail(KR_ERROR_INDEX, "the index ", FormatValue(index), " has more than one ellipsis");
  if (indexed > rank) {
    Fail(KR_ERROR_INDEX, "the index ", FormatValue(index), " has too many items for shape ",
         ShapeOf(x));
  }

  Region region;
  region.offset = x->layout.offset;
  int axis = 0;
  for (const KrValue& item : ItemsOf(index)) {
    if (item.tag == KR_NONE) {
      region.AddAxis(1, 0);
    } else if (item.tag == KR_ELLIPSIS) {
      for (int i = 0; i < rank - indexed; ++i) region.KeepAxis(x, axis++);
    } else if (item.tag == KR_SLICE) {
      ApplySlice(item.as.items, ShapeOf(x)[axis], StridesOf(x)[axis], region);
      ++axis;
    } else {
      const Size size = ShapeOf(x)[axis];
      const Size position = Size::Of(item);
      if (!Require((position >= -size) & (position < size))) {
        Fail(KR_ERROR_INDEX, "index ", FormatValue(item), " is out of bounds for axis ", axis,
             " with size ", size);
      }
      const Size wrapped = Known(position >= 0)
                               ? position
                               : (Known(position < 0) ? position + size : position % size);
      region.offset += wrapped * StridesOf(x)[axis++];
    }
  }
  while (axis < rank) region.KeepAxis(x, axis++);
  // The strides of an empty tensor may lead anywhere.
  if (x->numel == 0) region.offset = x->layout.offset;
  return region.ViewOf(x);
}

void SliceRule(KrCall&, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor(Slice(args[0].as.tensor, args[1]).Release());
}

// The host checks only numbers, since other views cannot leave their storage.
void CheckInsideStorage(const KrTensor* view) {
  const Size nbytes = view->storage->nbytes;
  if ((view->flags & KR_TENSOR_SYMBOLIC) == 0 && !nbytes.is_symbolic()) return;
  const Size offset = view->layout.offset;
  Size lowest = offset;
  Size highest = offset;
  for (int i = 0; i < RankOf(view); ++i) {
    lowest += (ShapeOf(view)[i] - 1) * Min(StridesOf(view)[i], 0);
    highest += (ShapeOf(view)[i] - 1) * Max(StridesOf(view)[i], 0);
  }
  const Condition inside = (lowest >= 0) & ((highest + 1) * view->itemsize <= nbytes);
  if (!Require((offset >= 0) & (inside | (Size(view->numel) == 0)))) {
    Fail(KR_ERROR_VALUE, "a view of shape ", ShapeOf(view), ", strides ", StridesOf(view),
         " and offset ", offset, " reaches outside its storage of ", nbytes / view->itemsize,
         " elements");
  }
}

// The part of a row-major tensor that the arguments (shape, strides, offset) describe.
Tensor StridedPart(const KrTensor* dense, const KrValue* args) {
  const SizeVector shape = SizeVector::Of(args[0]);
  const SizeVector strides = SizeVector::Of(args[1]);
  if (shape.size() != strides.size()) {
    Fail(KR_ERROR_VALUE, "shape ", Sizes(shape), " and strides ", Sizes(strides),
         " differ in length");
  }
  Tensor part = NewView(dense, MakeLayout(DTypeOf(dense), shape, strides, Size::Of(args[2])));
  CheckInsideStorage(part.get());
  return part;
}

Tensor SlicedPart(const KrTensor* dense, const KrValue* args) { return Slice(dense, args[0]); }

Tensor RowMajorLike(const KrTensor* x) {
  return NewTensor(x->device, MakeLayout(DTypeOf(x), ShapeOf(x)), KR_STORAGE_NO_DATA);
}

// The arguments are a base, a source, and what kPart needs.
template <auto kPart>
void ScatterRule(KrCall&, const KrValue* args, KrValue* results) {
  Tensor result = RowMajorLike(args[0].as.tensor);
  const Tensor part = kPart(result.get(), args + 2);
  if (kPart != SlicedPart) CheckDistinctElements(part.get());
  CheckAssignable(DTypeOf(part.get()), ShapeOf(part.get()), args[1]);
  results[0] = kr_tensor(result.Release());
}

template <auto kPart>
void Scatter(KrCall&, const KrValue* args, KrValue* results) {
  Assign(results[0].as.tensor, args[0]);
  Assign(kPart(results[0].as.tensor, args + 2).get(), args[1]);
}

void StridedGatherRule(KrCall&, const KrValue* args, KrValue* results) {
  const Tensor part = StridedPart(RowMajorLike(args[0].as.tensor).get(), args + 1);
  results[0] = kr_tensor(RowMajorLike(part.get()).Release());
}

void StridedGather(KrCall&, const KrValue* args, KrValue* results) {
  const Tensor dense = Contiguous(args[0].as.tensor);
  const KrValue shifted[] = {args[1], args[2], kr_int(args[3].as.i + dense->layout.offset)};
  Assign(results[0].as.tensor, Borrow(StridedPart(dense.get(), shifted)));
}

void AsStridedRule(KrCall&, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor(StridedPart(args[0].as.tensor, args + 1).Release());
}

void GatherRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes from = ShapeOf(args[0].as.tensor);
  const KrTensor* indices = args[1].as.tensor;
  if (!IsInteger(DTypeOf(indices))) {
    Fail(KR_ERROR_TYPE, "indices must be integers, not ", DTypeName(DTypeOf(indices)));
  }
  const int axis = NormalizeAxis(args[2].as.i, from.size());
  SizeVector shape(from.first(axis));
  shape.Append(ShapeOf(indices));
  shape.Append(from.last(from.size() - axis - 1));
  if (!Known(Size(indices->numel) <= from[axis]) &&
      !Require((from[axis] != 0) | (Product(shape) == 0))) {
    Fail(KR_ERROR_INDEX, "cannot take from the empty axis ", axis, " of shape ", from);
  }
  MarkPromoted(call, 0b10, KR_DTYPE_INT64);
  results[0] = NewResult(call, DTypeOf(args[0].as.tensor), shape);
}

void ScatterAddRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* values = args[0].as.tensor;
  const KrTensor* indices = args[1].as.tensor;
  const Sizes from = ShapeOf(values);
  const Size size = Size::Of(args[3]);
  CheckKind(DTypeOf(values), kFloats);
  if (!IsInteger(DTypeOf(indices))) {
    Fail(KR_ERROR_TYPE, "indices must be integers, not ", DTypeName(DTypeOf(indices)));
  }
  const int others = from.size() - RankOf(indices);
  const int axis = others >= 0 ? NormalizeAxis(args[2].as.i, others + 1) : 0;
  if (others < 0 ||
      !Require(Equal(from.first(axis + RankOf(indices)).last(RankOf(indices)), ShapeOf(indices)))) {
    Fail(KR_ERROR_VALUE, "values of shape ", from, " do not have the indices' shape ",
         ShapeOf(indices), " from axis ", args[2].as.i);
  }
  SizeVector shape(from.first(axis));
  shape.push_back(size);
  shape.Append(from.last(others - axis));
  results[0] = NewResult(call, DTypeOf(values), shape);
}

Tensor Take(const KrValue* args) {
  KrTensor* given = args[1].as.tensor;
  // An empty list arrives as float64.
  const bool untyped = DTypeOf(given) == KR_DTYPE_FLOAT64 && Known(Size(given->numel) == 0);
  const Tensor indices = CastTo(given, untyped ? KR_DTYPE_INT64 : DTypeOf(given));
  if (args[2].tag != KR_NONE) return "gather"_op(args[0], indices, args[2]);
  return "gather"_op(Flattened(args[0].as.tensor), indices, 0);
}

Tensor Embedding(const KrValue* args) {
  if (RankOf(args[1].as.tensor) != 2) {
    Fail(KR_ERROR_VALUE, "the weight must be a matrix, not of shape ", ShapeOf(args[1].as.tensor));
  }
  return "gather"_op(args[1], args[0], 0);
}

template <const Op& kKeeps>
Tensor Triangle(const KrValue* args) {
  return "where"_op(OffDiagonal(args[0].as.tensor, kKeeps, Size::Of(args[1])), args[0], false);
}

void TriangleRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  if (RankOf(x) < 2) Fail(KR_ERROR_VALUE, "needs at least two dimensions, not shape ", ShapeOf(x));
  results[0] = kr_tensor(RowMajorLike(x).Release());
}

}  // namespace

void DefineIndexing(const Registrar& registrar) {
  Define(registrar, {.schema = "slice(Tensor(a) x, Index[] index) -> Tensor(a)",
                     .doc = "The view `x[index]`, for integers, slices, an ellipsis and None: "
                            "NumPy's basic indexing.",
                     .rule = kKernel<SliceRule>});
  Define(registrar,
         {.schema = "as_strided(Tensor(a) x, SymInt[] shape, SymInt[] strides, SymInt offset=0) -> "
                    "Tensor(a)",
          .doc = "Any view inside the storage of `x`. `strides` count elements, and so does "
                 "`offset`, from the start of the storage. PyTorch's `as_strided`.",
          .tags = KR_OP_USES_OFFSET,
          .derive = KR_DERIVE_IN_PLACE,
          .rule = kKernel<AsStridedRule>,
          .python = "Tensor"});
  Define(
      registrar,
      {.schema = "slice_scatter(Tensor base, Operand source, Index[] index) -> Tensor",
       .doc =
           "A row-major copy of `base` after `copy[index] = source`, with an index as in `slice`.",
       .tags = KR_OP_CROSS_DEVICE,
       .rule = kKernel<ScatterRule<SlicedPart>>,
       .generic = kKernel<Scatter<SlicedPart>>,
       // So that a graph can write to the base itself, when nothing will read it again.
       .attributes = {{"scatters_into", kr_op("slice"_op.get())}}});
  Define(registrar, {.schema = "strided_scatter(Tensor base, Operand source, SymInt[] shape, "
                               "SymInt[] strides, SymInt offset) -> Tensor",
                     .doc = "A row-major copy of `base`, with `source` written to "
                            "`as_strided(copy, shape, strides, offset)`.",
                     .tags = KR_OP_CROSS_DEVICE,
                     .rule = kKernel<ScatterRule<StridedPart>>,
                     .generic = kKernel<Scatter<StridedPart>>,
                     .attributes = {{"scatters_into", kr_op("as_strided"_op.get())}}});
  Define(
      registrar,
      {.schema =
           "strided_gather(Tensor base, SymInt[] shape, SymInt[] strides, SymInt offset) -> Tensor",
       .doc = "A copy of `as_strided(copy(base), shape, strides, offset)`.",
       .rule = kKernel<StridedGatherRule>,
       .generic = kKernel<StridedGather>,
       .cost = PickingCost});
  Define(
      registrar,
      {.schema = "gather(Tensor x, Tensor indices, int axis) -> Tensor",
       .doc = "NumPy's `take(x, indices, axis)`, and not PyTorch's `gather`: `result[a..., i..., "
              "b...] = x[a..., indices[i...], b...]`, where `a...` are the axes before `axis`. A "
              "negative index counts from the end, and one out of range is an index error.",
       .tags = KR_OP_CHECKS_DATA,
       .rule = kKernel<GatherRule>,
       .cost = PickingCost,
       .takes_float8 = true});
  Define(registrar,
         {.schema = "scatter_add(Tensor values, Tensor indices, int axis, SymInt size) -> Tensor",
          .doc = "The gradient of `gather`. It starts from zeros with `size` positions along "
                 "`axis`, and does `result[a..., indices[i...], b...] += values[a..., i..., "
                 "b...]`, so repeated indices add up. Indices are as in `gather`, and `values` are "
                 "floats. NumPy's `add.at` on zeros.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<ScatterAddRule>,
          .cost = 1.0});
  Define(registrar, {.schema = "take(Tensor x, Tensor indices, int? axis=None) -> Tensor",
                     .doc = "The slices of `x` at `indices` along the axis, or with no axis its "
                            "elements, counted in row-major order. NumPy's `take`.",
                     .decomposition = kReturns<Take>,
                     .python = "kr Tensor"});
  Define(
      registrar,
      {.schema = "embedding(Tensor input, Tensor weight) -> Tensor",
       .doc =
           "The rows of the matrix `weight` at the indices in `input`: `gather(weight, input, 0)`.",
       .decomposition = kReturns<Embedding>});
  Define(registrar, {.schema = "tril(Tensor x, SymInt k=0) -> Tensor",
                     .doc = "A copy with zeros above the `k`th diagonal of the last two axes, that "
                            "is, where `column - row > k`. NumPy's `tril`.",
                     .rule = kKernel<TriangleRule>,
                     .decomposition = kReturns<Triangle<"less_equal"_op>>,
                     .attributes = {KeepsGradient()},
                     .python = "kr",
                     .takes_float8 = true});
  Define(registrar, {.schema = "triu(Tensor x, SymInt k=0) -> Tensor",
                     .doc = "A copy with zeros below the `k`th diagonal of the last two axes, that "
                            "is, where `column - row < k`. NumPy's `triu`.",
                     .rule = kKernel<TriangleRule>,
                     .decomposition = kReturns<Triangle<"greater_equal"_op>>,
                     .attributes = {KeepsGradient()},
                     .python = "kr",
                     .takes_float8 = true});
}

}  // namespace keyrail::ops
