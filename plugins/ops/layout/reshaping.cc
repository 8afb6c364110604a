// New shapes for the same elements.

#include <optional>

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

// Fills in the -1, if there is one.
SizeVector ResolveShape(const KrTensor* x, const KrValue& requested) {
  SizeVector shape = SizeVector::Of(requested);
  const auto reject = [&](const char* why) {
    Fail(KR_ERROR_VALUE, "cannot reshape ", ShapeOf(x), " to ", Sizes(shape), ": ", why);
  };
  int unknown = -1;
  Size known = 1;
  for (int i = 0; i < shape.size(); ++i) {
    if (unknown < 0 && GuardIfTrue(shape[i] == -1)) {
      unknown = i;
    } else if (Require(shape[i] >= 0)) {
      known *= shape[i];
    } else {
      reject("one size may be -1, and no other may be negative");
    }
  }
  const Size numel = x->numel;
  if (unknown >= 0 && !Require(known != 0)) reject("the -1 could be any size");
  const Size rest = unknown >= 0 ? numel / known : Size(1);
  if (!Require(known * rest == numel)) reject("the numbers of elements differ");
  if (unknown >= 0) shape[unknown] = rest;
  return shape;
}

// Splits the old axes into runs in which each axis steps over the whole of the next. A run acts as
// one long axis, so the new axes have to divide up each run exactly. `holds` decides a condition.
template <typename Holds>
std::optional<SizeVector> StridesOverRuns(const KrTensor* x, Sizes shape, Holds holds) {
  SizeVector strides(shape);
  int next = shape.size() - 1;
  for (int axis = RankOf(x) - 1; axis >= 0;) {
    Size stride = 1;
    Size run = 1;
    Size row_major = 1;  // The same as the run, unless the tensor is empty.
    for (; axis >= 0; --axis) {
      const Size size = ShapeOf(x)[axis];
      const Size own = StridesOf(x)[axis];
      if (Known(size == 1)) continue;
      if (run.raw() == 1) {
        if (holds(size == 1)) continue;
        stride = own;
      } else if (!Known(own == stride * row_major) && !holds((own == stride * run) | (size == 1))) {
        break;
      }
      run *= size;
      row_major *= Max(size, 1);
    }
    Size covered = 1;
    for (; next >= 0 && (axis < 0 || !holds(covered == run) || Known(shape[next] == 1)); --next) {
      strides[next] = stride * covered;
      covered *= shape[next];
    }
    if (axis >= 0 && !holds(covered == run)) return std::nullopt;
  }
  return strides;
}

// Empty strides are row-major. Nothing if only a copy can have that shape.
std::optional<SizeVector> StridesForView(const KrTensor* x, Sizes shape) {
  if (Known(Equal(shape, ShapeOf(x)))) return SizeVector(StridesOf(x));
  const Condition contiguous = Contiguity(x);
  if (Known(contiguous)) return SizeVector();
  // A view that works for every value of the symbols needs no guard.
  std::optional<SizeVector> strides =
      StridesOverRuns(x, shape, [](Condition c) { return Known(c); });
  const bool symbolic =
      (x->flags & KR_TENSOR_SYMBOLIC) != 0 || std::ranges::any_of(shape, &Size::is_symbolic);
  if (strides || !symbolic) return strides;
  // A coincidence that depends on data is required not to happen.
  const auto happens = [](Condition c) { return !Require(!c); };
  return happens(contiguous) ? SizeVector() : StridesOverRuns(x, shape, happens);
}

void ViewRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector shape = ResolveShape(x, args[1]);
  const std::optional<SizeVector> strides = StridesForView(x, shape);
  if (!strides) {
    Fail(KR_ERROR_VALUE, "cannot view shape ", ShapeOf(x), " with strides ", StridesOf(x), " as ",
         Sizes(shape), " without a copy");
  }
  results[0] =
      kr_tensor(NewView(x, MakeLayout(DTypeOf(x), shape, *strides, x->layout.offset)).Release());
}

// Whether only a copy can have that shape, for all sizes at which `x` is not row-major. Any guard
// that it makes lets the others pass.
bool NeedsCopyUnlessContiguous(const KrTensor* x, Sizes shape) {
  if (Known(Equal(shape, ShapeOf(x)))) return false;
  if (StridesOverRuns(x, shape, [](Condition c) { return Known(c); })) return false;
  const Condition contiguous = Contiguity(x);
  return !StridesOverRuns(x, shape, [&](Condition c) {
    return Known(c) || (!Known(!c) && !Require((!c) | contiguous));
  });
}

