// `reshape` and `contiguous` copy a tensor for most sizes, and share its memory for a few, such as
// a length of 1. The elements are the same either way. So a graph may copy for all sizes, and needs
// a guard only if the function, or its caller, could tell that the two do not share memory.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "keyrail/sdk/tensor.h"
#include "libs/hash_table/hash_table.h"

namespace keyrail::proxy {

// It knows tensors by their storages, which views share in every mode. Any thread may use it.
class OptionalCopies {
 public:
  // `is_needed` is true for the example. Where it is false, eager makes no copy.
  void Add(const KrTensor* original, const KrTensor* copy, Condition is_needed);
  bool Involves(const KrStorage* storage);
  // Guards the copies that were made from this storage or into it.
  void Expose(const KrStorage* storage);
  // Guards the copies without which two of these storages, which the caller sees, would be one.
  void KeepApart(std::span<const KrStorage* const> visible);

 private:
  struct Copy {
    WeakRef<KrStorage> from;  // These keep the addresses from being reused.
    WeakRef<KrStorage> to;
    Value is_needed;  // None once it is guarded.
  };

  static void Settle(Copy& copy);

  std::mutex mutex_;
  std::vector<Copy> copies_;
  // The indices of the copies that involve a storage.
  HashMap<const KrStorage*, std::vector<size_t>> by_storage_;
};

}  // namespace keyrail::proxy
