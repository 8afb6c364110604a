#include "plugins/functional/route.h"

#include <climits>
#include <string>

#include "gtest/gtest.h"

namespace keyrail::functional {
namespace {

// Of bytes, so that strides read as counts of elements.
Region Bytes(std::initializer_list<Axis> axes, int64_t address = 0) {
  return {KR_DTYPE_UINT8, address, axes};
}

std::string Describe(const Index& index) {
  std::string text;
  for (const Cut& cut : index) {
    text += text.empty() ? "[" : ", ";
    if (cut.kind == Cut::kAll) text += ":";
    if (cut.kind == Cut::kNewAxis) text += "None";
    if (cut.kind == Cut::kPick) text += Concat(cut.start);
    if (cut.kind == Cut::kRange) text += Concat(cut.count, " from ", cut.start, " by ", cut.step);
  }
  return text.empty() ? text : text + "]";
}

std::string Describe(const Rearrangements& steps) {
  std::string text;
  for (const Rearrangement& step : steps) {
    SizeVector sizes;
    for (const int64_t size : step.forwards) sizes.push_back(size);
    text += Concat(step.kind == Rearrangement::kReshape ? ".view" : ".transpose", Sizes(sizes));
  }
  return text;
}

std::string RouteText(const Region& frame, const Region& region, int max_length = INT_MAX) {
  const std::optional<Route> route = FindRoute(frame, region, max_length);
  if (!route) return "outside";
  const std::optional<Region>& packed = route->packed;
  return Describe(route->unreverse) + Describe(route->before) + Describe(route->index) +
         (packed ? Concat(".gather", Sizes(packed->strides()), "+", packed->address) : "") +
         Describe(route->after);
}

const Region kMatrix = Bytes({{4, 6}, {6, 1}});

TEST(Route, OneStepWhereOneWillDo) {
  EXPECT_EQ(RouteText(kMatrix, kMatrix), "");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{6, 1}}, 12)), "[2]");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{1, 0}, {6, 1}}, 12)), "[1 from 2 by 1]");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{4, 6}, {3, -2}}, 5)), "[:, 3 from 5 by -2]");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{2, 6}, {1, 0}, {6, 1}})), "[2 from 0 by 1, None]");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{6, 1}, {4, 6}})), ".transpose(1, 0)");
  EXPECT_EQ(RouteText(kMatrix, Bytes({{3, 8}, {1, 0}, {8, 1}})), ".view(3, 1, 8)");
  EXPECT_EQ(RouteText(Bytes({{1, 0}, {3, 4}, {4, 1}}), Bytes({{4, 1}, {1, 0}, {3, 4}})),
            ".transpose(2, 0, 1)");
}

TEST(Route, SplitsWhatItPicks) {
  EXPECT_EQ(RouteText(Bytes({{8, 1}}), Bytes({{2, 3}, {3, 1}}, 1)), "[6 from 1 by 1].view(2, 3)");
}

TEST(Route, RegroupsTheFrame) {
  EXPECT_EQ(RouteText(kMatrix, Bytes({{5, 5}})), ".view(24,)[5 from 0 by 5]");
  EXPECT_EQ(RouteText(Bytes({{12, 1}}), Bytes({{3, 4}, {2, 1}}, 1)),
            ".view(3, 4)[:, 2 from 1 by 1]");
  EXPECT_EQ(RouteText(Bytes({{2, -1}, {3, 2}}, 1), Bytes({{6, 1}})),
            "[2 from 1 by -1].transpose(1, 0).view(6,)");
}

TEST(Route, GathersAsTheLastResort) {
  EXPECT_EQ(RouteText(Bytes({{4, 1}}), Bytes({{3, 1}, {2, 1}})), ".gather(1, 1)+0");
  EXPECT_EQ(RouteText(Bytes({{3, 10}, {3, 2}}), Bytes({{3, 8}}, 4)), ".gather(2,)+2");
  EXPECT_EQ(RouteText(Bytes({{12, 1}}), Bytes({{3, 4}, {2, 1}}, 1), 1), ".gather(4, 1)+1");
}

TEST(Route, FindsNoneIntoGapsOrPastTheEnds) {
  const Region every_third = Bytes({{4, 3}}, 3);
  EXPECT_EQ(RouteText(every_third, Bytes({{2, 6}}, 3)), "[2 from 0 by 2]");
  EXPECT_EQ(RouteText(every_third, Bytes({{3, 1}}, 3)), "outside");
  EXPECT_EQ(RouteText(every_third, Bytes({{2, 3}}, 0)), "outside");
  EXPECT_EQ(RouteText(every_third, Bytes({{3, 3}}, 9)), "outside");
}

}  // namespace
}  // namespace keyrail::functional
