// Kernels of the layers that take integer labels: embedding_bag and cross_entropy.
#include <optional>
#include <span>
#include <vector>

#include "plugins/cpu/layers.h"
#include "plugins/cpu/libraries.h"
#include "plugins/cpu/map.h"

namespace keyrail::cpu {
namespace {

// An integer tensor's elements in row-major order.
class Labels {
 public:
  explicit Labels(KrTensor* given)
      : dense_(RowMajor(given, KR_DTYPE_INT64)), signed_(DTypeOf(given) != KR_DTYPE_UINT64) {}

  int64_t size() const { return dense_->numel; }
  int64_t operator[](int64_t i) const { return DataOf<int64_t>(dense_.get())[i]; }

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

// The processor cannot foresee where a row starts, but follows a long one by itself.
void PrefetchRow(const Matrix& table, int64_t row) {
  const int64_t per_line = kCacheLine / ItemSize(table.dtype);
  for (int64_t col = 0; col < std::min(table.cols, 8 * per_line); col += per_line) {
    __builtin_prefetch(table.At(row, col));
  }
}

// Rows are added one after another, so a larger bag needs more digits.
constexpr int64_t kSmallBag = 64;

// The rows of a small bag, to be added up in one pass straight from the table.
template <typename T>
class SmallBag {
 public:
  void Take(const void* row, double factor) {
    rows_[count_] = row;
    factors_[count_++] = static_cast<T>(factor);
  }

  // Returns the number of rows.
  int64_t SumInto(const Matrix& total) const {
    const T start = -T{0};
    ActiveLoops().layer[total.dtype].weighted_sum(total.data, &start, rows_, factors_, count_,
                                                  total.cols);
    return count_;
  }

 private:
  const void* rows_[kSmallBag];
  T factors_[kSmallBag];
  int64_t count_ = 0;
};

void EmbeddingBag(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  constexpr int64_t kAhead = 8;
  constexpr int64_t kBagAhead = 32;  // A small bag reads all its rows at once.
  const Matrix out = FirstMatrix(results[0].as.tensor);
  const KrDType narrow = LayerDType(results[0].as.tensor);
  const Matrix table = FirstMatrix(args[1].as.tensor);
  const Labels indices(args[0].as.tensor);
  indices.CheckBelow(table.rows, "index");
  const std::vector<int64_t> bounds = BagBounds(args, out.rows);
  if (out.rows == 0 || out.cols == 0) return;
  const std::string_view mode = StringOf(args[3]);
  const Tensor factors =
      args[4].tag != KR_NONE ? RowMajor(args[4].as.tensor, KR_DTYPE_FLOAT64) : Tensor();
  const int64_t padding =
      args[6].tag != KR_NONE ? args[6].as.i + (args[6].as.i < 0 ? table.rows : 0) : -1;

  const Loops& loops = ActiveLoops();
  const int64_t work = (indices.size() / out.rows + 1) * (out.cols + 16);
  ParallelFor(out.rows, work, [&](int64_t begin, int64_t end) {
    Scratch scratch[3];
    for (int64_t bag = begin; bag < end; ++bag) {
      const bool large = bounds[bag + 1] - bounds[bag] > kSmallBag && mode != "max";
      const KrDType dtype = large ? KrDType{KR_DTYPE_FLOAT64} : narrow;
      const auto with_number = [&](Map op, void* to, const void* from, double number) {
        const auto single = static_cast<float>(number);
        const void* operand =
            dtype == KR_DTYPE_FLOAT32 ? static_cast<const void*>(&single) : &number;
        Apply(loops.map(op, dtype), to, {from, operand}, 0b10, out.cols);
      };
      const MapLoop combine = loops.map(mode == "max" ? Map::kMaximum : Map::kAdd, dtype);
      const Matrix total = StageOutput(out.Rows(bag, 1), dtype, scratch[0]);
      int64_t count = 0;
      const bool one_pass = !large && mode != "max" && table.HasDenseRowsOf(dtype);
      if (one_pass) {
        VisitLayerDType(dtype, [&]<typename T>() {
          SmallBag<T> small;
          for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
            if (i + kBagAhead < indices.size()) PrefetchRow(table, indices[i + kBagAhead]);
            if (indices[i] == padding) continue;
            small.Take(table.At(indices[i]), factors ? DataOf<double>(factors.get())[i] : 1);
          }
          count = small.SumInto(total);
        });
      }
      for (int64_t i = bounds[bag]; i < bounds[bag + 1] && !one_pass; ++i) {
        if (i + kAhead < indices.size()) PrefetchRow(table, indices[i + kAhead]);
        if (indices[i] == padding) continue;
        Matrix row = StageInput(table.Rows(indices[i], 1), dtype, scratch[1]);
        if (factors) {
          const Matrix scaled = NewMatrix(dtype, 1, out.cols, scratch[2]);
          with_number(Map::kMultiply, scaled.data, row.data, DataOf<double>(factors.get())[i]);
          row = scaled;
        }
        if (count++ == 0) {
          CopyMatrix(total, row);
        } else {
          Apply(combine, total.data, {total.data, row.data}, 0, out.cols);
        }
      }
      if (count == 0) FillWithZeros(total);
      if (count > 1 && mode == "mean") {
        with_number(Map::kDivide, total.data, total.data, static_cast<double>(count));
      }
      FinishOutput(out.Rows(bag, 1), total);
    }
  });
}

// The samples of the logits and of the target, whose classes lie along one axis.
struct Samples {
  Nest<2> nest;
  Matrix logits;  // Of the first sample.
  Matrix probabilities;

