#include "plugins/cpu/nn/gathering.h"

#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/nn/convolution.h"
#include "plugins/cpu/nn/volumes.h"

namespace keyrail::cpu {
namespace {

// Each set of taps has a list of terms, and larger windows have too many sets.
constexpr int64_t kMostGatheredTaps = 256;
// The rows of an image of up to so many places make poor vectors.
constexpr int64_t kSmallImage = 64;

// Along one axis, the taps of a place that read inside the input are evenly spaced.
struct TapsAlongAxis {
  struct Set {
    int64_t first = 0;
    int64_t count = 0;

    auto operator<=>(const Set&) const = default;
  };

  TapsAlongAxis(const strided::Window& w, int64_t inputs, int64_t outputs, bool is_transposed)
      : period(is_transposed ? w.stride / std::gcd(w.stride, w.dilation) : 1),
        step(is_transposed ? -w.dilation * period / w.stride : w.dilation),
        sources(outputs),
        kinds(outputs) {
    std::vector<Set> found(outputs);
    for (int64_t tap = 0; tap < w.taps; ++tap) {
      const strided::Span windows =
          is_transposed ? w.Inside({0, inputs}, tap, outputs) : w.Inside({0, outputs}, tap, inputs);
      for (int64_t i = windows.begin; i < windows.end; ++i) {
        const int64_t place = is_transposed ? w.Source(i, tap) : i;
        if (found[place].count++ > 0) continue;
        found[place].first = tap;
        sources[place] = is_transposed ? i : w.Source(i, tap);
      }
    }
    std::map<Set, int64_t> numbers;
    for (int64_t place = 0; place < outputs; ++place) {
      const auto [entry, is_new] = numbers.try_emplace(found[place], sets.size());
      if (is_new) sets.push_back(found[place]);
      kinds[place] = entry->second;
    }
  }

  int64_t period;  // From one tap of a set to the next.
  int64_t step;    // The same, in the input.
  std::vector<Set> sets;
  std::vector<int64_t> sources;  // For each place, what its first tap reads.
  std::vector<int64_t> kinds;    // And which set it has.
};

// A task takes some of the outputs at a run of positions, which number the places of all images.
class Gatherer {
 public:
  Gatherer(const KrValue* args, const KrTensor* result, bool is_transposed)
      : is_transposed_(is_transposed),
        dtype_(DTypeOf(result)),
        rank_(RankOf(args[1].as.tensor) - 2),
        x_(args[0].as.tensor, rank_, dtype_),
        weight_(RowMajor(args[1].as.tensor, dtype_)),
        bias_(args[2].tag != KR_NONE ? RowMajor(args[2].as.tensor, dtype_) : nullptr),
        result_(result),
        out_(result, rank_),
        groups_(args[6].as.i),
        inputs_(Volumes(args[0].as.tensor, rank_).channels / groups_),
        outputs_(out_.channels / groups_),
        taps_(Volumes(weight_.get(), rank_).area()),
        width_(EvenPart(outputs_, 64, 16)),
        stride_(OddLines(width_ * ItemSize(dtype_))),
        // A packed part of the weight stays in the second-level cache.
        depth_(EvenPart(inputs_, std::max<int64_t>(1152 / taps_, 1))) {
    const Windows windows =
        WindowsOf(ShapeOf(weight_.get()), args[3], args[4], args[is_transposed ? 7 : 5]);
    const Volumes in(args[0].as.tensor, rank_);
    for (int axis = 0; axis < 3; ++axis) {
      axes_.emplace_back(windows[axis], in.sizes[axis], out_.sizes[axis], is_transposed);
      checks_weight_ |= !is_transposed && windows[axis].before + windows[axis].after > 0;
    }
    for (const auto& deep : axes_[0].sets) {
      for (const auto& down : axes_[1].sets) {
        for (const auto& across : axes_[2].sets) ListTerms({deep, down, across}, windows);
      }
    }
  }

  bool Run() {
    const int64_t positions = out_.images * out_.area();
    const int64_t panels = groups_ * CeilDiv(outputs_, width_);
    // A weight that is packed again for each run needs longer runs to make up for it.
    height_ = EvenPart(positions, depth_ < inputs_ ? 768 : 256, 16);
    while (height_ > 64 && panels * CeilDiv(positions, height_) < 2 * NumThreads()) {
      height_ = EvenPart(positions, height_ / 2, 16);
    }
    runs_ = CeilDiv(positions, height_);
    ParallelForEach<Workspace>(panels * runs_, (1 + height_ / 8) * inputs_ * taps_ * width_,
                               [&](Workspace& space, int64_t i) { RunTask(space, i); });
    return is_finite_;
  }

 private:
  struct Workspace {
    Scratch sums;
    Scratch weight;
    int64_t held = -1;                      // Which part of the weight.
    std::vector<std::vector<Places>> rows;  // For each set of taps.
  };

