#pragma once

#include <cstring>
#include <new>
#include <vector>

#include "plugins/cpu/common/large_block.h"
#include "plugins/cpu/common/scratch.h"

namespace keyrail::cpu {

// Large arrays come from the system in huge pages, which are zeros already.
template <typename T>
struct ZerosAllocator {
  using value_type = T;

  static bool IsMapped(size_t count) { return count * sizeof(T) >= kHugePage; }
  static size_t MappedBytes(size_t count) {
    return count * sizeof(T) + -(count * sizeof(T)) % kHugePage;
  }
  // The heap is slow to align, which a small array would not repay.
  static std::align_val_t AlignmentOf(size_t count) {
    return std::align_val_t{count < 2048 ? alignof(std::max_align_t) : kCacheLine};
  }

  T* allocate(size_t count) {
    const size_t nbytes = count * sizeof(T);
    void* array = IsMapped(count)
                      ? MapLargeBlock(MappedBytes(count))
                      : std::memset(operator new(nbytes, AlignmentOf(count)), 0, nbytes);
    if (array == nullptr) throw std::bad_alloc();
    return static_cast<T*>(array);
  }
  void deallocate(T* array, size_t count) {
    if (IsMapped(count)) {
      munmap(array, MappedBytes(count));
    } else {
      operator delete(array, AlignmentOf(count));
    }
  }
  void construct(T*) {}
  bool operator==(const ZerosAllocator&) const = default;
};

// An array that starts as zeros. It should not be resized.
template <typename T>
using Zeros = std::vector<T, ZerosAllocator<T>>;

}  // namespace keyrail::cpu
