// Kernels that take or make indices. They move elements as bytes, and ignore T.
#pragma once

#include "plugins/cuda/kernels/threads.h"

namespace keyrail::cuda {

// The index `offset` bytes into the axis's, counted from the start. If it is out of range, this
// reports it and gives -1.
KEYRAIL_INLINE int64_t CheckedIndex(const IndexedAxis& axis, int64_t offset,
                                    const FaultSlot& faults) {
  const auto given = LoadInput<int64_t>(axis.indices + offset, 0);
  const bool is_signed = kSettings.in[0] != kUInt64;
  const int64_t index = given < 0 && is_signed ? given + axis.size : given;
  if (index >= 0 && index < axis.size) return index;
  Report(faults, is_signed ? kBadIndex : kBadUnsignedIndex, given, axis.size, axis.number);
  return -1;
}

template <typename T>
KEYRAIL_INLINE void Run(const Gather& p) {
  if (ThreadNumber() >= p.count) return;
  const auto offsets = Locate(p.layout, kSettings.rank, ThreadNumber());
  const int64_t index = CheckedIndex(p.axis, offsets.of[1], p.faults);
  const int size = SizeOf(kSettings.out);
  Write(p.out + ThreadNumber() * size, size,
        index < 0 ? Bits{} : Read(p.table + offsets.of[0] + index * p.axis.stride, size));
}

template <typename T>
KEYRAIL_INLINE void Run(const Resolve& p) {
  if (ThreadNumber() >= p.count) return;
  const int64_t index =
      CheckedIndex(p.axis, Locate(p.layout, kSettings.rank, ThreadNumber()).of[0], p.faults);
  if (index < 0) *p.failed = 1;
  p.offsets[ThreadNumber()] += index * p.axis.stride;
}

template <typename T>
KEYRAIL_INLINE void Run(const Claim& p) {
  using Word = unsigned long long;  // The atomics take no other 64-bit type.
  const int64_t point = ThreadNumber();
  if (point >= p.count) return;
  const Word key = Word(p.offsets[point]) ^ (Word{1} << 63);  // Never 0, which marks a free slot.
  uint64_t slot = key * 0x9E3779B97F4A7C15U >> 24 & p.mask;
  while (true) {
    const Word holder = atomicCAS(reinterpret_cast<Word*>(p.keys + slot), Word{0}, key);
    if (holder == 0 || holder == key) break;
    slot = (slot + 1) & p.mask;
  }
  p.slots[point] = slot;
  atomicMax(reinterpret_cast<Word*>(p.winners + slot), Word(point));
}

template <typename T>
KEYRAIL_INLINE void Run(const Put& p) {
  if (ThreadNumber() >= p.count || *p.failed != 0) return;
  const auto offsets = Locate(p.layout, kSettings.rank, ThreadNumber());
  const int64_t point = offsets.of[2];
  if (p.claim.count != 0 && p.claim.winners[p.claim.slots[point]] != uint64_t(point)) return;
  const int size = SizeOf(kSettings.out);
  Write(p.to + offsets.of[0] + p.claim.offsets[point], size, Read(p.values + offsets.of[1], size));
}

template <typename T>
KEYRAIL_INLINE void Run(const Expand& p) {
  if (ThreadNumber() >= p.count) return;
  int64_t low = 0;
  for (int64_t high = p.length - 1; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (p.ends[middle] > ThreadNumber()) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  p.out[ThreadNumber()] = low / p.divisor % p.modulus;
}

template <typename T>
KEYRAIL_INLINE void Run(const Verify& p) {
  if (ThreadNumber() >= p.count || Read(p.condition + ThreadNumber(), 1).low != 0) return;
  const int size = SizeOf(kSettings.out);
  const Bits value = p.values == nullptr ? Bits{} : Read(p.values + ThreadNumber() * size, size);
  Report(p.faults, kFailedCheck, static_cast<int64_t>(value.low), 0, p.check);
}

}  // namespace keyrail::cuda
