#include "plugins/cpu/linalg/triangular.h"

#include "plugins/cpu/linalg/sharing.h"
#include "plugins/cpu/linalg/submatrix_products.h"

namespace keyrail::cpu {
namespace {

// A matrix of a lower order is not worth cutting up.
constexpr int64_t kLeastCutOrder = 224;
// Fewer do not make a product worth its packing.
constexpr int64_t kFewRightSides = 16;

template <typename T>
void SwapRows(Submatrix<T> a, const lapack_int* pivots, int64_t begin, int64_t end) {
  KEYRAIL_LAPACK(laswp_work)(LAPACK_COL_MAJOR, a.cols, a.data, a.leading, begin + 1, end, pivots,
                             1);
}

template <typename T>
void Substitute(CBLAS_SIDE side, CBLAS_UPLO triangle, CBLAS_TRANSPOSE form, CBLAS_DIAG diagonal,
                Submatrix<T> a, Submatrix<T> b) {
  const T one = 1;
  KEYRAIL_BLAS(trsm)(CblasColMajor, side, triangle, form, diagonal, b.rows, b.cols, BlasFactor(one),
                     a.data, a.leading, b.data, b.leading);
}

// Replaces b by the solution of a x = b. Halving turns most of the work into products.
template <typename T>
void SolveByHalves(CBLAS_UPLO triangle, CBLAS_DIAG diagonal, Submatrix<T> a, Submatrix<T> b) {
  if (b.rows < 64 || b.cols < kFewRightSides) {
    return Substitute(CblasLeft, triangle, CblasNoTrans, diagonal, a, b);
  }
  const int64_t middle = CeilDiv(b.rows, 64) * 32;
  std::pair<int64_t, int64_t> first = {0, middle};  // Its start and its size.
  std::pair<int64_t, int64_t> second = {middle, b.rows - middle};
  if (triangle == CblasUpper) std::swap(first, second);
  const auto sides = [&](auto half) { return b.Rows(half.first, half.second); };
  const auto part = [&](auto rows, auto cols) {
    return a.Part(rows.first, cols.first, rows.second, cols.second);
  };
  SolveByHalves(triangle, diagonal, part(first, first), sides(first));
  MultiplyBlocks<T>(sides(second), -1, part(second, first), CblasNoTrans, sides(first),
                    CblasNoTrans, 1);
  SolveByHalves(triangle, diagonal, part(second, second), sides(second));
}

// Calls `solve(part)` for some of the columns at a time.
template <typename T, typename Solve>
void ShareRightSides(Submatrix<T> b, const Solve& solve) {
  constexpr int64_t kWorthAThread = 1 << 21;
  const int64_t fewest = std::max<int64_t>(64, kWorthAThread / (int64_t{b.rows} * b.rows + 1));
  if (b.rows == 0) return;
  if (b.cols <= fewest) return solve(b);
  const int64_t width = EvenPart(b.cols, std::max<int64_t>(fewest, CeilDiv(b.cols, 8)), 8);
  ShareTasks(CeilDiv(b.cols, width), [&](int64_t i) { solve(b.Cols(i * width, width)); });
}

}  // namespace

template <typename T>
lapack_int FactorLu(Submatrix<T> a, lapack_int* pivots) {
  const auto factor = [](Submatrix<T> part, lapack_int* its_pivots) {
    return KEYRAIL_LAPACK(getrf_work)(LAPACK_COL_MAJOR, part.rows, part.cols, part.data,
                                      part.leading, its_pivots);
  };
  const lapack_int order = std::min(a.rows, a.cols);
  if (order < kLeastCutOrder) return factor(a, pivots);
  const Slabs slabs(a.rows, a.cols, SlabWidth(order));
  lapack_int status = 0;
  slabs.Sweep(
      [&](int64_t slab, int64_t panel) {
        const Submatrix<T> l = slabs.Panel(a, panel);
        const Submatrix<T> c = slabs.Of(a, slab);
        const int64_t start = slabs.Start(panel);
        const Submatrix<T> u = c.Rows(start, l.cols);
        SwapRows(c, pivots, start, start + l.cols);
        SolveByHalves(CblasLower, CblasUnit, l, u);
        MultiplyBlocks<T>(c.Below(start + l.cols), -1, l.Below(l.cols), CblasNoTrans, u,
                          CblasNoTrans, 1);
      },
      [&](int64_t panel) {
        const Submatrix<T> l = slabs.Panel(a, panel);
        const auto start = static_cast<lapack_int>(slabs.Start(panel));
        const lapack_int zero = factor(l, pivots + start);
        if (status == 0 && zero > 0) status = start + zero;
        for (lapack_int i = 0; i < l.cols; ++i) pivots[start + i] += start;
      });
  ShareTasks(slabs.panels() - 1,
             [&](int64_t i) { SwapRows(slabs.Of(a, i), pivots, slabs.Start(i + 1), order); });
  return status;
}

template <typename T>
void SolveLu(Submatrix<T> lu, const lapack_int* pivots, Submatrix<T> b) {
  if (b.cols < kFewRightSides) {
    KEYRAIL_LAPACK(getrs_work)(LAPACK_COL_MAJOR, 'N', lu.rows, b.cols, lu.data, lu.leading, pivots,
                               b.data, b.leading);
    return;
  }
  ShareRightSides(b, [&](Submatrix<T> part) {
    SwapRows(part, pivots, 0, lu.rows);
    SolveByHalves(CblasLower, CblasUnit, lu, part);
    SolveByHalves(CblasUpper, CblasNonUnit, lu, part);
  });
}

template <typename T>
lapack_int FactorCholesky(Submatrix<T> a) {
  const auto factor = [](Submatrix<T> part) {
    return KEYRAIL_LAPACK(potrf_work)(LAPACK_COL_MAJOR, 'L', part.cols, part.data, part.leading);
  };
  if (a.rows < kLeastCutOrder) return factor(a);
  const Slabs slabs(a.rows, a.cols, SlabWidth(a.rows));
  // The work stops at the first panel that fails, at the same point whatever the threads.
  std::atomic<int64_t> failed = slabs.count();
  lapack_int status = 0;
  slabs.Sweep(
      [&](int64_t slab, int64_t panel) {
        if (panel >= failed) return;
        const Submatrix<T> c = slabs.Panel(a, slab);
        const Submatrix<T> l = slabs.Of(a, panel).Below(slabs.Start(slab));
        MultiplyBlocks<T>(c, -1, l, CblasNoTrans, l.Rows(0, c.cols), CblasConjTrans, 1);
      },
      [&](int64_t panel) {
        if (panel >= failed) return;
        const Submatrix<T> l = slabs.Panel(a, panel);
        if (const lapack_int minor = factor(l); minor > 0) {
          status = slabs.Start(panel) + minor;
          failed = panel;
          return;
        }
        Substitute(CblasRight, CblasLower, CblasConjTrans, CblasNonUnit, l, l.Below(l.cols));
      });
  return status;
}

template <typename T>
void SolveTriangle(Submatrix<T> a, bool lower, bool unit_diagonal, Submatrix<T> b) {
  ShareRightSides(b, [&](Submatrix<T> part) {
    SolveByHalves(lower ? CblasLower : CblasUpper, unit_diagonal ? CblasUnit : CblasNonUnit, a,
                  part);
  });
}

#define KEYRAIL_INSTANTIATE(T)                                          \
  template lapack_int FactorLu(Submatrix<T>, lapack_int*);              \
  template void SolveLu(Submatrix<T>, const lapack_int*, Submatrix<T>); \
  template lapack_int FactorCholesky(Submatrix<T>);                     \
  template void SolveTriangle(Submatrix<T>, bool, bool, Submatrix<T>);
KEYRAIL_INSTANTIATE(float)
KEYRAIL_INSTANTIATE(double)
KEYRAIL_INSTANTIATE(std::complex<float>)
KEYRAIL_INSTANTIATE(std::complex<double>)
#undef KEYRAIL_INSTANTIATE

}  // namespace keyrail::cpu
