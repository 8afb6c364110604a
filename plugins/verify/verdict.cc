#include "plugins/verify/verdict.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "libs/text/escape.h"
#include "plugins/verify/reference.h"

namespace keyrail::verify {
namespace {

// An element at the edge of a step, such as a comparison, crosses it in one round of four or more.
// Rounds stop as soon as every element is explained.
constexpr uint64_t kMostRounds = 48;
// How much further than in any of the rounds an element may be off.
constexpr double kMargin = 2;

bool HaveSameType(const Tensor& a, const Tensor& b) {
  return a && b && DTypeOf(a.get()) == DTypeOf(b.get()) &&
         Known(Equal(ShapeOf(a.get()), ShapeOf(b.get())));
}

// A quick test, which says nothing if it is false.
bool HaveSameBytes(const KrTensor* a, const KrTensor* b) {
  if (a->numel == 0) return true;
  if (IsContiguous(a) && IsContiguous(b)) {
    return std::memcmp(kr_tensor_data(a), kr_tensor_data(b), a->numel * a->itemsize) == 0;
  }
  return a->layout.offset == b->layout.offset && Known(Equal(StridesOf(a), StridesOf(b))) &&
         a->storage->nbytes == b->storage->nbytes &&
         std::memcmp(a->storage->data, b->storage->data, a->storage->nbytes) == 0;
}

// The distances between the elements of two tensors of one type. Unequal integers are far apart.
class Gaps {
 public:
  Gaps(const KrTensor* a, const KrTensor* b) : a_(a), b_(b), of_a_(a), of_b_(b) {}

  double operator[](int64_t position) const {
    if (std::memcmp(ElementAt(a_, position), ElementAt(b_, position), a_->itemsize) == 0) return 0;
    return IsInexact(DTypeOf(a_)) ? Distance(of_a_[position], of_b_[position]) : HUGE_VAL;
  }

 private:
  const KrTensor* a_;
  const KrTensor* b_;
  Numbers of_a_;
  Numbers of_b_;
};

// Whether one number is infinite, and the other so large that it might have been.
bool IsAtOverflow(Number a, Number b, const Leeway& leeway, KrDType dtype) {
  if (std::isinf(b.real())) std::swap(a, b);
  if (KindOf(dtype) != Kind::kFloat || !std::isinf(a.real())) return false;
  double element = 0;
  StoreElement(kr_float(b.real() + std::copysign(leeway.For(b), b.real())), dtype, &element);
  return LoadElement(dtype, &element)->as.f == a.real();
}

// The elements of one tensor whose differences nothing has explained yet.
class Suspects {
 public:
  Suspects(size_t index, const Answer& expected, Tensor actual)
      : index_(index), expected_(expected.tensors[index]), actual_(std::move(actual)) {
    if (HaveSameBytes(expected_.get(), actual_.get())) return;
    const Leeway& leeway = expected.leeways[index];
    const Gaps gaps(expected_.get(), actual_.get());
    const Numbers want(expected_.get());
    const Numbers got(actual_.get());
    for (int64_t i = 0; i < expected_->numel; ++i) {
      double excess = gaps[i];
      if (excess > 0 && !leeway.IsNone()) {
        if (std::isinf(excess) && IsAtOverflow(want[i], got[i], leeway, DTypeOf(actual_.get()))) {
          continue;
        }
        excess -= leeway.For(want[i]);
      }
      if (excess > 0) elements_.push_back({i, excess});
    }
  }

  bool empty() const { return elements_.empty(); }
  size_t index() const { return index_; }

  // Drops those that a run with other rounding matches, or moves about as far.
  void ExplainByRounding(const Answer& shaken) {
    const Tensor& other = shaken.tensors[index_];
    if (!HaveSameType(other, expected_)) return;
    const Gaps moves(other.get(), expected_.get());
    const Gaps misses(other.get(), actual_.get());
    std::erase_if(elements_, [&](const Element& element) {
      const double move = moves[element.position];
      return misses[element.position] == 0 ||
             (std::isfinite(move) && element.excess <= kMargin * move);
    });
  }

  // Drops those that come out otherwise in that run.
  void ExplainByChance(const Answer& varied) {
    const Tensor& other = varied.tensors[index_];
    if (!HaveSameType(other, expected_)) return;
    const Gaps moves(other.get(), expected_.get());
    std::erase_if(elements_, [&](const Element& element) { return moves[element.position] > 0; });
  }

