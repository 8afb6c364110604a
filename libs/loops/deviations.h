// What the gradients of the norms do with x - centre. The matrices have one shape and dense rows,
// of float32 or float64.
#pragma once

#include "libs/loops/matrix.h"

namespace keyrail::loops {

struct Deviations {
  Matrix x;
  double centre;  // A number of x's dtype.
  Matrix gradient;
  const void* weight;  // A run that multiplies each row of the gradient, or null.
};

struct DeviationSums {
  double plain;
  double times_deviation;
};

// Of the weighted gradient.
DeviationSums SumGradients(const Deviations& given);
// Of x - centre itself. It reads no gradient.
DeviationSums SumDeviations(const Deviations& given);

// slope * (x - centre) + offset
struct Affine {
  double slope;
  double offset;
};

// out = (factor * weighted gradient + affine) * scale. Scaled first, terms that should cancel would
// leave a rounding error.
void CombineGradients(const Matrix& out, const Deviations& given, double factor, Affine affine,
                      double scale);
// Adds each row of gradient * affine to `of_weight`, and of the gradient to `of_bias`.
void AddParameterGradients(void* of_weight, void* of_bias, const Deviations& given, Affine affine);

}  // namespace keyrail::loops
