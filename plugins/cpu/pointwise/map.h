// Runs a pointwise loop over tensors of any layouts and dtypes.
#pragma once

#include <array>
#include <cstring>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

// A tensor or a number, and the dtype in which a loop wants it.
class Operand {
 public:
  Operand(const KrTensor* tensor, KrDType wanted)
      : tensor_(tensor), dtype_(DTypeOf(tensor)), wanted_(wanted) {}

  // A number is rounded to `dtype` first, as if it were a tensor of that dtype.
  [[gnu::always_inline]] Operand(const KrValue& value, KrDType dtype, KrDType wanted)
      : tensor_(TensorOf(value)),
        dtype_(tensor_ != nullptr ? DTypeOf(tensor_) : dtype),
        wanted_(wanted) {
    if (tensor_ == nullptr) StoreNumber(value);
  }

  const KrTensor* tensor() const { return tensor_; }  // Null for a number.
  KrDType dtype() const { return dtype_; }
  KrDType wanted() const { return wanted_; }
  std::byte* data() const { return tensor_ != nullptr ? DataOf<std::byte>(tensor_) : number_; }
  int64_t count() const { return tensor_ != nullptr ? tensor_->numel : 1; }

  // Whether a loop can take it whole, as a run of `length` elements.
  bool IsRun(int64_t length) const {
    return dtype_ == wanted_ &&
           (count() == 1 || (count() == length && (tensor_->flags & KR_TENSOR_CONTIGUOUS) != 0));
  }

 private:
  void StoreNumber(const KrValue& value);

  const KrTensor* tensor_;
  KrDType dtype_;
  KrDType wanted_;
  alignas(16) mutable std::byte number_[16];
};

// The result, then the inputs, which broadcast to it.
template <int N>
using Operands = std::array<Operand, N>;

template <int N>
void MapInTiles(MapLoop loop, int cost, const Operands<N>& operands);

// `cost` is the work for one element.
template <int N>
[[gnu::always_inline]] inline void RunMap(MapLoop loop, int cost, const Operands<N>& operands) {
  const int64_t count = operands[0].count();
  bool whole =
      count < 2 * kWorkPerThread && count * cost < 2 * kWorkPerThread && operands[0].IsRun(count);
  const void* in[N - 1];
  uint32_t repeated = 0;
#pragma GCC unroll 4
  for (int k = 1; k < N; ++k) {
    whole = whole && operands[k].IsRun(count);
    in[k - 1] = operands[k].data();
    repeated |= (operands[k].count() == 1 ? 1U : 0U) << (k - 1);
  }
  if (whole) return loop(operands[0].data(), in, repeated, count);
  MapInTiles<N>(loop, cost, operands);
}

// `from` is a tensor or a number. It broadcasts to `to`, and does not overlap it.
void CopyTensor(const KrTensor* to, const KrValue& from);

// `tensor` itself if it is row-major and has that dtype, or else a copy that is.
Tensor RowMajor(KrTensor* tensor, KrDType dtype);

}  // namespace keyrail::cpu
