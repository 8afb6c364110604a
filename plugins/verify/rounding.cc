#include "plugins/verify/rounding.h"

#include <algorithm>
#include <cmath>

#include "keyrail/sdk/element.h"

namespace keyrail::verify {
namespace {

constexpr int64_t kMostSamples = 1024;

// All of a tensor's storage, in one dimension.
Tensor Flat(const KrTensor* tensor) {
  const SizeVector shape = {tensor->storage->nbytes / tensor->itemsize};
  return NewView(tensor, MakeLayout(DTypeOf(tensor), shape));
}

// About the size of most elements, or 0. A mean would follow the huge numbers that mask others.
double TypicalSize(const KrTensor* tensor) {
  const Numbers numbers(tensor);
  std::vector<double> sizes;
  for (int64_t i = 0; i < std::min(tensor->numel, kMostSamples); ++i) {
    constexpr int64_t kPrime = 2654435761;
    const double size = FiniteSize(numbers[i * kPrime % tensor->numel]);
    if (size > 0) sizes.push_back(size);
  }
  if (sizes.empty()) return 0;
  std::ranges::sort(sizes);
  return std::min(4 * sizes[sizes.size() / 4], sizes.back());
}

// An operator's floor is meant for operands of about 1, and would hide all of a small gradient.
double ScaledFloor(double floor, std::span<const KrValue> args) {
  ForEachTensor(args, [&](const KrTensor* operand) {
    const double size = floor > 0 && IsInexact(DTypeOf(operand)) ? TypicalSize(operand) : 0;
    if (size > 0 && size < 1) floor *= size;
  });
  return floor;
}

Leeway InUlps(double ulps, double floor, KrDType dtype) {
  const Precision computed = ComputedPrecisionOf(dtype);
  return {ulps * computed.epsilon, floor, PrecisionOf(dtype), computed.least_normal};
}

}  // namespace

Numbers::Numbers(const KrTensor* tensor) : tensor_(tensor) {
  VisitStoredDType(DTypeOf(tensor), [&]<typename T>() {
    load_ = [](const uint8_t* address) {
      return ConvertElement<Number>(*reinterpret_cast<const T*>(address));
    };
  });
}

double Leeway::For(Number exact) const {
  const double size =
      exact.imag() == 0 && std::isfinite(exact.real()) ? std::abs(exact.real()) : FiniteSize(exact);
  return relative * std::max(size, floor) + stored.epsilon * std::max(size, stored.least_normal) +
         flushed;
}

bool MayCancel(const Step& step) {
  return step.tolerance.ulps > 0 && !HasTag(step.op, KR_OP_POINTWISE | KR_OP_VIEW);
}

Leeway LeewayOf(const Step& step, std::span<const KrValue> args, const KrTensor* result,
                bool may_round) {
  const Tolerance& tolerance = step.tolerance;
  if (!IsInexact(DTypeOf(result)) || result->numel == 0 || (tolerance.ulps == 0 && !may_round)) {
    return {};
  }
  if (!MayCancel(step)) return InUlps(2 * tolerance.ulps, tolerance.floor, DTypeOf(result));
  return InUlps(2 * tolerance.ulps + std::sqrt(TermsOf(step.op, args, result)),
                std::max(ScaledFloor(tolerance.floor, args), TypicalSize(result)), DTypeOf(result));
}

Leeway LeewayOfInvariant(const Step& step, const KrTensor* invariant) {
  if (!IsInexact(DTypeOf(invariant))) return {};
  const Numbers numbers(invariant);
  double floor = step.tolerance.floor;
  for (int64_t i = 0; i < invariant->numel; ++i) floor = std::max(floor, FiniteSize(numbers[i]));
  const int64_t terms = RankOf(invariant) > 0 ? invariant->dl.shape[RankOf(invariant) - 1] : 1;
  return InUlps(2 * step.tolerance.ulps + static_cast<double>(terms), floor, DTypeOf(invariant));
}

template <typename Amount>
void Shaker::Shake(const KrTensor* tensor, const Amount& amount) {
  VisitStoredDType(DTypeOf(tensor), [&]<typename T>() {
    if constexpr (!std::is_integral_v<T>) {
      for (int64_t i = 0; i < tensor->numel; ++i) {
        T& element = *reinterpret_cast<T*>(ElementAt(tensor, i));
        const auto number = ConvertElement<Number>(element);
        const double distance = amount(number);
        const uint64_t coins = random_();
        const Number move((coins & 1) != 0 ? distance : -distance,
                          (coins & 2) != 0 ? distance : -distance);
        if (distance > 0 && std::isfinite(distance)) element = ConvertElement<T>(number + move);
      }
    }
  });
}

void Shaker::ShakeResult(const KrTensor* result, const Leeway& leeway) {
  if (leeway.IsNone()) return;
  // Only in a half type is a zero likely to be a number that was too small.
  const bool keeps_zeros = leeway.floor == 0 && result->itemsize > 2;
  Shake(result, [&](Number x) { return keeps_zeros && x == Number() ? 0 : leeway.For(x); });
}

void Shaker::ShakeOperands(const Step& step, Arguments& args) {
  int64_t terms = 1;
  ForEachTensor(args.span(), [&](const KrTensor* operand) {
    for (const Size size : ShapeOf(operand)) terms = std::max(terms, size.raw());
  });
  const double ulps = step.tolerance.ulps + std::sqrt(static_cast<double>(terms));
  const auto shaken = [&](KrTensor* operand) -> Value {
    const KrDType dtype = DTypeOf(operand);
    // The least step of a float8 type would excuse anything.
    if (!IsInexact(dtype) || IsFloat8(dtype)) return Tensor::Share(operand);
    const double by =
        std::max(ulps * ComputedPrecisionOf(dtype).epsilon, PrecisionOf(dtype).epsilon);
    Tensor copy = Snapshot({Tensor::Share(operand)})[0];
    Shake(Flat(copy.get()).get(),
          [&](Number x) { return by * std::max(std::abs(x.real()), std::abs(x.imag())); });
    return copy;
  };
  for (int i = 0; i < args.size(); ++i) {
    if (!IsWritten(step.op->schema->args[i])) args.Set(i, MapTensors(args[i], shaken));
  }
}

}  // namespace keyrail::verify
