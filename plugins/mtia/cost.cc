#include "plugins/mtia/cost.h"

#include <algorithm>

#include "plugins/mtia/hardware.h"

namespace keyrail::mtia {

bool CostModel::Touch(Block& block, uint64_t span, uint64_t moved) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  if (span <= block.cached_bytes.load(kRelaxed) &&
      filled_.load(kRelaxed) - block.cached_at.load(kRelaxed) <= kSramBytes) {
    return true;
  }
  block.cached_at.store(filled_.fetch_add(moved, kRelaxed), kRelaxed);
  block.cached_bytes.store(moved, kRelaxed);
  return false;
}

void CostModel::Add(const Work& work) {
  // The engines and the paths for data all run at once, so the slowest decides.
  const double seconds =
      std::max({work.compute_seconds, static_cast<double>(work.sram_bytes) / kSramBytesPerSecond,
                static_cast<double>(work.lpddr_bytes) / kLpddrBytesPerSecond,
                static_cast<double>(work.host_link_bytes) / kHostLinkBytesPerSecond,
                static_cast<double>(work.peer_link_bytes) / kPeerLinkBytesPerSecond});
  const std::lock_guard lock(mutex_);
  totals_.cycles += kLaunchCycles + seconds * kCyclesPerSecond;
  ++totals_.commands;
  totals_.work.matrix_operations += work.matrix_operations;
  totals_.work.simd_operations += work.simd_operations;
  totals_.work.sram_bytes += work.sram_bytes;
  totals_.work.lpddr_bytes += work.lpddr_bytes;
  totals_.work.host_link_bytes += work.host_link_bytes;
  totals_.work.peer_link_bytes += work.peer_link_bytes;
  totals_.work.compute_seconds += work.compute_seconds;
}

Totals CostModel::totals() {
  const std::lock_guard lock(mutex_);
  return totals_;
}

void CostModel::Reset() {
  filled_ += kSramBytes;
  const std::lock_guard lock(mutex_);
  totals_ = {};
}

}  // namespace keyrail::mtia
