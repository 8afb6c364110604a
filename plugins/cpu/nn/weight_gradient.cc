// The kernel of conv_weight_gradient. It reads the windows where they lie in a channels-last copy
// of the input, and its sums run over positions: the windows of all the images.
#include <bit>
#include <vector>

#include "libs/loops/deviations.h"
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/nn/volumes.h"

namespace keyrail::cpu {
namespace {

struct WeightGradientJob {
  WeightGradientJob(const KrValue* args, const KrTensor* result)
      : dtype(LayerDType(result)),
        rank(RankOf(result) - 2),
        in(args[0].as.tensor, rank),
        out(args[1].as.tensor, rank),
        windows(WindowsOf(ShapeOf(result), args[3], args[4], args[5])),
        taps(result, rank),
        groups(args[6].as.i),
        inputs(in.channels / groups),
        outputs(out.channels / groups),
        positions(out.images * out.area()) {}

  // Where a tap of the window at a place reads.
  Triple Source(const Triple& place, const Triple& tap) const {
    return {windows[0].Source(place[0], tap[0]), windows[1].Source(place[1], tap[1]),
            windows[2].Source(place[2], tap[2])};
  }

  KrDType dtype;
  int rank;
  Volumes in;
  Volumes out;
  Windows windows;
  Volumes taps;
  int64_t groups;
  int64_t inputs;  // Of a group.
  int64_t outputs;
  int64_t positions;
};

// A tile of the transposed result has a row for each tap of some inputs, and a column for each of
// some outputs. If tiles are few, the positions are cut into parts that are added up at the end.
class WeightGradientByTiles {
 public:
  WeightGradientByTiles(const WeightGradientJob& job, const KrValue* args, const KrTensor* result)
      : job_(job),
        // With enough inputs, each tap is a product of its own, which leaves out the padding.
        is_by_tap_(job.inputs >= 24),
        x_(args[0].as.tensor, job.rank, job.dtype, is_by_tap_ ? nullptr : &job.windows),
        gradient_(RowMajor(args[1].as.tensor, job.dtype)),
        result_(RowsOf(result, job.inputs * job.taps.area())),
        height_(EvenPart(job.inputs, std::max<int64_t>(768 / job.taps.area(), 6), 6)),
        width_(EvenPart(job.outputs, 64, 16)),
        down_(CeilDiv(job.inputs, height_)),
        across_(CeilDiv(job.outputs, width_)),
        stride_(OddLines(width_ * ItemSize(job.dtype))) {
    const Triple corner = job.Source({}, {});
    for (int64_t c = 0; c < height_; ++c) {
      for (int64_t tap = 0; tap < (is_by_tap_ ? 1 : job.taps.area()); ++tap) {
        const int64_t to_tap = x_.OffsetOf(job.Source({}, job.taps.PlaceOf(tap)));
        rows_.push_back({c * ItemSize(job.dtype) + to_tap - x_.OffsetOf(corner),
                         (c * job.taps.area() + tap) * stride_});
      }
    }
  }

  // False if the padding that it left out would have met a gradient that is not finite.
  bool Run() {
    const int64_t tiles = job_.groups * across_ * down_;
    const int64_t work = height_ * job_.taps.area() * width_ / 8;  // For each position.
    const int64_t tasks = std::clamp<int64_t>(tiles * work / 4096 * job_.positions / 1024, 4, 64);
    parts_ = std::bit_ceil<uint64_t>(
        std::min(CeilDiv(tasks, tiles), std::max<int64_t>(job_.positions / 512, 1)));
    if (parts_ > 1) sums_ = NewBuffer(KR_DTYPE_UINT8, tiles * parts_ * TileBytes());
    ParallelForEach<Workspace>(tiles * parts_, work * (job_.positions / parts_),
                               [&](Workspace& space, int64_t i) { RunPart(space, i); });
    if (parts_ == 1 || !is_finite_) return is_finite_;
    const int64_t strips = CeilDiv(height_ * job_.taps.area(), kStrip);
    ParallelFor(tiles * strips, parts_ * kStrip * width_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Matrix whole = ResultOf(i / strips);
        if (i % strips * kStrip >= whole.cols) continue;
        const Matrix to = whole.Cols(i % strips * kStrip, kStrip);
        const Matrix total =
            SumsLike(to, SharedSums(i / strips * parts_)).Shifted(i % strips * kStrip * stride_);
        for (int64_t part = 1; part < parts_; ++part) {
          AddMatrix(total, total.Shifted(part * TileBytes()));
        }
        Transpose(to, total);
      }
    });
    return true;
  }

