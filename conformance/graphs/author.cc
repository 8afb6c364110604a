#include "conformance/graphs/author.h"

#include <algorithm>
#include <cmath>

namespace keyrail::conformance {

using samples::Args;
using samples::Array;
using samples::DType;
using samples::Ints;
using samples::Shape;

Array Author::Input(const Shape& shape, DType dtype, samples::Spread spread) {
  const auto ndim = std::ssize(shape);
  const bool row_major = !OneIn(3);
  Ints strides(ndim);
  int64_t span = 1;
  // Most start where an allocation does, as a program's tensors do.
  const int64_t margin = OneIn(3) ? 3 : 0;
  int64_t offset = margin;
  Ints finest_first = row_major ? samples::Range(0, ndim) : Permutation(ndim);
  std::ranges::reverse(finest_first);
  for (const int64_t axis : finest_first) {
    const int64_t step = row_major ? 1 : Pick({1, 1, 1, 1, -1, 2});
    const int64_t extent = shape[axis] * std::abs(step);
    strides[axis] = span * step;
    if (step < 0) offset += span * (extent - 1);
    span *= extent;
  }
  const Array example = Array::New({span + 2 * margin}, dtype).View(shape, strides, offset);
  return Declare({example.tensor, Program::kActivation, spread, 1});
}

Array Author::RowMajorInput(const Shape& shape, samples::Spread spread) {
  return Declare({Array::New(shape, samples::kFloat32).tensor, Program::kActivation, spread, 1});
}

Array Author::Weight(const Shape& shape, DType dtype, int64_t depth, samples::Spread spread) {
  const Array example = shape.size() == 2 && OneIn(4)
                            ? Array::New({shape[1], shape[0]}, dtype).Transposed()
                            : Array::New(shape, dtype);
  return Declare({example.tensor, Pick({Program::kDeclaredWeight, Program::kCapturedWeight}),
                  spread, 1 / std::sqrt(static_cast<double>(depth))});
}

Array Author::Declare(Program::Input input) {
  input.example = DrawInput(input, program_.inputs.size());
  return Array(program_.inputs.emplace_back(std::move(input)).example);
}

Array Author::Call(const char* op, const Args& args) { return Record(op, args, true); }
Array Author::Exact(const char* op, const Args& args) { return Record(op, args, false); }

Array Author::Record(const char* op, const Args& args, bool rounds) {
  Program::Call call = {Op(op).get(), samples::List(args).value, nullptr, rounds};
  call.result = Perform(call, *call.args);
  Array result(call.result);
  program_.calls.push_back(std::move(call));
  if (IsInexact(result.dtype)) results_.push_back(result);
  return result;
}

void Author::Output(const Array& x) {
  if (std::ranges::count(program_.outputs, x.tensor.get(), &Tensor::get) == 0) {
    program_.outputs.push_back(x.tensor);
  }
}

}  // namespace keyrail::conformance
