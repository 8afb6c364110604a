// Factorisations of matrices, and what follows from them. Leading axes are batches.

#include "keyrail/sdk/format.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

KrDType MatrixDType(KrDType dtype) { return IsInexact(dtype) ? dtype : KR_DTYPE_FLOAT64; }

// The first argument, and results that have its batch axes.
class Matrices {
 public:
  Matrices(KrCall& call, const KrValue* args) : call_(call), shape_(ShapeOf(args[0].as.tensor)) {
    if (shape_.size() < 2) Fail(KR_ERROR_LINALG, "needs matrices, not shape ", shape_);
    MarkPromoted(call, 0b1, MatrixDType(DTypeOf(args[0].as.tensor)));
  }

  Sizes batch() const { return shape_.first(shape_.size() - 2); }
  Size rows() const { return shape_.last(2)[0]; }
  Size cols() const { return shape_.last(2)[1]; }
  Size Order() const {
    if (!Require(rows() == cols()))
      Fail(KR_ERROR_LINALG, "needs square matrices, not shape ", shape_);
    return rows();
  }

  KrValue Result(const SizeVector& each) const { return ResultAs(call_.promoted_dtype, each); }
  KrValue RealResult(const SizeVector& each) const {
    return ResultAs(RealPartOf(call_.promoted_dtype), each);
  }
  KrValue ComplexResult(const SizeVector& each) const {
    return ResultAs(Promote(call_.promoted_dtype, KR_DTYPE_COMPLEX64), each);
  }

 private:
  KrValue ResultAs(KrDType dtype, Sizes each) const {
    SizeVector shape(batch());
    shape.Append(each);
    return NewResult(call_, dtype, shape);
  }

  const KrCall& call_;
  const Sizes shape_;
};

void SquareRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.Result({x.Order(), x.rows()});
  if (call.num_results == 2) results[1] = NewResult(call, KR_DTYPE_INT32, x.batch());
}

void DeterminantRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  x.Order();
  results[0] = x.Result({});
  if (call.num_results == 2) results[1] = x.RealResult({});
}

void EighRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.RealResult({x.Order()});
  if (call.num_results == 2) results[1] = x.Result({x.rows(), x.rows()});
}

void EigRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.ComplexResult({x.Order()});
  if (call.num_results == 2) results[1] = x.ComplexResult({x.rows(), x.rows()});
}

void QrRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  const bool complete = StringOf(args[1]) == "complete";
  if (!complete && StringOf(args[1]) != "reduced") {
    Fail(KR_ERROR_VALUE, "mode must be 'reduced' or 'complete', not ", FormatValue(args[1]));
  }
  const Size inner = complete ? x.rows() : Min(x.rows(), x.cols());
  results[0] = x.Result({x.rows(), inner});
  results[1] = x.Result({inner, x.cols()});
}

void SvdRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  const Size count = Min(x.rows(), x.cols());
  const bool full = args[1].as.i != 0;
  results[0] = x.Result({x.rows(), full ? x.rows() : count});
  results[1] = x.RealResult({count});
  results[2] = x.Result({full ? x.cols() : count, x.cols()});
}

void SingularValuesRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.RealResult({Min(x.rows(), x.cols())});
}

void SolveRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (args[1].tag == KR_NONE) return SquareRule(call, args, results);
  const Matrices a(call, args);
  const Size order = a.Order();
  const Sizes b = ShapeOf(args[1].as.tensor);
  const Sizes each = b.last(std::min(b.size(), 2));
  SizeVector shape(a.batch());
  if (b.size() == 0 || !Require(each[0] == order) ||
      !BroadcastWith(shape, b.first(b.size() - each.size()))) {
    Fail(KR_ERROR_VALUE, "matrices of shape ", ShapeOf(args[0].as.tensor),
         " do not match right-hand sides of shape ", b);
  }
  if (call.num_results == 2) results[1] = NewResult(call, KR_DTYPE_INT32, shape);
  shape.Append(each);
  MarkPromoted(call, 0b11, Promote(call.promoted_dtype, MatrixDType(DTypeOf(args[1].as.tensor))));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

// kTall m n^2 + kThirds n^3 / 3 for each matrix, where n is its shorter side.
template <int kTall, int kThirds>
Cost FactorizationCost(const KrValue* args, const KrValue* /*results*/) {
  const double n = std::min(SizeAlong(args[0], -1), SizeAlong(args[0], -2));
  const double m = std::max({SizeAlong(args[0], -1), SizeAlong(args[0], -2), 1.0});
  return {.flops = ElementsIn(args[0]) * n * (kTall + kThirds * n / (3 * m))};
}

Cost SolveCost(const KrValue* args, const KrValue* results) {
  const double substitution = 2 * SizeAlong(args[0], -1) * ElementsIn(results[0]);
  return {.flops = FactorizationCost<0, 2>(args, results).flops + substitution};
}

}  // namespace