 private:
  static constexpr int64_t kStrip = 32;

  struct Window {
    int64_t offset;
    Triple corner;
  };
  struct Workspace {
    Scratch sums;
    Scratch panel;
    std::vector<Window> windows;
    std::vector<Places> terms;
  };

  int64_t TileBytes() const { return height_ * job_.taps.area() * stride_; }
  std::byte* SharedSums(int64_t index) const {
    return DataOf<std::byte>(sums_.get()) + index * TileBytes();
  }
  int64_t GroupOf(int64_t tile) const { return tile / down_ / across_; }
  int64_t FirstOutput(int64_t tile) const { return tile / down_ % across_ * width_; }
  Matrix ResultOf(int64_t tile) const {
    const int64_t cols = height_ * job_.taps.area();
    return result_.Rows(GroupOf(tile) * job_.outputs, job_.outputs)
        .Block(FirstOutput(tile), tile % down_ * cols, width_, cols);
  }
  Matrix SumsLike(const Matrix& result, std::byte* data) const {
    return {data, job_.dtype, result.cols, result.rows, stride_, ItemSize(job_.dtype)};
  }

  void ListWindows(std::vector<Window>& windows, int64_t first, int64_t count) const {
    windows.resize(count);
    int64_t image = first / job_.out.area();
    Triple place = job_.out.PlaceOf(first % job_.out.area());
    for (Window& window : windows) {
      window.corner = job_.Source(place, {});
      window.offset = image * x_.image_stride + x_.OffsetOf(window.corner);
      if (job_.out.Advance(place)) ++image;
    }
  }

  // False if it left out a window, whose tap reads padding.
  bool ListTerms(Workspace& space, int64_t tap, int64_t panel_stride) const {
    Triple shift = job_.taps.PlaceOf(tap);
    for (int axis = 0; axis < 3; ++axis) shift[axis] *= job_.windows[axis].dilation;
    const int64_t offset = x_.OffsetOf(shift);
    const Triple sizes = job_.in.sizes;
    const bool takes_all = !is_by_tap_;
    space.terms.resize(space.windows.size());
    Places* next = space.terms.data();
    int64_t in_panel = 0;
    for (const Window& w : space.windows) {
      const auto is_inside = [&](int axis) -> int {
        return static_cast<uint64_t>(w.corner[axis] + shift[axis]) <
               static_cast<uint64_t>(sizes[axis]);
      };
      *next = {w.offset + offset, in_panel};
      next += (is_inside(0) & is_inside(1) & is_inside(2)) | takes_all;
      in_panel += panel_stride;
    }
    space.terms.resize(next - space.terms.data());
    return space.terms.size() == space.windows.size();
  }

  void RunPart(Workspace& space, int64_t index) {
    const int64_t tile = index / parts_;
    const Matrix result = ResultOf(tile);
    const Matrix sums =
        SumsLike(result, parts_ > 1 ? SharedSums(index) : space.sums.Get(TileBytes()));
    const int64_t output = GroupOf(tile) * job_.outputs + FirstOutput(tile);
    const int64_t input = GroupOf(tile) * job_.inputs + tile % down_ * height_;
    const int64_t products = is_by_tap_ ? job_.taps.area() : 1;
    const int64_t begin = job_.positions * (index % parts_) / parts_;
    const int64_t end = job_.positions * (index % parts_ + 1) / parts_;
    const int64_t depth = end - begin <= 256 ? end - begin : EvenPart(end - begin, 128, 16);
    const Matrix room = NewPanel(job_.dtype, depth, sums.cols, space.panel);
    for (int64_t first = begin; first < end; first += depth) {
      const Matrix panel = room.Rows(0, end - first);
      ForEachImagePart(gradient_.get(), job_.out, first, panel.rows,
                       [&](int64_t row, const Matrix& part) {
                         Transpose(panel.Rows(row, part.cols), part.Rows(output, panel.cols));
                       });
      ListWindows(space.windows, first, panel.rows);
      bool is_whole = true;
      for (int64_t tap = 0; tap < products; ++tap) {
        is_whole &= ListTerms(space, tap, panel.row_stride);
        MultiplyGathered(
            {job_.dtype, sums.At(tap), x_.origin + input * ItemSize(job_.dtype), panel.data,
             std::span(rows_).first(sums.rows / products), space.terms, sums.cols},
            /*accumulate=*/first > begin);
      }
      if (!is_whole && !IsWithin(panel, INFINITY)) is_finite_ = false;
    }
    if (parts_ == 1) Transpose(result, sums);
  }

