#include "plugins/autograd/family.h"

#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {
namespace {

constinit const Op kStridedGather("strided_gather"), kStridedScatter("strided_scatter");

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
      flat_type_(is_storage_ ? type_ : Type(layout.dtype, x->device, SizeVector{CapacityOf(x)})) {}

Region Region::StorageOf(const KrTensor* x) {
  return {x, MakeLayout(DTypeOf(x), SizeVector{CapacityOf(x)}, SizeVector{1})};
}

Edge Region::Read(const Edge& whole, const Region& part) const {
  if (part.type_.dtype() != type_.dtype()) return AcrossDTypes({whole}, part.type_, type_.dtype());
  return whole ? Gather(Flattened(whole), part) : Edge();
}

Edge Region::Write(const Edge& whole, const Region& part, const Edge& written) const {
  if (part.type_.dtype() != type_.dtype()) {
    return AcrossDTypes({whole, written}, type_, part.type_.dtype());
  }
  Edge flat = Scatter(Flattened(whole), part, written);
  return is_storage_ ? flat : Gather(std::move(flat), *this);
}

Edge Region::Flattened(const Edge& whole) const {
  return is_storage_ || !whole ? whole : Scatter({}, *this, whole);
}

Edge Region::Gather(Edge flat, const Region& part) const {
  return Imagined(kStridedGather, {{0, flat_type_, std::move(flat), {}}}, part.type_,
                  {SizeList(part.type_.shape()), *part.strides_, *part.offset_});
}

Edge Region::Scatter(Edge flat, const Region& part, const Edge& source) const {
  return Imagined(kStridedScatter,
                  {{0, flat_type_, std::move(flat), {}}, {1, part.type_, source, {}}}, flat_type_,
                  {SizeList(part.type_.shape()), *part.strides_, *part.offset_});
}

void Family::Visit(KrVisitor visitor, void* context) const {
  const Lock lock = LockGraph();
  if (history) visitor(history.object.get(), context);
}

}  // namespace keyrail::autograd
