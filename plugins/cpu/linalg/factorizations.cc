// Kernels of the matrix factorisations.
#include "plugins/cpu/linalg/lapack.h"

// All that LAPACK needs of the Fortran runtime, which is then not worth loading or bundling:
// `to = a // b`, cut or padded with blanks.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void _gfortran_concat_string(size_t length, char* to, size_t a_length, const char* a,
                                        size_t b_length, const char* b) {
  for (size_t i = 0; i < length; ++i) {
    to[i] = i < a_length ? a[i] : (i - a_length < b_length ? b[i - a_length] : ' ');
  }
}

namespace keyrail::cpu {
namespace {

// LAPACK counts its workspace in 32 bits, and does not notice when the count overflows. Beside the
// `squares` that grow fastest, a routine needs a few numbers for each row.
void RequireWorkspace(double squares, const Matrix& x) {
  const double per_row = 8 * static_cast<double>(std::min(x.rows, x.cols));
  if (squares + per_row > std::numeric_limits<lapack_int>::max()) {
    Fail(KR_ERROR_VALUE, "LAPACK cannot index the workspace that the vectors of a matrix of ",
         x.rows, " by ", x.cols, " need");
  }
}

struct Cholesky {
  template <typename T>
  static void Run(const Item& item) {
    // The upper factor is the transpose of the transpose's lower one.
    const auto turned = [&](const Matrix& m) {
      return item.args[1].as.i != 0 ? m.Transposed() : m;
    };
    Columns<T> a(turned(item.Input()));
    lapack_int info = FactorCholesky(a.block());
    // OpenBLAS lets NaN spread, as NumPy's cholesky does. A status has to tell of it.
    for (lapack_int i = 0; item.call.num_results == 2 && info == 0 && i < a.rows(); ++i) {
      if (std::isnan(std::real(a(i, i)))) info = i + 1;
    }
    item.Report(info, "a matrix is not positive definite");
    a.ZeroTriangle(/*upper=*/true);
    a.Store(turned(item.Result(0)));
  }
};

struct Lu {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    std::vector<lapack_int> pivots;
    item.Report(FactorLu(a, pivots), "a matrix is singular");
    a.Store(item.Result(0));
    const lapack_int count = std::min(a.rows(), a.cols());
    for (lapack_int i = 0; i < count; ++i) item.Integers<int32_t>(1, count)[i] = pivots[i] - 1;
  }
};

struct Ldl {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    a.ZeroTriangle(/*upper=*/true);
    const auto factor =
        item.args[1].as.i != 0 ? KEYRAIL_LAPACK_PAIR(sytrf, hetrf) : KEYRAIL_LAPACK(sytrf);
    const lapack_int n = a.rows();
    item.Report(n == 0 ? 0
                       : factor(LAPACK_COL_MAJOR, 'L', n, a.data(), a.leading(),
                                item.Integers<int32_t>(1, n)),
                "a matrix is singular");
    a.Store(item.Result(0));
  }
};

struct Determinant {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    std::vector<lapack_int> pivots;
    CheckInfo(std::min(FactorLu(a, pivots), 0));  // A singular matrix has a determinant too.
    // The magnitude is mantissa * 2^exponent, so that no partial product overflows.
    T sign = 1;
    double mantissa = 1;
    int64_t exponent = 0;
    for (lapack_int i = 0; i < a.rows(); ++i) {
      const RealOf<T> size = std::abs(a(i, i));
      const T unit = size == 0
                         ? T(0)
                         : (std::isinf(size) ? T(std::copysign(RealOf<T>(1), std::real(a(i, i))))
                                             : a(i, i) / size);
      sign *= pivots[i] == i + 1 ? unit : -unit;
      int shifts[2] = {};
      mantissa = std::frexp(mantissa * std::frexp(double{size}, &shifts[0]), &shifts[1]);
      exponent += shifts[0] + shifts[1];
    }
    Columns<T> first(1, 1);
    first(0) = sign + T(0);  // Never -0.
    if (item.call.num_results == 1) {
      first(0) *= static_cast<RealOf<T>>(std::scalbln(mantissa, exponent));
    } else {
      Columns<double> logarithm(1, 1);
      logarithm(0) = (std::log2(mantissa) + static_cast<double>(exponent)) * std::log(2.0);
      logarithm.Store(item.Result(1));
    }
    first.Store(item.Result(0));
  }
};

