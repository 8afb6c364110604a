#include "core/tensor/attachments.h"

#include <memory>
#include <mutex>

#include "absl/container/inlined_vector.h"
#include "core/base/spin_lock.h"
#include "core/base/value.h"
#include "core/tensor/storage.h"
#include "core/tensor/tensor.h"

namespace keyrail::core {
namespace {

struct Slot {
  WeakRef<KrObject> owner;
  Value value;
};

using SlotList = absl::InlinedVector<Slot, 2>;

}  // namespace

struct Attachments::Slots {
  SpinLock lock;
  SlotList list;
};

void Attachments::Delete(Slots* slots) { delete slots; }

Attachments& Attachments::Of(KrObject* tensor_or_storage) {
  const KrObjectType* type = tensor_or_storage->type;
  if (type == &kTensorType) return Impl(reinterpret_cast<KrTensor*>(tensor_or_storage)).attachments;
  if (type != &kStorageType) Fail(KR_ERROR_TYPE, "a ", type->name, " has no attachments");
  return Impl(reinterpret_cast<KrStorage*>(tensor_or_storage)).attachments;
}

void Attachments::Set(KrObject* owner, const KrValue& value) {
  Slots* slots = slots_.load(std::memory_order_acquire);
  if (slots == nullptr) {
    if (value.tag == KR_NONE) return;
    auto fresh = std::make_unique<Slots>();
    if (slots_.compare_exchange_strong(slots, fresh.get())) slots = fresh.release();
  }
  // Declared before the lock, so that destructors run after it is dropped.
  Value copy = Value::Copy(value);
  SlotList dropped;
  const std::lock_guard lock(slots->lock);
  SlotList& list = slots->list;
  for (size_t i = list.size(); i-- > 0;) {
    if (list[i].owner.address() == owner || list[i].owner.expired()) {
      dropped.push_back(std::move(list[i]));
      list.erase(list.begin() + i);
    }
  }
  if (value.tag != KR_NONE) list.push_back({WeakRef(owner), std::move(copy)});
}

KrValue Attachments::Get(const KrObject* owner) const {
  Slots* slots = slots_.load(std::memory_order_acquire);
  if (slots == nullptr) return kr_none();
  const std::lock_guard lock(slots->lock);
  for (const Slot& slot : slots->list) {
    if (slot.owner.address() == owner) return CopyValue(*slot.value);
  }
  return kr_none();
}

void Attachments::Visit(KrVisitor visitor, void* context) const {
  Slots* slots = slots_.load(std::memory_order_acquire);
  if (slots == nullptr) return;
  const std::lock_guard lock(slots->lock);
  for (const Slot& slot : slots->list) VisitValue(*slot.value, visitor, context);
}

}  // namespace keyrail::core
