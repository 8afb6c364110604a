// The part of the mode that runs when the function has returned or raised.
#include <algorithm>

#include "keyrail/sdk/format.h"
#include "libs/contracts/autograd.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

uint32_t ReadOnlyFlag(const KrTensor* tensor) { return tensor->flags & KR_TENSOR_READ_ONLY; }

void SetView(KrTensor* tensor, const KrTensor* like, uint32_t flags) {
  Check(api->tensor_set_view(tensor, like->storage, &like->layout, flags));
}

// With nobody to tell, a view needs no operator.
bool IsWatched(const KrTensor* tensor, const Neighbours& keys) {
  return ((api->keys_active() | tensor->keys) & keys.below) != 0;
}

// A true view for the state, or null if only `as_strided` gives one. The value lies in its storage
// as the frame does in the program's; with no frame, it is the root of the state's view chain.
Tensor FindView(const Tensor& value, const Region* frame, TensorState& state) {
  if (state.is_anchor()) {
    if (frame == nullptr) return value;
    const Region& region = state.region();
    return region.numel() == 0 ? nullptr : Extract({*frame, value}, region, kAliasingViews);
  }
  const ViewChain& view_chain = *state.view_chain;
  if (view_chain.step.kind == Step::kStrided) return ViewAs(value, view_chain.layout.raw());
  const Tensor base = FindView(value, frame, view_chain.base_state());
  if (!base || base->storage != value->storage) return nullptr;
  return view_chain.step.Take(base, view_chain.base_state().layout(), view_chain.layout,
                              kAliasingViews);
}

// The same in any case, as a new tensor that is read-only if the program's is.
Tensor ViewLike(const Tensor& value, const Region* frame, TensorState& state,
                const KrTensor* tensor) {
  Tensor view = FindView(value, frame, state);
  // Two tensors of the program's must not be one value of a graph's.
  if (view.get() == value.get()) view = kAliasingViews.slice(view, ListValue({}));
  if (!view || view->storage != value->storage || ReadOnlyFlag(view.get()) > ReadOnlyFlag(tensor)) {
    view = ViewAs(value, tensor->layout);
  }
  if (ReadOnlyFlag(view.get()) < ReadOnlyFlag(tensor)) {
    view = kAliasingViews.broadcast_to(view, SizeList(ShapeOf(tensor)));
  }
  return view;
}

}  // namespace

// The tensors that are still alive on an own storage.
struct Mode::Survivors {
  std::vector<Tensor> tensors;
  bool takes_in_source = false;  // `set_` has put an input or a captured tensor on it.
};

// What in-place views have made of a source.
struct Mode::Relayout {
  Tensor tensor;
  Tensor last;
  bool needs_set;  // More than its layout has changed.
};

Neighbours::Neighbours() {
  Value names;
  Check(api->key_list(names.Out()));
  bool passed = false;
  for (const KrValue& name : ItemsOf(*names)) {
    const KrKey* key = GetKey(name.as.chars);
    passed |= key == functional_key;
    (passed ? below : above) |= key->mask;
    KrObject* instance = passed && key != functional_key ? api->mode_top(key) : nullptr;
    if (instance != nullptr) instances_below.push_back(instance);
  }
}

// Has the modes below take `tensor` for `original`, whose storage and layout they know it by.
void Mode::Impersonate(KrTensor* tensor, KrTensor* original, const Neighbours& keys) {
  tensor->keys |= original->keys & keys.below;
  for (KrObject* instance : keys.instances_below) {
    const Value state = GetAttachment(original, instance);
    if (state->tag != KR_NONE) SetAttachment(tensor, instance, *state);
  }
  for (Mode* mode = TryUnwrap<Mode>(outer_.get()); mode != nullptr;
       mode = TryUnwrap<Mode>(mode->outer_.get())) {
    const std::unique_lock lock = mode->Lock();
    if (TensorState* state = mode->FindState(original)) return mode->AddAlias(tensor, *state);
    if (mode->OwnBlock(tensor) != nullptr) return mode->tensors_.Add(tensor);
  }
}

