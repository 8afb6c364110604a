// Composites that move axes about, and that repeat or rotate elements.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

Tensor MoveAxis(const KrValue* args) {
  const int rank = RankOf(args[0].as.tensor);
  const AxisSet moved = AxisSet::Of(args[1], rank);
  const AxisSet taken = AxisSet::Of(args[2], rank);
  if (args[1].count != args[2].count) {
    Fail(KR_ERROR_VALUE, "the source ", FormatValue(args[1]), " and the destination ",
         FormatValue(args[2]), " differ in length");
  }
  KrValue order[KR_MAX_RANK];
  for (uint32_t i = 0; i < args[1].count; ++i) {
    order[NormalizeAxis(args[2].as.items[i].as.i, rank)] = args[1].as.items[i];
  }
  for (int place = 0, next = 0; place < rank; ++place) {
    if (taken.contains(place)) continue;
    while (moved.contains(next)) ++next;
    order[place] = kr_int(next++);
  }
  return "transpose"_op(args[0], kr_list(order, rank));
}

// Copies x, seen as `padded` and broadcast to `stretched`, into `shape`.
Tensor Stretched(const Tensor& x, Sizes padded, Sizes stretched, Sizes shape) {
  return "view"_op(
      "copy"_op("broadcast_to"_op("view"_op(x, SizeList(padded)), SizeList(stretched))),
      SizeList(shape));
}

Size CountOf(KrValue repeats) {
  if (repeats.tag == KR_SYM_BOOL) repeats = Specialized(repeats);
  if (repeats.tag != KR_INT && repeats.tag != KR_SYM_INT && repeats.tag != KR_BOOL) {
    Fail(repeats.tag == KR_UINT ? KR_ERROR_OVERFLOW : KR_ERROR_TYPE, "cannot repeat ",
         FormatValue(repeats), " times");
  }
  const Size count = Size::Of(repeats);
  if (!Require(count >= 0)) Fail(KR_ERROR_VALUE, "cannot repeat ", FormatValue(repeats), " times");
  return count;
}

// The shapes with which `Stretched` repeats. Axes of size 1 are left out, to spare the rank.
struct Repetition {
  SizeVector padded;
  SizeVector stretched;

  void Keep(Size size) { Add(size, size); }
  void Repeat(Size count) { Add(1, count); }
  void Add(Size from, Size to) {
    if (Known(to == 1)) return;
    padded.push_back(from);
    stretched.push_back(to);
  }
};

Tensor Repeat(const KrValue* args) {
  const bool flat = args[2].tag == KR_NONE;
  const Tensor x = flat ? Flattened(args[0].as.tensor) : Tensor::Share(args[0].as.tensor);
  SizeVector shape(ShapeOf(x.get()));
  const int axis = flat ? 0 : NormalizeAxis(args[2].as.i, shape.size());
  if (args[1].tag == KR_TENSOR) {
    const Tensor counts = "broadcast_to"_op(args[1], SizeList(SizeVector{shape[axis]}));
    return "gather"_op(x, "repeat_indices"_op(MoveTo(counts.get(), x->device)), axis);
  }
  const Size count = CountOf(args[1]);
  Repetition repetition;
  for (int i = 0; i < shape.size(); ++i) {
    repetition.Keep(shape[i]);
    if (i == axis) repetition.Repeat(count);
  }
  shape[axis] *= count;
  return Stretched(x, repetition.padded, repetition.stretched, shape);
}

Tensor Tile(const KrValue* args) {
  const Sizes from = ShapeOf(args[0].as.tensor);
  const std::span<const KrValue> counts = ItemsOf(args[1]);
  Repetition repetition;
  SizeVector shape;
  for (auto back = std::max<int64_t>(from.size(), std::ssize(counts)); back > 0; --back) {
    const Size size = back <= from.size() ? from[from.size() - static_cast<int>(back)] : Size(1);
    const Size count = back <= std::ssize(counts) ? CountOf(counts.last(back)[0]) : Size(1);
    repetition.Repeat(count);
    repetition.Keep(size);
    shape.push_back(size * count);
  }
  return Stretched(Tensor::Share(args[0].as.tensor), repetition.padded, repetition.stretched,
                   shape);
}

Tensor RollAlong(const Tensor& x, const KrValue& shift, int axis) {
  const Size size = ShapeOf(x.get())[axis];
  if (Known(size == 0)) return "copy"_op(x);
  const Size period = Max(size, 1);
  // Size::Of would saturate a very negative number, which changes its remainder.
  const Size turn = shift.tag == KR_INT && shift.as.i < KR_SIZE_MIN
                        ? Size(shift.as.i % period.Specialize())
                        : Size::Of(shift);
  const KrValue cut = (size - turn % period).AsValue();
  const KrValue tail[] = {cut, kr_none(), kr_none()};
  const KrValue head[] = {kr_none(), cut, kr_none()};
  return "concat"_op(Borrow({Borrow(IndexAlong(Borrow(x), axis, kr_slice(tail))),
                             Borrow(IndexAlong(Borrow(x), axis, kr_slice(head)))}),
                     axis);
}

Tensor Roll(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  const bool flat = args[2].tag == KR_NONE;
  const KrValue first_axis[] = {kr_int(0)};
  const std::span<const KrValue> shifts = ItemsOf(args[1]);
  const std::span<const KrValue> axes = flat ? first_axis : ItemsOf(args[2]);
  const size_t count = shifts.size() == 1 ? axes.size() : shifts.size();
  if (axes.size() != 1 && axes.size() != count) {
    Fail(KR_ERROR_VALUE, "the shifts ", FormatValue(args[1]), " do not match the axes ",
         FormatValue(args[2]));
  }
  if (count == 0) return "copy"_op(x);
  Tensor rolled = flat ? Flattened(x) : Tensor::Share(x);
  for (size_t i = 0; i < count; ++i) {
    rolled = RollAlong(rolled, shifts[i % shifts.size()],
                       NormalizeAxis(axes[i % axes.size()].as.i, RankOf(rolled.get())));
  }
  return flat ? "view"_op(rolled, SizeList(ShapeOf(x))) : rolled;
}

}  // namespace

void DefineRearranging(const Registrar& registrar) {
  Define(registrar, {.schema = "moveaxis(Tensor x, int[] source, int[] destination) -> Tensor",
                     .doc = "A view with the axes in `source` moved to the places in "
                            "`destination`. The others keep their order. NumPy's `moveaxis`.",
                     .decomposition = kReturns<MoveAxis>,
                     .python = "kr"});
  Define(registrar,
         {.schema = "repeat(Tensor x, Operand repeats, int? axis=None) -> Tensor",
          .doc = "Each slice along the axis, or each element, `repeats` times in a row: one count, "
                 "or one for each. NumPy's `repeat`, and PyTorch's `repeat_interleave`.",
          .tags = KR_OP_CROSS_DEVICE,
          .decomposition = kReturns<Repeat>,
          .python = "kr Tensor"});
  Define(registrar, {.schema = "tile(Tensor x, SymInt[] repetitions) -> Tensor",
                     .doc = "The whole of `x`, so many times along each axis. NumPy's `tile`.",
                     .decomposition = kReturns<Tile>,
                     .python = "kr"});
  Define(registrar, {.schema = "roll(Tensor x, SymInt[] shift, int[]? axis=None) -> Tensor",
                     .doc = "A copy with each element moved `shift` places on, wrapping around, "
                            "along those axes or in row-major order. NumPy's `roll`.",
                     .decomposition = kReturns<Roll>,
                     .python = "kr"});
}

}  // namespace keyrail::ops
