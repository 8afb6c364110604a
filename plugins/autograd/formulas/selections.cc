// Operators that pick elements by indices, by a mask or by their order.
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

Tensor Gather(const Step& s) {
  return s.Spread({{Tensor::Share(s.arg(1).as.tensor), AxisOf(s.arg(2), s.shape().size())}, s.g});
}

Tensor ScatterAdd(const Step& s) { return "gather"_op(s.g, s.arg(1), s.arg(2)); }

Tensor Index(const Step& s) {
  if (Known(Size(s.g->numel) == 0)) return Zeros(s);  // An index that is not used may be invalid.
  return s.Spread({Places::Of(s.shape(), s.arg(1), AxisOf(s.arg(2), s.shape().size())), s.g});
}

// Of repeated indices, only the one that was written gets the gradient.
Tensor IndexPut(const Step& s) {
  if (s.wrt() == 0) return "index_put_.pure"_op(s.g, s.arg(1), 0.0, s.arg(3));
  const Tensor picked = "index"_op(s.g, s.arg(1), s.arg(3));
  if (Known(Size(picked->numel) == 0)) return Zeros(s);
  const Sizes shape = s.shape(0);
  const int axis = AxisOf(s.arg(3), shape.size());
  const Sizes indexed = shape.last(shape.size() - axis).first(static_cast<int>(s.arg(1).count));
  const int later = shape.size() - axis - indexed.size();
  const Sizes selected = ShapeOf(picked.get());
  SizeVector points(selected.first(selected.size() - later).last(selected.size() - later - axis));
  const Tensor ids = Positions(s.g, points);
  const Tensor table = "full"_op(SizeList(indexed), 0, kr_dtype(KR_DTYPE_INT64), s.g->device);
  const Tensor wins =
      Apply("equal"_op, "index"_op("index_put_.pure"_op(table, s.arg(1), ids), s.arg(1)), ids);
  points.Append(SizeVector::Filled(later, 1));
  return Where(Reshaped(wins, points), picked, 0.0);
}

// Unlike nonzero, the running count has no size that depends on data.
Tensor MaskedSelect(const Step& s) {
  const Tensor mask = Tensor::Share(s.arg(1).as.tensor);
  const Tensor counts = "cumulative_sum"_op(Reshaped(mask, SizeVector{Product(s.shape())}), 0);
  const Tensor places = Reshaped(counts, s.shape()) - kr_int(1);
  return Where(mask, "gather"_op(Padded(s.g, 0, 1, 0), places, 0), 0.0);
}

Tensor Sort(const Step& s) {
  const Tensor order = "argsort"_op(s.arg(0), s.arg(1), s.arg(2), true);
  return "take_along_axis"_op(s.g, "argsort"_op(order, s.arg(1)), s.arg(1));
}

// Each value comes from its first occurrence.
Tensor Unique(const Step& s) {
  return Reshaped("scatter_add"_op(s.g, s.result(1), 0, Product(s.shape())), s.shape());
}

// The arguments are (input, weight, offsets, mode, per_sample_weights, include_last, padding_idx).
Tensor EmbeddingBag(const Step& s) {
  const Sizes table = s.shape(1);
  const Size bags = ShapeOf(s.g.get())[0];
  const SizeVector flat = {Product(s.shape(0))};
  if (Known(flat[0] == 0)) return Zeros(s);
  const Tensor rows =
      Converted(Reshaped(Tensor::Share(s.arg(0).as.tensor), flat), KR_DTYPE_INT64, s.g->device);
  // What no bag takes goes to an extra one, whose gradient is zero.
  Tensor bag = s.arg(2).tag == KR_NONE
                   ? Apply("floor_divide"_op, Positions(s.g, flat), s.shape(0)[1].AsValue())
                   : "searchsorted"_op(s.arg(2), Positions(s.g, flat), "right") - kr_int(1);
  if (s.arg(6).tag != KR_NONE) {
    const Size padding = s.arg(6).as.i < 0 ? table[0] + s.arg(6).as.i : Size(s.arg(6).as.i);
    bag = Where(Apply("equal"_op, rows, padding.AsValue()), bags.AsValue(), bag);
  }
  const auto of_bag = [&](const Tensor& x) { return "gather"_op(Padded(x, 0, 1, 0), bag, 0); };
  const auto shared_by = [&](const Tensor& takers) {
    const Tensor ones = Converted(takers, DTypeOf(s.g.get()), s.g->device);
    return Apply("maximum"_op, "gather"_op("scatter_add"_op(ones, bag, 0, bags + 1), bag, 0), 1);
  };
  const SizeVector column = {flat[0], 1};
  Tensor each = of_bag(s.g);
  if (s.wrt() == 4) return Reshaped(SumAlong(each * "gather"_op(s.x(1), rows, 0), 1), s.shape());
  if (StringOf(s.arg(3)) == "mean") {
    each = each / shared_by(Filled(s, column, 1));
  } else if (StringOf(s.arg(3)) == "max") {
    const Tensor wins = Apply("equal"_op, "gather"_op(s.x(1), rows, 0), of_bag(s.result()));
    each = Where(wins, each / shared_by(wins), 0.0);
  } else if (s.arg(4).tag != KR_NONE) {
    each = each * Reshaped(s.x(4), column);
  }
  return s.Spread({{rows}, each});
}

}  // namespace

void AddSelections(Formulas& f) {
  f["gather"] = {Gather, {kSecond}};
  f["scatter_add"] = {ScatterAdd, {kSecond}};
  f["index"] = {Index, {kSecond}};
  f["index_put_"] = {
      .gradient = IndexPut, .reads = {kSecond, 0, kSecond}, .reach = Reach::kReplaces};
  f["masked_select"] = {MaskedSelect, {kSecond}};
  f["sort"] = {Sort, {kFirst}};
  f["unique_all"] = {Unique, {kResults}};
  constexpr ReadSet kBag = kBoth | kThird;
  f["embedding_bag"] = {EmbeddingBag, {0, kBag | 1U << 4 | kResults, 0, 0, kBag}};
}

}  // namespace keyrail::autograd
