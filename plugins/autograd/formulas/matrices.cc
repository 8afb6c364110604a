// Matrix products, inverses and determinants.
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

Tensor Swapped(const Tensor& x) { return "swapaxes"_op(x, -1, -2); }

// With all axes but the last merged.
Tensor Rows(const Tensor& x) {
  const Sizes shape = ShapeOf(x.get());
  return Reshaped(x, SizeVector{Product(shape.first(shape.size() - 1)), shape.last(1)[0]});
}

Tensor Matmul(const Step& s) {
  // A vector is a row on the left, and a column on the right.
  const bool row = s.shape(0).size() == 1;
  const bool column = s.shape(1).size() == 1;
  Tensor g = column ? "unsqueeze"_op(s.g, -1) : s.g;
  if (row) g = "unsqueeze"_op(g, -2);
  if (s.wrt() == 0) return "matmul"_op(g, column ? "unsqueeze"_op(s.x(1), 0) : Swapped(s.x(1)));
  const Tensor left = row ? "unsqueeze"_op(s.x(0), 0) : s.x(0);
  if (s.shape().size() > 2) return "matmul"_op(Swapped(left), g);
  // One product over the whole batch needs no sum after it.
  return Reshaped("matmul"_op(Swapped(Rows(left)), Rows(g)), s.shape());
}

Tensor Linear(const Step& s) {
  if (s.wrt() == 0) return "matmul"_op(s.g, s.x(1));
  return s.wrt() == 1 ? "matmul"_op(Swapped(Rows(s.g)), Rows(s.x(0))) : s.g;
}

// The arguments are (input, codes, scales, bits, offsets, bias). The weight is never kept as
// floats.
Tensor QuantizedLinear(const Step& s) {
  if (s.wrt() == 5) return s.g;
  const Tensor g = Widened(s.g);
  const KrValue dtype = kr_dtype(DTypeOf(g.get()));
  if (s.wrt() == 0) {
    return "matmul"_op(g, "dequantize"_op(s.arg(1), s.arg(2), s.arg(3), s.arg(4), dtype));
  }
  Tensor terms = "matmul"_op(Swapped(Rows(g)), Rows(Widened(s.x(0))));
  if (s.wrt() == 2) {
    const Tensor ones = "cast"_op(Filled(s, s.shape(), 1), kr_dtype(KR_DTYPE_FLOAT32));
    terms = terms * "dequantize"_op(s.arg(1), ones, s.arg(3));
  }
  const Size group_size = ShapeOf(terms.get())[1] / Max(s.shape()[1], 1);
  const Tensor groups = Reshaped(terms, SizeVector{s.shape()[0], s.shape()[1], group_size});
  return Reshaped(SumAlong(groups, 2), s.shape());
}

Tensor GroupedMatmul(const Step& s) {
  return s.wrt() == 0 ? "grouped_matmul"_op(s.g, Swapped(s.x(1)), s.arg(2))
                      : "grouped_matmul"_op(Swapped(s.x(0)), s.g, s.arg(2));
}

Tensor Inverse(const Step& s) {
  const Tensor swapped = Swapped(s.result());
  return -"matmul"_op(swapped, "matmul"_op(s.g, swapped));
}

// `solve_transposed` solves the transposed system for the matrices that it is given.
template <typename Solver>
Tensor ThroughSystem(const Step& s, const Solver& solve_transposed) {
  const bool vector = s.shape(1).size() == 1;
  const auto as_matrix = [&](const Tensor& x) { return vector ? "unsqueeze"_op(x, -1) : x; };
  const Tensor of_right = solve_transposed(as_matrix(s.g));
  if (s.wrt() == 1) return Reshaped(of_right, ShapeOf(s.g.get()));
  return -"matmul"_op(of_right, Swapped(as_matrix(s.result())));
}

Tensor Solve(const Step& s) {
  return ThroughSystem(s, [&](const Tensor& g) { return "solve"_op(Swapped(s.x(0)), g); });
}

