// Computes elements of results from the elements of inputs at the same positions, in any layout.
// The arithmetic is `Compute`: that of pointwise.h, unless the launch brings its own.
//
// `operands` has the results, and then the inputs. `sizes` has their element sizes, with 0 for an
// input that is absent, and `accesses` an Access for each.

template <typename T, int kFormula, int kResults, int kInputs>
void MapElement(global char* const* places, const int64_t* sizes, const int64_t* settings,
                const int64_t* numbers, Fault fault) {
  Bits in[kInputs];
  Bits out[kResults];
  KR_UNROLL
  for (int k = 0; k < kInputs; ++k) in[k] = Read(places[kResults + k], sizes[kResults + k]);
  Compute<T, kFormula>(in, out, settings, numbers, fault);
  KR_UNROLL
  for (int k = 0; k < kResults; ++k) Write(places[k], sizes[k], out[k]);
}

// One thread takes positions from `first` to `end`, in loops that a compiler can vectorize.
template <typename T, int kFormula, int kResults, int kInputs>
void MapRange(int64_t first, int64_t end, global char* const* operands, Loops loops,
              const int64_t* sizes, const int64_t* accesses, const int64_t* settings,
              const int64_t* numbers, Fault fault) {
  constexpr int kOperands = kResults + kInputs;
  while (first < end) {
    int64_t offsets[kOperands];
    const int64_t column = Locate<kOperands>(loops, first, offsets);
    const int64_t length = Lesser(InnermostSize(loops) - column, end - first);
    for (int64_t i = 0; i < length; ++i) {
      global char* places[kOperands];
      KR_UNROLL
      for (int k = 0; k < kOperands; ++k) {
        int64_t stride = InnermostStride(loops, k);
        if (kThreads == 1 && accesses[k] == kDenseAccess) stride = sizes[k];
        if (kThreads == 1 && accesses[k] == kFixedAccess) stride = 0;
        places[k] = operands[k] + offsets[k] + i * stride;
        if (accesses[k] == kInPlaceAccess) places[k] = places[0];
      }
      MapElement<T, kFormula, kResults, kInputs>(places, sizes, settings, numbers, fault);
    }
    first += length;
  }
}

// One thread takes `kPack` positions, and reads everything before it writes.
template <typename T, int kFormula, int kResults, int kInputs, int kPack>
void MapPack(int64_t first, global char* const* operands, Loops loops, const int64_t* sizes,
             const int64_t* accesses, const int64_t* settings, const int64_t* numbers,
             Fault fault) {
  constexpr int kOperands = kResults + kInputs;
  int64_t offsets[kPack][kOperands];
  KR_UNROLL
  for (int i = 0; i < kPack; ++i) {
    Locate<kOperands>(loops, first + i, offsets[i]);
    KR_UNROLL
    for (int k = 0; k < kOperands; ++k) {
      const int64_t stride = accesses[k] == kStridedAccess ? InnermostStride(loops, k) : 0;
      if (accesses[k] != kScatteredAccess) offsets[i][k] = offsets[0][k] + i * stride;
    }
  }
  Bits in[kPack][kInputs];
  KR_UNROLL
  for (int k = kResults; k < kOperands; ++k) {
    const bool is_packed = accesses[k] == kDenseAccess;
    const Bits pack = Read(operands[k] + offsets[0][k], is_packed ? sizes[k] * kPack : 0);
    KR_UNROLL
    for (int i = 0; i < kPack; ++i) {
      in[i][k - kResults] =
          is_packed ? Extract(pack, i, sizes[k]) : Read(operands[k] + offsets[i][k], sizes[k]);
    }
  }
  Bits out[kPack][kResults];
  KR_UNROLL
  for (int i = 0; i < kPack; ++i) Compute<T, kFormula>(in[i], out[i], settings, numbers, fault);
  KR_UNROLL
  for (int k = 0; k < kResults; ++k) {
    const bool is_packed = accesses[k] == kDenseAccess;
    Bits pack = MakeBits(0, 0);
    KR_UNROLL
    for (int i = 0; i < kPack; ++i) {
      pack = Insert(pack, i, sizes[k], out[i][k]);
      if (!is_packed) Write(operands[k] + offsets[i][k], sizes[k], out[i][k]);
    }
    if (is_packed) Write(operands[k] + offsets[0][k], sizes[k] * kPack, pack);
  }
}

// Each thread takes `share` positions, which is `kPack` if that is above 1.
template <typename T, int kFormula, int kResults, int kInputs, int kPack>
void Map(int64_t group, int64_t count, int64_t share, global char* const* operands, Loops loops,
         const int64_t* sizes, const int64_t* accesses, const int64_t* settings,
         const int64_t* numbers, Fault fault) {
  if constexpr (kThreads > 1) share = kPack;
  const int64_t first = (group * kThreads + KR_THREAD) * share;
  if constexpr (kThreads > 1) {
    if (first + kPack <= count) {
      MapPack<T, kFormula, kResults, kInputs, kPack>(first, operands, loops, sizes, accesses,
                                                     settings, numbers, fault);
      return;
    }
  }
  if constexpr (kThreads == 1 || kPack > 1) {
    MapRange<T, kFormula, kResults, kInputs>(first, Lesser(first + share, count), operands, loops,
                                             sizes, accesses, settings, numbers, fault);
  }
}
