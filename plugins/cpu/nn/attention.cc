// The kernels of attention. They hold the scores of only a few queries at a time. What is here
// takes one row of them after another, and serves the calls that query_blocks.h and
// decoding.h do not.
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/decoding.h"
#include "plugins/cpu/nn/query_blocks.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kQueriesAtOnce = 64;

// A score this far below its row's largest has a weight of exactly zero, even in float64.
constexpr double kVanishingGap = 800;

// One position of the batch axes.
struct Head {
  Matrix out;
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix mask;  // No data if there is none.
  Matrix bias;  // The same.
};

struct Options {
  KrDType dtype;
  double scale;
  bool is_causal;
  double fill;
  bool adds_fill;
  bool zeroes_blind_rows;
};

// Room for one element of either dtype.
struct Number {
  Number(double value, KrDType dtype) { StoreElement(kr_float(value), dtype, &bits); }

  double bits = 0;
};

class Attender {
 public:
  explicit Attender(const Options& options) : options_(options), dtype_(options.dtype) {}

  // For the queries from `first` on.
  void Run(const Head& head, int64_t first) {
    if (head.key.rows == 0) return FillWithZeros(head.out.Rows(first, kQueriesAtOnce));
    if (!MayIgnoreLaterKeys(head, first) || !TryRun(head, first, /*ignores_later_keys=*/true)) {
      TryRun(head, first, /*ignores_later_keys=*/false);
    }
  }

 private:
  // Whether the scores that is_causal hides are nothing but the fill. Beside a finite one, TryRun
  // needs to know the largest score, which is simple only with no mask.
  bool MayIgnoreLaterKeys(const Head& head, int64_t first) {
    if (!options_.is_causal || head.bias.data != nullptr) return false;
    const bool has_mask = head.mask.data != nullptr;
    if (options_.fill != -INFINITY) return !options_.adds_fill && !has_mask && HasOrdinaryScale();
    // A NaN or infinite score would survive the addition.
    return !options_.adds_fill ||
           (!has_mask && std::abs(options_.scale) < 0x1p20 && IsModestFrom(head.key, 0, keys_) &&
            IsModest(head.query.Rows(first, kQueriesAtOnce)));
  }

  // False, with nothing written, if a key that it ignores turns out to have a weight.
  bool TryRun(const Head& head, int64_t first, bool ignores_later_keys) {
    const Matrix out = head.out.Rows(first, kQueriesAtOnce);
    int64_t keys = head.key.rows;
    // A weight of zero still passes on a value that is NaN or infinite.
    if (ignores_later_keys && first + out.rows < keys &&
        IsModestFrom(head.value, first + out.rows, values_)) {
      keys = first + out.rows;
    }
    const Matrix scores = NewMatrix(dtype_, out.rows, keys, scores_);
    multiplier_.Run(
        {scores, head.query.Rows(first, out.rows), head.key.Rows(0, keys).Transposed()});
    for (int64_t row = 0; row < out.rows; ++row) {
      const int64_t seen = options_.is_causal ? std::min(keys, first + row + 1) : keys;
      const Matrix line = scores.Block(row, 0, 1, ignores_later_keys ? seen : keys);
      const Matrix mask = head.mask.Block(first + row, 0, 1, line.cols);
      if (ignores_later_keys && !OutweighsFill(line)) return false;
      if (ignores_later_keys && mask.data == nullptr) {
        Weigh(line, nullptr, options_.scale);
      } else {
        MaskAndWeigh(line, seen, mask, head.bias.Block(first + row, 0, 1, line.cols));
      }
      if (line.cols < keys) std::memset(scores.At(row, seen), 0, (keys - seen) * scores.col_stride);
    }
    multiplier_.Run({out, scores, head.value.Rows(0, keys)});
    return true;
  }

  // Such a scale keeps the order of the scores, and leaves -inf as it is.
  bool HasOrdinaryScale() const {
    return options_.scale >= std::numeric_limits<float>::min() &&
           options_.scale <= std::numeric_limits<float>::max();
  }

  bool OutweighsFill(const Matrix& line) const {
    if (options_.fill == -INFINITY) return true;
    // The second term covers the rounding of both numbers.
    return Largest(line) * options_.scale - options_.fill >
           kVanishingGap + std::abs(options_.fill) * 0x1p-10;
  }

