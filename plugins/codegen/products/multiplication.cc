#include "plugins/codegen/products/multiplication.h"

#include <bit>

namespace keyrail::codegen {
namespace {

// With fewer multiplications than this, a kernel of its own would not repay its compiling.
constexpr double kLeastTiledWork = 1 << 16;
constexpr int64_t kFewRows = 4;

struct ProductPlan {
  ProductMethod method = kPlainMethod;
  std::array<int64_t, 3> tile = {1, 1, 0};  // Its rows, columns and depth.
  int thread_rows = 0;                      // The kernel's kRows.
  int run = 0;                              // Its kRun.
  int shared_elements = 0;
  int64_t most_depth = 1 << 20;  // Beyond this its sums would lose too many digits.
};

int64_t RoundedUp(int64_t count, int64_t step) { return CeilDiv(count, step) * step; }

int64_t TilesOf(const Multiplication& m, const ProductPlan& plan) {
  return m.batches.count() * CeilDiv(m.rows, plan.tile[0]) * CeilDiv(m.cols, plan.tile[1]);
}

double WorkOf(const Multiplication& m) {
  return static_cast<double>(m.batches.count() * m.rows * m.cols) * static_cast<double>(m.depth);
}

int SumSize(const Multiplication& m) {
  return static_cast<int>(ItemSize(ComputeType(m.dtype).dtype));
}

ProductPlan PlanPlainly(const Multiplication& m, const Dialect& dialect, ProductMethod method) {
  constexpr int64_t kSideOfShare = 32;
  const int64_t side = dialect.is_serial() ? kSideOfShare : 1;
  return {.method = method, .tile = {side, side, std::max<int64_t>(m.depth, 1)}};
}

// Large tiles pack each factor fewer times, but every core should get an equal share.
ProductPlan PlanOwnTiles(const Multiplication& m, const Dialect& dialect, int64_t panel) {
  constexpr int64_t kMostExtraCuts = 8;
  constexpr int64_t kCostOfRow = 6;  // Of packing one element, in multiplications.
  const int64_t cost_of_col = m.b.is_dense ? 12 : 32;
  const int64_t fewest_down = CeilDiv(m.rows, kMostTileRows);
  const int64_t fewest_across = CeilDiv(m.cols, kMostTileBytes / SumSize(m));
  const int64_t extra = std::min<int64_t>(dialect.units, kMostExtraCuts);
  ProductPlan best;
  int64_t least = INT64_MAX;
  for (int64_t down = fewest_down; down < fewest_down + extra; ++down) {
    for (int64_t across = fewest_across; across < fewest_across + extra; ++across) {
      const int64_t rows = RoundedUp(CeilDiv(m.rows, down), kSliverRows);
      const int64_t cols = RoundedUp(CeilDiv(m.cols, across), panel);
      const ProductPlan plan = {.method = kTiledMethod, .tile = {rows, cols}};
      const int64_t cost = CeilDiv(TilesOf(m, plan), dialect.units) *
                           (rows * cols + rows * kCostOfRow + cols * cost_of_col);
      if (cost < least) best = plan, least = cost;
    }
  }
  return best;
}

ProductPlan PlanAlone(const Multiplication& m, const Dialect& dialect) {
  const int64_t panel = int64_t{2} * std::max(dialect.vector_bytes / SumSize(m), 1);
  if (m.rows > kFewRows) return PlanOwnTiles(m, dialect, panel);
  const int64_t cuts =
      std::max(RoundedUp(CeilDiv(m.cols, kMostStreamedCols) * m.batches.count(), dialect.units) /
                   m.batches.count(),
               int64_t{1});
  const int rows = m.rows == 1 ? 1 : kFewRows;
  return {.method = kStreamedMethod,
          .tile = {rows, RoundedUp(CeilDiv(m.cols, cuts), panel)},
          .thread_rows = rows};
}

ProductPlan PlanSharedTiles(const Multiplication& m, const Dialect& dialect, int side) {
  const int rows = dialect.threads / kThreadsAcross * side;
  const int cols = kThreadsAcross * side;
  return {.method = kTiledMethod,
          .tile = {rows, cols},
          .thread_rows = side,
          .shared_elements = kSharedTileArea / side * (rows + cols + (SumSize(m) == 4 ? 8 : 0))};
}

ProductPlan PlanTogether(const Multiplication& m, const Dialect& dialect) {
  constexpr int kFewestThreads = 64;
  if (m.rows > 2 * kFewRows && dialect.threads >= kFewestThreads) {
    constexpr int64_t kMostDepthWithoutTotals = 8192;
    const ProductPlan large = PlanSharedTiles(m, dialect, 8);
    const bool suits = SumSize(m) == 4 && m.depth <= kMostDepthWithoutTotals &&
                       2 * m.rows > large.tile[0] && 2 * m.cols > large.tile[1] &&
                       TilesOf(m, large) >= dialect.units;
    return suits ? large : PlanSharedTiles(m, dialect, 4);
  }
  constexpr int64_t kNeighbours = 32;  // Threads whose reads make one access.
  const int rows = m.rows == 1 ? 1 : kFewRows;
  const bool is_deep = m.b.is_deep;
  const int run = m.b.form[kFactorKind] >= kByteCodeFactor ? 16 : (is_deep ? 8 : 4);
  // A thread should get a few runs, and neighbours should read neighbouring memory.
  const int64_t most_turns =
      is_deep ? kNeighbours : dialect.threads / std::min(kNeighbours, m.cols);
  const auto turns = static_cast<int64_t>(std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(m.depth / (int64_t{2} * run), most_turns), 1, dialect.threads)));
  return {.method = kStreamedMethod,
          .tile = {rows, dialect.threads / turns},
          .thread_rows = rows,
          .run = run,
          .shared_elements = rows * dialect.threads,
          .most_depth = turns * run * 1024};
}

