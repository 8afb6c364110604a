#include "plugins/autograd/picks.h"

#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

Tensor AsInt64(const Tensor& indices) {
  return Converted(indices, KR_DTYPE_INT64, indices->device);
}

Tensor AsVector(const Tensor& indices) { return Reshaped(indices, SizeVector{indices->numel}); }

void Write(const Tensor& x, const Places& places, Operand values) {
  const KrValue one = Borrow(places.indices);
  "index_put_"_op(x, places.num_axes == 1 ? kr_list(&one, 1) : *places.along_each, values.value,
                  places.axis);
}

bool MayRepeat(const Places& places) { return !Known(Size(places.indices->numel) == 1); }

}  // namespace

Places Places::Of(Sizes shape, const KrValue& indices, int axis) {
  const int count = static_cast<int>(indices.count);
  if (count == 1) return {Tensor::Share(indices.as.items[0].as.tensor), axis};
  Tensor flat;
  for (int i = 0; i < count; ++i) {
    const KrValue size = shape[axis + i].AsValue();
    const Tensor wrapped =
        "remainder"_op(AsInt64(Tensor::Share(indices.as.items[i].as.tensor)), size);
    flat = flat ? flat * size + wrapped : wrapped;
  }
  return {flat, axis, count, Value::Copy(indices)};
}

SizeVector Places::Merged(Sizes shape) const {
  return Merged(shape, Product(shape.first(axis + num_axes).last(num_axes)));
}

SizeVector Places::Merged(Sizes shape, Size count) const {
  SizeVector merged(shape.first(axis));
  merged.push_back(count);
  merged.Append(shape.last(shape.size() - axis - num_axes));
  return merged;
}

Tensor Places::In(const Tensor& x) const {
  return num_axes == 1 ? "gather"_op(x, indices, axis) : "index"_op(x, along_each, axis);
}

Tensor Pick::Spread(Sizes shape) const {
  const Size size = places.Merged(shape)[places.axis];
  return Reshaped("scatter_add"_op(values, places.indices, places.axis, size), shape);
}

Pick JoinPicks(std::span<const Pick* const> picks, Sizes shape) {
  if (picks.size() == 1) return *picks[0];
  const Value indices = Value::List(
      picks.size(), [&](size_t i) { return AsVector(AsInt64(picks[i]->places.indices)); });
  const Value values = Value::List(picks.size(), [&](size_t i) {
    const Places& places = picks[i]->places;
    return Reshaped(picks[i]->values, places.Merged(shape, places.indices->numel));
  });
  const Places& first = picks[0]->places;
  return {{"concat"_op(indices, 0), first.axis, first.num_axes}, "concat"_op(values, first.axis)};
}

void PickWriter::Add(const Tensor& x, const Pick& pick) {
  const auto& [places, values, input] = pick;
  Tensor sums = values;
  if (MayRepeat(places)) {
    // Of repeated places the last is written, so that one has to carry their sum.
    sums =
        "scatter_add"_op(values, LastOfSame(x, places), places.axis, Size(places.indices->numel));
  }
  Write(x, places, places.In(x) + Reshaped(sums, ShapeOf(values.get())));
}

Tensor PickWriter::ReadLast(const Tensor& x, const Places& places) {
  Tensor picked = places.In(x);
  if (!MayRepeat(places)) return picked;
  const Tensor last = LastOfSame(x, places);
  SizeVector points(ShapeOf(last.get()));
  const Tensor wins = Apply("equal"_op, last, Positions(last, points));
  points.Append(SizeVector::Filled(RankOf(x.get()) - places.axis - places.num_axes, 1));
  return Where(Reshaped(wins, points), picked, 0.0);
}

void PickWriter::Clear(const Tensor& x, const Places& places) { Write(x, places, 0.0); }

Tensor PickWriter::LastOfSame(const Tensor& x, const Places& places) {
  const Size size = places.Merged(ShapeOf(x.get()))[places.axis];
  if (!table_ || !Known(Size(table_->numel) >= size)) {
    const Size room = table_ ? size * 2 : size;  // A loop may need a little more each time.
    table_ = "full"_op(Borrow({room.AsValue()}), 0, kr_dtype(KR_DTYPE_INT64), x->device);
  }
  const Tensor table = Part(table_, 0, kr_none(), size.AsValue());
  const Places flat = {places.indices};
  Write(table, flat, Positions(x, ShapeOf(flat.indices.get())));
  return flat.In(table);
}

}  // namespace keyrail::autograd
