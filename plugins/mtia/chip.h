// What a running command sees of the device: its memory, and a grid of processing elements. The
// stream's thread plays each element in turn, so they share one buffer as their local memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "keyrail/sdk/error.h"
#include "libs/strided/nest.h"
#include "plugins/mtia/cost.h"
#include "plugins/mtia/hardware.h"
#include "plugins/mtia/memory.h"

namespace keyrail::mtia {

using strided::CeilDiv;

// The elements that a processing element holds of each operand at a time.
inline constexpr int64_t kTile = 2048;

constexpr int64_t RoundUp(int64_t count, int64_t step) { return CeilDiv(count, step) * step; }

// Calls `body(first, count)` for each piece of a range.
template <typename Body>
void ForEachPiece(int64_t begin, int64_t end, int64_t piece, Body&& body) {
  for (int64_t first = begin; first < end; first += piece)
    body(first, std::min(piece, end - first));
}

class Chip {
 public:
  explicit Chip(CostModel& model) : model_(model) {}

  // Both check the range. `moved` is how many of its bytes the command will touch.
  const std::byte* Read(Address address, int64_t span, int64_t moved) {
    return Access(address, span, moved, /*overwrites=*/false);
  }
  std::byte* Write(Address address, int64_t span, int64_t moved) {
    return Access(address, span, moved, /*overwrites=*/true);
  }
  const std::byte* Read(Address address, int64_t nbytes) { return Read(address, nbytes, nbytes); }
  std::byte* Write(Address address, int64_t nbytes) { return Write(address, nbytes, nbytes); }

  // Room in local memory, until the command ends.
  template <typename T>
  T* Local(int64_t count) {
    std::byte* room = local_ + local_used_;
    local_used_ += RoundUp(count * static_cast<int64_t>(sizeof(T)), 64);
    if (local_used_ > kLocalBytes) Fail(KR_ERROR_DEVICE, "local memory has overflowed");
    return reinterpret_cast<T*>(room);
  }

  // Deals `count` items out to the processing elements, and calls `body(first, count)` for each
  // piece, of at most `piece` items, of each one's share. An item takes `operations` of SIMD.
  template <typename Body>
  void Spread(int64_t count, int64_t piece, int64_t operations, Body&& body) {
    const int64_t share =
        RoundUp(CeilDiv(count, kProcessingElements), std::min<int64_t>(piece, 64));
    CountSimd(count * operations, std::min(share, count) * operations);
    ForEachPiece(0, count, share, [&](int64_t first, int64_t size) {
      ForEachPiece(first, first + size, piece, body);
    });
  }

  // `busiest` is the part of the operations that falls to one processing element.
  void CountSimd(int64_t operations, int64_t busiest) {
    work_.simd_operations += operations;
    work_.compute_seconds += static_cast<double>(busiest) * (kProcessingElements / kSimdRate);
  }
  void CountMatrix(KrDType dtype, int64_t operations, int64_t busiest) {
    work_.matrix_operations += operations;
    work_.compute_seconds += static_cast<double>(busiest) * kProcessingElements / MatrixRate(dtype);
  }
  void CountHostLink(int64_t nbytes) { work_.host_link_bytes += nbytes; }
  void CountPeerLink(int64_t nbytes) { work_.peer_link_bytes += nbytes; }

  // Ends a command. One that touched no memory, such as a wait, costs nothing.
  void Finish() {
    if (work_.sram_bytes != 0) model_.Add(work_);
    work_ = {};
    local_used_ = 0;
  }

 private:
  std::byte* Access(Address address, int64_t span, int64_t moved, bool overwrites) {
    if (span == 0) return nullptr;
    Block& block = FindBlock(address, span);
    const bool cached = model_.Touch(block, span, moved);
    const bool stays_in_sram = overwrites && static_cast<uint64_t>(moved) <= kSramBytes;
    work_.sram_bytes += moved;
    if (!cached && !stays_in_sram) work_.lpddr_bytes += moved;
    return block.bytes + address.offset;
  }

  CostModel& model_;
  Work work_;
  int64_t local_used_ = 0;
  alignas(64) std::byte local_[kLocalBytes];
};

}  // namespace keyrail::mtia
