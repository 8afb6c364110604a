// Nested loops that step through N strided operands together.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "keyrail/keyrail.h"

namespace keyrail::strided {

// One loop. Strides are in whatever unit the caller wants its offsets.
template <int N>
struct Axis {
  int64_t size;
  std::array<int64_t, N> strides;
};

// Loops from the outermost to the innermost. With none, it has one position.
template <int N>
class Nest {
 public:
  using Offsets = std::array<int64_t, N>;

  Nest() {}  // NOLINT(modernize-use-equals-default): `Nest{}` must not zero the array.
  Nest(const Nest&) = delete;
  Nest& operator=(const Nest&) = delete;

  int rank() const { return rank_; }
  const Axis<N>& operator[](int index) const { return axes_[index]; }
  int64_t count() const {
    int64_t product = 1;
    for (int i = 0; i < rank_; ++i) product *= axes_[i].size;
    return product;
  }

  // Adds an innermost loop, unless it would run just once.
  void Push(const Axis<N>& axis) {
    if (axis.size != 1) axes_[rank_++] = axis;
  }

  Axis<N> Take(int index) {
    const Axis<N> axis = axes_[index];
    for (int i = index + 1; i < rank_; ++i) axes_[i - 1] = axes_[i];
    --rank_;
    return axis;
  }

  // With no loop left, gives one that runs once.
  Axis<N> TakeInnermost() { return rank_ > 0 ? axes_[--rank_] : Axis<N>{1, {}}; }

  // Reorders the loops so that `operand` takes its shortest steps innermost. Ties keep their order.
  void SortBy(int operand) {
    const auto step = [&](int i) { return std::abs(axes_[i].strides[operand]); };
    for (int i = 1; i < rank_; ++i) {
      for (int j = i; j > 0 && step(j - 1) < step(j); --j) std::swap(axes_[j - 1], axes_[j]);
    }
  }

  // Merges neighbours that every operand steps through as one loop. The order of visits stays.
  void Coalesce() {
    int last = 0;
    for (int i = 1; i < rank_; ++i) {
      const Axis<N> inner = axes_[i];
      bool joins = true;
      for (int k = 0; k < N; ++k) joins &= axes_[last].strides[k] == inner.strides[k] * inner.size;
      if (joins) {
        axes_[last] = {axes_[last].size * inner.size, inner.strides};
      } else {
        axes_[++last] = inner;
      }
    }
    rank_ = std::min(rank_, last + 1);
  }

  // Each operand's offset at a position from 0 to count() - 1.
  Offsets OffsetsAt(int64_t position) const {
    Offsets offsets{};
    for (int i = rank_ - 1; position != 0; --i) {
      const int64_t index = i > 0 ? position % axes_[i].size : position;
      position = i > 0 ? position / axes_[i].size : 0;
      for (int k = 0; k < N; ++k) offsets[k] += index * axes_[i].strides[k];
    }
    return offsets;
  }

 private:
  int rank_ = 0;
  Axis<N> axes_[KR_MAX_RANK];
};

// A tensor's stride in bytes along `axis` of a shape of `rank` axes to which it broadcasts.
inline int64_t BroadcastStride(const KrTensor* tensor, int axis, int rank) {
  const int own = axis - (rank - tensor->dl.ndim);
  if (own < 0 || tensor->dl.shape[own] == 1 || tensor->numel == 0) return 0;
  return tensor->dl.strides[own] * tensor->itemsize;
}

inline int64_t ByteStride(const KrTensor* tensor, int axis) {
  return BroadcastStride(tensor, axis, tensor->dl.ndim);
}

constexpr int64_t CeilDiv(int64_t count, int64_t step) { return (count + step - 1) / step; }

}  // namespace keyrail::strided
