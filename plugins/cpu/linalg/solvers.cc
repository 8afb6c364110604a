// Kernels that solve systems of linear equations.
#include <numeric>

#include "plugins/cpu/linalg/lapack.h"
#include "plugins/cpu/nn/labels.h"

namespace keyrail::cpu {
namespace {

// With no right-hand side it inverts.
struct Solve {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    const Matrix result = item.Result(0);
    Columns<T> b = Columns<T>::Identity(result.rows, result.cols);
    if (item.call.num_args == 2 && item.args[1].tag == KR_TENSOR) b.Load(item.RightSides());
    std::vector<lapack_int> pivots;
    item.Report(FactorLu(a, pivots), "a matrix is singular");
    SolveLu(a.block(), pivots.data(), b.block());
    b.Store(result);
  }
};

struct SolveTriangular {
  template <typename T>
  static void Run(const Item& item) {
    const bool lower = item.args[2].as.i != 0;
    const bool unit = item.args[3].as.i != 0;
    const bool checks = item.args[4].as.i != 0;
    Columns<T> a(item.Input());
    Columns<T> b(item.RightSides());
    for (lapack_int i = 0; checks && !unit && i < a.rows(); ++i) {
      if (a(i, i) == T(0)) Fail(KR_ERROR_LINALG, "a matrix is singular");
    }
    SolveTriangle(a.block(), lower, unit, b.block());
    b.Store(item.Result(0));
  }
};

// LAPACK follows these with no check. A block of 2 by 2 has the same negative pivot twice.
std::vector<lapack_int> CheckedBlockPivots(const Matrix& given) {
  const int64_t n = given.rows;
  std::vector<int64_t> pivots(n);
  CopyMatrix(Matrix::Dense(pivots.data(), KR_DTYPE_INT64, n, 1), given);
  for (int64_t i = 0; i < n; i += pivots[i] < 0 ? 2 : 1) {
    const int64_t pivot = pivots[i];
    const bool is_whole = pivot > 0 || (pivot < 0 && i + 1 < n && pivots[i + 1] == pivot);
    if (!is_whole || pivot > n || pivot < -n) {
      Fail(KR_ERROR_VALUE, "ldl_factor cannot have given the pivot ", pivot, " at position ", i);
    }
  }
  return {pivots.begin(), pivots.end()};
}

struct SolveLdl {
  template <typename T>
  static void Run(const Item& item) {
    Columns<T> a(item.Input());
    Columns<T> b(item.RightSides());
    const std::vector<lapack_int> pivots = CheckedBlockPivots(item.Of(item.args[2], 1));
    const auto solve =
        item.args[3].as.i != 0 ? KEYRAIL_LAPACK_PAIR(sytrs, hetrs) : KEYRAIL_LAPACK(sytrs);
    CheckInfo(solve(LAPACK_COL_MAJOR, 'L', a.rows(), b.cols(), a.data(), a.leading(), pivots.data(),
                    b.data(), b.leading()));
    b.Store(item.Result(0));
  }
};

struct LeastSquares {
  // LAPACK's workspace has a block of up to 64 numbers for each, and is counted in 32 bits.
  static constexpr int64_t kTooManyColumns = int64_t{1} << 25;

  template <typename T>
  static void Run(const Item& item) {
    const Matrix x = item.Input();
    const Matrix right = item.RightSides();
    if (const int64_t widest = std::max(x.cols, right.cols); widest >= kTooManyColumns) {
      Fail(KR_ERROR_VALUE, "LAPACK cannot index the workspace that ", widest, " columns need");
    }
    Columns<T> a(x);
    a.RequireFinite();
    // With no right-hand side, LAPACK would not find the rank.
    Columns<T> b(std::max(x.rows, x.cols), std::max<int64_t>(right.cols, 1));
    b.Load(right);
    std::vector<lapack_int> order(x.cols);
    lapack_int rank = 0;
    if (x.rows > 0 && x.cols > 0) {
      CheckInfo(KEYRAIL_LAPACK(gelsy)(LAPACK_COL_MAJOR, a.rows(), a.cols(), b.cols(), a.data(),
                                      a.leading(), b.data(), b.leading(), order.data(),
                                      static_cast<RealOf<T>>(item.args[2].as.f), &rank));
    }
    b.Store(item.Result(0));
    *item.Integers<int64_t>(1) = rank;
  }
};

void PivotsToPermutation(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* result = results[0].as.tensor;
  const int64_t size = ShapeOf(result).last(1)[0].raw();
  const int64_t swaps = ShapeOf(args[0].as.tensor).last(1)[0].raw();
  const Labels pivots(args[0].as.tensor);
  pivots.CheckBelow(size, "pivot");
  for (int64_t line = 0; line < result->numel / size; ++line) {
    int64_t* order = DataOf<int64_t>(result) + line * size;
    std::iota(order, order + size, int64_t{0});
    for (int64_t i = 0; i < swaps; ++i) std::swap(order[i], order[pivots[line * swaps + i]]);
  }
}

}  // namespace

void RegisterSolvers(const Registrar& registrar) {
  RegisterRoutine<Solve>(registrar, "inv", 1);
  RegisterRoutine<Solve>(registrar, "solve", 2);
  RegisterRoutine<Solve>(registrar, "try_solve", 2);
  RegisterRoutine<SolveTriangular>(registrar, "solve_triangular", 5);
  RegisterRoutine<SolveLdl>(registrar, "ldl_solve", 4);
  RegisterRoutine<LeastSquares>(registrar, "pivoted_lstsq", 3);
  registrar.DeviceKernel("pivots_to_permutation", kDevice, 2, kKernel<PivotsToPermutation>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