void DefineFactorizations(const Registrar& registrar) {
  // The costs are the leading terms of the textbook counts.
  const auto define = [&](const char* schema, const char* doc, const char* python, KrKernel rule,
                          CostFunction cost, const Attributes& attributes = {}) {
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .rule = rule,
                       .cost = cost,
                       .attributes = attributes,
                       .python = python});
  };
  define(
      "cholesky(Tensor x, *, bool upper=False) -> Tensor",
      "The lower triangle `L` with `L @ conj(L).mT == x`, or with `upper`, `conj(L).mT`. It reads "
      "only that triangle of `x`. A matrix that is not positive definite is a `LinAlgError`.",
      "linalg", kKernel<SquareRule>, FactorizationCost<0, 1>, {MayRaise()});
  define("inv(Tensor x) -> Tensor",
         "The inverse of each square matrix. A singular one is a `LinAlgError`.", "linalg",
         kKernel<SquareRule>, FactorizationCost<0, 6>, {MayRaise()});
  define("solve(Tensor x1, Tensor x2) -> Tensor",
         "The solution of `x1 @ result == x2`. `x2` is a vector only if it has one dimension. "
         "Batches broadcast, and a singular matrix is a `LinAlgError`.",
         "linalg", kKernel<SolveRule>, SolveCost, {MayRaise()});
  define("det(Tensor x) -> Tensor", "The determinant of each square matrix.", "linalg",
         kKernel<DeterminantRule>, FactorizationCost<0, 2>);
  define("slogdet(Tensor x) -> (Tensor sign, Tensor logabsdet)",
         "The determinant divided by its magnitude, and the natural logarithm of that magnitude. A "
         "singular matrix gives 0 and -inf.",
         nullptr, kKernel<DeterminantRule>, FactorizationCost<0, 2>);
  define("eigh(Tensor x) -> (Tensor eigenvalues, Tensor eigenvectors)",
         "The real eigenvalues of a Hermitian matrix in ascending order, and its orthonormal "
         "eigenvectors as columns. It reads only the lower triangle.",
         nullptr, kKernel<EighRule>, FactorizationCost<0, 27>, {MayRaise()});
  define("eigvalsh(Tensor x) -> Tensor",
         "The eigenvalues of a Hermitian matrix, from its lower triangle, in ascending order.",
         "linalg", kKernel<EighRule>, FactorizationCost<0, 4>, {MayRaise()});
  define("eig(Tensor x) -> (Tensor eigenvalues, Tensor eigenvectors)",
         "The eigenvalues of any square matrix in no set order, and its eigenvectors as columns of "
         "length 1. Both are complex.",
         nullptr, kKernel<EigRule>, FactorizationCost<0, 75>, {MayRaise()});
  define("eigvals(Tensor x) -> Tensor",
         "The eigenvalues of any square matrix, as complex numbers in no set order.", "linalg",
         kKernel<EigRule>, FactorizationCost<0, 30>, {MayRaise()});
  define(
      R"(qr(Tensor x, *, str mode="reduced") -> (Tensor Q, Tensor R))",
      "Orthonormal columns `Q` and an upper triangle `R`, with `Q @ R == x`. For `m` rows and `n` "
      "columns, `Q` has `min(m, n)` columns if `mode` is 'reduced', and `m` if it is 'complete'.",
      nullptr, kKernel<QrRule>, FactorizationCost<4, -4>);
  define(
      "svd(Tensor x, *, bool full_matrices=True) -> (Tensor U, Tensor S, Tensor Vh)",
      "Orthonormal columns `U`, real singular values `S` in descending order, and orthonormal rows "
      "`Vh`, with `U * S @ Vh == x`. `full_matrices` completes `U` and `Vh` to square matrices.",
      nullptr, kKernel<SvdRule>, FactorizationCost<14, 24>, {MayRaise()});
  define("svdvals(Tensor x) -> Tensor", "The singular values of each matrix, in descending order.",
         "linalg", kKernel<SingularValuesRule>, FactorizationCost<4, -4>, {MayRaise()});
  define("try_cholesky(Tensor x, *, bool upper=False) -> (Tensor factor, Tensor status)",
         "`cholesky` with an int32 status for each matrix in place of an error. It is 0, or the "
         "order of the first leading minor that is not positive, at which the work stopped. "
         "PyTorch's `cholesky_ex`.",
         nullptr, kKernel<SquareRule>, FactorizationCost<0, 1>);
  define(
      "try_solve(Tensor x1, Tensor? x2=None) -> (Tensor solution, Tensor status)",
      "`solve`, or `inv` with no `x2`, with an int32 status for each matrix in place of an error. "
      "It is 0, or the position from 1 of the first pivot that is zero. PyTorch's `solve_ex`.",
      nullptr, kKernel<SolveRule>, SolveCost);
}

}  // namespace keyrail::ops
