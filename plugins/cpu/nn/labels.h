#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {

// An integer tensor's elements in row-major order.
class Labels {
 public:
  explicit Labels(KrTensor* given)
      : dense_(RowMajor(given, KR_DTYPE_INT64)), signed_(DTypeOf(given) != KR_DTYPE_UINT64) {}

  int64_t size() const { return dense_->numel; }
  int64_t operator[](int64_t i) const { return data()[i]; }
  const int64_t* data() const { return DataOf<int64_t>(dense_.get()); }

  // Whether those from `begin` to `end` are from 0 to `limit - 1`.
  bool AreBelow(int64_t limit, int64_t begin, int64_t end) const {
    uint64_t largest = 0;
#pragma GCC unroll 4
    for (const uint64_t label : std::span(data() + begin, end - begin)) {
      largest = std::max(largest, label);
    }
    return begin == end || largest < static_cast<uint64_t>(limit);
  }

  // Fails unless each is from 0 to `limit - 1`, or is `spared`.
  void CheckBelow(int64_t limit, const char* name, std::optional<int64_t> spared = {}) const {
    for (int64_t i = 0; i < size(); ++i) {
      const int64_t label = (*this)[i];
      if ((label >= 0 && label < limit) || (label == spared && (signed_ || label >= 0))) continue;
      Fail(KR_ERROR_INDEX, name, " ",
           signed_ ? Concat(label) : Concat(static_cast<uint64_t>(label)),
           " is outside the range [0, ", limit, ")");
    }
  }

 private:
  Tensor dense_;
  bool signed_;
};

}  // namespace keyrail::cpu
