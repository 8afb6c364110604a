// Kernels that select by arrays of indices or by masks.
#include <cstring>
#include <deque>
#include <numeric>
#include <vector>

#include "libs/strided/common_shape.h"
#include "libs/strided/window.h"
#include "plugins/cpu/index/picks.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

using strided::Span;

// Visits strided positions in row-major order, as runs of evenly spaced ones.
class Walk {
 public:
  // Over the first `rank` axes of a shape. `stride_of(axis)` is in any unit.
  template <typename StrideOf>
  Walk(const int64_t* shape, int rank, const StrideOf& stride_of) {
    for (int i = 0; i < rank; ++i) rows_.Push({shape[i], {stride_of(i)}});
    rows_.Coalesce();
    row_ = rows_.TakeInnermost();
  }

  int64_t step() const { return row_.strides[0]; }

  // Calls `visit(how many positions came before, offset, length)` for `count` from `first` on.
  template <typename Visit>
  void ForEachRun(int64_t first, int64_t count, const Visit& visit) const {
    int64_t row = first / row_.size;
    int64_t col = first % row_.size;
    for (int64_t done = 0; done < count; ++row, col = 0) {
      const int64_t length = std::min(row_.size - col, count - done);
      visit(done, rows_.OffsetsAt(row)[0] + col * step(), length);
      done += length;
    }
  }

  void WriteOffsets(int64_t first, int64_t count, int64_t* offsets) const {
    ForEachRun(first, count, [=, step = step()](int64_t done, int64_t offset, int64_t length) {
      for (int64_t i = 0; i < length; ++i, offset += step) offsets[done + i] = offset;
    });
  }

 private:
  Nest<1> rows_;
  Axis<1> row_;
};

// One array of indices, which has been checked.
struct IndexArray {
  Tensor indices;
  Picks picks;
  Walk walk;

  template <typename StrideOf>
  IndexArray(Tensor dense, Picks picks, const int64_t* shape, int rank, const StrideOf& stride_of)
      : indices(std::move(dense)), picks(picks), walk(shape, rank, stride_of) {}

  void AddOffsets(int64_t first, int64_t count, int64_t* offsets) const {
    const auto add = [=, picks = picks, step = walk.step()](int64_t done, int64_t at, int64_t n) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) offsets[done + i] += picks.Offset(at + i * step);
    };
    walk.ForEachRun(first, count, add);
  }
};

// The shape of the axes before the indexed ones, and of the indices together.
SizeVector ShapeOfPoints(const KrTensor* x, const KrValue& indices, int axis) {
  SizeVector shape(ShapeOf(x).first(axis));
  shape.Append(strided::CommonShape(ItemsOf(indices)));
  return shape;
}

// Keeps the pairs of offsets whose target lies in a page that falls to `mine`, and counts them.
int64_t KeepOwn(int64_t* targets, int64_t* sources, int64_t count, Span mine, int64_t owners) {
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t hash = static_cast<uint32_t>(targets[i] >> 12) * 0x9E3779B1U;
    const auto owner = static_cast<uint64_t>(hash * owners >> 32);
    targets[kept] = targets[i];
    sources[kept] = sources[i];
    kept += owner - mine.begin < static_cast<uint64_t>(mine.size()) ? 1 : 0;
  }
  return kept;
}

// x[picks] = values, where x is a vector that does not fit the cache. One thread with many misses
// in flight is quicker than several that each have to sift all the indices.
template <int kSize>
void ScatterElements(std::byte* x, const Picks picks, const std::byte* values, int64_t step,
                     int64_t count) {
  constexpr int64_t kAhead = 96;
  for (int64_t i = 0; i < count; ++i, values += step) {
    if (i + kAhead < count) __builtin_prefetch(x + picks.Offset(i + kAhead), 1);
    std::memcpy(x + picks.Offset(i), values, kSize);
  }
}

