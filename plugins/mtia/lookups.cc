// Kernels that take or make indices, and `check_all`. Each checks all indices before it writes.
#include <cstring>
#include <vector>

#include "libs/failed_check/failed_check.h"
#include "libs/strided/common_shape.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

// Indices of any integer dtype, as int64 in SRAM.
class Indices {
 public:
  Indices(Chip& chip, const Buffer& given)
      : numbers_(given.count), is_signed_(given.dtype != KR_DTYPE_UINT64) {
    CopyMatrix(Matrix::Dense(numbers_.data(), KR_DTYPE_INT64, 1, given.count), given.Read(chip));
  }

  // Those from `-size` to -1 count from the end, and are replaced.
  void Wrap(int64_t size, int64_t axis) {
    for (int64_t& index : numbers_) {
      if (index >= size || index < (is_signed_ ? -size : 0)) {
        Fail(KR_ERROR_INDEX, "index ", Text(index), " is out of range for axis ", axis, " of size ",
             size);
      }
      if (index < 0) index += size;
    }
  }

  void CheckBelow(int64_t limit, const char* name) const {
    for (const int64_t index : numbers_) {
      if (index >= 0 && index < limit) continue;
      Fail(KR_ERROR_INDEX, name, " ", Text(index), " is outside the range [0, ", limit, ")");
    }
  }

  int64_t operator[](int64_t i) const { return numbers_[i]; }

 private:
  std::string Text(int64_t index) const {
    return is_signed_ ? Concat(index) : Concat(static_cast<uint64_t>(index));
  }

  std::vector<int64_t> numbers_;
  bool is_signed_;
};

// What `gather` and its transpose share: indices that pick slices along an axis of a table.
struct Picking {
  Buffer in;
  Buffer indices;
  Buffer out;
  Factors shape;  // Of the table.
  int64_t axis;

  Indices CheckedPicks(Chip& chip) const {
    Indices picks(chip, indices);
    picks.Wrap(shape.middle, axis);
    return picks;
  }

  // `visit` gets where each slice starts among those that are picked, and where in the table.
  template <typename Visit>
  void ForEachSlice(Chip& chip, const Indices& picks, int64_t work, const Visit& visit) const {
    chip.Spread(shape.outer * indices.count, 1, work, [&](int64_t slice, int64_t /*count*/) {
      const int64_t place = slice / indices.count * shape.middle + picks[slice % indices.count];
      visit(slice * shape.inner, place * shape.inner);
    });
  }
};

struct Gather : Picking {
  void Run(Chip& chip) const {
    const Indices picks = CheckedPicks(chip);
    if (out.count == 0) return;
    const Matrix source = in.Read(chip, out.count);
    const Matrix target = out.Write(chip);
    ForEachSlice(chip, picks, 1, [&](int64_t picked, int64_t place) {
      std::memcpy(target.At(0, picked), source.At(0, place), shape.inner * source.col_stride);
    });
  }
};

struct ScatterAdd : Picking {
  void Run(Chip& chip) const {
    const Indices picks = CheckedPicks(chip);
    if (out.count == 0) return;
    std::vector<float> terms(in.count);
    std::vector<float> sums(out.count);
    CopyMatrix(Matrix::Dense(terms.data(), KR_DTYPE_FLOAT32, 1, in.count), in.Read(chip));
    ForEachSlice(chip, picks, shape.inner, [&](int64_t picked, int64_t place) {
      for (int64_t i = 0; i < shape.inner; ++i) sums[place + i] += terms[picked + i];
    });
    CopyMatrix(out.Write(chip), Matrix::Dense(sums.data(), KR_DTYPE_FLOAT32, 1, out.count));
  }
};

template <typename Command>
void LaunchPicking(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* table = (std::is_same_v<Command, Gather> ? args : results)->as.tensor;
  Launch(call, Command{{Buffer::Of(args[0]), Buffer::Of(args[1]), Buffer::Of(results[0]),
                        Factors::Around(table, args[2]), AxisOf(args[2], table)}});
}

struct IndexedAxis {
  Buffer indices;  // One for each point.
  int64_t size;
};

// The indexed axes follow it.
struct Put {
  Buffer x;
  Buffer values;
  Factors shape;
  int64_t first_axis;
  int64_t num_axes;

  void Run(Chip& chip) const {
    const std::span axes(ArrayAfter<IndexedAxis>(this), num_axes);
    const int64_t points = axes[0].indices.count;
    std::vector<int64_t> places(points);
    for (int64_t k = 0; k < num_axes; ++k) {
      Indices picks(chip, axes[k].indices);
      picks.Wrap(axes[k].size, first_axis + k);
      for (int64_t i = 0; i < points; ++i) places[i] = places[i] * axes[k].size + picks[i];
    }
    if (values.count == 0) return;
    const Matrix source = values.Read(chip);
    const Matrix target = x.Write(chip, values.count);
    // In order, so that the last of repeated indices wins.
    for (int64_t slice = 0; slice < shape.outer * points; ++slice) {
      const int64_t place = slice / points * shape.middle + places[slice % points];
      std::memcpy(target.At(0, place * shape.inner), source.At(0, slice * shape.inner),
                  shape.inner * source.col_stride);
    }
  }
};