  std::string Describe() const {
    return DescribeDifference(expected_.get(), actual_.get(), elements_[0].position,
                              std::ssize(elements_));
  }

 private:
  struct Element {
    int64_t position;
    double excess;  // Beyond its leeway.
  };

  size_t index_;
  Tensor expected_;
  Tensor actual_;
  std::vector<Element> elements_;
};

// Such a failure says nothing about the call, and is the program's to see.
bool IsAccident(const Error& error) {
  return error.code() == KR_ERROR_MEMORY || error.code() == KR_ERROR_INTERRUPTED;
}

// Leaves only those that no right device would give.
void Explain(const Program& program, const Tensors& inputs, std::vector<Suspects>& all) {
  const auto try_variation = [&](Variation variation, void (Suspects::*explain)(const Answer&)) {
    std::erase_if(all, [](const Suspects& suspects) { return suspects.empty(); });
    if (all.empty()) return;
    try {
      const Answer answer = RunOnCpu(program, inputs, variation);
      for (Suspects& suspects : all) (suspects.*explain)(answer);
    } catch (const Error& error) {
      if (IsAccident(error)) throw;  // Otherwise the variation has made an index or a matrix bad.
    }
  };
  const auto is_unspecified = [](const Step& step) { return step.tolerance.unspecified; };
  if (std::ranges::any_of(program.steps(), is_unspecified)) {
    for (const double filling : {1.0, -1e4, double{NAN}}) {
      try_variation({.unspecified = filling}, &Suspects::ExplainByChance);
    }
  }
  const uint64_t rounds = ShakingMatters(program) ? kMostRounds : 0;
  for (uint64_t seed = 1; seed <= rounds; ++seed) {
    try_variation({.seed = seed}, &Suspects::ExplainByRounding);
  }
}

std::string TypeOf(const Tensor& tensor) { return FormatValue(Borrow(tensor)); }

std::string FindDifference(const Program& program, const Tensors& before, const Tensors& after,
                           const Tensors& outputs, Answer expected) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (HaveSameType(expected.tensors[i], outputs[i])) continue;
    return Concat("output ", i, " is ", TypeOf(outputs[i]), ", where the CPU's is ",
                  TypeOf(expected.tensors[i]));
  }
  if (program.steps()[0].tolerance.invariants != nullptr) {
    expected = InvariantsOf(program, before, std::span(expected.tensors).first(outputs.size()));
    const Tensors given = InvariantsOf(program, before, outputs).tensors;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!HaveSameType(expected.tensors.at(i), given[i]))
        return Concat("invariant ", i, " differs");
      const Suspects suspects(i, expected, given[i]);
      if (!suspects.empty()) return Concat("invariant ", i, " ", suspects.Describe());
    }
    return "";
  }
  std::vector<Suspects> all;
  all.reserve(expected.tensors.size());
  for (size_t i = 0; i < outputs.size(); ++i) all.emplace_back(i, expected, outputs[i]);
  for (size_t i = 0; i < after.size(); ++i) {
    if (!program.IsOverwritten(i)) all.emplace_back(outputs.size() + i, expected, after[i]);
  }
  Explain(program, before, all);
  const auto wrong = std::ranges::find_if_not(all, &Suspects::empty);
  if (wrong == all.end()) return "";
  const size_t index = wrong->index();
  return index < outputs.size()
             ? Concat("output ", index, " ", wrong->Describe())
             : Concat("afterwards, input ", index - outputs.size(), " ", wrong->Describe());
}

}  // namespace

Verdict Judge(const Program& program, const Tensors& before, const Tensors& after,
              const Tensors& outputs) {
  Answer expected;
  try {
    expected = RunOnCpu(program, before);
  } catch (const Error& error) {
    if (IsAccident(error)) throw;
    if (error.code() == KR_ERROR_NOT_IMPLEMENTED) return {Verdict::Kind::kUnknown};
    return {Verdict::Kind::kDisagrees,
            Concat("it succeeds, where the CPU fails with: ", Printable(error.Text()))};
  }
  std::string difference = FindDifference(program, before, after, outputs, std::move(expected));
  const auto kind = difference.empty() ? Verdict::Kind::kAgrees : Verdict::Kind::kDisagrees;
  return {kind, std::move(difference)};
}

}  // namespace keyrail::verify
