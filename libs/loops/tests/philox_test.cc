#include "libs/random/philox.h"

#include "gtest/gtest.h"
#include "libs/loops/loops.h"

namespace keyrail::loops {
namespace {

TEST(PhiloxLoop, GivesTheBlocksOfTheScalarFunction) {
  const random::PhiloxState state = {0xFEDCBA9876543210, 0x123456789ABCDEF0};
  constexpr uint64_t kFirst = (uint64_t{1} << 32) - 5;  // The low word of the position wraps.
  for (const Loops& loops : SupportedLoops()) {
    random::PhiloxBlock blocks[2 * kPhiloxBatch];
    loops.philox(blocks, state.seed, state.draw, kFirst, std::ssize(blocks));
    for (size_t i = 0; i < std::size(blocks); ++i) {
      const random::PhiloxBlock expected = random::Philox(state, kFirst + i);
      EXPECT_EQ(WideWord(blocks[i], 0), WideWord(expected, 0)) << loops.target << " block " << i;
      EXPECT_EQ(WideWord(blocks[i], 1), WideWord(expected, 1)) << loops.target << " block " << i;
    }
  }
}

}  // namespace
}  // namespace keyrail::loops
