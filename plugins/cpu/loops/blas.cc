// Matrix products from a private, statically linked OpenBLAS. Nobody else in the process sees it.
#include "cblas.h"
#include "plugins/cpu/loops/per_target.h"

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
    kGemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, c.rows, c.cols, a.cols, &one, a.data,
          Leading(a), b.data, Leading(b), &keep, c.data, Leading(c));
  }
}

}  // namespace

void AddBlasLoops(Loops& loops) {
  constexpr int64_t kPanelCols = 256;
  loops.product[KR_DTYPE_COMPLEX64] = {Multiply<std::complex<float>, cblas_cgemm>, kPanelCols};
  loops.product[KR_DTYPE_COMPLEX128] = {Multiply<std::complex<double>, cblas_zgemm>, kPanelCols};
}

}  // namespace keyrail::cpu
