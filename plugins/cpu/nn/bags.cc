// The kernel of embedding_bag.
#include <algorithm>
#include <cstring>
#include <vector>

#include "libs/strided/window.h"
#include "plugins/cpu/nn/labels.h"

namespace keyrail::cpu {
namespace {

using strided::Span;

// Where each bag starts, and where the last one ends.
std::vector<int64_t> BagBounds(const KrValue* args, int64_t bags) {
  const KrTensor* input = args[0].as.tensor;
  std::vector<int64_t> bounds(bags + 1, input->numel);
  if (args[2].tag == KR_NONE) {
    for (int64_t i = 0; i < bags; ++i) bounds[i] = i * input->dl.shape[1];
    return bounds;
  }
  const Labels offsets(args[2].as.tensor);
  offsets.CheckBelow(input->numel + 1, "offset");
  for (int64_t i = 0; i < offsets.size(); ++i) {
    bounds[i] = offsets[i];
    if (i == 0 ? bounds[i] != 0 : bounds[i] < bounds[i - 1]) {
      Fail(KR_ERROR_VALUE, "offsets must start at 0 and never fall, but offset ", i, " is ",
           bounds[i]);
    }
  }
  return bounds;
}

// The processor cannot foresee where a row starts, but follows a long one by itself. GCC drops the
// call of a function that only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void PrefetchRow(const std::byte* row, int64_t nbytes) {
  for (int64_t i = 0; i < std::min(nbytes, 8 * kCacheLine); i += kCacheLine) {
    __builtin_prefetch(row + i);
  }
}

// Rows are added one after another, so a larger bag needs more digits.
constexpr int64_t kSmallBag = 64;

// Combines the rows of a table that each bag's indices pick.
class Bags {
 public:
  Bags(const KrValue* args, const KrTensor* out)
      : out_(FirstMatrix(out)),
        table_(FirstMatrix(args[1].as.tensor)),
        dtype_(LayerDType(out)),
        indices_(args[0].as.tensor),
        bounds_(BagBounds(args, out_.rows)),
        takes_max_(StringOf(args[3]) == "max"),
        takes_mean_(StringOf(args[3]) == "mean"),
        factors_(args[4].tag != KR_NONE ? RowMajor(args[4].as.tensor, dtype_) : Tensor()),
        padding_(args[6].tag == KR_NONE ? -1
                                        : args[6].as.i + (args[6].as.i < 0 ? table_.rows : 0)) {}

  void Run() const {
    if (out_.rows == 0 || out_.cols == 0) return indices_.CheckBelow(table_.rows, "index");
    const int64_t work = (indices_.size() / out_.rows + 1) * (out_.cols + 16);
    ParallelFor(out_.rows, work, [&](int64_t begin, int64_t end) {
      // Whichever thread finds a bad index, the message names the first.
      if (!indices_.AreBelow(table_.rows, bounds_[begin], bounds_[end])) {
        indices_.CheckBelow(table_.rows, "index");
      }
      Scratch scratch[3];
      for (int64_t bag = begin; bag < end; ++bag) Fill(bag, bounds_[end], scratch);
    });
  }

 private:
  // The indices before `checked` are in range.
  void Fill(int64_t bag, int64_t checked, Scratch (&scratch)[3]) const {
    const Span own = {bounds_[bag], bounds_[bag + 1]};
    const bool large = own.size() > kSmallBag && !takes_max_;
    const KrDType dtype = large ? KrDType{KR_DTYPE_FLOAT64} : dtype_;
    const Matrix total = StageOutput(out_.Rows(bag, 1), dtype, scratch[0]);
    const int64_t count = !large && !takes_max_ && table_.HasDenseRowsOf(dtype)
                              ? SumInOnePass(total, own, checked)
                              : CombineRowByRow(total, own, checked, scratch[1], scratch[2]);
    if (count == 0) FillWithZeros(total);
    if (count > 1 && takes_mean_)
      WithNumber(Map::kDivide, total, total, static_cast<double>(count));
    FinishOutput(out_.Rows(bag, 1), total);
  }

  // These two return how many rows they took.
  int64_t SumInOnePass(const Matrix& total, Span own, int64_t checked) const {
    const auto sum = ActiveLoops().layer[dtype_].sum_of_rows;
    const int64_t* picks = indices_.data() + own.begin;
    const int64_t itemsize = ItemSize(dtype_);
    const std::byte* factors =
        factors_ ? DataOf<std::byte>(factors_.get()) + own.begin * itemsize : nullptr;
    if (padding_ < 0 || std::count(picks, picks + own.size(), padding_) == 0) {
      sum(total.data, table_, picks, factors, own.size(), checked - own.begin);
      return own.size();
    }
    int64_t kept[kSmallBag];
    alignas(double) std::byte kept_factors[kSmallBag * sizeof(double)];
    int64_t count = 0;
    for (int64_t i = 0; i < own.size(); ++i) {
      if (picks[i] == padding_) continue;
      if (factors_) std::memcpy(kept_factors + count * itemsize, factors + i * itemsize, itemsize);
      kept[count++] = picks[i];
    }
    sum(total.data, table_, kept, factors_ ? kept_factors : nullptr, count, count);
    return count;
  }

  int64_t CombineRowByRow(const Matrix& total, Span own, int64_t checked, Scratch& staged,
                          Scratch& scaled) const {
    constexpr int64_t kAhead = 8;
    const MapLoop combine = ActiveLoops().map(takes_max_ ? Map::kMaximum : Map::kAdd, total.dtype);
    const int64_t row_bytes = table_.HasDenseRows() ? table_.cols * ItemSize(table_.dtype) : 0;
    int64_t count = 0;
    for (int64_t i = own.begin; i < own.end; ++i) {
      if (i + kAhead < checked) PrefetchRow(table_.At(indices_[i + kAhead]), row_bytes);
      if (indices_[i] == padding_) continue;
      Matrix row = StageInput(table_.Rows(indices_[i], 1), total.dtype, staged);
      if (factors_) {
        const Matrix product = NewMatrix(total.dtype, 1, total.cols, scaled);
        WithNumber(Map::kMultiply, product, row, FactorAt(i));
        row = product;
      }
      if (count++ == 0) {
        CopyMatrix(total, row);
      } else {
        Apply(combine, total.data, {total.data, row.data}, 0, total.cols);
      }
    }
    return count;
  }

  double FactorAt(int64_t i) const {
    const KrTensor* factors = factors_.get();
    return dtype_ == KR_DTYPE_FLOAT32 ? DataOf<float>(factors)[i] : DataOf<double>(factors)[i];
  }

  static void WithNumber(Map op, const Matrix& to, const Matrix& from, double number) {
    const auto single = static_cast<float>(number);
    const void* operand =
        to.dtype == KR_DTYPE_FLOAT32 ? static_cast<const void*>(&single) : &number;
    Apply(ActiveLoops().map(op, to.dtype), to.data, {from.data, operand}, 0b10, to.cols);
  }

  Matrix out_;
  Matrix table_;
  KrDType dtype_;  // Of the arithmetic in a small bag, and of the factors.
  Labels indices_;
  std::vector<int64_t> bounds_;
  bool takes_max_;
  bool takes_mean_;
  Tensor factors_;
  int64_t padding_;  // The row to leave out, or -1.
};

void EmbeddingBag(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  Bags(args, results[0].as.tensor).Run();
}

}  // namespace

void RegisterBags(const Registrar& registrar) {
  registrar.DeviceKernel("embedding_bag", kDevice, 7, kKernel<EmbeddingBag>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
