#include "plugins/estimate/memory.h"

#include <algorithm>

namespace keyrail::estimate {

// One storage's share. Only the storage holds it, so the two die together.
struct Memory::Entry {
  static constexpr char kTypeName[] = "estimated allocation";

  // It starts with `bytes` that are counted elsewhere.
  Entry(std::shared_ptr<Ledger> ledger, Use use, double bytes = 0)
      : ledger(std::move(ledger)), use(use), bytes(bytes) {}
  Entry(const Entry&) = delete;
  ~Entry() {
    const std::lock_guard lock(ledger->mutex);
    if (use == Use::kMade) ledger->totals.live -= bytes;
  }

  void GrowTo(double size) {
    const std::lock_guard lock(ledger->mutex);
    MemoryTotals& totals = ledger->totals;
    if (size <= bytes || use == Use::kUncounted || use == Use::kPlanned) return;
    if (use == Use::kMade || use == Use::kCopy || bytes > 0) {
      // A storage that grows has its old block and its new one for a moment.
      totals.peak = std::max(totals.peak, totals.live + size);
      totals.live += size - bytes;
    } else {
      (use == Use::kArgument ? totals.arguments : totals.captured) += size;
    }
    bytes = size;
  }

  std::shared_ptr<Ledger> ledger;
  Use use;
  double bytes;
  Storage on_device;  // Stands in for a storage that is elsewhere.
};

void Memory::Meet(const KrTensor* tensor, Use use) {
  Value entry = GetAttachment(tensor->storage, owner_);
  if (entry->tag == KR_NONE) {
    entry = MakeObject<Entry>(ledger_, use);
    SetAttachment(tensor->storage, owner_, *entry);
  }
  Unwrap<Entry>(entry->as.object)
      .GrowTo(static_cast<double>(Size(tensor->storage->nbytes).Specialize()));
}

void Memory::TakeOverFromPlan(const KrTensor* tensor) {
  const Value attached = GetAttachment(tensor->storage, owner_);
  if (attached->tag == KR_NONE) return;
  Entry& entry = Unwrap<Entry>(attached->as.object);
  if (entry.use != Use::kPlanned) return;
  entry.use = Use::kMade;
  Meet(tensor, Use::kMade);
}

void Memory::Hold(double change) {
  const std::lock_guard lock(ledger_->mutex);
  MemoryTotals& totals = ledger_->totals;
  totals.live += change;
  totals.peak = std::max(totals.peak, totals.live);
}

Tensor Memory::OnDevice(KrTensor* fake) {
  if (fake->device == device_) return Tensor::Share(fake);
  const Value attached = GetAttachment(fake->storage, owner_);
  Entry& entry = Unwrap<Entry>(attached->as.object);
  std::unique_lock lock(ledger_->mutex);
  Storage storage = entry.on_device;
  lock.unlock();
  if (!storage || storage->nbytes != fake->storage->nbytes) {
    const Tensor bytes = EmptyFake(device_, KR_DTYPE_UINT8, SizeVector{fake->storage->nbytes});
    // The original is counted already, so only growth is left.
    const Use use = entry.use == Use::kUncounted ? Use::kUncounted : Use::kCopy;
    const Value share = MakeObject<Entry>(
        ledger_, use, static_cast<double>(Size(fake->storage->nbytes).Specialize()));
    SetAttachment(bytes->storage, owner_, *share);
    storage = Storage::Share(bytes->storage);
    Storage replaced = storage;
    lock.lock();
    std::swap(entry.on_device, replaced);
    lock.unlock();
  }
  Tensor moved;
  Check(api->tensor_view(storage.get(), &fake->layout, fake->flags & KR_TENSOR_READ_ONLY,
                         moved.Out()));
  moved->keys = fake->keys;
  return moved;
}

MemoryTotals Memory::totals() const {
  const std::lock_guard lock(ledger_->mutex);
  return ledger_->totals;
}

Tensor EmptyFake(const KrDevice* device, KrDType dtype, Sizes shape) {
  return "empty"_op(SizeList(shape), kr_dtype(dtype), device);
}

}  // namespace keyrail::estimate
