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
  KrValue IntegerResult(const SizeVector& each) const { return ResultAs(KR_DTYPE_INT32, each); }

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
  if (call.num_results == 2) results[1] = x.IntegerResult({});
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

// The batch of a system whose right-hand sides have `rank` axes each. It promotes both operands.
SizeVector SharedBatch(KrCall& call, const KrValue* args, const Matrices& a, int rank) {
  const Sizes b = ShapeOf(args[1].as.tensor);
  SizeVector batch(a.batch());
  if (b.size() < rank || !Require(b.last(rank)[0] == a.rows()) ||
      !BroadcastWith(batch, b.first(b.size() - rank))) {
    Fail(KR_ERROR_VALUE, "matrices of shape ", ShapeOf(args[0].as.tensor),
         " do not match right-hand sides of shape ", b);
  }
  MarkPromoted(call, 0b11, Promote(call.promoted_dtype, MatrixDType(DTypeOf(args[1].as.tensor))));
  return batch;
}

void SolveRule(KrCall& call, const KrValue* args, KrValue* results) {
  if (args[1].tag == KR_NONE) return SquareRule(call, args, results);
  const Matrices a(call, args);
  a.Order();
  const Sizes b = ShapeOf(args[1].as.tensor);
  const int rank = b.size() == 1 ? 1 : 2;
  SizeVector shape = SharedBatch(call, args, a, rank);
  if (call.num_results == 2) results[1] = NewResult(call, KR_DTYPE_INT32, shape);
  shape.Append(b.last(rank));
  results[0] = NewResult(call, call.promoted_dtype, shape);
}

void LuRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.Result({x.rows(), x.cols()});
  results[1] = x.IntegerResult({Min(x.rows(), x.cols())});
  results[2] = x.IntegerResult({});
}

void LdlRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.Result({x.Order(), x.rows()});
  results[1] = x.IntegerResult({x.rows()});
  results[2] = x.IntegerResult({});
}

void HouseholderRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices x(call, args);
  results[0] = x.Result({x.rows(), x.cols()});
  results[1] = x.Result({Min(x.rows(), x.cols())});
}

Sizes ShapeOfPivots(const KrTensor* pivots) {
  if (KindOf(DTypeOf(pivots)) != Kind::kSigned) {
    Fail(KR_ERROR_TYPE, "pivots must be signed integers, not ", DTypeName(DTypeOf(pivots)));
  }
  return ShapeOf(pivots);
}

void PermutationRule(KrCall& call, const KrValue* args, KrValue* results) {
  SizeVector shape(ShapeOfPivots(args[0].as.tensor));
  const Size size = Size::Of(args[1]);
  if (shape.size() == 0 || !Require(shape[shape.size() - 1] <= size)) {
    Fail(KR_ERROR_VALUE, "pivots of shape ", ShapeOf(args[0].as.tensor), " do not suit ", size,
         " rows");
  }
  shape[shape.size() - 1] = size;
  results[0] = NewResult(call, KR_DTYPE_INT64, shape);
}

void LdlSolveRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes factors = ShapeOf(args[0].as.tensor);
  const Sizes pivots = ShapeOfPivots(args[2].as.tensor);
  if (factors.size() >= 2 && !Require(Equal(pivots, factors.first(factors.size() - 1)))) {
    Fail(KR_ERROR_VALUE, "pivots of shape ", pivots, " do not suit factors of shape ", factors);
  }
  SolveRule(call, args, results);
}

void LeastSquaresRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Matrices a(call, args);
  SizeVector shape = SharedBatch(call, args, a, 2);
  const SizeVector batch(shape);
  shape.push_back(a.cols());
  shape.push_back(ShapeOf(args[1].as.tensor).last(1)[0]);
  results[0] = NewResult(call, call.promoted_dtype, shape);
  results[1] = NewResult(call, KR_DTYPE_INT64, batch);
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

Cost SubstitutionCost(const KrValue* args, const KrValue* results) {
  return {.flops = SizeAlong(args[0], -1) * ElementsIn(results[0])};
}

Cost LdlSolveCost(const KrValue* args, const KrValue* results) {
  return {.flops = 2 * SubstitutionCost(args, results).flops};
}

