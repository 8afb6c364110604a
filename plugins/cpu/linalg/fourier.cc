// Kernels of the Fourier transforms. Lines that are short, or that lie side by side, are
// transformed a bundle at a time, and the others one by one.
#include <algorithm>
#include <cmath>

#include "libs/fourier/bundle_plan.h"
#include "libs/fourier/line_plan.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/lines.h"
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/linalg/fourier_plans.h"
#include "plugins/cpu/linalg/shared_copy.h"

namespace keyrail::cpu {
namespace {

using fourier::Strip;

double ScaleOf(const KrValue& given, bool inverse, int64_t points) {
  const std::string_view norm = given.tag == KR_NONE ? "backward" : StringOf(given);
  if (norm == "ortho") return 1 / std::sqrt(static_cast<double>(points));
  return (norm == "backward") == inverse ? 1 / static_cast<double>(points) : 1;
}

template <typename T>
class LineTransformer {
 public:
  LineTransformer(const fourier::Transform& transform, double scale)
      : loops_(fourier::BundleLoopsFor<T>(ActiveLoops().target)),
        transform_(transform),
        scale_(static_cast<T>(scale)) {}

  void Run(const Lines& lines, int64_t count) const {
    constexpr int64_t kShortestSplit = 256;      // Anything less could not fill the vectors.
    constexpr int64_t kLongestBundle = 1 << 15;  // A longer one would leave the cache.
    const Matrix& from = lines.from();
    const int64_t length = transform_.length;
    const bool side_by_side =
        from.rows >= 4 && std::abs(from.row_stride) < std::abs(from.col_stride);
    // About the length of the complex transform that does the work.
    const int64_t points = (transform_.real && length % 2 == 0 ? length / 2 : length) *
                           (fourier::HasSmallFactors(length) ? 1 : 2);
    const bool bundled = side_by_side ? length <= kLongestBundle : points < kShortestSplit;
    bundled ? RunBundles(lines) : RunOneByOne(lines, count);
  }

 private:
  static constexpr KrDType kReal = sizeof(T) == 4 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
  static constexpr KrDType kComplex = sizeof(T) == 4 ? KR_DTYPE_COMPLEX64 : KR_DTYPE_COMPLEX128;
  static constexpr int64_t kSize = sizeof(T);

  static bool IsStrip(const Matrix& lines) {
    return lines.dtype == kComplex && (lines.row_stride == 2 * kSize || lines.rows == 1);
  }
  static Strip StripOf(const Matrix& lines) {
    return {Strip::kComplex, lines.cols, lines.col_stride / kSize, lines.rows};
  }

  // Copies between lines and bundles, in either direction. Real lines go `step` apart.
  void CopyLines(const Matrix& lines, T* points, int64_t step, bool into_lines) const {
    const auto copy = [&](const Matrix& part, T* first, int64_t stride) {
      if (part.dtype == kReal && part.col_stride == kSize && part.rows == loops_.lanes &&
          part.cols >= fourier::kShortestRow<T>) {
        const int64_t row_step = part.row_stride / kSize;
        return into_lines ? loops_.write_rows(part.At<T>(0), row_step, first, stride, part.cols)
                          : loops_.read_rows(first, stride, part.At<T>(0), row_step, part.cols);
      }
      const Matrix lanes = {
          reinterpret_cast<std::byte*>(first), kReal, part.rows, part.cols, kSize, stride * kSize};
      into_lines ? CopyMatrix(part, lanes) : CopyMatrix(lanes, part);
    };
    if (KindOf(lines.dtype) != Kind::kComplex) return copy(lines, points, step);
    Matrix parts = lines;
    parts.dtype = lines.dtype == KR_DTYPE_COMPLEX64 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
    if (lines.HasDenseRows()) {
      parts.cols *= 2;
      parts.col_stride = ItemSize(parts.dtype);
      return copy(parts, points, loops_.lanes);
    }
    copy(parts, points, step);
    copy(parts.Shifted(ItemSize(parts.dtype)), points + loops_.lanes, step);
  }

  // These two conjugate for an inverse.
  void Load(T* points, const Matrix& from, int64_t step) const {
    const bool fills =
        from.rows == loops_.lanes && (KindOf(from.dtype) == Kind::kComplex || step == loops_.lanes);
    const int64_t filled = fills || IsStrip(from) ? from.cols : 0;
    std::fill(points + filled * step, points + transform_.inputs() * step, 0);
    const T sign = transform_.inverse ? -1 : 1;
    if (IsStrip(from)) return loops_.gather(points, from.At<T>(0), StripOf(from), sign);
    if (from.cols > 0) CopyLines(from, points, step, /*into_lines=*/false);
    if (transform_.inverse) loops_.scale(points, points, from.cols, {1, sign});
  }

  void Store(const Matrix& to, T* points, int64_t step) const {
    const fourier::Scale<T> scale = {scale_,
                                     transform_.inverse && !transform_.real ? -scale_ : scale_};
    if (IsStrip(to)) return loops_.scatter(to.At<T>(0), points, StripOf(to), scale);
    if (scale.imaginary != 1) loops_.scale(points, points, to.cols * step / loops_.bundle(), scale);
    CopyLines(to, points, step, /*into_lines=*/true);
  }

  void RunBundles(const Lines& lines) const {
    const auto plan = PlanFor<fourier::BundlePlan<T>>(loops_, transform_);
    const auto step = [&](bool is_signal) {
      return is_signal && transform_.real ? plan->real_step() : loops_.bundle();
    };
    const auto body = [&](const Matrix& to, const Matrix& from, Scratch& scratch, Scratch&) {
      T* points = reinterpret_cast<T*>(scratch.Get(2 * plan->room() * kSize));
      for (int64_t row = 0; row < to.rows; row += loops_.lanes) {
        Load(points, from.Block(row, 0, loops_.lanes, transform_.inputs()),
             step(!transform_.inverse));
        Store(to.Rows(row, loops_.lanes), plan->Run(points, points + plan->room()),
              step(transform_.inverse));
      }
    };
    constexpr int64_t kWorthABlock = 128;  // Points in each lane.
    lines.ForEachBlock(loops_.lanes * CeilDiv(kWorthABlock, transform_.length), /*cost=*/6, body);
  }

