#include "plugins/ops/common/shapes.h"

#include <numeric>
#include <optional>

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/promotion.h"

namespace keyrail::ops {
namespace {

// The choices of layout below need no guard where they could only change the stride of an axis of
// size 1, or those of an empty tensor.

Size Magnitude(Size stride) { return Require(stride >= 0) ? stride : -stride; }

bool Steps(Size size) { return !Known(size == 1); }

// Whether the tensor spans the whole shape, and so has an opinion on the order of its axes.
bool SpansShape(const KrTensor* tensor, Sizes shape) {
  if (RankOf(tensor) != shape.size()) return false;
  const Condition same = Equal(ShapeOf(tensor), shape);
  if (!Known(same) && (std::ranges::count_if(ShapeOf(tensor), Steps) < 2 || Require(!same))) {
    return false;
  }
  for (int i = 0; i < shape.size(); ++i) {
    if (tensor->layout.strides[i] != 0) continue;
    if (std::ranges::count_if(shape, Steps) == 2 ? !Known(shape[i] <= 1) : Require(shape[i] > 1)) {
      return false;
    }
  }
  return true;
}

bool IsFiner(const KrTensor* tensor, int axis, int other) {
  const Size stride = Magnitude(StridesOf(tensor)[axis]);
  const Size others = Magnitude(StridesOf(tensor)[other]);
  if (Known(stride >= others)) return false;
  if (Known(stride < others) || Known(stride * (ShapeOf(tensor)[axis] - 1) < others)) return true;
  return !Known(others * (ShapeOf(tensor)[other] - 1) < stride) && Require(stride < others);
}

// Outermost first. Axes of size 1 keep their places.
std::array<int, KR_MAX_RANK> MemoryOrder(const KrTensor* tensor) {
  std::array<int, KR_MAX_RANK> order{};
  std::iota(order.begin(), order.begin() + RankOf(tensor), 0);
  for (int i = 1; i < RankOf(tensor); ++i) {
    if (!Steps(ShapeOf(tensor)[i])) continue;
    for (int at = i, before = i - 1; before >= 0; --before) {
      if (!Steps(ShapeOf(tensor)[before])) continue;
      if (!IsFiner(tensor, order[before], i)) break;
      std::swap(order[before], order[at]);
      at = before;
    }
  }
  return order;
}

// Two orders that differ could still agree, if an axis of three or more turns out to have size 1.
bool OrdersDiffer(const KrTensor* a, const KrTensor* b) {
  if (MemoryOrder(a) == MemoryOrder(b)) return false;
  if (std::ranges::count_if(ShapeOf(a), Steps) < 3) return true;
  for (const Size size : ShapeOf(a)) Require(size != 1);
  return MemoryOrder(a) != MemoryOrder(b);
}

// The size to which two broadcast. One that depends on data is taken to equal the other, if it can.
std::optional<Size> CommonSize(Size a, Size b) {
  if (Known(a == b) || Known(b == 1)) return a;
  if (Known(a == 1)) return b;
  if (GuardIfTrue(a == b)) return Min(a, b);  // Which is now the simplest way to write either.
  if (GuardIfTrue(a == 1)) return b;
  if (GuardIfTrue(b == 1)) return a;
  if (Require(a == b)) return b.Hint() ? b : a;
  if (Require(a == 1)) return b;
  return Require(b == 1) ? std::optional(a) : std::nullopt;
}

}  // namespace

AxisSet AxisSet::Of(const KrValue& axes, int rank) {
  if (axes.tag == KR_NONE) return AxisSet(~uint64_t{0});
  AxisSet set(0);
  for (const KrValue& item : ItemsOf(axes)) {
    const int axis = NormalizeAxis(item.as.i, rank);
    if (set.contains(axis))
      Fail(KR_ERROR_VALUE, "axis ", axis, " is repeated in ", FormatValue(axes));
    set.bits_ |= uint64_t{1} << axis;
  }
  return set;
}

bool BroadcastWith(SizeVector& shape, Sizes other) {
  if (other.size() > shape.size()) {
    SizeVector longer(other.first(other.size() - shape.size()));
    longer.Append(shape);
    shape = longer;
  }
  for (int i = 0; i < other.size(); ++i) {
    Size& size = shape[shape.size() - other.size() + i];
    const std::optional<Size> common = CommonSize(size, other[i]);
    if (!common) return false;
    size = *common;
  }
  return true;
}

SizeVector BroadcastOperands(std::span<const KrValue> operands) {
  SizeVector shape;
  for (const KrValue& operand : operands) {
    if (BroadcastWith(shape, ShapeOfOperand(operand))) continue;
    std::string shapes;
    for (const KrValue& each : operands) {
      shapes += Concat(shapes.empty() ? "" : " and ", ShapeOfOperand(each));
    }
    Fail(KR_ERROR_VALUE, "cannot broadcast shapes ", shapes);
  }
  return shape;
}

SizeVector StridesLike(std::span<const KrValue> operands, Sizes shape) {
  SizeVector strides;
  if (shape.size() < 2) return strides;
  bool all_row_major = true;
  for (const KrValue& operand : operands) {
    const KrTensor* tensor = TensorOf(operand);
    if (tensor == nullptr || RankOf(tensor) != shape.size()) continue;
    const bool row_major = Known(Contiguity(tensor));
    if (row_major && Known(Equal(ShapeOf(tensor), shape))) return strides;
    all_row_major &= row_major;
  }
  if (all_row_major) return strides;
  const KrTensor* model = nullptr;
  for (const KrValue& operand : operands) {
    const KrTensor* tensor = TensorOf(operand);
    if (tensor == nullptr || !SpansShape(tensor, shape)) continue;
    if (model != nullptr && OrdersDiffer(model, tensor)) return strides;
    model = tensor;
  }
  if (model == nullptr) return strides;
  const std::array<int, KR_MAX_RANK> order = MemoryOrder(model);
  strides.Append(shape);
  Size step = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    strides[order[i]] = step;
    step *= shape[order[i]];
  }
  return strides;
}

void CheckAssignable(KrDType dtype, Sizes shape, const KrValue& source) {
  const KrTensor* tensor = TensorOf(source);
  if (tensor == nullptr) {
    CheckNumberFits(source, dtype);
    return;
  }
  if (KindOf(DTypeOf(tensor)) == Kind::kComplex && KindOf(dtype) != Kind::kComplex &&
      dtype != KR_DTYPE_BOOL) {
    Fail(KR_ERROR_TYPE, "converting ", DTypeName(DTypeOf(tensor)), " to ", DTypeName(dtype),
         " would drop the imaginary part");
  }
  Sizes from = ShapeOf(tensor);
  while (from.size() > shape.size() && Require(from[0] == 1)) from = from.last(from.size() - 1);
  if (!BroadcastsTo(from, shape)) {
    Fail(KR_ERROR_VALUE, "cannot broadcast shape ", ShapeOf(tensor), " into shape ", shape);
  }
}

}  // namespace keyrail::ops