// Slices of the depth give work to idle units, and keep very long sums accurate.
int64_t DepthOfSlice(const Multiplication& m, const Dialect& dialect, const ProductPlan& plan) {
  constexpr int64_t kMostSlices = 1024;
  const int64_t least_depth = dialect.is_serial() ? 16384 : 1024;
  const int64_t groups_wanted = int64_t{dialect.units} * (dialect.is_serial() ? 1 : 2);
  const int64_t slices = std::max(std::min(groups_wanted / TilesOf(m, plan), m.depth / least_depth),
                                  CeilDiv(m.depth, plan.most_depth));
  return RoundedUp(
      CeilDiv(std::max<int64_t>(m.depth, 1), std::clamp<int64_t>(slices, 1, kMostSlices)),
      kTermsAtOnce);
}

void LaunchProduct(const Queue& queue, const Multiplication& m, const ProductPlan& plan) {
  const bool is_flat = plan.method == kPlainMethod || plan.method == kSlicesMethod;
  const bool is_small = WorkOf(m) < kLeastTiledWork && plan.method == kPlainMethod;
  absl::InlinedVector<Place, 8> places;
  absl::InlinedVector<int64_t, 32> strides;
  absl::InlinedVector<int64_t, 8> steps;
  for (const Side& side : m.sides) {
    places.push_back(side.place);
    strides.insert(strides.end(), side.strides.begin(), side.strides.end());
    const int64_t step = side.strides[3];
    steps.push_back(step == 0 || step == ItemSize(side.dtype) ? step : -1);
  }

  Launch launch(
      queue, "MultiplyFactors",
      {ComputeType(m.dtype), plan.method, std::ssize(m.sides), plan.thread_rows, plan.run},
      is_small && m.epilogue.empty() ? 0 : kLargeWork);
  launch.Define(m.epilogue)
      .Buffer("a", m.a.place)
      .Hints("a_form", m.a.form)
      .Numbers("a_measures", m.a.used_measures())
      .Buffer("b", m.b.place)
      .Hints("b_form", m.b.form)
      .Numbers("b_measures", is_small ? m.b.measures : m.b.used_measures())
      .Buffer("scales", m.b.scales)
      .Buffer("offsets", m.b.offsets)
      .AnyLoops("batches", m.batches)
      .Number("count", m.batches.count())
      .Number("inners", m.inners)
      .Numbers("sizes", std::array{m.rows, m.cols, m.depth})
      .Numbers("tile", plan.tile)
      .Buffers("sides", places)
      .Numbers("strides", strides)
      .Hints("steps", steps)
      .DType("dtype", m.dtype)
      .Numbers("numbers", m.numbers)
      .Shared("shared", plan.shared_elements * SumSize(m));
  const std::array<int64_t, 3> flags = {m.a.order(), m.b.order(), m.has_bias};
  // Few rows take as long as reading the right factor does.
  const double work = WorkOf(m) * (plan.method == kStreamedMethod ? 32 : 1);
  FoldsFlags(queue.dialect(), work) || !m.epilogue.empty() ? launch.Hints("flags", flags)
                                                           : launch.Numbers("flags", flags);
  const int64_t tiles = TilesOf(m, plan) * std::max<int64_t>(CeilDiv(m.depth, plan.tile[2]), 1);
  is_flat ? launch.RunThreads(tiles) : launch.Run(tiles);
}

