// Tells the writes that other threads make to a storage from those that the mode has counted.
#pragma once

#include <mutex>

#include "keyrail/sdk/call.h"
#include "libs/contracts/proxy.h"
#include "libs/hash_table/hash_table.h"

namespace keyrail::functional {

// A trace sees neither the writes nor the storages of the tensors that the program gets.
inline void NoteExposed(KrTensor* tensor) {
  if (KrObject* trace = keys::kProxy.top()) contracts::kNoteExposed(trace, tensor);
}

// Instances that are nested share one.
class Versions {
 public:
  // Sets the storage's version on the mode's behalf.
  void Set(KrStorage* storage, uint64_t version) {
    const uint64_t earlier = __atomic_exchange_n(&storage->version, version, __ATOMIC_RELAXED);
    if (version == earlier) return;
    if (KrObject* trace = keys::kProxy.top()) {
      contracts::kNoteVersion(trace, AsObject(storage), static_cast<int64_t>(version - earlier));
    }
    if ((storage->flags & KR_STORAGE_NO_DATA) != 0) return;
    const std::lock_guard lock(mutex_);
    own_[storage] += version - earlier;
  }

  // A number that changes with each write to the storage from outside the mode.
  uint64_t OfOthers(const KrStorage* storage) {
    if ((storage->flags & KR_STORAGE_NO_DATA) != 0) return 0;
    const std::lock_guard lock(mutex_);
    const auto found = own_.find(storage);
    return Of(storage) - (found != own_.end() ? found->second : 0);
  }

  static uint64_t Of(const KrStorage* storage) {
    return __atomic_load_n(&storage->version, __ATOMIC_RELAXED);
  }

 private:
  std::mutex mutex_;
  HashMap<const KrStorage*, uint64_t> own_;
};

}  // namespace keyrail::functional
