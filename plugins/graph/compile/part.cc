#include "plugins/graph/compile/part.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "plugins/graph/compile/watched_part.h"
#include "plugins/graph/passes/calls.h"

namespace keyrail::graph {
namespace {

// From this size on, an interpreter's other threads may work meanwhile.
constexpr int64_t kLongPartElements = 1 << 15;

// Guards cover only the sources, and a kernel may have given a tensor that a mode has to see.
bool Fits(const KrTensor* tensor, const Part::Port& port) {
  const uint64_t keys = tensor->keys | tensor->storage->keys;
  KrLayout layout = tensor->layout;
  layout.offset = port.layout.offset;
  return tensor->device == port.device && HasData(tensor) && SameLayout(layout, port.layout) &&
         (keys == 0 || (keys & ~api->keys_exclude(0, 0)) == 0);
}

// Whether nobody else can see its storage, and that is just what a new result would get.
bool IsSpare(const KrTensor* tensor) {
  const KrStorage* storage = tensor->storage;
  return kr_use_count(&tensor->object) == 1 && kr_use_count(&storage->object) == 1 &&
         (storage->flags & KR_STORAGE_IMPORTED) == 0 && storage->keys == 0 &&
         (tensor->flags & KR_TENSOR_READ_ONLY) == 0 && tensor->layout.offset == 0 &&
         storage->nbytes == tensor->numel * tensor->itemsize;
}

Tensor NewResultFor(const Part::Port& port) {
  if (!port.is_kept()) return NewTensor(port.device, port.layout);
  Storage storage;
  Check(api->storage_new(port.device, port.kept_bytes, 0, storage.Out()));
  Tensor tensor;
  Check(api->tensor_view(storage.get(), &port.layout, 0, tensor.Out()));
  return tensor;
}

// Copying no bytes tells the host that the current stream is about to use the storage.
void NoteUses(std::span<const Part::Port> ports, std::span<const Tensor> slots) {
  for (const Part::Port& port : ports) {
    KrStorage* storage = slots[port.id]->storage;
    Check(api->storage_copy(storage, 0, storage, 0, 0));
  }
}

}  // namespace

bool Part::Run(std::span<Tensor> slots, Homes& homes, const Surroundings& surroundings) const {
  for (const Port& input : inputs) {
    if (!Fits(slots[input.id].get(), input)) return false;
  }
  absl::Cleanup drop_results = [&] {
    for (const Port& result : results) slots[result.id] = nullptr;
  };
  for (const Port& result : results) {
    if (homes.Has(result.id)) {
      slots[result.id] = homes.Place(result.id, device, result.layout, slots);
      continue;
    }
    const KrTensor* donor = result.donor != kNobody ? slots[result.donor].get() : nullptr;
    slots[result.id] =
        donor != nullptr && IsSpare(donor) ? NewView(donor, result.layout) : NewResultFor(result);
  }
  Ref<KrStream> stream;
  if (is_asynchronous) {
    Check(api->stream_current(device, stream.Out()));
    NoteUses(inputs, slots);
    NoteUses(results, slots);
  }
  if (elements >= kLongPartElements) api->yield();

  static_assert(sizeof(Tensor) == sizeof(void*));
  const KrPartCall call = {device, data, stream ? stream->handle : nullptr,
                           reinterpret_cast<KrTensor* const*>(slots.data())};
  KrError* failure =
      api->is_watched() != 0 ? RunWatched(*this, call, stream.get(), surroundings) : run(&call);
  if (failure != nullptr && failure->code == KR_ERROR_DECLINED) {
    api->error_free(failure);
    return false;
  }
  // A part that fails may have written to a home, too.
  for (const Port& result : results) {
    if (!homes.Has(result.id)) continue;
    __atomic_fetch_add(&slots[result.id]->storage->version, 1, __ATOMIC_RELAXED);
  }
  Check(failure);
  std::move(drop_results).Cancel();
  return true;
}

}  // namespace keyrail::graph
