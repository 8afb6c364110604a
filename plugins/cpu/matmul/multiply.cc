#include "plugins/cpu/matmul/multiply.h"

#include "libs/loops/dots/dots.h"
#include "plugins/cpu/common/libraries.h"

namespace keyrail::cpu {
namespace {

// A panel of this depth stays in the second-level cache while the rows of a pass by.
constexpr int64_t kPanelDepth = 1024;
// A narrow panel is read too often for that, and has to fit the first-level cache.
constexpr int64_t kNarrowPanelDepth = 256;
constexpr int64_t kStreamDepth = 8 * 1024;
// A b this small stays in the first-level cache however it lies.
constexpr int64_t kSmallBytes = 16 * 1024;
constexpr int64_t kEnoughTasks = 16;
// The columns of c in a task. One that makes its own copy of a should be wide.
constexpr int64_t kNarrowTask = 64;
constexpr int64_t kWideTask = 256;

// Every integer dtype, and bool, takes its result from the low bits of a 64-bit one.
KrDType ProductDType(KrDType dtype) {
  return IsInexact(dtype) || dtype == KR_DTYPE_UINT64 ? ComputeDType(dtype) : KR_DTYPE_INT64;
}

// The streaming loops load b as vectors, from any address. All else needs an aligned copy.
bool IsMisaligned(const Matrix& m, KrDType dtype) {
  return (reinterpret_cast<uintptr_t>(m.data) & (ItemSize(dtype) - 1)) != 0;
}

// Null unless one of the streaming loops suits.
ProductLoop StreamFor(KrDType dtype, int64_t rows, const Matrix& b) {
  if (rows > kFewRows || (b.dtype != dtype && ComputeDType(b.dtype) != dtype)) return nullptr;
  const auto& loops = ActiveLoops().product;
  const bool by_rows = b.HasDenseRows() && b.cols > loops[dtype].panel_cols;
  // For each row of c, a half type's last part of a vector costs as much as packing 32 elements.
  const int64_t length = by_rows ? b.cols : b.rows;
  if (b.dtype != dtype && length % 16 != 0 && length < 32 * rows) return nullptr;
  if (by_rows) return loops[b.dtype].stream_rows;
  return b.row_stride == ItemSize(b.dtype) ? loops[b.dtype].stream_columns : nullptr;
}

// The loop copies pairs of b as 32-bit elements, so its columns lie a whole number of those apart.
bool SuitsBfloat16Dots(const Matrix& c, const Matrix& a, const Matrix& b) {
  return b.dtype == KR_DTYPE_BFLOAT16 && c.dtype == KR_DTYPE_FLOAT32 && c.rows > kFewRows &&
         a.HasDenseRowsOf(b.dtype) && b.Transposed().HasDenseRows() && b.rows % 2 == 0 &&
         b.col_stride % 4 == 0 && std::min(b.rows, b.cols) >= 32 && dots::HasBfloat16Dots();
}

bool PrefersGeneral(const ProductLoops& loops, int64_t rows, const Matrix& b) {
  return loops.panel == nullptr ||
         (loops.general != nullptr && std::min({rows, b.rows, b.cols}) >= 32);
}

bool HasNarrowPanels(KrDType dtype) {
  const ProductLoops& loops = ActiveLoops().product[dtype];
  return loops.general == nullptr && loops.panel_cols * ItemSize(dtype) <= 64;
}

int64_t PanelDepth(KrDType dtype) {
  return HasNarrowPanels(dtype) ? kNarrowPanelDepth : kPanelDepth;
}

// Narrow panels pass over a so often that a large one is worth copying into the second-level cache.
bool PacksLeft(KrDType dtype, const Matrix& a, int64_t cols) {
  return HasNarrowPanels(dtype) && a.rows >= 96 && a.cols >= 2 * kNarrowPanelDepth &&
         cols >= kWideTask;
}

Product BlockOf(const Product& whole, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  return {whole.c.Block(row, col, rows, cols), whole.a.Rows(row, rows), whole.b.Cols(col, cols),
          whole.bias.Block(row, col, rows, cols)};
}

// Gives each task a rectangle of c.
void ShareResult(const Product& first, const Nest<3>& batch) {
  const Matrix& c = first.c;
  const int64_t depth = first.a.cols;
  int64_t height = EvenPart(c.rows, 528, 6);
  int64_t width = 0;
  if (c.rows <= kFewRows) {
    width = EvenPart(c.cols, std::clamp<int64_t>(c.cols / kEnoughTasks, 64, 2048), 64);
  } else {
    const KrDType dtype = ProductDType(c.dtype);
    const bool packs = PacksLeft(dtype, first.a, c.cols);
    if (packs) height = EvenPart(c.rows, 264, 6);
    const bool copies_a = packs || !first.a.HasDenseRowsOf(dtype) || IsMisaligned(first.a, dtype) ||
                          PrefersGeneral(ActiveLoops().product[dtype], c.rows, first.b);
    const int64_t wide = kWideTask * std::clamp<int64_t>(c.cols / (4 * kWideTask), 1, 4);
    width = std::min(c.cols, copies_a ? wide : kNarrowTask);
    while (height > 96 &&
           batch.count() * CeilDiv(c.cols, width) * CeilDiv(c.rows, height) < kEnoughTasks / 2) {
      height = EvenPart(height, CeilDiv(height, 2), 6);
    }
  }
  const int64_t across = CeilDiv(c.cols, width);
  const int64_t tasks = across * CeilDiv(c.rows, height);
  ParallelFor(
      batch.count() * tasks, ProductWork(height, depth, width), [&](int64_t begin, int64_t end) {
        Multiplier multiplier;
        for (int64_t i = begin; i < end; ++i) {
          const auto [to_c, to_a, to_b] = batch.OffsetsAt(i / tasks);
          const Product product = {c.Shifted(to_c), first.a.Shifted(to_a), first.b.Shifted(to_b),
                                   first.bias};
          const int64_t col = i % across * width;
          multiplier.Run(BlockOf(product, i % tasks / across * height, col, height, width),
                         col + width < c.cols ? product.b.Cols(col + width, width) : Matrix{});
        }
      });
}

// Gives each task some rows of b, and then adds up their products.
void ShareDepth(const Product& product, int64_t part_depth) {
  const auto& [c, a, b, bias] = product;
  const KrDType dtype = ProductDType(c.dtype);
  const int64_t parts = CeilDiv(b.rows, part_depth);
  Scratch scratch;
  const Matrix sums = NewMatrix(dtype, parts + 1, c.rows * c.cols, scratch);
  const auto sum = [&](int64_t i) { return Matrix::Dense(sums.At(i), dtype, c.rows, c.cols); };
  ParallelFor(parts, ProductWork(c.rows, part_depth, c.cols), [&](int64_t begin, int64_t end) {
    Multiplier multiplier;
    for (int64_t i = begin; i < end; ++i) {
      multiplier.Run({sum(i), a.Cols(i * part_depth, part_depth),
                      b.Rows(i * part_depth, part_depth), i == 0 ? bias : Matrix{}});
    }
  });
  ActiveLoops().fold(Fold::kSum, dtype).columns(sums.Rows(0, parts), 0, {sums.At(parts), nullptr});
  CopyMatrix(c, sum(parts));
}

}  // namespace

int64_t ProductWork(int64_t rows, int64_t depth, int64_t cols) {
  return (depth + 1) * cols * (1 + rows / 8);
}

Matrix NewPanels(KrDType dtype, int64_t rows, int64_t cols, Scratch& scratch) {
  const int64_t stride = OddLines(cols * ItemSize(dtype));
  return {scratch.Get(rows * stride), dtype, rows, cols, stride, ItemSize(dtype)};
}

// `add(c, accumulate)` adds a b to a c that has dense rows and holds the bias.
template <typename Add>
void Multiplier::WithStagedResult(const Product& product, const Add& add) {
  const Matrix c = StageOutput(product.c, ProductDType(product.c.dtype), c_);
  const bool biased = product.bias.data != nullptr;
  if (biased) CopyMatrix(c, product.bias);
  if (product.a.cols > 0) {
    add(c, biased);
  } else if (!biased) {
    FillWithZeros(c);
  }
  FinishOutput(product.c, c);
}

void Multiplier::Run(const Product& product, const Matrix& next_b) {
  WithStagedResult(product, [&](const Matrix& c, bool accumulate) {
    AddProduct(c, product.a, product.b, accumulate, next_b);
  });
}

void Multiplier::ShareBands(const Product& product) {
  const Matrix& b = product.b;
  const int64_t depth = EvenPart(b.rows, kStreamDepth, 16);
  WithStagedResult(product, [&](const Matrix& c, bool accumulate) {
    const Matrix a = IsMisaligned(product.a, c.dtype) ? DenseCopy(product.a, c.dtype, a_)
                                                      : StageInput(product.a, c.dtype, a_);
    const auto stream = ActiveLoops().product[b.dtype].stream_bands;
    ParallelFor(PlacesInBands(b), kStreams * b.rows, [&](int64_t begin, int64_t end) {
      for (int64_t k = 0; k < b.rows; k += depth) {
        stream(c, a.Cols(k, depth), b.Rows(k, depth), accumulate || k > 0, begin, end);
      }
    });
  });
}

void Multiplier::RunOnPanels(const Product& product, const Matrix& next_a) {
  const Matrix& a = product.a;
  const Matrix& b = product.b;
  const ProductLoops& loops = ActiveLoops().product[b.dtype];
  if (PrefersGeneral(loops, a.rows, b)) return Run(product);
  const int64_t depth = EvenPart(b.rows, PanelDepth(b.dtype), 16);
  WithStagedResult(product, [&](const Matrix& c, bool accumulate) {
    for (int64_t k = 0; k < b.rows; k += depth, accumulate = true) {
      const Matrix upcoming = k + depth < b.rows ? a.Cols(k + depth, depth) : next_a.Cols(0, depth);
      loops.panel(c, a.Cols(k, depth), b.Rows(k, depth), accumulate, upcoming);
    }
  });
}

void Multiplier::AddProduct(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate,
                            const Matrix& next_b) {
  if (SuitsBfloat16Dots(c, a, b)) {
    return dots::MultiplyBfloat16(c, a, b.Transposed(), accumulate, b_.Get(dots::kPanelBytes));
  }
  const KrDType dtype = c.dtype;
  const ProductLoops& loops = ActiveLoops().product[dtype];
  const ProductLoop stream = StreamFor(dtype, c.rows, b);
  const bool general = PrefersGeneral(loops, c.rows, b);
  // Every few rows of a pass over the panel again, so it should not be spread thinly in the cache.
  const bool spread = !general && c.rows > kFewRows &&
                      b.rows * std::abs(b.row_stride) > kSmallBytes &&
                      std::abs(b.row_stride) > loops.panel_cols * ItemSize(dtype);
  const bool pack = spread || !b.HasDenseRowsOf(dtype) || IsMisaligned(b, dtype);
  const int64_t width = general ? kWideTask : (pack ? loops.panel_cols : b.cols);
  const int64_t depth = EvenPart(b.rows, stream != nullptr ? kStreamDepth : PanelDepth(dtype), 16);
  const bool pack_left = PacksLeft(dtype, a, c.cols) || IsMisaligned(a, dtype);
  for (int64_t k = 0; k < b.rows; k += depth, accumulate = true) {
    const Matrix left = pack_left ? DenseCopy(a.Cols(k, depth), dtype, a_)
                                  : StageInput(a.Cols(k, depth), dtype, a_);
    if (stream != nullptr) {
      stream(c, left, b.Rows(k, depth), accumulate);
      continue;
    }
    for (int64_t col = 0; col < c.cols; col += width) {
      Matrix right = b.Block(k, col, depth, width);
      if (pack) right = DenseCopy(right, dtype, b_);
      if (general) {
        loops.general(c.Cols(col, width), left, right, accumulate);
        continue;
      }
      const Matrix upcoming = col + width < b.cols ? b.Block(k, col + width, depth, width)
                              : k + depth < b.rows ? b.Block(k + depth, 0, depth, width)
                                                   : next_b.Block(0, 0, depth, width);
      loops.panel(c.Cols(col, width), left, right, accumulate, upcoming);
    }
  }
}

void MultiplyBatch(const Product& first, const Nest<3>& batch) {
  const auto& [c, a, b, bias] = first;
  if (c.cols == 1 && c.rows > 1) {  // The loops want a long row of results, not a long column.
    Nest<3> swapped;
    for (int i = 0; i < batch.rank(); ++i) {
      const auto [to_c, to_a, to_b] = batch[i].strides;
      swapped.Push({batch[i].size, {to_c, to_b, to_a}});
    }
    return MultiplyBatch({c.Transposed(), b.Transposed(), a.Transposed(), bias.Transposed()},
                         swapped);
  }
  if (batch.rank() > 0) return ShareResult(first, batch);
  if (b.rows * b.cols < kWorkPerThread && c.rows <= kWorkPerThread &&
      ProductWork(c.rows, b.rows, c.cols) < kWorkPerThread) {
    Multiplier multiplier;
    return multiplier.Run(first);
  }
  // Whole rows of b are the longest runs of memory, and a narrow c has too little to share out.
  const bool by_depth = c.rows <= kFewRows && b.rows >= 128 &&
                        (c.cols < 64 || (b.HasDenseRows() && c.cols <= 16 * 1024));
  if (by_depth) {
    const int64_t most = std::max<int64_t>(64, CeilDiv(b.rows, kMaxFoldedRows));
    return ShareDepth(first, EvenPart(b.rows, most, 8));
  }
  const ProductLoop stream = StreamFor(ProductDType(c.dtype), c.rows, b);
  if (stream == nullptr || stream != ActiveLoops().product[b.dtype].stream_columns) {
    return ShareResult(first, batch);
  }
  Multiplier multiplier;
  multiplier.ShareBands(first);
}

}  // namespace keyrail::cpu