Cost LeastSquaresCost(const KrValue* args, const KrValue* results) {
  const double reflections = 4 * SizeAlong(args[0], -2) * ElementsIn(results[0]);
  return {.flops = FactorizationCost<2, -2>(args, results).flops + reflections};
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
  define(
      "solve_triangular(Tensor x1, Tensor x2, *, bool lower=False, bool unit_diagonal=False, "
      "bool check_singular=True) -> Tensor",
      "`solve` with only the upper triangle of `x1`, or the `lower` one. With `unit_diagonal`, the "
      "diagonal counts as ones. A zero on it is a `LinAlgError`, or without `check_singular` gives "
      "infinities and NaN. SciPy's `solve_triangular`.",
      "linalg", kKernel<SolveRule>, SubstitutionCost, {MayRaise()});
  define("lu_factor(Tensor x) -> (Tensor lu, Tensor pivots, Tensor status)",
         "The triangles with `L @ U` equal to `x` with its rows reordered. `lu` holds `U`, and "
         "below it `L`, whose diagonal is ones. Step `i` swapped the rows `i` and `pivots[i]`, "
         "which are int32 and count from 0. The status is that of `try_solve`. LAPACK's `getrf`.",
         nullptr, kKernel<LuRule>, FactorizationCost<1, -1>);
  Define(registrar,
         {.schema = "pivots_to_permutation(Tensor pivots, SymInt size) -> Tensor",
          .doc = "`arange(size)` after each position `i` in turn has been swapped with "
                 "`pivots[..., i]`. For the pivots of `lu_factor`, that is the order of the rows "
                 "in `L @ U`. A pivot that is negative, or not below `size`, is an index error.",
          .rule = kKernel<PermutationRule>,
          .cost = 1.0,
          .attributes = {MayRaise()}});
  define(
      "ldl_factor(Tensor x, *, bool hermitian=False) -> (Tensor ld, Tensor pivots, Tensor status)",
      "The Bunch-Kaufman factors of a symmetric or a `hermitian` matrix, from its lower triangle, "
      "for `ldl_solve`. All three results are as LAPACK's `sytrf` or `hetrf` gives them, so pivots "
      "count from 1, and a status other than 0 tells of a singular matrix.",
      nullptr, kKernel<LdlRule>, FactorizationCost<0, 1>);
  define("ldl_solve(Tensor ld, Tensor x2, Tensor pivots, *, bool hermitian=False) -> Tensor",
         "`solve` for the matrix that `ldl_factor` has turned into `ld` and `pivots`. A singular "
         "one gives infinities and NaN. Pivots that `ldl_factor` cannot have given are an error.",
         nullptr, kKernel<LdlSolveRule>, LdlSolveCost, {MayRaise()});
  define("householder_qr(Tensor x) -> (Tensor packed, Tensor scales)",
         "`qr` with `Q` left as a product of reflections `I - scales[i] * outer(v, conj(v))`. "
         "`packed` holds `R`, and below the diagonal of column `i` what follows the leading 1 of "
         "that `v`. LAPACK's `geqrf`.",
         nullptr, kKernel<HouseholderRule>, FactorizationCost<2, -2>);
  define(
      "pivoted_lstsq(Tensor x1, Tensor x2, float rcond) -> (Tensor solution, Tensor rank)",
      "The shortest solution that minimises the norm of each column of `x1 @ solution - x2`, by QR "
      "with pivoted columns. The int64 `rank` is the order of the largest leading triangle whose "
      "condition number is estimated to be below `1 / rcond`. Batches broadcast. LAPACK's `gelsy`.",
      nullptr, kKernel<LeastSquaresRule>, LeastSquaresCost, {MayRaise()});
  define("expm(Tensor x) -> Tensor",
         "The exponential `I + x + x @ x / 2 + ...` of each square matrix. One that holds an "
         "infinity or NaN gives NaN, unless it is 1 by 1. SciPy's `expm`.",
         "linalg", kKernel<SquareRule>, FactorizationCost<0, 50>);
}

}  // namespace keyrail::ops
