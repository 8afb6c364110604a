// The ways in which a layer's head is computed. Each is immutable, so threads can share it.
#pragma once

#include <memory>

#include "plugins/cpu/network/tail.h"

namespace keyrail::cpu::network {

class Algorithm {
 public:
  virtual ~Algorithm() = default;
  // `tensors` is KrPartCall.tensors.
  virtual void Run(KrTensor* const* tensors, const BoundTail& tail) const = 0;
};

// A product, or a convolution as one product whose rows are the windows, read where they lie.
std::unique_ptr<Algorithm> Directly(const Layouts& layouts, const Layer& layer);
std::unique_ptr<Algorithm> ByWinograd(const Layouts& layouts, const Layer& layer);
// Depthwise convolution, and pooling.
std::unique_ptr<Algorithm> ChannelByChannel(const Layouts& layouts, const Layer& layer);
std::unique_ptr<Algorithm> WithNoHead();

// Cuts `cols`, which are at least kFewestCols, into nearly equal strips that are too.
class Strips {
 public:
  // Their number is a multiple of `multiple`, if that leaves them wide enough.
  explicit Strips(int64_t cols, int64_t multiple = 1)
      : cols_(cols), units_(CeilDiv(cols, kFewestCols)), count_(CeilDiv(cols, kStrip)) {
    const int64_t rounded = CeilDiv(count_, multiple) * multiple;
    if (units_ >= 2 * rounded) count_ = rounded;
  }

  int64_t count() const { return count_; }
  Span operator[](int64_t index) const { return {Start(index), Start(index + 1)}; }

 private:
  int64_t Start(int64_t index) const {
    return std::min(index * units_ / count_ * kFewestCols, cols_);
  }

  int64_t cols_;
  int64_t units_;
  int64_t count_;
};

}  // namespace keyrail::cpu::network
