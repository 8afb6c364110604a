// Matrix products, inverses and determinants.
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

constinit const Op kDet("det"), kSvd("svd");

Tensor Swapped(const Tensor& x) { return kSwapaxes(x, -1, -2); }

// With all axes but the last merged.
Tensor Rows(const Tensor& x) {
  const Sizes shape = ShapeOf(x.get());
  return Reshaped(x, SizeVector{Product(shape.first(shape.size() - 1)), shape.last(1)[0]});
}

Tensor Matmul(const Step& s) {
  // A vector is a row on the left, and a column on the right.
  const bool row = s.shape(0).size() == 1;
  const bool column = s.shape(1).size() == 1;
  Tensor g = column ? kUnsqueeze(s.g, -1) : s.g;
  if (row) g = kUnsqueeze(g, -2);
  if (s.wrt() == 0) return kMatmul(g, column ? kUnsqueeze(s.x(1), 0) : Swapped(s.x(1)));
  const Tensor left = row ? kUnsqueeze(s.x(0), 0) : s.x(0);
  if (s.shape().size() > 2) return kMatmul(Swapped(left), g);
  // One product over the whole batch needs no sum after it.
  return Reshaped(kMatmul(Swapped(Rows(left)), Rows(g)), s.shape());
}

Tensor Linear(const Step& s) {
  if (s.wrt() == 0) return kMatmul(s.g, s.x(1));
  return s.wrt() == 1 ? kMatmul(Swapped(Rows(s.g)), Rows(s.x(0))) : s.g;
}

Tensor Inverse(const Step& s) {
  const Tensor swapped = Swapped(s.result());
  return -kMatmul(swapped, kMatmul(s.g, swapped));
}

Tensor Solve(const Step& s) {
  const bool vector = s.shape(1).size() == 1;
  const auto as_matrix = [&](const Tensor& x) { return vector ? kUnsqueeze(x, -1) : x; };
  const Tensor of_right = kSolve(Swapped(s.x(0)), as_matrix(s.g));
  if (s.wrt() == 1) return Reshaped(of_right, ShapeOf(s.g.get()));
  return -kMatmul(of_right, Swapped(as_matrix(s.result())));
}

Tensor Scaled(const Tensor& matrices, const Tensor& factors) {
  return kUnsqueeze(kUnsqueeze(factors, -1), -1) * matrices;
}

// `slope` is the gradient of log |det x|.
Tensor ThroughLogarithm(const Step& s, const Tensor& slope) {
  return Scaled(Swapped(kInv(s.x())), slope);
}

// From the singular values, so that it needs no inverse.
Tensor Cofactors(const Tensor& x) {
  const KrValue arg = Borrow(x);
  Results parts(3);
  Check(api->call(kSvd.get(), &arg, 1, parts.data()));
  const Tensor left = parts.Take(0).TakeTensor();
  const Tensor values = parts.Take(1).TakeTensor();
  const Tensor right = parts.Take(2).TakeTensor();
  const Tensor others = ProductsOfOthers(values, RankOf(values.get()) - 1);
  return Scaled(kMatmul(left * kUnsqueeze(others, -2), right), kSign(kDet(left) * kDet(right)));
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
  f["inv"] = {Inverse, {kResults}};
  f["solve"] = {Solve, {kFirst | kResults, kFirst}};
  f["det"] = {Determinant, {kFirst | kResults}};
  f["slogdet"] = {[](const Step& s) { return ThroughLogarithm(s, s.g); }, {kFirst}, /*output=*/1};
}

}  // namespace keyrail::autograd