void Mode::Become(KrTensor* tensor, const Tensor& value, const Neighbours& keys) {
  // Asking moves a history that only the old storage knows of onto the tensor.
  if ((tensor->storage->keys & keys::kAutograd.mask()) != 0) contracts::kRequiresGrad(tensor);
  SetView(tensor, value.get(), ReadOnlyFlag(tensor));
  SetAttachment(tensor, self(), kr_none());
  Impersonate(tensor, value.get(), keys);
}

// The keys below have to find each source as they last saw it.
std::vector<Mode::Relayout> Mode::RestoreSources() {
  std::vector<Relayout> relayouts;
  for (Source& source : sources_) {
    KrTensor* tensor = source.tensor.get();
    TensorState& state = StateOf(tensor);
    const bool needs_set =
        state.source != &source || ReadOnlyFlag(tensor) != ReadOnlyFlag(source.as_found.get());
    if (!needs_set && source.is_as_found()) continue;
    const Tensor last = NewView(tensor, tensor->layout);
    if (needs_set) AddAlias(last.get(), state);
    relayouts.push_back({source.tensor, last, needs_set});
    SetView(tensor, source.as_found.get(), ReadOnlyFlag(source.as_found.get()));
  }
  return relayouts;
}

Tensor Mode::WriteBack() {
  struct Update {
    Source* source;
    std::optional<Region> stray;
    Tensor value;
    bool is_alone;  // No other thread has written to its storage.
  };
  // All the values come first, so that the writes end the graph.
  std::vector<Update> updates;
  Tensor contested;
  for (Source& source : sources_) {
    if (HaveOthersWritten(source)) {
      contested = source.tensor;
      continue;
    }
    const bool is_alone = !HasStorageChanged(source);
    if (source.written) {
      const Block* block = SymbolicBlock(source);
      updates.push_back({&source, std::nullopt,
                         block ? block->piece.value : ReadWritten(source, source.region()).first,
                         is_alone});
    }
    if (source.strays) {
      const Region stray = source.Covering(*source.strays);
      updates.push_back({&source, stray, ReadWritten(source, stray).first, is_alone});
    }
  }
  for (const Source& source : sources_) {
    if (source.grew_storage) GrowStorageOf(source.tensor, source.storage()->nbytes);
  }
  for (const Update& update : updates) {
    Tensor target = update.source->tensor;
    if (update.stray) target = AsStrided(target, *update.stray, kAliasingViews);
    // The program's writes have been counted. But if another thread is at work on the storage, its
    // own call may be watching for this one.
    const uint64_t version = Versions::Of(target->storage);
    "copy_"_op(target, update.value);
    if (update.is_alone || outer_) versions_->Set(target->storage, version);
  }
  return contested;
}

// The block's contents laid out as the program sees them: if possible, as the first of `tensors`.
Piece Mode::Materialize(Block& block, const KrStorage* storage, std::span<const Tensor> tensors) {
  if (block.symbolic_frame) return {{}, WithStrides(block.piece.value, *block.symbolic_frame)};
  const int64_t nbytes = Size(storage->nbytes).Specialize();
  Region frame = Unreversed(block.piece.frame);
  if (frame.span().size() < nbytes) {
    CommonUnit unit(frame.dtype, 0);
    unit.Add(nbytes);
    frame = Region::Flat(unit.dtype(), {0, nbytes});
  }
  for (const Tensor& tensor : tensors) {
    if (HasSymbols(tensor.get()) || ReadOnlyFlag(tensor.get()) != 0) continue;
    const Region region = Region::Of(tensor.get());
    if (IsForwards(region) && region.numel() * region.itemsize() == nbytes) {
      frame = region;
      break;
    }
  }
  return {frame, WithStrides(ReadOwn(block, frame), Layout(frame))};
}