  // The scores from `seen` on are hidden. Where it can, this leaves the scale and the last addition
  // to Weigh, which does them at no cost.
  void MaskAndWeigh(const Matrix& line, int64_t seen, const Matrix& mask, const Matrix& bias) {
    const bool is_bool = mask.data != nullptr && mask.dtype == KR_DTYPE_BOOL;
    const void* added =
        mask.data != nullptr && !is_bool ? StageInput(mask, dtype_, added_).data : nullptr;
    const bool hides = is_bool || seen < line.cols;
    double scale = options_.scale;
    if ((hides && (options_.fill != -INFINITY || !HasOrdinaryScale())) ||
        (added != nullptr && (hides || bias.data != nullptr))) {
      const Number factor(std::exchange(scale, 1), dtype_);
      Apply(Map::kMultiply, line.data, {line.data, &factor}, 0b10, line.cols);
      if (added != nullptr) Apply(Map::kAdd, line.data, {line.data, added}, 0, line.cols);
      added = nullptr;
    }
    if (is_bool) Hide(line.Cols(0, seen), StageInput(mask, KR_DTYPE_BOOL, mask_).data);
    if (seen < line.cols) Hide(line.Cols(seen, line.cols), nullptr);
    Weigh(line, bias.data != nullptr ? StageInput(bias, dtype_, added_).data : added, scale);
  }

  // All the scores, or those for which `visible` is false.
  void Hide(const Matrix& line, const void* visible) {
    Number fill(options_.fill, dtype_);
    Matrix hidden = {reinterpret_cast<std::byte*>(&fill), dtype_, 1, line.cols};
    if (options_.adds_fill) {
      hidden = NewMatrix(dtype_, 1, line.cols, filled_);
      Apply(Map::kAdd, hidden.data, {line.data, &fill}, 0b10, line.cols);
    }
    if (visible == nullptr) return CopyMatrix(line, hidden);
    Apply(Map::kWhere, line.data, {visible, line.data, hidden.data}, options_.adds_fill ? 0 : 0b100,
          line.cols);
  }

  void Weigh(const Matrix& line, const void* added, double scale) const {
    ActiveLoops().layer[dtype_].attention_weights(line.data, added, scale, line.cols);
    if (options_.zeroes_blind_rows || At(line.data) != 0 || Largest(line) != 0) return;
    StoreElement(kr_float(NAN), dtype_, line.data);
  }

  void Apply(Map op, void* out, std::initializer_list<const void*> in, uint32_t repeated,
             int64_t count) const {
    ActiveLoops().map(op, dtype_)(out, in.begin(), repeated, count);
  }

  double At(const void* element) const {
    return dtype_ == KR_DTYPE_FLOAT32 ? *static_cast<const float*>(element)
                                      : *static_cast<const double*>(element);
  }

  double Largest(const Matrix& line) const {
    alignas(double) std::byte largest[sizeof(double)];
    ActiveLoops().fold(loops::Fold::kMax, dtype_).rows(line, 0, {largest, nullptr});
    return At(largest);
  }

  // True only if every element is finite, and below 2^30 so that no product of two overflows. It
  // adds up the rows with a weight that makes any other element overflow. Small ones never do.
  bool IsModest(const Matrix& matrix) {
    if (matrix.cols == 0) return true;
    Number weight(dtype_ == KR_DTYPE_FLOAT32 ? 0x1p100 : 0x1p996, dtype_);
    const Matrix sums = NewMatrix(dtype_, 1, matrix.cols, filled_);
    multiplier_.Run(
        {sums, {reinterpret_cast<std::byte*>(&weight), dtype_, 1, matrix.rows}, matrix});
    Apply(Map::kAbs, sums.data, {sums.data}, 0, sums.cols);
    return std::isfinite(Largest(sums));
  }

  // The last answer of IsModestFrom. The blocks of a head come in order, and ask about fewer rows.
  struct Verdict {
    const void* matrix = nullptr;
    int64_t first_row = 0;
    bool is_modest = false;
  };