  const WeightGradientJob& job_;
  const bool is_by_tap_;
  const ChannelsLast x_;
  const Tensor gradient_;
  const Matrix result_;
  const int64_t height_;  // The inputs of a tile.
  const int64_t width_;   // Its outputs.
  const int64_t down_;
  const int64_t across_;
  const int64_t stride_;
  std::vector<Places> rows_;
  int64_t parts_ = 1;
  Tensor sums_;
  std::atomic<bool> is_finite_ = true;
};

// For groups of one input and one output, where a vector holds several groups.
void WeightGradientOfEachChannel(const WeightGradientJob& job, const KrValue* args,
                                 const KrTensor* result) {
  const ChannelsLast x(args[0].as.tensor, job.rank, job.dtype, &job.windows);
  const ChannelsLast gradient(args[1].as.tensor, job.rank, job.dtype);
  const int64_t length = job.out.sizes[2];
  const int64_t lines = job.positions / length;
  const int64_t taps = job.taps.area();
  const int64_t parts = std::clamp<int64_t>(job.positions / 256, 1, std::min<int64_t>(lines, 256));
  // Each part has a row for each tap, and one for the loop's second sum, which is not needed.
  const Tensor buffer = NewBuffer(job.dtype, parts * (taps + 1) * job.groups);
  const auto sums = [&](int64_t part) {
    return RowsOf(buffer.get(), job.groups).Rows(part * (taps + 1), taps + 1);
  };
  const auto along_line = [&](std::byte* first, int64_t stride) -> Matrix {
    return {first, job.dtype, length, job.groups, stride, ItemSize(job.dtype)};
  };
  ParallelFor(parts, job.positions / parts * taps * job.groups, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      FillWithZeros(sums(part));
      for (int64_t line = lines * part / parts; line < lines * (part + 1) / parts; ++line) {
        const int64_t image = line * length / job.out.area();
        const Triple place = job.out.PlaceOf(line * length % job.out.area());
        const Matrix g =
            along_line(gradient.origin + image * gradient.image_stride + gradient.OffsetOf(place),
                       gradient.strides[2]);
        Triple tap = {};
        for (int64_t i = 0; i < taps; ++i, job.taps.Advance(tap)) {
          const Matrix read =
              along_line(x.origin + image * x.image_stride + x.OffsetOf(job.Source(place, tap)),
                         x.strides[2] * (length > 1 ? job.windows[2].stride : 1));
          AddParameterGradients(sums(part).At(i), sums(part).At(taps), {read, 0, g}, {1, 0});
        }
      }
    }
  });
  for (int64_t part = 1; part < parts; ++part) AddMatrix(sums(0), sums(part));
  Transpose(RowsOf(result, taps), sums(0).Rows(0, taps));
}

void ConvWeightGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const WeightGradientJob job(args, results[0].as.tensor);
  const bool is_depthwise = job.inputs == 1 && job.outputs == 1 && job.groups >= 4;
  if (job.positions == 0 || (job.outputs < 4 && !is_depthwise)) {
    LeaveToDecomposition("so few outputs or windows");
  }
  const DenseResult result(results[0], job.dtype);
  if (is_depthwise) {
    WeightGradientOfEachChannel(job, args, result.get());
  } else if (!WeightGradientByTiles(job, args, result.get()).Run()) {
    LeaveToDecomposition("a gradient that is not finite");
  }
  result.Finish();
}

}  // namespace

void RegisterWeightGradient(const Registrar& registrar) {
  registrar.DeviceKernel("conv_weight_gradient", kDevice, 7, kKernel<ConvWeightGradient>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