Tensor SolveTriangular(const Step& s) {
  const bool lower = s.arg(2).as.i != 0;
  const int skipped = s.arg(3).as.i != 0 ? 1 : 0;  // A unit diagonal is not read.
  Tensor full = ThroughSystem(s, [&](const Tensor& g) {
    return "solve_triangular"_op(Swapped(s.x(0)), g, !lower, s.arg(3), false);
  });
  if (s.wrt() == 1) return full;
  return lower ? "tril"_op(full, -skipped) : "triu"_op(full, skipped);
}

// The top right block of the exponential of [[x^T, g], [0, x^T]]. It is linear in g, which is
// scaled down so that it adds no squarings.
Tensor Exponential(const Step& s) {
  const int last = s.shape().size() - 1;
  const Size n = s.shape()[last];
  const Tensor g = Widened(s.g);
  const Tensor x = Widened(Swapped(s.x()));
  const Tensor scale = SumAlong(SumAlong("abs"_op(g), last), last - 1) + 1.0;
  const auto join = [](const Tensor& a, const Tensor& b, int axis) {
    return "concat"_op(Borrow({Borrow(a), Borrow(b)}), axis);
  };
  const Tensor blocks =
      "expm"_op(join(Padded(x, last - 1, n, 0), join(g / scale, x, last - 1), last));
  return Part(Part(blocks, last - 1, kr_none(), n.AsValue()), last, n.AsValue(), kr_none()) * scale;
}

Tensor Scaled(const Tensor& matrices, const Tensor& factors) {
  return "unsqueeze"_op("unsqueeze"_op(factors, -1), -1) * matrices;
}

// `slope` is the gradient of log |det x|.
Tensor ThroughLogarithm(const Step& s, const Tensor& slope) {
  return Scaled(Swapped("inv"_op(s.x())), slope);
}

// From the singular values, so that it needs no inverse.
Tensor Cofactors(const Tensor& x) {
  const KrValue arg = Borrow(x);
  Results parts(3);
  Check(api->call("svd"_op.get(), &arg, 1, parts.data()));
  const Tensor left = parts.Take(0).TakeTensor();
  const Tensor values = parts.Take(1).TakeTensor();
  const Tensor right = parts.Take(2).TakeTensor();
  const Tensor others = ProductsOfOthers(values, RankOf(values.get()) - 1);
  return Scaled("matmul"_op(left * "unsqueeze"_op(others, -2), right),
                "sign"_op("det"_op(left) * "det"_op(right)));
}

Tensor Determinant(const Step& s) {
  try {
    return ThroughLogarithm(s, s.g * s.result());
  } catch (const Error& error) {
    if (error.code() != KR_ERROR_LINALG) throw;
  }
  return Scaled(Cofactors(Widened(s.x())), s.g);
}

}  // namespace

void AddMatrices(Formulas& f) {
  f["matmul"] = {Matmul, {kSecond, kFirst}};
  f["linear"] = {Linear, {kSecond, kFirst}};
  constexpr ReadSet kOffsets = 1 << 4;
  f["quantized_linear"] = {QuantizedLinear, {kSecond | kThird | kOffsets, 0, kBoth, 0, kFirst}};
  f["grouped_matmul"] = {GroupedMatmul, {kSecond | kThird, kFirst | kThird}};
  f["expm"] = {Exponential, {kFirst}};
  f["solve_triangular"] = {SolveTriangular, {kFirst | kResults, kFirst}};
  f["inv"] = {Inverse, {kResults}};
  f["solve"] = {Solve, {kFirst | kResults, kFirst}};
  f["det"] = {Determinant, {kFirst | kResults}};
  f["slogdet"] = {[](const Step& s) { return ThroughLogarithm(s, s.g); }, {kFirst}, /*output=*/1};
}

}  // namespace keyrail::autograd
