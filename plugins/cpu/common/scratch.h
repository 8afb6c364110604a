#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace keyrail::cpu {

inline constexpr int64_t kCacheLine = 64;

// Uninitialised working memory, aligned to a cache line. Only small amounts use the stack, since a
// caller's thread may have little.
class Scratch {
 public:
  Scratch() {}  // NOLINT(modernize-use-equals-default): `Scratch{}` must not zero the array.
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Ends the life of whatever it gave before.
  std::byte* Get(int64_t nbytes) {
    if (nbytes > capacity_) {
      heap_ = std::make_unique_for_overwrite<std::byte[]>(nbytes + kCacheLine);
      start_ = heap_.get();
      capacity_ = nbytes;
    }
    return start_ + (-reinterpret_cast<uintptr_t>(start_) % kCacheLine);
  }

 private:
  static constexpr int64_t kInline = 512;

  std::byte inline_[kInline + kCacheLine];
  std::unique_ptr<std::byte[]> heap_;
  std::byte* start_ = inline_;
  int64_t capacity_ = kInline;
};

}  // namespace keyrail::cpu
