// The part of the mode that reads and writes a tensor by its region, whatever views led to it.
#include "plugins/functional/mode.h"

namespace keyrail::functional {

// With no block, the value is of outside memory as the mode found it.
void Mode::Remember(Block* block, TensorState& state, Tensor value) {
  if (block != nullptr) {
    block->readers.Add(ObjectOf(&state));
  } else if (value.get() == state.source->tensor.get()) {
    return;  // Its layout may yet change.
  }
  state.value = std::move(value);
  state.value_predates_blocks = block == nullptr;
  if (block == nullptr && !ops_.alias) {
    state.others_version = versions_->OfOthers(state.source->storage());
  }
}

// A copy of outside memory, unlike a view, misses what another thread has written since.
void Mode::ForgetIfOutdated(TensorState& state) {
  if (!ops_.alias && state.value && state.value_predates_blocks &&
      state.others_version != versions_->OfOthers(state.source->storage())) {
    state.value = nullptr;
  }
}

// The value of a view of a piece that has not been written, or null if it is not inside. Each view
// operator of the program's costs at most one below, however many views share it.
Tensor Mode::Derive(const Piece& whole, Block* block, TensorState& view) {
  ForgetIfOutdated(view);
  if (view.value) return view.value;
  const Region& region = view.region();
  Tensor value;
  TensorState* parent = TryUnwrap<TensorState>(view.parent.get());
  // A parent that repeats elements may be far too large to copy.
  if (parent != nullptr && !IsOneView(whole.frame, region) && IsNested(parent->region()) &&
      Holds(parent->region(), region)) {
    if (Tensor base = Derive(whole, block, *parent)) {
      value = Extract({parent->region(), std::move(base)}, region, ops_, /*max_views=*/1);
    }
  }
  if (!value) value = Extract(whole, region, ops_, view.depth == 1 ? 1 : INT_MAX);
  if (value) Remember(block, view, value);
  return value;
}

Tensor Mode::ReadRegion(TensorState& state) {
  ForgetIfOutdated(state);
  if (state.value && (!state.value_predates_blocks || blocks_.empty())) return state.value;
  const Region& region = state.region();
  if (Block* block = state.own) {
    block->Specialize();
    if (Same(region, block->piece.frame)) return block->piece.value;
    if (block->written || !Derive(block->piece, block, state)) {
      Remember(block, state, ReadOwn(*block, region));
    }
    return state.value;
  }
  if (!MeetsBlock(state.source->storage(), region)) return ReadUnwritten(state);
  auto [value, block] = ReadWritten(*state.source, region);
  Remember(block, state, value);
  return value;
}

void Mode::WriteRegion(TensorState& state, const KrValue& operand, bool spare) {
  const Region& region = state.region();
  if (region.numel() == 0) return;
  Block* block = state.own;
  if (block != nullptr) {
    WriteOwn(*block, region, operand, spare);
  } else {
    block = &WriteOutside(*state.source, region, operand, spare);
  }
  block->written = true;
  block->ForgetReaders();
  if (spare && block->piece.value.get() != TensorOf(operand) &&
      Matches(operand, region.dtype, region.shape(), state.device())) {
    Remember(block, state, Tensor::Share(operand.as.tensor));
  }
}

Tensor Mode::ReadOwn(Block& block, const Region& region) {
  if (Tensor value = Extract(block.piece, region, ops_)) return value;
  Flatten(block, region);
  return Extract(block.piece, region, ops_);
}

void Mode::WriteOwn(Block& block, const Region& region, const KrValue& operand, bool spare) {
  block.Specialize();
  Piece& piece = block.piece;
  if (Insert(piece, region, operand, spare, ops_)) return;
  // After a resize, the usual write leaves nothing of the old contents.
  if (IsNested(region) && (piece.frame.numel() == 0 || Holds(region, piece.frame))) {
    const KrDevice* device = piece.value->device;
    if (Tensor value = Replacement(operand, spare, region.dtype, region.shape(), device)) {
      piece = {region, std::move(value)};
      return;
    }
  }
  Flatten(block, region);
  Insert(piece, region, operand, spare, ops_);
}

// For a region that reaches into the gaps of a result, or past its end.
void Mode::Flatten(Block& block, const Region& region) {
  const Span span = Hull(block.piece.frame.span(), region.span());
  CommonUnit unit(block.piece.frame.dtype, span.begin);
  unit.Add(block.piece.frame);
  unit.Add(region);
  Piece flat = Blank(unit.dtype(), span, block.piece.value->device);
  Overlay(flat, block.piece, ops_);
  block.piece = std::move(flat);
}

}  // namespace keyrail::functional
