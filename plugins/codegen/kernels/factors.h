// Reading the operands of a product: matrices, the patches of an image, and quantized weights.

// a * b + c, rounded once where that is no slower. T may be a vector.
template <typename T>
T MultiplyAdd(T a, T b, T c) {
  if constexpr (defined(KR_FMA)) {
    return KR_FMA(a, b, c);
  } else if constexpr (kThreads > 1) {
    return ::fma(a, b, c);
  } else {
    return a * b + c;
  }
}

struct Factor {
  global const char* first;
  global const char* scales;
  global const char* offsets;
  const int64_t* form;      // By FactorForm.
  const int64_t* measures;  // By FactorMeasure.
  int order;
  int64_t lines;
};

Factor MakeFactor(global const char* first, const int64_t* form, const int64_t* measures, int order,
                  int64_t lines) {
  const Factor factor = {first, nullptr, nullptr, form, measures, order, lines};
  return factor;
}

bool IsDeep(Factor f) { return (f.order & kDeepOrder) != 0; }
bool HasDenseLines(Factor f) {
  return f.form[kFactorKind] != kPatchFactor && f.order == kDenseOrder + kDeepOrder;
}
bool HasDenseSteps(Factor f) {
  return f.form[kFactorKind] <= kPatchFactor && f.order == kDenseOrder;
}

// The place of an element is the sum of two of these: its line's, and its step's along the depth.
struct FactorSpot {
  int64_t offset;
  int y;  // In an image.
  int x;
};

FactorSpot SpotInImage(Factor f, int64_t offset, int y, int x) {
  const int64_t* rows = f.measures + kImageAxes;
  const FactorSpot spot = {
      offset + y * rows[kImageStride] + x * rows[kImageMeasures + kImageStride], y, x};
  return spot;
}

// Past the last line it gives one that is safe to read.
FactorSpot SpotOfLine(Factor f, int64_t line) {
  const int64_t inside = Lesser(line, f.lines - 1);
  if (f.form[kFactorKind] != kPatchFactor) {
    const FactorSpot spot = {inside * f.measures[kLineStride], 0, 0};
    return spot;
  }
  const int64_t* rows = f.measures + kImageAxes;
  const int64_t* cols = rows + kImageMeasures;
  const int y = uint32_t(inside) / uint32_t(f.measures[kWindowsInRow]);
  const int x = int(inside) - y * int(f.measures[kWindowsInRow]);
  const int top = y * int(rows[kWindowStride]) - int(rows[kWindowPadding]);
  return SpotInImage(f, 0, line == inside ? top : -0x40000000,
                     x * int(cols[kWindowStride]) - int(cols[kWindowPadding]));
}

FactorSpot SpotOfStep(Factor f, int64_t k) {
  if (f.form[kFactorKind] != kPatchFactor) {
    const FactorSpot spot = {k * f.measures[kDepthStride], 0, 0};
    return spot;
  }
  const int64_t* rows = f.measures + kImageAxes;
  const uint32_t channel = uint32_t(k) / uint32_t(f.measures[kTapsInWindow]);
  const uint32_t tap = uint32_t(k) - channel * uint32_t(f.measures[kTapsInWindow]);
  const int y = tap / uint32_t(f.measures[kTapsInRow]);
  const int x = int(tap) - y * int(f.measures[kTapsInRow]);
  return SpotInImage(f, channel * f.measures[kDepthStride], y * int(rows[kWindowDilation]),
                     x * int(rows[kImageMeasures + kWindowDilation]));
}

bool IsInImage(Factor f, int y, int x) {
  const int64_t* rows = f.measures + kImageAxes;
  return (uint32_t(y) < uint32_t(rows[kImageSize])) &
         (uint32_t(x) < uint32_t(rows[kImageMeasures + kImageSize]));
}

// For the dtypes of a quantized weight's scales, and with 0 for none.
float LoadScale(global const char* first, int64_t index, int dtype) {
  if (dtype == kNoDType) return 0;
  if (dtype == kFloat32) return reinterpret_cast<global const float*>(first)[index];
  const uint16_t bits = reinterpret_cast<global const uint16_t*>(first)[index];
  return dtype == kFloat16 ? FromHalf(bits) : FromBFloat16(bits);
}

// Turns codes of one group, the first of which has that index, into weights.
template <typename T, int kCount>
void ScaleCodes(Factor f, int64_t index, const float* codes, T* out) {
  const int64_t shift = f.measures[kGroupShift];
  const int64_t at = shift >= 0 ? index >> shift : index / f.measures[kCodesInGroup];
  const float scale = LoadScale(f.scales, at, f.form[kFactorDType]);
  const float offset = LoadScale(f.offsets, at, f.form[kFactorOffsetType]);
  KR_UNROLL
  for (int j = 0; j < kCount; ++j) {
    const float scaled = codes[j] * scale;
    out[j] = f.form[kFactorOffsetType] == kNoDType ? scaled : scaled + offset;
  }
}