Tensor Reshape(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  if (args[2].tag == KR_NONE && MayCopyOptionally(x) &&
      NeedsCopyUnlessContiguous(x, ResolveShape(x, args[1]))) {
    return "view"_op(OptionalCopy(x), args[1]);
  }
  const bool copy = args[2].tag == KR_BOOL
                        ? args[2].as.i != 0
                        : !Known(Contiguity(x)) && !StridesForView(x, ResolveShape(x, args[1]));
  return copy ? "view"_op("copy"_op(x), args[1]) : "view"_op(x, args[1]);
}

void SqueezeRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const AxisSet axes = AxisSet::Of(args[1], RankOf(x));
  Region region;
  region.offset = x->layout.offset;
  for (int i = 0; i < RankOf(x); ++i) {
    const Condition single = ShapeOf(x)[i] == 1;
    if (!axes.contains(i) || (args[1].tag == KR_NONE && !Guard(single))) {
      region.KeepAxis(x, i);
    } else if (!Require(single)) {
      Fail(KR_ERROR_VALUE, "cannot remove axis ", i, " of shape ", ShapeOf(x),
           ": its size is not 1");
    }
  }
  results[0] = kr_tensor(region.ViewOf(x).Release());
}

void UnsqueezeRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const int axis = NormalizeAxis(args[1].as.i, RankOf(x) + 1);
  Region region;
  region.offset = x->layout.offset;
  for (int i = 0; i < axis; ++i) region.KeepAxis(x, i);
  region.AddAxis(1, axis < RankOf(x) ? ShapeOf(x)[axis] * StridesOf(x)[axis] : Size(1));
  for (int i = axis; i < RankOf(x); ++i) region.KeepAxis(x, i);
  results[0] = kr_tensor(region.ViewOf(x).Release());
}

Tensor ExpandDims(const KrValue* args) {
  Tensor x = Tensor::Share(args[0].as.tensor);
  if (args[1].count == 0) return "view"_op(x, SizeList(ShapeOf(x.get())));
  const int64_t rank = int64_t{args[1].count} + RankOf(x.get());
  if (rank > KR_MAX_RANK) Fail(KR_ERROR_VALUE, "a tensor has at most 64 dimensions, not ", rank);
  const AxisSet added = AxisSet::Of(args[1], static_cast<int>(rank));
  for (int axis = 0; axis < rank; ++axis) {
    if (added.contains(axis)) x = "unsqueeze"_op(x, axis);
  }
  return x;
}

}  // namespace

void DefineReshaping(const Registrar& registrar) {
  Define(registrar, {.schema = "view(Tensor(a) x, SymInt[] shape) -> Tensor(a)",
                     .doc = "A `reshape` that never copies, and is an error if the strides allow "
                            "no view. PyTorch's `view`.",
                     .rule = kKernel<ViewRule>});
  Define(registrar, {.schema = "reshape(Tensor x, SymInt[] shape, *, bool? copy=None) -> Tensor",
                     .doc = "The same elements, in row-major order, in another shape. One size may "
                            "be -1. It is a view where possible; `copy=True` always copies, and "
                            "`copy=False` never does. NumPy's `reshape`.",
                     .decomposition = kReturns<Reshape>,
                     .python = "kr Tensor"});
  Define(registrar,
         {.schema = "squeeze(Tensor(a) x, int[]? axis=None) -> Tensor(a)",
          .doc = "A view without those axes of size 1, or without any. NumPy's `squeeze`.",
          .derive = KR_DERIVE_IN_PLACE,
          .rule = kKernel<SqueezeRule>,
          .python = "kr Tensor"});
  Define(
      registrar,
      {.schema = "unsqueeze(Tensor(a) x, int axis) -> Tensor(a)",
       .doc =
           "A view with a new axis of size 1, at that place of the result. PyTorch's `unsqueeze`.",
       .derive = KR_DERIVE_IN_PLACE,
       .rule = kKernel<UnsqueezeRule>,
       .python = "Tensor"});
  Define(
      registrar,
      {.schema = "expand_dims(Tensor x, int[] axis) -> Tensor",
       .doc =
           "A view with new axes of size 1, at those places of the result. NumPy's `expand_dims`.",
       .decomposition = kReturns<ExpandDims>,
       .python = "kr"});
}

}  // namespace keyrail::ops
