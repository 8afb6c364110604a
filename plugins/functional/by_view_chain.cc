// The part of the mode that reads and writes a symbolic tensor by the steps that made it. What it
// cannot do that way it does by regions, which specialises the symbols.
#include <algorithm>

#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

// A write takes an operator for each step, so a longer view chain becomes one strided step.
constexpr int kLongestViewChain = 12;

// If a view with a region is one slice of its source or block: the state of that, and the slice.
std::pair<Object, Step> AsSliceOfWhole(TensorState& view) {
  if (view.depth == 0) return {};
  const Region& whole = view.own != nullptr ? view.own->piece.frame : view.source->region();
  const std::optional<Index> index = FindIndex(whole, view.region());
  if (!index || !IsNested(whole)) return {};
  return {MakeObject<TensorState>(view.source, view.own, whole),
          Step::Slice(IndexList(*index), whole.rank())};
}

// Whether a write can go back through every step, with no element met twice on the way.
bool IsReversible(const TensorState& state) {
  if (state.is_anchor()) return IsNested(state.layout());
  return state.view_chain->step.is_reversible() && IsReversible(state.view_chain->base_state());
}

// Whether a view has elements, all of them its anchor's. Guards.
bool StaysIn(const ViewChain& view_chain, const Layout& anchor) {
  const Layout& layout = view_chain.layout;
  if (layout.dtype() != anchor.dtype()) return false;
  for (const Size size : layout.shape()) {
    if (!GuardOr(size > 0, !view_chain.may_leave_anchor)) return false;
  }
  return !view_chain.may_leave_anchor || (DenseOrder(anchor) && LiesIn(layout, anchor));
}

}  // namespace

// The state of a view of `base`.
Object Mode::Extend(TensorState& base, const KrTensor* view, const KrOp* op, const KrValue* args) {
  const Layout from = base.layout();
  if (HasLayout(view, from)) return Share(base);
  auto view_chain = std::make_unique<ViewChain>(Layout(view));
  view_chain->step = Step::Of(op, args, from, view_chain->layout);
  view_chain->base = Share(base);

  const auto merge = [&](const Object& before, const Step& first) {
    if (std::optional<Step> merged = MergeSlices(first, view_chain->step)) {
      view_chain->step = *std::move(merged);
      view_chain->base = before;
    }
  };
  if (base.view_chain) {
    view_chain->may_leave_anchor = base.view_chain->may_leave_anchor;
    merge(base.view_chain->base, base.view_chain->step);
  } else if (view_chain->step.kind == Step::kSlice) {
    std::apply(merge, AsSliceOfWhole(base));
  }

  const ViewChain* before = view_chain->base_state().view_chain.get();
  view_chain->length = (before != nullptr ? before->length : 0) + 1;
  if (view_chain->step.kind == Step::kStrided || view_chain->length > kLongestViewChain) {
    view_chain->may_leave_anchor |= HasTag(op, KR_OP_USES_OFFSET | KR_OP_IN_PLACE_VIEW);
    view_chain->step = {Step::kStrided};
    view_chain->base = Share(base.anchor());
    view_chain->length = 1;
  }
  return MakeObject<TensorState>(base.source, base.own, std::nullopt, std::move(view_chain));
}

Tensor Mode::ReadViewChain(TensorState& state) {
  if (state.is_anchor()) return ReadRoot(state);
  ViewChain& view_chain = *state.view_chain;
  TensorState& base = view_chain.base_state();
  Tensor base_value = Read(base);
  if (base_value.get() == view_chain.base_value.get()) return view_chain.value;
  Tensor value = view_chain.step.kind == Step::kStrided
                     ? ReadStrided(state, base_value)
                     : view_chain.step.Take(base_value, base.layout(), view_chain.layout, ops_);
  if (!value) return ReadRegion(state);
  view_chain.base_value = std::move(base_value);
  return view_chain.value = std::move(value);
}

void Mode::WriteViewChain(TensorState& state, const KrValue& operand, bool spare) {
  if (state.is_anchor()) return WriteRoot(state, operand, spare);
  if (!IsReversible(state)) return WriteStrided(state, operand, spare);
  if (WriteBeforeTranspose(state, operand)) return;
  ViewChain& view_chain = *state.view_chain;
  TensorState& base = view_chain.base_state();
  const Layout& layout = view_chain.layout;
  const bool is_value = spare && Matches(operand, layout.dtype(), layout.shape(), state.device());

  Tensor whole;
  if (view_chain.step.kind == Step::kSlice) {
    whole = view_chain.step.Scatter(Read(base), operand);
    spare = true;
  } else if (view_chain.step.kind == Step::kRetype) {
    const Tensor value = Converted(operand, layout.dtype(), layout.shape(), state.device());
    whole = view_chain.step.TakeBack(value, base.layout(), ops_);
    spare |= value.get() != TensorOf(operand);
  } else if (IsUniform(operand)) {
    return Write(base, operand, spare);
  } else {
    const Tensor value = Stretched(operand.as.tensor, layout.shape(), ops_);
    whole = view_chain.step.TakeBack(value, base.layout(), ops_);
    spare &= value.get() == operand.as.tensor;
  }
  Write(base, Borrow(whole), spare);
  if (is_value) {
    view_chain.base_value = std::move(whole);
    view_chain.value = Tensor::Share(operand.as.tensor);
  }
}

