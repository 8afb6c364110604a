// Joining tensors along an axis, and splitting them.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

Sizes FirstShape(const KrValue& arrays) {
  if (arrays.count == 0) Fail(KR_ERROR_VALUE, "needs at least one tensor");
  return ShapeOf(arrays.as.items[0].as.tensor);
}

void ConcatRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes first = FirstShape(args[0]);
  Size total = 0;
  SizeVector shape;
  if (args[1].tag == KR_NONE) {
    ForEachTensor(args[0], [&](const KrTensor* part) { total += part->numel; });
    shape.push_back(total);
  } else {
    if (first.size() == 0) Fail(KR_ERROR_VALUE, "cannot join tensors of shape ()");
    const int axis = NormalizeAxis(args[1].as.i, first.size());
    shape.Append(first);
    ForEachTensor(args[0], [&](const KrTensor* part) {
      if (RankOf(part) == first.size()) shape[axis] = ShapeOf(part)[axis];
      if (!Require(Equal(ShapeOf(part), shape))) {
        Fail(KR_ERROR_VALUE, "cannot join shapes ", first, " and ", ShapeOf(part), " along axis ",
             axis);
      }
      total += shape[axis];
    });
    shape[axis] = total;
  }
  results[0] = NewResult(call, ResultType({args, 1}), shape);
}

void Concatenate(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* result = results[0].as.tensor;
  const bool flat = args[1].tag == KR_NONE;
  const int axis = flat ? 0 : NormalizeAxis(args[1].as.i, RankOf(result));
  Size offset = result->layout.offset;
  ForEachTensor(args[0], [&](KrTensor* part) {
    if (part->numel == 0) return;  // Its place may lie outside the storage.
    const Sizes strides = flat ? Sizes() : StridesOf(result);
    Assign(NewView(result, MakeLayout(DTypeOf(result), ShapeOf(part), strides, offset)).get(),
           kr_tensor(part));
    offset += flat ? Size(part->numel) : ShapeOf(part)[axis] * strides[axis];
  });
}

Tensor Stack(const KrValue* args) {
  const Sizes first = FirstShape(args[0]);
  const Value parts = MapTensors(args[0], [&](KrTensor* part) -> Value {
    if (!Require(Equal(ShapeOf(part), first))) {
      Fail(KR_ERROR_VALUE, "cannot stack shapes ", first, " and ", ShapeOf(part));
    }
    return "unsqueeze"_op(part, args[1]);
  });
  return "concat"_op(parts, args[1]);
}

size_t CountOfParts(int64_t count) {
  if (count > INT32_MAX) Fail(KR_ERROR_MEMORY, "cannot make a list of ", count, " tensors");
  return count;
}

void Split(KrCall&, const KrValue* args, KrValue* results) {
  const int axis = NormalizeAxis(args[2].as.i, RankOf(args[0].as.tensor));
  const Size size = ShapeOf(args[0].as.tensor)[axis];
  const KrValue sections = Specialized(args[1]);
  const bool by_count = sections.tag == KR_INT;
  if (!by_count && sections.tag != KR_LIST) {
    Fail(KR_ERROR_TYPE, "sections must be a count or a list of positions, not ",
         FormatValue(sections));
  }
  if (by_count && (sections.as.i <= 0 || !Require(size % sections.as.i == 0))) {
    Fail(KR_ERROR_VALUE, "cannot split axis ", axis, " of size ", size, " into ", sections.as.i,
         " equal parts");
  }
  const size_t parts = CountOfParts(by_count ? sections.as.i : int64_t{sections.count} + 1);
  const auto boundary = [&](size_t i) {
    if (by_count) return (size / sections.as.i * static_cast<int64_t>(i)).AsValue();
    return i == 0 || i == parts ? kr_none() : sections.as.items[i - 1];
  };
  results[0] = Value::List(parts, [&](size_t i) {
                 const KrValue bounds[] = {boundary(i), boundary(i + 1), kr_none()};
                 return IndexAlong(args[0], axis, kr_slice(bounds));
               }).Release();
}

void Unstack(KrCall&, const KrValue* args, KrValue* results) {
  const int axis = NormalizeAxis(args[1].as.i, RankOf(args[0].as.tensor));
  const size_t parts = CountOfParts(ShapeOf(args[0].as.tensor)[axis].Specialize());
  results[0] =
      Value::List(parts, [&](size_t i) { return IndexAlong(args[0], axis, Borrow(i)); }).Release();
}

}  // namespace

void DefineJoining(const Registrar& registrar) {
  Define(registrar, {.schema = "concat(Tensor[] arrays, int? axis=0) -> Tensor",
                     .doc = "The arrays joined along an axis, or flattened and joined if it is "
                            "None. Their dtypes are promoted. NumPy's `concatenate`.",
                     .derive = KR_DERIVE_OUT,
                     .rule = kKernel<ConcatRule>,
                     .generic = kKernel<Concatenate>,
                     .python = "kr"});
  Define(registrar,
         {.schema = "stack(Tensor[] arrays, int axis=0) -> Tensor",
          .doc = "The arrays, which have one shape, joined along a new axis. NumPy's `stack`.",
          .decomposition = kReturns<Stack>,
          .python = "kr"});
  Define(registrar,
         {.schema = "split(Tensor x, Any sections, int axis=0) -> Tensor[]",
          .doc = "Views of the parts of `x` along the axis. `sections` is a number of equal parts, "
                 "or a list of the positions at which to cut. NumPy's `split`.",
          .decomposition = kKernel<Split>});
  Define(registrar,
         {.schema = "unstack(Tensor x, *, int axis=0) -> Tensor[]",
          .doc = "A view for each position along the axis, without that axis. PyTorch's `unbind`.",
          .decomposition = kKernel<Unstack>});
}

}  // namespace keyrail::ops
