#include <limits>
#include <numbers>
#include <random>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "libs/fourier/bundle_plan.h"
#include "libs/fourier/line_plan.h"

namespace keyrail::fourier {
namespace {

using Exact = std::complex<double>;

// The input of a transform, and some terms of its result by the definition.
struct Example {
  explicit Example(const Transform& transform) : transform(transform) {
    const int64_t length = transform.length;
    std::mt19937 random(length);
    std::normal_distribution<float> normal;
    for (int64_t j = 0; j < transform.inputs(); ++j) {
      input.emplace_back(normal(random), TakesReals() ? 0 : normal(random));
    }
    std::vector<Exact> whole = input;
    for (int64_t j = transform.inputs(); j < length; ++j) whole.push_back(conj(input[length - j]));
    const long double turn = (transform.inverse ? 2 : -2) * std::numbers::pi_v<long double>;
    std::vector<std::complex<long double>> roots(length);
    for (int64_t j = 0; j < length; ++j) roots[j] = std::polar(1.0L, turn * j / length);
    for (int64_t k = transform.outputs() - 1; k >= 0; k -= 1 + length / 12) {
      std::complex<long double> sum = 0;
      for (int64_t j = 0; j < length; ++j) {
        sum += std::complex<long double>(whole[j]) * roots[j * k % length];
      }
      terms.emplace_back(k, GivesReals() ? Exact(sum.real()) : Exact(sum));
    }
  }

  bool TakesReals() const { return transform.real && !transform.inverse; }
  bool GivesReals() const { return transform.real && transform.inverse; }

  // In units of the precision.
  template <typename T>
  double Error(const std::function<Exact(int64_t)>& result) const {
    double squares = 0;
    for (const auto& [k, term] : terms) squares += std::norm(result(k) - term);
    return std::sqrt(squares / terms.size() / transform.length) / std::numeric_limits<T>::epsilon();
  }

  Transform transform;
  std::vector<Exact> input;
  std::vector<std::pair<int64_t, Exact>> terms;
};

// Whatever a plan reads before it has written it spoils the result.
template <typename T>
AlignedVector<T> Poisoned(int64_t size) {
  return AlignedVector<T>(size, std::numeric_limits<T>::quiet_NaN());
}

template <typename T>
double LineError(const Example& example, const char* target) {
  const LinePlan<T> plan(BundleLoopsFor<T>(target), example.transform);
  std::vector<T> in;
  for (const Exact& point : example.input) {
    in.push_back(point.real());
    if (!example.TakesReals()) in.push_back(point.imag());
  }
  auto out = Poisoned<T>(example.transform.outputs() * (example.GivesReals() ? 1 : 2));
  auto between = Poisoned<T>(plan.between_size());
  auto work = Poisoned<T>(plan.work_size());
  plan.Run(out.data(), in.data(), 1, between.data(), [&](int64_t count, const Task<T>& task) {
    while (count > 0) task(--count, work.data());
  });
  return example.Error<T>([&](int64_t k) {
    return example.GivesReals() ? Exact(out[k]) : Exact(out[2 * k], out[2 * k + 1]);
  });
}

// The other lanes hold NaN.
template <typename T>
double BundleError(const Example& example, const char* target) {
  const BundleLoops<T>& loops = BundleLoopsFor<T>(target);
  const BundlePlan<T> plan(loops, example.transform);
  const int64_t lane = example.transform.length % loops.lanes;
  const T sign = example.transform.inverse ? -1 : 1;
  auto points = Poisoned<T>(plan.room());
  auto spare = Poisoned<T>(plan.room());
  const int64_t step = example.TakesReals() ? plan.real_step() : loops.bundle();
  for (int64_t j = 0; j < example.transform.inputs(); ++j) {
    points[j * step + lane] = example.input[j].real();
    if (step > loops.lanes) points[j * step + lane + loops.lanes] = sign * example.input[j].imag();
  }
  const T* out = plan.Run(points.data(), spare.data()) + lane;
  return example.Error<T>([&](int64_t k) {
    if (example.GivesReals()) return Exact(out[k * plan.real_step()]);
    return Exact(out[k * loops.bundle()], sign * out[k * loops.bundle() + loops.lanes]);
  });
}

TEST(Plans, MatchTheDefinitionAtEveryKindOfLength) {
  std::vector<int64_t> lengths = {961, 1000, 1024, 2310, 2 * 1009, 10007, 3 * 11025};
  for (int64_t length = 1; length <= 80; ++length) lengths.push_back(length);
  for (const int64_t length : lengths) {
    for (const int kind : {0, 1, 2, 3}) {
      const Example example({length, /*inverse=*/kind % 2 == 1, /*real=*/kind >= 2});
      for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
        const char* name = hwy::TargetName(target);
        SCOPED_TRACE(testing::Message() << length << " points, kind " << kind << ", " << name);
        EXPECT_LT(LineError<float>(example, name), 6);
        EXPECT_LT(LineError<double>(example, name), 6);
        EXPECT_LT(BundleError<float>(example, name), 6);
        EXPECT_LT(BundleError<double>(example, name), 6);
      }
    }
  }
}

}  // namespace
}  // namespace keyrail::fourier
