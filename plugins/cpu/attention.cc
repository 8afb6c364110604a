// The kernel of scaled_dot_product_attention. It holds the scores of only a few queries at a time.
#include <cmath>
#include <cstring>
#include <limits>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/libraries.h"
#include "plugins/cpu/multiply.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kQueriesAtOnce = 64;

// One position of the batch axes.
struct Head {
  Matrix out;
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix mask;  // No data if there is none.
};

class Attender {
 public:
  Attender(KrDType dtype, double scale, bool causal)
      : dtype_(dtype), scale_(scale), causal_(causal) {}

  // For the queries from `first` on.
  void Run(const Head& head, int64_t first) {
    const Matrix out = head.out.Rows(first, kQueriesAtOnce);
    const int64_t keys = causal_ ? std::min(head.key.rows, first + out.rows) : head.key.rows;
    if (keys == 0) return FillWithZeros(out);
    const Matrix scores = NewMatrix(dtype_, out.rows, keys, scores_);
    multiplier_.Run(
        {scores, head.query.Rows(first, out.rows), head.key.Rows(0, keys).Transposed()});
    const auto weigh = ActiveLoops().layer[dtype_].attention_weights;
    for (int64_t row = 0; row < out.rows; ++row) {
      const int64_t seen = causal_ ? std::min(keys, first + row + 1) : keys;
      const void* bias = Mask(scores.At(row), head.mask.Block(first + row, 0, 1, seen));
      weigh(scores.At(row), bias, scale_, seen);
      if (seen < keys) std::memset(scores.At(row, seen), 0, (keys - seen) * scores.col_stride);
    }
    multiplier_.Run({out, scores, head.value.Rows(0, keys)});
  }

 private:
  // Gives what is still to be added to a row of scaled scores, or null. A bool mask replaces the
  // scores that it hides, since one that is NaN or infinite would survive an addition.
  const void* Mask(void* scores, const Matrix& mask) {
    if (mask.data == nullptr) return nullptr;
    if (mask.dtype != KR_DTYPE_BOOL) return StageInput(mask, dtype_, bias_).data;
    double open = 0;  // Large enough for either dtype.
    double shut = 0;
    StoreElement(kr_float(-INFINITY), dtype_, &shut);
    const void* seen = StageInput(mask, KR_DTYPE_BOOL, mask_).data;
    const MapLoop where = ActiveLoops().map(Map::kWhere, dtype_);
    const bool keeps_minus_infinity = scale_ >= std::numeric_limits<float>::min();
    const void* in[] = {seen, scores, keeps_minus_infinity ? &shut : &open};
    where(scores, in, 0b100, mask.cols);
    if (keeps_minus_infinity) return nullptr;
    const void* ends[] = {seen, &open, &shut};
    void* bias = NewMatrix(dtype_, 1, mask.cols, bias_).data;
    where(bias, ends, 0b110, mask.cols);
    return bias;
  }

  KrDType dtype_;
  double scale_;
  bool causal_;
  Multiplier multiplier_;
  Scratch scores_;
  Scratch mask_;
  Scratch bias_;
};

void Attend(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* mask = TensorOf(args[3]);
  const KrTensor* tensors[] = {results[0].as.tensor, args[0].as.tensor, args[1].as.tensor,
                               args[2].as.tensor, mask};
  const KrDType dtype = LayerDType(tensors[0]);
  const int rank = RankOf(tensors[0]);
  Nest<5> heads;
  for (int i = 0; i < rank - 2; ++i) {
    Axis<5> axis{tensors[0]->dl.shape[i], {}};
    for (int k = 0; k < (mask != nullptr ? 5 : 4); ++k) {
      axis.strides[k] = BroadcastStride(tensors[k], i, rank);
    }
    heads.Push(axis);
  }
  Head first = {FirstMatrix(tensors[0]),
                FirstMatrix(tensors[1]),
                FirstMatrix(tensors[2]),
                FirstMatrix(tensors[3]),
                {}};
  if (mask != nullptr) {
    first.mask = {DataOf<std::byte>(mask),
                  DTypeOf(mask),
                  first.query.rows,
                  first.key.rows,
                  BroadcastStride(mask, rank - 2, rank),
                  BroadcastStride(mask, rank - 1, rank)};
  }
  const double scale =
      args[5].tag != KR_NONE ? args[5].as.f : 1 / std::sqrt(std::max<int64_t>(first.query.cols, 1));
  const int64_t blocks = CeilDiv(first.query.rows, kQueriesAtOnce);
  const int64_t work = ProductWork(std::min(first.query.rows, kQueriesAtOnce), first.key.rows,
                                   first.key.cols + first.value.cols);
  ParallelFor(heads.count() * blocks, work, [&](int64_t begin, int64_t end) {
    Attender attender(dtype, scale, /*causal=*/args[4].as.i != 0);
    for (int64_t i = begin; i < end; ++i) {
      const auto to = heads.OffsetsAt(i / blocks);
      attender.Run({first.out.Shifted(to[0]), first.query.Shifted(to[1]), first.key.Shifted(to[2]),
                    first.value.Shifted(to[3]), first.mask.Shifted(to[4])},
                   i % blocks * kQueriesAtOnce);
    }
  });
}

}  // namespace

void RegisterAttention(const Registrar& registrar) {
  registrar.DeviceKernel("scaled_dot_product_attention", kDevice, 6, kKernel<Attend>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