  // The lines with dense rows of the plan's dtype and length, in `room` unless they have them.
  Matrix Staged(const Matrix& from, KrDType dtype, std::byte* room) const {
    if (IsReady(from, dtype)) return from;
    const Matrix x = Matrix::Dense(room, dtype, from.rows, transform_.inputs());
    const int64_t taken = std::min(from.cols, x.cols);
    if (taken > 0) CopyOnThreads(x.Cols(0, taken), from.Cols(0, taken));
    for (int64_t row = 0; row < x.rows; ++row) {
      std::fill(x.At(row, taken), x.At(row, x.cols), std::byte{});
    }
    return x;
  }
  bool IsReady(const Matrix& from, KrDType dtype) const {
    return from.HasDenseRowsOf(dtype) && from.cols >= transform_.inputs();
  }

  void RunOneByOne(const Lines& lines, int64_t count) const {
    constexpr int64_t kWorthThreads = 1 << 15;
    constexpr int64_t kTooLongForOneThread = 1 << 18;
    const auto plan = PlanFor<fourier::LinePlan<T>>(loops_, transform_);
    const int64_t length = transform_.length;
    const bool shares =
        length >= kTooLongForOneThread || (length >= kWorthThreads && count < NumThreads());
    const KrDType in_dtype = transform_.real && !transform_.inverse ? kReal : kComplex;
    const KrDType out_dtype = transform_.real && transform_.inverse ? kReal : kComplex;
    // Strided lines are staged several at a time, so as to use the whole of each cache line.
    const bool strided = !lines.to().HasDenseRows() || !lines.from().HasDenseRows();
    const int64_t height =
        strided ? std::clamp<int64_t>((1 << 20) / length, 1, std::min<int64_t>(lines.to().rows, 8))
                : 1;
    const auto staging = [&](bool ready, int64_t cols, KrDType dtype) {
      return ready ? 0 : height * cols * ItemSize(dtype);
    };
    const int64_t work_bytes = plan->work_size() * kSize;
    const int64_t in_start = work_bytes + plan->between_size() * kSize;
    const int64_t out_start =
        in_start + staging(IsReady(lines.from(), in_dtype), transform_.inputs(), in_dtype);
    const int64_t bytes =
        out_start + staging(lines.to().HasDenseRowsOf(out_dtype), transform_.outputs(), out_dtype);
    // The device's allocator has huge pages ready, which the heap has not.
    const SizeVector shape = {bytes};
    const Tensor large =
        shares ? NewTensor(api->device_host(), MakeLayout(KR_DTYPE_UINT8, shape)) : Tensor();

    const auto body = [&](const Matrix& to, const Matrix& from, Scratch& scratch, Scratch&) {
      std::byte* memory = shares ? DataOf<std::byte>(large.get()) : scratch.Get(bytes);
      const auto share = [&](int64_t tasks, const fourier::Task<T>& task) {
        if (shares) {
          return ParallelForEach<Scratch>(tasks, length / tasks * 4, [&](Scratch& work, int64_t i) {
            task(i, reinterpret_cast<T*>(work.Get(work_bytes)));
          });
        }
        for (int64_t i = 0; i < tasks; ++i) task(i, reinterpret_cast<T*>(memory));
      };
      const Matrix x = Staged(from, in_dtype, memory + in_start);
      const Matrix y = to.HasDenseRowsOf(out_dtype)
                           ? to
                           : Matrix::Dense(memory + out_start, out_dtype, to.rows, to.cols);
      for (int64_t row = 0; row < y.rows; ++row) {
        plan->Run(y.At<T>(row), x.At<T>(row), scale_, reinterpret_cast<T*>(memory + work_bytes),
                  std::cref(share));
      }
      if (y.data != to.data) CopyOnThreads(to, y);
    };
    // With no cost, the lines take turns on this thread, and the pool is free for each one's tasks.
    lines.ForEachBlock(height, /*cost=*/shares ? 0 : 6, body);
  }

  const fourier::BundleLoops<T>& loops_;
  fourier::Transform transform_;
  T scale_;
};

template <bool kInverse, bool kReal>
void Transform(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], x);
  const int64_t given = args[1].tag == KR_INT ? args[1].as.i : x->dl.shape[axis];
  const fourier::Transform transform = {kInverse ? out->dl.shape[axis] : given, kInverse, kReal};
  const double scale = ScaleOf(args[3], kInverse, transform.length);
  if (transform.length > kWorkPerThread / 16) api->yield();
  const Lines lines(out, x, axis);
  const int64_t count = out->numel / transform.outputs();
  if (DTypeOf(out) == KR_DTYPE_FLOAT32 || DTypeOf(out) == KR_DTYPE_COMPLEX64) {
    LineTransformer<float>(transform, scale).Run(lines, count);
  } else {
    LineTransformer<double>(transform, scale).Run(lines, count);
  }
}

}  // namespace

void RegisterFourier(const Registrar& registrar) {
  registrar.DeviceKernel("fft", kDevice, 4, kKernel<Transform<false, false>>,
                         KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("ifft", kDevice, 4, kKernel<Transform<true, false>>,
                         KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("rfft", kDevice, 4, kKernel<Transform<false, true>>,
                         KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("irfft", kDevice, 4, kKernel<Transform<true, true>>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
