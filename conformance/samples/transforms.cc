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

void RegularSystems(Draw& d) {
  for (const Array& a : Regular(d)) {
    const int64_t n = a.Extent(-1);
    const Shape batch = Shape{2} + d.Broadcastable(Shape(a.shape.begin(), a.shape.end() - 2));
    for (const Shape& shape : Shapes{{n}, {n, 2}, {n, 0}, batch + Shape{n, 3}}) {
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
