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
  const auto define = [&](const char* schema, const char* doc, KrKernel rule, CostFunction cost,
                          const Attributes& attributes = {}) {
    Define(registrar,
           {.schema = schema, .doc = doc, .rule = rule, .cost = cost, .attributes = attributes});
  };
  define("cholesky(Tensor x, *, bool upper=False) -> Tensor",
         "The triangular factor of a positive definite matrix, from that triangle of it.",
         kKernel<SquareRule>, FactorizationCost<0, 1>, {MayRaise()});
  define("inv(Tensor x) -> Tensor", "The inverse.", kKernel<SquareRule>, FactorizationCost<0, 6>,
         {MayRaise()});
  define("solve(Tensor x1, Tensor x2) -> Tensor",
         "The solution of x1 @ result = x2. A 1-D x2 is a vector.", kKernel<SolveRule>, SolveCost,
         {MayRaise()});
  define("det(Tensor x) -> Tensor", "The determinant.", kKernel<DeterminantRule>,
         FactorizationCost<0, 2>);
  define("slogdet(Tensor x) -> (Tensor sign, Tensor logabsdet)",
         "The sign of the determinant, and the logarithm of its magnitude.",
         kKernel<DeterminantRule>, FactorizationCost<0, 2>);
  define("eigh(Tensor x) -> (Tensor eigenvalues, Tensor eigenvectors)",
         "Of a Hermitian matrix, from its lower triangle, in ascending order.", kKernel<EighRule>,
         FactorizationCost<0, 27>, {MayRaise()});
  define("eigvalsh(Tensor x) -> Tensor", "The eigenvalues of eigh alone.", kKernel<EighRule>,
         FactorizationCost<0, 4>, {MayRaise()});
  define("eig(Tensor x) -> (Tensor eigenvalues, Tensor eigenvectors)",
         "Of any square matrix. Both are complex.", kKernel<EigRule>, FactorizationCost<0, 75>,
         {MayRaise()});
  define("eigvals(Tensor x) -> Tensor", "The eigenvalues of eig alone.", kKernel<EigRule>,
         FactorizationCost<0, 30>, {MayRaise()});
  define(R"(qr(Tensor x, *, str mode="reduced") -> (Tensor Q, Tensor R))",
         "Orthonormal columns Q and an upper triangle R with Q @ R = x.", kKernel<QrRule>,
         FactorizationCost<4, -4>);
  define("svd(Tensor x, *, bool full_matrices=True) -> (Tensor U, Tensor S, Tensor Vh)",
         "The singular value decomposition, in descending order.", kKernel<SvdRule>,
         FactorizationCost<14, 24>, {MayRaise()});
  define("svdvals(Tensor x) -> Tensor", "The singular values, in descending order.",
         kKernel<SingularValuesRule>, FactorizationCost<4, -4>, {MayRaise()});
  define("try_cholesky(Tensor x, *, bool upper=False) -> (Tensor factor, Tensor status)",
         "cholesky with no error. A status is 0, or the order of the first leading minor that is "
         "not positive, at which the work stopped.",
         kKernel<SquareRule>, FactorizationCost<0, 1>);
  define("try_solve(Tensor x1, Tensor? x2=None) -> (Tensor solution, Tensor status)",
         "solve, or inv with no x2, with no error. A status is 0, or the position from 1 of the "
         "first pivot that is zero.",
         kKernel<SolveRule>, SolveCost);
}

}  // namespace keyrail::ops