// One launch writes each slice's sums, and a second adds those up and finishes them.
void RunInSlices(const Queue& queue, Multiplication& m, const ProductPlan& plan) {
  const int64_t slices = CeilDiv(m.depth, plan.tile[2]);
  const int64_t count = m.batches.count();
  const KrDType wide = ComputeType(m.dtype).dtype;
  const int64_t size = ItemSize(wide);
  const int64_t matrix = m.rows * m.cols * size;
  const Tensor sums = queue.Scratch(wide, slices * count * m.rows * m.cols);

  Multiplication last = {.dtype = std::exchange(m.dtype, wide),
                         .rows = m.rows,
                         .cols = m.cols,
                         .depth = slices,
                         .a = Factor::Strided(sums.get(), 0, count * matrix),
                         .inners = std::exchange(m.inners, count),
                         .sides = std::move(m.sides),
                         .has_bias = std::exchange(m.has_bias, false),
                         .epilogue = std::exchange(m.epilogue, {}),
                         .numbers = std::exchange(m.numbers, {})};
  last.batches.Push({count, {matrix, 0}});
  m.sides = {{sums, wide, {count * matrix, matrix, m.cols * size, size}}, {}};
  LaunchProduct(queue, m, plan);
  LaunchProduct(queue, last, PlanPlainly(last, queue.dialect(), kSlicesMethod));
}

}  // namespace

bool FoldsFlags(const Dialect& dialect, double multiplications) {
  return !dialect.is_serial() && multiplications >= (1 << 24);
}

void Multiplication::Run(const Queue& queue) {
  const Dialect& dialect = queue.dialect();
  if (batches.count() * rows * cols == 0) return;
  // Few columns are few rows of the transposed product.
  const bool swaps = cols <= kFewRows && cols < rows && b.is_strided();
  if (swaps) {
    std::swap(a, b);
    std::swap(rows, cols);
    for (Side& side : sides) std::swap(side.strides[2], side.strides[3]);
  }
  uint64_t batch_strides[2] = {};
  for (int left = batches.rank(); left > 0; --left) {
    strided::Axis<2> axis = batches.Take(0);
    if (swaps) std::swap(axis.strides[0], axis.strides[1]);
    for (const int k : {0, 1}) batch_strides[k] |= axis.strides[k];
    batches.Push(axis);
  }
  a.Settle(dialect, batch_strides[0]);
  b.Settle(dialect, batch_strides[1]);

  constexpr int64_t kTinyMatrix = 64;
  const bool is_plain = KindOf(dtype) != Kind::kFloat || WorkOf(*this) < kLeastTiledWork ||
                        (rows * cols <= kTinyMatrix && depth <= kTinyMatrix / 4);
  ProductPlan plan = is_plain              ? PlanPlainly(*this, dialect, kPlainMethod)
                     : dialect.is_serial() ? PlanAlone(*this, dialect)
                                           : PlanTogether(*this, dialect);
  if (WorkOf(*this) >= kLeastTiledWork) plan.tile[2] = DepthOfSlice(*this, dialect, plan);
  plan.tile[2] < depth ? RunInSlices(queue, *this, plan) : LaunchProduct(queue, *this, plan);
}

}  // namespace keyrail::codegen
