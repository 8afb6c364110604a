#include "plugins/functional/step.h"

#include <algorithm>

namespace keyrail::functional {
namespace {

Value WholeAxis(const KrValue& step = kr_none()) {
  const KrValue parts[] = {kr_none(), kr_none(), step};
  return Value::Copy(kr_slice(parts));
}

bool IsColon(const KrValue& item) {
  return item.tag == KR_SLICE && std::ranges::all_of(ItemsOf(item), [](const KrValue& part) {
           return part.tag == KR_NONE;
         });
}

Vector<KrValue> WithoutTrailingColons(const std::vector<Value>& index) {
  Vector<KrValue> items;
  for (const Value& item : index) items.push_back(*item);
  while (!items.empty() && IsColon(items.back())) items.pop_back();
  return items;
}

// For a view that only reverses axes, or adds or drops those of one element.
std::optional<Step> FindSlice(const Layout& from, const Layout& to) {
  Step step{Step::kSlice};
  Size offset = from.offset();
  for (int i = 0, j = 0; i < from.rank() || j < to.rank();) {
    const bool drops = i < from.rank() && from.is_unit(i);
    const bool adds = j < to.rank() && to.is_unit(j);
    if (drops || adds) {
      step.index.push_back(!drops ? Value() : !adds ? Value::Copy(kr_int(0)) : WholeAxis());
      i += drops ? 1 : 0;
      j += adds ? 1 : 0;
      continue;
    }
    if (i == from.rank() || j == to.rank() || !Known(from.shape()[i] == to.shape()[j])) return {};
    const Size stride = from.strides()[i];
    const bool kept = Known(to.strides()[j] == stride);
    if (!kept && !Known(to.strides()[j] == -stride)) return {};
    if (!kept) offset += stride * (from.shape()[i] - 1);
    step.index.push_back(kept ? WholeAxis() : WholeAxis(kr_int(-1)));
    ++i;
    ++j;
  }
  return Known(offset == to.offset()) ? std::optional(std::move(step)) : std::nullopt;
}

std::optional<Step> FindTranspose(const Layout& from, const Layout& to) {
  if (from.rank() != to.rank() || !Known(from.offset() == to.offset())) return {};
  Step step{Step::kTranspose};
  for (int j = 0; j < to.rank(); ++j) {
    const auto fits = [&](int i) {
      return std::ranges::count(step.order, i) == 0 && Known(from.shape()[i] == to.shape()[j]) &&
             (to.is_unit(j) || Known(from.strides()[i] == to.strides()[j]));
    };
    int i = 0;
    while (i < from.rank() && !fits(i)) ++i;
    if (i == from.rank()) return {};
    step.order.push_back(i);
  }
  return step;
}

}  // namespace

Step Step::Slice(const KrValue& index, int rank) {
  auto unnamed = rank - std::ranges::count_if(ItemsOf(index), [](const KrValue& item) {
                   return item.tag != KR_NONE && item.tag != KR_ELLIPSIS;
                 });
  Step step{kSlice};
  const auto fill = [&] {
    step.index.insert(step.index.end(), std::exchange(unnamed, 0), WholeAxis());
  };
  for (const KrValue& item : ItemsOf(index)) {
    item.tag == KR_ELLIPSIS ? fill() : step.index.push_back(Value::Copy(item));
  }
  fill();
  return step;
}

// The operators that the mode itself emits can be repeated as they were called. Any other might
// mean something else on a value with other strides, so only its result's layout counts.
Step Step::Of(const KrOp* op, const KrValue* args, const Layout& from, const Layout& to) {
  const ViewOps& ops = kAliasingViews;
  if (op == ops.slice.get()) return Slice(args[1], from.rank());
  if (op == ops.view.get()) return {kReshape};
  if (op == ops.view_dtype.get()) return {kRetype};
  if (op == ops.broadcast_to.get()) return {kBroadcast};
  if (from.dtype() != to.dtype()) return {kStrided};
  std::optional<Step> step = FindTranspose(from, to);
  if (!step) step = FindSlice(from, to);
  return std::move(step).value_or(Step{kStrided});
}

Tensor Step::Take(const Tensor& base, const Layout& from, const Layout& to,
                  const ViewOps& ops) const {
  if (kind == kSlice) return ops.slice(base, ListValue(WithoutTrailingColons(index)));
  if (kind == kTranspose) return Transpose(base, order, ops);
  if (kind == kRetype) return Retype(base, to.dtype(), ops);
  if (kind == kBroadcast) return ops.broadcast_to(base, SizeList(to.shape()));
  // The program has shown that its strides allow the view.
  return HasStrides(base.get(), from) ? ops.view(base, SizeList(to.shape()))
                                      : Reshape(base, to.shape(), ops);
}

Tensor Step::Scatter(const Tensor& base, const KrValue& operand) const {
  return "slice_scatter"_op(base, operand, ListValue(WithoutTrailingColons(index)));
}

Tensor Step::TakeBack(const Tensor& value, const Layout& from, const ViewOps& ops) const {
  if (kind == kTranspose) return Transpose(value, Inverse(order), ops);
  return kind == kRetype ? Retype(value, from.dtype(), ops) : Reshape(value, from.shape(), ops);
}

std::optional<std::pair<Step, Step>> SliceFirst(const Step& transpose, const Step& slice) {
  if (slice.index.size() != transpose.order.size()) return {};
  Step first{Step::kSlice};
  for (const int axis : Inverse(transpose.order)) first.index.push_back(slice.index[axis]);
  const auto is_kept = [](const Value& item) { return item->tag == KR_SLICE; };
  Step second{Step::kTranspose};
  for (const int axis : transpose.order) {
    if (!is_kept(first.index[axis])) continue;
    second.order.push_back(
        static_cast<int>(std::count_if(first.index.begin(), first.index.begin() + axis, is_kept)));
  }
  return std::pair(std::move(first), std::move(second));
}

std::optional<Step> MergeSlices(const Step& first, const Step& second) {
  if (first.kind != Step::kSlice || second.kind != Step::kSlice) return {};
  Step merged{Step::kSlice};
  auto next = second.index.begin();
  for (const Value& item : first.index) {
    const bool makes_axis = item->tag == KR_SLICE || item->tag == KR_NONE;
    while (makes_axis && (*next)->tag == KR_NONE) merged.index.push_back(*next++);
    if (makes_axis && IsColon(*item)) {
      merged.index.push_back(*next++);
    } else if (!makes_axis || IsColon(**next++)) {
      merged.index.push_back(item);
    } else {
      return {};
    }
  }
  merged.index.insert(merged.index.end(), next, second.index.end());
  return merged;
}

}  // namespace keyrail::functional
