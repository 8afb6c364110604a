#include "plugins/autograd/family.h"

#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {
namespace {

Size CapacityOf(const KrTensor* x) { return Size(x->storage->nbytes) / x->itemsize; }

bool IsWholeStorage(const KrTensor* x, const KrLayout& layout) {
  Size count = 1;
  for (int i = layout.ndim - 1; i >= 0; --i) {
    const Size size = layout.shape[i];
    if (!Known(size == 1) && !Known(Size(layout.strides[i]) == count)) return false;
    count *= size;
  }
  return layout.offset == 0 && Known(count == CapacityOf(x));
}

// The axes by falling stride, if that transposition is all of the storage and row-major. Else none.
Value StorageOrder(const KrTensor* x, const KrLayout& layout) {
  if (!Known(Product({layout.shape, layout.ndim}) == CapacityOf(x))) return {};
  absl::InlinedVector<KrValue, 4> axes;
  for (int i = 0; i < layout.ndim; ++i) axes.push_back(kr_int(i));
  std::ranges::sort(axes, std::greater(), [&](const KrValue& axis) {
    return Size(layout.strides[axis.as.i]).Hint().value_or(0);
  });
  SizeVector shape;
  SizeVector strides;
  for (const KrValue& axis : axes) {
    shape.push_back(layout.shape[axis.as.i]);
    strides.push_back(layout.strides[axis.as.i]);
  }
  const bool fits = IsWholeStorage(x, MakeLayout(layout.dtype, shape, strides, layout.offset));
  return fits ? Value::Copy(ListValue(axes)) : Value();
}

Type Transposed(const Type& type, const KrValue& axes) {
  SizeVector shape;
  for (const KrValue& axis : ItemsOf(axes)) shape.push_back(type.shape()[AxisOf(axis, 0)]);
  return {type.dtype(), type.device(), shape};
}

// The node of a call that was never made.
Edge Imagined(const Op& op, std::initializer_list<Input> inputs, const Type& result,
              std::initializer_list<KrValue> other_args) {
  Edge edge = {MakeObject<Node>(op.get(), Rule{Rule::kFormula, 0, FindFormula(op.get()->name)})};
  Node& node = edge.node();
  node.inputs = inputs;
  node.args.assign(inputs.size(), Value::Adopt(Hole()));
  for (const KrValue& arg : other_args) node.args.push_back(Value::Copy(arg));
  node.outputs.push_back({result, {}});
  return edge;
}

Edge AcrossDTypes(std::initializer_list<Edge> from, const Type& to, KrDType other) {
  const std::string reason = Concat("cannot differentiate through memory that is both ",
                                    DTypeName(to.dtype()), " and ", DTypeName(other));
  return Opaque(from, reason).Add(to);
}

}  // namespace

Region::Region(const KrTensor* x, const KrLayout& layout)
    : type_(layout.dtype, x->device, {layout.shape, layout.ndim}),
      strides_(Value::Copy(SizeList({layout.strides, layout.ndim}))),
      offset_(Value::Copy(Size(layout.offset).AsValue())),
      is_storage_(IsWholeStorage(x, layout)),
      order_(is_storage_ ? Value() : StorageOrder(x, layout)),
      flat_type_(is_storage_ ? type_
                 : order_->tag != KR_NONE
                     ? Transposed(type_, *order_)
                     : Type(layout.dtype, x->device, SizeVector{CapacityOf(x)})) {}

Region Region::StorageOf(const KrTensor* x) {
  return {x, MakeLayout(DTypeOf(x), SizeVector{CapacityOf(x)}, SizeVector{1})};
}

Edge Region::Read(const Edge& whole, const Region& part) const {
  if (part.type_.dtype() != type_.dtype()) return AcrossDTypes({whole}, part.type_, type_.dtype());
  if (!whole) return {};
  if (part.IsAll()) return part.Unflattened(Reshaped(Flattened(whole), part));
  return Gather(Flattened(whole), part);
}

Edge Region::Write(const Edge& whole, const Region& part, const Edge& written) const {
  if (part.type_.dtype() != type_.dtype()) {
    return AcrossDTypes({whole, written}, type_, part.type_.dtype());
  }
  // Such a write already leads back to the old values, and may touch few of them.
  if (part.IsAll() && written && written.node().op == "index_put_"_op.get()) {
    return Unflattened(part.Reshaped(part.Flattened(written), *this));
  }
  return Unflattened(Scatter(Flattened(whole), part, written));
}

Edge Region::Flattened(const Edge& whole) const {
  if (is_storage_ || !whole) return whole;
  if (order_->tag == KR_NONE) return Scatter({}, *this, whole);
  return Imagined("transpose"_op, {{0, type_, whole, {}}}, flat_type_, {*order_});
}

Edge Region::Unflattened(Edge flat) const {
  if (is_storage_) return flat;
  if (order_->tag == KR_NONE) return Gather(std::move(flat), *this);
  KrValue inverse[KR_MAX_RANK];
  for (uint32_t i = 0; i < order_->count; ++i) inverse[order_->as.items[i].as.i] = kr_int(i);
  return Imagined("transpose"_op, {{0, flat_type_, std::move(flat), {}}}, type_,
                  {kr_list(inverse, order_->count)});
}

Edge Region::Reshaped(Edge flat, const Region& other) const {
  return Imagined("view"_op, {{0, flat_type_, std::move(flat), {}}}, other.flat_type_,
                  {SizeList(other.flat_type_.shape())});
}

Edge Region::Gather(Edge flat, const Region& part) const {
  return Imagined("strided_gather"_op, {{0, flat_type_, std::move(flat), {}}}, part.type_,
                  {SizeList(part.type_.shape()), *part.strides_, *part.offset_});
}

Edge Region::Scatter(Edge flat, const Region& part, const Edge& source) const {
  return Imagined("strided_scatter"_op,
                  {{0, flat_type_, std::move(flat), {}}, {1, part.type_, source, {}}}, flat_type_,
                  {SizeList(part.type_.shape()), *part.strides_, *part.offset_});
}

void Family::Visit(KrVisitor visitor, void* context) const {
  const Lock lock = LockGraph();
  if (history) visitor(history.object.get(), context);
}

}  // namespace keyrail::autograd
