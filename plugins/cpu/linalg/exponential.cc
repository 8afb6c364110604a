// The matrix exponential, by scaling and squaring: exp(x) is exp(x / 2^s) squared s times, and near
// 0 it is a Pade approximant, p(x) / p(-x).
#include "plugins/cpu/linalg/lapack.h"
#include "plugins/cpu/matmul/multiply.h"

namespace keyrail::cpu {
namespace {

// The degree of p, and the 1-norm up to which that is exact in double precision (Higham, 2005).
constexpr int kDegree = 13;
constexpr double kReach = 5.37;

template <typename T>
Columns<T> Times(Columns<T>& a, Columns<T>& b) {
  Columns<T> c(a.rows(), a.rows());
  const auto transposed = [](Columns<T>& x) {
    return Matrix::Dense(x.data(), KR_DTYPE_FLOAT32 + kPrecision<T>, x.cols(), x.leading())
        .Cols(0, x.rows());
  };
  if (a.rows() > 0) MultiplyBatch({transposed(c), transposed(b), transposed(a)}, {});
  return c;
}

// The largest sum of magnitudes in a column. NaN counts as infinite.
template <typename T>
double OneNorm(Columns<T>& a) {
  double norm = 0;
  for (lapack_int col = 0; col < a.cols(); ++col) {
    double sum = 0;
    for (lapack_int row = 0; row < a.rows(); ++row) sum += std::abs(a(row, col));
    norm = std::max(norm, std::isnan(sum) ? std::numeric_limits<double>::infinity() : sum);
  }
  return norm;
}

template <typename T>
Columns<T> Pade(Columns<T>& x) {
  const lapack_int n = x.rows();
  // p(x) is even + x * odd, and both of those are polynomials in x^2.
  Columns<T> even(n, n);
  Columns<T> odd(n, n);
  Columns<T> square = Times(x, x);
  Columns<T> power = Columns<T>::Identity(n, n);
  double coefficient = 1;
  for (int k = 0; k <= kDegree; ++k) {
    if (k > 0 && k % 2 == 0) power = k == 2 ? square : Times(power, square);
    Columns<T>& sum = k % 2 == 0 ? even : odd;
    for (int64_t i = 0; i < x.size(); ++i) sum(i) += coefficient * power(i);
    coefficient *= static_cast<double>(kDegree - k) / ((2 * kDegree - k) * (k + 1));
  }
  Columns<T> result = Times(x, odd);
  for (int64_t i = 0; i < x.size(); ++i) {
    std::tie(result(i), even(i)) = std::pair(even(i) + result(i), even(i) - result(i));
  }
  std::vector<lapack_int> pivots;
  CheckInfo(FactorLu(even, pivots), "the approximant is singular");
  SolveLu(even.block(), pivots.data(), result.block());
  return result;
}

struct Exponential {
  template <typename Given>
  static void Run(const Item& item) {
    // Each squaring doubles the error, so single precision would soon have no digit left.
    using T = std::conditional_t<kIsComplex<Given>, std::complex<double>, double>;
    Columns<T> x(item.Input());
    const double norm = OneNorm(x);
    if (x.rows() == 1) {
      x(0) = std::exp(x(0));
    } else if (std::isinf(norm)) {
      std::fill_n(x.data(), x.size(), T(1) * std::numeric_limits<double>::quiet_NaN());
    } else {
      const int squarings = norm > kReach ? std::ilogb(norm / kReach) + 1 : 0;
      const double scale = std::ldexp(1.0, -squarings);
      for (int64_t i = 0; i < x.size(); ++i) x(i) *= scale;
      x = Pade(x);
      for (int i = 0; i < squarings; ++i) x = Times(x, x);
    }
    x.Store(item.Result(0));
  }
};

}  // namespace

void RegisterExponential(const Registrar& registrar) {
  RegisterRoutine<Exponential>(registrar, "expm", 1);
}

}  // namespace keyrail::cpu