void Mode::SettleStorage(KrStorage* storage, const Survivors& survivors, const Neighbours& keys) {
  const std::vector<Tensor>& tensors = survivors.tensors;
  const Value slot = GetAttachment(storage, self());
  Block& block = Unwrap<Block>(slot->as.object);
  const bool watched = IsWatched(block.piece.value.get(), keys);
  if (watched && tensors.empty()) return;
  if (watched && !ops_.alias && tensors.size() == 1 && !survivors.takes_in_source) {
    // It shares memory with nothing, so it need not be a view.
    const Layout layout = StateOf(tensors[0].get()).layout();
    Tensor value = Read(tensors[0].get());
    if (IsForwards(layout)) value = WithStrides(std::move(value), layout);
    versions_->Set(value->storage, storage->version);
    return Become(tensors[0].get(), value, keys);
  }

  const Piece base = Materialize(block, storage, tensors);
  // A mode above, or the embedding language, may have made aliases with no operator. Only the
  // storage reaches those. The caller has one reference.
  if (!watched && kr_use_count(AsObject(storage)) > tensors.size() + 1) {
    Check(api->storage_allocate(storage));
    Check(api->storage_copy(storage, 0, base.value->storage, 0, storage->nbytes));
    return SetAttachment(storage, self(), kr_none());
  }
  versions_->Set(base.value->storage, storage->version);
  const Region* frame = block.symbolic_frame ? nullptr : &base.frame;
  bool base_is_free = true;
  for (const Tensor& tensor : tensors) {
    if (!watched) {
      Become(tensor.get(), NewView(base.value.get(), tensor->layout), keys);
    } else if (base_is_free && ReadOnlyFlag(tensor.get()) == 0 &&
               HasLayout(tensor.get(), Layout(base.value.get()))) {
      base_is_free = false;
      Become(tensor.get(), base.value, keys);
    } else {
      Become(tensor.get(), ViewLike(base.value, frame, StateOf(tensor.get()), tensor.get()), keys);
    }
  }
}

void Mode::Finish() {
  finished_ = true;
  const Neighbours keys;
  const ExcludeScope below_only(keys.above);
  streams_.FollowAll();
  const std::vector<Relayout> relayouts = RestoreSources();

  std::vector<Tensor> outside_views;
  HashMap<KrStorage*, Survivors> survivors;
  tensors_.Drain([&](Tensor tensor) {
    if (OwnBlock(tensor.get()) != nullptr) NoteExposed(tensor.get());
    (OwnBlock(tensor.get()) != nullptr ? survivors[tensor->storage].tensors : outside_views)
        .push_back(std::move(tensor));
  });
  for (const Relayout& relayout : relayouts)
    survivors[relayout.last->storage].takes_in_source = true;
  own_storages_.Drain([&](const Storage& storage) {
    SettleStorage(storage.get(), survivors[storage.get()], keys);
  });

  const Tensor contested = WriteBack();
  for (const Tensor& view : outside_views) {
    TensorState& state = StateOf(view.get());
    Source& source = *state.source;
    if (IsWatched(source.tensor.get(), keys)) {
      const Region* frame = HasSymbols(source.tensor.get()) ? nullptr : &source.region();
      Become(view.get(), ViewLike(source.tensor, frame, state, view.get()), keys);
    } else {
      SetAttachment(view.get(), self(), kr_none());
    }
  }
  for (const auto& [tensor, last, needs_set] : relayouts) {
    needs_set ? "set_"_op(tensor, last)
              : "as_strided_"_op(tensor, SizeList(ShapeOf(last.get())),
                                 SizeList(StridesOf(last.get())), ValidOffset(last->layout));
  }

  for (const Source& source : sources_) SetAttachment(source.tensor.get(), self(), kr_none());
  blocks_.clear();
  sources_.clear();
  streams_.Rejoin();
  if (!contested) return;
  Fail(KR_ERROR_RUNTIME, "another thread wrote to ", FormatValue(Borrow(contested)),
       " while a functionalized function held back its own writes to it, so those were not made; "
       "let one thread write at a time, or give each its own part");
}

}  // namespace keyrail::functional