struct Eigh {
  template <typename T>
  static void Run(const Item& item) {
    const Matrix x = item.Input();
    const bool vectors = item.call.num_results == 2;
    if (vectors) RequireWorkspace(2 * static_cast<double>(x.rows * x.cols), x);
    Columns<T> a(x);
    a.ZeroTriangle(/*upper=*/true);
    a.RequireFinite();
    Columns<RealOf<T>> values(a.rows(), 1);
    CheckInfo(KEYRAIL_LAPACK_PAIR(syevd, heevd)(LAPACK_COL_MAJOR, vectors ? 'V' : 'N', 'L',
                                                a.rows(), a.data(), a.leading(), values.data()));
    values.Store(item.Result(0));
    if (vectors) a.Store(item.Result(1));
  }
};

struct Eig {
  template <typename T>
  static void Run(const Item& item) {
    using Complex = std::complex<RealOf<T>>;
    Columns<T> a(item.Input());
    a.RequireFinite();
    const lapack_int n = a.rows();
    const lapack_int wanted = item.call.num_results == 2 ? n : 0;
    const char job = wanted > 0 ? 'V' : 'N';
    Columns<Complex> values(n, 1);
    Columns<Complex> vectors(n, wanted);
    if constexpr (kIsComplex<T>) {
      CheckInfo(KEYRAIL_LAPACK(geev)(LAPACK_COL_MAJOR, 'N', job, n, a.data(), a.leading(),
                                     values.data(), nullptr, 1, vectors.data(), vectors.leading()));
    } else {
      Columns<T> parts(n, 2);
      Columns<T> packed(n, wanted);
      CheckInfo(KEYRAIL_LAPACK(geev)(LAPACK_COL_MAJOR, 'N', job, n, a.data(), a.leading(),
                                     &parts(0, 0), &parts(0, 1), nullptr, 1, packed.data(),
                                     packed.leading()));
      for (lapack_int j = 0; j < n; ++j) values(j) = Complex(parts(j, 0), parts(j, 1));
      // A conjugate pair of vectors comes as a column of real parts and one of imaginary parts.
      for (lapack_int j = 0; j < wanted; ++j) {
        for (lapack_int i = 0; i < n; ++i) {
          vectors(i, j) = parts(j, 1) < 0
                              ? std::conj(vectors(i, j - 1))
                              : Complex(packed(i, j), parts(j, 1) > 0 ? packed(i, j + 1) : 0);
        }
      }
    }
    values.Store(item.Result(0));
    if (wanted > 0) vectors.Store(item.Result(1));
  }
};

// Replaces the first `cols` columns by R and the reflectors, and gives the reflectors' scales.
template <typename T>
Columns<T> Reflect(Columns<T>& a, int64_t cols) {
  Columns<T> scales(std::min<int64_t>(a.rows(), cols), 1);
  // LAPACK would ask for a whole block of rows, and overflow, even if the matrix has only one.
  constexpr int64_t kBlockRows = 32;
  Columns<T> work(std::max<int64_t>(cols * std::clamp<int64_t>(scales.rows(), 1, kBlockRows), 1),
                  1);
  CheckInfo(KEYRAIL_LAPACK(geqrf_work)(LAPACK_COL_MAJOR, a.rows(), static_cast<lapack_int>(cols),
                                       a.data(), a.leading(), scales.data(), work.data(),
                                       work.rows()));
  return scales;
}

struct HouseholderQr {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    Reflect(a, a.cols()).Store(item.Result(1));
    a.Store(item.Result(0));
  }
};

