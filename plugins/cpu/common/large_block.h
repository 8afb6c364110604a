// Memory that is mapped by itself, so that freeing it with munmap returns it to the system.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace keyrail::cpu {

inline constexpr uint64_t kHugePage = 2 << 20;

// Zeros that start on a huge page, or null. The end is not rounded up to one, which would waste a
// megabyte a block.
inline void* MapLargeBlock(uint64_t nbytes) {
  if (nbytes > PTRDIFF_MAX) return nullptr;
  const uint64_t length = nbytes + -nbytes % getpagesize();
  void* mapped =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const uint64_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  std::byte* block = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(block + length, kHugePage - before);
  madvise(block, length, MADV_HUGEPAGE);  // Only advice, so it may fail.
  return block;
}

}  // namespace keyrail::cpu
