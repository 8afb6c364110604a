#include "plugins/cpu/nn/query_blocks.h"

#include <cmath>
#include <utility>

#include "keyrail/sdk/element.h"
#include "plugins/cpu/common/workspaces.h"

namespace keyrail::cpu {
namespace {

// With modest operands, and at most this width and scale, a score is below 2^100.
constexpr int64_t kLargestFactor = 1 << 20;
constexpr double kBeyondAnyScore = 0x1p102;
// Heads often share a mask. A thread keeps it for the next head, if it is no larger than this.
constexpr int64_t kKeptMaskElements = 256 * 1024;

// An element that a matrix repeats.
class RepeatedNumber {
 public:
  RepeatedNumber(double value, KrDType dtype) : dtype_(dtype) {
    StoreElement(kr_float(value), dtype, bytes_);
  }

  const void* data() const { return bytes_; }
  void CopyTo(const Matrix& to) { CopyMatrix(to, {bytes_, dtype_, to.rows, to.cols, 0, 0}); }

 private:
  KrDType dtype_;
  alignas(double) std::byte bytes_[sizeof(double)] = {};
};

bool FillsVectors(const Matrix& m, KrDType dtype) {
  return m.HasDenseRowsOf(dtype) && VectorBytes(dtype, m.cols) == m.cols * ItemSize(dtype);
}

}  // namespace

AttentionCall::AttentionCall(const KrValue* args, KrDType computed,
                             std::initializer_list<Other> others)
    : dtype(computed),
      is_causal(args[4].as.i != 0),
      fill(args[6].tag != KR_NONE ? args[6].as.f : -INFINITY),
      adds_fill(args[7].as.i != 0),
      zeroes_blind_rows(args[9].as.i != 0),
      has_bias(args[8].tag != KR_NONE),
      has_mask_and_bias_(args[3].tag != KR_NONE && has_bias) {
  Other all[kMostTensors] = {{args[0].as.tensor},
                             {args[1].as.tensor, true},
                             {args[2].as.tensor, true},
                             {TensorOf(args[args[3].tag != KR_NONE ? 3 : 8])}};
  std::ranges::copy(others, all + kFirstOwn);
  const KrTensor* result = all[kFirstOwn].tensor;
  const int rank = RankOf(result);
  for (int k = 0; k < kMostTensors; ++k) {
    const KrTensor* x = all[k].tensor;
    if (x == nullptr) continue;
    if (k != kMask) {
      first_[k] = all[k].is_vector ? RepeatedRow(x, 1) : FirstMatrix(x);
      continue;
    }
    first_[k] = {DataOf<std::byte>(x),
                 DTypeOf(x),
                 queries(),
                 keys(),
                 BroadcastStride(x, rank - 2, rank),
                 BroadcastStride(x, rank - 1, rank)};
  }
  scale = args[5].tag != KR_NONE ? args[5].as.f
                                 : 1 / std::sqrt(std::max<int64_t>(first_[kQuery].cols, 1));

  const auto extent = [&](int k, int axis) {
    const int own = axis - (rank - RankOf(all[k].tensor));
    return own < 0 ? 1 : all[k].tensor->dl.shape[own];
  };
  for (int axis = 0; axis < rank - 2 && result->numel > 0; ++axis) {
    Axis<kMostTensors> groups = {std::max(extent(kKey, axis), extent(kValue, axis)), {}};
    Axis<kMostTensors> members = {result->dl.shape[axis] / groups.size, {}};
    for (int k = 0; k < kMostTensors; ++k) {
      if (all[k].tensor == nullptr) continue;
      const int64_t stride =
          BroadcastStride(all[k].tensor, axis, rank - (all[k].is_vector ? 1 : 0));
      groups.strides[k] = all[k].is_like_keys ? stride : stride * members.size;
      members.strides[k] = all[k].is_like_keys ? 0 : stride;
    }
    groups_.Push(groups);
    members_.Push(members);
  }
  has_result_ = result->numel > 0;
}

bool AttentionCall::SuitsBlocks(bool for_gradient) const {
  const int64_t width = first_[kKey].cols;
  if (!has_result_ || keys() == 0 || width == 0 || width > kLargestFactor || has_mask_and_bias_ ||
      !(std::abs(scale) <= kLargestFactor)) {
    return false;
  }
  const Matrix& mask = first_[kMask];
  const bool is_bool = mask.data != nullptr && mask.dtype == KR_DTYPE_BOOL;
  if (fill == -INFINITY || !(is_causal || is_bool)) return true;
  // Added to any score, such a fill gives itself. Only the gradient would tell the difference.
  const bool swallows = fill <= (dtype == KR_DTYPE_FLOAT32 ? -0x1p126 : -0x1p160);
  if (is_bool) return adds_fill || (swallows && !for_gradient);
  return mask.data == nullptr && swallows;
}

bool AttentionCall::SuitsFewQueries() const {
  const auto suits = [](const Matrix& m) {
    return (IsHalf(m.dtype) || m.dtype == KR_DTYPE_FLOAT32) && m.HasDenseRows() && m.cols % 16 == 0;
  };
  return dtype == KR_DTYPE_FLOAT32 && fill == -INFINITY && !is_causal && suits(first_[kKey]) &&
         suits(first_[kValue]) && SuitsBlocks(/*for_gradient=*/false);
}

AttentionCall::Head AttentionCall::HeadAt(int64_t group, int64_t member) const {
  const auto to_group = groups_.OffsetsAt(group);
  const auto to_member = members_.OffsetsAt(member);
  Head head;
  for (int k = 0; k < kMostTensors; ++k) head[k] = first_[k].Shifted(to_group[k] + to_member[k]);
  return head;
}

Matrix StageRows(const Matrix& from, KrDType dtype, Scratch& scratch) {
  if (FillsVectors(from, dtype) && from.IsDense()) return from;
  const int64_t stride = VectorBytes(dtype, from.cols);
  const Matrix to = {
      scratch.Get(from.rows * stride), dtype, from.rows, from.cols, stride, ItemSize(dtype)};
  if (!FillsVectors(to, dtype)) std::fill_n(to.data, to.rows * stride, std::byte{});
  CopyMatrix(to, from);
  return to;
}

Matrix TransposedPanel(const Matrix& from, Scratch& scratch) {
  const Matrix to = NewPanel(from.dtype, from.cols, from.rows, scratch);
  Transpose(to, from);
  return to;
}

void MultiplyInto(const Matrix& to, const Matrix& a, const Matrix& b, Scratch& scratch) {
  const Matrix c = FillsVectors(to, b.dtype) ? to : NewPanel(b.dtype, to.rows, to.cols, scratch);
  MultiplyGathered(c, a, b, /*accumulate=*/false);
  FinishOutput(to, c);
}

// The mask's rows, for the queries from `first` on, as numbers to add.
Matrix BlockScorer::AsAdded(const AttentionCall& call, const Matrix& mask, int64_t first) {
  const bool is_bool = mask.dtype == KR_DTYPE_BOOL;
  if (!is_bool && !call.is_causal) return StageInput(mask, call.dtype, staged_[0]);
  const Matrix added = NewMatrix(call.dtype, mask.rows, mask.cols, staged_[0]);
  const RepeatedNumber zero(0, call.dtype);
  RepeatedNumber fill(call.fill, call.dtype);
  const Matrix seen = is_bool ? StageInput(mask, KR_DTYPE_BOOL, staged_[1]) : mask;
  if (!is_bool) CopyMatrix(added, mask);
  for (int64_t row = 0; row < added.rows; ++row) {
    if (is_bool) {
      Apply(ActiveLoops().map(Map::kWhere, call.dtype), added.At(row),
            {seen.At(row), zero.data(), fill.data()}, 0b110, added.cols);
    }
    if (!call.is_causal || first + row + 1 >= added.cols) continue;
    const Matrix later = added.Block(row, first + row + 1, 1, added.cols);
    if (is_bool || !(call.adds_fill || call.has_bias)) {
      fill.CopyTo(later);
    } else {
      Apply(ActiveLoops().map(Map::kAdd, call.dtype), later.data, {later.data, fill.data()}, 0b10,
            later.cols);
    }
  }
  return added;
}

int64_t BlockScorer::FindAdded(const AttentionCall& call, const Matrix& mask, int64_t block) {
  const int64_t first = block * call.height();
  weighing_ = {call.scale, {}};
  if (mask.data != nullptr) {
    if (masks_.empty()) {
      const bool keeps_all = call.queries() * call.keys() <= kKeptMaskElements;
      masks_ = std::vector<StagedMask>(keeps_all ? call.blocks() : 1);
    }
    StagedMask& staged = masks_[block % masks_.size()];
    if (staged.source != mask.data || staged.block != block) {
      staged.added =
          TransposedPanel(AsAdded(call, mask.Rows(first, queries.rows), first), staged.scratch);
      staged.rows = FindAddedRows(staged.added, kBeyondAnyScore);
      staged.source = mask.data;
      staged.block = block;
    }
    weighing_.added = staged.added.Rows(staged.rows.begin, staged.rows.end - staged.rows.begin);
    return staged.rows.end;
  }
  if (!call.is_causal || first >= call.keys()) return call.keys();
  if (triangle_.data == nullptr) {
    triangle_ = NewPanel(call.dtype, call.height(), call.height(), triangle_scratch_);
    VisitLayerDType(call.dtype, [&]<typename T>() {
      for (int64_t key = 0; key < triangle_.rows; ++key) {
        std::fill_n(std::fill_n(triangle_.At<T>(key), key, -std::numeric_limits<T>::infinity()),
                    triangle_.cols - key, T{0});
      }
    });
  }
  weighing_.added = triangle_.Rows(0, std::min(queries.rows, call.keys() - first));
  return first + weighing_.added.rows;
}

bool BlockScorer::Multiply(const AttentionCall& call, const AttentionCall::Head& head,
                           int64_t block) {
  const auto hold = [&](int k, Matrix& staged, Scratch& scratch) {
    const Matrix& given = head[AttentionCall::kKey + k];
    if (held_[k] == given.data) return true;
    staged = StageRows(given, call.dtype, scratch);
    held_[k] = IsModest(staged) ? given.data : nullptr;
    return held_[k] != nullptr;
  };
  queries = StageRows(head[AttentionCall::kQuery].Rows(block * call.height(), call.height()),
                      call.dtype, queries_);
  if (!hold(0, keys, keys_) || !hold(1, values, values_) || !IsModest(queries)) return false;
  const int64_t count = FindAdded(call, head[AttentionCall::kMask], block);
  const int64_t stride = OddLines(call.height() * ItemSize(call.dtype));
  scores = {scores_.Get(keys.rows * stride),
            call.dtype,
            count,
            queries.rows,
            stride,
            ItemSize(call.dtype)};
  MultiplyGathered(scores, keys.Rows(0, count), TransposedPanel(queries, columns_),
                   /*accumulate=*/false);
  return true;
}

bool BlockScorer::Weigh(const AttentionCall& call, const Matrix& log_totals) {
  const Matrix found = NewPanel(call.dtype, 2, scores.cols, staged_[0]);
  WeighColumns(scores, weighing_, found.At(0), found.At(1));
  bool is_ordinary = IsWithin(found, INFINITY);
  if (call.zeroes_blind_rows && log_totals.data == nullptr) return is_ordinary;
  VisitLayerDType(call.dtype, [&]<typename T>() {
    for (int64_t i = 0; i < found.cols; ++i) {
      const T total = found.At<T>(1)[i];
      is_ordinary = is_ordinary && (total > 0 || call.zeroes_blind_rows);
      if (log_totals.data == nullptr) continue;
      *log_totals.At<T>(0, i) = total > 0 ? found.At<T>(0)[i] + std::log(total) : 0;
    }
  });
  return is_ordinary;
}

bool BlockScorer::WeighBy(const Matrix& log_totals) {
  const Matrix staged = StageRows(log_totals, scores.dtype, staged_[0]);
  WeighColumnsBy(scores, weighing_, staged.data);
  return IsWithin(staged, INFINITY);
}

bool AttendByBlocks(const KrValue* args, const KrTensor* out, const KrTensor* log_totals) {
  const AttentionCall call(args, LayerDType(out),
                           {{out}, {.tensor = log_totals, .is_vector = true}});
  if (!call.SuitsBlocks(/*for_gradient=*/false)) return false;
  struct Workspace {
    BlockScorer scorer;
    Scratch result;
  };
  std::atomic<bool> is_ordinary = true;
  const auto task = [&](Workspace& space, int64_t i) {
    if (!is_ordinary.load(std::memory_order_relaxed)) return;
    const int64_t block = i % call.blocks();
    const int64_t first = block * call.height();
    const auto head =
        call.HeadAt(i / call.blocks() / call.members(), i / call.blocks() % call.members());
    BlockScorer& scorer = space.scorer;
    if (!scorer.Multiply(call, head, block) ||
        !scorer.Weigh(call, head[AttentionCall::kFirstOwn + 1].Cols(first, call.height()))) {
      is_ordinary = false;
      return;
    }
    MultiplyInto(head[AttentionCall::kFirstOwn].Rows(first, call.height()),
                 scorer.scores.Transposed(), scorer.values, space.result);
  };
  ParallelForEach<Workspace>(call.groups() * call.members() * call.blocks(), call.BlockWork(),
                             task);
  return is_ordinary;
}

}  // namespace keyrail::cpu