struct Qr {
  template <typename T>
  static void Run(const Item& item) {
    const Matrix x = item.Input();
    const Matrix q = item.Result(0);
    const auto rows = static_cast<lapack_int>(x.rows);
    Columns<T> a(x.rows, std::max(x.cols, q.cols));
    a.Load(x);
    Columns<T> scales = Reflect(a, x.cols);
    const Matrix r = item.Result(1);
    a.Store(r);
    ParallelFor(r.cols > 0 ? r.rows : 0, r.cols / 2 + 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = std::max<int64_t>(begin, 1); i < end; ++i)
        FillWithZeros(r.Block(i, 0, 1, i));
    });
    CheckInfo(KEYRAIL_LAPACK_PAIR(orgqr, ungqr)(LAPACK_COL_MAJOR, rows,
                                                static_cast<lapack_int>(q.cols), scales.rows(),
                                                a.data(), a.leading(), scales.data()));
    a.Store(q);
  }
};

struct Svd {
  // What gesdd needs in order to find the vectors.
  static double Workspace(const Matrix& x, bool is_complex) {
    const auto n = static_cast<double>(std::min(x.rows, x.cols));
    const auto m = static_cast<double>(std::max(x.rows, x.cols));
    if (is_complex) return std::max(5 * n * n, 2 * (m + n) * n);
    const bool starts_with_qr = m >= std::floor(n * 11 / 6);
    return (starts_with_qr ? 4 : 3) * n * n;
  }

  template <typename T>
  static void Run(const Item& item) {
    const Matrix x = item.Input();
    const bool vectors = item.call.num_results == 3;
    if (vectors) RequireWorkspace(Workspace(x, kIsComplex<T>), x);
    // The transpose has the same values, and a tall matrix is the quicker.
    Columns<T> a(!vectors && x.rows < x.cols ? x.Transposed() : x);
    a.RequireFinite();
    // An empty matrix leaves them as they start.
    const auto factor = [&](int i) {
      return vectors ? Columns<T>::Identity(item.Result(i).rows, item.Result(i).cols)
                     : Columns<T>(0, 0);
    };
    Columns<T> u = factor(0);
    Columns<T> vh = factor(2);
    Columns<RealOf<T>> values(std::min(a.rows(), a.cols()), 1);
    const char job = !vectors ? 'N' : (item.args[1].as.i != 0 ? 'A' : 'S');
    if (values.rows() > 0) {
      CheckInfo(KEYRAIL_LAPACK(gesdd)(LAPACK_COL_MAJOR, job, a.rows(), a.cols(), a.data(),
                                      a.leading(), values.data(), u.data(), u.leading(), vh.data(),
                                      vh.leading()));
    }
    values.Store(item.Result(vectors ? 1 : 0));
    if (!vectors) return;
    u.Store(item.Result(0));
    vh.Store(item.Result(2));
  }
};

}  // namespace

void RegisterFactorizations(const Registrar& registrar) {
  LAPACKE_set_nancheck(0);  // NaN should spread through solve and det, as it does in NumPy.
  RegisterRoutine<Cholesky>(registrar, "cholesky", 2);
  RegisterRoutine<Cholesky>(registrar, "try_cholesky", 2);
  RegisterRoutine<Determinant>(registrar, "det", 1);
  RegisterRoutine<Determinant>(registrar, "slogdet", 1);
  RegisterRoutine<Eigh>(registrar, "eigh", 1);
  RegisterRoutine<Eigh>(registrar, "eigvalsh", 1);
  RegisterRoutine<Eig>(registrar, "eig", 1);
  RegisterRoutine<Eig>(registrar, "eigvals", 1);
  RegisterRoutine<Qr>(registrar, "qr", 2);
  RegisterRoutine<Svd>(registrar, "svd", 2);
  RegisterRoutine<Svd>(registrar, "svdvals", 1);
  RegisterRoutine<Lu>(registrar, "lu_factor", 1);
  RegisterRoutine<Ldl>(registrar, "ldl_factor", 2);
  RegisterRoutine<HouseholderQr>(registrar, "householder_qr", 1);
}

}  // namespace keyrail::cpu
