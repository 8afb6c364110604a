// Views that reorder, repeat or reinterpret elements.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

Tensor Transpose(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const int rank = RankOf(x);
  const bool reverse = args[1].tag == KR_NONE;
  if (!reverse && static_cast<int>(args[1].count) != rank) {
    Fail(KR_ERROR_VALUE, "the axes ", FormatValue(args[1]), " do not match shape ", ShapeOf(x));
  }
  AxisSet::Of(args[1], rank);
  Region region;
  region.offset = x->layout.offset;
  for (int i = 0; i < rank; ++i) {
    region.KeepAxis(x, reverse ? rank - 1 - i : NormalizeAxis(args[1].as.items[i].as.i, rank));
  }
  return region.ViewOf(x);
}

Tensor SwapAxes(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const int a = NormalizeAxis(args[1].as.i, RankOf(x));
  const int b = NormalizeAxis(args[2].as.i, RankOf(x));
  Region region(x);
  std::swap(region.shape[a], region.shape[b]);
  std::swap(region.strides[a], region.strides[b]);
  return region.ViewOf(x);
}

Tensor PermuteDims(const KrValue* args) { return "transpose"_op(args[0], args[1]); }

void CheckMatrices(const KrTensor* x) {
  if (RankOf(x) < 2) Fail(KR_ERROR_VALUE, "needs at least two dimensions, not shape ", ShapeOf(x));
}

Tensor MatrixTranspose(const KrValue* args) {
  CheckMatrices(args[0].as.tensor);
  return "swapaxes"_op(args[0], -1, -2);
}

Tensor BroadcastTo(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector shape = SizeVector::Of(args[1]);
  if (!BroadcastsTo(ShapeOf(x), shape)) {
    Fail(KR_ERROR_VALUE, "cannot broadcast shape ", ShapeOf(x), " to ", Sizes(shape));
  }
  return NewView(x, MakeLayout(DTypeOf(x), shape, BroadcastStrides(x, shape), x->layout.offset),
                 KR_TENSOR_READ_ONLY);
}

Tensor Flip(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const AxisSet axes = AxisSet::Of(args[1], RankOf(x));
  Region region(x);
  for (int i = 0; i < RankOf(x) && x->numel != 0; ++i) {
    if (!axes.contains(i)) continue;
    region.offset += (region.shape[i] - 1) * region.strides[i];
    region.strides[i] = -region.strides[i];
  }
  return region.ViewOf(x);
}

Tensor Diagonal(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  CheckMatrices(x);
  const int rows = NormalizeAxis(args[2].as.i, RankOf(x));
  const int columns = NormalizeAxis(args[3].as.i, RankOf(x));
  if (rows == columns) Fail(KR_ERROR_VALUE, "axis1 and axis2 are both axis ", rows);
  Size shift = Size::Of(args[1]);
  if (!shift.is_symbolic()) shift = std::clamp(shift.raw(), KR_SIZE_MIN + 1, -KR_SIZE_MIN - 1);
  const Size first_row = Max(-shift, 0);
  const Size first_column = Max(shift, 0);
  const Size length = Max(Min(ShapeOf(x)[rows] - first_row, ShapeOf(x)[columns] - first_column), 0);

  Region region;
  region.offset = x->layout.offset;
  for (int i = 0; i < RankOf(x); ++i) {
    if (i != rows && i != columns) region.KeepAxis(x, i);
  }
  region.AddAxis(length, StridesOf(x)[rows] + StridesOf(x)[columns]);
  if (x->numel != 0 && !Known(length == 0)) {
    region.offset += first_row * StridesOf(x)[rows] + first_column * StridesOf(x)[columns];
  }
  return region.ViewOf(x);
}

Tensor Unfold(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const int axis = NormalizeAxis(args[1].as.i, RankOf(x));
  const Size length = ShapeOf(x)[axis];
  const Size size = Size::Of(args[2]);
  const Size step = Size::Of(args[3]);
  if (!Require((size >= 0) & (size <= length) & (step > 0))) {
    Fail(KR_ERROR_VALUE, "cannot take windows of size ", size, " with step ", step, " along axis ",
         axis, " of shape ", ShapeOf(x));
  }
  Region region(x);
  region.AddAxis(size, region.strides[axis]);
  region.shape[axis] = (length - size) / step + 1;
  region.strides[axis] = SteppedStride(region.strides[axis], step, region.shape[axis]);
  return region.ViewOf(x);
}

