// What `keyrail check` and `kr.verify` share when they hold a device's numbers against the CPU's.
#pragma once

#include <complex>
#include <span>
#include <string>

#include "keyrail/sdk/tensor.h"

namespace keyrail {

// From an operator's attributes, which docs/reference/conformance.md explains.
struct Tolerance {
  double ulps = 0;
  double floor = 0;
  bool unspecified = false;
  const KrOp* invariants = nullptr;
};

Tolerance ToleranceOf(const KrOp* op);

struct Precision {
  double epsilon;
  double least_normal;
};

// Both take an inexact dtype. Those that are narrower than float32 are computed in float32.
Precision PrecisionOf(KrDType dtype);
Precision ComputedPrecisionOf(KrDType dtype);

// A bound on the terms in one element's sum: an axis of an input, or all that is reduced to it.
// `result` is not empty.
double TermsOf(const KrOp* op, std::span<const KrValue> args, const KrTensor* result);

using Number = std::complex<double>;

// Infinite unless the parts that are not finite are the same.
double Distance(Number a, Number b);
double FiniteSize(Number number);

// The element of a host tensor at a row-major position.
uint8_t* ElementAt(const KrTensor* tensor, int64_t position);

// "has 1.0 at (0, 2), where the CPU has 3.0; 5 of 6 elements differ"
std::string DescribeDifference(const KrTensor* expected, const KrTensor* actual, int64_t position,
                               int64_t count);

}  // namespace keyrail