// Copies between the slices of `x` that the indices pick and `other`, which has x's dtype and
// broadcasts to the shape of that selection.
void CopySelection(const KrTensor* x, const KrValue& indices, int axis, const KrTensor* other,
                   bool into_x) {
  const SizeVector points = ShapeOfPoints(x, indices, axis);
  const int64_t count = Product(points).raw();
  const int rank = points.size();
  // Arrays that broadcast to nothing name no position, so nothing is checked.
  if (Product(Sizes(points).last(rank - axis)).raw() == 0) return;
  std::deque<IndexArray> arrays;
  int after = axis;
  ForEachTensor(indices, [&](KrTensor* index) {
    const Tensor dense = RowMajor(index, KR_DTYPE_INT64);
    const Picks picks = {DataOf<int64_t>(dense.get()), x->dl.shape[after], ByteStride(x, after)};
    CheckIndices(picks, dense->numel, DTypeOf(index) != KR_DTYPE_UINT64, after++);
    if (x->numel == 0) return;
    arrays.emplace_back(dense, picks, points.raw(), rank,
                        [&](int i) { return BroadcastStride(dense.get(), i, rank) / 8; });
  });
  if (x->numel == 0) return;
  const int other_rank = rank + RankOf(x) - after;
  const Walk in_x(points.raw(), rank, [&](int i) { return i < axis ? ByteStride(x, i) : 0; });
  const Walk in_other(points.raw(), rank,
                      [&](int i) { return BroadcastStride(other, i, other_rank); });

  // Each point has a slice, which is a stack of matrices. Side 0 is written, and side 1 read.
  const int x_side = into_x ? 0 : 1;
  Nest<2> stack;
  for (int i = after; i < RankOf(x); ++i) {
    Axis<2> each = {x->dl.shape[i], {}};
    each.strides[x_side] = ByteStride(x, i);
    each.strides[1 - x_side] = BroadcastStride(other, rank + i - after, other_rank);
    stack.Push(each);
  }
  stack.Coalesce();
  const int64_t slice = stack.count();
  const Axis<2> cols = stack.TakeInnermost();
  const Axis<2> rows = stack.TakeInnermost();
  const auto matrix = [&](int side) -> Matrix {
    return {DataOf<std::byte>(side == x_side ? x : other),
            DTypeOf(x),
            rows.size,
            cols.size,
            rows.strides[side],
            cols.strides[side]};
  };
  const Matrix to = matrix(0);
  const Matrix from = matrix(1);
  const bool dense = stack.rank() == 0 && to.IsDense() && from.IsDense();
  const bool scattered = into_x && x->numel * x->itemsize > (1 << 20);
  if (scattered && RankOf(x) == 1 && rank == 1) {
    return VisitItemSize(x->itemsize, [&]<int kSize>() {
      ScatterElements<kSize>(to.data, arrays[0].picks, from.data, in_other.step(), count);
    });
  }
  // Writes go in order, so that the last of repeated indices wins. So threads cannot share out the
  // points. Each looks at them all, and writes to its own pages.
  const int64_t owners =
      scattered && count * slice > 4 * kWorkPerThread ? std::min(NumThreads(), 4) : 1;

  const auto copy = [&](int64_t begin, int64_t end, Span mine) {
    constexpr int64_t kPiece = 256;
    int64_t offsets[2][kPiece];
    for (int64_t first = begin; first < end; first += kPiece) {
      int64_t n = std::min(kPiece, end - first);
      in_other.WriteOffsets(first, n, offsets[1 - x_side]);
      in_x.WriteOffsets(first, n, offsets[x_side]);
      for (const IndexArray& array : arrays) array.AddOffsets(first, n, offsets[x_side]);
      if (mine.size() < owners) n = KeepOwn(offsets[0], offsets[1], n, mine, owners);
      // Stores that miss the cache wait in line, where these go side by side.
      for (int64_t i = 0; i < n && scattered; ++i) __builtin_prefetch(to.data + offsets[0][i], 1);
      const auto copy_runs = [&, n, target = to.data, source = from.data](auto nbytes) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < n; ++i) {
          std::memcpy(target + offsets[0][i], source + offsets[1][i], nbytes);
        }
      };
      if (slice == 1) {
        VisitItemSize(x->itemsize,
                      [&]<int kSize>() { copy_runs(std::integral_constant<size_t, kSize>()); });
      } else if (dense) {
        copy_runs(slice * x->itemsize);
      } else {
        for (int64_t i = 0; i < n * stack.count(); ++i) {
          const int64_t point = i / stack.count();
          const auto within = stack.OffsetsAt(i % stack.count());
          CopyMatrix(to.Shifted(offsets[0][point] + within[0]),
                     from.Shifted(offsets[1][point] + within[1]));
        }
      }
    }
  };
  if (into_x) {
    return ParallelFor(owners, kWorkPerThread,
                       [&](int64_t begin, int64_t end) { copy(0, count, {begin, end}); });
  }
  ParallelFor(count, slice + 8, [&](int64_t begin, int64_t end) { copy(begin, end, {0, 1}); });
}

