#include "libs/loops/chain.h"

#include <bit>

#define HWY_TARGET_INCLUDE "libs/loops/chain.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

// The vectors of a block. The more there are, the less it costs to find out what a step is.
constexpr int kBlock = 8;

// Runs the steps on blocks of kCols vectors from each of kBlock / kCols rows. With kIsFull it takes
// `count` columns, which are whole blocks. Otherwise it takes one block from each row, of at least
// one vector: those that would pass an edge move back and overlap their neighbours, which does no
// harm since each step handles the whole block before the next begins.
template <typename D, int kCols, bool kIsFull>
HWY_NOINLINE void RunBlocks(const ChainStep* steps, std::byte* const* matrices, int64_t rows,
                            int64_t first, int64_t count) {
  using T = hn::TFromD<D>;
  using V = hn::Vec<D>;
  constexpr int kRows = kBlock / kCols;
  constexpr int64_t kWidth = hn::MaxLanes(D());
  // By ChainCode. Each handler jumps to the next by itself, since Zen 3 cannot predict the one jump
  // that a switch would share among them, and then takes up to four times as long.
#define KEYRAIL_ANY_OPERAND(op) &&op##kRuns, &&op##kRepeated, &&op##kSaved
#define KEYRAIL_ONE_FORM(op) &&op##kRuns, nullptr, nullptr
  // clang-format off
  static const void* const kHandlers[] = {
      KEYRAIL_ANY_OPERAND(kLoad), KEYRAIL_ANY_OPERAND(kAdd), KEYRAIL_ANY_OPERAND(kSubtract),
      KEYRAIL_ANY_OPERAND(kSubtractFrom), KEYRAIL_ANY_OPERAND(kMultiply),
      KEYRAIL_ANY_OPERAND(kDivide), KEYRAIL_ANY_OPERAND(kDivideInto),
      KEYRAIL_ANY_OPERAND(kMaximum), KEYRAIL_ANY_OPERAND(kMinimum),
      &&kStorekRuns, nullptr, &&kStorekSaved, KEYRAIL_ONE_FORM(kFetch),
      KEYRAIL_ANY_OPERAND(kAddProduct), KEYRAIL_ANY_OPERAND(kAddScaled),
      KEYRAIL_ANY_OPERAND(kSubtractScaled), KEYRAIL_ANY_OPERAND(kScaleAndAdd),
      KEYRAIL_ONE_FORM(kSquare), KEYRAIL_ONE_FORM(kSqrt), KEYRAIL_ONE_FORM(kNegate),
      KEYRAIL_ONE_FORM(kAbs), KEYRAIL_ONE_FORM(kRelu), &&end_of_block};
  // clang-format on
#undef KEYRAIL_ONE_FORM
#undef KEYRAIL_ANY_OPERAND
  static_assert(std::size(kHandlers) == ChainCode(ChainOp::kEnd) + 1);
  const D d;
  V saved[kSavedBlocks][kBlock];
  int64_t cols[kCols];
  KEYRAIL_UNROLL
  for (int i = 0; i < kCols; ++i) {
    cols[i] = kIsFull ? i * kWidth : std::min(i * kWidth, count - kWidth);
  }
  for (int64_t top = 0; top < rows; top += kRows) {
    int64_t row_numbers[kRows];
    KEYRAIL_UNROLL
    for (int i = 0; i < kRows; ++i) row_numbers[i] = std::min(top + i, rows - 1);
    for (int64_t left = first; left < first + count; left += kCols * kWidth) {
      V x[kBlock];
      KEYRAIL_UNROLL
      for (V& vector : x) vector = hn::Zero(d);
      const ChainStep* step = steps;
      const auto row = [&](int r, int later = 0) KEYRAIL_INLINE_LAMBDA {
        std::byte* const matrix = matrices[step[later].index];
        return reinterpret_cast<T*>(matrix + row_numbers[r] * step[later].row_stride);
      };
// Each defines the handlers of one operator, which takes up `length` steps.
#define KEYRAIL_STEP(op, operand, length, per_row, per_vector)   \
  op##operand : KEYRAIL_UNROLL for (int r = 0; r < kRows; ++r) { \
    per_row;                                                     \
    KEYRAIL_UNROLL for (int k = 0; k < kCols; ++k) {             \
      [[maybe_unused]] V& v = x[r * kCols + k];                  \
      per_vector;                                                \
    }                                                            \
  }                                                              \
  step += length;                                                \
  goto* kHandlers[step->code]
#define KEYRAIL_UNARY(op, result) KEYRAIL_STEP(op, kRuns, 1, , v = result)
#define KEYRAIL_WITH_Y(op, length, per_row, result)                                          \
  KEYRAIL_STEP(op, kRuns, length, per_row;                                                   \
               const T* from = row(r) + left, const V y = hn::LoadU(d, from + cols[k]);      \
               v = result);                                                                  \
  KEYRAIL_STEP(op, kRepeated, length, per_row; const V y = hn::Set(d, *row(r)), v = result); \
  KEYRAIL_STEP(op, kSaved, length, per_row, const V y = saved[step->index][r * kCols + k];   \
               v = result)
#define KEYRAIL_BINARY(op, result) KEYRAIL_WITH_Y(op, 1, , result)
#define KEYRAIL_SCALED(op, result) KEYRAIL_WITH_Y(op, 2, const V c = hn::Set(d, *row(r, 1)), result)
      goto* kHandlers[step->code];
      KEYRAIL_BINARY(kLoad, y);
      KEYRAIL_BINARY(kAdd, hn::Add(v, y));
      KEYRAIL_BINARY(kSubtract, hn::Sub(v, y));
      KEYRAIL_BINARY(kSubtractFrom, hn::Sub(y, v));
      KEYRAIL_BINARY(kMultiply, hn::Mul(v, y));
      KEYRAIL_BINARY(kDivide, hn::Div(v, y));
      KEYRAIL_BINARY(kDivideInto, hn::Div(y, v));
      KEYRAIL_BINARY(kMaximum, Maximum::Apply(d, v, y));
      KEYRAIL_BINARY(kMinimum, Minimum::Apply(d, v, y));
      KEYRAIL_WITH_Y(kAddProduct, 2, const T* z = row(r, 1) + left,
                     hn::Add(v, hn::Mul(y, hn::LoadU(d, z + cols[k]))));
      KEYRAIL_SCALED(kAddScaled, hn::Add(v, hn::Mul(y, c)));
      KEYRAIL_SCALED(kSubtractScaled, hn::Sub(v, hn::Mul(y, c)));
      KEYRAIL_SCALED(kScaleAndAdd, hn::Add(hn::Mul(v, c), y));
      KEYRAIL_UNARY(kSquare, hn::Mul(v, v));
      KEYRAIL_UNARY(kSqrt, hn::Sqrt(v));
      KEYRAIL_UNARY(kNegate, hn::Neg(v));
      KEYRAIL_UNARY(kAbs, hn::Abs(v));
      KEYRAIL_UNARY(kRelu, hn::IfThenZeroElse(hn::Le(v, hn::Zero(d)), v));
      KEYRAIL_STEP(kStore, kRuns, 1, T* to = row(r) + left, hn::StoreU(v, d, to + cols[k]));
      KEYRAIL_STEP(kStore, kSaved, 1, V* to = saved[step->index], to[r * kCols + k] = v);
      KEYRAIL_STEP(kFetch, kRuns, 1, const T* from = row(r) + left,
                   if (k * sizeof(V) % 64 == 0) __builtin_prefetch(from + cols[k]));
#undef KEYRAIL_SCALED
#undef KEYRAIL_BINARY
#undef KEYRAIL_WITH_Y
#undef KEYRAIL_UNARY
#undef KEYRAIL_STEP
    end_of_block:;
    }
  }
}

