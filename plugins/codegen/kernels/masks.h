// Kernels over contiguous masks and counts.

// Reports the bits of one of `values` where the condition is false. `size` is 0 if there are none.
void CheckAllTrue(int64_t group, int64_t count, int64_t share, global const uint8_t* condition,
                  global const char* values, int size, Fault fault) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    if (condition[i] == 0) Report(fault, Read(values + i * size, size).low);
  }
}

// An item is a chunk of the mask's `length` flags.
void CountTrueInChunks(int64_t group, int64_t count, int64_t share, global const uint8_t* mask,
                       int64_t length, int64_t chunk, global int64_t* counts) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t item = own.first; item < own.end; ++item) {
    const int64_t end = Lesser((item + 1) * chunk, length);
    int found = 0;
    for (int64_t i = item * chunk; i < end; ++i) found += mask[i] != 0;
    counts[item] = found;
  }
}

// Writes the elements of `x` where the mask is true, or with a `size` of 0 their positions. `ends`
// has the running totals of the chunks' counts.
void KeepWhereTrue(int64_t group, int64_t count, int64_t share, global const uint8_t* mask,
                   int64_t length, int64_t chunk, global const int64_t* ends, global const char* x,
                   int size, global char* out) {
  const OwnItems own = ItemsOfThread(group, count, share);
  const int out_size = size != 0 ? size : 8;
  for (int64_t item = own.first; item < own.end; ++item) {
    const int64_t end = Lesser((item + 1) * chunk, length);
    const int64_t last_place = ends[item];
    int64_t place = item > 0 ? ends[item - 1] : 0;
    for (int64_t i = item * chunk; i < end && place < last_place; ++i) {
      const bool is_kept = mask[i] != 0;
      // A CPU could not predict the branch, so it writes each element and overwrites the unwanted.
      if (kThreads == 1 || is_kept) {
        Write(out + place * out_size, out_size,
              size != 0 ? Read(x + i * size, size) : MakeBits(i, 0));
      }
      place += is_kept;
    }
  }
}

// The index along one axis of each row-major position.
void UnravelPositions(int64_t group, int64_t count, int64_t share, global const uint64_t* positions,
                      uint64_t stride, uint64_t size, global uint64_t* out) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) out[i] = positions[i] / stride % size;
}

// Reports a count that is negative, or at which the running totals in `ends` overflow.
void CheckRepeatCounts(int64_t group, int64_t count, int64_t share, global const int64_t* counts,
                       global const int64_t* ends, Fault fault) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    if (counts[i] < 0 || (ends[i] < 0 && i > 0 && ends[i - 1] >= 0)) Report(fault, counts[i]);
  }
}
