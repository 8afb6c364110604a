// Kernels of the Fourier transforms. A few lines at a time are copied out, transformed by one
// thread, and put back.
#include <algorithm>
#include <cmath>
#include <memory>

#include "libs/fourier/plan.h"
#include "libs/per_thread/per_thread.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/lines.h"
#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {
namespace {

// Each thread keeps its last plan, unless that is too large to be worth its memory.
template <typename T>
std::shared_ptr<const fourier::Plan<T>> PlanFor(int64_t length) {
  constexpr int64_t kLongestKept = 1 << 17;
  auto& last = PerThread<std::shared_ptr<const fourier::Plan<T>>>();
  if (last != nullptr && last->length() == length) return last;
  auto plan = std::make_shared<const fourier::Plan<T>>(length);
  if (length <= kLongestKept) last = plan;
  return plan;
}

double ScaleOf(const KrValue& given, bool inverse, int64_t points) {
  const std::string_view norm = given.tag == KR_NONE ? "backward" : StringOf(given);
  if (norm == "ortho") return 1 / std::sqrt(static_cast<double>(points));
  return (norm == "backward") == inverse ? 1 / static_cast<double>(points) : 1;
}

// One point of each of kLines lines: first all the real parts, and then the imaginary ones.
template <typename T, int kLines>
using Parts = T[2][kLines];

// Copies between `lines` and the points, in either direction. Real lines have only real parts.
template <typename T, int kLines>
void CopyLines(const Matrix& lines, Parts<T, kLines>* points, bool into_lines) {
  constexpr KrDType kReal = sizeof(T) == 4 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
  const auto copy = [&](const Matrix& part, T* first, int64_t stride) {
    const Matrix lanes = {
        reinterpret_cast<std::byte*>(first), kReal, part.rows, part.cols, sizeof(T), stride};
    into_lines ? CopyMatrix(part, lanes) : CopyMatrix(lanes, part);
  };
  if (KindOf(lines.dtype) != Kind::kComplex) return copy(lines, points[0][0], sizeof(*points));
  Matrix parts = lines;
  parts.dtype = lines.dtype == KR_DTYPE_COMPLEX64 ? KR_DTYPE_FLOAT32 : KR_DTYPE_FLOAT64;
  if (lines.HasDenseRows()) {
    parts.cols *= 2;
    parts.col_stride = ItemSize(parts.dtype);
    return copy(parts, points[0][0], sizeof(points[0][0]));
  }
  copy(parts, points[0][0], sizeof(*points));
  copy(parts.Shifted(ItemSize(parts.dtype)), points[0][1], sizeof(*points));
}

template <typename T>
struct Job {
  const fourier::Plan<T>& plan;
  int64_t taken;  // How many points of the input count.
  bool inverse;
  bool from_half;  // The input is half the spectrum of a real signal.
  T scale;
};

// A Point is a complex number or a bundle.
template <typename Point, typename T>
void TransformBlock(const Job<T>& job, const Matrix& to, const Matrix& from, Scratch& scratch) {
  constexpr int kLines = sizeof(Point) / sizeof(T) / 2;
  const int64_t points = job.plan.length();
  std::byte* bytes = scratch.Get((points + job.plan.work_length()) * sizeof(Point));
  auto* parts = reinterpret_cast<Parts<T, kLines>*>(bytes);
  const bool fills = from.rows == kLines && KindOf(from.dtype) == Kind::kComplex;
  std::fill(bytes + (fills ? job.taken : 0) * sizeof(Point), bytes + points * sizeof(Point),
            std::byte{});
  if (job.taken > 0) CopyLines(from.Cols(0, job.taken), parts, /*into_lines=*/false);
  const auto multiply = [&](int64_t target, int64_t source, T real, T imaginary) {
    for (int i = 0; i < kLines; ++i) parts[target][0][i] = parts[source][0][i] * real;
    for (int i = 0; i < kLines; ++i) parts[target][1][i] = parts[source][1][i] * imaginary;
  };
  if (job.from_half) {
    for (int64_t k = 1; 2 * k < points; ++k) multiply(points - k, k, 1, -1);
    // These terms of a real signal are real.
    std::fill_n(parts[0][1], kLines, 0);
    if (points % 2 == 0) std::fill_n(parts[points / 2][1], kLines, 0);
  }
  for (int64_t k = 0; job.inverse && k < points; ++k) multiply(k, k, 1, -1);
  auto* line = reinterpret_cast<Point*>(bytes);
  job.plan.Forward(line, line + points);
  for (int64_t k = 0; (job.inverse || job.scale != 1) && k < to.cols; ++k) {
    multiply(k, k, job.scale, job.inverse ? -job.scale : job.scale);
  }
  CopyLines(to, parts, /*into_lines=*/true);
}

template <typename T>
void TransformLines(const KrValue* args, const KrTensor* out, bool inverse, bool real) {
  constexpr int64_t kLongestBundle = 1 << 15;  // A longer one would leave the cache.
  const KrTensor* x = args[0].as.tensor;
  const int axis = AxisOf(args[2], x);
  const int64_t given = args[1].tag == KR_INT ? args[1].as.i : x->dl.shape[axis];
  const int64_t points = inverse ? out->dl.shape[axis] : given;
  const bool from_half = real && inverse;
  if (points > kWorkPerThread / 16) api->yield();
  const auto plan = PlanFor<T>(points);
  const Job<T> job = {*plan, std::min(x->dl.shape[axis], from_half ? points / 2 + 1 : points),
                      inverse, from_half, static_cast<T>(ScaleOf(args[3], inverse, points))};
  const bool bundled = points <= kLongestBundle;
  Lines(out, x, axis)
      .ForEachBlock(bundled ? fourier::Bundle<T>::kLines : 1, /*cost=*/bundled ? 8 : 32,
                    [&](const Matrix& to, const Matrix& from, Scratch& scratch, Scratch&) {
                      if (to.rows > 1)
                        return TransformBlock<fourier::Bundle<T>>(job, to, from, scratch);
                      TransformBlock<std::complex<T>>(job, to, from, scratch);
                    });
}

template <bool kInverse, bool kReal>
void Transform(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const bool single = DTypeOf(out) == KR_DTYPE_FLOAT32 || DTypeOf(out) == KR_DTYPE_COMPLEX64;
  (single ? TransformLines<float> : TransformLines<double>)(args, out, kInverse, kReal);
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
