#include "libs/strided/nest.h"

#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace keyrail::strided {
namespace {

std::vector<Nest<2>::Offsets> Visits(const Nest<2>& nest) {
  std::vector<Nest<2>::Offsets> visits;
  visits.reserve(nest.count());
  for (int64_t i = 0; i < nest.count(); ++i) visits.push_back(nest.OffsetsAt(i));
  return visits;
}

TEST(Nest, VisitsInRowMajorOrder) {
  Nest<2> nest;
  nest.Push({2, {3, -1}});
  nest.Push({1, {99, 99}});
  nest.Push({3, {1, 0}});
  EXPECT_EQ(nest.rank(), 2);
  const std::vector<Nest<2>::Offsets> expected = {{0, 0},  {1, 0},  {2, 0},
                                                  {3, -1}, {4, -1}, {5, -1}};
  EXPECT_EQ(Visits(nest), expected);
}

TEST(Nest, MakesOneLoopOfATransposedArrayAndANumber) {
  Nest<2> nest;
  nest.Push({int64_t{1} << 20, {1, 0}});
  nest.Push({int64_t{1} << 20, {int64_t{1} << 20, 0}});
  nest.SortBy(0);
  nest.Coalesce();
  ASSERT_EQ(nest.rank(), 1);
  EXPECT_EQ(nest.TakeInnermost().size, int64_t{1} << 40);
  EXPECT_EQ(nest.TakeInnermost().size, 1);
}

TEST(Nest, CoalescingKeepsTheOrderAndSortingKeepsTheSet) {
  std::mt19937 random(1);
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 2000; ++trial) {
    Nest<2> nest;
    for (int i = pick(0, 4); i > 0; --i) nest.Push({pick(1, 3), {pick(-2, 4), pick(0, 2)}});
    const auto before = Visits(nest);
    nest.Coalesce();
    ASSERT_EQ(Visits(nest), before);
    nest.SortBy(0);
    ASSERT_TRUE(std::ranges::is_permutation(Visits(nest), before));
  }
}

}  // namespace
}  // namespace keyrail::strided
