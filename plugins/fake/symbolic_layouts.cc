#include "plugins/fake/symbolic_layouts.h"

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace keyrail::fake {
namespace {

std::bitset<KR_MAX_RANK> ChosenAxes(const KrValue& axes, int rank, std::string_view source) {
  std::bitset<KR_MAX_RANK> chosen;
  if (axes.tag == KR_NONE) chosen.set();
  for (const KrValue& axis : ItemsOf(axes)) {
    if (axis.as.i < -rank || axis.as.i >= rank) {
      Fail(KR_ERROR_AXIS, "axis ", axis.as.i, " is out of bounds for ", source, ", of dimension ",
           rank);
    }
    chosen.set(axis.as.i + (axis.as.i < 0 ? rank : 0));
  }
  return chosen;
}

}  // namespace

int64_t ExampleOf(Size size) {
  const std::optional<int64_t> hint = size.Hint();
  return hint ? *hint : size.Specialize();
}

SymbolicLayout Generalize(Symbols& symbols, const KrTensor* example, std::string_view source,
                          const KrValue& axes, int64_t min_size) {
  if (min_size != 1 && min_size != 2)
    Fail(KR_ERROR_VALUE, "min_size must be 1 or 2, not ", min_size);
  const int rank = RankOf(example);
  const std::bitset<KR_MAX_RANK> chosen = ChosenAxes(axes, rank, source);
  const auto size_of = [&](int axis) { return ExampleOf(ShapeOf(example)[axis]); };
  const auto stride_of = [&](int axis) { return ExampleOf(StridesOf(example)[axis]); };

  SymbolicLayout layout;
  layout.offset = ExampleOf(example->layout.offset);
  for (int i = 0; i < rank; ++i) {
    const bool varies = chosen[i] && size_of(i) >= 2;
    layout.shape.push_back(
        varies ? symbols.NewInput(Concat(source, ".shape[", i, "]"), size_of(i), min_size)
               : Size(size_of(i)));
    layout.strides.push_back(stride_of(i));
  }

  // From the finest axis out, each stride is compared with the step over all of the axis before.
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(
      order, {}, [&](int axis) { return std::pair(std::abs(stride_of(axis)), size_of(axis) > 1); });
  Size span = 1;
  bool fills = layout.offset.raw() == 0;
  for (const int axis : order) {
    const int64_t stride = stride_of(axis);
    const bool dense = std::abs(stride) == ExampleOf(span);
    const bool steps = size_of(axis) > 1;
    Size step = std::abs(stride);
    if (dense) {
      step = span;
    } else if (steps && span.is_symbolic()) {
      const std::string name = Concat(source, ".stride(", axis, ")");
      step = stride > 0 ? symbols.NewInput(name, stride, 1) : -symbols.NewInput(name, stride);
      Require(step > 0);
    }
    layout.strides[axis] = stride < 0 ? -step : step;
    fills = fills && (dense || !steps) && size_of(axis) > 0;
    if (steps && stride != 0) span = step * layout.shape[axis];
  }
  const Size nbytes = span * example->itemsize;
  if (fills && ExampleOf(nbytes) == Size(example->storage->nbytes).Hint()) layout.nbytes = nbytes;
  return layout;
}

}  // namespace keyrail::fake