template <typename T>
T FetchElement(Factor f, FactorSpot line, FactorSpot step) {
  const int64_t at = line.offset + step.offset;
  if constexpr (is_floating_point_v<T>) {
    const int kind = f.form[kFactorKind];
    if (kind == kPatchFactor && !IsInImage(f, line.y + step.y, line.x + step.x)) return 0;
    if (kind >= kByteCodeFactor) {
      const uint8_t byte = f.first[kind == kByteCodeFactor ? at : at >> 1];
      const float code = kind == kByteCodeFactor ? int8_t(byte) : (byte >> (at & 1) * 4 & 15) - 8;
      T weight;
      ScaleCodes<T, 1>(f, at, &code, &weight);
      return weight;
    }
  }
  return Load(f.first + at, f.form[kFactorDType]);
}

template <typename T, int kCount>
struct Neighbours {
  T each[kCount];
};

// Each lane of a vector takes one of a word's eight codes, and makes it the last bits of a float.
template <int kCount>
void SpreadNibbles(uint32_t word, float* codes) {
  using Words = Vector<uint32_t, kCount>;
  using Floats = Vector<float, kCount>;
  Words words;
  Words shifts;
  KR_UNROLL
  for (int j = 0; j < kCount; ++j) {
    words[j] = word;
    shifts[j] = 4 * j;
  }
  const Floats all = BitCast<Floats, Words>((words >> shifts & 15U) | 0x4B000000U) - 8388616.0F;
  *reinterpret_cast<Neighbours<float, kCount>*>(codes) =
      BitCast<Neighbours<float, kCount>, Floats>(all);
}

template <typename T, int kCount>
void FetchCodes(Factor f, int64_t at, T* out) {
  const bool is_bytes = f.form[kFactorKind] == kByteCodeFactor;
  global const char* address = f.first + (is_bytes ? at : at >> 1);
  float codes[kCount];
  if constexpr (kThreads > 1) {
    const Bits pack = Read(address, is_bytes ? kCount : kCount / 2);
    KR_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const uint8_t byte = uint8_t(Extract(pack, is_bytes ? j : j / 2, 1).low);
      codes[j] = is_bytes ? int8_t(byte) : (byte >> j % 2 * 4 & 15) - 8;
    }
  } else if (is_bytes) {
    KR_UNROLL
    for (int j = 0; j < kCount; ++j) codes[j] = int8_t(address[j]);
  } else if constexpr (kVectorBytes != 0 && kCount >= 8) {
    KR_UNROLL
    for (int j = 0; j < kCount; j += 8) {
      SpreadNibbles<8>(reinterpret_cast<global const uint32_t*>(address)[j / 8], codes + j);
    }
  } else {
    for (int64_t j = at; j < at + kCount; ++j) {
      codes[j - at] = (uint8_t(f.first[j >> 1]) >> (j & 1) * 4 & 15) - 8;
    }
  }
  ScaleCodes<T, kCount>(f, at, codes, out);
}

// Elements of a dense factor that lie side by side, from a place that is a multiple of their count.
template <typename T, int kCount>
void FetchNeighbours(Factor f, int64_t at, T* out) {
  const int dtype = f.form[kFactorDType];
  const int size = SizeOf(dtype);
  if (f.form[kFactorKind] >= kByteCodeFactor) {
    FetchCodes<T, kCount>(f, at, out);
  } else if constexpr (kThreads == 1) {
    using Run = Neighbours<T, kCount>;
    if (size == sizeof(T)) {
      *reinterpret_cast<Run*>(out) = *reinterpret_cast<global const Run*>(f.first + at);
      return;
    }
    for (int j = 0; j < kCount; ++j) out[j] = LoadAt(f.first + at, j, dtype);
  } else {
    const int width = Lesser(kCount * size, kPackBytes);
    Bits pack = MakeBits(0, 0);
    KR_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (j * size % width == 0) pack = Read(f.first + at + j * size, width);
      out[j] = Decode(Extract(pack, j % (width / size), size), dtype);
    }
  }
}

// Elements of one line from `k` on, which is a multiple of their count. From `end` on they are 0.
template <typename T, int kCount>
void FetchAlong(Factor f, FactorSpot line, int64_t k, int64_t end, T* out) {
  if constexpr (kIsSpecialized) {
    if (HasDenseLines(f) && k + kCount <= end) {
      FetchNeighbours<T, kCount>(f, line.offset + SpotOfStep(f, k).offset, out);
      return;
    }
  }
  KR_UNROLL
  for (int j = 0; j < kCount; ++j) {
    out[j] = k + j < end ? FetchElement(f, line, SpotOfStep(f, k + j)) : T(0);
  }
}
