// The kernel of attention_gradient. It finds a block's weights again, and so stores none.
#include <bit>

#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/nn/query_blocks.h"

namespace keyrail::cpu {
namespace {

class AttentionBackward {
 public:
  AttentionBackward(const KrValue* args, KrValue* results)
      : call_(args + 3, LayerDType(results[0].as.tensor),
              {{args[0].as.tensor},
               {TensorOf(args[1])},
               {.tensor = TensorOf(args[2]), .is_vector = true},
               {results[0].as.tensor},
               {results[1].as.tensor, true},
               {results[2].as.tensor, true}}),
        results_(results) {}

  bool Run() {
    if (!call_.SuitsBlocks(/*for_gradient=*/true) || !HasOwnMatrices()) return false;
    // With few groups, their blocks are dealt out to parts, each with sums of its own.
    const int64_t blocks = call_.members() * call_.blocks();
    parts_ = std::bit_floor<uint64_t>(std::clamp<int64_t>(CeilDiv(kEnoughParts, call_.groups()), 1,
                                                          std::max<int64_t>(blocks / 2, 1)));
    if (parts_ > 1) {
      sums_ = NewBuffer(KR_DTYPE_UINT8, call_.groups() * parts_ * SumsBytes());
    }
    ParallelForEach<Workspace>(call_.groups() * parts_, 2 * call_.BlockWork() * (blocks / parts_),
                               [&](Workspace& space, int64_t i) { RunPart(space, i); });
    if (parts_ == 1 || !is_ordinary_) return is_ordinary_;
    ParallelFor(call_.groups(), parts_ * SumsBytes() / 4, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        const Sums total = SharedSums(group * parts_);
        for (int64_t part = 1; part < parts_; ++part) {
          const Sums more = SharedSums(group * parts_ + part);
          AddMatrix(total.of_keys, more.of_keys);
          AddMatrix(total.of_values, more.of_values);
        }
        Store(group, total);
      }
    });
    return true;
  }

 private:
  static constexpr int64_t kEnoughParts = 8;
  enum : uint8_t {
    kGradient = AttentionCall::kFirstOwn,
    kResult,
    kLogTotals,
    kOfQuery,
    kOfKey,
    kOfValue
  };

  struct Workspace {
    BlockScorer scorer;
    Scratch sums;
    Scratch gradient;
    Scratch columns;
    Scratch slopes;
    Scratch expected;
    Scratch staged[2];
  };

  struct Sums {
    Matrix of_keys;
    Matrix of_values;
  };

  // False if a query is broadcast, or a key or a value is without the other.
  bool HasOwnMatrices() const {
    const auto count = [&](int i) {
      const Matrix first = FirstMatrix(results_[i].as.tensor);
      return results_[i].as.tensor->numel / (first.rows * first.cols);
    };
    return count(0) == call_.groups() * call_.members() && count(1) == call_.groups() &&
           count(2) == call_.groups();
  }

  Matrix SumsFor(int result, std::byte* data) const {
    const int64_t cols = FirstMatrix(results_[result].as.tensor).cols;
    return {data,
            call_.dtype,
            call_.keys(),
            cols,
            VectorBytes(call_.dtype, cols),
            ItemSize(call_.dtype)};
  }
  int64_t SumsBytes() const {
    return call_.keys() * (SumsFor(1, nullptr).row_stride + SumsFor(2, nullptr).row_stride);
  }
  Sums SumsAt(std::byte* data) const {
    const Matrix of_keys = SumsFor(1, data);
    return {of_keys, SumsFor(2, of_keys.At(of_keys.rows))};
  }
  Sums SharedSums(int64_t index) const {
    return SumsAt(DataOf<std::byte>(sums_.get()) + index * SumsBytes());
  }

  void Store(int64_t group, const Sums& sums) const {
    const AttentionCall::Head head = call_.HeadAt(group, 0);
    CopyMatrix(head[kOfKey], sums.of_keys);
    CopyMatrix(head[kOfValue], sums.of_values);
  }

