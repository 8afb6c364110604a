// The stand-in for gebrd, which reflects a real matrix from both sides until it is bidiagonal. The
// original reads the rest of the matrix twice for each column, and this reads it once.
#include <cmath>
#include <limits>

#include "libs/loops/two_sided.h"
#include "plugins/cpu/linalg/stand_ins/parts.h"
#include "plugins/cpu/linalg/stand_ins/stand_in.h"

namespace keyrail::cpu {
namespace {

// The changes of a few steps are held back, so the present matrix is a - left right^T. Each step
// subtracts u y^T + x v^T, where u and v are its reflectors: u and x join left, and y and v right.
template <typename T>
class Bidiagonalizer {
 public:
  struct Band {
    T* values;
    T* scales;  // Of the reflectors that made them.
  };

  // There are at least as many rows as columns.
  Bidiagonalizer(Submatrix<T> a, Band diagonal, Band above)
      : a_(a),
        diagonal_(diagonal),
        above_(above),
        left_(a.rows, 2 * kSteps),
        right_(a.cols, 2 * kSteps),
        sums_(a.rows, PartsFor<T>(int64_t{a.rows} * a.cols)) {}

  // Gives false if it has done nothing.
  bool Run() {
    if (!left_ || !right_ || !sums_) return false;
    for (int64_t first = 0; first < a_.cols; first += kSteps) {
      const int64_t end = std::min<int64_t>(first + kSteps, a_.cols);
      for (int64_t i = first; i < end; ++i) {
        ReflectColumn(i, 2 * (i - first));
        if (i + 1 < a_.cols) ReflectRow(i, 2 * (i - first));
      }
      for (int64_t col = first + 1; col < a_.cols; ++col) {
        for (int64_t i = first; i < std::min(end, col); ++i) {
          *a_.At(i, col) = col == i + 1 ? above_.values[i] : *right_.At(col, 2 * (i - first) + 1);
        }
      }
      if (end == a_.cols) break;
      MultiplyInTiles<T>(a_.Part(end, end, a_.rows, a_.cols), -1, left_.Below(end), CblasNoTrans,
                         right_.Below(end), CblasTrans, 1);
    }
    above_.scales[a_.cols - 1] = 0;
    return true;
  }

 private:
  static constexpr int64_t kSteps = 16;

  // Replaces x by its reflector.
  static void MakeReflector(T* x, int64_t count, Band band, int64_t i) {
    band.values[i] = x[0];
    KEYRAIL_LAPACK(larfg_work)(count, &band.values[i], x + 1, 1, &band.scales[i]);
    x[0] = 1;
  }

  // `held` counts the columns of left and right that are in use.
  void ReflectColumn(int64_t i, int64_t held) {
    const int64_t rows = a_.rows - i;
    T* u = left_.At(i, held);
    std::copy_n(a_.At(i, i), rows, u);
    MultiplyVector<T>(u, 1, -1, left_.Part(i, 0, rows, held), CblasNoTrans, right_.At(i),
                      right_.leading, 1);
    MakeReflector(u, rows, diagonal_, i);
    std::copy_n(u, rows, a_.At(i, i));
    *a_.At(i, i) = diagonal_.values[i];
  }

  // Finds y and row i as u leaves it. The first column of the sums becomes a times that row.
  void PassOverRest(int64_t i, int64_t held) {
    const Submatrix<T> rest = a_.Part(i, i + 1, a_.rows, a_.cols);
    const T* u = left_.At(i, held);
    T weights[2 * kSteps];
    MultiplyVector<T>(weights, 1, 1, left_.Part(i, 0, rest.rows, held), CblasTrans, u, 1, 0);
    const int64_t parts = PartsFor<T>(int64_t{rest.rows} * rest.cols);
    ShareParts(parts, /*backwards=*/i % 2 == 0, [&](int64_t part) {
      const int64_t first = i + 1 + EvenCut(rest.cols, part, parts);
      const int64_t cols = i + 1 + EvenCut(rest.cols, part + 1, parts) - first;
      const ChainedProducts<T> chain = {u, diagonal_.scales[i], right_.At(first, held),
                                        right_.At(first, held + 1), sums_.At(i, part)};
      std::fill_n(chain.z, rest.rows, 0);
      std::fill_n(chain.y, cols, 0);
      for (int64_t j = 0; j < cols; ++j) chain.row[j] = *a_.At(i, first + j);
      const Submatrix<T> right = right_.Part(first, 0, cols, held);
      MultiplyVector<T>(chain.y, 1, -1, right, CblasNoTrans, weights, 1, 1);
      MultiplyVector<T>(chain.row, 1, -1, right, CblasNoTrans, left_.At(i), left_.leading, 1);
      RunChainedProducts(chain, a_.At(i, first), a_.leading, rest.rows, cols);
    });
    AddUpParts(sums_.Cols(0, parts), [&](int64_t) { return i; });
  }

  void ReflectRow(int64_t i, int64_t held) {
    PassOverRest(i, held);
    const Submatrix<T> rest = a_.Part(i + 1, i + 1, a_.rows, a_.cols);
    T* v = right_.At(i + 1, held + 1);
    T* x = left_.At(i + 1, held + 1);
    const T head = v[0];
    MakeReflector(v, rest.cols, above_, i);
    const T norm = above_.values[i];
    const T scale = above_.scales[i];
    // v is (row - norm e1) / (head - norm), so a v follows from a row, unless that underflowed.
    // LAPACK's drivers have scaled the matrix so that it cannot overflow.
    if (scale != 0 && std::abs(norm) > std::sqrt(std::numeric_limits<T>::min())) {
      std::copy_n(sums_.At(i + 1), rest.rows, x);
      KEYRAIL_BLAS(axpy)(rest.rows, -norm, rest.data, 1, x, 1);
      KEYRAIL_BLAS(scal)(rest.rows, scale / (head - norm), x, 1);
    } else {
      std::fill_n(x, rest.rows, 0);
      MultiplyVector<T>(x, 1, scale, rest, CblasNoTrans, v, 1, 1);
    }
    T weights[2 * kSteps] = {};
    MultiplyVector<T>(weights, 1, 1, right_.Part(i + 1, 0, rest.cols, held + 1), CblasTrans, v, 1,
                      0);
    MultiplyVector<T>(x, 1, -scale, left_.Part(i + 1, 0, rest.rows, held + 1), CblasNoTrans,
                      weights, 1, 1);
  }

  Submatrix<T> a_;
  Band diagonal_;
  Band above_;
  SpareMatrix<T> left_;
  SpareMatrix<T> right_;
  SpareMatrix<T> sums_;
};

constexpr lapack_int kFewestBidiagonalColumns = 64;

}  // namespace

#define KEYRAIL_GEBRD(name, T)                                                             \
  extern "C" void __real_##name##_(Count, Count, T*, Count, T*, T*, T*, T*, T*, Count,     \
                                   lapack_int&);                                           \
  extern "C" void __wrap_##name##_(Count m, Count n, T* a, Count lda, T* d, T* e, T* tauq, \
                                   T* taup, T* work, Count size, lapack_int& status) {     \
    if (size > 0 && m >= n && n >= kFewestBidiagonalColumns &&                             \
        Bidiagonalizer<T>({a, m, n, lda}, {d, tauq}, {e, taup}).Run()) {                   \
      return ReportDone(work, size, status);                                               \
    }                                                                                      \
    __real_##name##_(m, n, a, lda, d, e, tauq, taup, work, size, status);                  \
  }
KEYRAIL_GEBRD(sgebrd, float)
KEYRAIL_GEBRD(dgebrd, double)

}  // namespace keyrail::cpu
