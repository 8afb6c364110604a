#include <cmath>
#include <numeric>

#include "keyrail/sdk/format.h"
#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Statistics);

using Line = std::vector<Number>;

// Replaces each line along `axis` by what `change` makes of it.
Array Along(Array x, int64_t axis, const std::function<Line(Line)>& change) {
  const int64_t size = x.shape[axis];
  const int64_t step = CountOf({x.shape.begin() + axis + 1, x.shape.end()});
  for (int64_t start = 0; start < std::ssize(x.values); ++start) {
    if (start / step % size != 0) continue;
    Line line(size);
    for (int64_t i = 0; i < size; ++i) line[i] = x.values[start + i * step];
    line = change(line);
    for (int64_t i = 0; i < size; ++i) x.values[start + i * step] = line[i];
  }
  return x;
}

TEST_P(Statistics, RunningSumsOfAnyLayout) {
  for (int trial = 0; trial < 90; ++trial) {
    const Tensor x = Random(trial % kLastArithmeticDType + 1, AnyShape(1, 3, 12000));
    const int64_t axis = Pick(0, RankOf(x.get()) - 1);
    SCOPED_TRACE(Concat(FormatValue(Borrow(x)), " along ", axis));
    const auto sums = [](Line line) {
      std::partial_sum(line.begin(), line.end(), line.begin());
      return line;
    };
    EXPECT_TRUE(Matches(Op("cumulative_sum")(x, axis), Along(Read(x), axis, sums), 1));
  }
}

TEST_P(Statistics, SortsAreStableInBothDirections) {
  for (int trial = 0; trial < 52; ++trial) {
    const Tensor x = Random(trial % KR_DTYPE_FLOAT64 + 1, AnyShape(1, 3, 4000));
    const int64_t axis = Pick(0, RankOf(x.get()) - 1);
    const bool descending = Pick(0, 1) == 1;
    SCOPED_TRACE(Concat(FormatValue(Borrow(x)), " along ", axis));
    const auto before = [&](Number a, Number b) {
      return descending ? b.real() < a.real() : a.real() < b.real();
    };
    const auto sorted = [&](Line line) {
      std::ranges::stable_sort(line, before);
      return line;
    };
    const auto order = [&](const Line& line) {
      std::vector<int> indices(line.size());
      std::iota(indices.begin(), indices.end(), 0);
      std::ranges::stable_sort(indices, before, [&](int i) { return line[i]; });
      return Line(indices.begin(), indices.end());
    };
    EXPECT_TRUE(Matches(Op("sort")(x, axis, descending), Along(Read(x), axis, sorted)));
    EXPECT_TRUE(Matches(Op("argsort")(x, axis, descending), Along(Read(x), axis, order)));
  }
}

TEST_P(Statistics, EachElementIsFoundAmongTheDistinctOnes) {
  for (KrDType dtype = 1; dtype <= kLastArithmeticDType; ++dtype) {
    const Shape shape = AnyShape(0, 3, 500);
    const Tensor x = Random(dtype, shape);
    const Tensor distinct = Op("unique_values")(x);
    EXPECT_TRUE(Matches(Op("isin")(x, distinct), Tabulate(shape, [](int64_t) { return 1; })));
    if (KindOf(dtype) == Kind::kComplex) continue;
    EXPECT_TRUE(Matches(Op("take")(distinct, Op("searchsorted")(distinct, x)), Read(x)));
  }
}

TEST_P(Statistics, ResultsDoNotDependOnThreads) {
  for (const Shape& shape : {Shape{1, 150001}, Shape{301, 503}}) {
    const Array near_one = Tabulate(shape, [](int64_t i) { return 1 + std::sin(i) / 64; });
    const Tensor x = Dense(KR_DTYPE_FLOAT32, near_one);
    for (const int axis : {0, 1}) {
      for (const char* name : {"cumulative_sum", "cumulative_prod", "sort", "argsort"}) {
        OnAnyThreads([&] { return Op(name)(x, axis); });
      }
      for (const char* name : {"prod", "var"}) {
        OnAnyThreads([&] { return Op(name)(x, Borrow({kr_int(axis)})); });
      }
    }
  }
}

}  // namespace
}  // namespace keyrail::cpu
