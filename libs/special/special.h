// Special functions that libm lacks, for single doubles: `Zeta(2, 1)` is pi * pi / 6.
//
// They are too long and too rare to be rows of libs/pointwise/table.h, which is compiled many
// times over. Each takes a bounded time, whatever its arguments. The definitions in
// plugins/ops/pointwise/special.cc say what they give at the edges. Generated kernels use the
// sources too, so those keep to the kernel language (docs/reference/kernel-language.md).
#pragma once

#include "libs/special/families.h"

namespace keyrail::special {

// The Bessel functions, of order 0 or 1. Some C libraries have the first two, but OpenCL has not.
double BesselJ(int order, double x);
double BesselY(int order, double x);
double BesselI(int order, double x);
double BesselK(int order, double x);
double ScaledBesselI(int order, double x);  // Times exp(-|x|).
double ScaledBesselK(int order, double x);  // Times exp(x).
double AiryAi(double x);

// Hurwitz's.
double Zeta(double s, double q);
// The regularized incomplete gamma functions, which add up to 1.
double LowerGamma(double a, double x);
double UpperGamma(double a, double x);

// Of one of the families in families.h.
double OrthogonalPolynomial(int family, double x, double degree);

}  // namespace keyrail::special