// For a slice of a transposition: scatters into what was transposed, which spares its value two.
bool Mode::WriteBeforeTranspose(TensorState& state, const KrValue& operand) {
  const ViewChain& view_chain = *state.view_chain;
  const ViewChain* before = view_chain.base_state().view_chain.get();
  if (view_chain.step.kind != Step::kSlice || !before || before->step.kind != Step::kTranspose) {
    return false;
  }
  const auto steps = SliceFirst(before->step, view_chain.step);
  if (!steps) return false;
  const auto& [slice, transpose] = *steps;
  Value part = Value::Copy(operand);
  if (!IsUniform(operand) && !std::ranges::is_sorted(transpose.order)) {
    part = Transpose(Stretched(operand.as.tensor, view_chain.layout.shape(), ops_),
                     Inverse(transpose.order), ops_);
  }
  TensorState& origin = before->base_state();
  Write(origin, Borrow(slice.Scatter(Read(origin), *part)), /*spare=*/true);
  return true;
}

// The block whose value is the source's, if it has one that nothing has specialised.
Block* Mode::SymbolicBlock(const Source& source) {
  const auto at = LastBlockIn(source.storage(), SpanOf(source.storage()));
  const bool found =
      at != blocks_.end() && at->second.symbolic_frame && at->second.source == &source;
  return found ? &at->second : nullptr;
}

Tensor Mode::ReadRoot(TensorState& root) {
  if (root.source != nullptr && IsUntouched(root.source->storage())) return ValueOf(*root.source);
  const Block* block = root.source != nullptr ? SymbolicBlock(*root.source) : root.own;
  return block != nullptr && block->symbolic_frame ? block->piece.value : ReadRegion(root);
}

void Mode::WriteRoot(TensorState& root, const KrValue& operand, bool spare) {
  Block* block = root.source != nullptr ? SymbolicBlock(*root.source) : root.own;
  if (block != nullptr ? !block->symbolic_frame : !IsUntouched(root.source->storage())) {
    return WriteRegion(root, operand, spare);
  }
  const Layout& layout = root.view_chain->layout;
  Tensor value = Replacement(operand, spare, layout.dtype(), layout.shape(), root.device());
  if (!value) value = "slice_scatter"_op(ReadRoot(root), operand, ListValue({}));
  if (block == nullptr) {
    block = &AddBlock(*root.source, SpanOf(root.source->storage()), {});
    block->symbolic_frame = std::make_unique<Layout>(layout);
    root.source->written = true;
  }
  block->piece.value = std::move(value);
  block->written = true;
}

// From the anchor's value. Null if that takes numbers.
Tensor Mode::ReadStrided(TensorState& state, const Tensor& whole) {
  const Layout& layout = state.view_chain->layout;
  if (Known(Product(layout.shape()) == 0)) {
    return Empty(layout.dtype(), layout.shape(), state.device());
  }
  const Layout anchor = state.anchor().layout();
  const bool can_alias = ops_.alias && HasStrides(whole.get(), anchor);
  const std::optional<Vector<int>> order = DenseOrder(anchor);
  if ((!can_alias && !order) || !StaysIn(*state.view_chain, anchor)) return nullptr;
  const SizeList shape(layout.shape());
  const SizeList strides(layout.strides());
  const Size offset = layout.offset() - anchor.offset();
  return can_alias ? ops_.as_strided(whole, shape, strides, offset + whole->layout.offset)
                   : "strided_gather"_op(Transpose(whole, *order, ops_), shape, strides, offset);
}

void Mode::WriteStrided(TensorState& state, const KrValue& operand, bool spare) {
  const Layout& layout = state.view_chain->layout;
  const Layout anchor = state.anchor().layout();
  const std::optional<Vector<int>> order = DenseOrder(anchor);
  if (!order || !StaysIn(*state.view_chain, anchor)) return WriteRegion(state, operand, spare);
  const Tensor whole = "strided_scatter"_op(Transpose(Read(state.anchor()), *order, ops_), operand,
                                            SizeList(layout.shape()), SizeList(layout.strides()),
                                            layout.offset() - anchor.offset());
  Write(state.anchor(), Borrow(Transpose(whole, Inverse(*order), ops_)), /*spare=*/true);
}

}  // namespace keyrail::functional
