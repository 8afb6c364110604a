// The families of operators, each with a file of generators, and the generators that they share.
#pragma once

#include "conformance/samples/drawing/draw.h"

namespace keyrail::samples {

// The error that an inexact result may have. docs/reference/conformance.md gives the formula.
struct Tolerance {
  double ulps = 0;
  double floor = 0;  // Results that are smaller, by cancellation, may err as much as this would.
  bool unspecified = false;  // The values mean nothing.
};

using Tensors = std::vector<Tensor>;
using Generator = void (*)(Draw&);
// Turns results that are not unique into tensors that are.
using Invariants = Tensors (*)(const Tensor& x, const Tensors& results);

struct Source {
  const char* ops;  // Names, separated by spaces.
  Generator generator;
  Tolerance tolerance = {};
  Invariants invariants = nullptr;
};

using Sources = std::vector<Source>;

Sources Copies();
Sources Elementary();
Sources Factories();
Sources Indexing();
Sources Layers();
Sources Networks();
Sources Pointwise();
Sources Quantized();
Sources Rearranging();
Sources Reductions();
Sources Selection();
Sources Sorting();
Sources Special();
Sources Statistics();
Sources Streams();
Sources Transforms();
Sources Views();

void Unary(Draw& d);
void Binary(Draw& d);
void OverAxes(Draw& d, Spread spread);
// Calls `op(x, axis)`, or `op(x, [axis])`, with axes that x lacks.
void BadAxis(Draw& d);
void BadAxes(Draw& d);
// Indices of some integer dtype into an axis, negative ones too.
Array IndicesWithin(Draw& d, int64_t extent, const Shape& shape);

}  // namespace keyrail::samples
