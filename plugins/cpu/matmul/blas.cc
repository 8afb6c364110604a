// Matrix products from a private, statically linked OpenBLAS. Nobody else in the process sees it.
#include "plugins/cpu/matmul/blas.h"

#include <limits>

#include "hwy/detect_targets.h"
#include "plugins/cpu/linalg/routines.h"

// The linker sends OpenBLAS here when it looks up OPENBLAS_NUM_THREADS. With one thread it starts
// none of its own, and runs on whichever of ours calls it.
extern "C" int __wrap_openblas_num_threads_env() { return 1; }

namespace keyrail::cpu {
namespace {

// OpenBLAS takes strides of 32 bits, and no row may start inside or before the previous one.
bool SuitsBlas(const Matrix& m) {
  const int64_t stride = m.row_stride / ItemSize(m.dtype);
  return m.rows == 1 || (stride >= m.cols && stride <= std::numeric_limits<blasint>::max());
}

blasint Leading(const Matrix& m) { return m.rows == 1 ? m.cols : m.row_stride / ItemSize(m.dtype); }

template <typename T, auto kGemm>
void Multiply(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  if (!SuitsBlas(c) || !SuitsBlas(a)) {
    for (int64_t i = 0; i < c.rows; ++i) {
      Multiply<T, kGemm>(c.Rows(i, 1), a.Rows(i, 1), b, accumulate);
    }
  } else if (!SuitsBlas(b)) {
    for (int64_t k = 0; k < b.rows; ++k) {
      Multiply<T, kGemm>(c, a.Cols(k, 1), b.Rows(k, 1), accumulate || k > 0);
    }
  } else {
    const T one = 1;
    const T keep = accumulate ? 1 : 0;
    kGemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, c.rows, c.cols, a.cols, BlasFactor(one),
          a.At<T>(0), Leading(a), b.At<T>(0), Leading(b), BlasFactor(keep), c.At<T>(0), Leading(c));
  }
}

}  // namespace

void AddBlasLoops(int64_t target, Loops& loops) {
  loops.product[KR_DTYPE_COMPLEX64].general = Multiply<std::complex<float>, cblas_cgemm>;
  loops.product[KR_DTYPE_COMPLEX128].general = Multiply<std::complex<double>, cblas_zgemm>;
  if (target == HWY_AVX2 || target == HWY_AVX3) return;  // Our own panels measure faster there.
  loops.product[KR_DTYPE_FLOAT32].general = Multiply<float, cblas_sgemm>;
  loops.product[KR_DTYPE_FLOAT64].general = Multiply<double, cblas_dgemm>;
}

}  // namespace keyrail::cpu
