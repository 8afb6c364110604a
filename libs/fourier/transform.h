// What the plans of Fourier transforms share. A plan is immutable, so threads can share it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
#include <vector>

namespace keyrail::fourier {

// Term k of a forward transform is the sum of x[j] * exp(-2 pi i j k / length). An inverse one has
// a positive exponent, and is not divided by the length.
struct Transform {
  int64_t length;
  bool inverse;
  // The signal is real, and its spectrum is cut to the first length / 2 + 1 terms.
  bool real;

  int64_t terms() const { return real ? length / 2 + 1 : length; }
  int64_t inputs() const { return inverse ? terms() : length; }
  int64_t outputs() const { return inverse ? length : terms(); }
  bool operator==(const Transform&) const = default;
};

// A plan hands its work out in tasks, which may run at once and in any order. `share(count, task)`
// calls `task(i, work)` for each i below `count`, with aligned memory that no other task is using.
template <typename T>
using Task = std::function<void(int64_t i, T* work)>;
template <typename T>
using Share = std::function<void(int64_t count, const Task<T>& task)>;

inline constexpr size_t kAlignment = 64;

template <typename T>
struct AlignedAllocator {
  using value_type = T;
  T* allocate(size_t count) {
    return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{kAlignment}));
  }
  void deallocate(T* array, size_t) { operator delete(array, std::align_val_t{kAlignment}); }
  bool operator==(const AlignedAllocator&) const = default;
};

template <typename T>
using AlignedVector = std::vector<T, AlignedAllocator<T>>;

inline int64_t RoundUp(int64_t number, int64_t step) { return (number + step - 1) / step * step; }

}  // namespace keyrail::fourier