  void ListTerms(const std::array<TapsAlongAxis::Set, 3>& sets, const Windows& windows) {
    std::vector<Places>& terms = terms_.emplace_back();
    const int64_t count = sets[0].count * sets[1].count * sets[2].count;
    terms.resize(count * depth_);
    for (int64_t i = 0; i < count; ++i) {
      const Triple index = {i / sets[2].count / sets[1].count, i / sets[2].count % sets[1].count,
                            i % sets[2].count};
      int64_t tap = 0;
      int64_t offset = 0;
      for (int axis = 0; axis < 3; ++axis) {
        tap = tap * windows[axis].taps + sets[axis].first + index[axis] * axes_[axis].period;
        offset += index[axis] * axes_[axis].step * x_.strides[axis];
      }
      for (int64_t k = 0; k < depth_; ++k) {
        terms[k * count + i] = {offset + k * ItemSize(dtype_), (k * taps_ + tap) * stride_};
      }
    }
  }

  void ListRows(std::vector<std::vector<Places>>& rows, int64_t first, int64_t count) const {
    rows.resize(terms_.size());
    for (std::vector<Places>& each : rows) each.clear();
    int64_t image = first / out_.area();
    Triple place = out_.PlaceOf(first % out_.area());
    for (int64_t row = 0; row < count; ++row) {
      int64_t kind = 0;
      int64_t offset = image * x_.image_stride;
      for (int axis = 0; axis < 3; ++axis) {
        kind = kind * std::ssize(axes_[axis].sets) + axes_[axis].kinds[place[axis]];
        offset += axes_[axis].sources[place[axis]] * x_.strides[axis];
      }
      rows[kind].push_back({offset, row * stride_});
      if (out_.Advance(place)) ++image;
    }
  }

  // `to` gets a row for each tap of the inputs from `input` on, and a column for each output.
  void Pack(const Matrix& to, int64_t group, int64_t input, int64_t output) {
    if (VectorBytes(dtype_, to.cols) != to.cols * ItemSize(dtype_)) {
      std::fill_n(to.data, to.rows * stride_, std::byte{});
    }
    if (!is_transposed_) {
      const Matrix all = RowsOf(weight_.get(), inputs_ * taps_);
      Transpose(to, all.Block(group * outputs_ + output, input * taps_, to.cols, to.rows));
    } else if (taps_ == 1) {
      const Matrix all = RowsOf(weight_.get(), outputs_);
      CopyMatrix(to, all.Block(group * inputs_ + input, output, to.rows, to.cols));
    } else {
      const Matrix all = RowsOf(weight_.get(), taps_);
      for (int64_t row = 0, k = group * inputs_ + input; row < to.rows; row += taps_, ++k) {
        Transpose(to.Rows(row, taps_), all.Rows(k * outputs_ + output, to.cols));
      }
    }
    if (checks_weight_ && !IsWithin(to, INFINITY)) is_finite_ = false;
  }

  void RunTask(Workspace& space, int64_t index) {
    const int64_t panel = index / runs_;
    const int64_t group = panel / CeilDiv(outputs_, width_);
    const int64_t output = panel % CeilDiv(outputs_, width_) * width_;
    const int64_t first = index % runs_ * height_;
    const auto in_scratch = [&](Scratch& scratch, int64_t rows) -> Matrix {
      return {scratch.Get(rows * stride_),         dtype_,  rows,
              std::min(width_, outputs_ - output), stride_, ItemSize(dtype_)};
    };
    const Matrix sums = in_scratch(space.sums, height_).Rows(0, out_.images * out_.area() - first);
    const Matrix packed = in_scratch(space.weight, depth_ * taps_);
    ListRows(space.rows, first, sums.rows);
    for (int64_t input = 0; input < inputs_; input += depth_) {
      const int64_t depth = std::min(depth_, inputs_ - input);
      if (const int64_t part = panel * inputs_ + input; std::exchange(space.held, part) != part) {
        Pack(packed.Rows(0, depth * taps_), group, input, output);
      }
      const std::byte* x = x_.origin + (group * inputs_ + input) * ItemSize(dtype_);
      for (size_t kind = 0; kind < terms_.size(); ++kind) {
        const auto terms = std::span(terms_[kind]).first(terms_[kind].size() / depth_ * depth);
        if (space.rows[kind].empty() || (terms.empty() && input > 0)) continue;
        MultiplyGathered({dtype_, sums.data, x, packed.data, space.rows[kind], terms, sums.cols},
                         /*accumulate=*/input > 0);
      }
    }
    const int64_t channel = group * outputs_ + output;
    if (bias_) AddMatrix(sums, RepeatedRow(bias_.get(), sums.rows).Cols(channel, sums.cols));
    ForEachImagePart(result_, out_, first, sums.rows, [&](int64_t row, const Matrix& part) {
      Transpose(part.Rows(channel, sums.cols), sums.Rows(row, part.cols));
    });
  }

