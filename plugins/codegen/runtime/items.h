// Launching a kernel whose items of work are independent. See kernels/items.h.
#pragma once

#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// Gives the kernel its `count` and `share`, and runs it. An item costs as much as `cost` elements.
inline void RunItems(const Queue& queue, Launch& launch, int64_t count, int64_t cost = 1) {
  // A thread of a CPU takes enough to repay starting it.
  constexpr int64_t kLeastCost = 1 << 13;
  constexpr int64_t kSharesPerUnit = 4;
  const Dialect& dialect = queue.dialect();
  const int64_t share = dialect.is_serial()
                            ? std::max(CeilDiv(kLeastCost, std::max<int64_t>(cost, 1)),
                                       CeilDiv(count, kSharesPerUnit * dialect.units))
                            : 1;
  launch.Number("count", count).Number("share", share).RunThreads(CeilDiv(count, share));
}

}  // namespace keyrail::codegen
