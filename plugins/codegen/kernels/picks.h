// Reading and writing the elements that arrays of indices pick. A *point* is one position of those
// arrays. Elements move as bits, `size` bytes at a time.

// The offset of a point that must not be written.
constexpr int64_t kSkippedPoint = Lowest<int64_t>();

// For any integer dtype. A uint64 keeps its bits.
int64_t LoadIndex(global const char* address, int dtype) {
  const uint64_t bits = Read(address, SizeOf(dtype)).low;
  const int spare = 64 - 8 * SizeOf(dtype);
  return dtype < kUInt8 ? int64_t(bits << spare) >> spare : int64_t(bits);
}

// If it `wraps`, a negative index counts from the end. One out of range is reported, and gives -1.
int64_t CheckedIndex(global const char* address, int dtype, int64_t bound, bool wraps,
                     Fault fault) {
  const int64_t given = LoadIndex(address, dtype);
  const int64_t index = given < 0 && wraps && dtype != kUInt64 ? given + bound : given;
  if (uint64_t(index) < uint64_t(bound)) return index;
  Report(fault, given);
  return -1;
}

// Sets each point's offset to its index times `stride`, or adds that. A bad index counts as 0, and
// sets `failed`.
void ResolveIndices(int64_t group, int64_t count, int64_t share, global int64_t* offsets,
                    global const char* indices, Loops loops, int dtype, int64_t bound, bool wraps,
                    int64_t stride, bool adds, global int64_t* failed, Fault fault) {
  OwnItems own = ItemsOfThread(group, count, share);
  while (own.first < own.end) {
    int64_t place;
    const int64_t end = own.first + ItemsInLine(own, loops, Locate<1>(loops, own.first, &place));
    for (; own.first < end; ++own.first, place += InnermostStride(loops, 0)) {
      const int64_t index = CheckedIndex(indices + place, dtype, bound, wraps, fault);
      if (index < 0) *failed = 1;
      offsets[own.first] = (adds ? offsets[own.first] : 0) + Greater(index, 0) * stride;
    }
  }
}

// Of points with one offset, skips all but the last. `order` is the stable order of the offsets.
void SkipOverwrittenPoints(int64_t group, int64_t count, int64_t share, global int64_t* offsets,
                           global const int64_t* sorted, global const int64_t* order) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    if (sorted[i] == sorted[i + 1]) offsets[order[i]] = kSkippedPoint;
  }
}

// The offset of the point whose index is `place` bytes into `indices`. With no dtype, those are
// offsets already. The point is skipped if one of the first `rivals` indices is bad, or is a later
// one that equals it.
int64_t OffsetOfPoint(global const char* indices, int64_t place, int dtype, int64_t bound,
                      int64_t stride, int64_t rivals, Fault fault) {
  if (dtype == kNoDType) return *reinterpret_cast<global const int64_t*>(indices + place);
  const int64_t index = CheckedIndex(indices + place, dtype, bound, true, fault);
  for (int64_t other = 0; other < rivals * SizeOf(dtype); other += SizeOf(dtype)) {
    const int64_t rival = CheckedIndex(indices + other, dtype, bound, true, fault);
    if (rival < 0 || (rival == index && other > place)) return kSkippedPoint;
  }
  return Greater(index, 0) * stride;
}

// Copies from the picked elements of `x` to `other`, or with `kPuts` the other way. The loops'
// operands are `x`, `other` and `indices`. `is_row` says that a line has just one point.
template <bool kPuts>
void MovePicked(int64_t group, int64_t count, int64_t share, global char* x, global char* other,
                global const char* indices, Loops loops, int size, bool is_row, int dtype,
                int64_t bound, int64_t stride, int64_t rivals, global const int64_t* failed,
                Fault fault) {
  if (kPuts && dtype == kNoDType && *failed != 0) return;
  const int64_t x_step = InnermostStride(loops, 0);
  const int64_t other_step = InnermostStride(loops, 1);
  OwnItems own = ItemsOfThread(group, count, share);
  while (own.first < own.end) {
    int64_t places[3];
    const int64_t length = ItemsInLine(own, loops, Locate<3>(loops, own.first, places));
    const int64_t run = is_row ? length : 1;
    for (int64_t start = 0; start < length; start += run) {
      const int64_t offset = OffsetOfPoint(indices, places[2] + start * InnermostStride(loops, 2),
                                           dtype, bound, stride, kPuts ? rivals : 0, fault);
      if (kPuts && offset == kSkippedPoint) continue;
      for (int64_t i = start; i < start + run; ++i) {
        global char* picked = x + (places[0] + offset + i * x_step);
        global char* plain = other + (places[1] + i * other_step);
        Write(kPuts ? picked : plain, size, Read(kPuts ? plain : picked, size));
      }
    }
    own.first += length;
  }
}
