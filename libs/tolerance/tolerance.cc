#include "libs/tolerance/tolerance.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "keyrail/sdk/call.h"
#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"

namespace keyrail {
namespace {

std::string FormatElement(const KrTensor* tensor, int64_t position) {
  const uint8_t* address = ElementAt(tensor, position);
  if (DTypeOf(tensor) == KR_DTYPE_BOOL && *address > 1) return Concat("the byte ", *address);
  return FormatValue(*LoadElement(DTypeOf(tensor), address));
}

std::string FormatPosition(const KrTensor* tensor, int64_t position) {
  SizeVector index(ShapeOf(tensor));
  for (int axis = RankOf(tensor) - 1; axis >= 0; --axis) {
    index[axis] = position % tensor->dl.shape[axis];
    position /= tensor->dl.shape[axis];
  }
  return ToString(index);
}

}  // namespace

Tolerance ToleranceOf(const KrOp* op) {
  Value given;
  Value invariants;
  Check(api->attribute_get(op, "tolerance", given.Out()));
  Check(api->attribute_get(op, "invariants", invariants.Out()));
  const std::span<const KrValue> pair = ItemsOf(*given);
  const auto is_number = [](const KrValue& x) { return x.tag == KR_INT || x.tag == KR_FLOAT; };
  Tolerance tolerance;
  if (pair.size() == 2 && std::ranges::all_of(pair, is_number)) {
    tolerance = {NumberAs<double>(pair[0]), NumberAs<double>(pair[1])};
  } else if (Identical(*given, StringValue("unspecified"))) {
    tolerance.unspecified = true;
  } else if (given->tag != KR_NONE) {
    Fail(KR_ERROR_PLUGIN, "its tolerance must be [ulps, floor] or 'unspecified', not ",
         FormatValue(*given));
  }
  if (invariants->tag == KR_OP) tolerance.invariants = invariants->as.op;
  return tolerance;
}

Precision PrecisionOf(KrDType dtype) {
  if (dtype == KR_DTYPE_FLOAT8_E4M3FN) return {0x1p-3, 0x1p-6};
  if (dtype == KR_DTYPE_FLOAT8_E5M2) return {0x1p-2, 0x1p-14};
  if (dtype == KR_DTYPE_FLOAT16) return {0x1p-10, 0x1p-14};
  if (dtype == KR_DTYPE_BFLOAT16) return {0x1p-7, FLT_MIN};
  const bool single = dtype == KR_DTYPE_FLOAT32 || dtype == KR_DTYPE_COMPLEX64;
  return single ? Precision{FLT_EPSILON, FLT_MIN} : Precision{DBL_EPSILON, DBL_MIN};
}

Precision ComputedPrecisionOf(KrDType dtype) {
  return PrecisionOf(ItemSize(dtype) < 4 ? KrDType{KR_DTYPE_FLOAT32} : dtype);
}

double TermsOf(const KrOp* op, std::span<const KrValue> args, const KrTensor* result) {
  int64_t terms = 1;
  ForEachTensor(args, [&](const KrTensor* input) {
    terms = std::max(terms, input->numel / result->numel);
    for (const Size size : ShapeOf(input)) terms = std::max(terms, size.raw());
  });
  return HasTag(op, KR_OP_POINTWISE) ? 1 : static_cast<double>(terms);
}

double Distance(Number a, Number b) {
  const auto gap = [](double x, double y) {
    if (x == y || (std::isnan(x) && std::isnan(y))) return 0.0;
    return std::isfinite(x) && std::isfinite(y) ? std::abs(x - y) : HUGE_VAL;
  };
  return std::hypot(gap(a.real(), b.real()), gap(a.imag(), b.imag()));
}

double FiniteSize(Number number) {
  const auto part = [](double x) { return std::isfinite(x) ? x : 0; };
  return std::min(std::hypot(part(number.real()), part(number.imag())), DBL_MAX);
}

uint8_t* ElementAt(const KrTensor* tensor, int64_t position) {
  int64_t offset = position;
  if (!IsContiguous(tensor)) {
    offset = 0;
    for (int axis = RankOf(tensor) - 1; axis >= 0; --axis) {
      offset += position % tensor->dl.shape[axis] * tensor->dl.strides[axis];
      position /= tensor->dl.shape[axis];
    }
  }
  return DataOf<uint8_t>(tensor) + offset * static_cast<int64_t>(tensor->itemsize);
}

std::string DescribeDifference(const KrTensor* expected, const KrTensor* actual, int64_t position,
                               int64_t count) {
  return Concat("has ", FormatElement(actual, position), " at ", FormatPosition(expected, position),
                ", where the CPU has ", FormatElement(expected, position), "; ", count, " of ",
                expected->numel, " elements differ");
}

}  // namespace keyrail
