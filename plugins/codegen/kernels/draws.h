// Random numbers, into contiguous tensors. The arithmetic is that of libs/random, as on the CPU.

// Unless it draws by rejection, a kernel's item is this many blocks.
constexpr int kBlocksPerDrawItem = kThreads == 1 ? kSerialDrawBlocks : 1;

uint64_t HighProduct(uint64_t a, uint64_t b) {
  const uint64_t low = uint32_t(a) * uint64_t(uint32_t(b));
  const uint64_t one = (a >> 32) * uint32_t(b) + (low >> 32);
  const uint64_t other = uint32_t(a) * (b >> 32) + uint32_t(one);
  return (a >> 32) * (b >> 32) + (one >> 32) + (other >> 32);
}

PhiloxState LoadPhiloxState(global const uint64_t* words) {
  const PhiloxState state = {words[0], words[1]};
  return state;
}

// Writes an item's `kCount` values, but none beyond `length`. `is_aligned` says that `out` may be
// written in packs.
template <typename T, int kCount>
void StoreDrawn(const T* values, int64_t item, global char* out, int dtype, int64_t length,
                bool is_aligned) {
  const int size = SizeOf(dtype);
  const int count = Lesser(length - item * kCount, kCount);
  global char* to = out + item * kCount * size;
  if constexpr (kThreads > 1 && kIsSpecialized) {
    if (is_aligned && count == kCount && kCount * size <= kPackBytes) {
      Bits pack = MakeBits(0, 0);
      KR_UNROLL
      for (int i = 0; i < kCount; ++i) pack = Insert(pack, i, size, Encode(values[i], dtype));
      Write(to, kCount * size, pack);
      return;
    }
  }
  for (int i = 0; i < kCount && i < count; ++i) StoreAt(to, i, dtype, values[i]);
}

// T is uint64_t for integers. `first` and `second` are the law's parameters.
template <typename T>
void DrawBlocks(int64_t group, int64_t count, int64_t share, global const uint64_t* state, int law,
                T first, T second, int digits, global char* out, int dtype, int64_t length,
                bool is_aligned) {
  constexpr int kCount = kBlocksPerDrawItem * kDrawsPerBlock<T>;
  const PhiloxState key = LoadPhiloxState(state);
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t item = own.first; item < own.end; ++item) {
    T values[kCount];
    for (int i = 0; i < kBlocksPerDrawItem; ++i) {
      const uint64_t position = item * kBlocksPerDrawItem + i;
      const PhiloxBlock block = Philox(key, position);
      T* some = values + i * kDrawsPerBlock<T>;
      if constexpr (is_integral_v<T>) {
        IntegersOfBlock(block, key, position, first, second, some);
      } else if (law == kNormalLaw) {
        NormalOfBlock(block, first, second, some);
      } else {
        UniformOfBlock(block, first, second, digits, some);
      }
    }
    StoreDrawn<T, kCount>(values, item, out, dtype, length, is_aligned);
  }
}

// An element becomes 0 if its uniform float is below `chance`.
template <typename T>
void DropElements(int64_t group, int64_t count, int64_t share, global const uint64_t* state,
                  global const char* x, float chance, T scale, global char* out, int dtype,
                  int64_t length, bool is_aligned) {
  constexpr int kCount = kBlocksPerDrawItem * kDrawsPerBlock<float>;
  const PhiloxState key = LoadPhiloxState(state);
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t item = own.first; item < own.end; ++item) {
    float drawn[kCount];
    for (int i = 0; i < kBlocksPerDrawItem; ++i) {
      UniformOfBlock<float>(Philox(key, item * kBlocksPerDrawItem + i), 0, 1, kFloatDigits<float>,
                            drawn + i * kDrawsPerBlock<float>);
    }
    T values[kCount];
    const int present = Lesser(length - item * kCount, kCount);
    for (int i = 0; i < kCount && i < present; ++i) {
      const T kept = LoadAt(x, item * kCount + i, dtype) * scale;
      values[i] = drawn[i] < chance ? T(0) : kept;
    }
    StoreDrawn<T, kCount>(values, item, out, dtype, length, is_aligned);
  }
}

// A parameter that is not from 0 to `most` is reported, and becomes 0, with which a draw ends.
void CheckDrawParameters(int64_t group, int64_t count, int64_t share, global const char* given,
                         int dtype, double most, global double* checked, Fault fault) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    const double value = LoadAt<double>(given, i, dtype);
    const bool is_allowed = value >= 0 && value <= most;
    if (!is_allowed) Report(fault, BitCast<int64_t, double>(value));
    checked[i] = is_allowed ? value : 0;
  }
}

template <int kLaw>
void DrawByRejection(int64_t group, int64_t count, int64_t share, global const uint64_t* state,
                     global const double* first, global const double* second, global char* out,
                     int dtype) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    const ElementBlocks blocks = {LoadPhiloxState(state), uint64_t(i)};
    if constexpr (kLaw == kGammaLaw) {
      StoreAt<double>(out, i, dtype, GammaVariate(blocks, first[i]));
    } else if constexpr (kLaw == kPoissonLaw) {
      StoreAt<double>(out, i, kInt64, PoissonVariate(blocks, first[i]));
    } else {
      StoreAt<double>(out, i, kInt64, BinomialVariate(blocks, first[i], second[i]));
    }
  }
}
