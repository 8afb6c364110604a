#include "plugins/ops/shapes.h"

#include <numeric>

#include "keyrail/sdk/format.h"
#include "plugins/ops/promotion.h"

namespace keyrail::ops {
namespace {

Size Magnitude(Size stride) { return Guard(stride < 0) ? -stride : stride; }

// Whether the tensor spans the whole shape, and so has an opinion on the order of its axes.
bool SpansShape(const KrTensor* tensor, Sizes shape) {
  if (!Guard(Equal(ShapeOf(tensor), shape))) return false;
  for (int i = 0; i < shape.size(); ++i) {
    if (tensor->layout.strides[i] == 0 && Guard(shape[i] > 1)) return false;
  }
  return true;
}

// Outermost first. Axes of size 1 keep their places.
std::array<int, KR_MAX_RANK> MemoryOrder(const KrTensor* tensor) {
  std::array<int, KR_MAX_RANK> order{};
  std::iota(order.begin(), order.begin() + RankOf(tensor), 0);
  const auto steps = [&](int axis) { return Guard(ShapeOf(tensor)[axis] != 1); };
  for (int i = 1; i < RankOf(tensor); ++i) {
    if (!steps(i)) continue;
    const Size stride = Magnitude(StridesOf(tensor)[i]);
    for (int at = i, before = i - 1; before >= 0; --before) {
      if (!steps(before)) continue;
      if (!Guard(Magnitude(StridesOf(tensor)[order[before]]) < stride)) break;
      std::swap(order[before], order[at]);
      at = before;
    }
  }
  return order;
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
    if (Known(size == other[i]) || Guard(other[i] == 1)) continue;
    if (!Guard(size == 1) && !Require(size == other[i])) return false;
    size = other[i];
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
  const KrTensor* model = nullptr;
  for (const KrValue& operand : operands) {
    const KrTensor* tensor = TensorOf(operand);
    if (shape.size() < 2 || tensor == nullptr || !SpansShape(tensor, shape)) continue;
    if (IsContiguous(tensor)) return strides;
    if (model != nullptr && MemoryOrder(model) != MemoryOrder(tensor)) return strides;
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
  while (from.size() > shape.size() && Guard(from[0] == 1)) from = from.last(from.size() - 1);
  if (!BroadcastsTo(from, shape)) {
    Fail(KR_ERROR_VALUE, "cannot broadcast shape ", ShapeOf(tensor), " into shape ", shape);
  }
}

}  // namespace keyrail::ops
