#include <cmath>
#include <numeric>

#include "keyrail/sdk/format.h"
#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Reductions);

using Group = std::vector<Number>;

// Applies `fold` to the elements, in row-major order, that fall to each result.
Array Folded(const Array& x, uint64_t axes, const std::function<Number(const Group&)>& fold) {
  Shape kept;
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    if ((axes >> axis & 1) == 0) kept.push_back(x.shape[axis]);
  }
  std::vector<Group> groups(CountOf(kept));
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    int64_t group = 0;
    for (int64_t axis = std::ssize(x.shape) - 1, rest = i, step = 1; axis >= 0;
         rest /= x.shape[axis--]) {
      if ((axes >> axis & 1) != 0) continue;
      group += rest % x.shape[axis] * step;
      step *= x.shape[axis];
    }
    groups[group].push_back(x.values[i]);
  }
  return Tabulate(kept, [&](int64_t i) { return fold(groups[i]); });
}

Number Total(const Group& group) { return std::accumulate(group.begin(), group.end(), Number()); }

// The position of the first NaN, or else of the first greatest of `sign` times an element.
int64_t Best(const Group& group, int sign) {
  int64_t best = 0;
  for (int64_t i = 0; i < std::ssize(group) && !std::isnan(group[best].real()); ++i) {
    if (!(sign * group[i].real() <= sign * group[best].real())) best = i;
  }
  return best;
}

std::vector<KrValue> Listed(uint64_t axes, int rank) {
  std::vector<KrValue> list;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if ((axes >> axis & 1) != 0) list.push_back(kr_int(axis % 2 == 0 ? axis : axis - rank));
  }
  return list;
}

TEST_P(Reductions, SumAnyAxesOfAnyLayout) {
  for (int trial = 0; trial < 150; ++trial) {
    const KrDType dtype = trial % kLastArithmeticDType + 1;
    const Tensor x = Random(dtype, AnyShape(0, 4, trial % 16 == 0 ? 150000 : 4000));
    const Array values = Read(x);
    const uint64_t axes = Pick(0, 15);
    const std::vector<KrValue> list = Listed(axes, RankOf(x.get()));
    SCOPED_TRACE(Concat(FormatValue(Borrow(x)), " over ", FormatValue(ListValue(list))));
    EXPECT_TRUE(Matches(Op("sum")(x, ListValue(list)), Folded(values, axes, Total)));
    const auto mean = [](const Group& g) { return Total(g) / Number(g.size()); };
    EXPECT_TRUE(Matches(Op("mean")(x, ListValue(list)), Folded(values, axes, mean), 1));
    const auto any = [](const Group& g) {
      return std::ranges::count(g, Number()) < std::ssize(g) ? 1 : 0;
    };
    EXPECT_TRUE(Matches(Op("any")(x, ListValue(list)), Folded(values, axes, any)));
    const auto all = [](const Group& g) { return std::ranges::count(g, Number()) == 0 ? 1 : 0; };
    EXPECT_TRUE(Matches(Op("all")(x, ListValue(list)), Folded(values, axes, all)));
  }
}

TEST_P(Reductions, FindTheFirstExtremeOrNan) {
  for (int trial = 0; trial < 130; ++trial) {
    const KrDType dtype = trial % KR_DTYPE_FLOAT64 + 1;
    Array values = Read(
        Random(dtype, AnyShape(1, 3, trial % 12 == 0 ? 150000 : 4000), OneOf<int>({2, 100, 5000})));
    for (int i = 0; i < 3 && IsInexact(dtype) && trial % 2 == 0; ++i) {
      values.values[Pick(0, CountOf(values.shape) - 1)] = OneOf<float>({NAN, INFINITY, -INFINITY});
    }
    const Tensor x = Scattered(dtype, values);
    const int64_t axis = Pick(-1, RankOf(x.get()) - 1);
    const uint64_t axes = axis < 0 ? ~uint64_t{0} : uint64_t{1} << axis;
    const std::vector<KrValue> list = Listed(axes, RankOf(x.get()));
    SCOPED_TRACE(Concat(FormatValue(Borrow(x)), " over ", axis));
    for (const int sign : {1, -1}) {
      EXPECT_TRUE(Matches(Op(sign > 0 ? "max" : "min")(x, ListValue(list)),
                          Folded(values, axes, [&](const Group& g) { return g[Best(g, sign)]; })));
      EXPECT_TRUE(
          Matches(Op(sign > 0 ? "argmax" : "argmin")(x, axis < 0 ? kr_none() : kr_int(axis)),
                  Folded(values, axes, [&](const Group& g) { return Best(g, sign); })));
    }
  }
}

TEST_P(Reductions, SumPairwiseWhateverTheThreads) {
  for (const Shape& shape : {Shape{2000000, 1}, Shape{700000, 3}, Shape{50000, 40}}) {
    const Tensor x = Op("full")(SizeList(Sizes(shape.data(), 2)), 0.1, kr_dtype(KR_DTYPE_FLOAT32));
    const Tensor sums = OnAnyThreads([&] { return Op("sum")(x, Borrow({kr_int(0)})); });
    EXPECT_TRUE(Matches(sums, Tabulate({shape[1]}, [&](int64_t) { return shape[0] * 0.1L; }), 4));
  }
}

TEST_P(Reductions, CastBeforeTheySum) {
  const Tensor x = Dense(KR_DTYPE_FLOAT64, {{3}, {100.75L, 100.75L, -201.5L}});
  EXPECT_TRUE(Matches(Op("sum")(x, kr_none(), kr_dtype(KR_DTYPE_INT64)), {{}, {-1}}));
  EXPECT_TRUE(Matches(Op("sum")(x, kr_none(), kr_dtype(KR_DTYPE_BOOL)), {{}, {1}}));
}

TEST_P(Reductions, OfNothingGiveTheIdentity) {
  const Tensor x = Dense(KR_DTYPE_FLOAT32, {{0, 2}, {}});
  EXPECT_TRUE(Matches(Op("sum")(x, Borrow({kr_int(0)})), {{2}, {0, 0}}));
  EXPECT_TRUE(Matches(Op("mean")(x), {{}, {NAN}}));
  EXPECT_TRUE(Matches(Op("all")(x), {{}, {1}}));
  EXPECT_TRUE(Matches(Op("any")(x), {{}, {0}}));
}

}  // namespace
}  // namespace keyrail::cpu
