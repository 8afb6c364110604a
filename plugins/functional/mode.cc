#include "plugins/functional/mode.h"

#include "plugins/functional/route.h"

namespace keyrail::functional {
namespace {

template <typename T, typename Target>
T* Attached(Target* target, const KrObject* owner) {
  const Value slot = GetAttachment(target, owner);
  return slot->tag == KR_OBJECT ? TryUnwrap<T>(slot->as.object) : nullptr;
}

// A view keeps the states before it alive, and is derived from them by recursion.
constexpr int kLongestChain = 8;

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

TensorState& Mode::NewState(KrTensor* tensor, TensorState state) {
  const Object object = MakeObject<TensorState>(std::move(state));
  SetAttachment(tensor, self(), Borrow(object));
  return Unwrap<TensorState>(object.get());
}

TensorState& Mode::StateOf(KrTensor* tensor) {
  if (TensorState* state = FindState(tensor)) return *state;
  const Region region = Region::Of(tensor);
  if (OwnBlock(tensor) != nullptr) return NewState(tensor, {nullptr, region});
  sources_.push_back({Tensor::Share(tensor), NewView(tensor, tensor->layout), region});
  return NewState(tensor, {&sources_.back(), region});
}

// With no `base`, it is a view of a result.
void Mode::MakeView(KrTensor* view, TensorState* base) {
  TensorState state{nullptr, Region::Of(view), 1};
  if (base != nullptr) {
    state.source = base->source;
    state.depth = std::min(base->depth, kLongestChain) + 1;
    if (base->depth > 0 && base->depth < kLongestChain)
      state.parent = Object::Share(ObjectOf(base));
  }
  NewState(view, std::move(state));
}

// With no block, the value is of outside memory as the mode found it.
void Mode::Remember(Block* block, TensorState& state, Tensor value) {
  if (block != nullptr) {
    block->readers.Add(ObjectOf(&state));
  } else if (value.get() == state.source->tensor.get()) {
    return;  // Its layout may yet change.
  }
  state.value = std::move(value);
  state.value_predates_blocks = block == nullptr;
}

// The value of a view of a piece that has not been written, or null if it is not inside. Each view
// operator of the program's costs at most one below, however many views share it.
Tensor Mode::Derive(const Piece& whole, Block* block, TensorState& view) {
  if (view.value) return view.value;
  Tensor value;
  TensorState* parent = TryUnwrap<TensorState>(view.parent.get());
  // A parent that repeats elements may be far too large to copy.
  if (parent != nullptr && !IsOneView(whole.frame, view.region) && IsNested(parent->region) &&
      Holds(parent->region, view.region)) {
    if (Tensor base = Derive(whole, block, *parent)) {
      value = Extract({parent->region, std::move(base)}, view.region, ops_, /*max_views=*/1);
    }
  }
  if (!value) value = Extract(whole, view.region, ops_, view.depth == 1 ? 1 : INT_MAX);
  if (value) Remember(block, view, value);
  return value;
}

void Mode::AddResult(KrTensor* tensor, Tensor value) {
  const Object block = MakeObject<Block>(Piece{Region::Of(tensor), std::move(value)});
  SetAttachment(tensor->storage, self(), Borrow(block));
  own_storages_.Add(tensor->storage);
  tensors_.Add(tensor);
}

void Mode::AddView(KrTensor* view, KrTensor* base) {
  MakeView(view, OwnBlock(base) != nullptr ? FindState(base) : &StateOf(base));
  tensors_.Add(view);
}

void Mode::Relay(KrTensor* tensor, const KrTensor* view) {
  TensorState& before = StateOf(tensor);
  Check(api->tensor_set_view(tensor, view->storage, &view->layout,
                             view->flags & KR_TENSOR_READ_ONLY));
  MakeView(tensor, &before);
}

void Mode::NoteOffset(KrTensor* tensor) {
  if (Source* source = StateOf(tensor).source) NoteOffset(*source);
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
    if (Same(Region::Of(tensor), block->piece.frame)) return block->piece.value;
    if (state == nullptr) state = &StateOf(tensor);
    if (block->written || !Derive(block->piece, block, *state)) {
      Remember(block, *state, ReadOwn(*block, state->region));
    }
    return state->value;
  }

  if (blocks_.empty() || BlocksIn(tensor->storage, Region::Of(tensor).span()).empty()) {
    return state != nullptr ? ReadUnwritten(*state) : Tensor::Share(tensor);
  }
  if (state == nullptr) state = &StateOf(tensor);
  auto [value, block] = ReadWritten(*state->source, state->region);
  Remember(block, *state, value);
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
    Remember(block, StateOf(tensor), Tensor::Share(operand.as.tensor));
  }
}

Tensor Mode::ReadOwn(Block& block, const Region& region) {
  if (Tensor value = Extract(block.piece, region, ops_)) return value;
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