  // `target` is null for labels.
  Samples(const KrTensor* in, const KrTensor* target) {
    const int axis = RankOf(in) > 1 ? 1 : 0;
    const KrTensor* other = target != nullptr ? target : in;
    for (int i = 0; i < RankOf(in); ++i) {
      if (i != axis) nest.Push({in->dl.shape[i], {ByteStride(in, i), ByteStride(other, i)}});
    }
    nest.Coalesce();
    const auto line = [axis](const KrTensor* x) -> Matrix {
      return {DataOf<std::byte>(x), DTypeOf(x), 1, x->dl.shape[axis], 0, ByteStride(x, axis)};
    };
    logits = line(in);
    probabilities = line(other);
  }
};

// Each sample's loss, or 0 if it is ignored. `weights` has one element for each class.
template <typename T>
void FindLosses(const KrValue* args, KrDType dtype, const Samples& samples,
                const std::optional<Labels>& labels, std::span<const double> weights,
                std::span<double> losses) {
  const auto classes = std::ssize(weights);
  if (classes == 0) return;
  const double smoothing = args[5].as.f;
  const auto log_softmax = ActiveLoops().layer[dtype].log_softmax;
  ParallelFor(std::ssize(losses), 8 * classes + 64, [&](int64_t begin, int64_t end) {
    Scratch scratch[2];
    T* logs = NewMatrix(dtype, 1, classes, scratch[0]).At<T>(0);
    for (int64_t i = begin; i < end; ++i) {
      if (labels && (*labels)[i] == args[3].as.i) continue;
      const auto [to_logits, to_target] = samples.nest.OffsetsAt(i);
      log_softmax(logs, StageInput(samples.logits.Shifted(to_logits), dtype, scratch[1]).data,
                  classes);
      double gain = 0;
      if (labels) {
        gain = weights[(*labels)[i]] * logs[(*labels)[i]];
      } else {
        const Matrix given =
            StageInput(samples.probabilities.Shifted(to_target), dtype, scratch[1]);
        for (int64_t c = 0; c < classes; ++c) gain += weights[c] * logs[c] * given.At<T>(0)[c];
      }
      losses[i] -= (1 - smoothing) * gain;
      if (smoothing == 0) continue;
      double spread = 0;
      for (int64_t c = 0; c < classes; ++c) spread += weights[c] * logs[c];
      losses[i] -= smoothing * spread / static_cast<double>(classes);
    }
  });
}

double Total(std::span<double> values) {
  double total = 0;
  if (values.empty()) return total;
  ActiveLoops()
      .fold(Fold::kSum, KR_DTYPE_FLOAT64)
      .rows(Matrix::Dense(values.data(), KR_DTYPE_FLOAT64, 1, std::ssize(values)), 0,
            {&total, nullptr});
  return total;
}

void CrossEntropy(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  KrTensor* target = args[1].as.tensor;
  const Samples samples(args[0].as.tensor, IsInexact(DTypeOf(target)) ? target : nullptr);
  const int64_t classes = samples.logits.cols;
  std::optional<Labels> labels;
  if (!IsInexact(DTypeOf(target)))
    labels.emplace(target).CheckBelow(classes, "label", args[3].as.i);
  const auto as_row = [](std::vector<double>& values) {
    return Matrix::Dense(values.data(), KR_DTYPE_FLOAT64, 1, std::ssize(values));
  };
  std::vector<double> weights(classes, 1);
  if (args[2].tag != KR_NONE) CopyMatrix(as_row(weights), RepeatedRow(args[2].as.tensor, 1));
  std::vector<double> values(samples.nest.count());
  VisitLayerDType(LayerDType(out), [&]<typename T>() {
    FindLosses<T>(args, LayerDType(out), samples, labels, weights, values);
  });

  const Matrix result = Matrix::Dense(kr_tensor_data(out), DTypeOf(out), 1, out->numel);
  if (StringOf(args[4]) == "none") return CopyMatrix(result, as_row(values));
  double loss = Total(values);
  if (StringOf(args[4]) == "mean") {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = !labels ? 1 : ((*labels)[i] == args[3].as.i ? 0 : weights[(*labels)[i]]);
    }
    loss /= Total(values);
  }
  CopyMatrix(result, Matrix::Dense(&loss, KR_DTYPE_FLOAT64, 1, 1));
}

}  // namespace

void RegisterLookups(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS;
  registrar.DeviceKernel("embedding_bag", kDevice, 7, kKernel<EmbeddingBag>, kFlags);
  registrar.DeviceKernel("cross_entropy", kDevice, 6, kKernel<CrossEntropy>, kFlags);
}

}  // namespace keyrail::cpu
