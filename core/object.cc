#include "core/object.h"

#include <cstdlib>

#include "core/immortal.h"
#include "core/sized_struct.h"
#include "core/storage.h"
#include "core/tensor.h"
#include "core/thread_state.h"

namespace keyrail::core {
namespace {

constexpr int kMaxDestroyDepth = 64;

// With one strong reference and no weak one, no other thread can reach the object. Both counts
// have to be read at once, which ThreadSanitizer does not model.
bool IsSoleOwner([[maybe_unused]] const KrObject* object) {
#ifdef __SANITIZE_THREAD__
  return false;
#else
  using Counts [[gnu::may_alias]] = uint64_t;
  return __atomic_load_n(reinterpret_cast<const Counts*>(object), __ATOMIC_ACQUIRE) == 0x100000001;
#endif
}

inline void DropWeak(ThreadState& thread, KrObject* object) {
  if (__atomic_load_n(&object->weak, __ATOMIC_ACQUIRE) != 1 &&
      __atomic_sub_fetch(&object->weak, 1, __ATOMIC_ACQ_REL) != 0) {
    return;
  }
  if (object->type == &kTensorType) {
    thread.tensors.Give(object);
  } else if (object->type == &kStorageType) {
    thread.storages.Give(object);
  } else {
    std::free(object);
  }
}

inline void DestroyNow(ThreadState& thread, KrObject* object) {
  if (object->type->destroy != nullptr) object->type->destroy(object);
  DropWeak(thread, object);
}

[[gnu::noinline]] bool Defer(ThreadState& thread, KrObject* object) {
  try {
    thread.deferred_destroys.push_back(object);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Deep in a chain of destructors, leaves the object to the outermost one.
[[gnu::noinline]] void Destroy(KrObject* object) {
  ThreadState& thread = ThisThread();
  if (thread.destroy_depth >= kMaxDestroyDepth && Defer(thread, object)) [[unlikely]] {
    return;
  }
  ++thread.destroy_depth;
  DestroyNow(thread, object);
  while (!thread.deferred_destroys.empty() && thread.destroy_depth == 1) [[unlikely]] {
    KrObject* next = thread.deferred_destroys.back();
    thread.deferred_destroys.pop_back();
    DestroyNow(thread, next);
  }
  --thread.destroy_depth;
}

// Drops a strong reference, and says whether it was the last.
inline bool DropStrong(KrObject* object) {
  if (!IsSoleOwner(object)) return __atomic_sub_fetch(&object->strong, 1, __ATOMIC_ACQ_REL) == 0;
  __atomic_store_n(&object->strong, 0, __ATOMIC_RELAXED);
  return true;
}

}  // namespace

const KrObjectType* NewObjectType(const KrObjectType* def) {
  KrObjectType type = CopySized(def, "KrObjectType");
  type.name = ImmortalString(type.name != nullptr ? type.name : "object");
  return NewImmortal<KrObjectType>(type);
}

KrObject* NewObject(const KrObjectType* type, uint64_t payload_bytes) {
  if (payload_bytes > PTRDIFF_MAX / 2) throw std::bad_alloc();
  auto* object = static_cast<KrObject*>(std::calloc(1, sizeof(KrObject) + payload_bytes));
  if (object == nullptr) throw std::bad_alloc();
  *object = ObjectHead(type);
  return object;
}

void Release(KrObject* object) {
  if (object == nullptr || !DropStrong(object)) return;
  // Most deaths are of a plain tensor and its storage, which can start no chain of destructors.
  ThreadState* thread = current_thread;
  if (thread == nullptr || object->type != &kTensorType ||
      !Impl(reinterpret_cast<KrTensor*>(object)).HoldsOnlyItsStorage()) {
    Destroy(object);
    return;
  }
  KrStorage* storage = reinterpret_cast<KrTensor*>(object)->storage;
  DropWeak(*thread, object);
  if (storage == nullptr || !DropStrong(&storage->object)) return;
  if (Impl(storage).attachments.ever_set() || Impl(storage).owner.release != nullptr) {
    Destroy(&storage->object);
  } else {
    DestroyNow(*thread, &storage->object);
  }
}

void WeakRetain(KrObject* object) { __atomic_fetch_add(&object->weak, 1, __ATOMIC_RELAXED); }

void WeakRelease(KrObject* object) { DropWeak(ThisThread(), object); }

int32_t WeakLock(KrObject* object) {
  uint32_t count = __atomic_load_n(&object->strong, __ATOMIC_RELAXED);
  while (count != 0 && !__atomic_compare_exchange_n(&object->strong, &count, count + 1, true,
                                                    __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
  }
  return count != 0 ? 1 : 0;
}

}  // namespace keyrail::core