  void RunPart(Workspace& space, int64_t index) {
    const int64_t group = index / parts_;
    const Sums sums = parts_ > 1 ? SharedSums(index) : SumsAt(space.sums.Get(SumsBytes()));
    std::fill_n(sums.of_keys.data, SumsBytes(), std::byte{});
    for (int64_t i = index % parts_; i < call_.blocks() * call_.members(); i += parts_) {
      if (!is_ordinary_.load(std::memory_order_relaxed)) return;
      if (!AddBlock(space, call_.HeadAt(group, i % call_.members()), i / call_.members(), sums)) {
        is_ordinary_ = false;
      }
    }
    if (parts_ == 1) Store(group, sums);
  }

  // For each query, its result times the gradient of that. Null unless all is modest.
  const void* Expected(Workspace& space, const Matrix& result, const Matrix& columns) const {
    const Matrix staged = StageRows(result, call_.dtype, space.staged[0]);
    if (!IsModest(staged)) return nullptr;
    const Matrix terms = TransposedPanel(staged, space.staged[1]);
    const MapLoop multiply = ActiveLoops().map(Map::kMultiply, call_.dtype);
    for (int64_t row = 0; row < terms.rows; ++row) {
      Apply(multiply, terms.At(row), {terms.At(row), columns.At(row)}, 0, terms.cols);
    }
    const Matrix sums = NewPanel(call_.dtype, 1, terms.cols, space.expected);
    VisitLayerDType(call_.dtype, [&]<typename T>() {
      T one = 1;
      MultiplyGathered(sums, {reinterpret_cast<std::byte*>(&one), call_.dtype, 1, terms.rows, 0, 0},
                       terms, /*accumulate=*/false);
    });
    return sums.data;
  }

  bool AddBlock(Workspace& space, const AttentionCall::Head& head, int64_t block,
                const Sums& sums) const {
    const int64_t first = block * call_.height();
    const auto rows = [&](int k) { return head[k].Rows(first, call_.height()); };
    const bool is_given = head[kResult].data != nullptr;
    BlockScorer& scorer = space.scorer;
    const Matrix gradient = StageRows(rows(kGradient), call_.dtype, space.gradient);
    if (!IsModest(gradient) || !scorer.Multiply(call_, head, block) ||
        !(is_given ? scorer.WeighBy(head[kLogTotals].Cols(first, call_.height()))
                   : scorer.Weigh(call_, {}))) {
      return false;
    }
    const Matrix columns = TransposedPanel(gradient, space.columns);
    const void* expected = is_given ? Expected(space, rows(kResult), columns) : nullptr;
    if (is_given && expected == nullptr) return false;

    const Matrix& weights = scorer.scores;
    MultiplyGathered(sums.of_values.Rows(0, weights.rows), weights, gradient, /*accumulate=*/true);
    Matrix slopes = weights;
    slopes.data = space.slopes.Get(call_.keys() * slopes.row_stride);
    MultiplyGathered(slopes, scorer.values, columns, /*accumulate=*/false);
    ThroughWeights(slopes, weights, call_.scale, expected);
    MultiplyGathered(sums.of_keys.Rows(0, slopes.rows), slopes, scorer.queries,
                     /*accumulate=*/true);
    MultiplyInto(rows(kOfQuery), slopes.Transposed(), scorer.keys, space.staged[0]);
    return true;
  }

  const AttentionCall call_;
  const KrValue* results_;
  int64_t parts_ = 1;
  Tensor sums_;
  std::atomic<bool> is_ordinary_ = true;
};

void AttentionGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (!AttentionBackward(args, results).Run()) LeaveToDecomposition("such operands or masks");
}

}  // namespace

void RegisterAttentionGradient(const Registrar& registrar) {
  registrar.DeviceKernel("attention_gradient", kDevice, 14, kKernel<AttentionGradient>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