// Up to one block's width of columns.
template <typename T, int kCols = kBlock>
void RunStrip(const ChainStep* steps, std::byte* const* matrices, int64_t rows, int64_t first,
              int64_t count) {
  if constexpr (kCols > 1) {
    if (count <= kCols / 2 * kLanes<T>) {
      return RunStrip<T, kCols / 2>(steps, matrices, rows, first, count);
    }
  }
  RunBlocks<Tag<T>, kCols, false>(steps, matrices, rows, first, count);
}

template <typename T>
void RunChain(const ChainStep* steps, std::byte* const* matrices, int64_t rows, int64_t cols) {
  if (cols < kLanes<T>) {
    for (int64_t first = 0; first < cols; first += 2) {
      RunBlocks<hn::CappedTag<T, 1>, 2, false>(steps, matrices, rows, first,
                                               std::min<int64_t>(2, cols - first));
    }
    return;
  }
  constexpr int64_t kFull = kBlock * kLanes<T>;
  int64_t done = cols / kFull * kFull;
  if (done < cols && cols - done < kLanes<T>) done -= kFull;
  if (done > 0) RunBlocks<Tag<T>, kBlock, true>(steps, matrices, rows, 0, done);
  while (done < cols) {
    const int64_t left = cols - done;
    // With enough rows, narrower strips waste fewer vectors than one that is partly empty.
    int64_t count = std::bit_floor<uint64_t>(left - kLanes<T>);
    if (count < kLanes<T> || std::has_single_bit<uint64_t>(left) || (left <= kFull && rows < 4)) {
      count = left;
    }
    RunStrip<T>(steps, matrices, rows, done, count);
    done += count;
  }
}

ChainLoop ChainLoopOf(KrDType dtype) {
  return dtype == KR_DTYPE_FLOAT32 ? RunChain<float> : RunChain<double>;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops {

ChainLoop FindChainLoop(const Loops& loops, KrDType dtype) {
  const std::string_view name = loops.target;
#define KEYRAIL_RETURN_IF_NAMED(target, space) \
  if (name == hwy::TargetName(target)) return space::ChainLoopOf(dtype);
  HWY_VISIT_TARGETS(KEYRAIL_RETURN_IF_NAMED)
#undef KEYRAIL_RETURN_IF_NAMED
  return nullptr;
}

}  // namespace keyrail::loops
#endif
