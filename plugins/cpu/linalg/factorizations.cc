// Kernels of the matrix factorisations, on the LAPACK in our private OpenBLAS. Each matrix of a
// batch is copied to column-major order and factorised by one thread.
#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <tuple>
#include <vector>

#define lapack_complex_float std::complex<float>
#define lapack_complex_double std::complex<double>
#include "keyrail/sdk/element.h"
#include "lapacke.h"
#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/staging.h"
#include "plugins/cpu/kernels.h"

// All that LAPACK needs of the Fortran runtime, which is then not worth loading or bundling:
// `to = a // b`, cut or padded with blanks.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void _gfortran_concat_string(size_t length, char* to, size_t a_length, const char* a,
                                        size_t b_length, const char* b) {
  for (size_t i = 0; i < length; ++i) {
    to[i] = i < a_length ? a[i] : (i - a_length < b_length ? b[i - a_length] : ' ');
  }
}

// The routine for T, where the real and the complex ones may have different names.
#define KEYRAIL_LAPACK_PAIR(real, complex) \
  std::get<kPrecision<T>>(                 \
      std::tuple(&LAPACKE_s##real, &LAPACKE_d##real, &LAPACKE_c##complex, &LAPACKE_z##complex))
#define KEYRAIL_LAPACK(name) KEYRAIL_LAPACK_PAIR(name, name)

namespace keyrail::cpu {
namespace {

template <typename T>
using RealOf = decltype(std::abs(T()));
template <typename T>
constexpr int kPrecision = (kIsComplex<T> ? 2 : 0) + (sizeof(RealOf<T>) == 8 ? 1 : 0);

// A column-major matrix, which starts as zeros.
template <typename T>
class Columns {
 public:
  Columns(int64_t rows, int64_t cols) : rows_(rows), cols_(cols) {
    if (rows * cols > std::numeric_limits<lapack_int>::max()) {
      Fail(KR_ERROR_VALUE, "LAPACK cannot index a matrix of ", rows, " by ", cols);
    }
    elements_.resize(std::max<int64_t>(rows * cols, 1));
  }
  explicit Columns(const Matrix& from) : Columns(from.rows, from.cols) { Load(from); }

  static Columns Identity(int64_t rows, int64_t cols) {
    Columns identity(rows, cols);
    for (int64_t i = 0; i < std::min(rows, cols); ++i) identity(i, i) = 1;
    return identity;
  }

  lapack_int rows() const { return static_cast<lapack_int>(rows_); }
  lapack_int cols() const { return static_cast<lapack_int>(cols_); }
  lapack_int leading() const { return std::max(rows(), 1); }
  T* data() { return elements_.data(); }
  T& operator()(int64_t row, int64_t col = 0) { return elements_[row + col * rows_]; }

  // Both use the top left corner.
  void Load(const Matrix& from) {
    if (from.rows > 0 && from.cols > 0) CopyMatrix(Corner(from), from);
  }
  void Store(const Matrix& to) {
    if (to.rows > 0 && to.cols > 0) CopyMatrix(to, Corner(to));
  }

  void ZeroTriangle(bool upper) {
    for (int64_t col = 0; col < cols_; ++col) {
      const int64_t end = upper ? std::min(col, rows_) : rows_;
      for (int64_t row = upper ? 0 : col + 1; row < end; ++row) (*this)(row, col) = 0;
    }
  }

  // The iterative routines may print or spin on anything else.
  void RequireFinite() const {
    const auto finite = [](T x) {
      return std::isfinite(std::real(x)) && std::isfinite(std::imag(x));
    };
    if (!std::ranges::all_of(elements_, finite)) Fail(KR_ERROR_LINALG, "a matrix holds inf or nan");
  }

  Matrix Corner(const Matrix& like) {
    return Matrix::Dense(data(), KR_DTYPE_FLOAT32 + kPrecision<T>, cols_, rows_)
        .Transposed()
        .Block(0, 0, like.rows, like.cols);
  }

 private:
  int64_t rows_;
  int64_t cols_;
  std::vector<T> elements_;
};

void CheckInfo(lapack_int info, const char* if_positive = "the iteration did not converge") {
  if (info == LAPACK_WORK_MEMORY_ERROR) throw std::bad_alloc();
  if (info < 0) Fail(KR_ERROR_LINALG, "LAPACK refused its argument ", -info);
  if (info > 0) Fail(KR_ERROR_LINALG, if_positive);
}

// LAPACK counts its workspace in 32 bits, and does not notice when the count overflows. Beside the
// `squares` that grow fastest, a routine needs a few numbers for each row.
void RequireWorkspace(double squares, const Matrix& x) {
  const double per_row = 8 * static_cast<double>(std::min(x.rows, x.cols));
  if (squares + per_row > std::numeric_limits<lapack_int>::max()) {
    Fail(KR_ERROR_VALUE, "LAPACK cannot index the workspace that the vectors of a matrix of ",
         x.rows, " by ", x.cols, " need");
  }
}

// One position in the batch of a call.
struct Item {
  const KrCall& call;
  const KrValue* args;
  const KrValue* results;
  Sizes batch;
  int64_t index;

  // The tensor's last `rank` axes there. A vector is a column, and a number is 1 by 1.
  Matrix Of(const KrValue& value, int rank) const {
    const KrTensor* tensor = value.as.tensor;
    const int leading = RankOf(tensor) - rank;
    int64_t offset = 0;
    int64_t rest = index;
    for (int back = 1; back <= leading; ++back) {
      const int64_t size = batch[batch.size() - back].raw();
      if (tensor->dl.shape[leading - back] > 1)
        offset += rest % size * ByteStride(tensor, leading - back);
      rest /= size;
    }
    const Matrix first = rank == 2   ? FirstMatrix(tensor)
                         : rank == 1 ? RepeatedRow(tensor, 1).Transposed()
                                     : Matrix::Dense(kr_tensor_data(tensor), DTypeOf(tensor), 1, 1);
    return tensor->numel > 0 ? first.Shifted(offset) : first;
  }
  Matrix Input() const { return Of(args[0], 2); }
  Matrix Result(int i) const { return Of(results[i], RankOf(results[i].as.tensor) - batch.size()); }

  // LAPACK's status is the second result of an operator that has one, and otherwise an error.
  void Report(lapack_int info, const char* failure) const {
    if (info < 0 || call.num_results == 1) return CheckInfo(info, failure);
    DataOf<int32_t>(results[1].as.tensor)[index] = info;
  }
};

// Gives LAPACK's status, which is positive if the matrix is singular.
template <typename T>
lapack_int FactorLu(Columns<T>& a, std::vector<lapack_int>& pivots) {
  pivots.resize(a.leading());
  return KEYRAIL_LAPACK(getrf)(LAPACK_COL_MAJOR, a.rows(), a.cols(), a.data(), a.leading(),
                               pivots.data());
}

struct Cholesky {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    const bool upper = item.args[1].as.i != 0;
    lapack_int info =
        KEYRAIL_LAPACK(potrf)(LAPACK_COL_MAJOR, upper ? 'U' : 'L', a.rows(), a.data(), a.leading());
    // OpenBLAS lets NaN spread, as NumPy's cholesky does. A status has to tell of it.
    for (lapack_int i = 0; item.call.num_results == 2 && info == 0 && i < a.rows(); ++i) {
      if (std::isnan(std::real(a(i, i)))) info = i + 1;
    }
    item.Report(info, "a matrix is not positive definite");
    a.ZeroTriangle(!upper);
    a.Store(item.Result(0));
  }
};

// With no right-hand side it inverts.
struct Solve {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    const Matrix result = item.Result(0);
    Columns<T> b = Columns<T>::Identity(result.rows, result.cols);
    if (item.call.num_args == 2 && item.args[1].tag == KR_TENSOR)
      b.Load(item.Of(item.args[1], std::min(RankOf(item.args[1].as.tensor), 2)));
    std::vector<lapack_int> pivots;
    item.Report(FactorLu(a, pivots), "a matrix is singular");
    CheckInfo(KEYRAIL_LAPACK(getrs)(LAPACK_COL_MAJOR, 'N', a.rows(), b.cols(), a.data(),
                                    a.leading(), pivots.data(), b.data(), b.leading()));
    b.Store(result);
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
      CheckInfo(KEYRAIL_LAPACK(geev)(LAPACK_COL_MAJOR, 'N', job, n, a.data(), n, values.data(),
                                     nullptr, 1, vectors.data(), n));
    } else {
      Columns<T> parts(n, 2);
      Columns<T> packed(n, wanted);
      CheckInfo(KEYRAIL_LAPACK(geev)(LAPACK_COL_MAJOR, 'N', job, n, a.data(), n, &parts(0, 0),
                                     &parts(0, 1), nullptr, 1, packed.data(), n));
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

struct Qr {
  template <typename T>
  static void Run(const Item& item) {
    const Matrix x = item.Input();
    const Matrix q = item.Result(0);
    const auto rows = static_cast<lapack_int>(x.rows);
    const auto reflectors = static_cast<lapack_int>(std::min(x.rows, x.cols));
    Columns<T> a(x.rows, std::max(x.cols, q.cols));
    Columns<T> scales(reflectors, 1);
    a.Load(x);
    // LAPACK would ask for a whole block of rows, and overflow, even if the matrix has only one.
    constexpr int64_t kBlockRows = 32;
    Columns<T> work(std::max<int64_t>(x.cols * std::clamp<int64_t>(reflectors, 1, kBlockRows), 1),
                    1);
    CheckInfo(KEYRAIL_LAPACK(geqrf_work)(LAPACK_COL_MAJOR, rows, static_cast<lapack_int>(x.cols),
                                         a.data(), a.leading(), scales.data(), work.data(),
                                         work.rows()));
    Columns<T> r(a.Corner(item.Result(1)));
    r.ZeroTriangle(/*upper=*/false);
    r.Store(item.Result(1));
    CheckInfo(KEYRAIL_LAPACK_PAIR(orgqr, ungqr)(LAPACK_COL_MAJOR, rows,
                                                static_cast<lapack_int>(q.cols), reflectors,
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
    Columns<T> a(x);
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

template <typename Routine>
void ForEachMatrix(KrCall& call, const KrValue* args, KrValue* results) {
  using Run = void (*)(const Item&);
  constexpr Run kRuns[] = {Routine::template Run<float>, Routine::template Run<double>,
                           Routine::template Run<std::complex<float>>,
                           Routine::template Run<std::complex<double>>};
  const Run run = kRuns[ComputeDType(call.promoted_dtype) - KR_DTYPE_FLOAT32];
  const Sizes x = ShapeOf(args[0].as.tensor);
  Sizes batch = x.first(x.size() - 2);
  if (call.num_args == 2 && args[1].tag == KR_TENSOR) {  // Right-hand sides broadcast.
    const Sizes result = ShapeOf(results[0].as.tensor);
    batch = result.first(result.size() - std::min(RankOf(args[1].as.tensor), 2));
  }
  const int64_t elements = Product(x.last(2)).raw();
  const int64_t work = 256 + elements * std::min<int64_t>(x.last(1)[0].raw(), 1024);
  if (work > kWorkPerThread) api->yield();
  ParallelFor(Product(batch).raw(), work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) run({call, args, results, batch, index});
  });
}

}  // namespace

void RegisterFactorizations(const Registrar& registrar) {
  LAPACKE_set_nancheck(0);  // NaN should spread through solve and det, as it does in NumPy.
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_RAW_OPERANDS);
  };
  add("cholesky", 2, kKernel<ForEachMatrix<Cholesky>>);
  add("inv", 1, kKernel<ForEachMatrix<Solve>>);
  add("solve", 2, kKernel<ForEachMatrix<Solve>>);
  add("try_cholesky", 2, kKernel<ForEachMatrix<Cholesky>>);
  add("try_solve", 2, kKernel<ForEachMatrix<Solve>>);
  add("det", 1, kKernel<ForEachMatrix<Determinant>>);
  add("slogdet", 1, kKernel<ForEachMatrix<Determinant>>);
  add("eigh", 1, kKernel<ForEachMatrix<Eigh>>);
  add("eigvalsh", 1, kKernel<ForEachMatrix<Eigh>>);
  add("eig", 1, kKernel<ForEachMatrix<Eig>>);
  add("eigvals", 1, kKernel<ForEachMatrix<Eig>>);
  add("qr", 2, kKernel<ForEachMatrix<Qr>>);
  add("svd", 2, kKernel<ForEachMatrix<Svd>>);
  add("svdvals", 1, kKernel<ForEachMatrix<Svd>>);
}

}  // namespace keyrail::cpu
