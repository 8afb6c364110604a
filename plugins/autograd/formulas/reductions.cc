// Reductions, and running totals.
#include <bitset>

#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

// The axes of a call whose arguments start with (x, axis).
class Reduction {
 public:
  explicit Reduction(const Step& s) : shape_(s.shape()) {
    if (s.arg(1).tag == KR_NONE) axes_.set();
    for (const KrValue& axis : ItemsOf(s.arg(1))) axes_.set(AxisOf(axis, shape_.size()));
  }

  bool contains(int axis) const { return axes_[axis]; }
  // Of the elements that fall to each result.
  Size Count() const {
    Size count = 1;
    for (int i = 0; i < shape_.size(); ++i) {
      if (axes_[i]) count *= shape_[i];
    }
    return count;
  }
  // Something like the result, shaped to broadcast against x.
  Tensor Aligned(const Tensor& reduced) const {
    if (RankOf(reduced.get()) == 0) return reduced;
    SizeVector kept;
    for (int i = 0; i < shape_.size(); ++i) kept.push_back(axes_[i] ? Size(1) : shape_[i]);
    return Reshaped(reduced, kept);
  }
  Tensor Spread(const Tensor& reduced) const {
    return "broadcast_to"_op(Aligned(reduced), SizeList(shape_));
  }

 private:
  Sizes shape_;
  std::bitset<KR_MAX_RANK> axes_;
};

Tensor Mean(const Step& s) {
  const Reduction reduction(s);
  const Tensor share = Widened(s.g) / reduction.Count().AsValue();
  return reduction.Spread(Converted(share, s.type().dtype(), share->device));
}

// Ties split the gradient.
Tensor Extreme(const Step& s) {
  const Reduction reduction(s);
  const Tensor x = s.x();
  const Tensor g = Widened(s.g);
  const Tensor wins =
      Apply("equal"_op, x, reduction.Aligned(s.result())) | Apply("not_equal"_op, x, x);
  const Tensor ties = "sum"_op(wins, s.arg(1), kr_dtype(DTypeOf(g.get())), true);
  return Where(wins, reduction.Aligned(g) / ties, 0.0);
}

// `slope` is the gradient of the variance.
Tensor ThroughVariance(const Step& s, const Tensor& slope) {
  const Reduction reduction(s);
  const Tensor x =
      Converted(Tensor::Share(s.arg(0).as.tensor), DTypeOf(slope.get()), slope->device);
  const Tensor count =
      "full"_op(ListValue({}), reduction.Count(), kr_dtype(DTypeOf(slope.get())), slope->device);
  const Tensor scale = reduction.Aligned(slope * 2 / (count - s.arg(2)));
  return scale * (x - "mean"_op(x, s.arg(1), kr_none(), true));
}

Tensor Deviation(const Step& s) {
  const Tensor result = Widened(s.result());
  const Tensor flat = Apply("equal"_op, result, 0.0);
  return ThroughVariance(s, Where(flat, 0.0, Widened(s.g) / (Where(flat, 1, result) * 2)));
}

Tensor TotalProduct(const Step& s) {
  const Reduction reduction(s);
  const int rank = s.shape().size();
  KrValue order[KR_MAX_RANK];
  KrValue inverse[KR_MAX_RANK];
  SizeVector moved;
  Size lines = 1;
  for (const bool reduced : {false, true}) {
    for (int i = 0; i < rank; ++i) {
      if (reduction.contains(i) != reduced) continue;
      order[moved.size()] = kr_int(i);
      inverse[i] = kr_int(moved.size());
      moved.push_back(s.shape()[i]);
      if (!reduced) lines *= s.shape()[i];
    }
  }
  const Tensor x = Reshaped("transpose"_op(Widened(s.x()), kr_list(order, rank)),
                            SizeVector{lines, reduction.Count()});
  const Tensor others = ProductsOfOthers(x, 1);
  return reduction.Aligned(s.g) * "transpose"_op(Reshaped(others, moved), kr_list(inverse, rank));
}

// For the arguments (x, axis, dtype, include_initial).
int ScanAxis(const Step& s) {
  return s.arg(1).tag == KR_NONE ? 0 : AxisOf(s.arg(1), s.shape().size());
}
Tensor WithoutInitial(const Step& s) {
  return s.arg(3).as.i != 0 ? Part(s.g, ScanAxis(s), kr_int(1), kr_none()) : s.g;
}

Tensor RunningSum(const Step& s) {
  const int axis = ScanAxis(s);
  return Reversed("cumulative_sum"_op(Reversed(WithoutInitial(s), axis), axis), axis);
}

// Solves t[k] = g[k] + x[k + 1] t[k + 1] by doubling its reach, with no division.
Tensor RunningProduct(const Step& s) {
  const int axis = ScanAxis(s);
  const int64_t length = s.shape()[axis].Specialize();
  const auto ahead = [&](const Tensor& x, int64_t by) {
    return Padded(Part(x, axis, kr_int(by), kr_none()), axis, std::min(by, length), 0);
  };
  const Tensor x = Widened(s.x());
  Tensor total = WithoutInitial(s);
  Tensor factor = ahead(x, 1);
  for (int64_t reach = 1; reach < length; reach *= 2) {
    total = total + factor * ahead(total, reach);
    if (2 * reach < length) factor = factor * ahead(factor, reach);
  }
  return ProductsBefore(x, axis) * total;
}

}  // namespace

void AddReductions(Formulas& f) {
  f["sum"] = {[](const Step& s) {
    return Reduction(s).Spread(Converted(s.g, s.type().dtype(), s.g->device));
  }};
  f["mean"] = {Mean};
  f["prod"] = {TotalProduct, {kFirst}};
  for (const char* op : {"max", "min"}) f[op] = {Extreme, {kFirst | kResults}};
  f["var"] = {[](const Step& s) { return ThroughVariance(s, Widened(s.g)); }, {kFirst}};
  f["std"] = {Deviation, {kFirst | kResults}};
  f["cumulative_sum"] = {RunningSum};
  f["cumulative_prod"] = {RunningProduct, {kFirst}};
}

}  // namespace keyrail::autograd
