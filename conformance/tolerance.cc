#include "conformance/tolerance.h"

#include <algorithm>
#include <cmath>

#include "conformance/bytes.h"
#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"

namespace keyrail::conformance {
namespace {

const uint8_t* AddressIn(const KrTensor* tensor, int64_t offset) {
  return static_cast<const uint8_t*>(tensor->storage->data) + offset;
}

std::vector<Number> NumbersOf(const KrTensor* tensor) {
  std::vector<Number> numbers;
  VisitStoredDType(DTypeOf(tensor), [&]<typename T>() {
    if constexpr (!std::is_integral_v<T>) {
      for (const int64_t offset : ByteOffsets(tensor)) {
        numbers.push_back(
            ConvertElement<Number>(*reinterpret_cast<const T*>(AddressIn(tensor, offset))));
      }
    }
  });
  return numbers;
}

bool HaveSameBytes(const KrTensor* a, const KrTensor* b) {
  return a->dl.byte_offset == b->dl.byte_offset && Known(Equal(StridesOf(a), StridesOf(b))) &&
         a->storage->nbytes == b->storage->nbytes &&
         std::memcmp(a->storage->data, b->storage->data, a->storage->nbytes) == 0;
}

// What every right answer shares.
std::vector<Tensor> AnswerOf(const Trial& trial, const Tolerance& tolerance,
                             const Outcome& outcome) {
  std::vector<Tensor> answer;
  const auto add = [&](KrTensor* tensor) {
    // What a storage gains by growing is uninitialised.
    const int index = outcome.StorageIndex(tensor);
    const bool grew = index >= 0 && outcome.storages[index].second != tensor->storage->nbytes;
    if (!grew && std::ranges::count(answer, tensor, &Tensor::get) == 0) {
      answer.push_back(Tensor::Share(tensor));
    }
  };
  if (tolerance.invariants == nullptr) {
    ForEachTensor(*outcome.results, add);
    std::ranges::for_each(WrittenBy(trial, outcome), add);
    return answer;
  }
  const KrSchema& schema = *trial.op->schema;
  const KrValue args[] = {
      kr_op(schema.origin != nullptr ? schema.origin : trial.op),
      ListValue(ItemsOf(*trial.args).subspan(schema.form == KR_FORM_OUT ? 1 : 0)),
      *outcome.results};
  Value invariants;
  Check(api->call(tolerance.invariants, args, 3, invariants.Out()));
  ForEachTensor(*invariants, add);
  return answer;
}

// The trial with each inexact number of its tensors multiplied by 1 + step or 1 - step.
Trial Shaken(const Trial& trial, double step, uint64_t& seed) {
  const auto shake = [&](KrTensor* tensor) -> Value {
    if (!IsInexact(DTypeOf(tensor))) return Tensor::Share(tensor);
    const Storage copy = CopyTo(tensor->device, Storage::Share(tensor->storage));
    const Storage coins = Noise(copy->nbytes / tensor->itemsize, ++seed);
    VisitStoredDType(DTypeOf(tensor), [&]<typename T>() {
      if constexpr (!std::is_integral_v<T>) {
        T* x = static_cast<T*>(copy->data);
        for (const uint8_t coin : BytesOf(coins)) {
          const double factor = coin % 2 == 0 ? 1 + step : 1 - step;
          *x = ConvertElement<T>(ConvertElement<Number>(*x) * factor);
          ++x;
        }
      }
    });
    return ViewLike(tensor, copy);
  };
  return {trial.op, MapTensors(*trial.args, shake)};
}

// The size of the terms behind each element of one tensor of the answer, which cancellation hides.
// It is measured on the CPU, as how far the element moves for a relative change in the inputs.
std::vector<double> MeasureTerms(const Trial& trial, const Tolerance& tolerance, size_t index,
                                 const std::vector<Number>& expected) {
  double step = 0x1p-12;
  for (const KrTensor* input : TensorsIn(*trial.args)) {
    if (IsHalf(DTypeOf(input))) step = std::max(step, 0x1p-6);
    if (IsFloat8(DTypeOf(input))) step = 0x1p-2;
  }
  std::vector<double> sizes(expected.size());
  uint64_t seed = 0;
  for (int round = 0; round < 8; ++round) {
    const Trial shaken = Shaken(trial, step, seed);
    const Outcome outcome = Run(shaken, api->device_host());
    if (outcome.error != 0) continue;
    const std::vector<Number> moved =
        NumbersOf(AnswerOf(shaken, tolerance, outcome).at(index).get());
    for (size_t i = 0; i < sizes.size() && moved.size() == sizes.size(); ++i) {
      const double size = std::abs(moved[i] - expected[i]) / step;
      if (std::isfinite(size)) sizes[i] = std::max(sizes[i], size);
    }
  }
  return sizes;
}

// The row-major positions of the elements that are too far off.
std::vector<size_t> FindInexact(const Trial& trial, const Tolerance& tolerance, bool decomposed,
                                size_t index, const KrTensor* expected, const KrTensor* actual) {
  const Precision stored = PrecisionOf(DTypeOf(expected));
  const Precision computed = ComputedPrecisionOf(DTypeOf(expected));
  const double terms = TermsOf(trial.op, ItemsOf(*trial.args), expected);
  const double roundings = (terms > 1 ? std::sqrt(terms) : 0) + (decomposed ? tolerance.ulps : 0);
  const std::vector<Number> want = NumbersOf(expected);
  const std::vector<Number> got = NumbersOf(actual);
  std::vector<double> term_sizes;
  std::vector<size_t> wrong;
  for (size_t i = 0; i < want.size(); ++i) {
    double excess = Distance(want[i], got[i]);
    if (excess > 0 && tolerance.ulps > 0 && std::isfinite(excess)) {
      const double size = std::max({FiniteSize(want[i]), tolerance.floor, computed.least_normal});
      excess -= 2 * tolerance.ulps * computed.epsilon * size;
      excess -= stored.epsilon * std::max(FiniteSize(want[i]), stored.least_normal);
      if (excess > 0 && roundings > 0) {
        if (term_sizes.empty()) term_sizes = MeasureTerms(trial, tolerance, index, want);
        excess -= roundings * computed.epsilon * std::max(size, term_sizes[i]);
      }
    }
    if (excess > 0) wrong.push_back(i);
  }
  return wrong;
}

std::vector<size_t> FindUnequal(const KrTensor* expected, const KrTensor* actual) {
  const std::vector<int64_t> want = ByteOffsets(expected);
  const std::vector<int64_t> got = ByteOffsets(actual);
  std::vector<size_t> wrong;
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::memcmp(AddressIn(expected, want[i]), AddressIn(actual, got[i]), actual->itemsize) !=
        0) {
      wrong.push_back(i);
    }
  }
  return wrong;
}

}  // namespace

std::string CompareValues(const Trial& trial, const Tolerance& tolerance, bool decomposed,
                          const Outcome& expected, const Outcome& actual) {
  if (tolerance.unspecified) return "";
  const std::vector<Tensor> wanted = AnswerOf(trial, tolerance, expected);
  const std::vector<Tensor> given = AnswerOf(trial, tolerance, actual);
  if (wanted.size() != given.size()) return "its results alias each other, unlike the CPU's";
  for (size_t i = 0; i < wanted.size(); ++i) {
    const KrTensor* want = wanted[i].get();
    const KrTensor* got = given[i].get();
    if (want->numel == 0 || HaveSameBytes(want, got)) continue;
    const std::vector<size_t> wrong = IsInexact(DTypeOf(want))
                                          ? FindInexact(trial, tolerance, decomposed, i, want, got)
                                          : FindUnequal(want, got);
    if (wrong.empty()) continue;
    return Concat(tolerance.invariants != nullptr ? "invariant " : "output ", i, " ",
                  DescribeDifference(want, got, wrong[0], wrong.size()));
  }
  return "";
}

}  // namespace keyrail::conformance
