// The product of rows that lie anywhere with a strip of weights, which it reads where they lie.
#define HWY_TARGET_INCLUDE "libs/loops/tiles/multiply.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/tiles/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

using tiles::Multiplication;

// The sums of a tile, one row of weights and one element of the left operand fill the registers.
constexpr int kMostRows = 6;
constexpr int kMostVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
constexpr int64_t kLineFloats = 16;

// Asks memory for a matrix, kStrip elements after every `period` terms, so that it arrives while
// the arithmetic goes on.
struct Fetcher {
  Fetcher(const Matrix& matrix, int64_t terms)
      : row(matrix.data),
        stride(matrix.row_stride),
        row_bytes(matrix.cols * int64_t{sizeof(float)}),
        left(matrix.rows * ((matrix.cols + kStrip - 1) / kStrip)),
        period(std::max<int64_t>(2, terms / (left + 1))) {}

  HWY_INLINE void Step() {
    constexpr int64_t kBytes = kStrip * sizeof(float);
    KEYRAIL_UNROLL
    for (int i = 0; i < kBytes; i += 64) __builtin_prefetch(row + done + i, 0, /*to L2*/ 2);
    --left;
    done += kBytes;
    if (done < row_bytes) return;
    done = 0;
    row += left > 0 ? stride : 0;
  }

  const std::byte* row;
  int64_t stride;
  int64_t row_bytes;
  int64_t done = 0;
  int64_t left;
  int64_t period;
};

// kRows by kVectors of the result, whose last vector starts `last` columns after the first.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Multiplication& job, int64_t row, int64_t col, int64_t last,
                               Fetcher& fetcher) {
  const auto place = [last](int j) { return j + 1 < kVectors ? j * kWidth : last; };
  const float* left[kRows];
  KEYRAIL_UNROLL
  for (int i = 0; i < kRows; ++i) left[i] = job.left[row + i];
  if (const Output* out = job.output) {
    for (int i = 0; i < kRows; ++i) {
      KEYRAIL_UNROLL
      for (int64_t j = 0; j < kVectors * kWidth; j += kLineFloats) {
        __builtin_prefetch(out->data + (row + i) * out->stride + col + j, 1);
        if (out->residual == nullptr) continue;
        __builtin_prefetch(out->residual + (row + i) * out->residual_stride + col + j);
      }
    }
  }
  const float* weights = job.weights.first + col;
  const int64_t stride = job.weights.stride;
  float* const partial = job.partial + row * kStrip + col;
  bool resumes = job.resumes;
  const tiles::Terms* terms = job.terms.data();
  while (true) {
    Floats32 sums[kVectors][kRows];
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      KEYRAIL_UNROLL
      for (int i = 0; i < kRows; ++i) sums[j][i] = hn::Zero(kFloats);
    }
    do {
      for (int64_t k = terms->offset, end = k + terms->length; k < end;) {
        int64_t pause = end;
        if (fetcher.left > 0) {
          fetcher.Step();
          pause = std::min(end, k + fetcher.period);
        }
        do {
          Floats32 line[kVectors];
          KEYRAIL_UNROLL
          for (int j = 0; j < kVectors; ++j) line[j] = hn::LoadU(kFloats, weights + place(j));
          KEYRAIL_UNROLL
          for (int i = 0; i < kRows; ++i) {
            const Floats32 factor = hn::Set(kFloats, left[i][k]);
            KEYRAIL_UNROLL
            for (int j = 0; j < kVectors; ++j) sums[j][i] = hn::MulAdd(factor, line[j], sums[j][i]);
          }
          weights += stride;
        } while (++k < pause);
      }
    } while (!terms++->ends_chain);

    const bool is_last = terms == job.terms.data() + job.terms.size();
    if (resumes) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        KEYRAIL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[j][i] = hn::Add(sums[j][i], hn::LoadU(kFloats, partial + i * kStrip + j * kWidth));
        }
      }
    }
    if (is_last && job.output != nullptr) {
      KEYRAIL_UNROLL
      for (int j = 0; j < kVectors; ++j) FinishColumn(*job.output, row, col + place(j), sums[j]);
      return;
    }
    // An overlapping vector gets a place of its own.
    KEYRAIL_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      KEYRAIL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        hn::StoreU(sums[j][i], kFloats, partial + i * kStrip + j * kWidth);
      }
    }
    if (is_last) return;
    resumes = true;
  }
}

template <int kVectors>
constexpr decltype(&MultiplyTile<1, 1>) kTiles[kMostRows] = {
    MultiplyTile<1, kVectors>, MultiplyTile<2, kVectors>, MultiplyTile<3, kVectors>,
    MultiplyTile<4, kVectors>, MultiplyTile<5, kVectors>, MultiplyTile<6, kVectors>};

void Multiply(const Multiplication& job) {
  constexpr int64_t kAtOnce = kMostVectors * kWidth;
  constexpr decltype(&kTiles<1>[0]) kByVectors[] = {
      kTiles<1>, kTiles<2>, kTiles<std::min(3, kMostVectors)>, kTiles<kMostVectors>};
  // Tiles of nearly equal heights keep the arithmetic busy, where a last one of two rows would not.
  const int64_t rows = std::ssize(job.left);
  const int64_t down = (rows + kMostRows - 1) / kMostRows;
  const int64_t height = rows / down;
  const int64_t taller = rows % down;
  const int64_t steps = down * ((job.cols + kAtOnce - 1) / kAtOnce) * job.weights.count;
  Fetcher fetcher(job.upcoming, steps);
  for (int64_t col = 0; col < job.cols; col += kAtOnce) {
    const int64_t cols = std::min(kAtOnce, job.cols - col);
    const auto* tiles = kByVectors[(cols - 1) / kWidth];
    for (int64_t i = 0, row = 0; i < down; ++i) {
      const int64_t count = height + (i < taller ? 1 : 0);
      tiles[count - 1](job, row, col, cols - kWidth, fetcher);
      row += count;
    }
  }
}

// The last vector of a row is read first, since the others may be written over a part of it.
void Finish(const Output& output, Rows sums, int64_t cols) {
  const Output out = output;
  for (int64_t row = 0; row < sums.count; ++row, sums.first += sums.stride) {
    Floats32 last[] = {hn::LoadU(kFloats, sums.first + cols - kWidth)};
    for (int64_t col = 0; col < cols - kWidth; col += kWidth) {
      Floats32 sum[] = {hn::LoadU(kFloats, sums.first + col)};
      FinishColumn(out, row, col, sum);
    }
    FinishColumn(out, row, cols - kWidth, last);
  }
}

bool AreFinite(const float* numbers, int64_t count) {
  auto finite = hn::IsFinite(hn::Zero(kFloats));
  CoverWithVectors(count, [&](int64_t i) KEYRAIL_INLINE_LAMBDA {
    finite = hn::And(finite, hn::IsFinite(hn::LoadU(kFloats, numbers + i)));
  });
  return hn::AllTrue(kFloats, finite);
}

void AddLoops(TileLoops& loops) {
  loops.cols_at_once = kMostVectors * kWidth;
  loops.multiply = Multiply;
  loops.finish = Finish;
  loops.are_finite = AreFinite;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_TILE_LOOPS(AddMultiplyLoops)
#endif