  const bool is_transposed_;
  const KrDType dtype_;
  const int rank_;
  const ChannelsLast x_;
  const Tensor weight_;
  const Tensor bias_;  // Or null.
  const KrTensor* result_;
  const Volumes out_;
  const int64_t groups_;
  const int64_t inputs_;  // Of a group.
  const int64_t outputs_;
  const int64_t taps_;
  const int64_t width_;  // The outputs of a task.
  const int64_t stride_;
  const int64_t depth_;  // The inputs that are packed at a time.
  int64_t height_ = 0;   // The positions of a task. No sum's order depends on it.
  int64_t runs_ = 0;
  std::vector<TapsAlongAxis> axes_;
  std::vector<std::vector<Places>> terms_;  // For each set of taps.
  bool checks_weight_ = false;
  std::atomic<bool> is_finite_ = true;
};

bool SuitsGathering(const KrValue* args, const KrTensor* result) {
  const KrTensor* weight = args[1].as.tensor;
  const int rank = RankOf(weight) - 2;
  // A vector holds the outputs of one group.
  return weight->numel > 0 && Volumes(result, rank).channels >= 8 * args[6].as.i &&
         Volumes(weight, rank).area() <= kMostGatheredTaps;
}

bool Gather(const KrValue* args, const KrValue& given, bool is_transposed) {
  const DenseResult result(given, LayerDType(given.as.tensor));
  if (!Gatherer(args, result.get(), is_transposed).Run()) return false;
  result.Finish();
  return true;
}

// With unit strides, the transpose is a convolution by the mirrored filters.
bool TryWinogradForTranspose(const KrValue* args, const KrTensor* out) {
  const KrTensor* given = args[1].as.tensor;
  if (RankOf(given) != 4 || Volumes(out, 2).area() <= kSmallImage) return false;
  Windows windows = WindowsOf(ShapeOf(given), args[3], args[4], args[7]);
  for (Window& w : std::span(windows).last(2)) {
    if (std::max(w.before, w.after) >= w.taps) return false;
    w.before = w.taps - 1 - w.before;
    w.after = w.taps - 1 - w.after;
  }
  const int64_t inputs = given->dl.shape[0];
  const int64_t taps = windows[1].taps * windows[2].taps;
  const Matrix shape = Matrix::Dense(nullptr, LayerDType(out), given->dl.shape[1], inputs * taps);
  Convolution job = {args[0].as.tensor, TensorOf(args[2]), out,         shape,
                     windows[1],        windows[2],        args[6].as.i};
  if (!SuitsWinograd(job)) return false;
  const Tensor weight = RowMajor(args[1].as.tensor, KR_DTYPE_FLOAT32);
  const Tensor mirrored = NewBuffer(KR_DTYPE_FLOAT32, weight->numel);
  job.filters.data = DataOf<std::byte>(mirrored.get());
  ParallelFor(shape.rows, 2 * shape.cols, [&](int64_t begin, int64_t end) {
    for (int64_t output = begin; output < end; ++output) {
      for (int64_t input = 0; input < inputs; ++input) {
        const float* filter = DataOf<float>(weight.get()) + (input * shape.rows + output) * taps;
        std::reverse_copy(filter, filter + taps, job.filters.At<float>(output) + input * taps);
      }
    }
  });
  return ConvolveByWinograd(job);
}

// It makes its result, so that a call that it declines does not hold one for nothing.
void ConvTranspose(KrCall& call, const KrValue* args, KrValue* results) {
  Value planned;
  Check(api->infer(call.op, args, nullptr, planned.Out()));
  const KrTensor* plan = (*planned).as.tensor;
  if (!SuitsGathering(args, plan)) LeaveToDecomposition("so few outputs or so many taps");
  results[0] = kr_tensor(NewTensor(call.device, plan->layout).Release());
  if (plan->numel > 0 && !TryWinogradForTranspose(args, results[0].as.tensor)) {
    Gather(args, results[0], /*is_transposed=*/true);
  }
}

}  // namespace

bool TryToConvolveByGathering(const KrValue* args, const KrValue& result) {
  const Volumes out(result.as.tensor, 2);
  const KrTensor* weight = args[1].as.tensor;
  const bool has_gaps = strided::ForAxis(args[3], 1) > 1 && weight->dl.shape[3] > 1;
  // A batch makes up for the packing of the weight.
  return out.images > 1 && out.images * out.area() >= 32 &&
         (out.area() <= kSmallImage || has_gaps) &&
         std::min(weight->dl.shape[1], out.channels / args[6].as.i) >= 32 &&
         SuitsGathering(args, result.as.tensor) && Gather(args, result, /*is_transposed=*/false);
}

void RegisterTransposedConvolution(const Registrar& registrar) {
  registrar.DeviceKernel("conv_transpose", kDevice, 8, kKernel<ConvTranspose>,
                         KR_KERNEL_RAW_OPERANDS | KR_KERNEL_MAKES_RESULTS);
}

}  // namespace keyrail::cpu
