// Kernels that need a whole line in order: running sums, sorting, searching and picking by a mask.
// A line is held in SRAM, as the widest number of its kind.
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

template <typename T>
constexpr KrDType kDTypeOf = std::is_floating_point_v<T> ? KR_DTYPE_FLOAT32
                             : std::is_signed_v<T>       ? KR_DTYPE_INT64
                                                         : KR_DTYPE_UINT64;

template <typename Body>
void VisitWidest(KrDType dtype, const Body& body) {
  if (IsInexact(dtype)) return body(float{});
  if (dtype == KR_DTYPE_UINT64) return body(uint64_t{});
  body(int64_t{});
}

template <typename T>
Matrix RowOf(std::vector<T>& numbers) {
  return Matrix::Dense(numbers.data(), kDTypeOf<T>, 1, std::ssize(numbers));
}

template <typename T>
std::vector<T> Load(const Matrix& line) {
  std::vector<T> numbers(line.cols);
  CopyMatrix(RowOf(numbers), line);
  return numbers;
}

// NaNs come last, in either direction.
template <typename T>
bool Precedes(T a, T b, bool descending) {
  if (std::isnan(a) || std::isnan(b)) return !std::isnan(a);
  return descending ? b < a : a < b;
}

int64_t Comparisons(int64_t length) {
  return static_cast<int64_t>(std::bit_width<uint64_t>(length));
}

struct RunningSum {
  Buffer in;
  Buffer out;
  Factors shape;    // Of the result.
  int64_t initial;  // 1 if each line starts with an extra 0.

  void Run(Chip& chip) const {
    const Matrix source = in.Read(chip);
    const Matrix target = out.Write(chip);
    const Factors given = {shape.outer, shape.middle - initial, shape.inner};
    VisitWidest(out.dtype, [&]<typename T>(T) {
      // The accumulator is wider than a float, so that a long line does not drift.
      using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
      std::vector<T> sums(shape.middle);
      chip.Spread(shape.outer * shape.inner, 1, shape.middle, [&](int64_t i, int64_t /*count*/) {
        CopyMatrix(RowOf(sums).Cols(initial, given.middle), given.Line(source, i));
        auto total = static_cast<Total>(-T{0});  // Adding to it keeps the sign of a zero.
        for (T& sum : std::span(sums).subspan(initial)) sum = static_cast<T>(total += sum);
        CopyMatrix(shape.Line(target, i), RowOf(sums));
      });
    });
  }
};

void LaunchRunningSum(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (out->numel == 0) return;
  const KrValue axis = args[1].tag == KR_NONE ? kr_int(0) : args[1];
  Launch(call, RunningSum{Buffer::Of(args[0]), Buffer::Of(out), Factors::Around(out, axis),
                          args[3].as.i});
}

struct ArgSort {
  Buffer in;
  Buffer out;
  Factors shape;
  bool descending;

  void Run(Chip& chip) const {
    const Matrix source = in.Read(chip);
    const Matrix target = out.Write(chip);
    std::vector<int64_t> order(shape.middle);
    const int64_t work = shape.middle * Comparisons(shape.middle);
    VisitWidest(in.dtype, [&]<typename T>(T) {
      chip.Spread(shape.outer * shape.inner, 1, work, [&](int64_t i, int64_t /*count*/) {
        const std::vector<T> keys = Load<T>(shape.Line(source, i));
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(
            order, [&](int64_t a, int64_t b) { return Precedes(keys[a], keys[b], descending); });
        CopyMatrix(shape.Line(target, i), RowOf(order));
      });
    });
  }
};

void LaunchArgSort(KrCall& call, const KrValue* args, KrValue* results) {
  if (results[0].as.tensor->numel == 0) return;
  Launch(call, ArgSort{Buffer::Of(args[0]), Buffer::Of(results[0]),
                       Factors::Around(args[0].as.tensor, args[1]), args[2].as.i != 0});
}

struct Search {
  Buffer sorted;
  Buffer sought;
  Buffer out;
  bool passes_equals;

  void Run(Chip& chip) const {
    auto* places = out.Write(chip).At<int64_t>(0);
    VisitWidest(sorted.dtype, [&]<typename T>(T) {
      const std::vector<T> bounds = Load<T>(sorted.Read(chip));
      const std::vector<T> keys = Load<T>(sought.Read(chip));
      chip.Spread(out.count, 1, Comparisons(sorted.count), [&](int64_t i, int64_t /*count*/) {
        const auto is_passed = [&](T bound) {
          return passes_equals ? !Precedes(keys[i], bound, false) : Precedes(bound, keys[i], false);
        };
        places[i] = std::ranges::partition_point(bounds, is_passed) - bounds.begin();
      });
    });
  }
};

void LaunchSearch(KrCall& call, const KrValue* args, KrValue* results) {
  if (args[3].tag != KR_NONE) Fail(KR_ERROR_DECLINED, "mtia searches only with no sorter");
  if (results[0].as.tensor->numel == 0) return;
  Launch(call, Search{Buffer::Of(args[0]), Buffer::Of(args[1]), Buffer::Of(results[0]),
                      StringOf(args[2]) == "right"});
}

// Copies the elements where the mask is true. With no `in`, it gives their indices along an axis.
struct Compact {
  Buffer mask;
  Buffer in;
  Buffer out;
  Factors shape;

  void Run(Chip& chip) const {
    const auto* truths = mask.Read(chip).At<uint8_t>(0);
    const Matrix source = in.present() ? in.Read(chip, out.count) : Matrix{};
    const Matrix target = out.Write(chip);
    chip.CountSimd(mask.count, CeilDiv(mask.count, kProcessingElements));
    for (int64_t i = 0, next = 0; i < mask.count && next < out.count; ++i) {
      if (truths[i] == 0) continue;
      const int64_t index = i / shape.inner % shape.middle;
      std::memcpy(target.At(0, next++), in.present() ? source.At<void>(0, i) : &index,
                  target.col_stride);
    }
  }
};

// The host has to wait for this, since it is the size of a result.
int64_t CountOf(const KrTensor* mask) { return "item"_op.Invoke("sum"_op(mask))->as.i; }

void QueueCompact(const KrCall& call, Compact command, const KrValue& result, int64_t count) {
  Check(api->result_allocate(result.as.tensor, &count));
  command.out = Buffer::Of(result);
  if (count > 0) Launch(call, command);
}

void LaunchNonzero(KrCall& call, const KrValue* args, KrValue* results) {
  const Tensor mask = "contiguous"_op("not_equal"_op(args[0], 0));
  const int64_t count = CountOf(mask.get());
  for (int axis = 0; axis < RankOf(mask.get()); ++axis) {
    const Factors shape = Factors::Of(mask.get(), axis, axis + 1);
    QueueCompact(call, {Buffer::Of(mask.get()), {}, {}, shape}, results[0].as.items[axis], count);
  }
}

void LaunchMaskedSelect(KrCall& call, const KrValue* args, KrValue* results) {
  QueueCompact(call, {Buffer::Of(args[1]), Buffer::Of(args[0]), {}, {}}, results[0],
               CountOf(args[1].as.tensor));
}

}  // namespace

void RegisterLines(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_CONTIGUOUS);
  };
  add("cumulative_sum", 4, kKernel<LaunchRunningSum>);
  add("argsort", 4, kKernel<LaunchArgSort>);
  add("searchsorted", 4, kKernel<LaunchSearch>);
  add("nonzero", 1, kKernel<LaunchNonzero>);
  add("masked_select", 2, kKernel<LaunchMaskedSelect>);
}

}  // namespace keyrail::mtia
