// Factorisations of matrices, and Fourier transforms.
#include <algorithm>

#include "conformance/samples/invariants.h"

namespace keyrail::samples {
namespace {

DTypes RealTypes() { return {kFloat32, kFloat64, kInt64}; }
Shapes SmallSquares() {
  return {{0, 0}, {1, 1}, {2, 2}, {5, 5}, {0, 3, 3}, {2, 0, 0}, {2, 3, 4, 4}};
}
Shapes Squares() { return SmallSquares() + Shapes{{70, 70}}; }
Shapes Rectangles() {
  return Squares() + Shapes{{3, 5}, {5, 3}, {2, 4, 1}, {3, 0}, {0, 3}, {0, 2, 3}};
}
Array Identity(DType dtype = kFloat64) { return Matrix({{1, 0}, {0, 1}}, dtype); }
Array Singular() { return Full({2, 2}, 1); }

// Matrices whose diagonals dominate and are well spread, so that every answer is stable.
Arrays Regular(Draw& d, const Shapes& shapes = Squares()) {
  Arrays arrays;
  for (const Shape& shape : shapes) {
    const int64_t rows = shape.end()[-2], columns = shape.back();
    for (const DType dtype : RealTypes() + kComplexes) {
      const auto noise = Numbers(d.Values(shape, dtype));
      const Array x = Tabulate(shape, dtype, [&](int64_t i) {
        const int64_t row = i / columns % rows;
        return noise[i] + (row == i % columns ? 32.0 * (std::max(rows, columns) + row) : 0);
      });
      arrays.push_back(d.LayOut(x, d.Pick({kContiguous, kTransposed, kStepped, kReversed})));
    }
  }
  return arrays;
}

void NotSquare(Draw& d) {
  for (const Shape& shape : Shapes{{3}, {2, 3}, {}}) {
    d.Invalid(KR_ERROR_LINALG, {d.Input(shape)}, {shape});
  }
}

void NotFinite(Draw& d) {
  for (const double bad : {kInf, kNan}) {
    d.Invalid(KR_ERROR_LINALG, {Matrix({{1, 2}, {bad, 4}}, kFloat64)}, {"nan"});
  }
}

void WithAndWithout(Draw& d, const Arrays& arrays, const Arg& option) {
  d.CallEach(arrays);
  for (const Array& x : arrays) d.Call({x, option});
}

void Inverse(Draw& d) {
  d.CallEach(Regular(d));
  d.Invalid(KR_ERROR_LINALG, {Singular()}, {"singular"});
  NotSquare(d);
}

void Determinant(Draw& d) {
  d.CallEach(Regular(d, SmallSquares()) + Arrays{Singular(), Matrix({{0, 2}, {3, 0}}, kFloat64)});
  NotSquare(d);
}

Shapes RightSides(Draw& d, const Array& a) {
  const int64_t n = a.Extent(-2);
  const Shape batch = Shape{2} + d.Broadcastable(Shape(a.shape.begin(), a.shape.end() - 2));
  return {{n}, {n, 2}, {n, 0}, batch + Shape{n, 3}};
}

void RegularSystems(Draw& d) {
  for (const Array& a : Regular(d)) {
    for (const Shape& shape : RightSides(d, a)) {
      d.Call({a, d.Input(shape, a.dtype)});
    }
  }
  d.Call({Identity(kFloat32), d.Input({2}, kComplex128)});
  for (const Shape& shape : Shapes{{3}, {3, 2}, {}}) {
    d.Invalid(KR_ERROR_VALUE, {Identity(), d.Input(shape)}, {shape});
  }
}

void Solve(Draw& d) {
  RegularSystems(d);
  d.Invalid(KR_ERROR_LINALG, {Singular(), Full({2}, 1)}, {"singular"});
}

void TrySolve(Draw& d) {
  RegularSystems(d);
  d.CallEach(Regular(d, SmallSquares()));
  d.Call({Full({1, 1}, 0)});
  NotSquare(d);
}

void SolveTriangular(Draw& d) {
  RegularSystems(d);
  d.Invalid(KR_ERROR_LINALG, {Matrix({{1, 1}, {1, 0}}, kFloat64), Full({2}, 1)}, {"singular"});
  for (const Array& a : Regular(d, {{3, 3}, {2, 2, 2}})) {
    for (const Shape& shape : RightSides(d, a)) {
      d.Call({a, d.Input(shape, a.dtype), d.Flag(), d.Flag(), d.Flag()});
    }
  }
}

// Its first two rows are swapped by `lu_factor`, and are one block to `ldl_factor`.
Array Indefinite() { return Matrix({{0, 8, 1}, {8, 0, 2}, {1, 2, 4}}, kFloat64); }

void LuFactor(Draw& d) {
  d.CallEach(Regular(d, Rectangles()) + Arrays{Singular(), Indefinite()});
  d.Invalid(KR_ERROR_LINALG, {d.Input({3})}, {Shape{3}});
}

void PivotsToPermutation(Draw& d) {
  for (const Shape& shape : Shapes{{0}, {1}, {5}, {0, 2}, {2, 3, 4}}) {
    for (const int size : {5, 9}) {
      d.Call({d.LayOut(d.Integers(shape, 0, size - 1, d.Pick(kSigned))), size});
    }
  }
  for (const int bad : {-1, 2}) d.Invalid(KR_ERROR_INDEX, {Vector({0, bad}), 2}, {bad});
  d.Invalid(KR_ERROR_VALUE, {Vector({0, 0}), 1}, {Shape{2}});
  d.Invalid(KR_ERROR_TYPE, {d.Input({2}), 2}, {kFloat32});
}

void LdlFactor(Draw& d) {
  WithAndWithout(d, Regular(d), Named("hermitian", true));
  d.Call({Full({1, 1}, 0)});
  NotSquare(d);
}

void LdlSolve(Draw& d) {
  for (const Array& a : Regular(d, {{0, 0}, {1, 1}, {3, 3}, {0, 2, 2}, {2, 3, 2, 2}})) {
    const Shape each(a.shape.begin(), a.shape.end() - 1);
    const Array pivots = Tabulate(each, kInt32, [&](int64_t i) { return i % each.back() + 1; });
    for (const Shape& shape : RightSides(d, a)) {
      d.Call({a, d.Input(shape, a.dtype), pivots, d.Flag()});
    }
  }
  for (const Ints& pivots : {Ints{1, 3}, Ints{0, 1}, Ints{1, -2}, Ints{-2, -1}, Ints{1}}) {
    d.Invalid(KR_ERROR_VALUE, {Identity(), Identity(), FromInts(pivots)}, {"pivot"});
  }
}

void HouseholderQr(Draw& d) { d.CallEach(Regular(d, Rectangles())); }

void PivotedLstsq(Draw& d) {
  for (const Array& a : Regular(d, Rectangles())) {
    for (const Shape& shape : RightSides(d, a)) {
      if (shape.size() > 1) d.Call({a, d.Input(shape, a.dtype), 1e-6});
    }
  }
  d.Call({Singular(), Identity(), 1e-6});
  d.Invalid(KR_ERROR_VALUE, {Identity(), d.Input({2}), 0.0}, {Shape{2}});
  d.Invalid(KR_ERROR_LINALG, {Full({2, 2}, kNan), Identity(), 0.0}, {"nan"});
}

void Expm(Draw& d) {
  for (const Shape& shape : Squares()) {
    const double scale = 0.25 / static_cast<double>(shape.back() + 1);
    for (const DType dtype : DTypes{kFloat32, kFloat64} + kComplexes) {
      d.Call({d.LayOut(Map(d.Values(shape, dtype), [&](Complex x) { return x * scale; }))});
    }
  }
  d.Call({Matrix({{0, 20}, {-20, 0}})});
  NotSquare(d);
}

void TryCholesky(Draw& d) {
  WithAndWithout(d, Regular(d), Named("upper", true));
  d.Call({Matrix({{-1, 0}, {0, -1}}, kFloat64)});
  NotSquare(d);
}

void Cholesky(Draw& d) {
  WithAndWithout(d, Regular(d), Named("upper", true));
  d.Invalid(KR_ERROR_LINALG, {Matrix({{-1, 0}, {0, -1}}, kFloat64)}, {"positive definite"});
  NotSquare(d);
}

void Spectrum(Draw& d) {
  d.CallEach(Regular(d));
  NotFinite(d);
}

void Eigen(Draw& d) {
  Spectrum(d);
  NotSquare(d);
}

void Qr(Draw& d) {
  WithAndWithout(d, Regular(d, Rectangles()), Named("mode", "complete"));
  d.Invalid(KR_ERROR_VALUE, {Identity(), Named("mode", "thin")}, {"thin"});
}

void Svd(Draw& d) {
  WithAndWithout(d, Regular(d, Rectangles()), Named("full_matrices", false));
  NotFinite(d);
}

void Signals(Draw& d, const DTypes& dtypes) {
  for (const Shape& shape : Shapes{{1}, {2}, {12}, {37}, {3, 10}, {4, 1, 7}, {0, 4}, {130, 67}}) {
    for (const DType dtype : dtypes) {
      const Array x = d.Input(shape, dtype);
      d.Call({x});
      for (const int n : {1, 6, 41}) {
        d.Call({x, n, x.size > 0 ? d.Axis(x.ndim) : -1, d.OneOf({"backward", "ortho", "forward"})});
      }
    }
  }
  const Array x = d.Input({4});
  d.Invalid(KR_ERROR_VALUE, {x, 0});
  d.Invalid(KR_ERROR_VALUE, {x, Named("norm", "none")}, {"none"});
  d.Invalid(KR_ERROR_AXIS, {x, Named("axis", 1)});
}

void AnySignals(Draw& d) { Signals(d, RealTypes() + kComplexes); }

void RealSignals(Draw& d) {
  Signals(d, RealTypes());
  d.Invalid(KR_ERROR_TYPE, {d.Input({4}, kComplex64)}, {kComplex64});
}

}  // namespace

Sources Transforms() {
  constexpr Tolerance kMultipliedOut = {.ulps = 256, .floor = 1};
  return {
      {"inv", Inverse, {.ulps = 64, .floor = 0.1}},
      {"det slogdet", Determinant, {.ulps = 128}},
      {"solve", Solve, {.ulps = 64, .floor = 1}},
      {"cholesky", Cholesky, {.ulps = 64, .floor = 4}},
      {"try_solve", TrySolve, {.ulps = 64, .floor = 1}},
      {"try_cholesky", TryCholesky, {.ulps = 64, .floor = 4}},
      {"solve_triangular", SolveTriangular, {.ulps = 64, .floor = 8}},
      {"lu_factor", LuFactor, {.ulps = 64, .floor = 4}},
      {"pivots_to_permutation", PivotsToPermutation},
      {"ldl_factor", LdlFactor, {.ulps = 64, .floor = 4}},
      {"ldl_solve", LdlSolve, {.ulps = 64, .floor = 8}},
      {"householder_qr", HouseholderQr, {.ulps = 64, .floor = 8}},
      {"pivoted_lstsq", PivotedLstsq, {.ulps = 64, .floor = 1}},
      {"expm", Expm, {.ulps = 64, .floor = 1}},
      {"eigvalsh svdvals", Spectrum, {.ulps = 256}},
      {"eigh", Eigen, kMultipliedOut, InvariantsOfEigh},
      {"eig", Eigen, kMultipliedOut, InvariantsOfEig},
      {"eigvals", Eigen, kMultipliedOut, InvariantsOfEigvals},
      {"qr", Qr, kMultipliedOut, InvariantsOfQr},
      {"svd", Svd, kMultipliedOut, InvariantsOfSvd},
      {"fft ifft irfft", AnySignals, {.ulps = 16, .floor = 64}},
      {"rfft", RealSignals, {.ulps = 16, .floor = 64}},
  };
}

}  // namespace keyrail::samples
