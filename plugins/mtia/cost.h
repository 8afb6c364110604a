// The cost model: an estimate of the time that the real device would take.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "plugins/mtia/memory.h"

namespace keyrail::mtia {

// What a command did, or many.
struct Work {
  int64_t matrix_operations = 0;
  int64_t simd_operations = 0;
  int64_t sram_bytes = 0;
  int64_t lpddr_bytes = 0;
  int64_t host_link_bytes = 0;
  int64_t peer_link_bytes = 0;
  double compute_seconds = 0;  // Of the busiest processing element.
};

struct Totals {
  Work work;
  int64_t commands = 0;
  double cycles = 0;
};

// One device's account, to which all its streams add.
class CostModel {
 public:
  // Whether `span` bytes of the block are in SRAM. If not, `moved` of them are afterwards.
  bool Touch(Block& block, uint64_t span, uint64_t moved);

  void Add(const Work& work);
  Totals totals();
  // Also empties the SRAM, so that equal programs get equal estimates.
  void Reset();

 private:
  // The bytes ever brought into SRAM, from which the oldest leave first.
  std::atomic<uint64_t> filled_ = 0;
  std::mutex mutex_;
  Totals totals_;
};

}  // namespace keyrail::mtia