// `value` as a contiguous tensor of a shape to which it broadcasts.
Tensor Expanded(const KrValue& value, Sizes shape) {
  KrTensor* x = value.as.tensor;
  if (x->numel == Product(shape).raw()) return Tensor::Share(x);
  Tensor expanded = NewTensor(x->device, MakeLayout(DTypeOf(x), shape));
  "strided_copy"_op.Invoke(expanded, x);
  return expanded;
}

void LaunchPut(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* x = args[0].as.tensor;
  const std::span<const KrValue> indices = ItemsOf(args[1]);
  const int begin = AxisOf(args[3], x);
  const int end = begin + static_cast<int>(indices.size());
  const SizeVector points = strided::CommonShape(indices);
  SizeVector selected(ShapeOf(x).first(begin));
  selected.Append(points);
  selected.Append(ShapeOf(x).last(RankOf(x) - end));

  const Tensor values = Expanded(args[2], selected);
  std::vector<Tensor> held;
  std::vector<IndexedAxis> axes;
  for (int i = begin; i < end; ++i) {
    held.push_back(Expanded(indices[i - begin], points));
    axes.push_back({Buffer::Of(held.back().get()), x->dl.shape[i]});
  }
  Launch(
      call,
      Put{Buffer::Of(x), Buffer::Of(values.get()), Factors::Of(x, begin, end), begin, end - begin},
      std::span<const IndexedAxis>(axes));
}

struct EmbeddingBag {
  enum class Mode { kSum, kMean, kMax };

  Buffer indices;
  Buffer table;
  Buffer offsets;
  Buffer factors;
  Buffer out;
  int64_t rows;
  int64_t width;
  int64_t bags;
  int64_t padding;  // The row to leave out, or -1.
  Mode mode;

  void Run(Chip& chip) const {
    const Indices picks(chip, indices);
    picks.CheckBelow(rows, "index");
    const std::vector<int64_t> bounds = Bounds(chip);
    if (out.count == 0) return;
    const Matrix source =
        Matrix::Dense(table.Read(chip, indices.count * width).data, table.dtype, rows, width);
    const Matrix target = Matrix::Dense(out.Write(chip).data, out.dtype, bags, width);
    const Matrix weights = factors.Read(chip);
    const Accumulator room = {mode, chip.Local<float>(kTile), chip.Local<float>(kTile),
                              chip.Local<float>(kTile)};
    chip.Spread(bags, 1, CeilDiv(indices.count, bags) * width, [&](int64_t bag, int64_t /*count*/) {
      ForEachPiece(0, width, kTile, [&](int64_t first, int64_t count) {
        Accumulator total = room;
        for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
          if (picks[i] == padding) continue;
          float factor = 1;
          if (factors.present()) {
            CopyMatrix(Matrix::Dense(&factor, KR_DTYPE_FLOAT32, 1, 1), weights.Cols(i, 1));
          }
          total.Take(source.Block(picks[i], first, 1, count), factor);
        }
        total.Finish(target.Block(bag, first, 1, count));
      });
    });
  }

 private:
  // Sums a bag in groups, so that the error of a long one stays small.
  struct Accumulator {
    static constexpr int64_t kGroup = 64;

    Mode mode;
    float* row;
    float* group;
    float* earlier;
    int64_t taken = 0;

    static void Combine(loops::Map op, float* to, const void* a, const void* b, uint32_t repeated,
                        int64_t count) {
      const void* in[] = {a, b};
      ActiveLoops().map(op, KR_DTYPE_FLOAT32)(to, in, repeated, count);
    }
    void Join(float* total, const float* more, bool is_first, int64_t count) const {
      if (is_first) return static_cast<void>(std::copy_n(more, count, total));
      Combine(mode == Mode::kMax ? loops::Map::kMaximum : loops::Map::kAdd, total, total, more, 0,
              count);
    }

    void Take(const Matrix& given, float factor) {
      const void* x = Staged(given, KR_DTYPE_FLOAT32, row).data;
      Combine(loops::Map::kMultiply, row, x, &factor, 0b10, given.cols);
      Join(group, row, taken % kGroup == 0, given.cols);
      if (++taken % kGroup == 0) Join(earlier, group, taken == kGroup, given.cols);
    }
    void Finish(const Matrix& target) const {
      if (taken == 0) return loops::FillWithZeros(target);
      if (taken % kGroup != 0) Join(earlier, group, taken < kGroup, target.cols);
      const auto divisor = static_cast<float>(mode == Mode::kMean ? taken : 1);
      Combine(loops::Map::kDivide, earlier, earlier, &divisor, 0b10, target.cols);
      CopyMatrix(target, Matrix::Dense(earlier, KR_DTYPE_FLOAT32, 1, target.cols));
    }
  };

  // Where each bag starts, and where the last one ends.
  std::vector<int64_t> Bounds(Chip& chip) const {
    std::vector<int64_t> bounds(bags + 1, indices.count);
    if (!offsets.present()) {
      for (int64_t i = 0; i < bags; ++i) bounds[i] = indices.count / bags * i;
      return bounds;
    }
    const Indices starts(chip, offsets);
    starts.CheckBelow(indices.count + 1, "offset");
    for (int64_t i = 0; i < offsets.count; ++i) {
      bounds[i] = starts[i];
      if (i == 0 ? bounds[i] == 0 : bounds[i] >= bounds[i - 1]) continue;
      Fail(KR_ERROR_VALUE, "offsets must start at 0 and never fall, but offset ", i, " is ",
           bounds[i]);
    }
    return bounds;
  }
};

