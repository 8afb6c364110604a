#include "core/tensor/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "absl/container/inlined_vector.h"
#include "core/tensor/tensor.h"

namespace keyrail::core {
namespace {

struct Axis {
  int64_t stride;  // Made positive.
  int64_t last;    // The highest index.
  int64_t reach;   // Of this axis and the finer ones together.
};

// These searches solve subset sums, which contrived strides can make take for ever.
class Budget {
 public:
  explicit Budget(int64_t extra_steps = 0) : left_(kSteps + extra_steps) {}

  void Spend() {
    if (--left_ >= 0) return;
    Fail(KR_ERROR_VALUE,
         "the strides are too tangled to tell whether the written elements overlap; write to a "
         "copy");
  }

 private:
  static constexpr int64_t kSteps = 1 << 22;

  int64_t left_;
};

// Whether index steps d[i] in [-last, last] along `axes`, finest first, can add up to `target`.
// With `nonzero`, at least one step has to be taken.
bool Reaches(std::span<const Axis> axes, int64_t target, bool nonzero, Budget& budget) {
  budget.Spend();
  if (axes.empty()) return target == 0 && !nonzero;
  const Axis& axis = axes.back();
  const std::span<const Axis> finer = axes.first(axes.size() - 1);
  const int64_t slack = finer.empty() ? 0 : finer.back().reach;
  // By symmetry, the first step that is taken may be forwards.
  const int64_t first = nonzero ? 0 : std::max(-axis.last, (target - slack) / axis.stride);
  const int64_t last = std::min(axis.last, (target + slack) / axis.stride);
  for (int64_t step = first; step <= last; ++step) {
    if (Reaches(finer, target - step * axis.stride, nonzero && step == 0, budget)) return true;
  }
  return false;
}

// The same for steps in [0, last].
bool ReachesForwards(std::span<const Axis> axes, int64_t target, Budget& budget) {
  budget.Spend();
  if (axes.empty()) return target == 0;
  const Axis& axis = axes.back();
  const std::span<const Axis> finer = axes.first(axes.size() - 1);
  const int64_t slack = finer.empty() ? 0 : finer.back().reach;
  for (int64_t step = std::min(axis.last, target / axis.stride);
       step >= 0 && target - step * axis.stride <= slack; --step) {
    if (ReachesForwards(finer, target - step * axis.stride, budget)) return true;
  }
  return false;
}

using Axes = absl::InlinedVector<Axis, 8>;

// Puts the finest first, and returns the reach of them all.
int64_t SortAndMeasure(Axes& axes) {
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t reach = 0;
  for (Axis& axis : axes) axis.reach = reach += axis.stride * axis.last;
  return reach;
}

bool HasRepeats(const KrSize* shape, const KrSize* strides, int rank, int64_t numel) {
  Axes axes;
  for (int i = 0; i < rank; ++i) {
    if (shape[i] > 1 && strides[i] == 0) return true;
    if (shape[i] > 1) axes.push_back({std::abs(strides[i]), shape[i] - 1, 0});
  }
  const int64_t reach = SortAndMeasure(axes);
  Budget budget;
  // More elements than places settles it with no search.
  return numel > reach + 1 || Reaches(axes, 0, true, budget);
}

// That each axis steps over all of the finer ones, which is how nearly every view avoids itself.
Condition AxesNest(const KrTensor* tensor) {
  SizeVector steps;
  SizeVector lasts;
  for (int i = RankOf(tensor) - 1; i >= 0; --i) {
    const Size stride = StridesOf(tensor)[i];
    if (Known(ShapeOf(tensor)[i] == 1)) continue;
    steps.push_back(Known(stride >= 0) ? stride : Max(stride, -stride));
    lasts.push_back(ShapeOf(tensor)[i] - 1);
    for (int at = steps.size() - 1; at > 0; --at) {
      const auto own = steps[at].Hint();
      const auto before = steps[at - 1].Hint();
      if (own && before ? *own >= *before : !Known(steps[at] <= steps[at - 1])) break;
      std::swap(steps[at], steps[at - 1]);
      std::swap(lasts[at], lasts[at - 1]);
    }
  }
  Condition nested = true;
  Size reach = 0;
  for (int i = 0; i < steps.size(); ++i) {
    if (!Known(steps[i] > reach)) nested = nested & ((steps[i] > reach) | (lasts[i] == 0));
    if (i + 1 < steps.size()) reach += steps[i] * lasts[i];
  }
  return Known(nested) ? nested : nested | (Size(tensor->numel) == 0);
}

[[gnu::noinline]] bool SymbolicOverlapsItself(const KrTensor* tensor) {
  if (Known(Contiguity(tensor)) || Require(AxesNest(tensor))) return false;
  // Only a search over numbers can tell.
  SizeVector shape;
  SizeVector strides;
  for (const Size size : ShapeOf(tensor)) shape.push_back(size.Specialize());
  for (const Size stride : StridesOf(tensor)) strides.push_back(stride.Specialize());
  return HasRepeats(shape.raw(), strides.raw(), shape.size(), Product(shape).raw());
}

bool SameSteps(const KrTensor* a, const KrTensor* b) {
  if (DTypeOf(a) != DTypeOf(b) || !Known(Equal(ShapeOf(a), ShapeOf(b)))) return false;
  for (int i = 0; i < RankOf(a); ++i) {
    if (a->layout.shape[i] != 1 && a->layout.strides[i] != b->layout.strides[i]) return false;
  }
  return true;
}

}  // namespace

KrOverlap Overlap(const KrTensor* a, const KrTensor* b) {
  if (a->numel == 0 || b->numel == 0) return KR_OVERLAP_NONE;
  if (a == b) return KR_OVERLAP_SAME;
  const KrStorage& left = *a->storage;
  const KrStorage& right = *b->storage;
  if (&left != &right && (left.device != right.device || left.address == 0 || right.address == 0)) {
    return KR_OVERLAP_NONE;
  }
  const auto shift = static_cast<int64_t>(right.address - left.address);
  if (!kr_size_is_symbolic(left.nbytes) && !kr_size_is_symbolic(right.nbytes) &&
      (shift >= left.nbytes || -shift >= right.nbytes)) {
    return KR_OVERLAP_NONE;
  }
  if (((a->flags | b->flags) & KR_TENSOR_SYMBOLIC) != 0) return KR_OVERLAP_PARTIAL;
  const ByteSpan x = SpanOf(*a);
  const ByteSpan y = SpanOf(*b);
  if (x.end <= y.begin + shift || y.end + shift <= x.begin) return KR_OVERLAP_NONE;
  return x.begin == y.begin + shift && SameSteps(a, b) ? KR_OVERLAP_SAME : KR_OVERLAP_PARTIAL;
}

bool ShareBytes(const KrTensor* a, const KrTensor* b) {
  const KrOverlap overlap = Overlap(a, b);
  if (overlap != KR_OVERLAP_PARTIAL) return overlap == KR_OVERLAP_SAME;
  if (((a->flags | b->flags) & KR_TENSOR_SYMBOLIC) != 0) {
    return a->storage == b->storage && a->layout.offset == b->layout.offset && SameSteps(a, b);
  }
  // Steps up from a's first byte and down from b's last have to meet.
  Axes axes = {{1, int64_t{a->itemsize} + b->itemsize - 2, 0}};
  for (const KrTensor* tensor : {a, b}) {
    for (int i = 0; i < RankOf(tensor); ++i) {
      const int64_t last = tensor->layout.shape[i] - 1;
      const int64_t stride = last > 0 ? std::abs(tensor->layout.strides[i]) * tensor->itemsize : 0;
      if (stride == 0) continue;
      const auto same = std::ranges::find(axes, stride, &Axis::stride);
      (same != axes.end() ? *same : axes.emplace_back(Axis{stride, 0, 0})).last += last;
    }
  }
  SortAndMeasure(axes);
  const auto shift = static_cast<int64_t>(b->storage->address - a->storage->address);
  Budget budget(std::max(a->numel, b->numel));  // Interleaved views take a step for each element.
  return ReachesForwards(axes, SpanOf(*b).end + shift - 1 - SpanOf(*a).begin, budget);
}

bool OverlapsItself(const KrTensor* tensor) {
  if ((tensor->flags & KR_TENSOR_CONTIGUOUS) != 0) return false;
  if ((tensor->flags & KR_TENSOR_SYMBOLIC) != 0) return SymbolicOverlapsItself(tensor);
  return HasRepeats(tensor->layout.shape, tensor->layout.strides, RankOf(tensor), tensor->numel);
}

}  // namespace keyrail::core
