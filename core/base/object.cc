#include "core/base/object.h"

#include <cstdlib>

#include "absl/container/inlined_vector.h"
#include "core/base/immortal.h"
#include "core/base/sized_struct.h"
#include "core/dispatch/thread_state.h"
#include "core/tensor/storage.h"
#include "core/tensor/tensor.h"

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

// `thread` is null if this one has no state.
inline void DropWeak(ThreadState* thread, KrObject* object) {
  if (__atomic_load_n(&object->weak, __ATOMIC_ACQUIRE) != 1 &&
      __atomic_sub_fetch(&object->weak, 1, __ATOMIC_ACQ_REL) != 0) {
    return;
  }
  if (thread != nullptr && object->type == &kTensorType) {
    thread->tensors.Give(object);
  } else if (thread != nullptr && object->type == &kStorageType) {
    thread->storages.Give(object);
  } else {
    std::free(object);
  }
}

inline void DestroyNow(KrObject* object) {
  if (object->type->destroy != nullptr) object->type->destroy(object);
  DropWeak(current_thread, object);
}

// A chain of destructors. It lives on the outermost one's stack, so it seldom needs memory.
class Chain {
 public:
  Chain() { running = this; }
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain() { running = nullptr; }

  void Start(KrObject* object) {
    DestroyNow(object);
    while (!deferred_.empty()) [[unlikely]] {
      KrObject* next = deferred_.back();
      deferred_.pop_back();
      DestroyNow(next);
    }
  }

  // Deep in the chain, leaves the object to the outermost destructor.
  void Continue(KrObject* object) {
    if (depth_ >= kMaxDestroyDepth && Defer(object)) [[unlikely]] {
      return;
    }
    ++depth_;
    DestroyNow(object);
    --depth_;
  }

  static inline constinit thread_local Chain* running __attribute__((tls_model("initial-exec"))) =
      nullptr;

 private:
  [[gnu::noinline]] bool Defer(KrObject* object) {
    try {
      deferred_.push_back(object);
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  int depth_ = 1;
  absl::InlinedVector<KrObject*, 32> deferred_;
};

[[gnu::noinline]] void Destroy(KrObject* object) {
  Chain::running != nullptr ? Chain::running->Continue(object) : Chain().Start(object);
}

// Drops a strong reference, and says whether it was the last.
inline bool DropStrong(KrObject* object) {
  if (!IsSoleOwner(object)) return __atomic_sub_fetch(&object->strong, 1, __ATOMIC_ACQ_REL) == 0;
  __atomic_store_n(&object->strong, 0, __ATOMIC_RELAXED);
  return true;
}

}  // namespace

const KrObjectType* NewObjectType(const KrObjectType* def) {
  struct NamedType : KrObjectType {
    explicit NamedType(const KrObjectType& def)
        : KrObjectType(def), own_name(def.name != nullptr ? def.name : "object") {
      name = own_name.c_str();
    }
    const std::string own_name;
  };
  return NewImmortal<NamedType>(CopySized(def, "KrObjectType"));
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
  DropWeak(thread, object);
  if (storage == nullptr || !DropStrong(&storage->object)) return;
  if (Impl(storage).attachments.ever_set() || Impl(storage).owner.release != nullptr) {
    Destroy(&storage->object);
  } else {
    DestroyNow(&storage->object);
  }
}

void WeakRetain(KrObject* object) { __atomic_fetch_add(&object->weak, 1, __ATOMIC_RELAXED); }

void WeakRelease(KrObject* object) { DropWeak(current_thread, object); }

int32_t WeakLock(KrObject* object) {
  uint32_t count = __atomic_load_n(&object->strong, __ATOMIC_RELAXED);
  while (count != 0 && !__atomic_compare_exchange_n(&object->strong, &count, count + 1, true,
                                                    __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
  }
  return count != 0 ? 1 : 0;
}

}  // namespace keyrail::core