void Index(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  CopySelection(x, args[1], AxisOf(args[2], x), results[0].as.tensor, /*into_x=*/false);
}

void IndexPut(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* x = args[0].as.tensor;
  CopySelection(x, args[1], AxisOf(args[3], x), args[2].as.tensor, /*into_x=*/true);
}

// A tensor's elements in row-major order, in chunks that stay in the cache.
class Chunks {
 public:
  static constexpr int64_t kLength = 4096;

  Chunks(const KrTensor* tensor, KrDType dtype)
      : tensor_(tensor),
        dtype_(dtype),
        walk_(tensor->dl.shape, RankOf(tensor), [&](int i) { return ByteStride(tensor, i); }) {}

  int64_t count() const { return CeilDiv(tensor_->numel, kLength); }
  int64_t LengthOf(int64_t chunk) const {
    return std::min(kLength, tensor_->numel - chunk * kLength);
  }

  // Dense, and in the dtype that was asked for.
  const uint8_t* Read(int64_t chunk, Scratch& scratch) const {
    if (DTypeOf(tensor_) == dtype_ && IsContiguous(tensor_)) {
      return DataOf<uint8_t>(tensor_) + chunk * kLength * tensor_->itemsize;
    }
    const Matrix dense = NewMatrix(dtype_, 1, LengthOf(chunk), scratch);
    walk_.ForEachRun(chunk * kLength, dense.cols, [&](int64_t done, int64_t offset, int64_t n) {
      CopyMatrix(dense.Cols(done, n),
                 {DataOf<std::byte>(tensor_) + offset, DTypeOf(tensor_), 1, n, 0, walk_.step()});
    });
    return dense.At<uint8_t>(0);
  }

 private:
  const KrTensor* tensor_;
  KrDType dtype_;
  Walk walk_;
};

// Counts a tensor's nonzero elements chunk by chunk, so that threads can fill in a result together.
class Mask {
 public:
  explicit Mask(const KrTensor* tensor)
      : chunks_(tensor, KR_DTYPE_BOOL), starts_(chunks_.count() + 1) {
    ParallelFor(chunks_.count(), Chunks::kLength / 4, [&](int64_t begin, int64_t end) {
      Scratch scratch;
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const uint8_t* flags = chunks_.Read(chunk, scratch);
        uint16_t found = 0;
        for (int64_t i = 0, n = chunks_.LengthOf(chunk); i < n; ++i) found += flags[i] != 0 ? 1 : 0;
        starts_[chunk + 1] = found;
      }
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  int64_t total() const { return starts_.back(); }

  // Calls `visit(chunk, place in the result, positions in the chunk, scratch)` where there are any.
  template <typename Visit>
  void ForEachChunk(const Visit& visit) const {
    ParallelFor(chunks_.count(), 2 * Chunks::kLength, [&](int64_t begin, int64_t end) {
      Scratch scratch;
      std::vector<uint16_t> positions(chunks_.LengthOf(begin) + 8);
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const auto found = static_cast<size_t>(starts_[chunk + 1] - starts_[chunk]);
        if (found == 0) continue;
        FindPositions(chunks_.Read(chunk, scratch), chunks_.LengthOf(chunk), positions.data());
        visit(chunk, starts_[chunk], std::span<const uint16_t>(positions.data(), found), scratch);
      }
    });
  }

 private:
  // No branch depends on a single flag, since none could be predicted.
  static void FindPositions(const uint8_t* flags, int64_t length, uint16_t* positions) {
    const auto note = [&](int64_t i) {
      *positions = static_cast<uint16_t>(i);
      positions += flags[i] != 0 ? 1 : 0;
    };
    int64_t i = 0;
    for (; i + 16 <= length; i += 16) {
      uint64_t words[2];
      std::memcpy(words, flags + i, sizeof(words));
      if ((words[0] | words[1]) == 0) continue;
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j) note(i + j);
    }
    for (; i < length; ++i) note(i);
  }