  bool IsModestFrom(const Matrix& matrix, int64_t row, Verdict& last) {
    if (last.matrix != matrix.data || row < last.first_row) {
      last = {matrix.data, row, IsModest(matrix.Rows(row, matrix.rows))};
    }
    return last.is_modest;
  }

  const Options& options_;
  KrDType dtype_;
  Multiplier multiplier_;
  Verdict keys_;
  Verdict values_;
  Scratch scores_;
  Scratch mask_;
  Scratch added_;
  Scratch filled_;
};

// The first matrix of a tensor that broadcasts to the scores. No data if there is no tensor.
Matrix LikeScores(const KrTensor* tensor, const Head& head, int rank) {
  if (tensor == nullptr) return {};
  return {DataOf<std::byte>(tensor),
          DTypeOf(tensor),
          head.query.rows,
          head.key.rows,
          BroadcastStride(tensor, rank - 2, rank),
          BroadcastStride(tensor, rank - 1, rank)};
}

void Attend(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  // Few queries leave a block's lanes idle, and do not make up for its pass over many keys.
  const int64_t queries = FirstMatrix(args[0].as.tensor).rows;
  const bool is_tall =
      queries >= 24 || (queries >= 8 && FirstMatrix(args[1].as.tensor).rows <= 8 * queries);
  if (is_tall && AttendByBlocks(args, results[0].as.tensor, nullptr)) return;
  if (!is_tall && AttendWithFewQueries(args, results[0].as.tensor)) return;
  const KrTensor* tensors[] = {results[0].as.tensor, args[0].as.tensor, args[1].as.tensor,
                               args[2].as.tensor,    TensorOf(args[3]), TensorOf(args[8])};
  const int rank = RankOf(tensors[0]);
  Nest<6> heads;
  for (int i = 0; i < rank - 2; ++i) {
    Axis<6> axis{tensors[0]->dl.shape[i], {}};
    for (int k = 0; k < 6; ++k) {
      if (tensors[k] != nullptr) axis.strides[k] = BroadcastStride(tensors[k], i, rank);
    }
    heads.Push(axis);
  }
  Head first = {FirstMatrix(tensors[0]),
                FirstMatrix(tensors[1]),
                FirstMatrix(tensors[2]),
                FirstMatrix(tensors[3]),
                {},
                {}};
  first.mask = LikeScores(tensors[4], first, rank);
  first.bias = LikeScores(tensors[5], first, rank);
  const Options options = {.dtype = LayerDType(tensors[0]),
                           .scale = args[5].tag != KR_NONE
                                        ? args[5].as.f
                                        : 1 / std::sqrt(std::max<int64_t>(first.query.cols, 1)),
                           .is_causal = args[4].as.i != 0,
                           .fill = args[6].tag != KR_NONE ? args[6].as.f : -INFINITY,
                           .adds_fill = args[7].as.i != 0,
                           .zeroes_blind_rows = args[9].as.i != 0};
  const int64_t blocks = CeilDiv(first.query.rows, kQueriesAtOnce);
  const int64_t work = ProductWork(std::min(first.query.rows, kQueriesAtOnce), first.key.rows,
                                   first.key.cols + first.value.cols);
  ParallelFor(heads.count() * blocks, work, [&](int64_t begin, int64_t end) {
    Attender attender(options);
    for (int64_t i = begin; i < end; ++i) {
      const auto to = heads.OffsetsAt(i / blocks);
      attender.Run(
          {first.out.Shifted(to[0]), first.query.Shifted(to[1]), first.key.Shifted(to[2]),
           first.value.Shifted(to[3]), first.mask.Shifted(to[4]), first.bias.Shifted(to[5])},
          i % blocks * kQueriesAtOnce);
    }
  });
}

void AttendWithLogTotals(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (!AttendByBlocks(args, results[0].as.tensor, results[1].as.tensor)) {
    LeaveToDecomposition("such operands or masks");
  }
}

}  // namespace

void RegisterAttention(const Registrar& registrar) {
  registrar.DeviceKernel("attention_with_log_totals", kDevice, 11, kKernel<AttendWithLogTotals>,
                         KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("scaled_dot_product_attention", kDevice, 10, kKernel<Attend>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