Tensor ViewDType(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const auto dtype = static_cast<KrDType>(args[1].as.i);
  const int from = ItemSize(DTypeOf(x));
  const int to = ItemSize(dtype);
  const auto reject = [&](const char* why) {
    Fail(KR_ERROR_VALUE, "cannot view ", FormatType(DTypeOf(x), ShapeOf(x)), " with strides ",
         StridesOf(x), " as ", DTypeName(dtype), ": ", why);
  };
  Region region(x);
  if (from != to) {
    const int last = RankOf(x) - 1;
    if (last < 0) reject("it has no axis to resize");
    const auto rescale = [&](Size& count, Condition matters, const char* why) {
      if (!Require((count * from % to == 0) | !matters)) reject(why);
      count = count * from / to;
    };
    const Condition has_elements = Size(x->numel) != 0;
    if (!Require((region.strides[last] == 1) | (region.shape[last] == 1) | !has_elements)) {
      reject("its last axis is not contiguous");
    }
    rescale(region.shape[last], true, "its last axis does not hold whole elements");
    region.strides[last] = 1;
    for (int i = 0; i < last; ++i) {
      rescale(region.strides[i], has_elements & (region.shape[i] > 1), "it would be misaligned");
    }
    rescale(region.offset, has_elements, "it would be misaligned");
  }
  const int alignment = KindOf(dtype) == Kind::kComplex ? to / 2 : to;
  if (x->storage->address % alignment != 0) reject("it would be misaligned");
  return NewView(x, MakeLayout(dtype, region.shape, region.strides, region.offset));
}

Tensor ViewBytes(const KrValue* args) {
  const KrTensor* x = args[0].as.tensor;
  const Size start = Size::Of(args[1]);
  const SizeVector shape = {Size::Of(args[2])};
  Tensor view = NewView(x, MakeLayout(KR_DTYPE_UINT8, shape, {}, start));
  // The host checks numbers, at a replay too, so only a failure needs a guard.
  if (GuardIfTrue((start < 0) | ((shape[0] > 0) & (start + shape[0] > x->storage->nbytes)))) {
    Fail(KR_ERROR_VALUE, shape[0], " bytes from ", start, " reach outside a storage of ",
         Size(x->storage->nbytes));
  }
  return view;
}

}  // namespace

void DefineViews(const Registrar& registrar) {
  const auto view = [&](const char* head, const char* doc, const char* python, KrKernel rule,
                        uint32_t derive = 0) {
    Define(registrar, {.schema = Concat(head, " -> Tensor(a)"),
                       .doc = doc,
                       .derive = derive,
                       .rule = rule,
                       .python = python});
  };
  view("transpose(Tensor(a) x, int[]? axes=None)",
       "A view whose axis `i` is axis `axes[i]` of `x`, or with the axes reversed. NumPy's "
       "`transpose`, and PyTorch's `permute`.",
       "kr Tensor", kReturns<Transpose>, KR_DERIVE_IN_PLACE);
  view("swapaxes(Tensor(a) x, int axis1, int axis2)",
       "A view with two axes swapped. NumPy's `swapaxes`, and PyTorch's `transpose`.", "kr Tensor",
       kReturns<SwapAxes>, KR_DERIVE_IN_PLACE);
  view("broadcast_to(Tensor(a) x, SymInt[] shape)",
       "A read-only view that repeats `x` to fill the shape. NumPy's `broadcast_to`.", "kr",
       kReturns<BroadcastTo>);
  view("flip(Tensor(a) x, int[]? axis=None)",
       "A view that runs backwards along those axes, or along all. NumPy's `flip`.", "kr",
       kReturns<Flip>);
  view("diagonal(Tensor(a) x, SymInt offset=0, int axis1=0, int axis2=1)",
       "A writable view of the elements at `i` along `axis1` and `i + offset` along `axis2`. They "
       "become the last axis, in place of those two. NumPy's `diagonal`.",
       "kr Tensor", kReturns<Diagonal>);
  view("unfold(Tensor(a) x, int axis, SymInt size, SymInt step)",
       "A view of the windows of `size` elements that start every `step` along the axis. That axis "
       "counts the windows, and a new last one holds their elements. PyTorch's `Tensor.unfold`.",
       "Tensor", kReturns<Unfold>);
  view("view_dtype(Tensor(a) x, DType dtype)",
       "A view of the same bytes as another dtype. If the item size differs, the last axis grows "
       "or shrinks to match. NumPy's `x.view(dtype)`.",
       nullptr, kReturns<ViewDType>);
  Define(
      registrar,
      {.schema = "view_bytes(Tensor(a) x, SymInt start, SymInt count) -> Tensor(a)",
       .doc =
           "A uint8 view of `count` bytes of the storage of `x`, from byte `start` of the storage.",
       .tags = KR_OP_USES_OFFSET,
       .rule = kReturns<ViewBytes>});

  Define(registrar, {.schema = "permute_dims(Tensor x, int[] axes) -> Tensor",
                     .doc = "A view whose axis `i` is axis `axes[i]` of `x`.",
                     .decomposition = kReturns<PermuteDims>,
                     .python = "kr"});
  Define(registrar, {.schema = "matrix_transpose(Tensor x) -> Tensor",
                     .doc = "A view with the last two axes swapped.",
                     .decomposition = kReturns<MatrixTranspose>,
                     .python = "kr linalg"});
}

}  // namespace keyrail::ops