  Chunks chunks_;
  std::vector<int64_t> starts_;
};

template <typename T>
T* Allocate(const KrValue& result, int64_t length) {
  Check(api->result_allocate(result.as.tensor, &length));
  return DataOf<T>(result.as.tensor);
}

void MaskedSelect(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const Chunks elements(x, DTypeOf(x));
  const Mask mask(args[1].as.tensor);
  auto* out = Allocate<uint8_t>(results[0], mask.total());
  mask.ForEachChunk([&](int64_t chunk, int64_t place, auto positions, Scratch& scratch) {
    const uint8_t* from = elements.Read(chunk, scratch);
    VisitItemSize(x->itemsize, [=]<int64_t kSize>() {
      uint8_t* to = out + place * kSize;
      for (const int64_t position : positions) {
        std::memcpy(std::exchange(to, to + kSize), from + position * kSize, kSize);
      }
    });
  });
}

void Nonzero(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const int last = RankOf(x) - 1;
  const Mask mask(x);
  int64_t* out[KR_MAX_RANK];
  for (int i = 0; i <= last; ++i) out[i] = Allocate<int64_t>(results[0].as.items[i], mask.total());
  const int64_t width = x->dl.shape[last];
  mask.ForEachChunk([&](int64_t chunk, int64_t place, auto positions, Scratch& /*scratch*/) {
    // A row at a time, since only the last index changes along one.
    for (auto next = positions.begin(); next != positions.end();) {
      int64_t row = (chunk * Chunks::kLength + *next) / width;
      const int64_t shift = chunk * Chunks::kLength - row * width;
      const int64_t start = place;
      do {
        out[last][place++] = *next++ + shift;
      } while (next != positions.end() && *next + shift < width);
      for (int i = last - 1; i >= 0; row /= x->dl.shape[i--]) {
        std::fill(out[i] + start, out[i] + place, row % x->dl.shape[i]);
      }
    }
  });
}

void RepeatIndices(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor dense = RowMajor(args[0].as.tensor, KR_DTYPE_INT64);
  const std::span counts(DataOf<const int64_t>(dense.get()), dense->numel);
  int64_t total = 0;
  for (const int64_t count : counts) {
    if (count < 0) Fail(KR_ERROR_VALUE, "cannot repeat ", count, " times");
    if (__builtin_add_overflow(total, count, &total)) {
      Fail(KR_ERROR_VALUE, "the sum of the counts overflows at ", count);
    }
  }
  auto* out = Allocate<int64_t>(results[0], total);
  for (int64_t i = 0; i < dense->numel; ++i) out = std::fill_n(out, counts[i], i);
}

}  // namespace

void RegisterSelection(const Registrar& registrar) {
  registrar.DeviceKernel("index", kDevice, 3, kKernel<Index>, 0, kEveryDType);
  registrar.DeviceKernel("index_put_", kDevice, 4, kKernel<IndexPut>, 0, kEveryDType);
  registrar.DeviceKernel("masked_select", kDevice, 2, kKernel<MaskedSelect>, 0, kEveryDType);
  registrar.DeviceKernel("nonzero", kDevice, 1, kKernel<Nonzero>);
  registrar.DeviceKernel("repeat_indices", kDevice, 1, kKernel<RepeatIndices>);
}

}  // namespace keyrail::cpu
