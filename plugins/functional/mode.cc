#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

constinit const Op kNoteOffset("note_offset");

template <typename T, typename Target>
T* Attached(Target* target, const KrObject* owner) {
  const Value slot = GetAttachment(target, owner);
  return slot->tag == KR_OBJECT ? TryUnwrap<T>(slot->as.object) : nullptr;
}

// One view operator of the program's never costs more than one below.
int MaxViews(const TensorState& state, const Block* block) {
  return state.depth == 1 && (block == nullptr || !block->written) ? 1 : INT_MAX;
}

}  // namespace

void Block::ForgetReaders() {
  readers.Drain([](const Object& state) { Unwrap<TensorState>(state.get()).value = nullptr; });
}

Mode::Mode(bool remove_views)
    : ops_(remove_views ? kCopyingViews : kAliasingViews),
      outer_(Object::Share(api->mode_top(functional_key))) {
  static const KrKey* const fake_key = GetKey("fake");
  all_fake_ = api->mode_top(fake_key) != nullptr;
}

std::unique_lock<std::mutex> Mode::Lock() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    // The holder may be waiting for an interpreter's lock.
    api->yield();
    lock.lock();
  }
  if (finished_) Fail(KR_ERROR_RUNTIME, "this call of a functionalized function has returned");
  return lock;
}

Block* Mode::OwnBlock(KrTensor* tensor) {
  return HasData(tensor) ? nullptr : Attached<Block>(tensor->storage, self());
}

TensorState* Mode::FindState(KrTensor* tensor) { return Attached<TensorState>(tensor, self()); }

TensorState& Mode::NewState(KrTensor* tensor, Source* source, int depth) {
  const Object state = MakeObject<TensorState>(source, depth);
  SetAttachment(tensor, self(), Borrow(state));
  return Unwrap<TensorState>(state.get());
}

TensorState& Mode::StateOf(KrTensor* tensor) {
  if (TensorState* state = FindState(tensor)) return *state;
  if (OwnBlock(tensor) != nullptr) return NewState(tensor, nullptr, 0);
  sources_.push_back({Tensor::Share(tensor), NewView(tensor, tensor->layout), Region::Of(tensor)});
  return NewState(tensor, &sources_.back(), 0);
}

void Mode::Remember(Block& block, TensorState& state, Tensor value) {
  block.readers.Add(ObjectOf(&state));
  state.value = std::move(value);
  state.value_predates_blocks = false;
}

void Mode::AddResult(KrTensor* tensor, Tensor value) {
  const Object block = MakeObject<Block>(Piece{Region::Of(tensor), std::move(value)});
  SetAttachment(tensor->storage, self(), Borrow(block));
  own_storages_.Add(tensor->storage);
  tensors_.Add(tensor);
}

void Mode::AddView(KrTensor* view, KrTensor* base) {
  const TensorState* state = OwnBlock(base) != nullptr ? FindState(base) : &StateOf(base);
  NewState(view, state != nullptr ? state->source : nullptr,
           state != nullptr ? std::min(state->depth, 1) + 1 : 1);
  tensors_.Add(view);
}

void Mode::Relay(KrTensor* tensor, const KrTensor* view) {
  TensorState& state = StateOf(tensor);
  Check(api->tensor_set_view(tensor, view->storage, &view->layout,
                             view->flags & KR_TENSOR_READ_ONLY));
  state.value = nullptr;
  state.depth = std::min(state.depth, 1) + 1;
  if (state.source != nullptr && state.source->tensor.get() == tensor) state.source->relaid = true;
}

void Mode::NoteOffset(KrTensor* tensor) {
  if (Source* source = StateOf(tensor).source) kNoteOffset.Invoke(PieceOf(*source).value);
}

bool Mode::AreSame(KrTensor* a, KrTensor* b) {
  return a->storage == b->storage && Same(Region::Of(a), Region::Of(b)) &&
         StateOf(a).source == StateOf(b).source;
}

Tensor Mode::Read(KrTensor* tensor) {
  TensorState* state = FindState(tensor);
  if (state != nullptr && state->value && (!state->value_predates_blocks || blocks_.empty())) {
    return state->value;
  }
  if (Block* block = OwnBlock(tensor)) {
    const Region region = Region::Of(tensor);
    if (Same(region, block->piece.frame)) return block->piece.value;
    if (state == nullptr) state = &StateOf(tensor);
    Remember(*block, *state, ReadOwn(*block, region, MaxViews(*state, block)));
    return state->value;
  }
  if (state == nullptr && blocks_.empty()) return Tensor::Share(tensor);

  const Region region = Region::Of(tensor);
  if (BlocksIn(tensor->storage, region.span()).empty()) {
    if (state == nullptr) return Tensor::Share(tensor);
    if (state->value) return state->value;
  }
  if (state == nullptr) state = &StateOf(tensor);
  auto [value, block] = ReadOutside(*state->source, region, MaxViews(*state, nullptr));
  if (block != nullptr) {
    Remember(*block, *state, value);
  } else if (value.get() != state->source->tensor.get()) {  // Whose layout may yet change.
    state->value = value;
    state->value_predates_blocks = true;
  }
  return value;
}

Tensor Mode::ReadCopy(KrTensor* tensor) {
  Tensor value = Read(tensor);
  FindState(tensor)->value = nullptr;
  // What a copying view has just made is new already, if nothing else has kept it.
  const bool is_new = !ops_.alias && kr_use_count(AsObject(value.get())) == 1;
  return is_new ? value : kCopy(value);
}

void Mode::Write(KrTensor* tensor, const KrValue& operand, bool spare) {
  if (Guard(Size(tensor->numel) == 0)) return;
  const Region region = Region::Of(tensor);
  Block* block = OwnBlock(tensor);
  if (block != nullptr) {
    WriteOwn(*block, region, operand, spare);
  } else {
    block = &WriteOutside(*StateOf(tensor).source, region, operand, spare);
  }
  block->written = true;
  block->ForgetReaders();
  if (spare && block->piece.value.get() != TensorOf(operand) &&
      Matches(operand, region, tensor->device)) {
    Remember(*block, StateOf(tensor), Tensor::Share(operand.as.tensor));
  }
}

Tensor Mode::ReadOwn(Block& block, const Region& region, int max_views) {
  if (Tensor value = Extract(block.piece, region, ops_, max_views)) return value;
  Flatten(block, region);
  return Extract(block.piece, region, ops_);
}

void Mode::WriteOwn(Block& block, const Region& region, const KrValue& operand, bool spare) {
  if (Insert(block.piece, region, operand, spare, ops_)) return;
  Flatten(block, region);
  Insert(block.piece, region, operand, spare, ops_);
}

// A result with gaps between its elements, which the region reaches into.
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
