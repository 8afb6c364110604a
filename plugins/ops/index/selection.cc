// Reading and writing the elements that arrays of indices, or masks, select.

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

// The shape of `x[:, ..., :, *indices]`, where the first of the indices is at `first_axis`.
SizeVector SelectedShape(const KrTensor* x, const KrValue& indices, int64_t first_axis) {
  const Sizes from = ShapeOf(x);
  const int axis = NormalizeAxis(first_axis, from.size());
  if (indices.count == 0 || indices.count > static_cast<uint32_t>(from.size() - axis)) {
    Fail(KR_ERROR_INDEX, "cannot index shape ", from, " with ", indices.count, " arrays from axis ",
         axis);
  }
  SizeVector points;
  ForEachTensor(indices, [&](const KrTensor* index) {
    if (!IsInteger(DTypeOf(index))) {
      Fail(KR_ERROR_INDEX, "indices must be integers, not ", DTypeName(DTypeOf(index)));
    }
    const SizeVector so_far = points;
    if (!BroadcastWith(points, ShapeOf(index))) {
      Fail(KR_ERROR_INDEX, "cannot broadcast indices of shapes ", Sizes(so_far), " and ",
           ShapeOf(index));
    }
  });
  const int end = axis + static_cast<int>(indices.count);
  for (int i = axis; i < end; ++i) {
    if (!Require((from[i] != 0) | (Product(points) == 0))) {
      Fail(KR_ERROR_INDEX, "cannot index the empty axis ", i, " of shape ", from);
    }
  }
  SizeVector shape(from.first(axis));
  shape.Append(points);
  shape.Append(from.last(from.size() - end));
  return shape;
}

void IndexRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  results[0] = NewResult(call, DTypeOf(x), SelectedShape(x, args[1], args[2].as.i));
}

Tensor Positions(Size count, const KrDevice* device) {
  return "arange"_op(count, kr_none(), 1, kr_none(), device);
}

// Merges the indexed axes into one. Gathering from a range checks each index, and wraps it.
Tensor IndexByGather(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  int axis = NormalizeAxis(args[2].as.i, RankOf(x));
  const int first = axis;
  SizeVector points;
  ForEachTensor(args[1], [&](const KrTensor* index) { BroadcastWith(points, ShapeOf(index)); });
  if (Known(Product(points) == 0)) {  // No index is used, so none is checked.
    return "empty"_op(SizeList(SelectedShape(x, args[1], first)), kr_dtype(DTypeOf(x)), x->device);
  }
  SizeVector merged(ShapeOf(x).first(first));
  merged.push_back(1);
  Tensor flat;
  ForEachTensor(args[1], [&](KrTensor* index) {
    const Size size = ShapeOf(x)[axis++];
    const Tensor wrapped = "gather"_op(Positions(size, x->device), index, 0);
    flat = flat ? "add"_op("multiply"_op(flat, size), wrapped) : wrapped;
    merged[first] *= size;
  });
  merged.Append(ShapeOf(x).last(RankOf(x) - axis));
  return "gather"_op("reshape"_op(x, SizeList(merged)), flat, first);
}

void IndexPutRule(KrCall& call, const KrValue* args, KrValue* results) {
  KrTensor* x = args[0].as.tensor;
  CheckAssignable(DTypeOf(x), SelectedShape(x, args[1], args[3].as.i), args[2]);
  MarkPromoted(call, 0b100, DTypeOf(x));
  results[0] = kr_tensor(Tensor::Share(x).Release());
}

Tensor TakeAlongAxis(const KrValue* args) {
  const bool flat = args[2].tag == KR_NONE;
  const Tensor x = flat ? Flattened(args[0].as.tensor) : Tensor::Share(args[0].as.tensor);
  const int rank = RankOf(x.get());
  const int axis = flat ? 0 : NormalizeAxis(args[2].as.i, rank);
  if (RankOf(args[1].as.tensor) != rank) {
    Fail(KR_ERROR_VALUE, "indices of shape ", ShapeOf(args[1].as.tensor),
         " must have as many dimensions as shape ", ShapeOf(x.get()));
  }
  return "index"_op(x, Value::List(rank, [&](size_t i) -> Value {
                      if (static_cast<int>(i) == axis) return Value::Copy(args[1]);
                      const Size size = ShapeOf(x.get())[static_cast<int>(i)];
                      SizeVector shape = SizeVector::Filled(rank - static_cast<int>(i), 1);
                      shape[0] = size;
                      return "view"_op(Positions(size, x->device), SizeList(shape));
                    }));
}

Size UnknownCount(KrCall& call, Size most) {
  KrSize count = 0;
  Check(api->unknown_size(&call, 0, most.raw(), &count));
  return count;
}

void NonzeroRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  if (RankOf(x) == 0) Fail(KR_ERROR_VALUE, "needs at least one dimension, not shape ()");
  const SizeVector shape = {UnknownCount(call, x->numel)};
  results[0] = Value::List(RankOf(x), [&](size_t) {
                 return Value::Adopt(NewResult(call, KR_DTYPE_INT64, shape));
               }).Release();
}

void CheckIsMask(const KrTensor* mask) {
  if (DTypeOf(mask) != KR_DTYPE_BOOL) {
    Fail(KR_ERROR_TYPE, "the mask must be bool, not ", DTypeName(DTypeOf(mask)));
  }
}

void MaskedSelectRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* mask = args[1].as.tensor;
  CheckIsMask(mask);
  if (!Require(Equal(ShapeOf(mask), ShapeOf(x)))) {
    Fail(KR_ERROR_INDEX, "a mask of shape ", ShapeOf(mask), " does not match shape ", ShapeOf(x));
  }
  results[0] = NewResult(call, DTypeOf(x), SizeVector{UnknownCount(call, x->numel)});
}

Tensor MaskedFill(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  CheckIsMask(args[1].as.tensor);
  for (const KrValue& operand : {args[1], args[2]}) {
    if (!BroadcastsTo(ShapeOfOperand(operand), ShapeOf(x))) {
      Fail(KR_ERROR_VALUE, "cannot broadcast shape ", ShapeOfOperand(operand), " into shape ",
           ShapeOf(x));
    }
  }
  const Tensor value = args[2].tag == KR_TENSOR
                           ? CastTo(args[2].as.tensor, DTypeOf(x))
                           : "full"_op(ListValue({}), args[2], kr_dtype(DTypeOf(x)), x->device);
  return "where.out"_op(x, args[1], value, x);
}

void RepeatIndicesRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* counts = args[0].as.tensor;
  CheckKind(DTypeOf(counts), kBools | kIntegers);
  if (RankOf(counts) != 1) {
    Fail(KR_ERROR_VALUE, "the counts must have one dimension, not shape ", ShapeOf(counts));
  }
  const Size most = Known(Size(counts->numel) == 0) ? 0 : -(KR_SIZE_MIN + 1);
  results[0] = NewResult(call, KR_DTYPE_INT64, SizeVector{UnknownCount(call, most)});
}

// It touches only the elements that it writes.
Cost IndexPutCost(const KrValue* args, const KrValue* /*results*/) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const int axis = NormalizeAxis(args[3].as.i, shape.size());
  SizeVector picks;
  ForEachTensor(args[1], [&](const KrTensor* index) { BroadcastWith(picks, ShapeOf(index)); });
  const Size written = Product(shape.first(axis)) * Product(picks) *
                       Product(shape.last(shape.size() - axis - static_cast<int>(args[1].count)));
  return {.bytes = static_cast<double>(written.Specialize()) * args[0].as.tensor->itemsize +
                   BytesIn(args[1]) + BytesIn(args[2])};
}

}  // namespace

void DefineSelection(const Registrar& registrar) {
  Define(
      registrar,
      {.schema = "index(Tensor x, Tensor[] indices, int axis=0) -> Tensor",
       .doc =
           "NumPy's `x[:, ..., :, *indices]`, with the first array of indices at `axis`. The "
           "arrays broadcast together, and their shape takes the place of the axes that they "
           "index. A negative index counts from the end, and one out of range is an index error.",
       .tags = KR_OP_CHECKS_DATA,
       .rule = kKernel<IndexRule>,
       .decomposition = kReturns<IndexByGather>,
       .cost = PickingCost,
       .attributes = {KeepsGradient()},
       .takes_float8 = true});
  Define(registrar,
         {.schema = "index_put_(Tensor(a!) x, Tensor[] indices, Operand values, int axis=0) -> "
                    "Tensor(a!)",
          .doc = "Writes `values`, broadcast and converted, to the elements that `index(x, "
                 "indices, axis)` would read. Of repeated indices, the last one wins.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<IndexPutRule>,
          .cost = IndexPutCost,
          .python = "Tensor",
          .takes_float8 = true});
  Define(registrar, {.schema = "take_along_axis(Tensor x, Tensor indices, int? axis=-1) -> Tensor",
                     .doc = "From each line of `x` along the axis, what the same line of `indices` "
                            "picks. NumPy's `take_along_axis`, and PyTorch's `gather`.",
                     .decomposition = kReturns<TakeAlongAxis>,
                     .python = "kr"});
  Define(registrar, {.schema = "nonzero(Tensor x) -> Tensor[]",
                     .doc = "For each axis, an int64 vector of the indices of the nonzero "
                            "elements, in row-major order. NumPy's `nonzero`.",
                     .tags = KR_OP_DYNAMIC_SHAPE,
                     .rule = kKernel<NonzeroRule>,
                     .cost = 0.0});
  Define(registrar, {.schema = "masked_select(Tensor x, Tensor mask) -> Tensor",
                     .doc = "The elements of `x`, in row-major order, where a bool `mask` of the "
                            "same shape is true. NumPy's `x[mask]`.",
                     .tags = KR_OP_DYNAMIC_SHAPE,
                     .rule = kKernel<MaskedSelectRule>,
                     .cost = 0.0,
                     .takes_float8 = true});
  Define(
      registrar,
      {.schema = "masked_fill_(Tensor(a!) x, Tensor mask, Operand value) -> Tensor(a!)",
       .doc = "Writes `value` where the bool `mask` is true. Both broadcast to the shape of `x`.",
       .decomposition = kReturns<MaskedFill>,
       .python = "Tensor"});
  Define(registrar,
         {.schema = "repeat_indices(Tensor counts) -> Tensor",
          .doc = "An int64 vector that holds each index `i` of the vector `counts`, `counts[i]` "
                 "times: [2, 0, 1] gives [0, 0, 2]. A negative count is an error.",
          .tags = KR_OP_DYNAMIC_SHAPE,
          .rule = kKernel<RepeatIndicesRule>,
          .cost = 0.0});
}

}  // namespace keyrail::ops
