// The part of the mode that runs when the function has returned or raised.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "plugins/functional/mode.h"

namespace keyrail::functional {
namespace {

constinit const Op kAsStridedInPlace("as_strided_");
constinit const Op kCopyInto("copy_");
constinit const Op kRestride("restride");

uint32_t ReadOnlyFlag(const KrTensor* tensor) { return tensor->flags & KR_TENSOR_READ_ONLY; }

// With nobody to tell, a view needs no operator.
bool IsWatched(const KrTensor* tensor, const Neighbours& keys) {
  return ((api->keys_active() | tensor->keys) & keys.below) != 0;
}

// The value, or a copy of it, with the region's strides.
Tensor WithStrides(Tensor value, const Region& region) {
  if (HasStrides(value.get(), region) && Guard(Size(value->layout.offset) == 0)) return value;
  return kRestride(value, SizeList(region.strides()));
}

// A true view, with the layout of `tensor`, of a piece whose value lies in its storage as its frame
// does in the tensor's.
Tensor ViewLike(const Piece& base, const KrTensor* tensor) {
  const ViewOps& ops = kAliasingViews;
  const Region region = Region::Of(tensor);
  Tensor view = Guard(region.numel() == 0) ? nullptr : Extract(base, region, ops);
  // Two tensors of the program's must not be one value of a graph's.
  if (view.get() == base.value.get()) view = ops.slice(view, ListValue({}));
  if (!view || view->storage != base.value->storage ||
      ReadOnlyFlag(view.get()) > ReadOnlyFlag(tensor)) {
    view = ops.as_strided(AsDType(base.value, DTypeOf(tensor)), SizeList(ShapeOf(tensor)),
                          SizeList(StridesOf(tensor)), Size(tensor->layout.offset));
  }
  if (ReadOnlyFlag(view.get()) < ReadOnlyFlag(tensor)) {
    view = ops.broadcast_to(view, SizeList(ShapeOf(tensor)));
  }
  return view;
}

}  // namespace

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

// Has the modes below take `tensor`, an alias of `original`, for it.
void Mode::Impersonate(KrTensor* tensor, KrTensor* original, const Neighbours& keys) {
  tensor->keys |= original->keys & keys.below;
  for (KrObject* instance : keys.instances_below) {
    const Value state = GetAttachment(original, instance);
    if (state->tag != KR_NONE) SetAttachment(tensor, instance, *state);
  }
  for (Mode* mode = TryUnwrap<Mode>(outer_.get()); mode != nullptr;
       mode = TryUnwrap<Mode>(mode->outer_.get())) {
    const std::unique_lock lock = mode->Lock();
    if (mode->OwnBlock(original) != nullptr || mode->FindState(original) != nullptr) {
      return mode->AddView(tensor, original);
    }
  }
}

void Mode::Become(KrTensor* tensor, const Tensor& value, const Neighbours& keys) {
  Check(api->tensor_set_view(tensor, value->storage, &value->layout, ReadOnlyFlag(tensor)));
  SetAttachment(tensor, self(), kr_none());
  Impersonate(tensor, value.get(), keys);
}

void Mode::WriteBack() {
  struct Update {
    Source* source;
    std::optional<Region> stray;
    Tensor value;
  };
  // All the values come first, so that the writes end the graph.
  std::vector<Update> updates;
  for (Source& source : sources_) {
    if (source.written) {
      updates.push_back({&source, std::nullopt, ReadWritten(source, source.region).first});
    }
    if (source.strays) {
      const Region stray = source.Covering(*source.strays);
      updates.push_back({&source, stray, ReadWritten(source, stray).first});
    }
  }
  for (const Update& update : updates) {
    Tensor target = update.source->tensor;
    if (update.stray) target = AsStrided(target, *update.stray, kAliasingViews);
    // The program's writes have been counted.
    const uint64_t version = target->storage->version;
    kCopyInto(target, update.value);
    target->storage->version = version;
  }
}

// The block's contents laid out as the program sees them: if possible, as the first of `tensors`.
Piece Mode::Materialize(Block& block, std::span<const Tensor> tensors) {
  Region frame = Unreversed(block.piece.frame);
  for (const Tensor& tensor : tensors) {
    const Region region = Region::Of(tensor.get());
    if (ReadOnlyFlag(tensor.get()) == 0 && IsForwards(region) &&
        Guard(region.numel() * region.itemsize() == tensor->storage->nbytes)) {
      frame = region;
      break;
    }
  }
  return {frame, WithStrides(ReadOwn(block, frame), frame)};
}

void Mode::SettleStorage(KrStorage* storage, std::span<const Tensor> tensors,
                         const Neighbours& keys) {
  const Value slot = GetAttachment(storage, self());
  Block& block = Unwrap<Block>(slot->as.object);
  const bool watched = IsWatched(block.piece.value.get(), keys);
  if (watched && tensors.empty()) return;
  if (watched && !ops_.alias && tensors.size() == 1) {
    // It shares memory with nothing, so it need not be a view.
    const Region region = Region::Of(tensors[0].get());
    Tensor value = Read(tensors[0].get());
    if (IsForwards(region)) value = WithStrides(std::move(value), region);
    value->storage->version = storage->version;
    return Become(tensors[0].get(), value, keys);
  }

  const Piece base = Materialize(block, tensors);
  // A mode above, or the embedding language, may have made aliases with no operator. Only the
  // storage reaches those. The caller has one reference.
  if (!watched && kr_use_count(AsObject(storage)) > tensors.size() + 1) {
    Check(api->storage_allocate(storage));
    Check(api->storage_copy(storage, 0, base.value->storage, 0, base.frame.span().size()));
    return SetAttachment(storage, self(), kr_none());
  }
  base.value->storage->version = storage->version;
  bool base_is_free = true;
  for (const Tensor& tensor : tensors) {
    if (!watched) {
      Become(tensor.get(), NewView(base.value.get(), tensor->layout), keys);
    } else if (base_is_free && ReadOnlyFlag(tensor.get()) == 0 &&
               Same(Region::Of(tensor.get()), base.frame)) {
      base_is_free = false;
      Become(tensor.get(), base.value, keys);
    } else {
      Become(tensor.get(), ViewLike(base, tensor.get()), keys);
    }
  }
}

void Mode::Finish() {
  finished_ = true;
  const Neighbours keys;
  const ExcludeScope below_only(keys.above);

  // The keys below have to find each source as they last saw it.
  std::vector<std::pair<Source*, Tensor>> final_layouts;
  for (Source& source : sources_) {
    KrTensor* tensor = source.tensor.get();
    if (source.has_its_layout()) continue;
    final_layouts.emplace_back(&source, NewView(tensor, tensor->layout));
    Check(api->tensor_set_view(tensor, tensor->storage, &source.as_found->layout,
                               ReadOnlyFlag(source.as_found.get())));
  }

  std::vector<std::pair<Source*, Tensor>> outside_views;
  absl::flat_hash_map<KrStorage*, std::vector<Tensor>> own_tensors;
  tensors_.Drain([&](Tensor tensor) {
    if (Source* source = StateOf(tensor.get()).source) {
      outside_views.emplace_back(source, std::move(tensor));
    } else {
      own_tensors[tensor->storage].push_back(std::move(tensor));
    }
  });
  own_storages_.Drain([&](const Storage& storage) {
    SettleStorage(storage.get(), own_tensors[storage.get()], keys);
  });

  WriteBack();
  for (const auto& [source, view] : outside_views) {
    SetAttachment(view.get(), self(), kr_none());
    if (!IsWatched(source->tensor.get(), keys)) continue;
    Become(view.get(), ViewLike(PieceOf(*source), view.get()), keys);
  }
  for (const auto& [source, last] : final_layouts) {
    kAsStridedInPlace(source->tensor, SizeList(ShapeOf(last.get())),
                      SizeList(StridesOf(last.get())), Size(last->layout.offset));
  }

  for (const Source& source : sources_) SetAttachment(source.tensor.get(), self(), kr_none());
  blocks_.clear();
  sources_.clear();
}

}  // namespace keyrail::functional