void LaunchEmbeddingBag(KrCall& call, const KrValue* args, KrValue* results) {
  using Mode = EmbeddingBag::Mode;
  const int64_t* table = args[1].as.tensor->dl.shape;
  const std::string_view mode = StringOf(args[3]);
  const int64_t padding =
      args[6].tag == KR_NONE ? -1 : args[6].as.i + (args[6].as.i < 0 ? table[0] : 0);
  Launch(call, EmbeddingBag{Buffer::Of(args[0]), Buffer::Of(args[1]), Buffer::Of(args[2]),
                            Buffer::Of(args[4]), Buffer::Of(results[0]), table[0], table[1],
                            results[0].as.tensor->dl.shape[0], padding,
                            mode == "sum"   ? Mode::kSum
                            : mode == "max" ? Mode::kMax
                                            : Mode::kMean});
}

struct Range {
  Buffer out;
  uint64_t start;
  uint64_t step;

  void Run(Chip& chip) const {
    const Matrix target = out.Write(chip);
    auto* tile = chip.Local<uint64_t>(kTile);
    chip.Spread(out.count, kTile, 1, [&](int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) tile[i] = start + (first + i) * step;
      CopyMatrix(target.Cols(first, count), Matrix::Dense(tile, KR_DTYPE_INT64, 1, count));
    });
  }
};

void LaunchRange(KrCall& call, const KrValue* args, KrValue* results) {
  const KrValue start = args[1].tag == KR_NONE ? kr_int(0) : args[0];
  if (start.tag != KR_INT || args[2].tag != KR_INT || args[1].tag == KR_UINT) {
    Fail(KR_ERROR_DECLINED, "mtia counts only in int64, and has no float64 for other ranges");
  }
  Launch(call, Range{Buffer::Of(results[0]), start.as.u, args[2].as.u});
}

// The message follows it.
struct CheckAll {
  Buffer condition;
  Buffer values;
  KrErrorCode code;
  size_t length;

  void Run(Chip& chip) const {
    const Matrix truths = condition.Read(chip);
    chip.Spread(condition.count, kTile, 1, [&](int64_t first, int64_t count) {
      const auto* failed =
          static_cast<const std::byte*>(std::memchr(truths.At(0, first), 0, count));
      if (failed == nullptr) return;
      const void* element =
          values.present() ? values.Read(chip, 1).At(0, failed - truths.data) : nullptr;
      Fail(code, failed_check::Describe({ArrayAfter<char>(this), length}, values.dtype, element));
    });
  }
};

void LaunchCheckAll(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const std::string_view message = StringOf(args[1]);
  if (message.size() > Queue::kMaxArrayBytes) Fail(KR_ERROR_DECLINED, "the message is too long");
  if (args[0].as.tensor->numel == 0) return;
  Launch(call,
         CheckAll{Buffer::Of(args[0]), Buffer::Of(args[2]), failed_check::CodeOf(args[3]),
                  message.size()},
         std::span<const char>(message));
}

}  // namespace

void RegisterLookups(const Registrar& registrar) {
  // Raw, so that a huge uint64 is not taken for a negative index.
  registrar.DeviceKernel("gather", kDevice, 3, kKernel<LaunchPicking<Gather>>,
                         KR_KERNEL_CONTIGUOUS | KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("scatter_add", kDevice, 4, kKernel<LaunchPicking<ScatterAdd>>,
                         KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("index_put_", kDevice, 4, kKernel<LaunchPut>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("embedding_bag", kDevice, 7, kKernel<LaunchEmbeddingBag>,
                         KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("arange", kDevice, 5, kKernel<LaunchRange>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("check_all", kDevice, 4, kKernel<LaunchCheckAll>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::mtia
