// A task is one stretch of one head's keys, which it reads once for all the queries that share the
// head. Stretches have a fixed length, so the result does not depend on the number of threads.
#include "plugins/cpu/nn/decoding.h"

#include <cmath>

#include "libs/loops/few_queries.h"
#include "plugins/cpu/nn/query_blocks.h"

namespace keyrail::cpu {
namespace {

class Decoder {
 public:
  explicit Decoder(const AttentionCall& call)
      : call_(call),
        rows_(call.members() * call.queries()),
        stretches_(CeilDiv(call.keys(), kMostKeysAtOnce)),
        first_(call.HeadAt(0, 0)),
        width_(first_[AttentionCall::kValue].cols) {}

  // Takes so many heads of keys at a time that their sums stay in the cache.
  bool Run() {
    constexpr int64_t kMostSums = 64 * 1024;
    const int64_t sums_each = stretches_ * rows_ * (width_ + 2);
    const int64_t most = std::clamp<int64_t>(kMostSums / sums_each, 1, call_.groups());
    sums_ = NewMatrix(KR_DTYPE_FLOAT32, most * stretches_ * rows_, width_ + 2, scratch_);
    const int64_t work = std::min(call_.keys(), kMostKeysAtOnce) * (1 + rows_ / 2) *
                         (first_[AttentionCall::kKey].cols + width_);
    for (int64_t first = 0; first < call_.groups(); first += most) {
      const int64_t groups = std::min(most, call_.groups() - first);
      ParallelFor(groups * stretches_, work, [&](int64_t begin, int64_t end) {
        Scratch scratch;
        for (int64_t i = begin; i < end; ++i) {
          Attend(first + i / stretches_, i % stretches_, sums_.Rows(i * rows_, rows_), scratch);
        }
      });
      std::atomic<bool> is_finite = true;
      ParallelFor(groups * rows_, stretches_ * width_, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          Matrix parts = sums_.Rows(i / rows_ * stretches_ * rows_ + i % rows_, sums_.rows);
          parts.rows = stretches_;
          parts.row_stride *= rows_;
          if (!Join(first + i / rows_, i % rows_, parts)) is_finite = false;
        }
      });
      if (!is_finite) return false;
    }
    return true;
  }

 private:
  void Attend(int64_t group, int64_t index, const Matrix& sums, Scratch& scratch) const {
    const int64_t depth = first_[AttentionCall::kKey].cols;
    const Matrix both = NewMatrix(KR_DTYPE_FLOAT32, rows_, kMostKeysAtOnce + depth, scratch);
    Stretch stretch = {.queries = both.Cols(kMostKeysAtOnce, depth),
                       .scale = static_cast<float>(call_.scale),
                       .scores = both.Cols(0, kMostKeysAtOnce),
                       .sums = sums};
    const int64_t first = index * kMostKeysAtOnce;
    int64_t keys = 0;
    for (int64_t member = 0; member < call_.members(); ++member) {
      const AttentionCall::Head head = call_.HeadAt(group, member);
      const int64_t row = member * call_.queries();
      CopyMatrix(stretch.queries.Rows(row, call_.queries()), head[AttentionCall::kQuery]);
      stretch.keys = head[AttentionCall::kKey].Rows(first, kMostKeysAtOnce);
      stretch.values = head[AttentionCall::kValue].Rows(first, kMostKeysAtOnce);
      keys = std::max(keys, StageMask(stretch.scores.Rows(row, call_.queries()),
                                      head[AttentionCall::kMask], first, stretch.keys.rows));
    }
    stretch.keys.rows = keys;
    AttendToStretch(stretch);
  }

  // Writes what to add to the scores of `count` keys, and returns how many of them matter.
  int64_t StageMask(const Matrix& added, const Matrix& whole, int64_t first, int64_t count) const {
    for (int64_t row = 0; row < added.rows; ++row) std::fill_n(added.At<float>(row), added.cols, 0);
    if (whole.data == nullptr) return count;
    const Matrix mask = whole.Cols(first, count);
    if (mask.dtype != KR_DTYPE_BOOL) {
      CopyMatrix(added.Cols(0, count), mask);
      return count;
    }
    // Where the fill is added, a hidden score that is NaN still matters.
    int64_t seen = call_.adds_fill ? count : 0;
    Scratch scratch;
    const Matrix visible = StageInput(mask, KR_DTYPE_BOOL, scratch);
    const float choices[] = {0, -INFINITY};
    for (int64_t row = 0; row < added.rows; ++row) {
      const auto* flags = visible.At<char>(row);
      Apply(ActiveLoops().map(Map::kWhere, KR_DTYPE_FLOAT32), added.At(row),
            {flags, &choices[0], &choices[1]}, 0b110, count);
      // With nothing found, this is 0.
      seen = std::max<int64_t>(seen, std::string_view(flags, count).find_last_not_of('\0') + 1);
    }
    return seen;
  }

  // Writes one query's result from its stretches' sums. Returns whether it is finite.
  bool Join(int64_t group, int64_t row, const Matrix& parts) const {
    const auto largest_of = [&](int64_t i) { return parts.At<float>(i)[width_ + 1]; };
    float largest = largest_of(0);
    for (int64_t i = 1; i < parts.rows; ++i) largest = std::max(largest, largest_of(i));
    Scratch scratch;
    constexpr int64_t kBytesEach = sizeof(void*) + sizeof(float);
    auto* rows = reinterpret_cast<const void**>(scratch.Get(parts.rows * kBytesEach));
    auto* factors = reinterpret_cast<float*>(rows + parts.rows);
    double total = 0;
    for (int64_t i = 0; i < parts.rows; ++i) {
      rows[i] = parts.At(i);
      factors[i] = std::exp(largest_of(i) - largest);
      total += factors[i] * parts.At<float>(i)[width_];
    }
    if (total == 0 && call_.zeroes_blind_rows) total = 1;  // Its sums are zeros, or NaN.
    for (int64_t i = 0; i < parts.rows; ++i) factors[i] = static_cast<float>(factors[i] / total);
    const Matrix out = call_.HeadAt(group, row / call_.queries())[AttentionCall::kFirstOwn].Rows(
        row % call_.queries(), 1);
    Scratch result;
    const Matrix staged = StageOutput(out, KR_DTYPE_FLOAT32, result);
    const float zero = 0;
    ActiveLoops().layer[KR_DTYPE_FLOAT32].weighted_sum(staged.data, &zero, rows, factors,
                                                       parts.rows, width_);
    FinishOutput(out, staged);
    return IsWithin(staged, INFINITY);
  }

  const AttentionCall& call_;
  const int64_t rows_;  // The queries that share a head of keys.
  const int64_t stretches_;
  const AttentionCall::Head first_;
  const int64_t width_;  // Of a value.
  Scratch scratch_;
  Matrix sums_{};
};

}  // namespace

bool AttendWithFewQueries(const KrValue* args, const KrTensor* out) {
  const AttentionCall call(args, LayerDType(out), {{out}});
  // Many heads of queries on one of keys are better served by products of matrices.
  return call.SuitsFewQueries() && call.members() * call.queries() <= 64 && Decoder(call).Run();
}

}  // namespace keyrail::cpu
