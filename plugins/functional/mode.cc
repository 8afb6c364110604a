// The part of the mode that gives each tensor a state, and sends it by its region or its view
// chain.
#include "plugins/functional/mode.h"

#include <algorithm>

#include "libs/contracts/proxy.h"

namespace keyrail::functional {
namespace {

template <typename T, typename Target>
T* Attached(Target* target, const KrObject* owner) {
  const Value slot = GetAttachment(target, owner);
  return slot->tag == KR_OBJECT ? TryUnwrap<T>(slot->as.object) : nullptr;
}

// Whether its elements, in row-major order, are all of its storage.
bool FillsStorage(const KrTensor* tensor) {
  return tensor->layout.offset == 0 && Known(Contiguity(tensor)) &&
         Known(Size(tensor->numel) * tensor->itemsize == tensor->storage->nbytes);
}

// A trace sees no call for a view that is never read, though the program may use its shape.
void NoteLayout(KrTensor* source) {
  if (KrObject* trace = keys::kProxy.top()) contracts::kNoteLayout(trace, source);
}

// A view keeps the states before it alive, and is derived from them by recursion.
constexpr int kLongestChain = 8;

// With no `base`, it is a view of the result that `own` began as.
Object ViewState(const KrTensor* view, TensorState* base, Block* own) {
  Object object = MakeObject<TensorState>(base ? base->source : nullptr, own, Region::Of(view));
  TensorState& state = StateIn(object);
  state.depth = base != nullptr ? std::min(base->depth, kLongestChain) + 1 : 1;
  if (state.depth > 1 && state.depth <= kLongestChain) state.parent = Share(*base);
  return object;
}

}  // namespace

Mode::Mode(bool remove_views)
    : ops_(remove_views ? kCopyingViews : kAliasingViews),
      outer_(Object::Share(api->mode_top(functional_key))) {
  all_fake_ = keys::kFake.top() != nullptr;
  const Mode* outer = TryUnwrap<Mode>(outer_.get());
  versions_ = outer != nullptr ? outer->versions_ : std::make_shared<Versions>();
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

void Mode::FollowStreams(KrTensor* tensor) {
  if (IsHost(tensor->device)) return;
  // With no data the device may have no driver, or else an instance around this one does this.
  const Block* own = OwnBlock(tensor);
  if (HasData(own != nullptr ? own->piece.value.get() : tensor)) streams_.Follow(tensor->device);
}

Block* Mode::OwnBlock(KrTensor* tensor) {
  return HasData(tensor) ? nullptr : Attached<Block>(tensor->storage, self());
}

TensorState* Mode::FindState(KrTensor* tensor) { return Attached<TensorState>(tensor, self()); }

TensorState& Mode::StateOf(KrTensor* tensor) {
  if (TensorState* state = FindState(tensor)) return *state;
  const Object object = MakeObject<TensorState>(nullptr, OwnBlock(tensor));
  TensorState& state = StateIn(object);
  if (state.own == nullptr) {
    state.source = &sources_.emplace_back(Tensor::Share(tensor), NewView(tensor, tensor->layout));
    NoteLayout(tensor);
  } else if (state.own->symbolic_frame && !HasLayout(tensor, *state.own->symbolic_frame)) {
    state.own->Specialize();  // For an alias that no operator made.
  }
  if (HasSymbols(tensor)) {
    state.view_chain = std::make_unique<ViewChain>(Layout(tensor));
  } else {
    state.known_region = Region::Of(tensor);
  }
  SetAttachment(tensor, self(), Borrow(object));
  return state;
}

void Mode::AddResult(KrTensor* tensor, Tensor value) {
  const Object object = MakeObject<Block>(Piece{{}, std::move(value)});
  Block& block = Unwrap<Block>(object.get());
  if (HasSymbols(tensor)) {
    block.symbolic_frame = std::make_unique<Layout>(tensor);
  } else {
    block.piece.frame = Region::Of(tensor);
  }
  SetAttachment(tensor->storage, self(), Borrow(object));
  own_storages_.Add(tensor->storage);
  tensors_.Add(tensor);
}

void Mode::AddAlias(KrTensor* tensor, TensorState& state) {
  SetAttachment(tensor, self(), kr_object(ObjectOf(&state)));
  tensors_.Add(tensor);
}

void Mode::AddView(KrTensor* view, KrTensor* base, const KrOp* op, const KrValue* args) {
  Block* own = OwnBlock(base);
  const bool symbolic = HasSymbols(view) || HasSymbols(base);
  TensorState* from = own != nullptr && !symbolic ? FindState(base) : &StateOf(base);
  const bool needs_view_chain = symbolic || (from != nullptr && from->view_chain);
  AddAlias(view,
           StateIn(needs_view_chain ? Extend(*from, view, op, args) : ViewState(view, from, own)));
}

void Mode::Relay(KrTensor* tensor, KrTensor* view) {
  // A source has to be noted as it was.
  StateOf(tensor);
  const Object state = Share(StateOf(view));
  Check(api->tensor_set_view(tensor, view->storage, &view->layout,
                             view->flags & KR_TENSOR_READ_ONLY));
  SetAttachment(tensor, self(), Borrow(state));
}

bool Mode::TryEnlarge(KrTensor* tensor, const KrTensor* like) {
  if (OwnBlock(tensor) == nullptr || kr_use_count(AsObject(tensor->storage)) > 1 ||
      !FillsStorage(tensor) || !FillsStorage(like)) {
    return false;
  }
  const Tensor larger = NewTensor(like->device, like->layout, KR_STORAGE_NO_DATA);
  larger->storage->version = tensor->storage->version;
  AddResult(larger.get(), Padded(Read(tensor), ShapeOf(like), ops_));
  Relay(tensor, larger.get());
  return true;
}

void Mode::Grow(KrTensor* tensor, int64_t nbytes) {
  Block* own = OwnBlock(tensor);
  if (own == nullptr) return GrowOutside(tensor, nbytes);
  // Whatever lies outside an own block's frame reads as zeros.
  own->Specialize();
  Check(api->storage_grow(tensor->storage, nbytes));
}

void Mode::NoteOffset(KrTensor* tensor) {
  if (Source* source = StateOf(tensor).source) NoteOffset(*source);
}

bool Mode::IsAsOutside(KrTensor* tensor) {
  if (!HasData(tensor) || !IsUntouched(tensor->storage)) return false;
  const TensorState* state = FindState(tensor);
  return state == nullptr ||
         (state->source->tensor.get() == tensor && state->source->is_as_found());
}

bool Mode::AreSame(KrTensor* a, KrTensor* b) {
  return a->storage == b->storage && HasLayout(a, Layout(b)) &&
         StateOf(a).source == StateOf(b).source;
}

Tensor Mode::Read(KrTensor* tensor) {
  if (TensorState* state = FindState(tensor)) return Read(*state);
  // Most tensors are read only as they came, and so need no state.
  if (const Block* own = OwnBlock(tensor)) {
    const bool is_whole = own->symbolic_frame
                              ? HasLayout(tensor, *own->symbolic_frame)
                              : !HasSymbols(tensor) && Same(Region::Of(tensor), own->piece.frame);
    if (is_whole) return own->piece.value;
  } else if (IsUntouched(tensor->storage)) {
    return Tensor::Share(tensor);
  }
  return Read(StateOf(tensor));
}

Tensor Mode::Read(TensorState& state) {
  return state.view_chain ? ReadViewChain(state) : ReadRegion(state);
}

Tensor Mode::ReadCopy(KrTensor* tensor) {
  TensorState& state = StateOf(tensor);
  Tensor value = Read(state);
  state.value = nullptr;
  if (state.view_chain) state.view_chain->value = state.view_chain->base_value = nullptr;
  // What a copying view has just made is new already, if nothing else has kept it.
  const bool is_new = !ops_.alias && kr_use_count(AsObject(value.get())) == 1;
  return is_new ? value : "copy"_op(value);
}

// All of the tensor's storage, flat.
Piece Mode::ReadStorage(KrTensor* tensor) {
  const int64_t nbytes = Size(tensor->storage->nbytes).Specialize();
  const KrDType dtype = nbytes % tensor->itemsize == 0 ? DTypeOf(tensor) : KR_DTYPE_UINT8;
  const Region all = Region::Flat(dtype, {0, nbytes});
  const TensorState& state = StateOf(tensor);
  return {all, ReadRegion(StateIn(MakeObject<TensorState>(state.source, state.own, all)))};
}

Tensor Mode::ReadInPlace(KrTensor* tensor) {
  NoteOffset(tensor);
  Source* source = StateOf(tensor).source;
  if (source == nullptr || !IsUntouched(tensor->storage)) {
    return ViewAs("copy"_op(ReadStorage(tensor).value), tensor->layout);
  }
  const Tensor value = ValueOf(*source);
  return value.get() == tensor ? value : ViewAs(value, tensor->layout);
}

void Mode::Write(KrTensor* tensor, const KrValue& operand, bool spare) {
  if (tensor->numel == 0) return;
  TensorState& state = StateOf(tensor);
  if (state.source != nullptr) WatchOthers(*state.source);
  Write(state, operand, spare);
}

void Mode::Write(TensorState& state, const KrValue& operand, bool spare) {
  state.view_chain ? WriteViewChain(state, operand, spare) : WriteRegion(state, operand, spare);
}

}  // namespace keyrail::functional
